"""Rank 0's side: it makes all the ranks look like one device to the trainer."""

import signal
from collections.abc import Callable
from typing import Any

from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.job import OWN_DATA_FILE, TOKENIZER_FILE
from hivetrain.trainer.engine import Piece, Result
from hivetrain.trainer.ranks.orders import Orders
from hivetrain.trainer.ranks.process_groups import ProcessGroups
from hivetrain.trainer.ranks.rank import Computed, Rank


def start_ranks(groups: ProcessGroups, task: LoadedTask) -> None:
    """Send the other ranks the job, with the files that its loss may read, which another node may not have."""
    labels = [label for label in task.files.labels if label.startswith((OWN_DATA_FILE, TOKENIZER_FILE))]
    groups.compute.tell_all((task.job, {label: task.files.path(label).read_bytes() for label in labels}))


class RankZero:
    """The trainer's `Computer`. `version` counts the changes to weights that the other ranks have yet to be sent."""

    def __init__(self, groups: ProcessGroups, rank: Rank, version: Callable[[], int] = int) -> None:
        self._channel, self._rank, self._version = groups.compute, rank, version
        self.ranks, self.orders = groups.rank_info.ranks, Orders(groups)
        self.last: Computed | None = None
        self._sent_version: int | None = None
        self._is_computing = False

    def backward(self, pieces: list[Piece]) -> Result | None:
        has_changed, self._sent_version = self._sent_version != self._version(), self._version()
        self._is_computing = True
        _, arguments = self._channel.hand_out([(Rank.compute, (piece, has_changed)) for piece in pieces])
        self.last = self._rank.compute(*arguments)
        self._is_computing = False
        if self.last and self.last.should_stop:
            # The signal may have gone only to another node.
            signal.raise_signal(signal.SIGTERM)
        return self.last.result if self.last else None

    @property
    def has_gradients(self) -> bool:
        return self.last is not None and self.last.is_finite

    def call_with(self, order: Callable[[Any, Any], Any], own: Any) -> Any:
        """Between micro-batches, call `order(rank, None)` in the other ranks' main threads, and here with `own`."""
        self._channel.tell_all((order, (None,)))
        return order(self._rank, own)

    def dismiss(self) -> None:
        """Call it once the peer has left the run. Ranks that were left in the middle of something end with rank 0."""
        if not self._is_computing and self.orders.dismiss():
            self._channel.tell_all(None)
