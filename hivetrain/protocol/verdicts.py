"""What a validator says of a peer, and the record that the log keeps of it. docs/security.md has the rule."""

from typing import Annotated, Literal

from pydantic import Field

from hivetrain.protocol.wire import Count, Digest, IfAny, PeerId, Record, TaggedRecord

# A `void` check was inconclusive. It earns no credit, so that a cheat gains nothing by causing one.
Finding = Literal["passed", "void", "weak", "wrong", "forged"]
Reason = Annotated[str, Field(max_length=300), IfAny]
Fraction = Annotated[float, Field(ge=0, le=1)]

# These are part of the log's format, since an audit applies them again.
_KEPT: dict[Finding, float] = {"passed": 0.75, "void": 1.0, "weak": 0.75, "wrong": 0.5, "forged": 0.0}
_ATTENDANCE_KEPT = 0.8
_GOOD, _FULL_WEIGHT, _NO_WEIGHT, _BAD = 0.85, 0.5, 0.25, 0.15
_LEAST_TRUST = 0.01
_FIRST_REST_STEPS = 20
# A passed check vouches for no step in which the peer claimed more than this many times as much.
_VOUCHED_MULTIPLE = 2
_MOST_MISSES_COUNTED = 10


class Attendance(Record):
    present: bool
    in_sync: bool
    took_part: bool


class Verdict(Record):
    peer: PeerId
    # None if the peer's work was not checked.
    finding: Annotated[Finding | None, IfAny] = None
    reason: Reason = ""
    # Given with a finding: the peer's samples in that step, and in the whole run until then.
    samples: Annotated[Count, IfAny] = 0
    total_samples: Annotated[Count, IfAny] = 0
    # Whether the peer, as a reducer, failed to give its inputs to the validator.
    withheld: Annotated[bool, IfAny] = False
    attendance: Annotated[Attendance | None, IfAny] = None

    @property
    def has_failed(self) -> bool:
        return self.finding not in (None, "passed", "void")


class Report(TaggedRecord, tag="Report"):
    """A validator's signed verdicts on one step."""

    step: Count
    commit_hash: Digest
    verdicts: Annotated[tuple[Verdict, ...], Field(max_length=1024)]


class TrackRecord(Record):
    # Moving averages of how often the peer passed a check, was in sync, and had taken part in recent steps.
    quality: Fraction = 0.7
    sync: Fraction = 1.0
    presence: Fraction = 1.0
    passed: Annotated[Count, IfAny] = 0
    failed: Annotated[Count, IfAny] = 0
    # The number of checks in a row that the peer missed.
    missed: Annotated[Count, IfAny] = 0
    # The peer's samples up to its last finding, and how many of them a passed check has vouched for.
    judged: Annotated[Count, IfAny] = 0
    verified: Annotated[Count, IfAny] = 0
    # How often the peer has withheld its inputs as a reducer.
    lapses: Annotated[Count, IfAny] = 0
    # The steps of the last lapse, finding and attendance check. No verdict of that kind up to them counts again.
    lapsed_at: Annotated[Count, IfAny] = 0
    found_at: Annotated[Count, IfAny] = 0
    called_at: Annotated[Count, IfAny] = 0
    # Why its work was last rejected.
    reason: Reason = ""

    @property
    def score(self) -> float:
        attendance = (0.8 + 0.1 * self.sync + 0.1 * self.presence) * 0.95 ** min(self.missed, _MOST_MISSES_COUNTED)
        return self.quality * attendance

    @property
    def trust(self) -> float:
        """The factor on the peer's weight in a round. Only rejected work lowers it, and one weak check does not."""
        return min(1.0, max(_LEAST_TRUST, (self.quality - _NO_WEIGHT) / (_FULL_WEIGHT - _NO_WEIGHT)))

    @property
    def is_good(self) -> bool:
        return self.quality >= _GOOD

    @property
    def is_bad(self) -> bool:
        return self.quality < _BAD

    @property
    def is_given_up(self) -> bool:
        return self.missed >= _MOST_MISSES_COUNTED

    @property
    def rests_until(self) -> int:
        """The step before which the peer may not reduce, because it withheld its inputs."""
        return self.lapses and self.lapsed_at + (_FIRST_REST_STEPS << min(self.lapses - 1, 20))

    def after(self, verdict: Verdict, step: int) -> "TrackRecord":
        changes: dict[str, object] = {}
        if (seen := verdict.attendance) is not None and step > self.called_at:
            changes |= {"called_at": step, "missed": 0 if seen.present else self.missed + 1}
            changes["presence"] = _moved(self.presence, seen.took_part, _ATTENDANCE_KEPT)
            changes["sync"] = _moved(self.sync, seen.in_sync, _ATTENDANCE_KEPT) if seen.present else self.sync
        if verdict.withheld and step > self.lapsed_at and step >= self.rests_until:
            changes |= {"lapsed_at": step, "missed": self.missed + 1, "lapses": self.lapses + 1}
        # A forgery counts even if a report on a later step arrived first.
        if verdict.finding is not None and (step > self.found_at or (verdict.finding == "forged" and self.quality)):
            changes |= self._found(verdict, verdict.finding, step)
        return self.model_copy(update=changes)

    def _found(self, verdict: Verdict, finding: Finding, step: int) -> dict[str, object]:
        """Return the changes that a finding makes. It covers all the peer's samples since the previous finding."""
        changes: dict[str, object] = {"found_at": max(step, self.found_at)}
        changes["quality"] = _moved(self.quality, finding == "passed", _KEPT[finding])
        changes["judged"] = max(verdict.total_samples, self.judged)
        if verdict.has_failed:
            changes |= {"failed": self.failed + 1, "reason": f"step {step}: {verdict.reason}"[:300]}
        elif finding == "passed":
            most = _VOUCHED_MULTIPLE * verdict.samples * (step - self.found_at)
            vouched = min(most, max(0, verdict.total_samples - self.judged))
            changes |= {"passed": self.passed + 1, "verified": self.verified + vouched}
        return changes


def _moved(average: float, holds: bool, kept: float) -> float:
    return kept * average + (1 - kept) * holds


class Rating(Record):
    """A change to one peer's track record. It keeps the old record too, so that a commit can be undone on its own."""

    peer: PeerId
    before: TrackRecord | None
    after: TrackRecord
