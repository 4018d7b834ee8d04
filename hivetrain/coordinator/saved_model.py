"""The coordinator's model and replica, and how a checkpoint is put into them."""

import copy
from typing import Any

import torch

from hivetrain.checkpoints.contents import load_contents
from hivetrain.checkpoints.header import Checkpoint
from hivetrain.errors import MismatchError
from hivetrain.protocol.commit import Head
from hivetrain.strategies.gradients import MAX_GRADIENT_NORM
from hivetrain.swarm.replica import Replica
from hivetrain.tasks import Task
from hivetrain.tasks.optimizers import MaxSteps


class SavedModel:
    def __init__(self, task: Task, max_steps: MaxSteps, initial_weights: bool) -> None:
        self.task = task
        self.model = task.build_model(initial_weights)
        optimizer = task.build_optimizer(self.model)
        self.replica = Replica(optimizer, self.model, task.build_scheduler(optimizer, max_steps))
        self._untrained: dict[str, Any] = copy.deepcopy(self.replica.training_state())
        self._options = self.replica.schedule.options()

    def load(self, checkpoint: Checkpoint) -> None:
        """The optimizer's options stay this run's, since the checkpoint may be of a run that had others."""
        replica, state = self.replica, load_contents(checkpoint, self.model)
        try:
            state["scheduler"]["base_lrs"] = self._untrained["scheduler"]["base_lrs"]
            replica.load_training_state(state)
            pairs = zip(self._options, replica.optimizer.param_groups, strict=True)
            fits = all(own.keys() <= loaded.keys() for own, loaded in pairs)
        except (KeyError, ValueError, TypeError):
            # How torch's optimizers refuse the state of another kind, or of other groups.
            fits = False
        if not fits:
            raise MismatchError(
                f"{checkpoint.folder} is of another optimizer: "
                "use the config that the run began with, or a new --output_dir"
            )
        replica.schedule.set_options(self._options)
        replica.schedule.restore(replica.step, None)

    def has_usable_gradients(self) -> bool:
        """Tried on one sample, which costs about the memory that a step does."""
        loss, _ = self.task.loss(self.model, self.task.batch("coordinator", self.replica.step, 1))
        gradients = torch.autograd.grad(loss, [each.working for each in self.replica.trained], allow_unused=True)
        return bool(torch.nn.utils.get_total_norm([g for g in gradients if g is not None]) < MAX_GRADIENT_NORM)

    def load_initial(self, head: Head) -> None:
        self.model.load_state_dict(self.task.build_model(initial_weights=True).state_dict())
        self.replica.load_training_state(copy.deepcopy(self._untrained) | {"commit_hash": head.hash.hex()})
