"""What makes a Lightning strategy's trainer a peer, and such a strategy for one device."""

import contextlib
import copy
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from hivetrain import extras
from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError
from hivetrain.integrations.batch_size import count_samples
from hivetrain.integrations.bootstrap import Stepped, enter_run, founds, overrides, restart_timer, resume
from hivetrain.integrations.progress import Progress, read_progress
from hivetrain.integrations.rotation import rotated
from hivetrain.integrations.seeding import new_seed, reseed_globals, reseed_loader
from hivetrain.optimizer import CollaborativeOptimizer

extras.require("lightning", "A Lightning peer")

from lightning.pytorch import LightningModule, Trainer, callbacks  # noqa: E402
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy  # noqa: E402
from lightning.pytorch.trainer.states import TrainerFn  # noqa: E402

# A sharded model's checkpoint has the peer's state under this key, since Lightning divides or drops the usual one.
OPTIMIZER_STATES = "hivetrain_optimizer_states"

_REFUSED_CALLBACKS = {
    callbacks.StochasticWeightAveraging: "changes the schedule by one peer's epochs; use WeightAveraging",
    callbacks.GradientAccumulationScheduler: "cannot size a run's steps; use `hivetrain set` on target_batch_size",
    callbacks.ModelPruning: "prunes by one peer's epochs; prune before or after the run",
    callbacks.LearningRateFinder: "takes trial steps, which a run cannot undo; find the rate on one machine first",
    callbacks.BatchSizeFinder: "takes trial steps, which a run cannot undo; find the size on one machine first",
}


