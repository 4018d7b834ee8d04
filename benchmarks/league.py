"""A whole run in one process: real peers on real daemons, which compute in turn so that trials can be compared."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hivetrain.config.hardware import HardwareSettings
from hivetrain.config.job import JobSettings
from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.coordinator.saved_model import TaskModel
from hivetrain.data.order import own_indices
from hivetrain.protocol.commit import Commit
from hivetrain.protocol.leader.member_table import MemberState
from hivetrain.protocol.verdicts import TrackRecord
from hivetrain.strategies.base import MicroBatch
from hivetrain.swarm.bootstrap import found_run, join_run
from hivetrain.swarm.manager import Manager
from hivetrain.swarm.peer.peer import Peer
from hivetrain.tasks import load_task, prepare_job
from hivetrain.tasks.schedules import Ends
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine, Piece
from hivetrain.trainer.prefetch import dropout_seed
from hivetrain.validator.validator import Validator

_CPU = torch.device("cpu")
_POLL_SECONDS, _TIMEOUT_SECONDS = 0.001, 60


@dataclass(eq=False)
class Player:
    manager: Manager
    saved: TaskModel
    engine: Engine
    batch_size: int
    # Its micro-batches for each of a typical peer's.
    speed: float = 1
    # It begins each micro-batch as the last one ends, so that one is in flight at every commit.
    is_stale: bool = False
    # Changes the seeds of its dropout, as another kind of device would.
    salt: int = 0
    # Whose batches it trains on, if not its own, and how many samples it claims for each real one.
    data_of: str | None = None
    inflation: int = 1
    _held: MicroBatch | None = None

    @property
    def peer_id(self) -> str:
        return self.manager.peer.peer_id

    @property
    def waiting_samples(self) -> int:
        return self.manager.training.accumulator.waiting_samples(self.manager.settings.staleness_limit)

    def take_turn(self) -> None:
        manager, settings = self.manager, self.manager.settings
        if self.waiting_samples >= settings.round_samples:
            return
        batch = self._held or self._compute()
        if self.waiting_samples + batch.samples < settings.round_samples:
            manager.training.step(batch)
        else:
            # `step` would wait for the round, which may need the others' turns.
            manager.training.accumulator.add(batch, settings, 0)
            manager.member.report_soon()
        self._held = self._compute() if self.is_stale else None

    def _compute(self) -> MicroBatch:
        size = self.batch_size * self.inflation
        while not (claimed := self.manager.training.next_samples(size, size, _TIMEOUT_SECONDS).batch):
            self.manager.keep_up()
        indices = list(claimed)[: self.batch_size]
        batch = self.saved.task.batch(own_indices(self.data_of, indices[0], len(indices)) if self.data_of else indices)
        loss, weight = self.engine.run(Piece(batch, dropout_seed(indices[0]) ^ self.salt))
        return MicroBatch(len(claimed), weight * self.inflation, loss, claimed)


def _is_up_to_date(member: MemberState, player: Player) -> bool:
    """A count that the last round has spent is often equal to the new one."""
    status = member.unspent_status
    return status is not None and status.samples == player.waiting_samples


class League(contextlib.ExitStack):
    """The first peer leads, validates if the run is validated, and does not train. Their keys are kept in `folder`."""

    def __init__(self, folder: Path, job: dict[str, Any], **settings: Any) -> None:
        super().__init__()
        self.players: list[Player] = []
        # What each banned player was told.
        self.banned: dict[str, str] = {}
        self.settings = RunSettings.parse({"run_id": "league", "standbys": "none", **settings})
        self._folder = folder
        self._job, files = prepare_job(JobSettings.parse(job), folder / "files")
        self.task = load_task(self._job, files)
        self._turns = self._in_turn()

    def __enter__(self) -> "League":
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.saved = self._model(initial_weights=True)
            leader = found_run(
                self._peer("leader"),
                self.saved.replica,
                self.settings,
                job=self._job,
                dataset=self.task.dataset,
                trains=False,
            )
            self.leader = self.enter_context(contextlib.closing(leader))
            self.validator = None
            if self.settings.is_validated:
                self.validator = Validator(leader, self.task, self.saved.model, Hardware(_CPU))
                self.callback(self.validator.close)
            on_failure.pop_all()
        return self

    def _model(self, initial_weights: bool) -> TaskModel:
        return TaskModel(self.task, lambda: Ends.of(self.settings), initial_weights)

    def _peer(self, name: str, **settings: Any) -> Peer:
        own = {"host_maddrs": ["/ip4/127.0.0.1/tcp/0"], "identity_path": self._folder / f"{name}.key"}
        return self.enter_context(Peer(PeerSettings.parse(own | settings)))

    def add(self, batch_size: int, precision: str = "fp32", client_mode: bool = False, **habits: Any) -> Player:
        addresses = self.leader.peer.addresses
        peer = self._peer(f"player-{len(self.players)}", initial_peers=addresses, client_mode=client_mode)
        peer.find_run()
        saved = self._model(initial_weights=False)
        manager = self.enter_context(contextlib.closing(join_run(peer, saved.replica)))
        engine = Engine(self.task, saved.model, Hardware(_CPU, precision), HardwareSettings())
        self.players.append(Player(manager, saved, engine, batch_size, **habits))
        return self.players[-1]

    def record_of(self, player: Player) -> TrackRecord:
        return self.leader.log.ledger.account(player.peer_id).record or TrackRecord()

    def is_banned(self, player: Player) -> bool:
        return not self.leader.peer.access.admits(player.peer_id)

    def _in_turn(self) -> Iterator[Player]:
        for lap in itertools.count():
            for player in self.players:
                for _ in range(int((lap + 1) * player.speed) - int(lap * player.speed)):
                    yield player

    def play_round(self) -> Commit:
        self.validate(commit := self.commit_round())
        return commit

    def validate(self, commit: Commit) -> None:
        if self.validator is not None:
            self.validator.observe(commit)
            if not self.validator.wait(_TIMEOUT_SECONDS):
                raise TimeoutError("the validator has not finished")

    def commit_round(self) -> Commit:
        """Until the next commit has been applied everywhere."""
        leader, step = self.leader, self.leader.replica.step + 1
        while (commit := leader.apply_next(0)) is None:
            if not self.is_banned(player := next(self._turns)):
                player.take_turn()
                leader.peer.runtime.run(self._wait_for_leader(player, step))
        for player in self.players:
            self._catch_up(player, step)
        return commit

    async def _wait_for_leader(self, player: Player, step: int) -> None:
        """Until it has heard the player's count and, if that opened a round, until the round is over."""
        assert self.leader.leader_service is not None
        machine, inbox = self.leader.leader_service._leader, self.leader.inbox
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            while not inbox.updates.pending:
                member = machine.member_table.members.get(player.peer_id)
                is_heard = member is None or _is_up_to_date(member, player)
                if is_heard and not machine.has_open_round and machine.head.step < step:
                    return
                await asyncio.sleep(_POLL_SECONDS)

    def _catch_up(self, player: Player, step: int) -> None:
        """A stale player only gets the update, and applies it at its next turn."""
        manager, inbox = player.manager, player.manager.inbox
        if self.is_banned(player):
            with inbox.changed:
                inbox.changed.wait_for(lambda: inbox.error, _TIMEOUT_SECONDS)
            self.banned[player.peer_id] = str(inbox.error)
        elif player.is_stale:
            with inbox.changed:
                inbox.changed.wait_for(lambda: inbox.updates.find(step), _TIMEOUT_SECONDS)
        else:
            while manager.replica.step < step:
                manager.apply_next(_TIMEOUT_SECONDS)
