"""A Lightning strategy that makes its trainer a peer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from hivetrain import extras
from hivetrain.errors import ConfigError
from hivetrain.integrations.entering import Stepped, enter_run, founds, resume, settings_of
from hivetrain.optimizer import CollaborativeOptimizer

extras.require("lightning", "CollaborativeStrategy")

from lightning.pytorch import Trainer  # noqa: E402
from lightning.pytorch.strategies import SingleDeviceStrategy  # noqa: E402
from lightning.pytorch.utilities.data import extract_batch_size  # noqa: E402


class CollaborativeStrategy(SingleDeviceStrategy):
    """Takes `CollaborativeOptimizer`'s settings. The trainer's `global_step` becomes the run's.

    A founder's `max_steps` and `gradient_clip_val` become the run's, unless the settings name them.
    While it fits, `peer` is the `CollaborativeOptimizer`.
    """

    strategy_name = "hivetrain"

    def __init__(self, **settings: Any) -> None:
        if settings.get("offload_optimizer"):
            raise ConfigError("Lightning moves the optimizer's state to its device; leave offload_optimizer out")
        super().__init__()
        self.peer: CollaborativeOptimizer | None = None
        # The trainer fills it in, from its `accelerator` and `devices`.
        self.parallel_devices: list[torch.device] = []
        self._settings = settings
        self._samples, self._loss = 0, torch.zeros(())
        self._clip_value: float | None = None

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else torch.device("cpu")

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        module, schedules = trainer.lightning_module, self.lr_scheduler_configs
        if len(self.optimizers) != 1 or not module.automatic_optimization:
            raise ConfigError("CollaborativeStrategy needs one optimizer, and automatic optimization")
        if len(schedules) > 1 or any(each.interval != "step" or each.frequency != 1 for each in schedules):
            raise ConfigError('a run has steps and no epochs; give it at most one scheduler, with "interval": "step"')
        clips_norm = trainer.gradient_clip_algorithm in (None, "norm")
        self._clip_value = trainer.gradient_clip_val
        own = {"max_steps": trainer.max_steps if trainer.max_steps > 0 else None}
        own |= {"max_grad_norm": (clips_norm and self._clip_value) or None}  # type: ignore[dict-item]
        scheduler: Any = schedules[0].scheduler if schedules else None
        self.peer = enter_run(self.optimizers[0], module, scheduler, self._settings, own)
        self.optimizers = [self.peer]
        for each in schedules:
            each.scheduler = Stepped(each.scheduler)  # type: ignore[assignment]
        self._loss = torch.zeros((), device=self.root_device)
        if clips_norm:
            trainer.gradient_clip_val = None

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self.peer is not None and founds(self._settings):
            schedule = next(iter(checkpoint["lr_schedulers"]), None)
            resume(self.peer, checkpoint["optimizer_states"][0], checkpoint["global_step"], schedule)

    def on_train_start(self) -> None:
        assert self.peer is not None
        self._follow(self.peer, about_to_count=0)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._samples += extract_batch_size(batch)

    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Lightning has divided it by the number of batches that it accumulates.
        self._loss += closure_loss.detach().reshape(())
        return super().backward(closure_loss, optimizer, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """The closure adds the last batch's loss before the peer reads it."""
        samples, self._samples = self._samples, 0
        result = super().optimizer_step(optimizer, closure, model, batch_size=samples, loss=self._loss, **kwargs)
        self._loss.zero_()
        self._follow(optimizer, about_to_count=1)
        return result

    def _follow(self, peer: CollaborativeOptimizer, about_to_count: int) -> None:
        steps = self._trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        steps.ready, steps.completed = peer.global_step, peer.global_step - about_to_count
        # The organiser can move the run's end.
        self._trainer.fit_loop.epoch_loop.max_steps = settings_of(peer).max_steps or -1
        self._trainer.should_stop |= peer.finished

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def teardown(self) -> None:
        """Lightning calls it after an error too."""
        if self.peer is not None:
            self.peer.close()
            self._trainer.gradient_clip_val, self.peer = self._clip_value, None
        super().teardown()
