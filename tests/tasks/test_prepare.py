import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.errors import ConfigError
from hivetrain.tasks import load_task, prepare_job
from tests.support.jobs import SMALL_GPT2, SMALL_LLAMA, TEXT, small_settings, small_task


@pytest.mark.parametrize("config", sorted(Path(__file__).parents[2].glob("configs/tiny*.yaml")), ids=lambda p: p.name)
def test_the_tiny_configs_have_the_reference_model(tmp_path, config):
    settings = parse_arguments(CoordinatorArguments, ["--config", str(config)]).job_settings()
    assert load_task(*prepare_job(settings, tmp_path)).build_model(True).num_parameters() == 492_160


def stored(files):
    return {path.name: path.read_bytes() for path in files.folder.iterdir() if path.is_file()}


def test_a_restart_gives_the_same_job_and_mends_its_files(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    settings = small_settings(data=tmp_path / "text.txt")
    job, files = prepare_job(settings, tmp_path / "run")
    before = stored(files)
    for path in [files.path("index"), *files.folder.glob("*.shard")]:
        path.write_text("damaged")
    again, files = prepare_job(settings, tmp_path / "run")
    assert (again, stored(files)) == (json.loads(json.dumps(job, allow_nan=False)), before)


def test_a_restart_does_not_tokenise_again(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text(TEXT)
    first = prepare_job(settings := small_settings(data=tmp_path / "text.txt"), tmp_path / "run")[1].paths
    monkeypatch.delattr("hivetrain.data.sharding.shard_corpus")
    assert prepare_job(settings, tmp_path / "run")[1].paths == first


def test_another_text_leaves_the_earlier_copy(tmp_path):
    source = tmp_path / "text.txt"
    source.write_text(TEXT)
    first = stored(prepare_job(small_settings(data=source), tmp_path / "run")[1])
    source.write_text(TEXT.upper())
    assert stored(prepare_job(small_settings(data=source), tmp_path / "run")[1]).items() > first.items()


@pytest.mark.parametrize("tied", [True, False])
def test_a_new_models_embeddings_are_tied_on_request(tmp_path, tied):
    model = small_task(tmp_path, tie_embeddings=tied).build_model(True)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied


@pytest.mark.parametrize(
    ("model", "inner", "outputs"),
    [
        (SMALL_LLAMA | {"hidden_size": 128, "num_hidden_layers": 4}, "q_proj", ["o_proj", "down_proj"]),
        (SMALL_GPT2 | {"n_embd": 128, "n_layer": 4}, "c_attn", ["attn.c_proj", "mlp.c_proj"]),
    ],
)
def test_gpt_neox_draws_small_weights_and_wangs_for_the_residual_stream(tmp_path, model, inner, outputs):
    weights = small_task(tmp_path, model=model, initialization="gpt_neox").build_model(True).state_dict()
    for ending, wanted in [(inner, (2 / 5 / 128) ** 0.5), *((each, 2 / 4 / 128**0.5) for each in outputs)]:
        spreads = [weight.std().item() for name, weight in weights.items() if name.endswith(f"{ending}.weight")]
        assert spreads == pytest.approx([wanted] * 4, rel=0.05)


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
    assert task.loss(model, task.batch(range(2)))[0].isfinite()
    model.save_pretrained(tmp_path / "saved")
    task.tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved(TEXT).input_ids, saved.eos_token) == (ids, "<end>")


def test_a_base_whose_index_names_a_pickle_is_refused(tmp_path, pretrained):
    job, files = prepare_job(small_settings(model=str(pretrained), lora_rank=1), tmp_path / "run")
    del files.paths["base-model.safetensors"]
    files.keep("base-model.safetensors.index.json", b'{"metadata": {}, "weight_map": {"a": "model.bin"}}', ".json")
    with pytest.raises(ConfigError, match="names other files"):
        load_task(job, files).build_model(initial_weights=False)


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
