"""All the checks on a user's loop, in the order that `CollaborativeOptimizer` needs them."""

import torch
from torch import nn

from hivetrain.loop_checks.clipping import ClippingCheck
from hivetrain.loop_checks.first_samples import FirstSamples
from hivetrain.loop_checks.options import OptionChecks
from hivetrain.loop_checks.parameters import ParameterChecks
from hivetrain.loop_checks.same_samples import SameSamplesCheck
from hivetrain.swarm import Manager


class LoopChecks:
    """Raises ConfigError for whatever the loop has done that the run would otherwise ignore."""

    def __init__(self, manager: Manager, model: nn.Module | None) -> None:
        replica = self._replica = manager.replica
        self._parameters = ParameterChecks(replica)
        self._options = OptionChecks(replica.schedule)
        self.clipping = ClippingCheck(replica.workings)
        self._first_samples = FirstSamples(model, replica.workings)
        self._same_samples = SameSamplesCheck(self._first_samples)
        self._has_had_gradient = [False] * len(replica.workings)
        manager.set_sample_hashes(None)
        replica.before_commit = self._parameters.require_same_weights
        self.remember()

    def remember(self) -> None:
        """Record the weights and options for later comparison. Call it each time before control returns to the loop."""
        self._parameters.remember_weights()
        self._options.remember()

    def before_step(self, manager: Manager, samples: int) -> None:
        settings = manager.settings
        step_samples = (settings.local_batch_size or 1) if settings.steps_locally else settings.round_samples
        is_part_of_a_step = samples < step_samples
        self._parameters.require_same_parameters()
        self._options.check(manager, manager.last_commit, is_part_of_a_step)
        manager.training.pacer.sets_options = self._options.has_seen_a_change
        if settings.steps_locally:
            self._parameters.require_same_weights()
        if is_part_of_a_step:
            self.clipping.require_no_clipping()
        self._same_samples.check(manager)
        pairs = zip(self._has_had_gradient, self._replica.workings, strict=True)
        self._has_had_gradient = [had or parameter.grad is not None for had, parameter in pairs]

    def fill_gradients_with_zeros(self) -> None:
        """After `zero_grad(set_to_none=False)`, torch steps each parameter that has ever had a gradient."""
        for had, parameter in zip(self._has_had_gradient, self._replica.workings, strict=True):
            if had:
                parameter.grad = torch.zeros_like(parameter)

    def close(self) -> None:
        self.clipping.close()
        self._first_samples.close()
