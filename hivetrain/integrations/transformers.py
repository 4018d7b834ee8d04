"""`transformers.Trainer`, as a peer."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from hivetrain import extras
from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError, MismatchError
from hivetrain.integrations.batch_size import count_samples
from hivetrain.integrations.bootstrap import Stepped, enter_run, founds, overrides, restart_timer, resume
from hivetrain.integrations.progress import read_progress
from hivetrain.integrations.ranks.transformers import Share, TrainerRanks
from hivetrain.integrations.rotation import rotated
from hivetrain.integrations.seeding import new_seed, reseed_globals, reseed_loader
from hivetrain.integrations.weight_hashes import Requirement, quantization_requirements
from hivetrain.loop_checks.checksums import checksum, has_changed
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.tasks.base_precision import keep_quantized_layout

_NO_END = 10**9
# Where DeepSpeed and FSDP save an optimizer's state.
_SHARDED_STATES = ("global_step*", "optimizer.bin", "optimizer_0")
# The weight of a micro-batch with nothing to predict. At 0 its samples would not count toward the step.
_NEGLIGIBLE_WEIGHT = 1e-9


class _Batch(NamedTuple):
    inputs: Any
    # What `Trainer` calls `num_items_in_batch`.
    items: Any
    samples: int
    # The denominator of this rank's loss.
    weight: float


class CollaborativeTrainer(Trainer):
    """A `Trainer` whose steps are a run's. `collaboration` holds `CollaborativeOptimizer`'s settings.

    A founder's `max_steps`, `max_grad_norm` and batch size become the run's, unless `collaboration` sets them.
    All the ranks of a launch are one peer. While it trains, `peer` is the `CollaborativeOptimizer` on rank 0.
    """

    peer: CollaborativeOptimizer | None = None
    # A subclass that is written for one of TRL's trainers names it here.
    _supported_base: type = Trainer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Refuse TRL's other trainers, which count, buffer or generate their samples in ways of their own."""
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__:
            if base.__module__.startswith("trl.") and not issubclass(cls._supported_base, base):
                raise ConfigError(
                    f"TRL's {base.__name__} cannot be mixed with CollaborativeTrainer; "
                    "use CollaborativeSFTTrainer or CollaborativeDPOTrainer, since no other TRL trainer can join a run"
                )

    def __init__(self, *args: Any, collaboration: Mapping[str, Any], **kwargs: Any) -> None:
        extras.require("accelerate", "CollaborativeTrainer")
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1:
            raise ConfigError(
                "a run cannot use DataParallel; start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
            )
        has_ranks = self.args.world_size > 1 or self.is_deepspeed_enabled or self.is_fsdp_enabled
        self._ranks = TrainerRanks(self) if has_ranks else None
        if self.args.auto_find_batch_size:
            raise ConfigError("auto_find_batch_size starts training again, which a peer cannot; set the batch size")
        keep_quantized_layout(self.model)
        self._collaboration = dict(collaboration)
        self._resumed_from: str | None = None
        self._batches: Iterator[Any] | None = None
        self._undo = contextlib.ExitStack()
        # This callback goes first, so that the progress bar and the loggers begin with the run's step and length.
        self.callback_handler.callbacks.insert(0, _FollowTheRun(self))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._undo:
            self._batches = self._resumed_from = None
            return super().train(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self._ranks is None else self._ranks.preparing():
            return super()._prepare_for_training(*args, **kwargs)

    def _enter(self, state: TrainerState) -> None:
        own = {"max_steps": state.max_steps, "max_grad_norm": self.args.max_grad_norm or None}
        if "window_seconds" not in self._collaboration:
            own["target_batch_size"] = self.get_total_train_batch_size(self.args)
        # Unwrap the optimizer from Accelerate's wrapper.
        inner: Any = self.optimizer if self.is_deepspeed_enabled else self.optimizer.optimizer  # type: ignore[union-attr]
        schedule = self.lr_scheduler
        _require_ordinary_steps(inner)
        schedule.optimizer = inner  # type: ignore[union-attr]
        if not hasattr(inner.step, "_wrapped_by_lr_sched"):
            # The scheduler marked the wrapper's `step`, and would warn that it has been overridden.
            self._replace(inner, "step", functools.partial(inner.step))
            inner.step._wrapped_by_lr_sched = True
        found_or_join = functools.partial(self._found_or_join, inner, schedule, own)
        load_checkpoint = functools.partial(self._resume, inner, state.global_step)
        if self._ranks is None:
            load_checkpoint(peer := self._undo.enter_context(found_or_join(self.model)))
            stepped, self._progress = Stepped(peer), read_progress(peer)
        else:
            ranks = self._undo.enter_context(self._ranks.in_run(inner, schedule, found_or_join, load_checkpoint))
            stepped, self._progress = Stepped(ranks), ranks.progress
        self._undo.callback(vars(self).update, optimizer=inner, lr_scheduler=schedule)
        self.optimizer, self.lr_scheduler = stepped, Stepped(schedule)  # type: ignore[assignment]
        # Patch the instance, so that a subclass's `training_step` is still called for each micro-batch.
        self._replace(self, "training_step", self._take_step)
        self._gradient_callbacks = _GradientCallbacks(self)
        if self._gradient_callbacks.are_present:
            self._undo.callback(inner.register_step_pre_hook(self._gradient_callbacks.call).remove)
            self._replace(self.callback_handler, "on_pre_optimizer_step", lambda args, state, control: control)
        self._samples_seen = self._progress.total_samples
        if not founds(self._collaboration):
            # Start from 0, so that a joiner's first step counts the tokens of the whole run so far.
            state.num_input_tokens_seen = self._initial_num_input_tokens_seen = self._samples_seen = 0
        state.max_steps = self._progress.max_steps or _NO_END
        state.global_step = self._initial_global_step = self._globalstep_last_logged = self._progress.step

    def _found_or_join(
        self, inner: torch.optim.Optimizer, schedule: Any, own: dict[str, Any], model: Any
    ) -> CollaborativeOptimizer:
        requirements = self._requirements()
        # A run records its optimizer's attributes, and refuses a joiner whose own differ before it downloads anything.
        for name, requirement in requirements.items():
            self._replace(inner, name, requirement.value)
        try:
            self.peer = enter_run(inner, model, schedule, self._collaboration, own)
        except MismatchError as error:
            for name, requirement in requirements.items():
                if f"the optimizer's {name} " in str(error):
                    raise MismatchError(requirement.refusal) from None
            raise
        return self.peer

    def _requirements(self) -> dict[str, Requirement]:
        return quantization_requirements(self.model)

    def _replace(self, owner: object, name: str, value: Any) -> None:
        vars(owner)[name] = value
        self._undo.callback(vars(owner).pop, name)

    def _resume(self, inner: torch.optim.Optimizer, step: int, peer: CollaborativeOptimizer) -> None:
        """After `save_only_model` the optimizer and the schedule start afresh, as they do in `Trainer`."""
        if self._resumed_from is None or not founds(self._collaboration):
            return
        folder = Path(self._resumed_from)
        files = [folder / OPTIMIZER_NAME, folder / SCHEDULER_NAME]
        if all(file.is_file() for file in files):
            optimizer_state, scheduler_state = (torch.load(file, "cpu", weights_only=True) for file in files)
        elif any(any(folder.glob(pattern)) for pattern in _SHARDED_STATES):
            raise ConfigError(
                f"{folder} has a sharded optimizer state from outside a run, which a run cannot read; "
                "load the model from it, and leave resume_from_checkpoint out"
            )
        else:
            optimizer_state, scheduler_state = inner.state_dict(), None
        resume(peer, optimizer_state, step, scheduler_state)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._ranks is not None and (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            self._ranks.save_sharded(output_dir)
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Remove the limit on epochs, since the run decides when to stop. The last value sets the schedule's length."""
        _, self._steps_in_an_epoch, *counts, own_steps = super().set_initial_training_values(args, dataloader)
        asked = RunSettings.parse({"run_id": "any", "max_steps": self._collaboration.get("max_steps")}).max_steps
        return sys.maxsize, self._steps_in_an_epoch, *counts, asked or own_steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Return one micro-batch, which the loop treats as a whole step."""
        if self._batches is None:
            self._batches = self._endless_batches(epoch_iterator)
        batch = super().get_batch_samples(self._batches, 1, device)
        # The loop reads this next, to tell whether a step begins and ends here. `on_step_begin` puts it back.
        self.args.gradient_accumulation_steps = 1
        return batch

    def _endless_batches(self, first_epoch: Iterator[Any]) -> Iterator[Any]:
        """The founder reads what `Trainer` would. A joiner has seeds and a starting place of its own."""
        loader = self.callback_handler.train_dataloader
        if founds(self._collaboration):
            return itertools.chain(first_epoch, _epochs(loader, self.state.global_step // self._steps_in_an_epoch + 1))
        # A peer's ranks must shuffle alike, for each to take another part of the data.
        reseed_globals(seed := new_seed() if self._ranks is None else self._ranks.optimizer.on_first(new_seed))
        reseed_loader(getattr(loader, "base_dataloader", loader), seed)
        # Accelerate's sampler seeds itself with the epoch.
        return _epochs(rotated(loader, seed), first=seed)

    def _take_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Contributes micro-batches until the run has stepped."""
        state, began_at = self.state, self._progress.step
        restart_timer(self.peer)
        tokens_before, own_samples, own_loss, own_weight = state.num_input_tokens_seen, 0, 0.0, 0.0
        # The ranks exchange gradients for each micro-batch, so theirs are made of as many batches as they accumulate.
        count = 1 if self._ranks is None else self.args.gradient_accumulation_steps
        batches = [self._weigh(inputs, num_items_in_batch)]
        while True:
            batches += [self._next_batch() for _ in range(count - len(batches))]
            samples, loss, weight = self._contribute(model, batches)
            own_samples, own_loss, own_weight = own_samples + samples, own_loss + loss * weight, own_weight + weight
            for batch in batches:
                super()._track_num_input_tokens(batch.inputs)
                self.current_flos += int(self.floating_point_ops(batch.inputs))
            if self._progress.step != began_at or self._progress.finished:
                break
            self.control = self.callback_handler.on_substep_end(self.args, state, self.control)
            if self.control.should_training_stop:
                break
            batches = []
        # The loop itself counts the first batch's operations.
        self.current_flos -= int(self.floating_point_ops(inputs))
        self._count_the_runs_tokens(tokens_before, own_samples)
        state.max_steps = self._progress.max_steps or _NO_END
        # The loop adds one, and divides the sum of its losses by its count of steps.
        state.global_step = self._progress.step - 1
        total = sum(own_loss / own_weight if loss is None else loss for loss in self._progress.losses)
        return torch.tensor(float(total), device=self.args.device)

    def _next_batch(self) -> _Batch:
        assert self._batches is not None
        (inputs,), items = super().get_batch_samples(self._batches, 1, self.args.device)
        return self._weigh(inputs, items)

    def _count_samples(self, inputs: Any) -> int:
        return count_samples(inputs, self.callback_handler.train_dataloader)

    def _weigh(self, inputs: Any, items: Any) -> _Batch:
        samples = self._count_samples(inputs)
        # `Trainer` takes the mean over tokens if it has counted them, unless it is told that the loss ignores that.
        if items is None or getattr(self, "loss_is_scaled_for_ga", None) is False:
            return _Batch(inputs, items, samples, float(samples))
        if not items:
            return _Batch(inputs, items + 1, samples, _NEGLIGIBLE_WEIGHT)
        # With this setting `Trainer` has counted the tokens of all ranks, and scales each rank's loss to match.
        ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
        return _Batch(inputs, items, samples, float(items) / ranks)

    def _contribute(self, model: torch.nn.Module, batches: list[_Batch]) -> tuple[int, float, float]:
        """Send the batches as one micro-batch. Returns the whole peer's samples, loss and weight."""
        samples, weight = sum(each.samples for each in batches), sum(each.weight for each in batches)
        if self._ranks is None:
            assert self.peer is not None
            loss = self._backward(model, batches[0])
            self._unscale(self.peer)
            self.peer.step(batch_size=samples, weight=weight, loss=loss)
            self._progress = read_progress(self.peer, since=self._progress.step)
            self._gradient_callbacks.require_no_edit()
            return samples, loss, weight
        optimizer, loss = self._ranks.optimizer, 0.0
        all_samples, all_weight = optimizer.add_up([samples, weight])
        for batch in batches:
            # Gradients are summed over the batches, and averaged over the ranks.
            share = Share(batch.weight * self.args.world_size / all_weight, is_last=batch is batches[-1])
            with self._ranks.scaling(model, share):
                loss += share.factor * self._backward(model, batch)
            if not share.is_last:
                self.control = self.callback_handler.on_substep_end(self.args, self.state, self.control)
        self._unscale(optimizer)
        optimizer.step(batch_size=samples, weight=weight, loss=loss)
        self._progress = optimizer.progress
        return round(all_samples), loss, all_weight

    def _backward(self, model: torch.nn.Module, batch: _Batch) -> float:
        # The run takes the mean over batches, so a subclass must not divide by their number too.
        accumulation_steps, self.args.gradient_accumulation_steps = self.args.gradient_accumulation_steps, 1
        try:
            return float(type(self).training_step(self, model, batch.inputs, batch.items))
        finally:
            self.args.gradient_accumulation_steps = accumulation_steps

    def _unscale(self, optimizer: torch.optim.Optimizer) -> None:
        if (scaler := self.accelerator.scaler) is not None:
            scaler.unscale_(optimizer)
            scaler.update()

    def _count_the_runs_tokens(self, tokens_before: int, own_samples: int) -> None:
        """Estimate the run's tokens, assuming that other peers' samples are as long as this peer's."""
        total = max(self._progress.total_samples, self._samples_seen)
        own_tokens, new_samples = self.state.num_input_tokens_seen - tokens_before, total - self._samples_seen
        self.state.num_input_tokens_seen = tokens_before + own_tokens * new_samples // own_samples
        self._samples_seen = total

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """Do nothing, since `_take_step` has counted the tokens."""

    def _get_learning_rate(self) -> float:
        """Return the rate of the step just taken, which is what a plain `Trainer` logs."""
        rate = self._progress.learning_rate if isinstance(self.optimizer, Stepped) else None
        return super()._get_learning_rate() if rate is None else rate

    def _clip_grad_norm(self, model: torch.nn.Module) -> None:
        """Do nothing, since the run clips the mean gradient."""

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> float | None:
        """Return the norm that the run measured, since the model no longer has the gradients."""
        return self._progress.gradient_norm

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._resumed_from = checkpoint

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Only a founder restores its random state, since a joiner's checkpoint may be a copy of another peer's."""
        if founds(self._collaboration):
            super()._load_rng_state(checkpoint)


def _require_ordinary_steps(optimizer: torch.optim.Optimizer) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, LayerWiseDummyOptimizer) or hasattr(optimizer, "fused_backward"):
        raise ConfigError(f"{name} steps within the backward pass, before any peer has averaged; choose another optim")
    if hasattr(optimizer, "eval"):
        raise ConfigError(f"{name} changes the weights for each evaluation, on one peer alone; choose another optim")


def _epochs(loader: Any, first: int) -> Iterator[Any]:
    for epoch in itertools.count(first):
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        # Accelerate does not pass the epoch on to a batch sampler that it has divided among ranks.
        if hasattr(sampler := getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        batches = iter(loader)
        if (batch := next(batches, None)) is None:
            raise ConfigError("the training set gives no batch; if it is a generator, it must start again each epoch")
        yield batch
        yield from batches


class _GradientCallbacks:
    """Calls `on_pre_optimizer_step` within the run's step, where the model has the mean gradient, clipped.

    Callbacks may only read the gradient, since a coordinator has none and a joiner applies steps before its own have
    begun.
    """

    def __init__(self, trainer: CollaborativeTrainer) -> None:
        self._trainer, self._has_edited = trainer, False
        callbacks = trainer.callback_handler.callbacks
        self.are_present = any(overrides(each, TrainerCallback, "on_pre_optimizer_step") for each in callbacks)

    def call(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        parameters = [each for each in handler.model.parameters() if each.grad is not None]
        before = [checksum(each.grad) for each in parameters]
        assert trainer.peer is not None
        trainer.state.global_step = trainer.peer.global_step
        trainer.control = type(handler).on_pre_optimizer_step(handler, trainer.args, trainer.state, trainer.control)
        pairs = zip(parameters, before, strict=True)
        self._has_edited |= any(each.grad is None or has_changed(each.grad, earlier) for each, earlier in pairs)

    def require_no_edit(self) -> None:
        if self._has_edited:
            raise ConfigError(
                "a callback's on_pre_optimizer_step edits the gradients, which not every replica would; "
                "make that edit on every peer, in a register_step_pre_hook of the optimizer"
            )


class _FollowTheRun(TrainerCallback):
    def __init__(self, trainer: CollaborativeTrainer) -> None:
        self._trainer, self._last_step, self._accumulation_steps = trainer, 0, 1
        self._has_ended_epoch = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer._enter(state)
        self._last_step, self._accumulation_steps = state.global_step, args.gradient_accumulation_steps
        state.epoch = state.global_step / self._trainer._steps_in_an_epoch

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        args.gradient_accumulation_steps = self._accumulation_steps

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Log, save or evaluate if the step for it was skipped over, since a slow peer may take several at once."""

        def has_passed(interval: int) -> bool:
            return interval > 0 and state.global_step // interval > self._last_step // interval

        control.should_log |= args.logging_strategy == "steps" and has_passed(state.logging_steps)
        control.should_save |= args.save_strategy == "steps" and has_passed(state.save_steps)
        if args.eval_strategy == "steps" and args.eval_delay <= state.global_step:
            control.should_evaluate |= has_passed(state.eval_steps)
        state.epoch = state.global_step / self._trainer._steps_in_an_epoch
        self._has_ended_epoch = has_passed(self._trainer._steps_in_an_epoch)
        control.should_epoch_stop |= self._has_ended_epoch
        control.should_training_stop |= self._trainer._progress.finished
        self._last_step = state.global_step

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_epoch_stop and not (self._has_ended_epoch or control.should_training_stop):
            raise ConfigError("a callback sets should_epoch_stop, but one peer cannot cut the run's epoch short")
