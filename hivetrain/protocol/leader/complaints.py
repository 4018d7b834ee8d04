"""Who cannot reach which reducer. Either end may be at fault, so one member's word proves nothing."""

_SECONDS_REMEMBERED = 600.0


class Complaints:
    def __init__(self) -> None:
        # By reducer and then by member: the round of its first complaint, and the time of its last.
        self._against: dict[str, dict[str, tuple[int, float]]] = {}

    def add(self, member: str, reducer: str, round_number: int, now: float) -> None:
        for members in self._against.values():
            for each in [each for each, (_, at) in members.items() if now - at > _SECONDS_REMEMBERED]:
                del members[each]
        members = self._against.setdefault(reducer, {})
        members[member] = members.get(member, (round_number,))[0], now

    def witnesses(self, reducer: str) -> set[str]:
        return set(self._against.get(reducer, ()))

    def has_complained_before(self, member: str, round_number: int) -> bool:
        return any(member in members and members[member][0] < round_number for members in self._against.values())

    def forget(self, reducer: str) -> None:
        """Drop the complaints about a reducer that has left or was at fault, since they were justified."""
        self._against.pop(reducer, None)
