"""A peer's local steps, and the progress that they make.

The *anchor* is a copy of the weights from which the unsent steps began.
Progress is the anchor minus the local weights. A seal takes it and moves the anchor to the weights. A commit moves
both, so that the steps taken during the exchange are kept for the next round. Those are *late* progress.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from hivetrain.compression import MAX_MAGNITUDE, BatchCoder, moved
from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Commit, Head, Share
from hivetrain.protocol.member import Seal
from hivetrain.strategies.base import Gradients, Learner, MicroBatch, UnsendableError, Work
from hivetrain.strategies.gradients import GradientAccumulator, largest_norm
from hivetrain.strategies.layout import Layout, codec_for
from hivetrain.strategies.norms import total_norm
from hivetrain.strategies.pieces import Piece, blocks_of, regroup
from hivetrain.strategies.placement import are_equal, copy_all
from hivetrain.strategies.shards import WHOLE, Shards

# This leaves room for the progress of many rounds to add up in an error buffer.
MAX_WEIGHT_NORM = MAX_MAGNITUDE / 1e4
_SEALS_REMEMBERED = 64
# Late progress began before the peers' mean arrived, and partly repeats it. With overlap, this share of it outlasts
# each commit that it misses.
_LATE_SHARE = 0.6


@dataclass
class Sealed:
    """The bytes of a seal, kept until a commit shows whether they were used."""

    order: Seal
    coder: BatchCoder
    payloads: list[memoryview] = field(default_factory=list)


class LocalWork(Work):
    """A trainer's progress since its last seal. Settle, rebase and restart it with the lock held."""

    def __init__(
        self,
        settings: RunSettings,
        learner: Learner,
        layout: Layout,
        shared: Sequence[torch.Tensor],
        lock: threading.Lock,
        local_step: Callable[[Gradients], None],
    ) -> None:
        self.touched = [False] * len(learner.masters)
        self._settings = settings
        self._local_step = local_step
        self._layout = layout
        self._lock = lock
        self._dense_codec = codec_for(settings.in_dense_rounds)
        self._masters, self._workings, self._shards = learner.masters, learner.workings, learner.shards
        self._anchor = [tensor.clone() for tensor in shared]
        # The codec runs on the model's device. The anchor is beside the shared weights, which may be on the host.
        self._device, self._home = self._masters[0].device, shared[0].device
        # Whether the local weights are known to equal the anchor.
        self._is_at_anchor = False
        self._sealed_rounds: deque[int] = deque(maxlen=_SEALS_REMEMBERED)
        # The last seal, until a commit shows whether its round was dropped.
        self._in_doubt: Sealed | None = None
        # The parent step of the last seal, until the commit that follows it is applied.
        self._awaited_parent: int | None = None
        self._late_share = 1.0
        # This gathers the gradients of a local step that spans several micro-batches.
        self._accumulator: GradientAccumulator | None = None
        self._samples, self._weight = 0, 0.0
        self._stream: torch.cuda.Stream | None = None

    @torch.no_grad()
    def add(self, gradients: Gradients, batch: MicroBatch, held_weight: float, settings: RunSettings) -> None:
        # A restarted founder may have changed them.
        self._settings = settings
        if not held_weight:
            self.touched = [False] * len(self._masters)
            if not (settings.takes_turns or self._is_at_anchor):
                # Discard any progress that was too late for its round.
                copy_all(self._masters, self._anchor)
        self._is_at_anchor = False
        self.touched = [was or gradient is not None for was, gradient in zip(self.touched, gradients, strict=True)]
        if (whole := self._whole_batch(gradients, batch, settings.local_batch_size or 1)) is not None:
            self._local_step(clipped(whole, settings.max_grad_norm, self._shards))
        if self._masters[0].is_cuda:
            self._stream = torch.cuda.current_stream(self._masters[0].device)

    def _whole_batch(self, gradients: Gradients, batch: MicroBatch, wanted: int) -> Gradients | None:
        """Return a local step's mean gradient once it has `wanted` samples, and None until then."""
        if not self._samples and batch.samples >= wanted:
            return [gradient if gradient is None else gradient.float() for gradient in gradients]
        # It is beside the model, so that with an offloaded optimizer nothing crosses to the host between steps.
        self._accumulator = self._accumulator or GradientAccumulator(self._workings)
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
            if not self._shards.everywhere(largest_norm(self._masters) < MAX_WEIGHT_NORM):
                raise UnsendableError
            self._sealed_rounds.append(order.plan.round)
            self._take_back_if_dropped(order)
            self._shrink_if_late(order)
            yield from self._seal(order, parts, share, settings)
            self._is_at_anchor = not settings.takes_turns

    def _shrink_if_late(self, order: Seal) -> None:
        """If the last round's commit is yet to be applied, all the progress is late, and no rebase will see it."""
        parent, self._awaited_parent = self._awaited_parent, order.plan.parent.step
        if parent is None or parent >= order.plan.parent.step or self._late_share == 1 or self._settings.takes_turns:
            return
        for block in self._blocks(order.plan.parent, dense=True):
            with block.editing(self._anchor[block.parameter]) as anchor:
                local = moved(block.read(self._masters[block.parameter]), anchor.device)
                anchor.sub_(local).mul_(self._late_share).add_(local)

    def _seal(self, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> Iterator[memoryview]:
        coder = self._layout.coder(self._dense_codec, parts, order.plan.parent, order.plan.dense)
        sealed = Sealed(order, coder)
        self._in_doubt = None if order.async_upload else sealed
        batches = coder.batches(self._device)
        progress = (values for _, values in self._take_progress(order))
        vectors = regroup(progress, map(coder.size, batches), self._device)
        for batch, values in zip(batches, vectors, strict=True):
            sealed.payloads += (payloads := coder.encode(batch, values))
            yield from payloads

    def has_progress(self, order: Seal) -> bool:
        with self._lock:
            was_dropped = self._in_doubt is not None and self._in_doubt.order.plan.parent == order.plan.parent
            return was_dropped or not are_equal(self._anchor, self._masters)

    def _take_back_if_dropped(self, order: Seal) -> None:
        """A round that made no step, as when its leader died, leaves its progress for the next."""
        sealed, self._in_doubt = self._in_doubt, None
        if sealed is None or (plan := sealed.order.plan).parent != order.plan.parent:
            return
        blocks = self._blocks(plan.parent, plan.dense)
        decoded = (values for _, values in sealed.coder.decode_all(sealed.payloads, self._device))
        for block, progress in zip(blocks, regroup(decoded, map(len, blocks), self._home), strict=True):
            with block.editing(self._anchor[block.parameter], self._home) as anchor:
                anchor += block.from_round_order(progress)

    def _blocks(self, parent: Head, dense: bool) -> list[Piece]:
        return blocks_of(self._layout.pieces(parent, dense), self._masters)

    def _take_progress(self, order: Seal) -> Iterator[tuple[Piece, torch.Tensor]]:
        """Yield each block and its progress, in the round's order, and move its anchor to the local weights."""
        for block in self._blocks(order.plan.parent, order.plan.dense):
            with block.editing(self._anchor[block.parameter]) as anchor:
                local = moved(block.read(self._masters[block.parameter]), anchor.device)
                progress = block.to_round_order(anchor - local)
                anchor.copy_(local)
            yield block, progress

    def settle(self, commit: Commit) -> None:
        """Learn what became of the sealed work, before the commit is applied."""
        if self._in_doubt is not None and self._in_doubt.order.plan.parent.step < commit.step:
            self._in_doubt = None
        if self._awaited_parent is not None and self._awaited_parent < commit.step:
            self._awaited_parent = None
        self._late_share = _LATE_SHARE if self._settings.overlaps and len(commit.contributors) > 1 else 1.0

    def settle_parts(self, coder: BatchCoder, batch: range, mean: torch.Tensor) -> None:
        """See the committed mean of a batch of parts, before their values are rebased."""

    def rebase(self, block: Piece, shared: torch.Tensor, commit: Commit) -> None:
        """Move the anchor to the new `shared` values, and the local weights with it, keeping the late progress."""
        # Values that missed their turn would otherwise bring several turns' progress to the next.
        keeps_progress = not self._settings.takes_turns or commit.round in self._sealed_rounds
        with (
            block.editing(self._anchor[block.parameter]) as anchor,
            block.editing(self._masters[block.parameter], anchor.device) as local,
        ):
            if not keeps_progress:
                local.copy_(shared)
            elif self._late_share == 1:
                local.sub_(anchor).add_(shared)
            else:
                local.sub_(anchor).mul_(self._late_share).add_(shared)
            anchor.copy_(shared)

    def restart(self, shared: Sequence[torch.Tensor]) -> None:
        copy_all(self._anchor, shared)
        self._sealed_rounds.clear()
        self._in_doubt, self._awaited_parent, self._is_at_anchor = None, None, False
        self._samples, self._weight = 0, 0.0


def clipped(gradients: Gradients, max_norm: float | None, shards: Shards = WHOLE) -> Gradients:
    """Clip the gradients in place, as `clip_grad_norm_` would, without waiting for the device."""
    if max_norm is not None:
        present = [gradient for gradient in gradients if gradient is not None]
        scale = (max_norm / (shards.joined_norm(total_norm(present)) + 1e-6)).clamp_(max=1)
        for device in {gradient.device for gradient in present}:
            torch._foreach_mul_([gradient for gradient in present if gradient.device == device], scale.to(device))
    return gradients
