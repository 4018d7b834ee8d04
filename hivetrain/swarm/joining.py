"""Gets the run's state into a replica: download, replay, and pass a fingerprint made afterwards."""

import logging
import time
from collections.abc import Callable

from hivetrain.errors import NetworkError, ProtocolError, SyncError
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Fingerprint
from hivetrain.protocol.messages import Contact, Fingerprinted, GetFingerprint, Welcome
from hivetrain.swarm import requests
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.inbox import Sync
from hivetrain.swarm.membership import Membership
from hivetrain.swarm.replica import disagreement, snapshot_head
from hivetrain.swarm.rounds import TOO_FAR_BEHIND

logger = logging.getLogger(__name__)

_MEMBERS_TRIED = 4
_TRIES_WITH_THE_LEADER = 3


class Joining:
    """Runs in the caller's thread. `apply_until(step)` waits for commits and applies them, while they are kept."""

    def __init__(
        self,
        context: RunContext,
        membership: Membership,
        apply_until: Callable[[int], None],
        progress: requests.Progress | None,
    ) -> None:
        self._context = context
        self._membership = membership
        self._apply_until = apply_until
        self._progress = progress or (lambda done, total: None)

    def run(self) -> None:
        context, inbox = self._context, self._context.inbox
        tried: list[str] = []
        while True:
            if inbox.error is not None:
                raise inbox.error
            welcome = context.runtime.run(self._membership.join_afresh())
            untried = [donor for donor in welcome.donors if donor.peer not in tried]
            donor = untried[0] if untried and len(tried) < _MEMBERS_TRIED else context.run.leader
            tried.append(donor.peer)
            started, received = time.monotonic(), context.node.traffic.received
            try:
                return self._take_state(donor, welcome)
            except (NetworkError, ProtocolError, SyncError) as error:
                failure = str(error)
            if inbox.why_stale == TOO_FAR_BEHIND and inbox.error is None:
                seconds = time.monotonic() - started
                has = (context.node.traffic.received - received) / seconds
                needs = (context.log.head.step - welcome.run_step) * context.update_bytes / seconds
                failure = (
                    f"this peer received {has * 8e-6:.1f} Mbit/s, and needs more than the {needs * 8e-6:.1f} Mbit/s "
                    "that the run's updates alone take; join from a faster link"
                )
            if tried.count(context.run.leader.peer) >= _TRIES_WITH_THE_LEADER:
                raise SyncError(f"cannot get the run's state: {failure}")
            logger.warning("Cannot take the run's state from %s (%s); trying again", donor.peer, failure)

    def _take_state(self, donor: Contact, welcome: Welcome) -> None:
        context = self._context
        runtime, replica, inbox = context.runtime, context.replica, context.inbox
        snapshot = runtime.run(
            requests.download_snapshot(context.node, donor, context.manifest, welcome.head.step, self._progress)
        )
        head = snapshot_head(snapshot)
        leaders = runtime.run(self._leaders_fingerprint(head.step))
        if not welcome.head.step <= head.step <= leaders.step:
            raise SyncError(f"its state is of step {head.step}, and the leader's of step {leaders.step}")
        runtime.change_state(lambda: replica.load_snapshot(snapshot))
        snapshot.clear()
        try:
            self._apply_until(leaders.step)
            what = disagreement(runtime.change_state(lambda: replica.fingerprint(leaders.seed)), leaders)
        except (RuntimeError, TypeError, LookupError, ArithmeticError) as error:
            raise SyncError(f"the optimizer cannot step from it: {' '.join(str(error).split())}") from error
        with inbox.changed:
            if inbox.sync is not Sync.SYNCING:
                raise SyncError(inbox.why_stale)
            if what is not None:
                raise SyncError(f"its {what} did not match the leader's")
            inbox.set_sync(Sync.IN_SYNC)
        logger.info("Loaded the run's state at step %d from %s", replica.step, donor.peer)

    async def _leaders_fingerprint(self, min_step: int) -> Fingerprint:
        context = self._context
        async with requests.ask(context.node, context.run.leader, GetFingerprint(min_step=min_step)) as stream:
            seconds = timing.GRACE_SECONDS + requests.copy_seconds(context.manifest.blueprint)
            answer, _ = await stream.expect(Fingerprinted, seconds=seconds)
        return context.run.founder.open(Fingerprint, answer.fingerprint)
