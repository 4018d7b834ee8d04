"""The quick half of validating a step: it spot-checks reducers, takes attendance, and collects work to check."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import statistics
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.messages import GetInputs, GetTrainers, Trainers
from hivetrain.protocol.verdicts import Attendance, Verdict
from hivetrain.swarm import (
    FEWEST_ROUNDS_KEPT,
    Manager,
    RetainedPart,
    download_retained_inputs,
    is_signed,
)
from hivetrain.transport.requests import ask
from hivetrain.transport.runtime import TICK_SECONDS
from hivetrain.validator.copy_detection import find_twins
from hivetrain.validator.picker import Picker
from hivetrain.validator.reducer_check import WithheldError, inputs_of, why_forged
from hivetrain.validator.step_record import StepRecord

T = TypeVar("T")

# A peer that has had no share in this many steps is not taking part.
_RECENT_STEPS = 10
# A part this many times larger or smaller than the median gets its sender checked, but is not itself a fault.
_ODD_RATIO = 3.0


class SpotChecks:
    """Several threads may take a step each, and wait in it for the network."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        count = self._manager.settings.checks_per_round
        self._reducers, self._contributors, self._members = Picker(count), Picker(count), Picker(count)
        self._waiting_for: set[concurrent.futures.Future[Any]] = set()

    def take_step(self, record: StepRecord, suspects: Collection[str] | None) -> list[Verdict]:
        """Check the reducers and take attendance. Unless `suspects` is None, also fill in `record.work`."""
        forgeries = self._spot_check(record)
        if suspects is not None:
            self._collect_work(record, suspects)
        verdicts = {peer: Verdict(peer=peer, attendance=seen) for peer, seen in self._take_attendance(record).items()}
        verdicts |= {peer: Verdict(peer=peer, withheld=True) for peer in record.withheld}
        verdicts |= {peer: Verdict(peer=peer, finding="forged", reason=why) for peer, why in forgeries.items()}
        return list(verdicts.values())

    def _spot_check(self, record: StepRecord) -> dict[str, str]:
        manager, commit, plan = self._manager, record.entry.commit, record.plan
        leader = record.entry.signed.signer.peer_id
        others = [contact.peer for contact in plan.reducers if contact.peer != leader]
        # The leader is trusted, but if it alone reduces, its inputs still show who copies.
        spots = [(doubt.reducer, doubt.part, doubt.hash, None) for doubt in commit.doubts] + [
            (reducer, part, commit.parts[part].hash, commit.parts[part].absent)
            for reducer in self._reducers.pick(others) or [leader]
            for part in [self._reducers.any_of(record.parts_of(reducer))]
        ]
        answers = self._fetch(record, [(spot[0], GetInputs(round=plan.round, parts=(spot[1],))) for spot in spots])
        forgeries = {}
        for (reducer, part, part_hash, absent), answer in zip(spots, answers, strict=True):
            if answer is None:
                continue
            retained, count = answer.get(part, RetainedPart()), len(record.parts[part])
            try:
                present = inputs_of(retained, plan, part_hash, absent)
            except WithheldError:
                record.withheld.add(reducer)
                continue
            settings = manager.settings
            if reducer != leader and (
                why := why_forged(settings, manager.format.codec, plan, retained, present, count)
            ):
                forgeries[reducer] = why
            else:
                self._look_over(record, {peer: retained.inputs[peer][1] for peer in present}, count)
        return forgeries

    def _look_over(self, record: StepRecord, payloads: dict[str, memoryview], count: int) -> None:
        codec = self._manager.format.codec
        record.twins |= find_twins(codec, payloads, count)
        norms = {peer: codec.norm(payload, count) for peer, payload in payloads.items()}
        median = statistics.median(norms.values())
        record.odd |= {peer for peer, norm in norms.items() if not median / _ODD_RATIO <= norm <= median * _ODD_RATIO}

    def _collect_work(self, record: StepRecord, suspects: Collection[str]) -> None:
        commit, plan = record.entry.commit, record.plan
        flagged = {commit.contributors[index] for part in commit.parts for index in (*part.clipped, *part.refused)}
        large = {share.peer for share in commit.shares if share.samples > _ODD_RATIO * record.typical_samples}
        unsigned = record.in_the_mean - {share.peer for share in commit.shares}
        odd = {*flagged, *large, *unsigned, *record.twins, *record.odd}
        picked = self._contributors.pick(record.in_the_mean | flagged, suspects, odd)
        # Check both of two similar contributions, since only that shows which is the copy.
        picked = list(dict.fromkeys([*picked, *(record.twins[peer] for peer in picked if peer in record.twins)]))
        reducers = [contact.peer for contact in plan.reducers if record.parts_of(contact.peer)]
        requests = [GetInputs(round=plan.round, parts=(*record.parts_of(each),), peers=(*picked,)) for each in reducers]
        answers = self._fetch(record, list(zip(reducers, requests, strict=True)))
        record.work = {peer: {} for peer in picked}
        record.totals = {peer: self._manager.log.samples_at(peer, commit.step) for peer in picked}
        for reducer, request, answer in zip(reducers, requests, answers, strict=True):
            if answer is None:
                continue
            for part, peer in itertools.product(request.parts, picked):
                sent = answer.get(part, RetainedPart()).inputs.get(peer)
                if sent is not None and is_signed(plan, peer, *sent):
                    record.work[peer][part] = sent
                elif commit.contributors.index(peer) not in commit.parts[part].absent:
                    record.withheld.add(reducer)

    def _fetch(self, record: StepRecord, requests: list[tuple[str, GetInputs]]) -> list[dict[int, RetainedPart] | None]:
        """Fetch inputs from reducers. An answer is None if it is empty and the reducer was asked too late to be
        blamed.
        """
        manager = self._manager
        is_timely = manager.log.head.step - record.entry.commit.step < FEWEST_ROUNDS_KEPT - 1

        async def from_one(reducer: str, request: GetInputs) -> dict[int, RetainedPart] | None:
            found: dict[int, RetainedPart] = {}
            inputs = len(request.parts) * (len(request.peers or record.plan.contributors) + 1)
            seconds = (
                2 * timing.GRACE_SECONDS + inputs * manager.format.partition.part_bytes(record.plan) / timing.MIN_RATE
            )
            if reducer == manager.peer.peer_id:
                return self._manager.allreduce.reducer_service.retained_inputs.select(request)
            contact, contributors = record.contacts[reducer], record.plan.contributors
            download = asyncio.ensure_future(
                download_retained_inputs(manager.peer.node, contact, request, contributors)
            )
            try:
                with contextlib.suppress(NetworkError, ProtocolError):
                    found = await self._in_time(download, record.entry.commit.step, seconds)
            finally:
                download.cancel()
            return found if is_timely or any(each.inputs for each in found.values()) else None

        async def from_all() -> list[dict[int, RetainedPart] | None]:
            return await asyncio.gather(*(from_one(*each) for each in requests))

        return self._wait_for(from_all())

    async def _in_time(
        self, download: "asyncio.Future[dict[int, RetainedPart]]", step: int, seconds: float
    ) -> dict[int, RetainedPart]:
        """Wait for the download, or give up. A reducer sends more than this each round, so taking several is
        stalling.
        """
        manager, started = self._manager, self._manager.peer.runtime.now()
        while not (await asyncio.wait([download], timeout=TICK_SECONDS))[0]:
            waited, rounds = manager.peer.runtime.now() - started, manager.log.head.step - step
            if waited > seconds or (waited > timing.STALL_SECONDS and rounds >= FEWEST_ROUNDS_KEPT):
                return {}
        return download.result()

    def _take_attendance(self, record: StepRecord) -> dict[str, Attendance]:
        manager, step = self._manager, record.entry.commit.step
        if (answer := self._wait_for(self._trainers())) is None:
            return {}
        members, absentees = answer
        first = max(step - _RECENT_STEPS, manager.log.base.step) + 1
        active = {share.peer for at in range(first, step + 1) for share in manager.log.entry_at(at).commit.shares}
        return {
            peer: Attendance(present=peer in members, in_sync=members.get(peer, False), took_part=peer in active)
            for peer in self._members.pick({*members, *absentees})
        }

    async def _trainers(self) -> tuple[dict[str, bool], list[str]] | None:
        """Return the leader's trainers, and peers that have worked and may since have left."""
        manager = self._manager
        if (leader_service := self._manager.leader_service) is not None:
            members = leader_service.trainers()
        else:
            try:
                async with ask(manager.peer.node, manager.run.leader, GetTrainers()) as stream:
                    members, _ = await stream.expect(Trainers)
            except (NetworkError, ProtocolError):
                return None
        accounts = manager.log.ledger.accounts.items()
        known = [peer for peer, each in accounts if each.samples and not (each.record and each.record.is_given_up)]
        return members.in_sync, known

    def _wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        self._waiting_for.add(future := asyncio.run_coroutine_threadsafe(coroutine, self._manager.peer.runtime.loop))
        future.add_done_callback(self._waiting_for.discard)
        return future.result()

    def interrupt(self) -> None:
        for future in list(self._waiting_for):
            future.cancel()
