"""What has happened in a run, in order, kept in `events.jsonl`."""

import contextlib
import heapq
import itertools
import threading
from collections import deque
from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel, ConfigDict, field_validator

from hivetrain.dashboard.redaction import redact
from hivetrain.dashboard.storage import Storage

Kind = Literal[
    "start", "finish", "join", "leave", "ban", "unban", "failover", "order", "pause", "resume", "rollback",
    "checkpoint", "push",
]  # fmt: skip

# The limit is for each kind, so that peers that come and go never push a rollback out.
KEPT_OF_A_KIND = 2000
_FILE = "events.jsonl"


class Event(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    id: int = 0
    # Unix time, by this coordinator's clock.
    time: float
    step: int
    kind: Kind
    # In an event about a peer, the text is shown after the peer's name.
    text: str
    peer: str | None = None
    name: str | None = None
    url: str | None = None

    @field_validator("text", "name")
    @classmethod
    def _hide_tokens(cls, value: str | None) -> str | None:
        return value and redact(value)


class EventLog:
    """One thread adds and saves; any may read."""

    def __init__(self, storage: Storage) -> None:
        self.last_id = 0
        self._storage = storage
        self._lock = threading.Lock()
        self._kept: dict[Kind, deque[Event]] = {}
        self._unsaved: list[Event] = []
        # None if the file has to be written anew.
        self._lines_in_file: int | None = 0

    def load(self) -> None:
        *lines, torn = self._storage.read(_FILE).split(b"\n")
        self._lines_in_file = None if torn else len(lines)
        for line in lines:
            with contextlib.suppress(ValueError):
                self._keep(Event.model_validate_json(line))

    def add(self, event: Event) -> None:
        self._keep(event := event.model_copy(update={"id": self.last_id + 1}))
        self._unsaved.append(event)

    def unlink_push(self, url: str) -> None:
        with self._lock:
            for index, event in enumerate(pushes := self._kept.get("push", deque())):
                if event.url == url:
                    text = f"Checkpoint {event.step:,} was on the Hub, and made room for a newer one"
                    pushes[index] = event.model_copy(update={"text": text, "url": None})
                    self._unsaved.append(pushes[index])
                    self._lines_in_file = None

    def _keep(self, event: Event) -> None:
        with self._lock:
            self._kept.setdefault(event.kind, deque(maxlen=KEPT_OF_A_KIND)).append(event)
            self.last_id = max(self.last_id, event.id)

    def newest(
        self, limit: int | None, kinds: Collection[Kind] = (), peer: str | None = None, before: int | None = None
    ) -> list[Event]:
        with self._lock:
            chosen = [reversed(events) for kind, events in self._kept.items() if not kinds or kind in kinds]
            merged = heapq.merge(*chosen, key=lambda event: -event.id)
            wanted = (each for each in merged if peer in (None, each.peer) and (before is None or each.id < before))
            return list(itertools.islice(wanted, limit))

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        lines, kept = self._lines_in_file, sum(map(len, self._kept.values()))
        if lines is not None and lines <= 2 * kept:
            if unsaved:
                self._lines_in_file = lines + len(unsaved) if self._storage.append(_FILE, _encode(unsaved)) else None
        elif unsaved:
            self._lines_in_file = kept if self._storage.replace(_FILE, _encode(self.newest(None)[::-1])) else None


def _encode(events: list[Event]) -> bytes:
    return "".join(event.model_dump_json(exclude_none=True) + "\n" for event in events).encode()
