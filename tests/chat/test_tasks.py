import math
from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hivetrain.checkpoints.weights import save_weights
from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.hardware import HardwareSettings
from hivetrain.config.job import Recipe
from hivetrain.config.sources import parse_arguments
from hivetrain.errors import ConfigError, MismatchError
from hivetrain.tasks.base import evaluating
from hivetrain.tasks.chat.rewards import Rewards
from hivetrain.tasks.chat.sampling import Choice
from hivetrain.trainer.batch_size import BatchSize
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.prefetch import build_pieces
from tests.support.chats import chat_task, example_at, save_chat_model

CPU = torch.device("cpu")
# About half of a random model's completions have it.
OWN = {"grpo": {"rewards": "pattern", "reward_pattern": "[a-m]"}, "sft": {}, "dpo": {}}


def gradient_of(task, model, indices, hardware=None, **settings):
    engine = Engine(task, model, hardware or Hardware(CPU), HardwareSettings(**settings))
    result = engine.backward(build_pieces(task, indices))
    return torch.cat([each.flatten() for each in engine.gradients()]).cpu() * result.weight


def cosine(first, second):
    return float(torch.cosine_similarity(first, second, dim=0))


@pytest.mark.parametrize("name", OWN)
def test_a_sample_does_not_depend_on_the_rest_of_its_batch_or_on_recomputing(tmp_path, name):
    task = chat_task(tmp_path, name, lora_rank=2, **OWN[name])
    model = task.build_model(initial_weights=True)
    alone = sum(gradient_of(task, model, [index]) for index in range(4))
    assert alone.norm() > 0.01
    torch.testing.assert_close(
        gradient_of(task, model, range(4), gradient_checkpointing=True), alone, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", OWN)
def test_mixed_precision_gives_nearly_the_same_gradient(tmp_path, name, device):
    pytest.importorskip("trl")
    task = chat_task(tmp_path, name, lora_rank=2, **OWN[name])
    exact = gradient_of(task, task.build_model(initial_weights=True), range(4))
    model = task.build_model(initial_weights=True).to(device)
    mixed = gradient_of(task, model, range(4), Hardware(torch.device(device), "bf16"))
    assert cosine(exact, mixed) > (0 if name == "grpo" else 0.99) and 0.3 < mixed.norm() / exact.norm() < 3
    assert math.isfinite(task.evaluate(model, 2)["loss"]) and len(task.sample_generations(model)) == 3


def test_a_head_that_caps_its_logits_keeps_its_cap(tmp_path):
    folder = save_chat_model(tmp_path / "tokenizer")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    gemma = {"model_type": "gemma2", "final_logit_softcapping": 0.05, **sizes}
    task = chat_task(tmp_path, "sft", model=gemma, tokenizer=str(folder))
    model, example = task.build_model(initial_weights=True), example_at(task, 0)
    tokens, labels = torch.tensor(example.tokens), torch.tensor(np.where(example.is_answer, example.tokens, -100))
    torch.testing.assert_close(task.loss(model, task.batch([0]))[0], model(tokens[None], labels=labels[None]).loss)


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_dropout_is_off_where_two_passes_are_compared(tmp_path, name):
    folder = save_chat_model(tmp_path / "noisy", attention_dropout=0.5)
    task = chat_task(tmp_path, name, model=folder, lora_rank=2, lora_dropout=0.5, **OWN[name])
    model, tokens = task.build_model(initial_weights=True), torch.arange(8)[None]
    with evaluating(model):
        quiet = model(tokens).logits
    assert model.training and torch.equal(model(tokens).logits, quiet)


def test_dpo_refuses_to_start_from_an_adapter_that_its_reference_would_lack(tmp_path):
    task = chat_task(tmp_path, "sft", lora_rank=2)
    save_weights(task.build_model(initial_weights=True), tmp_path / "adapter")
    with pytest.raises(ConfigError, match="merge the two with `hivetrain export`"):
        chat_task(tmp_path, "dpo", model=tmp_path / "adapter", lora_rank=2)


def test_tokens_are_drawn_by_their_probabilities():
    scores, draws = torch.tensor([[0.0, -math.inf, 1.0, 2.0, 9.0]]), torch.linspace(0, 0.9999, 10_000)[:, None]
    chosen = Choice(4, draws, temperature=2.0)(None, scores.expand(len(draws), -1)).argmax(-1)
    torch.testing.assert_close(chosen.bincount() / len(draws), (scores[0, :4] / 2).softmax(0), atol=1e-3, rtol=0)


def test_an_answer_stops_at_the_end_of_its_turn_which_is_not_the_end_token(tmp_path):
    task = chat_task(tmp_path, "grpo", max_completion_length=200, num_generations=8)
    stops = task.tokenizer.convert_tokens_to_ids(["<end>", "<over>"])
    completed, _ = task.roll_out(task.build_model(initial_weights=True), task.batch(range(2)).inputs)
    answers = [each.tokens[each.is_answer].tolist() for each in completed]
    assert task.job.stop_tokens == stops and any(answer[-1] == stops[1] for answer in answers)
    assert not any(set(answer[:-1]) & set(stops) for answer in answers)


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact", "Paris", " Paris\n", "Paris is it"),
        ("exact", 7, "7", "7.0"),
        ("number", "3 * 4 = 12\n#### 1,200", "5 and then $1200.00.", "1200 or 5"),
        ("number", -5, "It is -$5", "10-5"),
        ("exact", 4.0, "4", "5"),
        ("number", r"\boxed{\frac{3}{2}}", "1.5", "2"),
        ("number", 1e-07, "1/10000000", "1/0"),
        ("number", 0.5, "About .5", "Done.5"),
        ("number", "72", "72", "__import__('os').abort()"),
        ("pattern", None, "so\n#### 3", "#### three"),
    ],
)
def test_built_in_rewards(reward, answer, right, wrong):
    rewards = Rewards(Recipe(rewards=[reward], reward_pattern=r"#### \d+$"), ())
    records = [{"prompt": "a", "answer": answer}, {"prompt": [{"role": "user", "content": "a"}], "answer": answer}]
    assert rewards.score(records * 2, [right, right, wrong, wrong], [[]] * 4) == [1, 1, 0, 0]


