"""Alone in a run, `CollaborativeTrainer` must do what `Trainer` does."""

import pytest
import torch
import transformers

import hivetrain
from hivetrain.errors import ConfigError
from tests.support.faults import take_steps
from tests.support.jobs import SMALL_LLAMA
from tests.support.swarm import LOOPBACK

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler.step:UserWarning")

RUN = {"run_id": "own", "host_maddrs": LOOPBACK, "compression": "none"}
TOKENS = torch.randint(1, 32, (256, 12), generator=torch.Generator().manual_seed(0))
# Every third sample has nothing to predict, and the others have unequal numbers of labels.
MASKED = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < (12 if n % 3 == 0 else n % 7), -100)}
    for n, row in enumerate(TOKENS[:12])
]
RAGGED = [{"input_ids": row[: 4 + n % 8].tolist()} for n, row in enumerate(TOKENS[:16])]


def trainer_of(folder, run=None, rows=MASKED, collator=None, callbacks=None, mixin=object, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(vocab_size=32, attention_dropout=0.2, **SMALL_LLAMA)
    values = {"max_steps": 6, "learning_rate": 0.5, "optim": "sgd", "max_grad_norm": 0.5, "warmup_steps": 2}
    values |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 2, "save_steps": 4}
    values |= {"include_num_input_tokens_seen": "all", "use_cpu": True, "disable_tqdm": True}
    parts = {"model": transformers.AutoModelForCausalLM.from_config(config), "train_dataset": rows}
    parts |= {"args": transformers.TrainingArguments(folder, **values | changes), "data_collator": collator}
    base = hivetrain.CollaborativeTrainer if run else transformers.Trainer
    kind = base if mixin is object else type("Own", (mixin, base), {})
    return kind(callbacks=callbacks, **parts, **{"collaboration": run} if run else {})


def logged(trainer, key):
    return {line["step"]: line[key] for line in trainer.state.log_history if key in line}


def assert_alike(peer, alone):
    torch.testing.assert_close(peer.model.state_dict(), alone.model.state_dict())
    assert peer.state.global_step == peer.peer.global_step == alone.state.global_step
    for key in ("loss", "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen", "total_flos"):
        assert logged(peer, key) == pytest.approx(logged(alone, key), rel=1e-5) != {}


class DropsAGradient:
    def training_step(self, model, *arguments):
        loss = super().training_step(model, *arguments)
        model.model.norm.weight.grad = None
        return loss


class DividesByItself:
    def training_step(self, model, inputs, _):
        (loss := model(**inputs).loss / self.args.gradient_accumulation_steps).backward()
        return loss.detach()

    def _get_num_items_in_batch(self, *_):
        return None


class Unfreezes(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        model.model.layers.requires_grad_(state.epoch >= 1)


ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
CASES = {
    "epochs": {"max_steps": -1, "num_train_epochs": 2, "callbacks": [Unfreezes]},
    "empty micro-batches": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6},
    "flattened": {"rows": RAGGED, "collator": transformers.DataCollatorWithFlattening()},
    "a subclass": {"mixin": DropsAGradient},
    "a subclass that divides its loss": {"mixin": DividesByItself, "rows": ROWS},
}


@pytest.mark.parametrize("case", CASES)
def test_it_shuffles_trains_and_logs_as_it_does_alone(tmp_path, case):
    alone, peer = (trainer_of(tmp_path, run, **CASES[case]) for run in (None, RUN))
    for trainer in (alone, peer):
        transformers.set_seed(1)
        trainer.train()
    assert_alike(peer, alone)


@pytest.mark.parametrize(("saver", "only_model"), [(RUN, False), (None, False), (RUN, True)])
def test_it_resumes_as_it_does_alone(tmp_path, saver, only_model):
    def resumed(name, first_run, second_run):
        options = {"save_only_model": only_model, "max_steps": 8, "optim": "adamw_torch", "adam_epsilon": 0.1}
        trainer_of(tmp_path / name, first_run, **options).train()
        trainer = trainer_of(tmp_path / name, second_run, **options)
        trainer.train(resume_from_checkpoint=str(tmp_path / name / "checkpoint-4"))
        return trainer

    assert_alike(resumed("peer", saver, RUN), resumed("alone", None, None))


