import json
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.errors import ConfigError
from hivetrain.tasks import load_task, prepare_job
from tests.support.jobs import SMALL_LLAMA, small_settings, small_task

TEXT = "Bees dance to tell the hive where the flowers are, and the caf\xe9 sells their honey.\n" * 40


@pytest.fixture
def pretrained(tmp_path):
    """A folder with a small GPT-2 in bf16 and its own tokenizer."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    trained.save(str(tmp_path / "trained.json"))
    folder = tmp_path / "pretrained"
    PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "trained.json"), eos_token="<end>").save_pretrained(folder)
    config = GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2, n_positions=32, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("config", sorted(Path(__file__).parents[2].glob("configs/tiny*.yaml")), ids=lambda p: p.name)
def test_the_tiny_configs_have_the_reference_model(tmp_path, config):
    settings = parse_arguments(CoordinatorArguments, ["--config", str(config)]).job_settings()
    assert load_task(*prepare_job(settings, tmp_path)).build_model(True).num_parameters() == 492_160


def test_a_restart_gives_the_same_job_and_files(tmp_path):
    job, files = prepare_job(small_settings(), tmp_path)
    content = files["text"].read_bytes()
    files["text"].write_text("damaged")
    assert prepare_job(small_settings(), tmp_path) == (json.loads(json.dumps(job, allow_nan=False)), files)
    assert files["text"].read_bytes() == content


def test_another_text_leaves_the_earlier_copy(tmp_path):
    source = tmp_path / "text.txt"
    source.write_text(TEXT)
    _, first = prepare_job(small_settings(data=source), tmp_path / "run")
    source.write_text(TEXT.upper())
    _, second = prepare_job(small_settings(data=source), tmp_path / "run")
    assert (first["text"].read_text(), second["text"].read_text()) == (TEXT, TEXT.upper())


def test_a_windows_file_gives_the_same_copy(tmp_path):
    (tmp_path / "unix.txt").write_bytes(TEXT.encode())
    (tmp_path / "windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    unix, windows = (prepare_job(small_settings(data=path), tmp_path / "run") for path in tmp_path.glob("*.txt"))
    assert unix == windows


def test_a_pretrained_model_starts_from_its_weights_in_fp32(tmp_path, pretrained):
    model = small_task(tmp_path / "run", model=str(pretrained)).build_model(initial_weights=True)
    expected = GPT2LMHeadModel.from_pretrained(pretrained, dtype=torch.float32)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert model.training


def test_a_trainer_needs_only_the_runs_files(tmp_path, pretrained):
    job, files = prepare_job(small_settings(model=str(pretrained)), tmp_path / "run")
    ids = AutoTokenizer.from_pretrained(pretrained)(TEXT).input_ids
    shutil.rmtree(pretrained)
    task = load_task(job, files)
    model = task.build_model(initial_weights=False)
    assert task.loss(model, task.batch("a", 0, 2))[0].isfinite()
    model.save_pretrained(tmp_path / "saved")
    task.tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved(TEXT).input_ids, saved.eos_token) == (ids, "<end>")


def test_changed_pretrained_weights_change_the_job(tmp_path, pretrained):
    before, _ = prepare_job(small_settings(model=str(pretrained)), tmp_path / "run")
    GPT2LMHeadModel(GPT2Config.from_pretrained(pretrained)).bfloat16().save_pretrained(pretrained)
    after, _ = prepare_job(small_settings(model=str(pretrained)), tmp_path / "run")
    assert before["pretrained"] != after["pretrained"]


def test_a_new_model_takes_its_vocabulary_from_the_tokenizer(tmp_path, pretrained):
    task = small_task(tmp_path / "run", tokenizer=str(pretrained))
    config = task.build_model(True).config
    assert (config.vocab_size, config.eos_token_id) == (len(task.tokenizer), task.tokenizer.eos_token_id)
    assert config.vocab_size > 256


def test_a_config_file_may_have_extra_keys_but_no_misspelt_one(tmp_path):
    settings = small_settings(model=None, model_config_path=str(tmp_path))
    values = {key: value for key, value in SMALL_LLAMA.items() if key != "intermediate_size"}
    (tmp_path / "config.json").write_text(json.dumps(values | {"intermediate_size": 32, "is_llama_config": True}))
    assert prepare_job(settings, tmp_path)[0]["model"]["intermediate_size"] == 32
    (tmp_path / "config.json").write_text(json.dumps(values | {"intermediate_sise": 32}))
    with pytest.raises(ConfigError, match="did you mean intermediate_size"):
        prepare_job(settings, tmp_path)


def test_a_config_file_loses_the_keys_that_name_code(tmp_path):
    extra = {"auto_map": {"AutoModelForCausalLM": "theirs.Model"}, "attn_implementation": "someone/kernel"}
    (tmp_path / "config.json").write_text(json.dumps(SMALL_LLAMA | extra), encoding="utf-8-sig")
    job, _ = prepare_job(small_settings(model=None, model_config_path=str(tmp_path / "config.json")), tmp_path)
    assert job["model"]["hidden_size"] == 16
    assert not job["model"].keys() & extra.keys()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"hidden_size": 16}, "has no model_type"),
        ({"model_type": "lama"}, "did you mean llama"),
        (SMALL_LLAMA | {"hiden_size": 16}, "did you mean hidden_size"),
        (SMALL_LLAMA | {"hidden_size": "wide"}, "hidden_size"),
        (SMALL_LLAMA | {"hidden_act": "nothing"}, "cannot be built"),
        (SMALL_LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 3}, "model"),
        (SMALL_LLAMA | {"vocab_size": 100}, "tokenizer has 256 tokens"),
        (SMALL_LLAMA | {"max_position_embeddings": 8}, "only 8 positions"),
        (SMALL_LLAMA | {"intermediate_size": 10**12}, "weights alone take"),
        ({"model_type": "xlm", "emb_dim": 16, "n_layers": 1, "n_heads": 2}, "sees the tokens"),
    ],
)
def test_a_bad_model_gets_one_line(tmp_path, model, message):
    with pytest.raises(ConfigError, match=message) as caught:
        small_task(tmp_path, model=model).build_model(True)
    assert str(caught.value).isprintable()