def test_a_reward_of_the_organisers_needs_the_volunteers_consent(tmp_path, monkeypatch):
    (tmp_path / "consent.py").write_text("def given(score, **_):\n    return score\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MismatchError, match="pass --rewards consent:given"):
        Rewards(Recipe(rewards=["consent:given"]), ["other:reward"])
    with pytest.raises(ConfigError, match="no reward 'numbers' is installed; did you mean number"):
        Rewards(Recipe(rewards=["numbers"]), ["numbers"])
    installed = EntryPoints([EntryPoint("given", "consent:given", "hivetrain.rewards")])
    monkeypatch.setattr("hivetrain.tasks.chat.rewards.entry_points", installed.select)
    rewards = Rewards(Recipe(rewards=["given", "consent:given"]), ["consent:given"])
    assert rewards.score([{"prompt": "a", "score": 2}, {"prompt": "a"}], ["", ""], [[], []]) == [4, 0]
    with pytest.raises(ConfigError, match="return a finite number for each completion"):
        rewards.score([{"prompt": "a", "score": math.nan}], [""], [[]])


def arguments_of(*flags):
    return parse_arguments(CoordinatorArguments, ["--run_id=a", "--target_batch_size=8", "--model=a/b", *flags])


def test_a_standby_allows_a_reward_without_naming_the_task():
    address = "/ip4/127.0.0.1/tcp/1/p2p/QmTsssdH5Z698v9bFUNmDWppvxdvcv6w1KesQzN3fR1KWh"
    arguments = parse_arguments(CoordinatorArguments, ["--standby", "--initial_peers", address, "--rewards=my:own"])
    assert arguments.job_settings().rewards == ["my:own"]


def test_a_chat_task_has_defaults_that_suit_a_pretrained_model():
    plain, adapter = arguments_of("--task=SFT"), arguments_of("--task=dpo", "--lora_r=8", "--max_length=64")
    assert (plain.learning_rate, plain.sequence_length, plain.run_settings().max_grad_norm) == (2e-5, 1024, 1)
    assert (adapter.job_settings().learning_rate, adapter.job_settings().sequence_length) == (pytest.approx(1e-5), 64)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task=grpo", "grpo has no reward"),
        ("--task=grpo --rewards=number --validators=coordinator", "a validator cannot check grpo"),
        ("--task=grpo --rewards=number --admission=open", "a validator cannot check grpo"),
        ("--task=grpo --rewards=pattern", "go together"),
        ("--task=grpo --rewards=pattern --reward_pattern=(", "not a regular expression"),
        ("--task=grpo --rewards=exact --sequence_length=256", "leaves no room for a prompt"),
        ("--task=sft --beta=0.5", "beta is for --task dpo"),
        ("--task=sft --packing=true", "a sample of its own"),
        ("--task=sft --columns=question=prompt", "'question' is not a column that a task reads"),
        ("--task=sft --base_precision=4bit", "set lora_rank"),
        ("--columns=prompt=question", "columns is for --task sft or dpo or grpo"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        arguments_of(*flags.split())


@pytest.mark.parametrize(("precision", "least_cosine"), [(None, 0.999), ("4bit", 0.9)])
def test_a_small_base_trains_after_an_evaluation_and_takes_the_planned_memory(tmp_path, precision, least_cosine):
    folder = save_chat_model(tmp_path / "base", dtype=torch.bfloat16)
    whole = chat_task(tmp_path, "sft", model=folder, lora_rank=2, base_precision="fp32")
    exact = gradient_of(whole, whole.build_model(initial_weights=True), range(4))
    task = chat_task(tmp_path, "sft", model=folder, lora_rank=2, base_precision=precision)
    model = task.build_model(initial_weights=True)
    task.evaluate(model, 2)
    assert least_cosine < cosine(exact, gradient_of(task, model, range(4))) < 1
    assert {each.dtype for each in model.parameters() if each.requires_grad} == {torch.float32}
    frozen = [each for each in model.parameters() if not each.requires_grad]
    assert {each.dtype for each in frozen} - {torch.uint8} == {torch.bfloat16}
    held = sum(each.nbytes + (each.quant_state.absmax.nbytes if each.dtype == torch.uint8 else 0) for each in frozen)
    assert task.frozen_bytes(task.architecture()) == pytest.approx(held, rel=1e-3)


def test_a_trainer_recomputes_activations_when_one_sample_does_not_fit(tmp_path):
    task = chat_task(tmp_path, "sft")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model").train()

    def run_out_of_memory(*_):
        if not model.is_gradient_checkpointing:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(run_out_of_memory)
    engine, size = Engine(task, model, Hardware(CPU), HardwareSettings()), BatchSize(2, CPU)
    results = [size.backward(engine, build_pieces(task, range(size.samples))) for _ in range(3)]
    assert [each is None for each in results] == [True, True, False] and size.samples == 1
