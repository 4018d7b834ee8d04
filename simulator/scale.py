"""Rounds among many peers, each with its real machines. They run in lock step, with no faults and no network."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Commit, Entry, Head, PartRecord, Share, Statement, Term, Update
from hivetrain.protocol.leader.actions import Action, Decide, Tell
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.member import Member, Seal, ToReducer
from hivetrain.protocol.messages import Committed, Contribution, Hello, Plan, Reduced, SignedStatement, Status
from hivetrain.protocol.partition import Partition
from hivetrain.protocol.reducer_inputs import Reduce, Reducer
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Message, encode_message
from simulator.safety import Violation

# At a byte a value, as under int8. It has a part for each of 1,000 reducers.
UPDATE_BYTES = 61_440_000
_PARTITION = Partition(UPDATE_BYTES, largest=1 << 20, update_bytes=UPDATE_BYTES)
_BYTES = memoryview(bytes(_PARTITION.largest))
_HASH = bytes(32)
_TERM = Term(number=1)
_MICRO_BATCHES = 2
# The sizes of a peer id, an address, and an RSA-2048 signature and key.
_ID_LENGTH, _ADDRESS, _SIGNATURE, _KEY = 46, "/ip4/203.0.113.100/tcp/31337", bytes(256), bytes(294)

GENESIS = Head(step=0, hash=bytes(32))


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
    """The leader's bytes are those of encoded messages. Like any member, it also receives one update."""

    parts: int = 0
    messages_in: int = 0
    bytes_in: int = 0
    messages_out: int = 0
    bytes_out: int = 0
    leader_seconds: float = 0.0
    # By member.
    payload_sent: Counter[str] = field(default_factory=Counter)
    payload_received: Counter[str] = field(default_factory=Counter)


def _name(index: int) -> str:
    return str(index).replace("0", "o").rjust(_ID_LENGTH, "Q")


class Crowd:
    """A coordinator that leads, and `peers` trainers that all contribute and reduce."""

    def __init__(self, peers: int) -> None:
        self.cost = RoundCost()
        self._me, *self._trainers = map(_name, range(peers + 1))
        settings = RunSettings(run_id="scale", target_batch_size=_MICRO_BATCHES * peers)
        self._leader = Leader(self._me, settings, GENESIS, _TERM, _PARTITION, evenly)
        self._members = {name: Member(name, GENESIS, _PARTITION) for name in (self._me, *self._trainers)}
        self._orders: deque[Action] = deque()
        self._sealed_round = 0
        for name in self._members:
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
            cost.bytes_in += len(encode_message(message))
        for action in actions:
            self._orders.append(action)
            if isinstance(action, Tell):
                self._count_out(action.message, len(self._trainers) if action.peer is None else 1)

    def _count_out(self, message: Message, copies: int) -> None:
        self.cost.messages_out += copies
        self.cost.bytes_out += copies * len(encode_message(message))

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
        for job in self._upload(plan):
            self._hand_out(plan, job)
        decision = self._orders.popleft()
        assert isinstance(decision, Decide)
        self._commit(decision)
        return self.cost

    def _upload(self, plan: Plan) -> list[Reduce]:
        part_bytes = _PARTITION.part_bytes(plan)
        reducers = {contact.peer: Reducer(contact.peer, plan, part_bytes, 120.0) for contact in plan.reducers}
        jobs = [job for reducer in reducers.values() for job in reducer.planned(plan, 0.0)]
        payloads = [_BYTES[: len(part)] for part in _PARTITION.parts(plan.part_values)]
        for name, member in self._members.items():
            last = member.planned(plan, 0.0)[-1]
            if not isinstance(last, Seal):
                continue
            for part, payload in enumerate(payloads):
                (upload,) = member.encoded(last, part, payload, _MICRO_BATCHES)
                assert isinstance(upload, ToReducer) and isinstance(upload.message, Contribution)
                jobs += reducers[upload.reducer.peer].received(name, upload.message, payload, 0.0)
                self._count_payload(name, upload.reducer.peer, payload.nbytes)
            self._attest(name, plan)
        return jobs

    def _attest(self, name: str, plan: Plan) -> None:
        step = plan.parent.step
        positions = ((step * _MICRO_BATCHES, (step + 1) * _MICRO_BATCHES),)
        share = Share(peer=name, samples=_MICRO_BATCHES, weight=1.0, loss=1.0, positions=positions, base_step=step)
        statement = Statement(parent=plan.parent.hash, round=plan.round, share=share, touched=b"\1", parts_hash=_HASH)
        message = SignedStatement(statement=Signed(body=statement.to_bytes(), signature=_SIGNATURE, key=_KEY))
        self._tell_leader(message, self._leader.statement_received, name, statement, 0.0)

    def _count_payload(self, sender: str, receiver: str, size: int) -> None:
        if sender != receiver:
            self.cost.payload_sent[sender] += size
            self.cost.payload_received[receiver] += size

    def _hand_out(self, plan: Plan, job: Reduce) -> None:
        reducer, payload = plan.reducer_of(job.part), job.payloads[0]
        reduced = Reduced(round=job.round, part=job.part, absent=job.absent, timings=job.timings)
        for name, member in self._members.items():
            member.reduced(reducer, reduced, _HASH, payload)
            self._count_payload(reducer, name, payload.nbytes)
        if job.timings:
            self._tell_leader(None, self._leader.timed, reducer, job.round, job.timings)
        record = PartRecord(hash=_HASH, absent=job.absent)
        self._tell_leader(reduced, self._leader.part_held, reducer, job.round, job.part, record, 0.0)

    def _commit(self, decision: Decide) -> None:
        entry = make_entry(self._leader.head, _TERM, decision, len(self._trainers))
        signed = Signed(body=entry.signed.body, signature=_SIGNATURE, key=_KEY)
        self._count_out(Committed(commit=signed), len(self._trainers))
        self._tell_leader(None, self._leader.committed, entry.head, 0.0)
        whole = [type(action) for member in self._members.values() for action in member.committed(entry, 0.0)]
        if whole != [Update] * len(self._members) or len(entry.commit.shares) != len(self._trainers):
            raise Violation(f"step {entry.commit.step} did not take every peer's work to every peer")


def _row(cells: Iterable[object]) -> None:
    print("".join(f"{cell:>12}" for cell in cells), flush=True)


def report_scale(sizes: Sequence[int], rounds: int = 2) -> None:
    print(f"An update is {UPDATE_BYTES / 1e6:.1f} MB, and each trainer reports {_MICRO_BATCHES} micro-batches a round.")
    print(f"{'':36}{' the leader ':-^60}{' payload MB, by member ':-^36}")
    _row(
        [
            "peers",
            "round",
            "parts",
            "msgs in",
            "MB in",
            "msgs out",
            "MB out",
            "CPU ms",
            "mean sent",
            "most sent",
            "most got",
        ]
    )
    for peers in sizes:
        crowd = Crowd(peers)
        for number in range(rounds + 1):
            cost = crowd.run_round() if number else crowd.cost
            sent, received = cost.payload_sent.values(), cost.payload_received.values()
            payloads = (sum(sent) / peers, max(sent, default=0), max(received, default=0))
            leader = [cost.messages_in, f"{cost.bytes_in / 1e6:.3f}", cost.messages_out, f"{cost.bytes_out / 1e6:.3f}"]
            leader.append(f"{cost.leader_seconds * 1e3:.1f}")
            _row([peers, number or "joining", cost.parts, *leader, *(f"{size / 1e6:.1f}" for size in payloads)])
