"""Downloads the run's state again when a replica has fallen out of sync, and gives up if that keeps happening."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable

from hivetrain.errors import SyncError
from hivetrain.protocol.sync import Cause
from hivetrain.swarm.history import History
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.local_state import LocalState
from hivetrain.swarm.run_state import RunState
from hivetrain.swarm.sync_text import explain

logger = logging.getLogger(__name__)

MAX_RESYNCS, RESYNC_WINDOW_STEPS = 5, 500


class Resync:
    """Use it in the caller's thread. `load_state(has_drifted)` replaces the replica with the run's state."""

    def __init__(
        self, run: RunState, history: History, inbox: Inbox, local_state: LocalState, load_state: Callable[[bool], None]
    ) -> None:
        self.count = 0
        self._run, self._history, self._inbox = run, history, inbox
        self._local_state, self._load_state = local_state, load_state
        # The steps of the recent downloads that were this peer's own fault.
        self._steps: deque[int] = deque(maxlen=MAX_RESYNCS)

    def if_stale(self, even_if_finished: bool = False) -> None:
        sync, step = self._inbox.sync, self._history.replica.step
        if sync.in_sync or (self._history.is_finished and not even_if_finished):
            return
        if self._inbox.error is not None:
            raise self._inbox.error
        has_drifted, why = sync.reason is Cause.DRIFTED, explain(sync.reason)
        if not has_drifted and len(self._steps) == MAX_RESYNCS and step - self._steps[0] < RESYNC_WINDOW_STEPS:
            raise SyncError(
                f"this peer lost the run's state {MAX_RESYNCS + 1} times within {RESYNC_WINDOW_STEPS} steps, lastly "
                f"because {why}; check its hardware and link, and that nothing but step() changes its weights"
            )
        level = logging.INFO if has_drifted else logging.WARNING
        logger.log(level, "This peer is downloading the run's state again, because %s", why)
        self.count += 1
        rollbacks = self._run.election.term.rollbacks
        with contextlib.nullcontext() if sync.reason is Cause.NOT_FINITE else self._local_state.kept_meanwhile():
            self._load_state(has_drifted)
        is_blameless = sync.reason in (Cause.DRIFTED, Cause.OUTWEIGHED, Cause.ROLLED_BACK)
        # A standby that is slower than the run skips ahead like this for as long as the run lasts.
        is_blameless |= sync.reason is Cause.TOO_FAR_BEHIND and self._history.state_dir is not None
        if not is_blameless and rollbacks == self._run.election.term.rollbacks:
            self._steps.append(step)
