"""The rule that turns a run's last commits into a subnet's weights. docs/bittensor.md explains it."""

from collections import Counter, deque
from typing import TypeVar

from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.commit import Entry, Head
from hivetrain.protocol.verdicts import Rating

Key = TypeVar("Key")


class RecentCredit:
    """Give it commits in order. It keeps the validators' ratings from the last `steps` of them."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.head: Head | None = None
        self._ratings: deque[tuple[Rating, ...]] = deque(maxlen=steps)

    def copy(self) -> "RecentCredit":
        other = RecentCredit(self.steps)
        other.head, other._ratings = self.head, self._ratings.copy()
        return other

    def add(self, entry: Entry) -> None:
        if self.head is not None:
            entry.require_child_of(self.head)
        self._ratings.append(entry.commit.ratings)
        self.head = entry.head

    def merits(self, access_list: AccessList) -> dict[str, float]:
        """Each peer's newly verified samples, times the least trust of any peer that shares its hotkey."""
        verified, trust = Counter[str](), dict[str, float]()
        for ratings in self._ratings:
            for rating in ratings:
                verified[rating.peer] += rating.after.verified - (rating.before.verified if rating.before else 0)
                trust[rating.peer] = rating.after.trust
        hotkeys = access_list.hotkeys
        return {
            peer: samples * min(trust.get(each, 1.0) for each in hotkeys.peers_of(hotkey))
            for peer, samples in sorted(verified.items())
            if samples > 0 and (hotkey := hotkeys.hotkey_of(peer)) and access_list.why_hotkey_is_banned(hotkey) is None
        }

    def weights(self, access_list: AccessList) -> dict[str, float]:
        """By peer, for those whose hotkey is registered as far as the leader knows. They sum to 1."""
        merits = self.merits(access_list)
        return shares_of({peer: each for peer, each in merits.items() if access_list.hotkeys.uid_of(peer) is not None})


def shares_of(amounts: dict[Key, float]) -> dict[Key, float]:
    total = sum(amounts.values())
    return {key: amount / total for key, amount in amounts.items()}
