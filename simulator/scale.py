"""Rounds among many peers, each with its real machines. They run in lock step, with no faults and no network.

Every message is encoded and held to its size limit. Parts all share one buffer, so a model of any size fits.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hivetrain.config.run import RunSettings
from hivetrain.protocol.async_uploads import timing_reducers
from hivetrain.protocol.commit import Commit, Entry, Head, PartRecord, Share, Statement, Term, Update
from hivetrain.protocol.leader.actions import Action, Decide, Tell
from hivetrain.protocol.leader.forwarding import Forwarding
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.member import Member, Seal, ToReducer
from hivetrain.protocol.messages import (
    BroadcastNotice,
    Committed,
    Contribution,
    Hello,
    Plan,
    Reduced,
    SignedStatement,
    Status,
)
from hivetrain.protocol.partition import Partition
from hivetrain.protocol.reducer_inputs import Reducer
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Message, decode_message, encode_message
from hivetrain.strategies import partition_for
from hivetrain.transport.stream import MAX_LARGE_MESSAGE, MAX_MESSAGE, MAX_PAYLOAD
from simulator.safety import Violation

# At a byte a value, as under int8. It has a part for each of 1,000 reducers.
UPDATE_BYTES = 61_440_000
_PARTITION = Partition(UPDATE_BYTES, largest=1 << 20, update_bytes=UPDATE_BYTES)
_BYTES = memoryview(bytes(MAX_PAYLOAD))
_HASH = bytes(32)
_TERM = Term(number=1)
_MICRO_BATCHES = 2
# The sizes of a peer id, an address, and an RSA-2048 signature and key.
_ID_LENGTH, _ADDRESS, _SIGNATURE, _KEY = 46, "/ip4/203.0.113.100/tcp/31337", bytes(256), bytes(294)
_FRAME_HEADER = 8
# A contributor takes some seconds to deliver, and that many milliseconds need three bytes.
_DELIVERY_SECONDS = 5.0
# Past this many contributions in a round, the trainers' machines would take minutes, so only the leader's run.
_MOST_CONTRIBUTIONS = 2_000_000

GENESIS = Head(step=0, hash=bytes(32))


def int8_partition(parameters: int) -> Partition:
    return partition_for(RunSettings(run_id="scale", target_batch_size=1, compression="int8"), [(parameters,)])


def evenly(parts: int, bandwidths: tuple[float | None, ...]) -> list[int]:
    able = [index for index, bandwidth in enumerate(bandwidths) if bandwidth != 0]
    counts = [0] * len(bandwidths)
    for part in range(parts):
        counts[able[part % len(able)]] += 1
    return counts


def make_entry(parent: Head, term: Term, decision: Decide, alive_peers: int) -> Entry:
    commit = Commit(
        parent=parent.hash,
        step=parent.step + 1,
        term=term,
        round=decision.round,
        contributors=decision.contributors,
        part_values=decision.part_values,
        parts=decision.parts,
        shares=tuple(statement.share for statement in decision.statements),
        statement_hashes=(bytes(32),) * len(decision.statements),
        touched=b"\1",
        alive_peers=alive_peers,
        groups=(),
        max_grad_norm=None,
    )
    return Entry(commit, Signed(body=commit.to_bytes(), signature=b""))


@dataclass
class RoundCost:
    """The leader's bytes are those of framed messages. Like any member, it also receives one update."""

    parts: int = 0
    messages_in: int = 0
    bytes_in: int = 0
    messages_out: int = 0
    bytes_out: int = 0
    leader_seconds: float = 0.0
    largest_message: int = 0
    # By member.
    forwarded: Counter[str] = field(default_factory=Counter)
    payload_sent: Counter[str] = field(default_factory=Counter)
    payload_received: Counter[str] = field(default_factory=Counter)


def _name(index: int) -> str:
    return str(index).replace("0", "o").rjust(_ID_LENGTH, "Q")


