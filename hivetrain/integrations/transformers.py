"""`transformers.Trainer`, as a peer."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_pt_utils import find_batch_size

from hivetrain import extras
from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError
from hivetrain.integrations.entering import Stepped, enter_run, founds, own_seed, resume, settings_of
from hivetrain.optimizer import CollaborativeOptimizer

_NO_END = 10**9


class CollaborativeTrainer(Trainer):
    """A `Trainer` whose steps are a run's. `collaboration` holds `CollaborativeOptimizer`'s settings.

    A founder's `max_steps`, `max_grad_norm` and batch size become the run's, unless `collaboration` sets them.
    While it trains, `peer` is the `CollaborativeOptimizer`.
    """

    peer: CollaborativeOptimizer

    def __init__(self, *args: Any, collaboration: Mapping[str, Any], **kwargs: Any) -> None:
        extras.require("accelerate", "CollaborativeTrainer")
        super().__init__(*args, **kwargs)
        if self.args.world_size > 1 or self.args.n_gpu > 1 or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ConfigError("a CollaborativeTrainer uses one device; start one for each, with CUDA_VISIBLE_DEVICES")
        if self.args.auto_find_batch_size:
            raise ConfigError("auto_find_batch_size starts training again, which a peer cannot; set the batch size")
        self._collaboration = dict(collaboration)
        self._resumed_from: str | None = None
        self._batches: Iterator[Any] = iter(())
        # First, so that the progress bar and the loggers begin with the run's step and length.
        self.callback_handler.callbacks.insert(0, _FollowTheRun(self))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._leave()

    def _enter(self, state: TrainerState) -> None:
        own = {"max_steps": state.max_steps, "max_grad_norm": self.args.max_grad_norm or None}
        if "window_seconds" not in self._collaboration:
            own["target_batch_size"] = self.get_total_train_batch_size(self.args)
        # Accelerate has wrapped it.
        inner, schedule = self.optimizer.optimizer, self.lr_scheduler  # type: ignore[union-attr]
        schedule.optimizer = inner  # type: ignore[union-attr]
        self.peer = enter_run(inner, self.model, schedule, self._collaboration, own)  # type: ignore[arg-type]
        self._own = inner, schedule
        self.optimizer, self.lr_scheduler = Stepped(self.peer), Stepped(schedule)  # type: ignore[assignment]
        # The peer's own groups may hold masters, which have no gradients.
        self._scaled = SimpleNamespace(
            param_groups=[{"params": list(self.accelerator.unwrap_model(self.model).parameters())}]
        )
        if (folder := self._resumed_from) is not None and founds(self._collaboration):
            saved = (
                torch.load(Path(folder, name), "cpu", weights_only=True) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)
            )
            resume(self.peer, next(saved), state.global_step, next(saved))
        self._batches = _endless(self.callback_handler.train_dataloader, own_seed(self.peer))
        state.max_steps = settings_of(self.peer).max_steps or _NO_END
        state.global_step = self._initial_global_step = self._globalstep_last_logged = self.peer.global_step

    def _leave(self) -> None:
        if isinstance(self.optimizer, Stepped):
            self.peer.close()
            self.optimizer, self.lr_scheduler = self._own
            self._resumed_from = None

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """The run decides when to stop, and not a count of epochs. The schedule is built for the last value."""
        _, *counts, own_steps = super().set_initial_training_values(args, dataloader)
        asked = RunSettings.parse({"run_id": "any", "max_steps": self._collaboration.get("max_steps")}).max_steps
        return sys.maxsize, *counts, asked or own_steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        return super().get_batch_samples(self._batches, 1, device)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Contributes micro-batches until the run has stepped."""
        peer, began_at, losses = self.peer, self.peer.global_step, []
        while True:
            losses.append(super().training_step(model, inputs, num_items_in_batch))
            if (scaler := self.accelerator.scaler) is not None:
                scaler.unscale_(self._scaled)
                scaler.update()
            peer.step(batch_size=find_batch_size(inputs), weight=num_items_in_batch, loss=losses[-1])
            if peer.global_step != began_at or peer.finished:
                break
            (inputs,), num_items_in_batch = self.get_batch_samples(self._batches, 1, self.args.device)
        # The organiser can move the run's end.
        self.state.max_steps = settings_of(peer).max_steps or _NO_END
        # The loop adds one, and divides the sum of its losses by its count of steps.
        self.state.global_step = peer.global_step - 1
        return torch.stack(losses).mean() * max(1, peer.global_step - began_at)

    def _get_learning_rate(self) -> float:
        """That of the step just taken, as the loop logs by itself."""
        commit = self.peer.last_commit if isinstance(self.optimizer, Stepped) else None
        return super()._get_learning_rate() if commit is None else commit.learning_rate or 0.0

    def _clip_grad_norm(self, model: torch.nn.Module) -> None:
        """The run clips the mean."""

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> None:
        """The gradients have gone to the run."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._resumed_from = checkpoint


def _endless(loader: Any, seed: int) -> Iterator[Any]:
    for epoch in itertools.count(seed):
        loader.set_epoch(epoch)
        batches = iter(loader)
        if (first := next(batches, None)) is None:
            raise ConfigError("the training set gives no batch; if it is a generator, it must start again each epoch")
        yield first
        yield from batches


class _FollowTheRun(TrainerCallback):
    def __init__(self, trainer: CollaborativeTrainer) -> None:
        self._trainer, self._last_step = trainer, 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer._enter(state)
        self._last_step = state.global_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """A slow peer takes several steps at once, and may pass the one at which something was due."""

        def has_passed(strategy: str, interval: int) -> bool:
            return strategy == "steps" and interval > 0 and state.global_step // interval > self._last_step // interval

        control.should_log |= has_passed(args.logging_strategy, state.logging_steps)
        control.should_evaluate |= has_passed(args.eval_strategy, state.eval_steps)
        control.should_save |= has_passed(args.save_strategy, state.save_steps)
        control.should_training_stop |= self._trainer.peer.finished
        self._last_step = state.global_step
