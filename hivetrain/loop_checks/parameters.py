"""Refuses changes to the parameters that no other replica would make."""

import torch

from hivetrain.errors import ConfigError
from hivetrain.loop_checks.checksums import checksum, has_changed
from hivetrain.replica.replica import Replica


class ParameterChecks:
    """The weights are compared by value, since an edit through `.data` leaves no other trace.

    That takes two passes over them for each optimizer step, and none for the micro-batches between.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._group_sizes = self._count_groups()
        self._frozen = [each for each in replica.parameters if each.spec.group is not None and not each.spec.trained]
        # A tensor subclass, such as a quantized weight, may have no bits to view.
        self._watched = [each for each in replica.parameters if type(each.working.detach()) is torch.Tensor]
        # The replica's version when the loop was last given control, and the checksums of that version.
        self._remembered: tuple[int, list[torch.Tensor]] | None = None

    def _count_groups(self) -> list[int]:
        return [len(group["params"]) for group in self._replica.optimizer.param_groups]

    def require_same_parameters(self) -> None:
        if self._count_groups() != self._group_sizes:
            raise ConfigError(
                "the optimizer's parameters have changed, and a run's are fixed when it is founded; "
                "give the optimizer all of them before you wrap it"
            )
        for parameter in self._frozen:
            if parameter.working.grad is not None:
                raise ConfigError(
                    f"parameter {parameter.spec.name} was unfrozen during the run, which does not train it; "
                    "wrap the optimizer while it is unfrozen, and then freeze it for as long as you like"
                )

    def remember_weights(self) -> None:
        """Take checksums of the weights. Call it before the loop gets control."""
        if self._remembered is None or self._remembered[0] != self._replica.version:
            self._remembered = self._replica.version, [checksum(each.working) for each in self._watched]

    def require_same_weights(self) -> None:
        """Refuse weights that the loop has edited. Call it before the run changes them."""
        if self._remembered is not None and self._remembered[0] == self._replica.version:
            for parameter, earlier in zip(self._watched, self._remembered[1], strict=True):
                if has_changed(parameter.working, earlier):
                    raise ConfigError(
                        f"parameter {parameter.spec.name} was edited outside the optimizer's step, so the replicas "
                        "would differ; load weights before you wrap the optimizer, and make any other edit on every "
                        "peer, in a register_step_post_hook of the optimizer that you wrap"
                    )
        self._remembered = None
