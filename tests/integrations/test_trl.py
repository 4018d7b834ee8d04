"""A step of two peers must be the one that TRL takes alone on the same records."""

import sys
import threading

import datasets
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
import trl

import hivetrain
from hivetrain.errors import ConfigError, MismatchError
from tests.support.jobs import SMALL_LLAMA
from tests.support.swarm import LOOPBACK, wait_until

RUN = {"run_id": "own", "host_maddrs": LOOPBACK, "compression": "none", "target_batch_size": 8}
# A late micro-batch would be computed on other weights than TRL's.
RUN |= {"max_staleness": 0}
WORDS = ["bees", "dance", "to", "tell", "the", "hive", "where", "good", "flowers", "grow"]
LETTERS = {letter: n for n, letter in enumerate(". abcdefghijklmnopqrstuvwxyz")}
TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(LETTERS, [])), eos_token="."
)
# The lengths differ, so that a mean over tokens is not a mean over records. Each epoch ends with a short batch.
PAIRS = [
    {"prompt": word, "chosen": " ".join(WORDS[n : n + 1 + n % 4]), "rejected": WORDS[n - 2]}
    for n, word in enumerate(WORDS)
]
RECORDS = {"SFT": [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS], "DPO": PAIRS}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """The folders of two models that differ only in their weights."""
    config = transformers.AutoConfig.for_model(vocab_size=len(TOKENIZER), initializer_range=0.2, **SMALL_LLAMA)
    folders = [tmp_path_factory.mktemp("base") for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folders


class Recorder(transformers.TrainerCallback):
    """Keeps the records that a trainer has drawn and the commits that it has applied."""

    first_position = None

    def __init__(self, trainer):
        self.trainer, self.collate, self.records, self.commits = trainer, trainer.data_collator, [], []
        trainer.data_collator = self.record
        trainer.add_callback(self)

    def record(self, records):
        self.records += records
        return self.collate(records)

    def on_train_begin(self, args, state, control, **_):
        # A resumed peer goes on counting from its checkpoint's position.
        self.first_position = self.trainer.peer.position
        self.records[:0] = [None] * self.first_position

    def has_contributed(self):
        return self.first_position is not None and self.trainer.peer.position > self.first_position

    def on_train_end(self, args, state, control, **_):
        log = self.trainer.peer._manager.log
        self.commits = [entry.commit for entry in log.entries_after(log.base.step)]


def trainer_of(method, base, folder, run=None, adapter=None, quantization=None, ref_model=None, **changes):
    loading = {}
    if quantization:
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=quantization)
        loading = {"quantization_config": four_bits, "device_map": "cpu"}
    torch.manual_seed(0)
    parts = {"model": transformers.AutoModelForCausalLM.from_pretrained(base, **loading)}
    if adapter == "new":
        parts["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["model.norm"])
    elif adapter == "pretrained":
        parts["model"] = peft.get_peft_model(parts["model"], peft.LoraConfig(r=2, init_lora_weights=False))
    if ref_model:
        parts["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained(ref_model)
    values = {"max_steps": 3, "learning_rate": 0.02, "adam_epsilon": 0.1, "per_device_train_batch_size": 4}
    values |= {"logging_steps": 1, "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    parts["args"] = getattr(trl, f"{method}Config")(str(folder), pad_to_multiple_of=8, **values | changes)
    parts["train_dataset"] = datasets.Dataset.from_list(RECORDS[method])
    parts["processing_class"] = TOKENIZER
    if run is None:
        return getattr(trl, f"{method}Trainer")(**parts)
    return getattr(hivetrain, f"Collaborative{method}Trainer")(**parts, collaboration=run)


class WaitsFor(transformers.TrainerCallback):
    """Keeps a peer from filling its first step before the other has contributed to it."""

    def __init__(self, other):
        self.other = other

    def on_substep_end(self, args, state, control, **_):
        wait_until(self.other.has_contributed)


class Founded(transformers.TrainerCallback):
    def __init__(self):
        self.event = threading.Event()

    def on_train_begin(self, args, state, control, **_):
        self.event.set()


def start(swarm, founder, joiners, checkpoint=None):
    """Train the founder in a thread. Building a trainer resets Accelerate's global state, so the joiners come first."""
    founder.add_callback(founded := Founded())
    training = swarm.start(founder.train, checkpoint)
    training.add_done_callback(lambda _: founded.event.set())
    founded.event.wait()
    assert not training.done(), training.result()
    # A founder that still waits for a joiner would otherwise outlive a failed test.
    swarm.callback(founder.peer.close)
    for joiner in joiners:
        joiner._collaboration |= {"initial_peers": founder.peer.addresses, "join_timeout": 10}
    return training


def committed_records(*recorders):
    """The records of each step of the first peer's run."""
    drawn = {each.trainer.peer.peer_id: each.records for each in recorders}
    return [
        [record for share in commit.shares for span in share.positions for record in drawn[share.peer][slice(*span)]]
        for commit in recorders[0].commits
    ]


def assert_alike(peer, alone):
    weights = [dict(each.model.named_parameters()) for each in (peer, alone)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


QLORA = {"adapter": "new", "quantization": "nf4"}
CASES = {
    "SFT": {},
    "SFT of packed rows without padding": {"packing": True, "max_length": 32, "padding_free": True, "adapter": "new"},
    "DPO": {},
    "DPO with precomputed references": {"precompute_ref_log_probs": True},
    "DPO against a pretrained adapter": {"adapter": "pretrained"},
    "DPO against a 4-bit base": QLORA,
}


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_founder_and_a_late_joiner_take_the_steps_of_trl(swarm, bases, tmp_path, case):
    method, options = case[:3], CASES[case]

    def build(name, run, base=bases[0], **changes):
        return trainer_of(method, base, tmp_path / name, run, **options | changes)

    first = Recorder(build("first", RUN, save_strategy="steps", save_steps=1))
    first.trainer.train()
    founder = Recorder(build("founder", RUN | {"min_peers": 2}, ignore_data_skip=True))
    # Under an adapter the joiner is sent the reference, so its own base must not count.
    own_base = bases[1] if "adapter" in options and "quantization" not in options else bases[0]
    joiner = Recorder(build("joiner", RUN, own_base, per_device_train_batch_size=3))
    founder.trainer.add_callback(WaitsFor(joiner))
    joiner.trainer.add_callback(WaitsFor(founder))
    training = start(swarm, founder.trainer, [joiner.trainer], str(tmp_path / "first" / "checkpoint-1"))
    joiner.trainer.train()
    training.result()
    assert len(founder.commits[0].shares) == 2

    steps = [committed_records(first)[0], *committed_records(founder, joiner)]
    alone = build("alone", None, **{"precompute_ref_log_probs": False} if method == "DPO" else {})
    alone.get_train_dataloader = lambda: torch.utils.data.DataLoader(steps, None, collate_fn=alone.data_collator)
    alone.train()
    losses = [commit.loss for commit in (first.commits[0], *founder.commits)]
    assert losses == pytest.approx([line["loss"] for line in alone.state.log_history if "loss" in line], abs=1e-5)
    assert_alike(founder.trainer, alone)
    assert_alike(joiner.trainer, alone)
    joiner.trainer.save_model(tmp_path / "ours")
    alone.save_model(tmp_path / "theirs")
    torch.testing.assert_close(saved_in(tmp_path / "ours"), saved_in(tmp_path / "theirs"), rtol=0, atol=1e-5)


def saved_in(folder):
    (file,) = folder.glob("*.safetensors")
    return safetensors.torch.load_file(file)


def test_tokens_are_counted_for_a_model_that_takes_no_loss_arguments(bases, tmp_path):
    trainers = [trainer_of("SFT", bases[0], tmp_path, RUN, max_steps=1) for _ in range(2)]
    trainers[0].model_accepts_loss_kwargs = False
    for trainer in trainers:
        trainer.train()
    assert_alike(*trainers)


@pytest.mark.parametrize(
    ("founders", "joiners", "message"),
    [
        ({}, [{"base": 1}, {"ref_model": 1}, {"base": 1, "precompute_ref_log_probs": True}], "reference model"),
        ({"adapter": "new", "precompute_ref_log_probs": True}, [{"base": 1}], "reference model"),
        (QLORA, [{"base": 1}, {"quantization": "fp4"}], "quantized base"),
    ],
)
def test_a_joiner_is_refused_if_weights_that_it_is_not_sent_differ(swarm, bases, tmp_path, founders, joiners, message):
    def build(run, base=0, ref_model=None, **options):
        reference = None if ref_model is None else bases[ref_model]
        return trainer_of("DPO", bases[base], tmp_path, run, ref_model=reference, max_steps=1, **options)

    *refused, admitted = (build(RUN, **founders | changes) for changes in [*joiners, {}])
    training = start(swarm, build(RUN | {"min_peers": 2}, **founders), [*refused, admitted])
    for joiner in refused:
        with pytest.raises(MismatchError, match=f"this peer's {message} differs"):
            joiner.train()
    admitted.train()
    training.result()


@pytest.mark.parametrize("precomputes", [False, True])
def test_an_evaluation_leaves_a_4_bit_base_as_the_run_has_it(bases, tmp_path, monkeypatch, precomputes):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    trainer = trainer_of("DPO", bases[0], tmp_path, RUN, precompute_ref_log_probs=precomputes, **QLORA)
    before = [each.detach().clone() for each in trainer.model.parameters()]
    trainer.evaluate(datasets.Dataset.from_list(PAIRS))
    assert all(map(torch.equal, trainer.model.parameters(), before))


def test_a_reference_model_that_moves_is_refused(bases, tmp_path):
    with pytest.raises(ConfigError, match="sync_ref_model"):
        trainer_of("DPO", bases[0], tmp_path, RUN, sync_ref_model=True)
    trainer = trainer_of("DPO", bases[0], tmp_path, RUN)
    trainer.args.ref_model_sync_steps = 1
    trainer.add_callback(trl.SyncRefModelCallback(trainer.ref_model, trainer.accelerator))
    with pytest.raises(ConfigError, match="ref_model was edited"):
        trainer.train()


@pytest.mark.parametrize("name", ["GRPOTrainer", "DPOTrainer"])
def test_mixing_a_trl_trainer_in_is_refused(name):
    with pytest.raises(ConfigError, match=f"TRL's {name} cannot be mixed"):
        type("Own", (hivetrain.CollaborativeTrainer, getattr(trl, name)), {})


def test_a_missing_trl_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.delitem(sys.modules, "hivetrain.integrations.trl", raising=False)
    with pytest.raises(ConfigError, match=r"pip install trl .*\[chat\]"):
        _ = hivetrain.CollaborativeSFTTrainer
