"""Finds events in the differences between one overview and the next. It has no clock, and does no I/O."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict

from hivetrain.dashboard.events import Event, Kind
from hivetrain.dashboard.redaction import redact
from hivetrain.protocol.orders import Order
from hivetrain.protocol.overview import Overview, PeerView

# A new term starts with no members. Those that are back after this long have neither left nor joined.
SECONDS_TO_COME_BACK = 60.0

Presence = Literal["here", "left", "banned"]
_Change = tuple[Kind, str]


class KnownPeer(BaseModel):
    model_config = ConfigDict(defer_build=True)

    presence: Presence
    name: str
    # Unix time. A leader knows this only for peers that it has seen in its own term.
    last_seen: float | None


class Memory(BaseModel):
    """What the events so far have reported, so that a restart does not report it again."""

    model_config = ConfigDict(defer_build=True)

    leader: str | None = None
    rollbacks: int = 0
    finished: bool = False
    order: Order | None = None
    peers: dict[str, KnownPeer] = {}


class EventDetector:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._term: object = None
        self._awaited: set[str] = set()
        self._awaited_until = 0.0

    def read(self, run: Overview, now: float) -> list[Event]:
        memory = self.memory
        if self._term != (term := (run.leader, run.term)):
            self._term, self._awaited_until = term, now + SECONDS_TO_COME_BACK
            self._awaited = {peer for peer, known in memory.peers.items() if known.presence == "here"}
        # On the first look at a run that is under way, nothing counts as an event.
        is_news = memory.leader is not None or run.step == 0
        events = [*self._of_peers(run, now), *self._of_leader(run, now)]
        events += [Event(time=now, step=run.step, kind=kind, text=text) for kind, text in self._of_run(run)]
        memory.leader, memory.order, memory.finished = run.leader, run.order, run.phase == "finished"
        memory.rollbacks = max(memory.rollbacks, run.term.rollbacks)
        return events if is_news else []

    def _of_run(self, run: Overview) -> Iterator[_Change]:
        before = self.memory.order
        if run.term.rollbacks > self.memory.rollbacks:
            yield "rollback", "The run was rolled back"
        if run.order is not None:
            was_paused = before is not None and before.paused
            if changes := run.order.model_copy(update={"paused": was_paused}).changes_from(before):
                yield "order", f"The organiser set {changes}"
            if run.order.paused and not was_paused:
                yield "pause", "The organiser paused the run"
            elif was_paused and not run.order.paused:
                yield "resume", "The organiser resumed the run"
        if run.phase == "finished" and not self.memory.finished:
            yield "finish", "The run finished"

    def _of_leader(self, run: Overview, now: float) -> Iterator[Event]:
        if self.memory.leader not in (None, run.leader):
            name = next((view.name for view in run.peers if view.peer == run.leader), "")
            yield Event(
                time=now, step=run.step, kind="failover", text="took over as leader", peer=run.leader, name=name
            )

    def _of_peers(self, run: Overview, now: float) -> Iterator[Event]:
        known, views = self.memory.peers, {view.peer: view for view in run.peers}
        # A peer that leaves without having contributed drops off the leader's list.
        views |= {peer: PeerView(peer=peer, state="left") for peer in known if peer not in views}
        listed = {view.peer for view in run.peers}
        awaited = self._awaited if now < self._awaited_until and run.phase != "finished" else ()
        for peer, view in views.items():
            presence: Presence = "banned" if view.state == "banned" else "left" if view.state == "left" else "here"
            if presence == "left" and peer in awaited:
                continue
            if (entry := known.get(peer)) is None:
                entry = known[peer] = KnownPeer(presence="left", name="", last_seen=None)
            if run.phase == "finished" and presence != "banned":
                # Everyone leaves at the run's end, which is not worth an event.
                entry.presence = presence = "left"
            entry.name = redact(view.name) or entry.name
            if view.last_seen is not None:
                entry.last_seen = round(now - view.last_seen, 1)
            if presence != entry.presence and peer != run.leader:
                for kind, text in _changes(entry.presence, presence, view):
                    yield Event(time=now, step=run.step, kind=kind, text=text, peer=peer, name=entry.name)
            entry.presence = presence
            if peer not in listed:
                del known[peer]


def _changes(before: Presence, after: Presence, view: PeerView) -> Iterator[_Change]:
    if before == "banned":
        yield "unban", "is no longer banned"
    if after == "banned":
        yield "ban", f"was banned: {view.reason}" if view.reason else "was banned"
    elif after == "here":
        role = {"trainer": "", "coordinator": " as a coordinator", "validator": " as a validator"}
        yield "join", ("came back" if view.samples else "joined") + role.get(view.role, " to add bandwidth")
    elif before == "here":
        yield "leave", "left"
