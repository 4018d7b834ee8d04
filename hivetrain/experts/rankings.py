"""What an expert says of itself and of the others, and the table that `hivetrain status` makes of that."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field

from hivetrain.display import table
from hivetrain.errors import ProtocolError
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Addresses, Count, Message, Name, PeerId, TaggedRecord, Text, printable

RANKING_RATE = 0.03
MOST_RANKED, MOST_EXPERTS = 64, 256
_MOST_COLUMNS = 12

Ranking = dict[str, float]


class Announcement(TaggedRecord, tag="Announcement"):
    genesis: Text
    name: Name
    model: Name
    # Empty if the expert cannot be called.
    addresses: Addresses
    # Whether a token's hidden state depends on no later token.
    is_causal: bool
    applies_gradients: bool
    step: Count
    # How useful it finds each other expert, as of its last good checkpoint.
    ranking: Annotated[dict[PeerId, Annotated[float, Field(ge=0, le=1)]], Field(max_length=MOST_RANKED)]


class Announcements(Message, tag="Announcements"):
    """Answers `GetOverview`. Each announcement is signed by the expert that it describes."""

    signed: Annotated[tuple[Signed, ...], Field(max_length=MOST_EXPERTS + 1)]


def open_announcements(signed: Iterable[Signed], genesis: str) -> dict[str, Announcement]:
    """Return the valid announcements by signer.

    It drops any that is forged, is from another run, ranks its own signer, or has a ranking that does not sum to 1.
    """
    opened = {}
    for each in signed:
        with contextlib.suppress(ProtocolError):
            announcement, peer = each.signer.open(Announcement, each), each.signer.peer_id
            is_whole = not announcement.ranking or math.isclose(sum(announcement.ranking.values()), 1, abs_tol=1e-6)
            if announcement.genesis == genesis and is_whole and peer not in announcement.ranking:
                opened[peer] = announcement
    return opened


def moved_toward(ranking: Ranking, weights: Ranking) -> Ranking:
    """One step of the moving average. The first weights start it."""
    rate = RANKING_RATE if ranking else 1.0
    moved = {peer: (1 - rate) * ranking.get(peer, 0) + rate * weights.get(peer, 0) for peer in ranking | weights}
    kept = sorted(moved.items(), key=lambda each: -each[1])[:MOST_RANKED]
    total = sum(weight for _, weight in kept)
    return {peer: weight / total for peer, weight in kept}


def standings(announcements: Mapping[str, Announcement]) -> list[dict[str, Any]]:
    """The best first. A peer's score is its share of all the weight that listed peers give to listed peers."""
    given = {peer: sum(each.ranking.get(peer, 0) for each in announcements.values()) for peer in announcements}
    total = sum(given.values())
    return [
        {
            "peer": peer,
            "rank": 1 + sum(other > given[peer] for other in given.values()) if given[peer] else None,
            "score": given[peer] / total if total else 0.0,
            "serves": bool(announcements[peer].addresses),
            **announcements[peer].model_dump(include={"name", "model", "step", "applies_gradients", "ranking"}),
        }
        for peer in sorted(given, key=lambda peer: (-given[peer], peer))
    ]


def describe_experts(run_id: str, experts: list[dict[str, Any]]) -> str:
    def label(expert: dict[str, Any]) -> str:
        return printable(f"{expert['name'][:16]} {expert['peer'][-4:]}".strip())

    rows = [
        [
            str(each["rank"] or ""),
            f"{each['score']:.3f}",
            each["name"],
            each["model"],
            f"{each['step']:,}",
            each["peer"],
        ]
        for each in experts
    ]
    lines = [f"{printable(run_id)}: {len(experts)} expert{'s' * (len(experts) != 1)}", ""]
    lines.append(table(("rank", "score", "name", "model", "step", "peer"), rows))
    columns, rankers = experts[:_MOST_COLUMNS], [each for each in experts if each["ranking"]]
    weights = [
        [
            label(ranker),
            *(f"{ranker['ranking'][c['peer']]:.3f}" if c["peer"] in ranker["ranking"] else "" for c in columns),
        ]
        for ranker in rankers
    ]
    if not rankers:
        return "\n".join([*lines, "", "No peer has published a ranking yet; each does at its checkpoints."])
    return "\n".join([*lines, "", "How useful each row finds each column:", table(("", *map(label, columns)), weights)])
