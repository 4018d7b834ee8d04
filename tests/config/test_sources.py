import re
from pathlib import Path

import pytest

from arguments import CoordinatorArguments, TrainerArguments, parse_arguments
from hivetrain.cli.commands import _COMMANDS
from hivetrain.config.arguments import DemoArguments
from hivetrain.errors import ConfigError

ROOT = Path(__file__).parents[2]
TINY = str(ROOT / "configs/tiny.yaml")
ADDRESS = "/ip4/127.0.0.1/tcp/31337/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"
MINIMAL = "run_id: test\ntarget_batch_size: 8\nmodel:\n  model_type: llama\n"


def coordinator(*flags):
    return parse_arguments(CoordinatorArguments, ["--config", TINY, *flags])


@pytest.fixture
def from_yaml(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return parse_arguments(CoordinatorArguments, ["--config", str(tmp_path / "run.yaml")])

    return read


def test_flags_win_over_variables_and_variables_over_the_file(monkeypatch):
    monkeypatch.setenv("HIVETRAIN_MAX_STEPS", "7")
    monkeypatch.setenv("HIVETRAIN_WARMUP_STEPS", "3")
    arguments = coordinator("--max-steps=9")
    assert (arguments.max_steps, arguments.warmup_steps, arguments.target_batch_size) == (9, 3, 64)


def test_arguments_split_into_their_parts():
    arguments = coordinator("--compression", "FLOAT16", "--bandwidth", "50", "--optimizer", "LAMB")
    assert arguments.run_settings().compression == "fp16"
    assert arguments.peer_settings().bandwidth == 50
    assert arguments.job_settings().optimizer == "lamb"


@pytest.mark.parametrize(("words", "value"), [([], True), (["True"], True), (["False"], False), (["no"], False)])
def test_booleans_work_bare_and_with_a_value(words, value):
    arguments = parse_arguments(TrainerArguments, ["--client-mode", *words, "--initial_peers", ADDRESS])
    assert arguments.client_mode is value


def test_old_spellings_keep_their_meaning():
    arguments = coordinator("--experiment_prefix", "old", "--dht_listen_on", "[::]:*", "--store_checkpoins", "False")
    assert (arguments.run_id, arguments.host_maddrs, arguments.store_checkpoints) == ("old", ["/ip6/::/tcp/0"], False)


def test_flags_with_no_meaning_get_one_warning(caplog):
    flags = ["--matchmaking_time", "15", "--use_ipfs", "--target_batch_size", "4096", "--initial_peers", ADDRESS]
    assert parse_arguments(TrainerArguments, flags).initial_peers == [ADDRESS]
    (warning,) = caplog.messages
    assert all(name in warning for name in ("matchmaking_time", "use_ipfs", "target_batch_size"))


def test_a_misspelt_variable_gets_a_warning_and_another_commands_does_not(monkeypatch, caplog):
    monkeypatch.setenv("HIVETRAIN_DEVICE", "cpu")
    monkeypatch.setenv("HIVETRAIN_MAXSTEPS", "7")
    assert coordinator().max_steps == 250
    (warning,) = caplog.messages
    assert "HIVETRAIN_MAXSTEPS" in warning and "did you mean" in warning


def test_a_monitor_needs_only_a_name_and_an_address():
    assert (
        parse_arguments(CoordinatorArguments, ["--monitor_only", "--run_id=a", "--initial_peers", ADDRESS]).run_id
        == "a"
    )


def test_a_pretrained_model_from_a_flag_brings_its_tokenizer():
    bert = ["--config", str(ROOT / "configs/bert.yaml")]
    assert parse_arguments(CoordinatorArguments, [*bert, "--model=owner/other"]).tokenizer is None
    assert parse_arguments(CoordinatorArguments, [*bert, '--model={"model_type": "bert"}']).tokenizer


def test_the_demos_llama_is_only_for_its_own_task():
    assert parse_arguments(DemoArguments, ["--task=image_classification"]).model is None


def test_a_model_from_a_flag_replaces_the_files(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert coordinator("--model_config_path", str(tmp_path / "config.json")).model is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target_bach_size", "8"], "unknown flag --target_bach_size; did you mean --target_batch_size"),
        (["--max_step", "8"], "did you mean --max_steps"),
        (["--max_steps"], "--max_steps: expected one argument"),
        (["--max_steps", "-1"], "--max_steps: '-1' .* greater than 0"),
        (["--output_dir", ""], "--output_dir: the value is empty"),
        (["--output_dir", TINY], "is a file"),
        (["--data", "no-such-file.txt"], "--data: .*no-such-file.txt' does not exist"),
        (["--model_config_path", "no-such-file.json"], "does not exist"),
        (["--initial_peers"], "list is empty"),
        (["--monitor_only"], "pass --initial_peers"),
        (["--client_mode"], "could not dial"),
        (["--hub_repo", "https://example.org/a/b"], "owner/name"),
        (["--hub_repo", "a/b", "--store_checkpoints", "False"], "turn store_checkpoints on"),
        (["--run_id", "a", "--experiment_prefix", "b"], "keep one"),
        (["--dht_listen_on", "31337"], "not IP:PORT"),
        (["--config", "no-such-file.yaml"], "does not exist"),
        (["stray.yaml"], "follows no flag.*--config"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        coordinator(*flags)


def test_an_empty_variable_never_starts_a_new_run(monkeypatch):
    monkeypatch.setenv("HIVETRAIN_INITIAL_PEERS", "")
    with pytest.raises(ConfigError, match=r"HIVETRAIN_INITIAL_PEERS: .*empty string"):
        coordinator()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(from_yaml, encoding):
    text = MINIMAL + "  rms_norm_eps: 1e-5\n  hidden_size: 064\nlearning-rate: 3e-4\t\nmax_steps: 1e4\nseed: 010\n"
    arguments = from_yaml(text.replace("test", "1.10").replace("\n", "\r\n"), encoding)
    assert (arguments.run_id, arguments.learning_rate, arguments.max_steps, arguments.seed) == ("1.10", 3e-4, 10000, 10)
    assert arguments.model == {"model_type": "llama", "rms_norm_eps": 1e-5, "hidden_size": 64}


def test_numbers_and_tabs_as_people_write_them(from_yaml):
    text = "run_id:\ttest\ntarget_batch_size: 10_000\nmax_tokens: 1e9\t# a billion\nmodel:\n\tmodel_type: llama\n"
    arguments = from_yaml(text)
    assert (arguments.target_batch_size, arguments.max_tokens) == (10_000, 10**9)
    assert (arguments.run_id, arguments.model) == ("test", {"model_type": "llama"})


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_every_config_is_valid_and_ends(config):
    run = parse_arguments(CoordinatorArguments, ["--config", str(config)]).run_settings()
    assert run.expected_steps or run.num_train_epochs


def test_albert_large_has_the_known_recipe():
    recipe = {"optimizer": "lamb", "learning_rate": 0.00176, "weight_decay": 0.01, "clamp_value": 10000, "debias": True}
    recipe |= {"warmup_steps": 5000, "target_batch_size": 4096, "sequence_length": 512, "task": "albert"}
    arguments = parse_arguments(CoordinatorArguments, ["--config", str(ROOT / "configs/albert-large.yaml")])
    assert arguments.model_dump(include=set(recipe)) == recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "run_id: again\n", "line 5: 'run_id' is also set on line 1"),
        (MINIMAL + "  model_type: gpt2\n", "line 5: 'model_type' is also set on line 4"),
        (MINIMAL + "run-id: again\n", "line 5: run-id repeats"),
        (MINIMAL + "\thidden_size: 8\n", "line 5: mapping values are not allowed"),
        (MINIMAL + "learnig_rate: 0.1\n", "line 5: learnig_rate: no such setting; did you mean learning_rate"),
        (MINIMAL + "max_steps: 1,000\n", "line 5: max_steps: '1,000'"),
        (MINIMAL + "version: 2\n", "upgrade hivetrain"),
        (MINIMAL + "seed: !!python/object/apply:os.getpid []\n", "line 5: could not determine a constructor"),
        (MINIMAL + "seed: [1\n", "line 6"),
        (MINIMAL + "data:\n", "line 5: data: the value is empty"),
        ("# nothing\n", "has no settings"),
        ("run_id=test\n", "has no settings"),
        ("run_id: test\n", "target_batch_size is missing"),
    ],
)
def test_bad_yaml_is_named_with_its_line(from_yaml, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        from_yaml(text)
    assert str(caught.value).isprintable()


def test_the_demos_default_is_the_tiny_config():
    assert parse_arguments(DemoArguments, []) == parse_arguments(DemoArguments, ["--config", TINY])


def test_every_setting_is_documented():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/settings.md").read_text()))
    assert {name for command, _ in _COMMANDS.values() for name in command.model_fields} - documented == set()


def test_epochs_on_the_command_line_replace_the_configs_end(tmp_path):
    (path := tmp_path / "run.yaml").write_text(
        "run_id: r\nmodel: gpt2\ntarget_batch_size: 8\nmax_steps: 200\nmax_tokens: 5000\n"
    )
    arguments = parse_arguments(CoordinatorArguments, [f"--config={path}", "--num_train_epochs=3"])
    assert (arguments.max_steps, arguments.max_tokens, arguments.num_train_epochs) == (None, None, 3)


def test_a_config_that_comes_with_hivetrain_goes_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_arguments(CoordinatorArguments, ["--config=albert"]).task == "albert"
    with pytest.raises(ConfigError, match="pass --config albert"):
        parse_arguments(CoordinatorArguments, ["--config=configs/albert.yaml"])