class Crowd:
    """A coordinator that leads, and `peers` trainers that all contribute and reduce."""

    def __init__(self, peers: int, partition: Partition = _PARTITION) -> None:
        self.cost, self._partition = RoundCost(), partition
        self._me, *self._trainers = map(_name, range(peers + 1))
        settings = RunSettings(run_id="scale", target_batch_size=_MICRO_BATCHES * peers)
        self._leader = Leader(self._me, settings, GENESIS, _TERM, partition, evenly)
        self._forwarding = Forwarding(self._me, self._leader.member_table)
        self._runs_trainers = peers * len(partition.parts(partition.part_values(peers, False))) <= _MOST_CONTRIBUTIONS
        running = (self._me, *self._trainers) if self._runs_trainers else (self._me,)
        self._members = {name: Member(name, GENESIS, partition) for name in running}
        self._orders: deque[Action] = deque()
        self._sealed_round = 0
        for name in (self._me, *self._trainers):
            trains = name != self._me
            hello = Hello(
                public_key=_KEY, instance=_HASH, head=None, trains=trains, addresses=(_ADDRESS,), bandwidth=None
            )
            self._tell_leader(hello, self._leader.joined, name, hello, 0.0)
            self._tell_leader(None, self._leader.update_standby_list, lambda peer: True, name)
            self._report(name, 0)
            self._tell_leader(None, self._leader.update_standby_list, lambda peer: True)
        self._orders.clear()

    def _tell_leader(self, message: Message | None, event: Callable[..., Any], *arguments: Any) -> None:
        cost, started = self.cost, time.process_time()
        actions = event(*arguments) or []
        cost.leader_seconds += time.process_time() - started
        if message is not None:
            cost.messages_in += 1
            cost.bytes_in += self._framed(encode_message(message), MAX_MESSAGE)
        for action in actions:
            self._orders.append(action)
            if isinstance(action, Tell) and action.peer is None:
                self._broadcast(action.message)
            elif isinstance(action, Tell):
                self._count_out(encode_message(action.message))

    def _framed(self, encoded: bytes, limit: int) -> int:
        if len(encoded) > limit:
            raise Violation(f"a {type(decode_message(encoded)).__name__} of {len(encoded)} bytes is over the limit")
        self.cost.largest_message = max(self.cost.largest_message, len(encoded))
        return _FRAME_HEADER + len(encoded)

    def _count_out(self, encoded: bytes, copies: int = 1) -> None:
        self.cost.messages_out += copies
        self.cost.bytes_out += copies * self._framed(encoded, MAX_LARGE_MESSAGE)

    def _broadcast(self, message: Message) -> None:
        started = time.process_time()
        routes = self._forwarding.route(message, encoded := encode_message(message), 0.0)
        self.cost.leader_seconds += time.process_time() - started
        for sent, copies in Counter(routes.get(name, encoded) for name in self._trainers).items():
            self._count_out(sent, copies)
            if isinstance(notice := decode_message(sent), BroadcastNotice):
                self.cost.forwarded[notice.forwarder.peer] += copies * notice.size

    def _report(self, name: str, samples: int) -> None:
        step = self._leader.head.step
        status = Status(
            in_sync=True,
            applied_step=step,
            held_step=step,
            samples=samples,
            base_step=step,
            sealed_round=self._sealed_round,
            can_lead=True,
        )
        self._tell_leader(status, self._leader.reported, name, status, 0.0)

    def run_round(self) -> RoundCost:
        self.cost = RoundCost()
        for samples in range(1, _MICRO_BATCHES + 1):
            for name in self._trainers:
                self._report(name, samples)
        order = self._orders.popleft()
        assert isinstance(order, Tell) and isinstance(order.message, Plan)
        plan = order.message
        self._sealed_round, self.cost.parts = plan.round, len(plan.deal)
        for reduced in self._upload(plan) if self._runs_trainers else self._stand_in_for_trainers(plan):
            self._hand_out(plan, reduced)
        decision = self._orders.popleft()
        assert isinstance(decision, Decide)
        self._commit(decision)
        return self.cost

    def _upload(self, plan: Plan) -> list[Reduced]:
        part_bytes = self._partition.part_bytes(plan)
        reducers = {contact.peer: Reducer(contact.peer, plan, part_bytes, 120.0) for contact in plan.reducers}
        jobs = [job for reducer in reducers.values() for job in reducer.planned(plan, 0.0)]
        payloads = [self._payload(plan, part) for part in range(len(plan.deal))]
        for name, member in self._members.items():
            last = member.planned(plan, 0.0)[-1]
            if not isinstance(last, Seal):
                continue
            for part, payload in enumerate(payloads):
                (upload,) = member.encoded(last, part, payload, _MICRO_BATCHES)
                assert isinstance(upload, ToReducer) and isinstance(upload.message, Contribution)
                jobs += reducers[upload.reducer.peer].received(name, upload.message, payload, _DELIVERY_SECONDS)
                self._count_payload(name, upload.reducer.peer, payload.nbytes)
            self._attest(name, plan)
        return [Reduced(round=job.round, part=job.part, absent=job.absent, timings=job.timings) for job in jobs]

    def _stand_in_for_trainers(self, plan: Plan) -> list[Reduced]:
        """Give the leader the messages that the trainers' machines would."""
        self._members[self._me].planned(plan, 0.0)
        for name in self._trainers:
            self._attest(name, plan)
        parts = plan.parts_by_reducer()
        timings = (int(1000 * _DELIVERY_SECONDS),) * len(plan.contributors)
        timed = {parts[reducer][-1] for reducer in timing_reducers(list(parts), plan.round)}
        return [
            Reduced(round=plan.round, part=part, absent=(), timings=timings if part in timed else ())
            for part in range(len(plan.deal))
        ]

    def _payload(self, plan: Plan, part: int) -> memoryview:
        partition = self._partition
        return _BYTES[: partition.count_values(plan, part) * partition.update_bytes // partition.values]

    def _attest(self, name: str, plan: Plan) -> None:
        step = plan.parent.step
        positions = ((step * _MICRO_BATCHES, (step + 1) * _MICRO_BATCHES),)
        share = Share(peer=name, samples=_MICRO_BATCHES, weight=1.0, loss=1.0, positions=positions, base_step=step)
        statement = Statement(parent=plan.parent.hash, round=plan.round, share=share, touched=b"\1", parts_hash=_HASH)
        message = SignedStatement(statement=Signed(body=statement.to_bytes(), signature=_SIGNATURE, key=_KEY))
        self._tell_leader(message, self._leader.statement_received, name, statement, 0.0)

    def _count_payload(self, sender: str, receiver: str, size: int) -> None:
        if sender != receiver and self._runs_trainers:
            self.cost.payload_sent[sender] += size
            self.cost.payload_received[receiver] += size

    def _hand_out(self, plan: Plan, reduced: Reduced) -> None:
        reducer, payload = plan.reducer_of(reduced.part), self._payload(plan, reduced.part)
        for name, member in self._members.items():
            member.reduced(reducer, reduced, _HASH, payload)
            self._count_payload(reducer, name, payload.nbytes)
        if reduced.timings:
            self._tell_leader(None, self._leader.timed, reducer, plan.round, reduced.timings)
        record = PartRecord(hash=_HASH, absent=reduced.absent, size=payload.nbytes)
        self._tell_leader(reduced, self._leader.part_held, reducer, plan.round, reduced.part, record, 0.0)

    def _commit(self, decision: Decide) -> None:
        entry = make_entry(self._leader.head, _TERM, decision, len(self._trainers))
        signed = Signed(body=entry.signed.body, signature=_SIGNATURE, key=_KEY)
        self._broadcast(Committed(commit=signed))
        self._tell_leader(None, self._leader.committed, entry.head, 0.0)
        whole = [type(action) for member in self._members.values() for action in member.committed(entry, 0.0)]
        if whole != [Update] * len(self._members) or len(entry.commit.shares) != len(self._trainers):
            raise Violation(f"step {entry.commit.step} did not take every peer's work to every peer")


def _row(cells: Iterable[object]) -> None:
    print("".join(f"{cell:>12}" for cell in cells), flush=True)


def report_scale(sizes: Sequence[int], billions: int | None = None, rounds: int = 2) -> None:
    partition = int8_partition(billions * 10**9) if billions else _PARTITION
    megabytes = partition.update_bytes / 1e6
    print(f"An update is {megabytes:,.1f} MB, and each trainer reports {_MICRO_BATCHES} micro-batches a round.")
    print(f"{'':36}{' the leader ':-^72}{' most MB for one member ':-^36}")
    leader_columns = ["msgs in", "MB in", "msgs out", "MB out", "largest MB", "CPU ms"]
    _row(["peers", "round", "parts", *leader_columns, "forwarded", "parts sent", "parts got"])
    for peers in sizes:
        crowd = Crowd(peers, partition)
        for number in range(rounds + 1):
            cost = crowd.run_round() if number else crowd.cost
            leader = [cost.messages_in, f"{cost.bytes_in / 1e6:.3f}", cost.messages_out, f"{cost.bytes_out / 1e6:.3f}"]
            leader += [f"{cost.largest_message / 1e6:.3f}", f"{cost.leader_seconds * 1e3:.1f}"]
            by_member = (cost.forwarded, cost.payload_sent, cost.payload_received)
            most = [f"{max(counts.values()) / 1e6:.1f}" if counts else "-" for counts in by_member]
            _row([peers, number or "joining", cost.parts, *leader, *most])
