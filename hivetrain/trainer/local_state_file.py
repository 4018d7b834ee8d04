"""Keeps a trainer's local state in its folder, so that a restart goes on with it."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hivetrain.checkpoints.tensor_files import open_tensors, save_tensors
from hivetrain.durable import replacing
from hivetrain.errors import CheckpointError, LostRankError, ProtocolError
from hivetrain.replica.state_tree import flatten, unflatten
from hivetrain.swarm import Manager

logger = logging.getLogger(__name__)

FORMAT_VERSION = "1"
# Saves are this far apart at least, and take at most this share of the trainer's time.
LEAST_SECONDS_BETWEEN_SAVES, SHARE_OF_TIME = 60.0, 0.01


def read_local_state(path: Path) -> dict[str, Any]:
    """The state's tensors stay in the file until they are restored."""
    tensors, header = open_tensors(path)
    if header.get("version") != FORMAT_VERSION:
        raise ProtocolError("a newer hivetrain wrote it")
    return dict(unflatten(json.loads(header["tree"]), tensors))


def _write_local_state(path: Path, state: dict[str, Any]) -> None:
    skeleton, tensors = flatten(state)
    save_tensors(tensors, path, {"version": FORMAT_VERSION, "tree": json.dumps(skeleton)})


class LocalStateFile:
    """Does nothing under `gradients`, where the run has all of a trainer's state. No fault here stops training."""

    def __init__(self, path: Path, manager: Manager) -> None:
        self._path, self._manager = path, manager
        self._is_used = self._manager.settings.steps_locally
        self._next_save = time.monotonic() + LEAST_SECONDS_BETWEEN_SAVES

    def restore(self) -> None:
        """Call it once the peer has joined."""
        if not (self._is_used and self._path.exists()):
            return
        try:
            state = read_local_state(self._path)
            kept = self._manager.local_state.restore(state)
        except (OSError, SafetensorError, CheckpointError, ProtocolError, ValueError, LookupError) as error:
            logger.warning("Cannot use %s (%s); the inner optimizer starts afresh", self._path, error)
        else:
            what = f"Going on with the {' and '.join(kept)}" if kept else "The run has moved on from the local state"
            logger.info("%s that this trainer saved at step %d", what, state["step"])

    def save_if_due(self) -> None:
        """Save now and then, in case of a crash. Call it between micro-batches."""
        if self._is_used and (started := time.monotonic()) >= self._next_save:
            self.save()
            seconds = time.monotonic() - started
            self._next_save = started + max(LEAST_SECONDS_BETWEEN_SAVES, seconds / SHARE_OF_TIME)
            self._manager.training.pacer.start_batch()

    def save(self) -> None:
        """Save the state, or delete the file if the run has ended."""
        if not self._is_used:
            return
        try:
            if self._manager.finished:
                return self._path.unlink(missing_ok=True)
            with replacing(self._path) as partial:
                self._manager.local_state.export(lambda state: _write_local_state(partial, state))
        except (OSError, CheckpointError, LostRankError) as error:
            logger.warning("Cannot save %s (%s); a restart would lose the inner optimizer", self._path, error)
