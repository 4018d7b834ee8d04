"""Chooses where a run that has diverged goes back to, and when to stop trying."""

from collections import Counter
from collections.abc import Sequence

from hivetrain.errors import SyncError

_TRIES_A_CHECKPOINT = 2
_TRIES_IN_A_ROW = 6
_WAY_OUT = "found a new run with --resume_from and a lower --learning_rate, or with --max_grad_norm"


class Divergences:
    """Counts the rollbacks to each checkpoint. A retry can help, since the run then meets other batches."""

    def __init__(self, checkpoint_interval: int) -> None:
        self._interval = checkpoint_interval
        self._tries: Counter[int] = Counter()
        self._furthest = 0

    def target(self, diverged_at: int, steps: Sequence[int]) -> int:
        """Choose the step to roll back to from `steps`, which are given newest first."""
        if diverged_at > self._furthest + self._interval:
            self._tries.clear()
        self._furthest = max(self._furthest, diverged_at)
        # Go back to step 0 only if there is no checkpoint, since stopping is better than losing the whole run.
        earlier = [step for step in steps if 0 < step < diverged_at] or [step for step in steps if step == 0]
        if not earlier or (earlier == [0] and diverged_at > 2 * self._interval):
            raise SyncError(
                f"the run has diverged at step {diverged_at}, and there is no checkpoint to go back to; "
                "start again with store_checkpoints on, and a lower --learning_rate"
            )
        if self._tries.total() >= _TRIES_IN_A_ROW:
            way_out = _WAY_OUT if earlier[0] else "start again in a new --output_dir, with a lower --learning_rate"
            raise SyncError(
                f"the run has diverged at step {diverged_at}, "
                f"after {_TRIES_IN_A_ROW} rollbacks that got no further than step {self._furthest}; {way_out}"
            )
        target = next((step for step in earlier if self._tries[step] < _TRIES_A_CHECKPOINT), earlier[-1])
        self._tries[target] += 1
        return target
