"""What makes all the ranks of one of Lightning's parallel strategies a single peer."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn

from hivetrain.errors import ConfigError
from hivetrain.integrations.bootstrap import overrides
from hivetrain.integrations.lightning import OPTIMIZER_STATES, PeerMixin
from hivetrain.integrations.progress import Progress
from hivetrain.integrations.ranks.deepspeed import IdleOptimizer, ZeroModel, prepare_config
from hivetrain.integrations.ranks.model import RankModel
from hivetrain.integrations.ranks.optimizer import RankOptimizer
from hivetrain.optimizer import CollaborativeOptimizer


class RanksMixin(PeerMixin):
    """For `DDPStrategy`, and the base of the mixins for sharded models."""

    def _refuse_what_a_run_cannot_obey(self, trainer: Trainer) -> None:
        if getattr(self, "_model_averaging_period", None):
            raise ConfigError("model_averaging_period lets the ranks step apart; give the run a local strategy instead")
        super()._refuse_what_a_run_cannot_obey(trainer)

    def _wrap(
        self,
        inner: torch.optim.Optimizer,
        scheduler: Any,
        found_or_join: Callable[[torch.nn.Module], CollaborativeOptimizer],
    ) -> torch.optim.Optimizer:
        """The run is entered only once any checkpoint has been read, which for a sharded model is after the setup."""
        self._ranks, self._has_failed = RankOptimizer(inner, scheduler), False
        self._undo.callback(lambda: self._ranks.close(self._has_failed))
        connector = self._trainer._checkpoint_connector

        def resume(peer: CollaborativeOptimizer) -> None:
            if connector._loaded_checkpoint:
                self._resume(peer, connector._loaded_checkpoint)

        def resume_end() -> None:
            self._rank_model = self._read_model()
            self._ranks.enter(self._rank_model, found_or_join, resume)
            type(connector).resume_end(connector)

        vars(connector)["resume_end"] = resume_end
        self._undo.callback(vars(connector).pop, "resume_end")
        return self._ranks

    def _read_model(self) -> RankModel:
        assert self.model is not None
        is_ddp = isinstance(self.model, torch.nn.parallel.DistributedDataParallel)
        return RankModel(self._trainer.lightning_module if is_ddp else self.model, self.root_device)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    def _count_batch(self, samples: int) -> None:
        super()._count_batch(samples)
        # The ranks' gradients are averaged evenly, so a rank with a larger batch must scale its loss up.
        self._share = samples * self._trainer.world_size / self._ranks.add_up([samples])[0]

    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().backward(closure_loss * self._share, optimizer, *args, **kwargs)
        if not self._trainer.fit_loop._should_accumulate():
            self._ranks.note_backward()
        return loss

    def _read_progress(self) -> Progress:
        return self._ranks.progress

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._ranks.state_dict()

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True
        super().on_exception(exception)


class ShardedMixin(RanksMixin):
    """For `FSDPStrategy` and `ModelParallelStrategy`."""

    def _refuse_what_a_run_cannot_obey(self, trainer: Trainer) -> None:
        if isinstance(self, ModelParallelStrategy) and self.device_mesh["tensor_parallel"].size() > 1:
            raise ConfigError(
                "a peer's ranks must each have samples of their own; "
                f"give ModelParallelStrategy data_parallel_size={self.world_size} and tensor_parallel_size=1"
            )
        if overrides(trainer.lightning_module, LightningModule, "configure_gradient_clipping"):
            raise ConfigError(
                "configure_gradient_clipping cannot reach the step's gradient in a sharded model; "
                "remove it, and give the trainer gradient_clip_val"
            )
        super()._refuse_what_a_run_cannot_obey(trainer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if "optimizer_states" in checkpoint:
            checkpoint = checkpoint | {OPTIMIZER_STATES: checkpoint["optimizer_states"], "optimizer_states": []}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Have Lightning load the weights and leave the optimizer alone, as it does for a validation."""
        state, optimizers, self.optimizers = self._trainer.state, self.optimizers, []
        state.fn = TrainerFn.VALIDATING if isinstance(self, FSDPStrategy) else state.fn
        try:
            return super().load_checkpoint(checkpoint_path, weights_only)
        finally:
            state.fn, self.optimizers = TrainerFn.FITTING, optimizers


class DeepSpeedMixin(ShardedMixin):
    """For `DeepSpeedStrategy`."""

    _rank_model: ZeroModel
    config: dict[str, Any]

    def collaborate(self, settings: Mapping[str, Any]) -> None:
        super().collaborate(settings)
        prepare_config(self.config)

    @property
    def handles_gradient_accumulation(self) -> bool:
        """Lightning counts the batches, since the engine's count knows nothing of the run's steps."""
        return False

    def block_backward_sync(self) -> contextlib.nullcontext[None]:
        """ZeRO divides the gradients in every backward pass."""
        return contextlib.nullcontext()

    @property
    def _clipping_limit(self) -> float | None:
        return self.config["gradient_clipping"]

    def _init_optimizers(self) -> tuple[torch.optim.Optimizer, None]:
        return IdleOptimizer(self._ranks), None

    def init_deepspeed(self) -> None:
        super().init_deepspeed()  # type: ignore[misc]
        self.optimizers = [self._ranks]
        plugin = self.precision_plugin

        def backward(loss: torch.Tensor, *_: Any, **__: Any) -> None:
            self._rank_model.backward(loss, is_last=not self._trainer.fit_loop._should_accumulate())

        # DeepSpeed's plugin would step the engine, and not the optimizer that it is given.
        for name, method in {"backward": backward, "optimizer_step": Precision.optimizer_step.__get__(plugin)}.items():
            vars(plugin)[name] = method
            self._undo.callback(vars(plugin).pop, name)

    def _read_model(self) -> RankModel:
        return ZeroModel(self.model)
