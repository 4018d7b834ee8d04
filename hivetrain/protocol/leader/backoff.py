"""Which contributors the leader stops waiting for after a round, and what it tells them."""

from typing import NamedTuple

from hivetrain.config.run import RunSettings
from hivetrain.protocol.async_uploads import find_slow
from hivetrain.protocol.leader.actions import Action, Tell
from hivetrain.protocol.leader.member_table import MemberTable
from hivetrain.protocol.leader.round_record import Round
from hivetrain.protocol.messages import Notice

_SLOW_ROUNDS_TO_BACK_OFF = 3


class Reason(NamedTuple):
    cause: str
    advice: str


def why_missing(current: Round, peer: str, was_refused: bool, timeout: float, update_bytes: int) -> Reason:
    """Explain why a contributor's work is missing from some parts."""
    if was_refused:
        return Reason(
            "a reducer refused this peer's work as malformed or not finite",
            "check its hardware, and that it runs the organiser's hivetrain",
        )
    if peer in current.encoding:
        return Reason(
            f"this peer was still encoding its work after {timeout:g} s", "ask the organiser to raise averaging_timeout"
        )
    return Reason(
        "this peer's work did not reach every reducer in time",
        f"each step it must upload up to {update_bytes / 1e6:.1f} MB about as fast as the others",
    )


def back_off_slow_links(
    current: Round, member_table: MemberTable, settings: RunSettings, computing_seconds: float, now: float
) -> list[Action]:
    """Stop waiting for contributors whose links are slow, if the run lets them make async uploads instead."""
    actions: list[Action] = []
    samples = {peer: statement.share.samples for peer, statement in current.statements.items()}
    total = sum(samples.values())
    for peer, delay in find_slow(current.contributors, current.timings.values()).items():
        if (member := member_table.members.get(peer)) is None or not settings.takes_async_uploads:
            continue
        # Quotas allow little late work, so backing off would leave nearly all of this peer's work to the others.
        own = samples.get(peer, 0)
        worth_waiting = computing_seconds * (own / max(1, total - own)) if settings.has_quotas else 0.0
        member.slow_rounds = member.slow_rounds + 1 if delay > worth_waiting else 0
        if member.slow_rounds >= _SLOW_ROUNDS_TO_BACK_OFF and member.as_contributor.until <= now:
            member.as_reducer.record_failure(now)
            seconds = member.as_contributor.record_failure(now)
            text = f"this peer's link is much slower than the others', so for {seconds:.0f} s it sends its work ahead"
            actions.append(Tell(peer, Notice(text=text)))
    return actions
