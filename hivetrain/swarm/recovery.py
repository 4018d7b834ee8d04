"""Brings a restarted leader's replica from its checkpoint to the step that the run had reached."""

import asyncio
import logging
import time

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol.commit import Entry, Update
from hivetrain.protocol.messages import Contact
from hivetrain.swarm import requests
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.folder import StateFolder
from hivetrain.swarm.replica import snapshot_head

logger = logging.getLogger(__name__)

# Long enough for a member in client mode, which cannot be dialled, to come back by itself.
MEMBER_WAIT_SECONDS = 30.0
_ASK_SECONDS = 5.0


class Recovery:
    """Update bytes come first, from disk or from members, since commits prove them. A snapshot is taken on trust."""

    def __init__(self, context: RunContext, folder: StateFolder) -> None:
        self._context = context
        self._folder = folder
        self._members = folder.read_members()

    def run(self) -> None:
        context = self._context
        replica, log = context.replica, context.log
        if replica.head not in log and replica.step > log.head.step:
            context.runtime.run(self._meet_members())
        if replica.head not in log:
            logger.warning("The commit log does not have the checkpoint's step %d, so it starts there", replica.step)
            log.restart(replica.head)
        deadline = time.monotonic() + (MEMBER_WAIT_SECONDS if self._members else 0)
        while True:
            reachable = context.runtime.run(self._meet_members())
            self._replay(reachable)
            for donor in reachable:
                if replica.step < log.head.step and self._load_snapshot(donor):
                    self._replay(reachable)
            if replica.step == log.head.step:
                return
            if time.monotonic() > deadline:
                break
            time.sleep(1)
        logger.warning(
            "Nobody has steps %d to %d, so the run goes back to step %d",
            *(replica.step + 1, log.head.step, replica.step),
        )
        log.cut(replica.step)

    async def _meet_members(self) -> list[Contact]:
        """Dial the members, which ends their back-off from dialling here, and take any commits that the log lost."""
        context = self._context
        head = context.log.head

        async def later_commits(member: Contact) -> list[Entry] | None:
            try:
                async with asyncio.timeout(_ASK_SECONDS):
                    return await requests.download_commits(context.node, member, context.run.founder, head)
            except (NetworkError, ProtocolError, TimeoutError):
                return None

        answers = await asyncio.gather(*map(later_commits, self._members))
        # After a rollback two branches may follow one commit. The later term's rounds have higher numbers.
        for entry in max(filter(None, answers), key=lambda entries: entries[-1].commit.round, default=[]):
            context.log.append(entry)
        return [member for member, answer in zip(self._members, answers, strict=True) if answer is not None]

    def _replay(self, sources: list[Contact]) -> None:
        context = self._context
        for entry in context.log.entries_after(context.replica.step):
            sizes = [
                context.codec.encoded_size(len(part)) for part in context.partition.parts(entry.commit.part_values)
            ]
            update = self._folder.read_update(entry, sizes) or self._fetch(entry, sources)
            if update is None:
                return
            context.runtime.change_state(context.prepare_to_apply(update))

    def _fetch(self, entry: Entry, sources: list[Contact]) -> Update | None:
        context = self._context
        for source in sources:
            try:
                parts = range(len(entry.commit.parts))
                payloads = context.runtime.run(requests.download_parts(context.node, source, entry, parts))
            except (NetworkError, ProtocolError):
                continue
            return Update(entry, tuple(payloads))
        return None

    def _load_snapshot(self, donor: Contact) -> bool:
        context = self._context
        replica, manifest = context.replica, context.manifest
        try:
            snapshot = context.runtime.run(
                requests.download_snapshot(context.node, donor, manifest, replica.step + 1, lambda done, total: None)
            )
            head = snapshot_head(snapshot)
            if head not in context.log or head.step <= replica.step:
                raise ProtocolError("its state is not from this run's history")
            context.runtime.change_state(lambda: replica.load_snapshot(snapshot, context.log.loss_at))
        except (NetworkError, ProtocolError) as error:
            logger.info("Cannot take the state from %s: %s", donor.peer, error)
            return False
        logger.info("Took the state at step %d from %s", replica.step, donor.peer)
        return True
