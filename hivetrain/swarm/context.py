"""What the pieces of one peer's part in a run have in common."""

import dataclasses
import functools
from collections.abc import Callable

from hivetrain.compression import get_codec
from hivetrain.errors import MismatchError
from hivetrain.protocol.commit import Update
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.partition import Partition
from hivetrain.protocol.signing import Signed
from hivetrain.swarm.commit_log import CommitLog
from hivetrain.swarm.discovery import Run
from hivetrain.swarm.inbox import Inbox
from hivetrain.swarm.peer import Peer
from hivetrain.swarm.replica import Replica
from hivetrain.swarm.runtime import Tasks

_SMALLEST_BACKLOG_BYTES = 512 << 20
# Twice an Adam snapshot: a joiner that has buffered this much is not catching up.
_BACKLOG_BYTES_PER_VALUE = 24
_MEMBER_HISTORY_BYTES = 4 << 20
_LEADER_HISTORY_BYTES = 32 << 20


class RunContext:
    def __init__(self, peer: Peer, run: Run, replica: Replica, log: CommitLog) -> None:
        self.peer = peer
        self.node = peer.node
        self.runtime = peer.runtime
        self.run = run
        self.replica = replica
        self.log = log
        self.leads = run.leader.peer == peer.peer_id
        self.codec = get_codec(run.manifest.settings.compression)
        values = run.manifest.blueprint.trained_values
        self.update_bytes = self.codec.encoded_size(values)
        self.partition = Partition(values, self.codec.part_values, self.update_bytes)
        self.inbox = Inbox(
            backlog_budget=max(_SMALLEST_BACKLOG_BYTES, _BACKLOG_BYTES_PER_VALUE * values),
            history_budget=max(_LEADER_HISTORY_BYTES, 3 * self.update_bytes) if self.leads else _MEMBER_HISTORY_BYTES,
        )
        self.tasks = Tasks(self.inbox.fail)
        self._bytes_reported = 0

    @property
    def manifest(self) -> Manifest:
        return self.run.manifest

    def prepare_to_apply(self, update: Update) -> Callable[[], None]:
        """Call it in the thread that runs backward, and what it returns through `runtime.change_state`."""
        parts = self.partition.parts(update.entry.commit.part_values)
        gradients = self.replica.make_room_for_average()
        return functools.partial(self.replica.apply, update, gradients, self.codec, parts, self.leads)

    def is_last(self, step: int) -> bool:
        max_steps = self.manifest.settings.max_steps
        return max_steps is not None and step >= max_steps

    def take_bytes_sent(self) -> int:
        """The bytes that this peer has sent since the last call."""
        before, self._bytes_reported = self._bytes_reported, self.node.traffic.sent
        return self._bytes_reported - before

    def adopt(self, signed: Signed) -> None:
        """A restarted leader may have changed settings such as `max_steps`."""
        manifest = self.run.founder.open(Manifest, signed)
        if manifest.genesis != self.manifest.genesis:
            raise MismatchError("the leader has founded a new run; start this peer again to join it")
        self.peer.run = self.run = dataclasses.replace(self.run, manifest=manifest, signed=signed)
