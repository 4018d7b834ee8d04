"""Replays the stored updates from one checkpoint to the next, and compares the result with that checkpoint."""

import copy
import secrets
from typing import Any

import torch
from torch import nn

from hivetrain.audit.log import AuditError
from hivetrain.checkpoints.header import Checkpoint
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.saved_model import SavedModel, TaskModel
from hivetrain.data.files import OwnFiles
from hivetrain.errors import ConfigError
from hivetrain.hashing import hash_files
from hivetrain.protocol.commit import Commit, Head, Update
from hivetrain.protocol.manifest import Blueprint, Manifest
from hivetrain.replica.replica import Replica, disagreement
from hivetrain.strategies import partition_for
from hivetrain.tasks.job import read_job
from hivetrain.tasks.loading import make_task
from hivetrain.tasks.schedules import Ends


class Replaying:
    """Raises ConfigError if the run's model or optimizer cannot be built here."""

    def __init__(self, manifest: Manifest, folder: RunFolder, allowed_task: str | None) -> None:
        self._saved = _from_task(manifest, folder, allowed_task) if manifest.job else _from_shapes(manifest.blueprint)
        self._saved.keep_initial(folder.initial_path, is_now=False)
        self._replica = self._saved.replica
        self._replica.follow(manifest.settings, trains=False)
        self._replica.buffers.follow(manifest.blueprint.buffers, trains=False)
        self._partition = partition_for(manifest.settings, [tuple(master.shape) for master in self._replica.masters])
        # The step at which the replay began, or None if an update since then is missing.
        self.since: int | None = None
        # Until a commit has exchanged buffers, the log may be of a release in which each peer kept its own.
        self._checks_buffers = False

    def start_at_step_zero(self, head: Head) -> None:
        self._saved.load_initial(head)
        self.since = 0

    def apply(self, commit: Commit, update: Update | None) -> None:
        """`update` is None if it was not kept."""
        self._checks_buffers |= bool(commit.buffers)
        if update is None or self.since is None:
            self.since = None
            return
        parts = self._partition.parts_of(commit)
        self._replica.apply(update, parts, self._replica.strategy.make_room(), leads=False, final=False)

    def arrive_at(self, checkpoint: Checkpoint) -> int | None:
        """Compare the replica with a checkpoint, and load it. Returns the step that the replay began at, if any."""
        seed, since, step = secrets.token_bytes(32), self.since, checkpoint.progress.step
        reached = None if since is None else self._replica.fingerprint(seed)
        self._saved.load(checkpoint)
        if reached is not None:
            stored = self._replica.fingerprint(seed)
            if not self._checks_buffers:
                stored = stored.model_copy(update={"buffers": reached.buffers})
            if what := disagreement(stored, reached):
                raise AuditError(step, f"the checkpoint's {what} is not what the updates since step {since} lead to")
        self.since = step
        return since


def _from_task(manifest: Manifest, folder: RunFolder, allowed_task: str | None) -> SavedModel:
    files, sizes = OwnFiles(folder.files_dir), {ref.size for ref in manifest.files.values()}
    stored = (path for path in folder.files_dir.glob("*") if path.is_file() and path.stat().st_size in sizes)
    by_hash = {hash_files(path): path for path in stored}
    for label, ref in manifest.files.items():
        if ref.hash not in by_hash:
            raise ConfigError(f"{folder.files_dir} lacks the run's {label} file")
        files.paths[label] = by_hash[ref.hash]
    task = make_task(read_job(manifest.job), files, allowed_task)
    return TaskModel(task, lambda: Ends.of(manifest.settings), initial_weights=False)


def _from_shapes(blueprint: Blueprint) -> SavedModel:
    """A stand-in for the founder's own model, which has its tensors under their names and computes nothing."""
    kind: Any = getattr(torch.optim, blueprint.optimizer, None)
    if torch.optim.Optimizer not in getattr(kind, "__mro__", ()):
        raise ConfigError(f"its optimizer, {blueprint.optimizer}, is not one of torch's")
    model = _Tensors()
    groups: list[dict] = [{**options, "params": []} for options in copy.deepcopy(blueprint.groups)]
    for spec in blueprint.parameters:
        parameter = nn.Parameter(torch.zeros(spec.shape), requires_grad=spec.trained)
        model.add(spec.name, parameter)
        if spec.group is not None:
            groups[spec.group]["params"].append(parameter)
    for spec in blueprint.buffers:
        model.add(spec.name, torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype)))
    return SavedModel(model, Replica(kind(groups), model), None, None)


class _Tensors(nn.Module):
    def add(self, name: str, tensor: torch.Tensor) -> None:
        first, _, rest = name.partition(".")
        if rest:
            if first not in self._modules:
                self.add_module(first, _Tensors())
            getattr(self, first).add(rest, tensor)
        elif isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)
