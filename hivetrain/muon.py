"""Muon (Jordan et al., 2024) for a model's hidden matrices, and AdamW for the rest, under one learning rate."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

from hivetrain.errors import ConfigError

_NEWTON_SCHULZ_STEPS, _A, _B, _C = 5, 3.4445, -4.775, 2.0315
# AdamW's updates have about this root mean square (Liu et al., 2025), so one rate suits both.
_UPDATE_SIZE = 0.2
_LEAST_NORM = 1e-20
_ADAMW_STATE = ("exp_avg", "exp_avg_sq", "step")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

Transform = Callable[[torch.Tensor], torch.Tensor]
# Applies a transform to each update, given with its parameter. A sharded peer has one that joins their rows first.
MapUpdates = Callable[[Transform, Iterable[tuple[torch.Tensor, torch.Tensor]]], Iterator[torch.Tensor]]


class Muon(torch.optim.Optimizer):
    """Give it the model, as in `Muon(model, lr=3e-3)`, and it finds the hidden matrices.

    To choose them yourself, give parameter groups that each say `"muon": True` or `False`. In a Muon group, a tensor of
    more than two dimensions is one matrix with a row for each output or, with `"stacked": True`, several matrices.

    `momentum` is Muon's, and `betas` and `eps` are AdamW's. It computes in fp32, so that peers with unlike hardware
    take the same step.
    """

    map_updates: MapUpdates | None = None

    def __init__(
        self,
        params: nn.Module | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and eps > 0 and all(0 <= each < 1 for each in (momentum, *betas))):
            raise ConfigError(
                "Muon needs lr and weight_decay of 0 or more, eps above 0, and momentum and betas below 1"
            )
        groups = muon_groups(params) if isinstance(params, nn.Module) else list(params)
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(groups, defaults | {"stacked": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "muon" not in param_group:
            raise ConfigError(
                "Muon cannot tell hidden matrices from embeddings by their shapes; "
                'write Muon(model), or give groups that each say "muon": True or False'
            )
        super().add_param_group(param_group)
        if param_group["muon"] and any(each.ndim < 2 for each in param_group["params"]):
            self.param_groups.pop()
            raise ConfigError('a group with "muon": True has a vector; move it to a group with "muon": False')

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if parameters := [each for each in group["params"] if each.grad is not None]:
                (self._step_matrices if group["muon"] else self._step_adamw)(parameters, group)
        return loss

    def _step_matrices(self, parameters: list[torch.Tensor], group: dict[str, Any]) -> None:
        def transform(update: torch.Tensor) -> torch.Tensor:
            return orthogonalized(update if group["stacked"] else update.flatten(1)).reshape(update.shape)

        pairs = ((each, self._nesterov(each, group["momentum"])) for each in parameters)
        updates = self.map_updates(transform, pairs) if self.map_updates else (transform(each) for _, each in pairs)
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.mul_(group["lr"]))

    def _nesterov(self, parameter: torch.Tensor, momentum: float) -> torch.Tensor:
        state, gradient = self.state[parameter], _dense_gradient(parameter)
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        # No product and sum are fused, since only some processors would round them as one.
        return (state["momentum_buffer"].mul_(momentum).add_(gradient).float() * momentum).add_(gradient)

    def _step_adamw(self, parameters: list[torch.Tensor], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        means, squares, steps = ([self.state[each][key] for each in parameters] for key in _ADAMW_STATE)
        options = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(parameters, list(map(_dense_gradient, parameters)), means, squares, [], steps, **options)


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    assert parameter.grad is not None
    return parameter.grad.to_dense()


def orthogonalized(matrices: torch.Tensor) -> torch.Tensor:
    """Bring each fp32 matrix's singular values near to one another, and scale it to the size of an AdamW update."""
    rows, columns = matrices.shape[-2:]
    x = matrices.mT if rows > columns else matrices
    x = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    # Taken a row at a time, since a CPU's one long sum of squares is not accurate.
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=2, keepdim=True), dim=1, keepdim=True)
    x = x / norms.clamp_(min=_LEAST_NORM)
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = torch.bmm(x, x.mT)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    x = x.mul_(_UPDATE_SIZE * math.sqrt(max(rows, columns)))
    return (x.mT if rows > columns else x).reshape(matrices.shape)


def step_flops(groups: Iterable[dict[str, Any]]) -> int:
    """The operations in one step's matrix products."""
    total = 0
    for group in groups:
        for each in group["params"] if group["muon"] else ():
            side = min(each.shape[-2:] if group.get("stacked") else each.flatten(1).shape)
            if side:
                matrices = math.prod(each.shape[:-2]) if group.get("stacked") else 1
                total += _NEWTON_SCHULZ_STEPS * (4 * side * each.numel() + 2 * matrices * side**3)
    return total


def is_bias_or_norm(model: nn.Module, name: str, parameter: torch.Tensor) -> bool:
    owner = model.get_submodule(name.rpartition(".")[0])
    return parameter.ndim < 2 or name.endswith("bias") or type(owner).__name__.endswith("Norm")


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Sort the trained parameters into groups. Biases and norms get no weight decay."""
    at_the_ends = {id(parameter) for layer in _embeddings_and_heads(model) for parameter in layer.parameters()}
    matrices, stacks, others, exempt = groups = [
        {"params": [], "muon": True},
        {"params": [], "muon": True, "stacked": True},
        {"params": [], "muon": False},
        {"params": [], "muon": False, "weight_decay": 0.0},
    ]
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if is_bias_or_norm(model, name, parameter):
            group = exempt
        elif id(parameter) in at_the_ends or "embed" in name.rpartition(".")[2]:
            group = others
        else:
            # A mixture of experts keeps its experts' matrices in one tensor.
            group = matrices if parameter.ndim == 2 or isinstance(owner, _CONVOLUTIONS) else stacks
        if parameter.requires_grad:
            group["params"].append(parameter)  # type: ignore[attr-defined]
    return [group for group in groups if group["params"]]


def _embeddings_and_heads(model: nn.Module) -> list[nn.Module]:
    """A model that does not name its head is taken to end in it, if its last weights are a linear layer's."""
    layers = [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    if head := getattr(model, "get_output_embeddings", lambda: None)():
        return [*layers, head]
    weighted = [each for each in model.modules() if any(own.ndim > 1 for own in each.parameters(recurse=False))]
    return layers + [each for each in weighted[-1:] if isinstance(each, nn.Linear)]
