"""The `sparse` strategy: peers send their largest values, and the rest wait in an error buffer for a later round."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hivetrain.compression import CPU, BatchCoder, SparseCodec, moved
from hivetrain.config.registry import traits_of
from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Commit, Head, Share
from hivetrain.protocol.member import Seal
from hivetrain.strategies.base import Gradients, Learner, Passes
from hivetrain.strategies.layout import ANY_PARENT, Layout
from hivetrain.strategies.local import LocalWork
from hivetrain.strategies.outer import LocalSteps
from hivetrain.strategies.pieces import Piece, divides_into_tiles

# The name of the error buffer in a saved local state. It is one vector, in the order of a round's values.
ERROR_BUFFER = "error"
_shared_codec = functools.lru_cache(maxsize=32)(SparseCodec)


@dataclass
class _Sent:
    """Entries that have left the error buffer, and are kept until a commit shows whether they were used."""

    order: Seal
    share: Share
    coder: BatchCoder
    # The last step that could take them.
    last_step: int
    payloads: list[memoryview] = field(default_factory=list)

    def parts_in(self, commit: Commit) -> list[bool] | None:
        """Whether each part lists this peer, if they went into this commit at all."""
        if self.order.async_upload:
            # Shares are not compared whole, since the leader may have lowered the count of samples.
            taken = any(
                (each.peer, each.positions) == (self.share.peer, self.share.positions) for each in commit.shares
            )
        else:
            taken = commit.round == self.order.plan.round
        if not taken or self.share.peer not in commit.contributors:
            return None
        index = commit.contributors.index(self.share.peer)
        return [index not in part.absent for part in commit.parts]


class SparseWork(LocalWork):
    def __init__(
        self,
        settings: RunSettings,
        learner: Learner,
        layout: Layout,
        shared: Sequence[torch.Tensor],
        lock: threading.Lock,
        local_step: Callable[[Gradients], None],
    ) -> None:
        super().__init__(settings, learner, layout, shared, lock, local_step)
        self._codec = SparseCodec(settings.top_k, settings.mean_top_k)
        self.error = torch.zeros(layout.own_total, dtype=torch.float32, device=self._home)
        self._optimizer_name = type(learner.optimizer).__name__
        self._unsettled: list[_Sent] = []
        # This peer's payloads that went into the commit which is being applied.
        self._used: dict[range, memoryview] = {}

    @property
    def _lookahead(self) -> float:
        return self._settings.lookahead(self._optimizer_name)

    def _seal(self, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> Iterator[memoryview]:
        """What is sent leaves the buffer at once, since the next seal may come before this one's commit is applied."""
        self._settings = settings
        if order.plan.dense:
            self._move_lookahead_to_progress(order)
            yield from super()._seal(order, parts, share, settings)
            return
        for block, progress in self._take_progress(order):
            self.error[block.span].mul_(settings.error_decay).add_(progress.to(self._home))
        last_parent = share.base_step + settings.staleness_limit if order.async_upload else order.parent_step
        coder = self._layout.coder(self._codec, parts, order.plan.parent, dense=False)
        self._unsettled.append(sent := _Sent(order, share, coder, last_parent + 1))
        for batch in coder.batches(self._device):
            payloads = coder.encode(batch, moved(self.error[coder.span(batch)], self._device))
            self.error.index_add_(0, *self._entries(coder, zip(batch, payloads, strict=True)), alpha=-1)
            sent.payloads += payloads
            yield from payloads

    def _entries(self, coder: BatchCoder, parts: Iterable[tuple[int, memoryview]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Unpack this peer's own payloads into positions in the error buffer and values, on its device."""
        # A contribution has few entries, so the host unpacks it sooner than it could launch the work.
        entries = [
            coder.own_entries(part, *self._codec.entries(payload, len(coder.parts[part]), CPU))
            for part, payload in parts
            if coder.spans[part]
        ] or [(torch.empty(0, dtype=torch.int64, device=CPU), torch.empty(0, dtype=torch.float32, device=CPU))]
        positions, values = zip(*entries, strict=True)
        return moved(torch.cat(positions), self._home), moved(torch.cat(values), self._home)

    def _unsent(self, block: Piece, device: torch.device) -> torch.Tensor:
        return block.from_round_order(self.error[block.span]).to(device)

    def _move_lookahead_to_progress(self, order: Seal) -> None:
        """A dense round takes all that is in this peer's own weights. The rest of the buffer goes on waiting."""
        for block in self._blocks(order.plan.parent, dense=True):
            with block.editing(self._anchor[block.parameter]) as anchor:
                anchor.add_(self._unsent(block, anchor.device), alpha=self._lookahead)
        self.error.mul_(1 - self._lookahead)

    def has_progress(self, order: Seal) -> bool:
        return super().has_progress(order) or (self._lookahead > 0 and bool(self.error.any()))

    def settle(self, commit: Commit) -> None:
        """Take back the parts that do not list this peer."""
        super().settle(commit)
        waiting, self._used = [], {}
        for sent in self._unsettled:
            listed = sent.parts_in(commit)
            if listed is None and commit.step < sent.last_step:
                waiting.append(sent)
                continue
            for part, payload in enumerate(sent.payloads):
                if listed is not None and listed[part]:
                    self._used[sent.coder.parts[part]] = payload
                else:
                    self.error.index_add_(0, *self._entries(sent.coder, [(part, payload)]))
        self._unsettled = waiting

    def settle_parts(self, coder: BatchCoder, batch: range, mean: torch.Tensor) -> None:
        """Take back the entries that a reducer's own top-k left out."""
        if used := [(part, self._used.pop(coder.parts[part])) for part in batch if coder.parts[part] in self._used]:
            positions, values = self._entries(coder, used)
            in_mean = moved(positions, mean.device) - coder.span(batch).start
            left_out = moved(mean.index_select(0, in_mean) == 0, self._home)
            self.error.index_add_(0, positions, values.mul_(left_out))

    def rebase(self, block: Piece, shared: torch.Tensor, commit: Commit) -> None:
        """A peer that started each round without its unsent progress would make much of it again, and overshoot."""
        ahead = shared.sub(self._unsent(block, shared.device), alpha=self._lookahead)
        super().rebase(block, ahead, commit)

    def restore_error(self, error: torch.Tensor, age: int, shared: Sequence[torch.Tensor]) -> None:
        """The buffer has faded over the `age` steps that it missed. Progress since the anchor is kept."""
        self.error.copy_(error.view(self.error.shape)).mul_(self._settings.error_decay**age)
        self._is_at_anchor = False
        for piece in self._layout.pieces(ANY_PARENT, dense=True):
            with (
                piece.editing(self._anchor[piece.parameter]) as anchor,
                piece.editing(self._masters[piece.parameter], anchor.device) as local,
            ):
                unsent = self._unsent(piece, anchor.device)
                ahead = piece.read(shared[piece.parameter]).sub(unsent, alpha=self._lookahead)
                # Weights that were saved with this buffer are ahead by that much already.
                if torch.equal(local, anchor):
                    local.copy_(ahead)
                anchor.copy_(ahead)

    def restart(self, shared: Sequence[torch.Tensor]) -> None:
        super().restart(shared)
        self.error.zero_()
        self._unsettled.clear()


class SparseSteps(LocalSteps):
    traits = traits_of("sparse")
    passes = Passes(add=1.8, seal=9.5, apply=9.5)
    work_class = SparseWork

    work: SparseWork | None

    @classmethod
    def codec(cls, settings: RunSettings) -> SparseCodec:
        return _shared_codec(settings.top_k, settings.mean_top_k)

    @classmethod
    def pieces(cls, layout: Layout, parent: Head, dense: bool) -> Iterator[Piece]:
        """The matrices that divide into tiles come first, so that each tile is one of the codec's chunks."""
        tiled, start = list(map(divides_into_tiles, layout.shapes)), 0
        for index in sorted(range(len(tiled)), key=lambda index: not tiled[index]):
            size = layout.sizes[index]
            yield Piece(
                index, slice(0, size), slice(start, start + size), layout.shapes[index][1] if tiled[index] else 0
            )
            start += size

    @classmethod
    def weight_copies(cls, settings: RunSettings) -> int:
        """The error buffer is one more copy."""
        return super().weight_copies(settings) + 1

    @torch.no_grad()
    def unsent_progress(self) -> dict[str, Any]:
        if self.work is None:
            return {}
        with self._lock:
            return {ERROR_BUFFER: self.work.error.to(CPU, copy=True)}

    @torch.no_grad()
    def restore_progress(self, unsent: dict[str, Any], age: int, has_sent: bool) -> list[str]:
        kept = []
        with self._lock:
            if self.work is not None and not has_sent:
                self.work.restore_error(unsent[ERROR_BUFFER], age, self.shared)
                kept = ["error buffer"]
            self._learner.refresh_model()
        return kept
