"""Follows a round from its plan to its commit, and keeps it going when contributors or reducers drop out."""

from hivetrain.config.run import RunSettings
from hivetrain.protocol import timing
from hivetrain.protocol.async_uploads import AsyncUploads
from hivetrain.protocol.commit import Doubt, Head, PartRecord
from hivetrain.protocol.leader.actions import Action, Tell
from hivetrain.protocol.leader.backoff import back_off_slow_links, why_missing
from hivetrain.protocol.leader.complaints import Complaints
from hivetrain.protocol.leader.dealer import Dealer
from hivetrain.protocol.leader.member_table import Backoff, MemberState, MemberTable
from hivetrain.protocol.leader.round_record import Round
from hivetrain.protocol.messages import Abandoned, Encoding, Notice
from hivetrain.protocol.partition import Partition


class RoundTracker:
    """At most one round is open. Each method takes an event and the time, and returns what to do."""

    def __init__(
        self,
        me: str,
        settings: RunSettings,
        partition: Partition,
        members: MemberTable,
        async_uploads: AsyncUploads,
        dealer: Dealer | None,
    ) -> None:
        self.current: Round | None = None
        self.settings = settings
        self._me, self._partition, self._members = me, partition, members
        self._async_uploads, self._dealer = async_uploads, dealer
        self._complaints = Complaints()
        self._parent = Head(step=0, hash=bytes(32))
        self._last_closed_at = 0.0

    def numbered(self, round_number: int) -> Round | None:
        """Return the open round if it has that number. A message about any other round has come too late."""
        return self.current if self.current is not None and self.current.number == round_number else None

    def open(self, opened: Round, parent: Head) -> Action:
        self.current, self._parent = opened, parent
        return self._announce(opened)

    def _announce(self, current: Round) -> Action:
        return Tell(None, current.plan(self._parent, self._async_uploads.invitations))

    def timed(self, reducer: str, round_number: int, timings: tuple[int, ...]) -> None:
        if (current := self.numbered(round_number)) is not None and reducer in current.timing_reducers:
            current.timings[reducer] = timings

    def cannot_reach(self, member: str, reducer: str, round_number: int, now: float) -> list[Action]:
        """Handle a member's complaint that it cannot reach a reducer.

        The leader backs off from the reducer if it or most members complain, and otherwise from the member.
        """
        current, complaints, members = self.numbered(round_number), self._complaints, self._members.members
        if current is None or reducer == self._me or reducer not in members:
            return []
        if not (current.count_open_parts(reducer) or complaints.witnesses(reducer)):
            return []
        complaints.add(member, reducer, round_number, now)
        witnesses = complaints.witnesses(reducer) & members.keys()
        if member == self._me or len(witnesses) > max(1, len(members.keys() - {self._me, reducer}) / 2):
            for witness in witnesses - {self._me}:
                members[witness].as_contributor = Backoff()
            why = "other peers cannot reach it; open its port, or use client_mode"
            return self._back_off_reducer(reducer, why, now)
        working = set(current.contributors) - current.dropped
        if member not in working or not current.count_open_parts(reducer):
            return []
        # The reducer may have just died.
        if not complaints.has_complained_before(member, round_number):
            return self.drop(now, reducer=reducer)
        advice = "let it make outgoing connections to any port, and not only to the coordinator's"
        if working == {member}:
            # A round cannot do without its only contributor.
            notice = Notice(text=f"this peer cannot reach some reducers, which slows each round; {advice}")
            return [Tell(member, notice), *self.drop(now, reducer=reducer)]
        seconds = members[member].as_contributor.record_failure(now)
        text = (
            f"this peer cannot reach {reducer}, which others can, "
            f"so no round waits for it for {seconds:.0f} s; {advice}"
        )
        return [Tell(member, Notice(text=text)), *self.drop(now, contributor=member)]

    def reducer_failed(self, reducer: str, round_number: int, why: str, now: float) -> list[Action]:
        current = self.numbered(round_number)
        if current is None or reducer == self._me or not current.count_open_parts(reducer):
            return []
        return self._back_off_reducer(reducer, why, now)

    def _back_off_reducer(self, reducer: str, why: str, now: float) -> list[Action]:
        self._complaints.forget(reducer)
        seconds = self._members.members[reducer].as_reducer.record_failure(now)
        notice = Notice(text=f"this peer will not reduce for {seconds:.0f} s: {why}")
        return [Tell(reducer, notice), *self.drop(now, reducer=reducer)]

    def part_held(self, reducer: str, round_number: int, part: int, record: PartRecord, now: float) -> list[Action]:
        """Record that the leader's own replica has received a reduced part."""
        current = self.numbered(round_number)
        if current is None or not current.awaits(reducer, part):
            return []
        record = record.among(len(current.contributors))
        if len(record.absent) == len(current.contributors):
            if reducer == self._me:
                return self.abandon(current, now)
            return self.reducer_failed(reducer, round_number, "no contributor's part reached it", now)
        current.hold(reducer, part, record, now)
        return []

    def doubted(self, doubt: Doubt, round_number: int, now: float) -> list[Action]:
        """Move a suspect reducer's open parts to the leader. The reducer may be honest, so a validator decides
        blame.
        """
        current = self.numbered(round_number)
        if current is None or not current.awaits(doubt.reducer, doubt.part):
            return []
        current.doubts.append(doubt)
        current.failed_reducers.add(doubt.reducer)
        own = self._members.members[self._me].contact
        current.deal_again(doubt.reducer, [own] * current.count_open_parts(doubt.reducer), now)
        current.revision += 1
        return [self._announce(current)]

    def member_left(self, member: MemberState, now: float) -> list[Action]:
        peer, current = member.contact.peer, self.current
        self._complaints.forget(peer)
        # The first time that a peer vanishes in mid-round is forgiven, since laptops do close.
        if current is not None and peer in current.contributors and peer not in current.dropped:
            member.as_contributor.record_failure(now, first_free=True)
        if current is not None and current.count_open_parts(peer):
            member.as_reducer.record_failure(now, first_free=True)
        return self.drop(now, contributor=peer, reducer=peer)

    def tick(self, now: float) -> list[Action]:
        """Take the open parts away from reducers that have made no progress for too long."""
        if (current := self.current) is None:
            return []
        actions = self._wait_for_encoders(current, now)
        # A reducer may itself be waiting for a contributor, and then has to send the part here.
        part_bytes = self._partition.part_bytes(current)
        time_limit = 2 * timing.part_timeout(part_bytes, len(current.progress), self.settings.averaging_timeout)
        for reducer in list(current.progress):
            if now - current.progress[reducer] > time_limit + 1:
                actions += self.reducer_failed(
                    reducer, current.number, f"it reduced nothing for {time_limit:.0f} s", now
                )
        return actions

    def _wait_for_encoders(self, current: Round, now: float) -> list[Action]:
        """Restart the round's deadlines while a contributor is still encoding, since they allow only for the upload."""
        is_due = now - max(current.opened_at, current.encoding_seen_at) >= timing.HEARTBEAT_SECONDS
        if not is_due or now - current.opened_at > self.settings.averaging_timeout:
            return []
        statuses = {peer: self._members.members[peer].status for peer in set(current.contributors) - current.dropped}
        current.encoding = tuple(peer for peer, its in statuses.items() if its and its.encoding == current.number)
        current.encoding_seen_at = now
        if not current.encoding:
            return []
        current.progress = dict.fromkeys(current.progress, now)
        return [Tell(None, Encoding(round=current.number, peers=current.encoding))]

    def drop(self, now: float, contributor: str | None = None, reducer: str | None = None) -> list[Action]:
        """Stop waiting for a contributor, and deal a reducer's open parts again. The round itself goes on."""
        if (current := self.current) is None:
            return []
        changed = False
        if contributor in current.contributors and contributor not in current.dropped:
            current.dropped.add(contributor)
            changed = True
        if len(current.dropped) == len(current.contributors):
            return self.abandon(current, now)
        if reducer is not None and (count := current.count_open_parts(reducer)):
            current.failed_reducers.add(reducer)
            current.deal_again(reducer, self._members.deal(count, now, current.failed_reducers), now)
            changed = True
        if not changed:
            return []
        current.revision += 1
        return [self._announce(current)]

    def close_if_whole(self, current: Round, now: float) -> list[Action]:
        if len(current.held) < len(current.deal):
            return []
        absences = current.absences
        present = [peer for index, peer in enumerate(current.contributors) if absences.get(index) != len(current.deal)]
        unsigned = {peer for peer in present if peer not in current.statements} - current.dropped
        grace = min(timing.GRACE_SECONDS, self.settings.averaging_timeout)
        if unsigned and now - max(current.progress.values()) < grace:
            return []
        statements = tuple(current.statements[peer] for peer in present if peer in current.statements)
        if not statements:
            return self.abandon(current, now)
        actions: list[Action] = []
        parts = tuple(current.held[part] for part in range(len(current.deal)))
        refused = {index for record in parts for index in record.refused}
        # A peer with nothing to give sends no part. These said so, yet are in the mean without having signed for it.
        evaders = current.had_nothing.intersection(present, self._members.members) - set(current.uploaded)
        for index, peer in enumerate(current.contributors):
            if peer in evaders or (peer not in current.dropped and (index in absences or peer in unsigned)):
                actions.append(self._back_off(current, peer, now, index in refused))
        actions += back_off_slow_links(
            current, self._members, self.settings, current.opened_at - self._last_closed_at, now
        )
        self.current, self._last_closed_at = None, now
        progress = None if self._dealer is None else self._dealer.commit(statements)
        return [*actions, current.decision(parts, statements, progress)]

    def _back_off(self, current: Round, peer: str, now: float, was_refused: bool = False) -> Action:
        why = why_missing(current, peer, was_refused, self.settings.averaging_timeout, self._partition.update_bytes)
        seconds = self._members.members[peer].as_contributor.record_failure(now)
        return Tell(peer, Notice(text=f"{why.cause}, so no round waits for it for {seconds:.0f} s; {why.advice}"))

    def abandon(self, current: Round, now: float) -> list[Action]:
        """Give up a round in which nobody delivered, since there is nothing to step on."""
        self.current = None
        late = [peer for peer in current.contributors if peer not in current.dropped]
        return [Tell(None, Abandoned(round=current.number)), *(self._back_off(current, peer, now) for peer in late)]
