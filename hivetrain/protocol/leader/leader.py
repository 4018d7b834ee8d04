"""The leader's decisions: when a round opens, who is dropped from it, and when it commits."""

import math
from collections.abc import Callable

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.async_uploads import AsyncUploads
from hivetrain.protocol.commit import Doubt, Head, PartRecord, Statement, Term
from hivetrain.protocol.flush import Flushed, Flushes
from hivetrain.protocol.leader.actions import Action, Expel, Tell
from hivetrain.protocol.leader.dealer import Dealer
from hivetrain.protocol.leader.member_table import Balance, MemberTable
from hivetrain.protocol.leader.round_record import Round
from hivetrain.protocol.leader.round_tracker import RoundTracker
from hivetrain.protocol.leader.scheduler import Demand, Scheduler
from hivetrain.protocol.leader.trust_policy import TrustPolicy, require_new_samples
from hivetrain.protocol.leader.window import Windows
from hivetrain.protocol.ledger import Ledger
from hivetrain.protocol.messages import Contact, Hello, NextRoundFull, Notice, StandbyList, Status
from hivetrain.protocol.partition import Partition

# No trainer holds more dealt samples than the larger of these, so none can take the data from the rest.
_ROUNDS_HELD, _SAMPLES_ALWAYS_ALLOWED = 4, 4096


