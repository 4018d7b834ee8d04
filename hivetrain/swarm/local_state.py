"""A trainer's private state under local steps: its inner optimizer, error buffer and local weights."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from hivetrain.errors import ProtocolError
from hivetrain.replica.state_tree import copy_to_cpu, flatten, unflatten
from hivetrain.replica.stored_tensors import StoredTensor, TensorFile, is_finite, tensors_in
from hivetrain.storage.scratch import open_scratch_file
from hivetrain.strategies.outer import LocalSteps
from hivetrain.swarm.history import History
from hivetrain.swarm.run_state import RunState
from hivetrain.transport.runtime import Runtime

T = TypeVar("T")

# After this many steps, saved optimizer moments are too old for the run's weights.
MAX_AGE_STEPS = 100


class LocalState:
    def __init__(self, runtime: Runtime, peer_id: str, run: RunState, history: History, folder: Path | None) -> None:
        self._runtime, self._me, self._run, self._history = runtime, peer_id, run, history
        self._replica, self._folder = history.replica, folder

    def live(self) -> dict[str, Any] | None:
        """Return the state without copying its tensors, so call it in the state thread. None without local steps."""
        replica, strategy = self._replica, self._replica.strategy
        if not isinstance(strategy, LocalSteps) or strategy.work is None:
            return None
        account = self._history.accounts_of_replica().get(self._me)
        return {
            "run": self._run.manifest.genesis,
            "rollbacks": self._history.replica_rollbacks,
            "step": replica.step,
            "commit_hash": replica.commit_hash,
            "peer": self._me,
            "committed_samples": account.samples if account else 0,
            **replica.private_state(),
        }

    def export(self, write: Callable[[dict[str, Any]], T]) -> T:
        """Call `write` with the live state, which is empty without local steps, while nothing can change it."""
        return self._runtime.change_state(lambda: write(self.live() or {}))

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Restore the parts that are still valid, and return their names. Call it before any local step.

        Raises ProtocolError if the state does not fit the model or is not finite.
        """
        return self._runtime.change_state(lambda: self._restore(state))

    @torch.no_grad()
    def _restore(self, state: dict[str, Any]) -> list[str]:
        replica, history = self._replica, self._history
        age, is_current = replica.step - state["step"], state["commit_hash"] == replica.commit_hash
        is_this_history = (state["run"], state["rollbacks"]) == (self._run.manifest.genesis, history.replica_rollbacks)
        if not (is_current or (is_this_history and 0 <= age <= MAX_AGE_STEPS)):
            return []
        if not all(map(is_finite, tensors_in(state))):
            raise ProtocolError("its values are not finite")
        # If the run has taken work from this peer since, some of the error buffer has been sent already.
        samples = history.log.samples_at(self._me, replica.step)
        has_sent = not (is_current or (state["peer"], state["committed_samples"]) == (self._me, samples))
        try:
            replica.load_optimizer_state(state["optimizer"])
            return ["inner optimizer", *replica.restore_progress(state["unsent"], age, has_sent)]
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            replica.reset_optimizer_state()
            raise ProtocolError(f"it does not fit the model: {error}") from None

    @contextlib.contextmanager
    def kept_meanwhile(self) -> Iterator[None]:
        """Preserve the local state across a download of the run's state, which would otherwise reset it."""
        state = self.export(self._set_aside)
        yield
        if state:
            # Whatever put this peer out of sync may have ruined that state too.
            with contextlib.suppress(ProtocolError):
                self.restore(state)

    def _set_aside(self, state: dict[str, Any]) -> dict[str, Any]:
        """Copy the state to a scratch file or, if the disk has no room, to memory."""
        skeleton, tensors = flatten(state)
        if not tensors:
            return state
        *starts, size = itertools.accumulate((tensor.nbytes for tensor in tensors.values()), initial=0)
        try:
            file = TensorFile(open_scratch_file(self._folder, size))
            file.write_tensors(0, list(tensors.values()))
        except OSError:
            return copy_to_cpu(state)
        stored = {
            name: StoredTensor(file, start, tensor.dtype, tuple(tensor.shape))
            for (name, tensor), start in zip(tensors.items(), starts, strict=True)
        }
        return dict(unflatten(skeleton, stored))