class PeerMixin(Strategy):
    """Goes before one of Lightning's strategies in a class's bases. Call `collaborate` before the strategy's setup."""

    def collaborate(self, settings: Mapping[str, Any]) -> None:
        self.peer: CollaborativeOptimizer | None = None
        self._settings = settings
        self._samples, self._loss = 0, torch.zeros(())
        # The number of the last batch that went to the run and left its step unfinished.
        self._batch_within_a_step: int | None = None
        self._undo = contextlib.ExitStack()
        if settings.get("offload_optimizer"):
            raise ConfigError("Lightning moves the optimizer's state to its device; leave offload_optimizer out")

    def setup(self, trainer: Trainer) -> None:
        """Reseed after the module's own `setup` has run, so that a seeded split of the data is the same on every
        peer.
        """
        if trainer.state.fn == TrainerFn.FITTING:
            reseed_globals(self._new_seed())
        super().setup(trainer)

    def process_dataloader(self, dataloader: object) -> object:
        if not self._trainer.training:
            return dataloader
        own = copy.copy(dataloader) if isinstance(dataloader, DataLoader) else dataloader
        reseed_loader(own, self._new_seed())
        return own if founds(self._settings) else rotated(own, self._new_seed())

    def _new_seed(self) -> int:
        """A peer's ranks must shuffle alike, for each to take another part of the data."""
        return self.broadcast(new_seed())

    def setup_optimizers(self, trainer: Trainer) -> None:
        self._configure_optimizers(trainer)
        self._refuse_what_a_run_cannot_obey(trainer)
        inner, schedules = self.optimizers[0], self.lr_scheduler_configs
        scheduler: Any = schedules[0].scheduler if schedules else None
        own: dict[str, Any] = {"max_steps": trainer.max_steps if trainer.max_steps > 0 else None}
        clip_step = self._take_over_clipping(trainer, inner)
        own["max_grad_norm"] = None if clip_step else self._clipping_limit or None

        def found_or_join(model: torch.nn.Module) -> CollaborativeOptimizer:
            self.peer = enter_run(inner, model, scheduler, self._settings, own, clip_step)
            return self.peer

        self.optimizers = [self._wrap(inner, scheduler, found_or_join)]
        for each in schedules:
            each.scheduler, each.frequency = Stepped(scheduler), sys.maxsize  # type: ignore[assignment]
            # At that frequency Lightning never steps the scheduler. If a module does, the real step lets the peer
            # refuse it.
            vars(each.scheduler)["step"] = scheduler.step
        self._loss = torch.zeros((), device=self.root_device)
        self._count_the_runs_steps(trainer)

    def _wrap(
        self,
        inner: torch.optim.Optimizer,
        scheduler: Any,
        found_or_join: Callable[[torch.nn.Module], CollaborativeOptimizer],
    ) -> torch.optim.Optimizer:
        """Return the optimizer that the loop is to step."""
        return self._undo.enter_context(found_or_join(self._trainer.lightning_module))

    @property
    def _clipping_limit(self) -> float | None:
        return self._trainer.gradient_clip_val

    def _configure_optimizers(self, trainer: Trainer) -> None:
        """The module may size its schedule by the trainer's length, which must then be the run's."""
        if asked := RunSettings.parse({"run_id": "any", "max_steps": self._settings.get("max_steps")}).max_steps:
            trainer.fit_loop.epoch_loop.max_steps = asked
        had_data = trainer.train_dataloader is not None
        # DeepSpeed's strategy would leave this to its engine.
        Strategy.setup_optimizers(self, trainer)
        # Lightning loads the data this early only for a module that asks how many batches there are.
        has_counted_batches = trainer.train_dataloader is not None and not had_data
        if self.lr_scheduler_configs and has_counted_batches and 0 < trainer.estimated_stepping_batches < math.inf:
            # The schedule needs that many steps, however many of this peer's epochs they take.
            self._undo.callback(setattr, trainer.fit_loop, "max_epochs", trainer.max_epochs)
            trainer.fit_loop.epoch_loop.max_steps = int(trainer.estimated_stepping_batches)
            trainer.fit_loop.max_epochs = -1

    def _count_the_runs_steps(self, trainer: Any) -> None:
        """Make loggers and callbacks see a batch that does not finish the run's step as gradient accumulation."""
        loop = trainer.fit_loop.epoch_loop
        accumulates, self._batch_within_a_step = loop._should_accumulate, None
        vars(loop)["_should_accumulate"] = lambda: self._batch_within_a_step == loop.total_batch_idx or accumulates()
        self._undo.callback(vars(loop).pop, "_should_accumulate")
        trainer.callbacks.append(saver := _SavePassedSteps())
        self._undo.callback(trainer.callbacks.remove, saver)

    def _refuse_what_a_run_cannot_obey(self, trainer: Trainer) -> None:
        module, schedules = trainer.lightning_module, self.lr_scheduler_configs
        if len(self.optimizers) != 1 or not module.automatic_optimization:
            raise ConfigError("a run needs one optimizer, and automatic optimization")
        if len(schedules) > 1 or any(each.interval != "step" or each.frequency != 1 for each in schedules):
            raise ConfigError('a run has steps and no epochs; give it at most one scheduler, with "interval": "step"')
        if schedules and overrides(module, LightningModule, "lr_scheduler_step"):
            raise ConfigError(
                "a run steps its scheduler itself, and cannot call lr_scheduler_step; "
                "remove it, and write the schedule as a LambdaLR or a SequentialLR"
            )
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise ConfigError("a run cannot count the samples taken from dataloader_iter; take a batch instead")
        for kind, why in _REFUSED_CALLBACKS.items():
            if any(isinstance(callback, kind) for callback in trainer.callbacks):  # type: ignore[attr-defined]
                raise ConfigError(f"{kind.__name__} {why}")

    def _take_over_clipping(self, trainer: Trainer, inner: torch.optim.Optimizer) -> Callable[[int], None] | None:
        """Stops Lightning from clipping each micro-batch. Returns what clips a step, unless `max_grad_norm` can."""
        module, plugin = trainer.lightning_module, self.precision_plugin
        limit, algorithm, clip = trainer.gradient_clip_val, trainer.gradient_clip_algorithm, plugin._clip_gradients
        vars(plugin)["_clip_gradients"] = lambda *_, **__: None
        self._undo.callback(vars(plugin).pop, "_clip_gradients")

        def clip_step(steps_taken: int) -> None:
            self._step_counts.completed = steps_taken
            clip(module, inner, limit, gradient_clip_algorithm=algorithm)

        method = "by value" if limit and algorithm == "value" else None
        if overrides(module, LightningModule, "configure_gradient_clipping"):
            method = "by configure_gradient_clipping"
        # A joiner's optimizer must have the founder's attributes, so one that clips otherwise is refused by name.
        vars(inner)["gradient_clipping"] = f"{method} ({limit})" if method else "left to max_grad_norm"
        return clip_step if method else None

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self.peer is not None:
            self._resume(self.peer, checkpoint)

    def _resume(self, peer: CollaborativeOptimizer, checkpoint: Mapping[str, Any]) -> None:
        if not founds(self._settings):
            return
        if not (states := checkpoint.get(OPTIMIZER_STATES) or checkpoint.get("optimizer_states")):
            raise ConfigError(
                "this checkpoint has no whole optimizer state, since it was sharded outside a run or holds only "
                "weights; load its weights into the module, and leave ckpt_path out"
            )
        resume(peer, states[0], checkpoint["global_step"], next(iter(checkpoint["lr_schedulers"]), None))

    def on_train_start(self) -> None:
        super().on_train_start()
        self._follow(about_to_count=0)

    def on_validation_end(self) -> None:
        super().on_validation_end()
        restart_timer(self.peer)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if batch_idx % self._trainer.accumulate_grad_batches == 0:
            # Lightning is about to zero the gradients, also those that a module's `optimizer_step` has passed over.
            self._forget_batches()
        loaders = self._trainer.fit_loop._combined_loader
        assert loaders is not None
        self._count_batch(count_samples(batch, loaders.flattened[0]))

    def _count_batch(self, samples: int) -> None:
        self._samples += samples

    def _forget_batches(self) -> None:
        self._samples = 0
        self._loss.zero_()

    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Lightning has already divided the loss by the number of batches that it accumulates.
        self._loss += closure_loss.detach().reshape(())
        return super().backward(closure_loss, optimizer, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """The closure adds the last batch's loss before the peer reads it."""
        began_at = optimizer.global_step
        result = super().optimizer_step(optimizer, closure, model, batch_size=self._samples, loss=self._loss, **kwargs)
        self._forget_batches()
        self._follow(about_to_count=1)
        if optimizer.global_step == began_at:
            loop = self._trainer.fit_loop.epoch_loop
            self._batch_within_a_step, loop._batches_that_stepped = loop.total_batch_idx, began_at
        return result

    def _read_progress(self) -> Progress:
        assert self.peer is not None
        return read_progress(self.peer)

    def _follow(self, about_to_count: int) -> None:
        run = self._read_progress()
        self._step_counts.ready, self._step_counts.completed = run.step, run.step - about_to_count
        loop = self._trainer.fit_loop.epoch_loop
        # The step that loggers show.
        loop._batches_that_stepped = run.step - about_to_count
        # The organiser can move the run's end, and `max_tokens` can end it sooner than `min_steps` would allow.
        loop.max_steps = run.step if run.finished else run.max_steps or -1
        self._trainer.should_stop |= run.finished

    @property
    def _step_counts(self) -> Any:
        """Lightning's step counter, whose `completed` field is the trainer's `global_step`."""
        return self._trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def teardown(self) -> None:
        """Leave the run and undo the patches. Lightning calls this after an error too."""
        self.peer = None
        self._undo.close()
        super().teardown()


class CollaborativeStrategy(PeerMixin, SingleDeviceStrategy):
    """`CollaborativeCallback` as a strategy, for one device. While it fits, `peer` is the `CollaborativeOptimizer`."""

    strategy_name = "hivetrain"

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.collaborate(settings)
        # The trainer fills this in from its `accelerator` and `devices`.
        self.parallel_devices: list[torch.device] = []

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else torch.device("cpu")

    def _refuse_what_a_run_cannot_obey(self, trainer: Trainer) -> None:
        if len(self.parallel_devices) > 1 or trainer._accelerator_connector._num_nodes_flag > 1:
            raise ConfigError(
                "CollaborativeStrategy uses one device; for more, give its settings to a "
                "hivetrain.CollaborativeCallback, and choose any of Lightning's own strategies"
            )
        super()._refuse_what_a_run_cannot_obey(trainer)


class _SavePassedSteps(callbacks.Callback):
    """Saves a checkpoint whose step was skipped over, since a slow peer may take several steps at once."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._began_at = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, callbacks.ModelCheckpoint) and self._has_passed(trainer, saver._every_n_train_steps):
                metrics = saver._monitor_candidates(trainer)
                if saver.monitor is not None and saver.monitor not in metrics:
                    saver._defer_save_until_validation = True
                elif not saver._should_skip_saving_checkpoint(trainer):
                    saver._save_topk_checkpoint(trainer, metrics)
                    saver._save_last_checkpoint(trainer, metrics)

    def _has_passed(self, trainer: Trainer, interval: int) -> bool:
        step = trainer.global_step
        return interval > 0 and step % interval > 0 and step // interval > self._began_at // interval
