"""Tells the slow drift of unlike hardware from a fault. All distances are relative to the norm."""

import random
from collections.abc import Sequence

from hivetrain.protocol.commit import Fingerprint
from hivetrain.replica.fingerprint import TOLERANCE, agree, distance

# The kinds of tensors in a fingerprint that an optimizer's kernel writes, and that may therefore drift.
WEIGHTS, OPTIMIZER_STATE = "weights", "optimizer's "

# Any greater distance is a fault. It is a tenth of what computing in bf16 does to the weights.
DRIFT_LIMIT = 2e-4
# Weights that have drifted about this far are downloaded again, but only this many steps after the last download.
REFRESH_DISTANCE, STEPS_BETWEEN_REFRESHES = 6e-5, 500
# Two kernels may differ in the last bit or two of every weight at every step.
_ROUNDING_PER_STEP = 2e-7
# Two seeds' estimates of one distance almost never differ by a larger factor.
_ESTIMATE_SPREAD = 4
# The optimizer's state is sketched by its square roots, so this stands for values of 1e-30.
_NEGLIGIBLE_ROOT = 1e-15


def is_within_limit(kind: str, mine: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether two sketches of one kind of tensors are as close as drift alone can leave them."""
    if kind.startswith(OPTIMIZER_STATE):
        return distance(mine, theirs, _NEGLIGIBLE_ROOT) <= DRIFT_LIMIT
    return distance(mine, theirs) <= DRIFT_LIMIT if kind == WEIGHTS else agree(mine, theirs)


class Drift:
    """How far one replica's weights have been from one leader's, since the replica was loaded.

    The optimizer's state is not followed, since its moving averages forget an error instead of adding it up.
    """

    def __init__(self) -> None:
        self.needs_refresh = False
        self._largest = 0.0
        self._first_step = 0
        self._last_step: int | None = None
        # Members on like hardware drift alike, and should not all download at once.
        self._refresh_distance = REFRESH_DISTANCE * random.SystemRandom().uniform(0.7, 1)

    def record(self, mine: Fingerprint, leaders: Fingerprint) -> bool:
        """Note the distance at a later step. Returns False if it has grown faster than rounding can explain."""
        found = distance(mine.sketches[WEIGHTS], leaders.sketches[WEIGHTS])
        if self._last_step is None:
            self._first_step = mine.step
        else:
            rounding = _ROUNDING_PER_STEP * max(0, mine.step - self._last_step)
            if found > TOLERANCE + _ESTIMATE_SPREAD * self._largest + rounding:
                return False
        self._largest, self._last_step = max(self._largest, found), mine.step
        may_refresh = mine.step - self._first_step >= STEPS_BETWEEN_REFRESHES
        self.needs_refresh = may_refresh and self._largest > self._refresh_distance
        return True
