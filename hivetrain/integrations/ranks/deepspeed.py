"""A model as one rank has it, under DeepSpeed's ZeRO. DeepSpeed is imported only by whoever made the engine."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hivetrain.errors import ConfigError
from hivetrain.integrations.ranks.model import RankModel
from hivetrain.integrations.ranks.shards import Shard
from hivetrain.trainer.zero.exchange import gather
from hivetrain.trainer.zero.partitions import Stage3Partitions

_REFUSED_ZERO_OPTIONS = ("zenflow", "reflow", "mics_shard_size", "zero_quantized_nontrainable_weights")
# ZeRO has zeros for a parameter that was not used, where an optimizer must see no gradient. This attribute tells.
_TOUCHED = "_hivetrain_touched"


class IdleOptimizer(torch.optim.Optimizer):
    """What DeepSpeed is given in place of the script's optimizer, whose parameters it would flatten and divide."""

    def __init__(self, original: torch.optim.Optimizer) -> None:
        super().__init__([{"params": list(group["params"])} for group in original.param_groups], {"lr": 0.0})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Do nothing, since the run takes the steps."""


def prepare_config(config: dict[str, Any]) -> None:
    """Refuse what a run cannot obey, and make DeepSpeed accept an `IdleOptimizer`."""
    for name in ("optimizer", "scheduler"):
        if name in config:
            raise ConfigError(f'a run steps the script\'s own {name}; remove "{name}" from the DeepSpeed config')
    zero: Mapping[str, Any] = config.get("zero_optimization") or {}
    if not zero.get("stage"):
        raise ConfigError("a run takes DeepSpeed only with ZeRO; choose stage 1, 2 or 3, or use DDP")
    if any((zero.get(name) or {}).get("device") == "nvme" for name in ("offload_optimizer", "offload_param")):
        raise ConfigError('a run cannot write weights that DeepSpeed keeps on "nvme"; offload them to "cpu"')
    for name in _REFUSED_ZERO_OPTIONS:
        if zero.get(name, False) not in (False, None, -1):
            raise ConfigError(f'a run cannot use DeepSpeed\'s "{name}"; remove it from the config')
    config.update(zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)


class ZeroModel(RankModel):
    """The engine's optimizer must be an `IdleOptimizer`, unless the model is only read."""

    def __init__(self, engine: Any) -> None:
        if engine.has_moe_layers or engine.mp_world_size > 1 or engine.sequence_parallel_size > 1:
            raise ConfigError("a run takes DeepSpeed's ZeRO, and not its expert, tensor or sequence parallelism")
        self._engine, self._is_partitioned = engine, engine.zero_optimization_partition_weights()
        super().__init__(engine.module, engine.device)

    def _shard_of(self, parameter: nn.Parameter) -> Shard:
        return (_PartitionedShard if self._is_partitioned else _ZeroShard)(parameter, self._engine)

    @contextlib.contextmanager
    def in_shards(self) -> Iterator[None]:
        optimizer = self._engine.optimizer
        # Stage 3 keeps small parameters gathered. An engine without an optimizer is never written to.
        if regathers := self._is_partitioned and hasattr(optimizer, "checkpoint_event_prologue"):
            optimizer.checkpoint_event_prologue()
            optimizer.invalidate_secondary_tensor()
        yield
        if regathers:
            optimizer.checkpoint_event_epilogue()

    def backward(self, loss: torch.Tensor, is_last: bool) -> None:
        """`is_last` ends the accumulation. The loss is not divided by the number of batches."""
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(loss, scale_wrt_gas=False)

    def zero_grad(self) -> None:
        """Do nothing, since only the engine's step can clear its gradients."""

    def end_micro_batch(self) -> None:
        """The step changes no weight. It clears the gradients, and adjusts the scale of an fp16 loss."""
        self._engine.step()
        for shard in self.shards:
            vars(shard.parameter)[_TOUCHED] = False


def _touch(parameter: torch.Tensor) -> None:
    vars(parameter)[_TOUCHED] = True


class _ZeroShard(Shard):
    """A parameter under stage 1 or 2. Every rank has it whole, and a part of its fp32 master and of its gradient."""

    def __init__(self, parameter: Any, engine: Any) -> None:
        super().__init__(parameter, engine.device)
        self._optimizer = engine.optimizer
        if parameter.requires_grad and _TOUCHED not in vars(parameter):
            vars(parameter)[_TOUCHED] = False
            parameter.register_post_accumulate_grad_hook(_touch)

    def has_gradient(self) -> bool:
        return vars(self.parameter).get(_TOUCHED, False) or super().has_gradient()

    def gather_weights(self) -> torch.Tensor:
        from deepspeed.utils import safe_get_full_fp32_param

        master = safe_get_full_fp32_param(self.parameter)
        return super().gather_weights() if master is None else master.detach()

    def gather_gradient(self) -> torch.Tensor:
        from deepspeed.utils import safe_get_full_grad

        # Under DeepSpeed's "torch_autocast", torch's own scaler has scaled the loss.
        scaler = getattr(self._optimizer, "torch_autocast_gradscaler", None)
        scale = scaler.get_scale() if scaler else getattr(self._optimizer, "loss_scale", 1.0)
        return safe_get_full_grad(self.parameter) / scale

    def write(self, whole: torch.Tensor) -> None:
        from deepspeed.utils import safe_set_full_fp32_param

        safe_set_full_fp32_param(self.parameter, whole)
        super().write(whole)


class _PartitionedShard(_ZeroShard):
    """A parameter under stage 3. Each rank has one run of its flattened values."""

    parameter: Any

    def __init__(self, parameter: Any, engine: Any) -> None:
        super().__init__(parameter, engine)
        self._partitions = Stage3Partitions(engine.optimizer)
        self._edges = self._partitions.edges(parameter)

    def local(self) -> torch.Tensor:
        return self._partitions.weights(self.parameter)

    def _master(self) -> torch.Tensor:
        if self.parameter.ds_id not in getattr(self._optimizer, "grad_position", ()):
            return self.local()
        # The public functions skip a parameter that is frozen for now, and fail on a padded one.
        padded, _ = self._optimizer._get_fp32_opt_state_partition(self.parameter, release_swap_buffers=False)
        return padded.detach()[: len(self.local())]

    def gather_weights(self) -> torch.Tensor:
        return gather(self._master(), self._edges, self.device).view(self.parameter.ds_shape)

    def write(self, whole: torch.Tensor) -> None:
        own = whole.view(-1)[self._edges[dist.get_rank()] : self._edges[dist.get_rank() + 1]]
        self._master().copy_(own)
        self.local().copy_(own)