def test_the_runs_length_may_come_from_its_settings(tmp_path):
    (alone := trainer_of(tmp_path)).train()
    (peer := trainer_of(tmp_path, RUN | {"max_steps": "6"}, max_steps=4)).train()
    assert_alike(peer, alone)


def test_a_scaled_loss_is_unscaled_before_it_travels_also_with_offloaded_masters(tmp_path):
    (alone := trainer_of(tmp_path)).train()
    peer = trainer_of(tmp_path, RUN | {"offload_optimizer": True})
    # Accelerate makes one only on a GPU.
    peer.accelerator.scaler = torch.amp.GradScaler("cpu")
    peer.train()
    assert_alike(peer, alone)


class Reads(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_begin(self, args, state, control, **_):
        self.seen.append(100 + state.global_step)

    def on_substep_end(self, args, state, control, **_):
        self.seen.append(-state.global_step)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.seen += [state.global_step, model.model.norm.weight.grad.norm().item()]


def test_callbacks_see_each_micro_batch_and_the_steps_gradient(tmp_path):
    alone, peer = Reads(), Reads()
    trainer_of(tmp_path, callbacks=[alone]).train()
    trainer_of(tmp_path, RUN, callbacks=[peer]).train()
    assert peer.seen == pytest.approx(alone.seen, rel=1e-4)


class EditsGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.model.norm.weight.grad.data.mul_(2)


class EditsWeights(transformers.TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **_):
        model.model.norm.weight.data.mul_(2)


class EndsTheEpoch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = True


REFUSED = {"on_pre_optimizer_step": EditsGradients, "edited": EditsWeights, "should_epoch_stop": EndsTheEpoch}


@pytest.mark.parametrize("message", REFUSED)
def test_a_callback_that_acts_on_one_replica_is_refused(tmp_path, message):
    with pytest.raises(ConfigError, match=message):
        trainer_of(tmp_path, RUN, callbacks=[REFUSED[message]]).train()


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        raise AssertionError("it is refused first")


def test_an_optimizer_or_a_schedule_that_depends_on_one_peer_is_refused(tmp_path):
    trainer = trainer_of(tmp_path, RUN)
    trainer.lr_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.create_optimizer())
    with pytest.raises(ConfigError, match="counts steps"):
        trainer.train()
    trainer = trainer_of(tmp_path, RUN)
    trainer.optimizer = ScheduleFree(trainer.model.parameters())
    with pytest.raises(ConfigError, match="ScheduleFree changes the weights"):
        trainer.train()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    "data", [{"rows": ROWS}, {"rows": ROWS, "train_sampling_strategy": "sequential"}, {"rows": Stream()}]
)
def test_a_joiner_with_the_founders_script_takes_other_samples(swarm, tmp_path, data):
    def first_batch(run):
        trainer, seen = trainer_of(tmp_path, run, max_steps=1, **data), []
        trainer.model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].tolist()))
        trainer.train()
        return seen[0]

    host = trainer_of(tmp_path)
    settings = RUN | {"model": host.model, "target_batch_size": 4, "max_steps": 1, "max_grad_norm": 0.5}
    run = swarm.enter_context(hivetrain.CollaborativeOptimizer(host.create_optimizer(), **settings))
    assert first_batch(RUN | {"initial_peers": run.addresses}) != first_batch(None)


def test_a_slow_joiner_ends_the_epochs_and_counts_the_tokens_that_it_passes(swarm, tmp_path):
    host = trainer_of(tmp_path)
    settings = RUN | {"model": host.model, "target_batch_size": 2, "max_steps": 9, "max_grad_norm": 0.5}
    run = swarm.enter_context(hivetrain.CollaborativeOptimizer(host.create_optimizer(), **settings))

    class IsOvertaken(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            take_steps(run, 4, lambda: host.model(TOKENS[:2], labels=TOKENS[:2]).loss, seen_by=joiner.peer)

    joining = RUN | {"initial_peers": run.addresses}
    joiner = trainer_of(tmp_path, joining, callbacks=[IsOvertaken], logging_strategy="epoch")
    joiner.train()
    epochs, tokens = logged(joiner, "epoch"), logged(joiner, "num_input_tokens_seen")
    assert min(logged(joiner, "loss")) < 9 and epochs == {step: step / 3 for step in epochs}
    assert tokens[9] == run.last_commit.outcome.total_samples * TOKENS.shape[1]
