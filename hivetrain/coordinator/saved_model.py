"""The coordinator's model and replica, and how a checkpoint is put into them."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file
from torch import nn

from hivetrain.checkpoints.contents import Saveable, load_contents
from hivetrain.checkpoints.header import Checkpoint
from hivetrain.checkpoints.tensor_files import save_tensors
from hivetrain.coordinator.phases import (
    SavedSchedule,
    begin_phase_if_new,
    require_same_reference,
    require_same_tokenizer,
)
from hivetrain.durable import replacing, writing_to
from hivetrain.errors import CheckpointError, MismatchError
from hivetrain.protocol.commit import Head
from hivetrain.replica.replica import Replica
from hivetrain.replica.stored_tensors import in_memory
from hivetrain.strategies.gradients import MAX_GRADIENT_NORM
from hivetrain.tasks.base import Generation, LoadedTask, Scores, to_device
from hivetrain.tasks.schedules import Ends


class Evaluate(Protocol):
    def __call__(self, model: nn.Module, max_samples: int | None) -> Scores: ...


class SavedModel:
    """A model that the caller built. Its initial weights cannot be generated again, so they are kept in a file."""

    def __init__(
        self,
        model: nn.Module,
        replica: Replica,
        tokenizer: Saveable | None,
        evaluate: Evaluate | None,
        generate: Callable[[nn.Module], list[Generation]] = lambda _: [],
    ) -> None:
        self.model, self.replica, self.tokenizer, self.evaluate = model, replica, tokenizer, evaluate
        self.generate = generate
        # The masters are left out, since they are taken from the model's weights.
        self._untrained: dict[str, Any] = copy.deepcopy(replica.training_state() | {"masters": {}})
        self._options = replica.schedule.options()
        self._initial_path: Path | None = None
        # A coordinator sets it, so that a checkpoint of another run can be told from this run's own.
        self.lineage: str | None = None

    def load(self, checkpoint: Checkpoint) -> None:
        self._load_state(checkpoint, load_contents(checkpoint, self.model))

    def _load_state(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        """Load the training state, but keep this run's optimizer options, since the checkpoint's run may have had
        others.
        """
        replica = self.replica
        try:
            if replica.schedule.scheduler is not None and replica.schedule.is_a_function:
                state["scheduler"]["base_lrs"] = self._untrained["scheduler"]["base_lrs"]
            replica.load_training_state(state)
            pairs = zip(self._options, replica.optimizer.param_groups, strict=True)
            fits = all(own.keys() <= loaded.keys() for own, loaded in pairs)
        except (KeyError, ValueError, TypeError):
            # These are what torch's optimizers raise for the state of another optimizer, or of other groups.
            fits = False
        if not fits:
            raise MismatchError(
                f"{checkpoint.folder} is of another optimizer: "
                "use the config that the run began with, or a new --output_dir"
            )
        # A schedule that is not a function of the step builds on the last rate, so it keeps the loaded options.
        if replica.schedule.is_a_function:
            replica.schedule.set_options(self._options)
            replica.schedule.restore(replica.step, None)

    def has_usable_gradients(self) -> bool:
        """Assume so, since there is no data with which to try a backward pass."""
        return True

    def keep_initial(self, path: Path, is_now: bool) -> None:
        """Name the file of the initial weights, and write it if those are the ones that the model has now."""
        self._initial_path = path
        if is_now:
            with writing_to(path.parent), replacing(path) as partial:
                save_tensors(self.model.state_dict(), partial)

    def load_initial(self, head: Head) -> None:
        self.model.load_state_dict(self._initial_weights())
        self.forget_training(head)

    def forget_training(self, head: Head) -> None:
        state = copy.deepcopy(self._untrained) | {"commit_hash": head.hash.hex()}
        self.replica.load_training_state(state)

    def _initial_weights(self) -> dict[str, torch.Tensor]:
        if self._initial_path is None or not self._initial_path.exists():
            raise CheckpointError(f"the initial weights, {self._initial_path}, are missing; go on from a checkpoint")
        saved, wanted = load_file(self._initial_path), self.model.state_dict()
        if {name: each.shape for name, each in saved.items()} != {name: each.shape for name, each in wanted.items()}:
            raise MismatchError(f"{self._initial_path} is of another model; change it back, or use a new output_dir")
        return saved


class TaskModel(SavedModel):
    def __init__(
        self,
        task: LoadedTask,
        ends: Callable[[], Ends],
        initial_weights: bool,
        device: torch.device | None = None,
        offload: bool = False,
    ) -> None:
        self.task, self._ends = task, ends
        model = nn.Module.to(task.build_model(initial_weights), device or "cpu")
        optimizer = task.build_optimizer(model)
        replica = Replica(optimizer, task.shared_part(model), task.build_scheduler(optimizer, ends), offload)
        super().__init__(model, replica, task.saved_files, task.evaluate, task.sample_generations)

    def load(self, checkpoint: Checkpoint) -> None:
        if self.lineage in (None, checkpoint.progress.lineage):
            return super().load(checkpoint)
        require_same_tokenizer(checkpoint, self.task)
        state = load_contents(checkpoint, self.model)
        rate = in_memory(state["optimizer"]["param_groups"][0]["lr"])
        saved = SavedSchedule(rate, (state["scheduler"] or {}).get("settings"))
        self._load_state(checkpoint, state)
        require_same_reference(checkpoint, self.task, self.replica.data)
        begin_phase_if_new(self.replica, checkpoint, self.task.dataset, saved, self._ends())

    def has_usable_gradients(self) -> bool:
        """Try a backward pass on one sample, which costs about as much memory as a step."""
        loss, _ = self.task.loss(self.model, to_device(self.task.any_batch(), self.replica.workings[0].device))
        gradients = torch.autograd.grad(loss, self.replica.workings, allow_unused=True)
        return bool(torch.nn.utils.get_total_norm([g for g in gradients if g is not None]) < MAX_GRADIENT_NORM)

    def keep_initial(self, path: Path, is_now: bool) -> None:
        if not self.task.is_reproducible:
            super().keep_initial(path, is_now)

    def load_initial(self, head: Head) -> None:
        if not self.task.is_reproducible:
            return super().load_initial(head)
        # It is not strict, since a base in 4 bits saves keys that it does not load.
        self.model.load_state_dict(self.task.build_model(initial_weights=True).state_dict(), strict=False)
        self.forget_training(head)
