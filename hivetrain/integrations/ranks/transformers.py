"""What a `Trainer` needs in order to make all of its ranks a single peer."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from hivetrain.errors import ConfigError
from hivetrain.integrations.bootstrap import overrides
from hivetrain.integrations.ranks.deepspeed import IdleOptimizer, ZeroModel, prepare_config
from hivetrain.integrations.ranks.model import RankModel
from hivetrain.integrations.ranks.optimizer import RankOptimizer
from hivetrain.optimizer import CollaborativeOptimizer


class Share(NamedTuple):
    """A batch's part in a micro-batch."""

    factor: float
    is_last: bool


def read_model(model: Any, device: torch.device) -> RankModel:
    """`model` may be a DeepSpeed engine."""
    return ZeroModel(model) if hasattr(type(model), "zero_optimization") else RankModel(model, device)


class TrainerRanks:
    """Every rank calls each method at the same time. `optimizer` exists within `in_run`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        kind = trainer.accelerator.distributed_type.value
        if not kind.startswith("MULTI_") and kind not in ("FSDP", "DEEPSPEED"):
            raise ConfigError(f"a run cannot use {kind} among a peer's ranks; choose DDP, FSDP or DeepSpeed")
        if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
            raise ConfigError(
                "a peer's ranks must each have samples of their own; turn off tensor, context and sequence parallelism"
            )
        if trainer.accelerator.split_batches:
            raise ConfigError("a run cannot count samples under split_batches; turn it off, and divide the batch size")
        if (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled) and getattr(trainer.model, "is_quantized", False):
            raise ConfigError("a run cannot shard a quantized model; use DDP, or load the model without quantization")
        if trainer.is_deepspeed_enabled:
            prepare_config(trainer.accelerator.state.deepspeed_plugin.deepspeed_config)

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Keep the optimizer from DeepSpeed while `Trainer` prepares the model."""
        accelerator = self._trainer.accelerator
        prepare = accelerator.prepare

        def prepare_engine(model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
            return prepare(model, IdleOptimizer(optimizer))[0], optimizer

        with _replaced(accelerator, "prepare", prepare_engine if self._trainer.is_deepspeed_enabled else prepare):
            yield

    @contextlib.contextmanager
    def in_run(
        self,
        inner: torch.optim.Optimizer,
        scheduler: Any,
        found_or_join: Callable[[nn.Module], CollaborativeOptimizer],
        resume: Callable[[CollaborativeOptimizer], None],
    ) -> Iterator[RankOptimizer]:
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if overrides(callback, TrainerCallback, "on_pre_optimizer_step"):
                raise ConfigError(
                    f"{type(callback).__name__}'s on_pre_optimizer_step cannot be called on every rank, "
                    "since only rank 0 steps; use on_step_end"
                )
        self._model = read_model(
            trainer.deepspeed if trainer.is_deepspeed_enabled else trainer.model, trainer.args.device
        )
        self.optimizer, has_failed = RankOptimizer(inner, scheduler), True
        try:
            self.optimizer.enter(self._model, found_or_join, resume)
            yield self.optimizer
            has_failed = False
        finally:
            self.optimizer.close(has_failed)

    @contextlib.contextmanager
    def scaling(self, wrapped: nn.Module, share: Share) -> Iterator[None]:
        """Within it, a `training_step` adds its batch's share to the gradients."""
        accelerator, model = self._trainer.accelerator, self._model
        original = accelerator.backward

        def backward(loss: torch.Tensor, **options: Any) -> None:
            if isinstance(model, ZeroModel):
                # Accelerate would step the engine too, which clears the gradients.
                model.backward(loss * share.factor, share.is_last)
            else:
                original(loss * share.factor, **options)
            if share.is_last:
                self.optimizer.note_backward()

        always_syncs = isinstance(model, ZeroModel) or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        with (
            contextlib.nullcontext() if share.is_last or always_syncs else accelerator.no_sync(wrapped),
            _replaced(accelerator, "backward", backward),
        ):
            yield

    def save_sharded(self, folder: str) -> None:
        """Save the shards as `Trainer` would, and the peer's state as it would on one device."""
        from accelerate.utils import save_fsdp_model
        from transformers.trainer import get_fsdp_ckpt_kwargs

        trainer, accelerator = self._trainer, self._trainer.accelerator
        if trainer.is_deepspeed_enabled:
            is_adapter = hasattr(trainer.model, "peft_config")
            trainer.deepspeed.save_checkpoint(
                folder, f"global_step{trainer.state.global_step}", exclude_frozen_parameters=is_adapter
            )
        else:
            save_fsdp_model(accelerator.state.fsdp_plugin, accelerator, trainer.model, folder, **get_fsdp_ckpt_kwargs())
        if self.optimizer.peer is not None:
            torch.save(self.optimizer.state_dict(), Path(folder, OPTIMIZER_NAME))
            torch.save(trainer.lr_scheduler.state_dict(), Path(folder, SCHEDULER_NAME))


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    earlier = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(earlier)
