"""Finds a model's shared tensors, and puts fp32 masters behind trained parameters of any other precision."""

from dataclasses import dataclass

import torch
from torch import nn

from hivetrain.errors import ConfigError
from hivetrain.protocol.manifest import TensorSpec
from hivetrain.strategies.shards import WHOLE, Shards

# A master has this attribute, so that an optimizer that is wrapped a second time still finds the model's parameter.
_MODEL_PARAMETER = "_hivetrain_model_parameter"


@dataclass(frozen=True)
class SharedParameter:
    spec: TensorSpec
    # The model computes with `working`. The optimizer steps `master`, and the run shares it. They are often one tensor.
    working: torch.Tensor
    master: torch.Tensor


def describe(name: str, tensor: torch.Tensor, group: int | None = None, trained: bool = False) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorSpec(name=name, shape=tuple(tensor.shape), dtype=dtype, group=group, trained=trained)


def model_parameter(held: torch.Tensor) -> torch.Tensor:
    """Return the model's parameter for one that an optimizer holds, which may be a master."""
    return getattr(held, _MODEL_PARAMETER, held)


def share_parameters(
    optimizer: torch.optim.Optimizer, model: nn.Module | None, offload: bool = False, shards: Shards = WHOLE
) -> list[SharedParameter]:
    """The optimizer's parameters in its order, then the model's others, which count as frozen.

    With `offload` every trained one gets a master on the CPU, where the optimizer then keeps its state.
    """
    names = {id(parameter): name for name, parameter in model.named_parameters()} if model is not None else {}
    shared: dict[int, SharedParameter] = {}

    def share(spec: TensorSpec, working: torch.Tensor, master: torch.Tensor) -> None:
        whole = spec.model_copy(update={"shape": shards.whole_shape(working)})
        shared.setdefault(id(working), SharedParameter(whole, working, master))

    for group_index, group in enumerate(optimizer.param_groups):
        for index, held in enumerate(group["params"]):
            working = model_parameter(held)
            name = names.get(id(working), f"{index} of group {group_index}")
            if id(working) in shared:
                raise ConfigError(f"the optimizer holds parameter {name} twice; list a tied parameter once")
            if working.is_complex():
                raise ConfigError(f"parameter {name} is complex; keep it as real pairs, with torch.view_as_real")
            master = held
            if working.requires_grad and (held.dtype != torch.float32 or (offload and held is working)):
                master = group["params"][index] = _make_master(optimizer, working, offload)
            elif held is not working and not torch.equal(held.to(working), working):
                held.data.copy_(working)
            share(describe(name, master, group_index, working.requires_grad), working, master)
    for name, parameter in model.named_parameters() if model is not None else ():
        share(describe(name, parameter), parameter, parameter)
    if not any(parameter.spec.trained and parameter.spec.size for parameter in shared.values()):
        raise ConfigError("the optimizer has no parameter that requires a gradient; unfreeze at least one")
    return list(shared.values())


def _make_master(optimizer: torch.optim.Optimizer, working: torch.Tensor, offload: bool) -> torch.Tensor:
    master = nn.Parameter(working.detach().to("cpu" if offload else working.device, torch.float32, copy=True))
    setattr(master, _MODEL_PARAMETER, working)
    if working in optimizer.state:
        optimizer.state[master] = {
            key: _beside(master, value) if isinstance(value, torch.Tensor) and value.is_floating_point() else value
            for key, value in optimizer.state.pop(working).items()
        }
    return master


def _beside(master: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    # A step count may be on the CPU whatever the parameter's device, and must stay there.
    return state.float().cpu() if master.is_cpu else state.float()
