"""What users run: a trainer, a coordinator and the organiser's commands. Each only calls the swarm's own surface."""

import contextlib
import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hivetrain.config.run import RunSettings
from hivetrain.coordinator.admin_client import ask_leader
from hivetrain.errors import ConfigError, HivetrainError, NetworkError
from hivetrain.protocol.commit import Head
from hivetrain.protocol.dataset import Dataset
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.orders import Order, OrderAccepted, SubmitOrder
from hivetrain.protocol.ranges import Ranges
from hivetrain.storage.state_dir import StateDir
from hivetrain.strategies.base import MicroBatch
from hivetrain.swarm import Manager, Peer, PendingFlush, flush_before_leaving, found_run, join_run, order_rollback
from simulator.process import Process, identity_of
from simulator.scenario import FOUNDER
from simulator.toy import ToyReplica

logger = logging.getLogger("hivetrain.simulator")

_CHECKPOINT_STEPS = 3
_POLL_SECONDS = 0.5


class Checkpoint(NamedTuple):
    head: Head
    weights: Any
    state: dict[str, Any]
    accounts: Accounts


@dataclass
class Disk:
    """What outlasts a peer's process."""

    folder: Path
    checkpoints: list[Checkpoint] = field(default_factory=list)


def train(
    process: Process, peer: Peer, replica: ToyReplica, disk: Disk, on_computed: Callable[[str, Ranges, Head], None]
) -> None:
    """Follows `hivetrain trainer` in a run that deals its samples, and a user's own loop in any other."""
    spec = process.spec
    peer.use_peer_cache(disk.folder / "peers.json")
    is_dealt = peer.find_run().dataset is not None
    with contextlib.closing(join_run(peer, replica)) as manager:
        process.manager, training = manager, manager.training
        training.keep_to_quotas(spec.batch_size)
        while not (manager.finished or process.must_stop):
            size, position = training.fit_batch(spec.batch_size, 1), training.accumulator.position
            samples = Ranges([(position, position + size)])
            if is_dealt and not (samples := training.next_samples(size, spec.batch_size, _POLL_SECONDS).batch):
                manager.keep_up()
                continue
            process.runtime.sleep(spec.batch_seconds * len(samples) / spec.batch_size)
            if not is_dealt:
                # A user's loop does not choose its samples by position, so they are numbered only now.
                samples = Ranges([(position := training.accumulator.position, position + size)])
            replica.backward("" if is_dealt else peer.peer_id, samples)
            on_computed(peer.peer_id, samples, replica.head)
            training.step(MicroBatch(len(samples), len(samples), 1.0, samples if is_dealt else None))
        process.has_finished = manager.finished
        flush_before_leaving(manager)
        manager.stop_contributing()


class Coordinator:
    """Follows `hivetrain coordinator`, with checkpoints in memory."""

    def __init__(self, process: Process, peer: Peer, replica: ToyReplica, disk: Disk) -> None:
        self._process, self._peer, self._replica, self._checkpoints = process, peer, replica, disk.checkpoints
        self._state_dir = StateDir(disk.folder / "state")
        self._accounts = self._restore(self._checkpoints[-1]) if self._checkpoints else {}

    def found(self, settings: RunSettings, dataset: Dataset | None) -> None:
        own: dict[str, Any] = {"folder": self._state_dir, "accounts": self._accounts, "trains": False}
        self._follow(found_run(self._peer, self._replica, settings, dataset=dataset, **own))

    def stand_by(self) -> None:
        peer, stored = self._peer, self._state_dir.read_run()
        peer.use_peer_cache(self._state_dir.peer_cache_path)
        can_go_alone = stored is not None and self._replica.step > 0
        try:
            peer.find_run(seconds=8 if can_go_alone else None)
        except NetworkError:
            if stored is None or not can_go_alone:
                raise
            peer.assume_run(stored)
        self._follow(join_run(peer, self._replica, folder=self._state_dir, accounts=self._accounts, trains=False))

    def _follow(self, manager: Manager) -> None:
        with contextlib.closing(manager):
            self._process.manager = manager
            manager.take_rollback_orders(lambda step: self._roll_back(manager, step))
            self._save(manager)
            while not (self._process.must_stop or (manager.finished and manager.in_sync)):
                if not manager.in_sync:
                    manager.resync_if_stale(even_if_finished=True)
                    manager.history.drop_foreign_updates()
                    self._save(manager)
                elif (commit := manager.apply_next(_POLL_SECONDS)) and commit.step % _CHECKPOINT_STEPS == 0:
                    self._save(manager)
            if manager.leads and not manager.finished:
                pending = PendingFlush(manager)
                while not pending.is_over():
                    manager.apply_next(_POLL_SECONDS / 10)
            self._process.has_finished = manager.finished
            self._save(manager)

    def _save(self, manager: Manager) -> None:
        replica, log = self._replica, manager.log
        if manager.in_sync and replica.head in log:
            kept = [each for each in self._checkpoints if each.head in log and each.head.step < replica.step]
            state = copy.deepcopy((replica.weights.data, replica.training_state()))
            self._checkpoints[:] = [*kept, Checkpoint(replica.head, *state, log.accounts_at(replica.step))]

    def _restore(self, checkpoint: Checkpoint) -> Accounts:
        self._replica.weights.data.copy_(checkpoint.weights)
        self._replica.load_training_state(copy.deepcopy(checkpoint.state))
        return dict(checkpoint.accounts)

    def _roll_back(self, manager: Manager, step: int) -> None:
        """Go back to the newest checkpoint up to `step`."""
        if not (usable := [each for each in self._checkpoints if each.head in manager.log and each.head.step <= step]):
            raise ConfigError(f"the coordinator has no checkpoint of step {step}")

        def restore() -> Accounts:
            self._checkpoints[:] = usable
            return self._restore(usable[-1])

        manager.roll_back(restore)
        logger.info("Rolled back to step %d", self._replica.step)


def give_rollback_order(peer: Peer, step: int) -> None:
    peer.find_run(enters=False, seconds=3)
    order_rollback(peer, identity_of(FOUNDER), step)


def give_pause_order(process: Process, peer: Peer, paused: bool) -> None:
    """An order to resume is repeated until a leader takes it, as an organiser would."""
    while True:
        try:
            genesis = peer.find_run(enters=False, seconds=3).genesis
            order = Order(genesis=genesis, serial=0).followed_by({"paused": paused}, process.runtime.wall_time())
            ask_leader(peer, SubmitOrder(order=identity_of(FOUNDER).sign(order)), OrderAccepted)
            return
        except HivetrainError:
            if paused:
                raise
            process.runtime.sleep(1)
