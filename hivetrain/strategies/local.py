"""A peer's local steps, and the progress that they make.

The *anchor* is a copy of the weights from which the unsent steps began.
Progress is the anchor minus the local weights. A seal takes it and moves the anchor to the weights. A commit moves
both by the same amount, so that the steps taken during the exchange are kept for the next round.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

from hivetrain.compression import MAX_MAGNITUDE
from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Commit, Share
from hivetrain.protocol.member import Seal
from hivetrain.strategies.base import Gradients, Learner, MicroBatch, UnsendableError, Work
from hivetrain.strategies.gradients import GradientAccumulator, largest_norm
from hivetrain.strategies.layout import Layout, Piece, codec_for
from hivetrain.strategies.norms import total_norm

# This leaves room for the progress of many rounds to add up in an error buffer.
MAX_WEIGHT_NORM = MAX_MAGNITUDE / 1e4
_SEALS_REMEMBERED = 64


class LocalWork(Work):
    """A trainer's progress since its last seal. Call `settle`, `rebase` and `restart` with the lock held."""

    def __init__(
        self,
        settings: RunSettings,
        learner: Learner,
        layout: Layout,
        lock: threading.Lock,
        local_step: Callable[[Gradients], None],
    ) -> None:
        self.touched = [False] * len(learner.masters)
        self._settings = settings
        self._local_step = local_step
        self._layout = layout
        self._lock = lock
        self._dense_codec = codec_for(settings.in_dense_rounds)
        self._masters = learner.masters
        self._anchor = [master.detach().clone(memory_format=torch.contiguous_format) for master in self._masters]
        self._sealed_rounds: deque[int] = deque(maxlen=_SEALS_REMEMBERED)
        # The last seal and its progress, until a commit shows whether its round was dropped.
        self._in_doubt: tuple[Seal, torch.Tensor] | None = None
        # This gathers the gradients of a local step that spans several micro-batches.
        self._accumulator: GradientAccumulator | None = None
        self._samples, self._weight = 0, 0.0
        self._stream: torch.cuda.Stream | None = None

    @torch.no_grad()
    def add(self, gradients: Gradients, batch: MicroBatch, held_weight: float, settings: RunSettings) -> None:
        if not held_weight:
            self.touched = [False] * len(self._masters)
            if not settings.takes_turns:
                # Discard any progress that was too late for its round. Usually there is none.
                torch._foreach_copy_(self._masters, self._anchor)
        self.touched = [was or gradient is not None for was, gradient in zip(self.touched, gradients, strict=True)]
        if (whole := self._whole_batch(gradients, batch, settings.local_batch_size or 1)) is not None:
            self._local_step(clipped(whole, settings.max_grad_norm))
        if self._masters[0].is_cuda:
            self._stream = torch.cuda.current_stream(self._masters[0].device)

    def _whole_batch(self, gradients: Gradients, batch: MicroBatch, wanted: int) -> Gradients | None:
        """Return a local step's mean gradient once it has `wanted` samples, and None until then."""
        if not self._samples and batch.samples >= wanted:
            return [gradient if gradient is None else gradient.float() for gradient in gradients]
        self._accumulator = self._accumulator or GradientAccumulator(self._masters)
        self._accumulator.add(gradients, batch.weight / (self._weight + batch.weight), first=not self._samples)
        self._samples, self._weight = self._samples + batch.samples, self._weight + batch.weight
        if self._samples < wanted:
            return None
        self._samples, self._weight = 0, 0.0
        return self._accumulator.means()

    @torch.no_grad()
    def encode(self, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> Iterator[memoryview]:
        # Using the local steps' CUDA stream means that the weights are read between two steps, and never during one.
        stream = torch.cuda.stream(self._stream) if self._stream is not None else contextlib.nullcontext()
        with self._lock, stream:
            if not largest_norm(self._masters) < MAX_WEIGHT_NORM:
                raise UnsendableError
            self._sealed_rounds.append(order.plan.round)
            self._take_back_if_dropped(order)
            yield from self._seal(order, parts, share, settings)

    def _seal(self, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> Iterator[memoryview]:
        progress = torch.zeros(parts[-1].stop, dtype=torch.float32, device=self._masters[0].device)
        self._take_progress(order, into=progress)
        self._in_doubt = None if order.async_upload else (order, progress)
        for part in parts:
            yield self._dense_codec.encode(progress[part.start : part.stop])

    def has_progress(self, order: Seal) -> bool:
        with self._lock:
            was_dropped = self._in_doubt is not None and self._in_doubt[0].plan.parent == order.plan.parent
            return was_dropped or not all(map(torch.equal, self._anchor, self._masters))

    def _take_back_if_dropped(self, order: Seal) -> None:
        """A round that made no step, as when its leader died, leaves its progress for the next."""
        if self._in_doubt is not None and (plan := self._in_doubt[0].plan).parent == order.plan.parent:
            for piece in self._layout.pieces(plan.parent, plan.dense):
                anchor = self._anchor[piece.parameter]
                piece.write(anchor, piece.read(anchor) + self._in_doubt[1][piece.span].to(anchor.device))
        self._in_doubt = None

    def _take_progress(self, order: Seal, into: torch.Tensor) -> None:
        for piece in self._layout.pieces(order.plan.parent, order.plan.dense):
            anchor, local = self._anchor[piece.parameter], piece.read(self._masters[piece.parameter])
            into[piece.span] += (piece.read(anchor) - local).to(into.device)
            piece.write(anchor, local)

    def settle(self, commit: Commit, mean: torch.Tensor) -> None:
        """Learn what became of the sealed work, before the commit's pieces are rebased."""
        if self._in_doubt is not None and self._in_doubt[0].plan.parent.step < commit.step:
            self._in_doubt = None

    def rebase(self, piece: Piece, shared: torch.Tensor, commit: Commit) -> None:
        """Move the anchor to the new `shared` values, and keep the local weights as far from it as they were."""
        master, anchor = self._masters[piece.parameter], self._anchor[piece.parameter]
        # Values that missed their turn would otherwise bring several turns' progress to the next.
        keeps_progress = not self._settings.takes_turns or commit.round in self._sealed_rounds
        piece.write(master, (piece.read(master) - piece.read(anchor)).add_(shared) if keeps_progress else shared)
        piece.write(anchor, shared)

    def restart(self, shared: Sequence[torch.Tensor]) -> None:
        torch._foreach_copy_(self._anchor, list(shared))
        self._sealed_rounds.clear()
        self._in_doubt = None
        self._samples, self._weight = 0, 0.0


def clipped(gradients: Gradients, max_norm: float | None) -> Gradients:
    """Clip the gradients in place, as `clip_grad_norm_` would, without waiting for the device."""
    if max_norm is not None:
        present = [gradient for gradient in gradients if gradient is not None]
        scale = (max_norm / (total_norm(present) + 1e-6)).clamp_(max=1)
        for device in {gradient.device for gradient in present}:
            torch._foreach_mul_([gradient for gradient in present if gradient.device == device], scale.to(device))
    return gradients
