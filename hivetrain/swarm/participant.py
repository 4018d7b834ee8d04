"""A peer's part in a run, as the caller's thread sees it. The replica changes only inside these calls."""

import contextlib
import logging
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch

from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError, MismatchError, SyncError
from hivetrain.protocol.commit import Commit, Head, Update
from hivetrain.protocol.manifest import FileRef
from hivetrain.swarm.commit_log import CommitLog
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.contributor import Contributor, MicroBatch
from hivetrain.swarm.discovery import Run
from hivetrain.swarm.folder import StateFolder
from hivetrain.swarm.founding import draft_manifest, resume_manifest
from hivetrain.swarm.inbox import Sync
from hivetrain.swarm.joining import Joining
from hivetrain.swarm.leading import Leading
from hivetrain.swarm.membership import Membership
from hivetrain.swarm.peer import Peer
from hivetrain.swarm.recovery import Recovery
from hivetrain.swarm.replica import Replica
from hivetrain.swarm.requests import Progress
from hivetrain.swarm.serving import Serving

logger = logging.getLogger(__name__)

MAX_RESYNCS, RESYNC_WINDOW_STEPS = 5, 500


class Participant:
    def __init__(self, context: RunContext, trains: bool, on_download: Progress | None = None) -> None:
        self.context = context
        self.contributor = Contributor(context.peer.peer_id, context.replica, context.inbox) if trains else None
        self.membership = Membership(context, self.contributor)
        self.last_commit: Commit | None = None
        self.resyncs = 0
        self._leading: Leading | None = None
        self._joining = Joining(context, self.membership, self._apply_until, on_download)
        self._resynced_at: deque[int] = deque(maxlen=MAX_RESYNCS)
        self._last_returned = time.monotonic()
        self._closed = False

    async def _start(self) -> None:
        self.context.peer.answer_request = Serving(self.context).answer
        self.membership.start()

    async def _lead(self, term: int, folder: StateFolder | None) -> None:
        context = self.context
        context.inbox.set_sync(Sync.IN_SYNC)
        self.membership.rounds.restart(context.log.head)
        await self._start()
        self._leading = Leading(context, self.membership, term, folder)
        self._leading.start()
        context.peer.run = context.run

    @property
    def finished(self) -> bool:
        return self.context.is_last(self.context.replica.step)

    @property
    def members(self) -> list[str]:
        """The other peers that are in sync. Only the leader knows them."""
        return self._leading.members if self._leading is not None else []

    def commit_at(self, step: int) -> Commit:
        return self.context.log.entry_at(step).commit

    def step(self, batch: MicroBatch) -> None:
        """Add the micro-batch; then, if a round is open or this peer alone has filled one, wait and apply it.

        With `overlap`, an open round is waited for only once the round after it is full.
        """
        context, inbox, contributor = self.context, self.context.inbox, self.contributor
        assert contributor is not None
        settings = context.manifest.settings
        contributor.add(batch, settings.staleness_limit, time.monotonic() - self._last_returned)

        def has_filled_a_round() -> bool:
            return contributor.waiting_samples(settings.staleness_limit) >= settings.round_samples

        # Waking the loop costs this thread too, and a peer that is alone has nobody else's count to add to.
        if self._leading is None or not self._leading.alone or has_filled_a_round():
            self._report()
        with inbox.changed:
            inbox.changed.wait_for(
                lambda: (
                    not has_filled_a_round()
                    or inbox.awaited_step > context.replica.step
                    or inbox.sync is not Sync.IN_SYNC
                    or inbox.error is not None
                )
            )
            # Only the round that is open now: a slow peer that also waited for the next would never compute.
            awaited = inbox.awaited_step
            if settings.overlap and not has_filled_a_round() and not context.is_last(awaited):
                awaited = max(awaited - 1, inbox.held_for)
        self._catch_up(awaited)
        self._last_returned = time.monotonic()

    def _catch_up(self, awaited: int) -> None:
        inbox = self.context.inbox
        while inbox.sync is Sync.IN_SYNC and (update := self._next_update(awaited)) is not None:
            self._apply(update)
        if inbox.sync is not Sync.IN_SYNC and not self.finished:
            self._recover()

    def apply_next(self, timeout: float) -> Commit | None:
        """Apply one commit, for a peer that does not train. Returns None if none comes in time."""
        inbox = self.context.inbox
        with inbox.changed:
            inbox.changed.wait_for(lambda: inbox.pending or inbox.error is not None, timeout)
        if (update := self._next_update(0)) is None:
            return None
        self._apply(update)
        return update.entry.commit

    def _next_update(self, awaited: int, promised: bool = False) -> Update | None:
        """A whole update, waiting for one while the replica is short of `awaited` and that step may still come."""
        inbox, replica = self.context.inbox, self.context.replica
        with inbox.changed:
            while inbox.sync is not Sync.STALE:
                while inbox.pending and inbox.pending[0].entry.commit.step <= replica.step:
                    inbox.retire(inbox.pending[0])
                if inbox.pending:
                    return inbox.pending[0]
                if inbox.error is not None and not self.finished:
                    raise inbox.error
                if replica.step >= (awaited if promised else min(awaited, inbox.awaited_step)):
                    break
                inbox.changed.wait()
        return None

    def _apply_until(self, step: int) -> None:
        while self.context.replica.step < step and (update := self._next_update(step, promised=True)) is not None:
            self._apply(update)

    def _apply(self, update: Update) -> None:
        context, commit = self.context, update.entry.commit
        device = context.replica.trained[0].master.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        take_step = context.prepare_to_apply(update)

        def apply() -> None:
            with torch.cuda.stream(stream) if stream is not None else contextlib.nullcontext():
                try:
                    take_step()
                except Exception as error:
                    # The step may be half taken, so it must not be taken again.
                    context.inbox.set_sync(Sync.STALE, f"step {commit.step} raised {type(error).__name__}")
                    if context.leads:
                        context.inbox.fail(SyncError(f"the leader's step {commit.step} failed; restart the run"))
                    raise
                context.inbox.retire(update)
                self.last_commit = commit
                if commit.fingerprint_seed is None:
                    return
                fingerprint = context.replica.fingerprint(commit.fingerprint_seed)
            if self._leading is not None:
                context.runtime.loop.call_soon_threadsafe(self._leading.publish, fingerprint)
            else:
                context.inbox.compare(fingerprint, leaders=False)

        context.runtime.change_state(apply)

    def _report(self) -> None:
        self.context.runtime.loop.call_soon_threadsafe(self.membership.report)

    def _recover(self) -> None:
        if self.context.inbox.error is not None:
            raise self.context.inbox.error
        step, why = self.context.replica.step, self.context.inbox.why_stale or "its last download was interrupted"
        if len(self._resynced_at) == MAX_RESYNCS and step - self._resynced_at[0] < RESYNC_WINDOW_STEPS:
            raise SyncError(
                f"this peer lost the run's state {MAX_RESYNCS + 1} times within {RESYNC_WINDOW_STEPS} steps, lastly "
                f"because {why}; check its hardware and link, and that nothing but step() changes its weights"
            )
        logger.warning("This peer is downloading the run's state again, because %s", why)
        self._resynced_at.append(step)
        self.resyncs += 1
        self.load_state()

    def load_state(self) -> None:
        """Replace the replica with the run's state. The leader's is that by definition, so it only catches up."""
        if not self.context.leads:
            if self.contributor is not None:
                self.contributor.discard()
            self._joining.run()
            self._report()
        while (update := self._next_update(0)) is not None:
            self._apply(update)
        self._last_returned = time.monotonic()

    def close(self) -> None:
        """Leave the run. A leader first serves, for a bounded time, members that lack its last commits."""
        if not self._closed:
            self._closed = True
            self.context.runtime.run(self._close())
            if self.finished and self.context.inbox.sync is Sync.STALE:
                logger.warning("This peer's final model is not the run's: %s", self.context.inbox.why_stale)

    async def _close(self) -> None:
        context = self.context
        try:
            if self._leading is not None:
                await self._leading.close()
        finally:
            context.peer.handlers.clear()
            context.peer.answer_request = context.peer.run = None
            context.inbox.fail(ConfigError("this peer has left the run; make a new optimizer to join again"))
            await context.tasks.cancel()
            self.membership.leave()
            context.log.close()


