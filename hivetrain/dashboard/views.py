"""The state as the API's documents. Their keys are a promise: add to them, and change none."""

import functools
import time
from collections.abc import Collection
from dataclasses import asdict
from typing import Any, Literal

from hivetrain import __version__
from hivetrain.dashboard.events import Event, Kind
from hivetrain.dashboard.history import PHASES
from hivetrain.dashboard.redaction import redact
from hivetrain.dashboard.search import matches
from hivetrain.dashboard.state import DashboardState, LatestOverview
from hivetrain.protocol.overview import TRAINING_PHASES, PeerView

Document = dict[str, Any]
SortKey = Literal["samples", "name", "verified_share", "samples_per_second", "last_seen", "state", "weight"]

_OF_THE_OVERVIEW = (
    "run_id", "strategy", "compression", "parameters", "leader", "step", "last_step", "seconds_left", "round_samples",
    "target_batch_size", "window_seconds", "window_left", "min_peers", "trainers", "total_samples", "total_tokens",
    "loss", "learning_rate", "samples_per_second", "seconds_per_step", "data", "epoch", "netuid",
)  # fmt: skip
MOST_POINTS = 5000
_STATES_IN_ORDER = ("training", "slow", "idle", "joining", "serving", "left", "banned")


class Views:
    """Use it from one thread. Costly results are computed once for each change, however many pages ask."""

    def __init__(self, state: DashboardState) -> None:
        self._state = state
        self._latest = functools.lru_cache(1)(lambda revision: state.history.latest())
        self._rows = functools.lru_cache(1)(_rows_of)

    def run(self) -> Document:
        state, seen, revision = self._state, self._state.latest, self._state.history.revision
        latest = self._latest(revision)
        loss = latest["scores"].get("loss", {})
        facts: Document = dict.fromkeys(_OF_THE_OVERVIEW)
        if seen is None:
            facts |= {name: latest[name] for name in _OF_THE_OVERVIEW if name in latest}
            facts |= {"run_id": state.run_id, "step": latest["step"] or 0, "trainers": latest["alive_peers"]}
        else:
            facts |= {name: getattr(seen.run, name) for name in _OF_THE_OVERVIEW}
        if seen is not None and state.phase not in TRAINING_PHASES:
            facts["samples_per_second"] = 0.0
        return facts | {
            "run_id": redact(facts["run_id"]),
            "phase": state.phase,
            "coordinator": state.peer_id,
            "contributors": seen and sum(view.samples > 0 for view in seen.run.peers),
            "term": seen and seen.run.term.number,
            "rollbacks": seen and seen.run.term.rollbacks,
            "held_out_loss": loss.get("value"),
            "held_out_step": loss.get("step"),
            "held_out_scores": latest["scores"],
            "total_bytes_sent": latest["total_bytes_sent"],
            "total_bytes_saved": latest["total_bytes_saved"],
            "last_round": {name: latest[name] for name in PHASES},
            "last_step_time": state.stepped_at or latest["time"],
            "last_idle_time": state.idle_at,
            "join": state.join and asdict(state.join) | {"command": redact(state.join.command)},
            "history_revision": revision,
            "generations_revision": state.generations_revision,
            "final_revision": state.final_revision,
            "time": time.time(),
            "version": __version__,
        }

    def every_peer(self) -> list[Document]:
        """Return a row for every peer, those with the most samples first."""
        seen = self._state.latest
        return self._rows(seen, self._state.phase in TRAINING_PHASES) if seen else []

    def peers(self, search: str, sort: SortKey, reverse: bool, offset: int, limit: int) -> Document:
        rows = self.every_peer()
        found = [row for row in rows if not search or matches(search, row["name"], row["peer"], row["hotkey"])]
        found.sort(key=functools.partial(_place, sort), reverse=reverse)
        return {"total": len(rows), "matching": len(found), "peers": found[offset : offset + limit]}

    def peer(self, peer: str) -> Document | None:
        row = next((row for row in self.every_peer() if row["peer"] == peer), None)
        return row and self._with_history(row)

    def _with_history(self, row: Document) -> Document:
        return row | {"history": self._state.contributions.series(row["peer"])}

    def events(self, limit: int, kinds: Collection[Kind], peer: str | None, before: int | None) -> Document:
        found = self._state.events.newest(limit + 1, kinds, peer, before)
        return {"events": self._shown(found[:limit]), "more": len(found) > limit}

    def _shown(self, events: list[Event]) -> list[Document]:
        banned = {row["peer"] for row in self.every_peer() if row["state"] == "banned"}
        return [each.model_dump() | ({"name": ""} if each.peer in banned else {}) for each in events]

    def generations(self) -> Document:
        newest = self._state.generations
        return {"step": newest and newest.step, "generations": newest.as_dicts() if newest else []}

    def final(self) -> Document:
        """All that a page needs in order to go on working once the coordinator has exited."""
        return {
            "history": self._state.history.series(0, None, MOST_POINTS),
            "peers": [self._with_history(row) for row in self.every_peer()],
            "events": self._shown(self._state.events.newest(None)),
            "generations": self.generations(),
        }


def _rows_of(seen: LatestOverview, is_training: bool) -> list[Document]:
    return [_row(view, rank, seen, is_training) for rank, view in enumerate(seen.run.peers, 1)]


def _row(view: PeerView, rank: int, seen: LatestOverview, is_training: bool) -> Document:
    speed, run_speed = view.samples_per_second if is_training else 0.0, seen.run.samples_per_second
    return {
        "peer": view.peer,
        # As on the model card, a ban is how an organiser takes a name off the page.
        "name": "" if view.state == "banned" else redact(view.name),
        "rank": rank if view.samples else None,
        "role": view.role,
        "state": view.state,
        "leads": view.peer == seen.run.leader,
        "samples": view.samples,
        "share": view.samples / max(1, seen.run.total_samples),
        "verified": view.verified,
        "verified_share": None if view.verified is None or not view.samples else view.verified / view.samples,
        "score": view.score,
        "samples_per_second": speed,
        "speed_share": speed / run_speed if run_speed else 0.0,
        "last_seen": seen.last_seen.get(view.peer),
        "reachable": view.reachable,
        "bandwidth": view.bandwidth,
        "reason": redact(view.reason),
        "hotkey": view.hotkey,
        "uid": view.uid,
        "weight": view.weight,
    }


def _place(sort: SortKey, row: Document) -> Any:
    """The sort key: names from A, the busiest state first, and numbers from the largest."""
    if sort == "name":
        return not row["name"], row["name"].casefold()
    if sort == "state":
        return _STATES_IN_ORDER.index(row["state"])
    return row[sort] is None, -(row[sort] or 0)
