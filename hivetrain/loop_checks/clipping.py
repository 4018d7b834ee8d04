"""Notices a loop that clips each micro-batch's gradient, where one machine would clip the whole step's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from hivetrain.errors import ConfigError

_REFUSALS = {
    2.0: (
        "the loop clips each micro-batch's gradient to a norm of {:.2g}, which is not the same as clipping the step's; "
        "remove clip_grad_norm_, and give the run max_grad_norm"
    ),
    math.inf: (
        "the loop clips each micro-batch's gradient to values of {:.2g}, which is not the same as clipping the step's; "
        "call clip_grad_value_ on every peer, in a register_step_pre_hook of the optimizer that you wrap"
    ),
}
# The tolerance on a clipped norm, and how many norms must be that close to the largest to rule out chance.
_EVIDENCE_IN_FP32, _EVIDENCE_IN_HALF_PRECISION = (1e-5, 3), (1e-2, 6)


@dataclass
class _Ceiling:
    """The largest norm so far, and the distinct factors by which the loop has scaled gradients to it."""

    norm: float = 0.0
    factors: list[float] = field(default_factory=list)
    factor_below: float = 1.0

    def note(self, norm: float, factor: float, tolerance: float) -> None:
        if not math.isfinite(norm * factor):
            return
        if norm > self.norm * (1 + tolerance):
            self.norm, self.factors = norm, []
        if norm < self.norm * (1 - tolerance):
            # Clipping treats all smaller gradients alike. A loop that does not has met the ceiling by chance.
            if not math.isclose(factor, self.factor_below, rel_tol=tolerance):
                self.factors, self.factor_below = [], factor
        elif not any(math.isclose(factor, seen, rel_tol=tolerance) for seen in self.factors):
            self.factors.append(factor)


class ClippingCheck:
    """Clipping shows as gradients that were scaled after `backward()` by different factors, and end at one norm.

    Unscaling, masking and dividing by a count do not look like that, and give the same mean as on one machine.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        # The factor is measured on one small parameter, so that a loop which edits nothing pays next to nothing.
        self.probe = min((each for each in reversed(parameters) if each.numel()), key=torch.numel)
        self._after_backward: tuple[int, torch.Tensor] | None = None
        self._ceilings = {order: _Ceiling() for order in _REFUSALS}
        self._hook = self.probe.register_post_accumulate_grad_hook(self.note_backward)

    def note_backward(self, probe: torch.Tensor) -> None:
        # Another hook may have taken the gradient.
        if probe.grad is not None and not probe.grad.is_sparse:
            self._after_backward = probe.grad._version, probe.grad.detach().clone()

    @torch.no_grad()
    def require_no_clipping(self) -> None:
        earlier, self._after_backward = self._after_backward, None
        edited = self.probe.grad
        if earlier is None or edited is None or edited._version == earlier[0]:
            return
        gradients = [each.grad.to_dense() for each in self._parameters if each.grad is not None and each.numel()]
        is_exact = all(gradient.element_size() >= 4 for gradient in gradients)
        tolerance, needed = _EVIDENCE_IN_FP32 if is_exact else _EVIDENCE_IN_HALF_PRECISION
        for order, ceiling in self._ceilings.items():
            factor = torch.linalg.vector_norm(edited, order) / torch.linalg.vector_norm(earlier[1], order)
            ceiling.note(float(torch.nn.utils.get_total_norm(gradients, order)), float(factor), tolerance)
            if len(ceiling.factors) >= needed:
                self._ceilings[order] = _Ceiling()
                raise ConfigError(_REFUSALS[order].format(ceiling.norm))

    def close(self) -> None:
        self._hook.remove()