def found_run(
    peer: Peer,
    replica: Replica,
    settings: RunSettings,
    *,
    job: dict[str, Any] | None = None,
    files: dict[str, FileRef] | None = None,
    state_dir: Path | None = None,
    trains: bool = True,
) -> Participant:
    """Lead a new run from the replica's state or, if `state_dir` holds one, catch up with that run and lead it."""
    if peer.settings.client_mode:
        raise ConfigError("a peer in client mode cannot found a run, since nobody could reach it; drop client_mode")
    identity = peer.node.identity
    manifest, term = draft_manifest(peer.peer_id, replica, settings, job or {}, files or {}), 1
    folder = StateFolder(state_dir) if state_dir is not None else None
    if folder is not None:
        if (stored := folder.read_run()) is not None:
            manifest, term = resume_manifest(manifest, stored[0], str(folder.path)), stored[1] + 1
        folder.write_run(manifest, term)
    if replica.step == 0:
        replica.head = Head(step=0, hash=bytes.fromhex(manifest.genesis))
    log = CommitLog.open(folder.log_path, replica.head, identity.public) if folder else CommitLog(replica.head)
    context = RunContext(peer, Run(manifest, identity.sign(manifest), identity.public, peer.node.contact), replica, log)
    participant = Participant(context, trains)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(participant.close)
        if folder is not None:
            Recovery(context, folder).run()
        peer.runtime.run(participant._lead(term, folder))
        on_failure.pop_all()
    return participant


def join_run(peer: Peer, replica: Replica, on_download: Progress | None = None) -> Participant:
    """Train in the run that `peer.find_run()` found. Returns with the run's state loaded."""
    assert peer.run is not None
    if (difference := replica.blueprint().first_difference(peer.run.manifest.blueprint)) is not None:
        raise MismatchError(f"cannot join the run: {difference}; build the model and optimizer as its founder does")
    participant = Participant(RunContext(peer, peer.run, replica, CommitLog(replica.head)), True, on_download)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(participant.close)
        peer.runtime.run(participant._start())
        participant.load_state()
        on_failure.pop_all()
    return participant