class Leader:
    """The leader's state machine. Each method takes an event and the time, and returns what to do."""

    def __init__(
        self,
        me: str,
        settings: RunSettings,
        head: Head,
        term: Term,
        partition: Partition,
        balance: Balance,
        ledger: Ledger | None = None,
        founder: str | None = None,
        dealer: Dealer | None = None,
    ) -> None:
        self._dealer = dealer
        self.head = head
        self._ledger = ledger or Ledger({})
        self._trust_policy = TrustPolicy(settings, founder or me, lambda peer: self._ledger.account(peer).record)
        self.member_table = MemberTable(me, balance, lambda peer: self._trust_policy.may_reduce(peer, self.head.step))
        # While set, no round opens.
        self.paused = False
        # Set while the founder has ordered a pause. No round opens, and no time window runs.
        self.halted = False
        # The run's last step. It moves earlier once the run has used up its tokens.
        self.last_step = settings.max_steps
        self._me = me
        self._settings = settings
        self._partition = partition
        self.standby_list = StandbyList()
        self._last_round = term.first_round(me)
        self._async_uploads = AsyncUploads()
        self._scheduler = Scheduler()
        # The mask of buffers in the last plan, which are the buffers that async uploads hold.
        self._buffers = b""
        self._flushes = Flushes(me)
        self._rounds = RoundTracker(me, settings, partition, self.member_table, self._async_uploads, dealer)
        self.windows = Windows(settings.window_seconds)
        self._started = term.number > 1 and head.step > 0
        self._set_dealers_limits()

    def _set_dealers_limits(self) -> None:
        if self._dealer is not None:
            self._dealer.last_sample = self._settings.max_samples or math.inf
            if (target := self._settings.target_batch_size) is not None:
                self._dealer.most_held = max(_ROUNDS_HELD * target, _SAMPLES_ALWAYS_ALLOWED)

    @property
    def finished(self) -> bool:
        return self.last_step is not None and self.head.step >= self.last_step

    @property
    def has_open_round(self) -> bool:
        return self._rounds.current is not None

    @property
    def has_trainers(self) -> bool:
        """Whether the run has started and still has a trainer that is in sync."""
        return self._started and any(
            member.hello.trains and member.in_sync for member in self.member_table.members.values()
        )

    def samples_toward_the_step(self, now: float) -> int:
        if (current := self._rounds.current) is not None:
            return sum(statement.share.samples for statement in current.statements.values())
        return sum(self.member_table.waiting_samples(self._oldest_step(), now).values())

    def steer(self, settings: RunSettings, halted: bool, last_step: int | None, now: float) -> list[Action]:
        """Adopt new settings, a pause or a new last step. An open round goes on as it was planned."""
        if halted or settings.window_seconds != self.windows.seconds:
            self.windows.stop()
        if halted and not self.halted:
            self._flushes.want()
        self._settings = self._trust_policy.settings = self._rounds.settings = settings
        self._set_dealers_limits()
        self.halted, self.last_step, self.windows.seconds = halted, last_step, settings.window_seconds
        return self._advance(now)

    @property
    def is_settled(self) -> bool:
        """Whether no round is open and every replica that is in sync has the last commit's bytes."""
        statuses = (
            member.status for peer, member in self.member_table.members.items() if peer != self._me and member.in_sync
        )
        return self._rounds.current is None and all(
            status and status.held_step >= self.head.step for status in statuses
        )

    def update_standby_list(self, may_lead: Callable[[str], bool], newcomer: str | None = None) -> list[Action]:
        """Call when a peer has come or gone, or its `in_sync` or `can_lead` has changed."""
        before, self.standby_list = self.standby_list, self.member_table.standby_list(may_lead)
        if (before.standbys, before.others) != (self.standby_list.standbys, self.standby_list.others):
            return [Tell(None, self.standby_list)]
        told = [contact.peer for contact in self.standby_list.standbys if before.members != self.standby_list.members]
        return [Tell(peer, self.standby_list) for peer in (*told, *([newcomer] if newcomer else []))]

    def joined(self, peer: str, hello: Hello, now: float) -> list[Action]:
        self.member_table.add(peer, hello, now)
        return [Tell(peer, window)] if (window := self.windows.rest(now)) else []

    def left(self, peer: str, now: float) -> list[Action]:
        member = self.member_table.remove(peer)
        self._async_uploads.peer_left(peer)
        self._scheduler.left(peer)
        if self._dealer is not None:
            self._dealer.left(peer)
        self._flushes.peer_left(peer)
        return self._rounds.member_left(member, now) + self._advance(now)

    def reported(self, peer: str, status: Status, now: float) -> list[Action]:
        deals: list[Action] = []
        if self._dealer is not None and status.holding is not None:
            deals += [Tell(*each) for each in self._dealer.reported(peer, status.holding, status.in_sync, now)]
            if not self._dealer.is_heard(peer):
                status = status.model_copy(update={"samples": 0})
            if self._dealer.has_run_out(peer):
                # A trainer without samples could never fill a quota, so hide its speed from the scheduler.
                status = status.model_copy(update={"speed": None})
        self.member_table.report(peer, status, now)
        self._scheduler.reported(peer, status, self.member_table.members[peer].samples_since(self._oldest_step()), now)
        if not status.in_sync:
            self._async_uploads.cancel([peer])
        return deals + self._advance(now)

    def asked_to_flush(self, peer: str, now: float) -> list[Action]:
        waits = self._flushes.ask(peer, [member.contact.peer for member in self.member_table.trainers()])
        return self._advance(now) if waits else [Tell(peer, Flushed(step=0))]

    def statement_received(self, peer: str, statement: Statement, now: float) -> list[Action]:
        share, current = statement.share, self._rounds.numbered(statement.round)
        if share.peer != peer or share.base_step > self.head.step:
            raise ProtocolError("its statement is not about this run")
        member = self.member_table.members[peer]
        if share.dealt != (self._dealer is not None) and (share.dealt or self._settings.is_validated):
            raise ProtocolError("its statement is not of this run's samples")
        if not share.dealt or not share.positions:
            require_new_samples(share, max(member.position, self._ledger.account(peer).position))
        if not share.samples and (current is None or not current.flush):
            # Only a flush takes a statement without new samples, and this one may have arrived after its flush.
            return []
        if not share.dealt:
            member.position = share.positions[-1][1]
        if self._async_uploads.awaits(peer, statement.round):
            self._take_samples(statement)
            self._async_uploads.statement_received(statement)
        elif current is not None and peer in current.contributors and peer not in current.statements:
            if statement.parent != self.head.hash or share.base_step < self._oldest_step():
                raise ProtocolError(f"its work for step {self.head.step + 1} started from step {share.base_step}")
            self._take_samples(statement)
            current.statements[peer] = statement
        return self._advance(now)

    def _take_samples(self, statement: Statement) -> None:
        if self._dealer is not None and statement.share.dealt:
            self._dealer.statement_received(statement)

    def upload_received(self, reducer: str, peer: str, round_number: int, now: float) -> list[Action]:
        self._async_uploads.upload_received(reducer, peer, round_number)
        return self._advance(now)

    def had_nothing(self, peer: str, round_number: int, now: float) -> list[Action]:
        if self._async_uploads.awaits(peer, round_number):
            self._async_uploads.cancel([peer])
            return []
        if (current := self._rounds.numbered(round_number)) is None:
            return []
        current.had_nothing.add(peer)
        return self._rounds.drop(now, contributor=peer) + self._advance(now)

    def timed(self, reducer: str, round_number: int, timings: tuple[int, ...]) -> None:
        self._rounds.timed(reducer, round_number, timings)

    def cannot_reach(self, member: str, reducer: str, round_number: int, now: float) -> list[Action]:
        return self._rounds.cannot_reach(member, reducer, round_number, now) + self._advance(now)

    def reducer_failed(self, reducer: str, round_number: int, why: str, now: float) -> list[Action]:
        return self._rounds.reducer_failed(reducer, round_number, why, now)

    def part_held(self, reducer: str, round_number: int, part: int, record: PartRecord, now: float) -> list[Action]:
        return self._rounds.part_held(reducer, round_number, part, record, now) + self._advance(now)

    def doubted(self, doubt: Doubt, round_number: int, now: float) -> list[Action]:
        return self._rounds.doubted(doubt, round_number, now)

    def committed(self, head: Head, now: float) -> list[Action]:
        self.head = head
        return self._deal_again(now) + self._advance(now)

    def tick(self, now: float) -> list[Action]:
        actions: list[Action] = [
            Expel(peer, f"it was silent for {timing.SILENCE_SECONDS:.0f} s")
            for peer, member in self.member_table.members.items()
            if peer != self._me and now - member.last_heard > timing.SILENCE_SECONDS
        ]
        if self.halted:
            self._scheduler.restart_clock(now)
        self._scheduler.tick(self._rounds.current is None and self._is_due(now), self._settings.averaging_timeout, now)
        return actions + self._rounds.tick(now) + self._deal_again(now) + self._advance(now)

    def _deal_again(self, now: float) -> list[Action]:
        """Give out the samples that no commit will take, and those of trainers that hold up the rest."""
        if (dealer := self._dealer) is None or self._rounds.current is not None or self.finished:
            return []
        if self.halted or self.paused or not self._started:
            dealer.restart_clock(now)
        if dealer.is_drained and not self._is_due(now):
            # No other round will come to take these async uploads, or to cancel them.
            self._async_uploads.cancel([statement.share.peer for statement in self._async_uploads.statements])
        recalls = dealer.recall_idle(self._settings.staleness_limit + 1, self._settings.averaging_timeout, now)
        for peer, _ in recalls:
            self._async_uploads.cancel([peer])
            self.member_table.forget_samples(peer)
        dealer.keep_pending(self._async_uploads.statements)
        return [Tell(*each) for each in (*recalls, *dealer.deal_to_waiting())]

    def _oldest_step(self) -> int:
        return self.head.step - self._settings.staleness_limit

    def _advance(self, now: float) -> list[Action]:
        if (current := self._rounds.current) is None:
            actions = self._open_if_due(now) + self._start_window(now) + self._give_quotas(now)
            return actions + [Tell(peer, Flushed(step=self.head.step)) for peer in self._flushes.take_answered()]
        return self._rounds.close_if_whole(current, now) or self._hold_if_next_is_full(current, now)

    def _give_quotas(self, now: float) -> list[Action]:
        settings, oldest = self._settings, self._oldest_step()
        if self._rounds.current is not None or self.halted or self.finished or not self._scheduler.is_plan_due(now):
            return []
        demand = Demand(
            samples=settings.round_samples,
            ends_at=self.windows.ends_at or now + (settings.window_seconds or math.inf),
            finished=self.member_table.waiting_samples(oldest, now),
            uploaded=sum(statement.share.samples for statement in self._async_uploads.usable(oldest).values()),
            backed_off=set(self.member_table.backed_off(now)),
            most_steps_late=settings.staleness_limit,
            leader=self._me,
        )
        has_samples = sum(demand.finished.values()) + demand.uploaded >= demand.samples
        is_refused = has_samples and not self._is_due(now)
        return [Tell(peer, message) for peer, message in self._scheduler.plan(demand, is_refused, now)]

    @property
    def _awaits_quotas(self) -> bool:
        """Whether a quota is unfinished. A lone leader has no quota, which saves a message for each micro-batch."""
        return len(self.member_table.members) > 1 and self._scheduler.is_waiting

    def _is_full(self, oldest_step: int, now: float) -> bool:
        counts = {peer: statement.share.samples for peer, statement in self._async_uploads.usable(oldest_step).items()}
        if self.member_table.most_waiting() + sum(counts.values()) < self._settings.round_samples:
            return False
        counts |= self.member_table.waiting_samples(oldest_step, now)
        return self._trust_policy.fills_a_round(counts, self.member_table.count_working(now), now)

    def _is_due(self, now: float) -> bool:
        oldest = self._oldest_step()
        if self.windows.is_over(now) or (self._dealer is not None and self._dealer.is_drained):
            return bool(self.member_table.waiting_samples(oldest, now) or self._async_uploads.usable(oldest))
        return self._is_full(oldest, now)

    def _start_window(self, now: float) -> list[Action]:
        """Start a time window once members can begin the next round's work, or again if the last one ended empty."""
        if self.windows.is_over(now) and not self._awaits_quotas:
            self.windows.stop()
        is_going = self._started and not (self.finished or self.halted)
        can_work = is_going and (self._rounds.current is None or self._settings.overlaps)
        return [Tell(None, window)] if can_work and (window := self.windows.start(now)) else []

    def _hold_if_next_is_full(self, current: Round, now: float) -> list[Action]:
        if not self._settings.overlaps or current.told_enough or not self._is_full(self._oldest_step() + 1, now):
            return []
        current.told_enough = True
        return [Tell(None, NextRoundFull(step=self.head.step + 1))]

    def _open_if_due(self, now: float) -> list[Action]:
        self._started = self._started or len(self.member_table.trainers()) >= self._settings.min_peers
        flush = self._flushes.opens(
            self._settings.steps_locally and not self.finished and self.has_trainers, self.paused
        )
        is_held = self.paused or self.halted or self.finished or self._flushes.is_stopping
        if not flush and (is_held or not self._started or not self._is_due(now)):
            return []
        if self._awaits_quotas and not flush:
            return []
        settings = self._settings
        dense = settings.flushes_densely if flush else settings.is_dense(self.head.step + 1, self.last_step)
        # Once all samples are dealt any round may be the last, and none could follow it to cover every value.
        dense |= settings.takes_turns and self._dealer is not None and self._dealer.has_dealt_all
        partition = self._partition.for_round(dense)
        part_values = partition.part_values(
            self.member_table.count_reducers(now), alone=len(self.member_table.members) == 1
        )
        deal = self.member_table.deal(len(partition.parts(part_values)), now) + self._deal_buffers(now)
        reducers = tuple(contact.peer for contact in deal)
        self._async_uploads.cancel_misplaced(part_values, reducers, invited_before=now - timing.ASYNC_UPLOAD_SECONDS)
        if not flush and not self._is_due(now):
            return []
        return self._open(flush, dense, part_values, deal, now)

    def _open(self, flush: bool, dense: bool, part_values: int, deal: list[Contact], now: float) -> list[Action]:
        """Name the round's contributors, and announce its plan."""
        settings, oldest, async_uploads = self._settings, self._oldest_step(), self._async_uploads
        reducers = tuple(contact.peer for contact in deal)
        self.windows.stop()
        self._trust_policy.round_opened()
        self._last_round += 1
        sealing = self.member_table.waiting_samples(oldest, now)
        if flush:
            # A trainer may have unsent local progress but no new samples, so ask them all. Those with nothing say so.
            passed_over = {*sealing, *self.member_table.backed_off(now)}
            sealing |= {
                member.contact.peer: 0
                for member in self.member_table.trainers()
                if member.contact.peer not in passed_over
            }
        self.member_table.name(sealing, self._last_round)
        self._scheduler.round_opened(sum(sealing.values()))
        taken = {peer: statement for peer, statement in async_uploads.usable(oldest).items() if peer not in sealing}
        late = async_uploads.too_late(oldest)
        if dense and settings.takes_async_uploads:
            # Async uploads are encoded for an ordinary round, so a dense round cannot use them.
            taken = {}
        async_uploads.cancel({*sealing, *taken, *late})
        if self._settings.takes_async_uploads and not flush:
            async_uploads.invite(self.member_table.backed_off(now), self._last_round, part_values, reducers, now)
        progress = dict.fromkeys(reducers, now)
        contributors = (*sealing, *taken)
        opened = Round(self._last_round, contributors, part_values, deal, progress, taken, (*taken,), dense, now)
        opened.buffers, opened.flush = self._buffers, flush
        if self._settings.is_validated:
            members, signers = (
                self.member_table.members,
                (*contributors, *(peer for peer, _ in async_uploads.invitations)),
            )
            opened.keys = {peer: key for peer in signers if (key := members[peer].hello.part_key)}
            opened.trust = self._trust_policy.trust(contributors)
        text = "this peer's upload outlasted a round and was dropped; ask the organiser to raise max_staleness"
        return [self._rounds.open(opened, self.head), *(Tell(peer, Notice(text=text)) for peer in late)]

    def _deal_buffers(self, now: float) -> list[Contact]:
        """Name the buffers that any trainer has changed, and give each of their parts a reducer."""
        layout, uploaders = self._partition.buffers, [peer for peer, _ in self._async_uploads.invitations]
        masks = [member.status.changed_buffers for member in self.member_table.trainers() if member.status]
        # An async upload fits only a round with the same buffers, so no buffer is dropped while one is under way.
        if (buffers := layout.union([*masks, self._buffers] if uploaders else masks)) != self._buffers:
            self._buffers = buffers
            self._async_uploads.cancel(uploaders)
        count = len(layout.parts(buffers))
        # A forged buffer value would never be corrected, so in a validated run the leader reduces buffers itself.
        if self._settings.is_validated or not count:
            return [self.member_table.members[self._me].contact] * count
        return self.member_table.deal(count, now)
