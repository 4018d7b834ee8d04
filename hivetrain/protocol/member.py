"""A member's decisions: where its parts go, and when it has all the bytes of a commit."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile

from hivetrain.errors import ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Entry, Head, Update
from hivetrain.protocol.messages import Contact, Contribution, Plan, Reduced, Subscribe
from hivetrain.protocol.partition import Partition
from hivetrain.protocol.wire import Payload


@dataclass(frozen=True)
class Seal:
    """Encode the finished micro-batches, and call `Member.encoded` with each part."""

    plan: Plan
    # The step just before the first step that can use these micro-batches.
    parent_step: int
    async_upload: bool = False


@dataclass(frozen=True)
class ToReducer:
    reducer: Contact
    message: Subscribe | Contribution
    payload: Payload | None = None


@dataclass(frozen=True)
class Fetch:
    """Get these parts from the leader or one of `others`, and call `Member.fetched` with each."""

    entry: Entry
    parts: tuple[int, ...]
    others: tuple[Contact, ...]


Action = Seal | ToReducer | Fetch | Update


@dataclass
class _Round:
    plan: Plan | None
    opened_at: float = 0.0
    reduced: dict[int, tuple[bytes, Payload]] = field(default_factory=dict)
    # Only a reducer's first answer for a part counts, or it could swap the bytes that the leader is about to commit.
    heard: set[tuple[str, int]] = field(default_factory=set)
    entry: Entry | None = None
    committed_at: float = 0.0
    fetching: set[int] = field(default_factory=set)
    # After the commit: the parts of each reducer that this peer still waits for, rather than fetch them elsewhere.
    awaited: dict[str, list[int]] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        return self.entry is not None and len(self.reduced) == len(self.entry.commit.parts)


class Member:
    """A member's state machine. Each method takes an event and returns actions. Updates come out whole and in order."""

    def __init__(self, me: str, head: Head, partition: Partition) -> None:
        # The last commit that was heard of; its bytes may still be on their way.
        self.head = head
        self._me = me
        self._partition = partition
        self._open: _Round | None = None
        self._incomplete: list[_Round] = []
        # This peer's parts, kept until the commit in case they are dealt again.
        self._own: dict[int, tuple[Payload, float, bytes]] = {}
        self._last_heard: dict[str, float] = {}
        # The plan that invited this peer to make an async upload and, once they are encoded, the upload's parts.
        self._invitation: Plan | None = None
        self._async_upload: dict[int, tuple[Payload, float, bytes]] | None = None

    @property
    def has_uploaded(self) -> bool:
        """Whether this peer has an async upload. The next round takes that, so new work joins the round after."""
        return self._async_upload is not None

    @property
    def plan(self) -> Plan | None:
        return self._open.plan if self._open else None

    @property
    def held_step(self) -> int:
        return self.head.step - len(self._incomplete)

    def planned(self, plan: Plan, now: float) -> list[Action]:
        parts = self._partition.count_parts(plan)
        if plan.parent != self.head or len(plan.deal) != parts or max(plan.deal) >= len(plan.reducers):
            raise ProtocolError("the leader's plan does not fit this peer's history")
        earlier = self.plan if self.plan is not None and self.plan.round == plan.round else None
        if earlier is None or self._open is None:
            self._open, self._own = _Round(plan, now), {}
        self._open.plan = plan
        moved = [p for p in range(parts) if earlier is None or earlier.reducer_of(p) != plan.reducer_of(p)]
        reducers = [plan.reducers[index] for index in sorted({plan.deal[part] for part in moved})]
        self._last_heard = {peer: at for peer, at in self._last_heard.items() if now - at < timing.STALL_SECONDS}
        subscribe = Subscribe(round=plan.round, revision=plan.revision)
        actions: list[Action] = [ToReducer(reducer, subscribe) for reducer in reducers]
        actions += [_upload(plan, part, *self._own[part]) for part in moved if part in self._own]
        return actions + (self._take_part(plan) if earlier is None else [])

    def _take_part(self, plan: Plan) -> list[Action]:
        if self._me in plan.uploaded:
            self._own = self._async_upload or {}
        if self._invitation is None or (self._me, self._invitation.round) not in plan.invited:
            self._invitation = plan if (self._me, plan.round) in plan.invited else None
            self._async_upload = None
        seals = self._me in plan.contributors and self._me not in (*plan.dropped, *plan.uploaded)
        return [Seal(plan, plan.parent.step)] if seals else []

    def has_work(self, parent_step: int) -> list[Action]:
        """Start an async upload, if invited. Call when finished work is fresh enough for the step after
        `parent_step`.
        """
        if self._invitation is None or self._async_upload is not None:
            return []
        self._async_upload = {}
        return [Seal(self._invitation, parent_step, async_upload=True)]

    def encoded(self, seal: Seal, part: int, payload: Payload, weight: float, signature: bytes = b"") -> list[Action]:
        if seal.async_upload and seal.plan is self._invitation and self._async_upload is not None:
            self._async_upload[part] = payload, weight, signature
            return [_upload(seal.plan, part, payload, weight, signature, async_upload=True)]
        if seal.async_upload or (plan := self.plan) is None or plan.round != seal.plan.round:
            return []
        self._own[part] = payload, weight, signature
        return [_upload(plan, part, payload, weight, signature)]

    def expects(self, sender: str, reduced: Reduced) -> int | None:
        """Return the number of values in the part, or None if the part is not expected from this sender."""
        view = self._awaiting(sender, reduced)
        return self._partition.count_values(view.plan, reduced.part) if view and view.plan else None

    def reduced(self, sender: str, reduced: Reduced, part_hash: bytes, payload: Payload) -> list[Action]:
        if (view := self._awaiting(sender, reduced)) is None:
            return []
        view.heard.add((sender, reduced.part))
        actions: list[Action] = []
        # A reducer sends rounds in order, so what it still owes of an earlier one will never come.
        for earlier in takewhile(lambda other: other is not view, self._incomplete):
            actions += self._fetch(earlier, earlier.awaited.pop(sender, ()))
        return actions + self._keep(view, reduced.part, part_hash, payload)

    def fetched(self, step: int, part: int, part_hash: bytes, payload: Payload) -> list[Action]:
        for view in self._incomplete:
            if view.entry is not None and view.entry.commit.step == step:
                return self._keep(view, part, part_hash, payload)
        return []

    def committed(self, entry: Entry, now: float) -> list[Action]:
        entry.require_child_of(self.head)
        if (parts := len(entry.commit.parts)) != self._partition.count_parts(entry.commit):
            raise ProtocolError("the leader's commit does not fit the manifest")
        self.head = entry.head
        watched = self.plan is not None and self.plan.round == entry.commit.round
        view = self._open if watched and self._open else _Round(None)
        self.abandoned()
        view.entry, view.committed_at = entry, now
        if view.plan is not None and len(view.reduced) < parts:
            view.awaited = view.plan.parts_by_reducer()
        wrong = [part for part, (found, _) in view.reduced.items() if found != entry.commit.parts[part].hash]
        for part in wrong:
            del view.reduced[part]
        self._incomplete.append(view)
        return self._fetch(view, wrong if watched else range(parts)) + self._deliver()

    def abandoned(self) -> None:
        self._open, self._own = None, {}

    def lost_leader(self) -> None:
        """Forget the commits whose bytes have not arrived, since the next leader may not have them either.

        Forget the async upload too, since a leader drops it when its member leaves.
        """
        if self._incomplete and (first := self._incomplete[0].entry) is not None:
            self.head = first.commit.parent_head
        self._incomplete = []
        self.abandoned()
        self._invitation = self._async_upload = None

    def async_upload_with(self, reducer: str) -> int | None:
        """Return the round of this peer's async upload, if part of it went to `reducer`."""
        if self._invitation is None or self._async_upload is None or not self._invitation.parts_of(reducer):
            return None
        return self._invitation.round

    def tick(self, now: float, sending: Collection[str], connected: Collection[str]) -> list[Action]:
        """Fetch parts elsewhere if their reducer has stalled. `sending` lists those heard from since the last tick."""
        self._last_heard.update(dict.fromkeys(sending, now))
        actions: list[Action] = []
        for view in self._incomplete:
            stalled = [peer for peer in view.awaited if peer not in connected or self._has_stalled(peer, view, now)]
            actions += self._fetch(view, sorted(part for peer in stalled for part in view.awaited.pop(peer)))
        return actions

    def _has_stalled(self, reducer: str, view: _Round, now: float) -> bool:
        # A round that has already waited out a silent reducer should not wait for it again after the commit.
        since = view.opened_at if view.committed_at - view.opened_at > timing.GRACE_SECONDS else view.committed_at
        return now - max(since, self._last_heard.get(reducer, 0.0)) > timing.STALL_SECONDS

    def _awaiting(self, sender: str, reduced: Reduced) -> _Round | None:
        for view in (self._open, *self._incomplete):
            if view is not None and view.plan is not None and view.plan.round == reduced.round:
                dealt = reduced.part < len(view.plan.deal) and view.plan.reducer_of(reduced.part) == sender
                return view if dealt and (sender, reduced.part) not in view.heard else None
        return None

    def _keep(self, view: _Round, part: int, part_hash: bytes, payload: Payload) -> list[Action]:
        if view.entry is None:
            view.reduced[part] = part_hash, payload
            return []
        if part_hash != view.entry.commit.parts[part].hash:
            return self._fetch(view, [part])
        view.reduced[part] = part_hash, payload
        return self._deliver()

    def _fetch(self, view: _Round, parts: Collection[int]) -> list[Action]:
        missing = tuple(part for part in parts if part not in view.reduced and part not in view.fetching)
        if not missing or view.entry is None:
            return []
        view.fetching.update(missing)
        others = tuple(contact for contact in view.plan.reducers if contact.peer != self._me) if view.plan else ()
        return [Fetch(view.entry, missing, others)]

    def _deliver(self) -> list[Action]:
        updates: list[Action] = []
        while self._incomplete and self._incomplete[0].is_whole:
            view = self._incomplete.pop(0)
            assert view.entry is not None
            updates.append(Update(view.entry, tuple(view.reduced[part][1] for part in range(len(view.reduced)))))
        return updates


def _upload(
    plan: Plan, part: int, payload: Payload, weight: float, signature: bytes, async_upload: bool = False
) -> Action:
    message = Contribution(round=plan.round, part=part, weight=weight, async_upload=async_upload, signature=signature)
    return ToReducer(plan.reducers[plan.deal[part]], message, payload)
