"""Each peer's samples and loss over the run, summed from the commit log into a fixed number of spans of steps."""

import heapq
import io
import threading
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from hivetrain.dashboard.columns import Floats, listed, ratio
from hivetrain.errors import CheckpointError
from hivetrain.protocol.commit import Entry, Head
from hivetrain.protocol.overview import MAX_LISTED_PEERS
from hivetrain.storage.commit_log import CommitLog

SPANS = 128
# No peer has this id.
_EVERYONE = ""
# The rows of a peer's sums: its samples, those of them that came with a loss, and loss times samples.
_SHAPE = (3, SPANS)


class Contributions:
    """One thread at a time follows the log; any may read.

    When the spans are used up, neighbours merge, so the size does not grow with the run. Each span keeps the hash of
    its last commit: after a rollback or a restart, those that the log still has stand, and the rest are summed again.
    """

    def __init__(self) -> None:
        self.revision = 0
        self._lock = threading.Lock()
        self._width = 1
        self._ends: dict[int, Head] = {}
        self._sums: dict[str, Floats] = {}

    def follow(self, log: CommitLog, has_time: Callable[[], bool]) -> None:
        head = self._last_in(log)
        while head.step < log.head.step and has_time():
            try:
                entry = log.entry_at(head.step + 1)
            except CheckpointError:
                return  # a rollback has cut the log meanwhile, which a different parent below also shows
            if entry.commit.parent != head.hash:
                return
            self.add(entry)
            head = entry.head

    def _last_in(self, log: CommitLog) -> Head:
        while self._ends:
            end = self._ends[span := max(self._ends)]
            if end.step < log.base.step:
                break
            if end in log:
                return end
            with self._lock:
                del self._ends[span]
                for sums in self._sums.values():
                    sums[:, span] = 0
                self.revision += 1
        if not self._ends:
            with self._lock:
                self._width, self._sums = 1, {}
        return log.base

    def add(self, entry: Entry) -> None:
        with self._lock:
            while (span := (entry.commit.step - 1) // self._width) >= SPANS:
                self._merge_neighbours()
            self._ends[span] = entry.head
            total = np.zeros(_SHAPE[0])
            for share in entry.commit.shares:
                scored = 0 if share.loss is None else share.samples
                amounts = np.array([share.samples, scored, scored * (share.loss or 0.0)])
                self._sums_of(share.peer)[:, span] += amounts
                total += amounts
            self._sums_of(_EVERYONE)[:, span] += total
            # Bound the table, since a stranger can make any number of identities.
            if len(self._sums) > 2 * MAX_LISTED_PEERS:
                self._sums = dict(heapq.nlargest(MAX_LISTED_PEERS, self._sums.items(), lambda item: item[1][0].sum()))
            self.revision += 1

    def _sums_of(self, peer: str) -> Floats:
        if peer not in self._sums:
            self._sums[peer] = np.zeros(_SHAPE)
        return self._sums[peer]

    def _merge_neighbours(self) -> None:
        self._width *= 2
        self._ends = {span // 2: end for span, end in sorted(self._ends.items())}
        for sums in self._sums.values():
            sums[:, : SPANS // 2] = sums[:, ::2] + sums[:, 1::2]
            sums[:, SPANS // 2 :] = 0

    def series(self, peer: str) -> dict[str, Any]:
        with self._lock:
            spans = sorted(self._ends)
            own, run = (self._sums.get(each, np.zeros(_SHAPE))[:, spans] for each in (peer, _EVERYONE))
            return {
                "steps_per_point": self._width,
                "step": [self._ends[span].step for span in spans],
                "samples": listed(own[0]),
                "share": listed(ratio(own[0], run[0])),
                "loss": listed(ratio(own[2], own[1])),
                "run_loss": listed(ratio(run[2], run[1])),
            }

    def to_bytes(self) -> bytes:
        ends = [self._ends[span] for span in sorted(self._ends)]
        np.savez(
            file := io.BytesIO(),
            width=self._width,
            steps=np.array([end.step for end in ends], np.int64),
            hashes=np.array([end.hash.hex() for end in ends], "S64"),
            peers=np.array(list(self._sums), "S64"),
            sums=np.array(list(self._sums.values())).reshape(-1, *_SHAPE),
        )
        return file.getvalue()

    def load(self, content: bytes) -> None:
        """Load saved sums. If they cannot be read, they are summed again from the log."""
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                width, places = int(arrays["width"]), zip(arrays["steps"].tolist(), arrays["hashes"], strict=True)
                ends = {(step - 1) // width: Head(step=step, hash=bytes.fromhex(end.decode())) for step, end in places}
                rows = zip(arrays["peers"], arrays["sums"], strict=True)
                sums = {peer.decode(): row.reshape(_SHAPE) for peer, row in rows}
        except (ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile):
            return
        with self._lock:
            self._width, self._ends, self._sums = width, ends, sums
