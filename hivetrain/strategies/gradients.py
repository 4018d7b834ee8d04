"""The `gradients` strategy: contribute the mean gradient; everyone clips the average and runs the optimizer."""

import bisect
import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence

import torch

from hivetrain.compression import CPU, MAX_MAGNITUDE, BatchCoder, Codec, moved
from hivetrain.config.registry import traits_of
from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Share, Update, unpack_bits
from hivetrain.protocol.member import Seal
from hivetrain.strategies.base import Gradients, Learner, MicroBatch, Passes, Strategy, Work
from hivetrain.strategies.full_precision import FULL_PRECISION
from hivetrain.strategies.layout import Layout
from hivetrain.strategies.look_ahead import LookAhead
from hivetrain.strategies.pieces import ACCELERATOR_BLOCK_VALUES
from hivetrain.strategies.placement import bytes_on_card, copy_all, keeps_copies_on_host, keeps_mean_on_host
from hivetrain.strategies.shards import Shards

logger = logging.getLogger(__name__)

MAX_GRADIENT_NORM = MAX_MAGNITUDE / 4
_NORM_ROW = 1024


class OwnGradients:
    """Reads the gradients from the parameters of a model that is all in this process."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters

    def take(self) -> Gradients | None:
        return take_gradients(self._parameters)

    def accumulator(self, on_host: bool) -> "GradientAccumulator":
        return GradientAccumulator(self._parameters, on_host)


@torch.no_grad()
def take_gradients(parameters: Sequence[torch.Tensor]) -> Gradients | None:
    """The parameters' gradients, or None if any is non-finite or too large to travel."""
    gradients = [parameter.grad for parameter in parameters]
    gradients = [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in gradients]
    present = [gradient for gradient in gradients if gradient is not None]
    return gradients if not present or largest_norm(present) < MAX_GRADIENT_NORM else None


def largest_norm(tensors: list[torch.Tensor]) -> float:
    """Return the largest of the tensors' L2 norms, or NaN if any value is NaN."""
    dtypes = {tensor.dtype for tensor in tensors}
    # The sum of squares of fp16 values overflows fp16.
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32) if torch.float16 in dtypes else None
    norms = torch._foreach_norm(tensors, 2, dtype=dtype)
    if len({norm.device for norm in norms}) > 1:
        norms = tuple(norm.to(norms[0].device) for norm in norms)
    return torch.stack(norms).max().item()


class MeanGradient(Strategy):
    traits = traits_of("gradients")
    passes = Passes(add=0.7, seal=1.3, apply=2.4)

    work: "_GradientWork | None"

    def __init__(self, settings: RunSettings, learner: Learner, trains: bool) -> None:
        self._learner = learner
        self._codec = self.codec(settings)
        self._layout = learner.shards.layout(settings, learner.shapes)
        self.work = _GradientWork(learner, self._layout, self._codec) if trains else None
        self.shared = self._masters = learner.masters
        self._look_ahead: LookAhead | None = None
        if trains and settings.looks_ahead:
            on_host = keeps_copies_on_host(
                self._masters, self.weight_copies(settings), bytes_on_card(learner.optimizer)
            )
            self._look_ahead = LookAhead(self._masters, on_host)
        # A peer that does not train keeps its room, since fresh pages cost more than decoding into them.
        self._own_room: torch.Tensor | None = None

    @classmethod
    def weight_copies(cls, settings: RunSettings) -> int:
        return 1 + settings.looks_ahead

    @property
    def is_ahead(self) -> bool:
        return self._look_ahead is not None and self._look_ahead.is_ahead

    @torch.no_grad()
    def look_ahead(self, ahead: bool) -> None:
        if self._look_ahead is not None and self._look_ahead.move(ahead):
            self.shared = self._look_ahead.copy if ahead else self._masters
            self._learner.refresh_model()

    @torch.no_grad()
    def load(self, shared: Sequence[torch.Tensor] | None, local: Sequence[torch.Tensor] | None) -> None:
        if shared:
            copy_all(self._masters, shared)
        if self._look_ahead is not None:
            self._look_ahead.forget()
        self.shared = self._masters

    def make_room(self, holds_work: bool = True) -> list[torch.Tensor]:
        """One vector for all the gradients if there is one to spare, and otherwise one for each."""
        first = self._masters[0]
        if self.work is None and (self._own_room is None or _count_views(self._own_room) > 1):
            self._own_room = first.new_empty(sum(master.numel() for master in self._masters))
        spare = self._own_room if self.work is None else None if holds_work else self.work.accumulator.spare()
        if spare is not None and all(master.device == spare.device for master in self._masters):
            return [spare]
        return [master.new_empty(master.numel()) for master in self._masters]

    def apply(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], final: bool) -> None:
        commit = update.entry.commit
        coder = self._layout.coder(self._codec, parts, commit.parent_head, commit.dense)
        self.gradient_norm = decode_gradients(room, coder, update.payloads, commit.max_grad_norm, self._learner.shards)
        if self._look_ahead is not None:
            self._look_ahead.before_step()
            self.shared = self._masters
        vectors = room[0].split([master.numel() for master in self.shared]) if len(room) == 1 else room
        triples = zip(vectors, self.shared, unpack_bits(commit.touched, len(vectors)), strict=True)
        with FULL_PRECISION:
            self._learner.descend([vector.view(master.shape) if had else None for vector, master, had in triples])


class _GradientWork(Work):
    def __init__(self, learner: Learner, layout: Layout, codec: Codec) -> None:
        if on_host := keeps_mean_on_host(learner.masters, bytes_on_card(learner.optimizer)):
            logger.info("The card is nearly full, so the mean gradient is kept in RAM, which slows each micro-batch")
        self.accumulator = learner.gradients.accumulator(on_host)
        self._layout, self._codec = layout, codec
        self.touched = self.accumulator.touched

    def add(self, gradients: Gradients, batch: MicroBatch, held_weight: float, settings: RunSettings) -> None:
        self.accumulator.add(gradients, batch.weight / (held_weight + batch.weight), first=not held_weight)

    def encode(self, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> Iterator[memoryview]:
        return self.accumulator.encode(self._layout.coder(self._codec, parts, order.plan.parent, order.plan.dense))


class GradientAccumulator:
    """The weighted mean of some micro-batches' gradients, as one flat fp32 vector on the model's device or the host."""

    def __init__(self, parameters: Sequence[torch.Tensor], on_host: bool = False) -> None:
        self._parameters, self._on_host = parameters, on_host
        self._allocate()
        self.touched = [False] * len(parameters)
        # On CUDA, encoding has a stream of its own, so that it does not queue behind the micro-batch in flight.
        self._stream = torch.cuda.Stream(parameters[0].device) if parameters[0].is_cuda else None
        self._added: torch.cuda.Event | None = None

    def _allocate(self) -> None:
        parameters = self._parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes), dtype=torch.float32, device=CPU if self._on_host else parameters[0].device)
        self._views = [view.view(p.shape) for view, p in zip(self.flat.split(sizes), parameters, strict=True)]
        self._own_views = _count_views(self.flat)

    def _leave_to_other_users(self) -> None:
        """An optimizer or a hook may have kept a gradient that it was given, and that must not change under it."""
        if _count_views(self.flat) > self._own_views:
            self._allocate()

    def means(self) -> Gradients:
        means = zip(self._views, self._parameters, self.touched, strict=True)
        return [view.detach().to(parameter.device) if touched else None for view, parameter, touched in means]

    @torch.no_grad()
    def add(self, gradients: Gradients, fraction: float, first: bool) -> None:
        if first:
            self._leave_to_other_users()
        views, values = [], []
        for index, (view, gradient) in enumerate(zip(self._views, gradients, strict=True)):
            if gradient is None:
                if first:
                    view.zero_()
                else:
                    view.mul_(1 - fraction)
            elif self._on_host:
                _add_on_host(view, gradient, fraction, first)
            elif first:
                view.copy_(gradient)
            elif gradient.dtype == view.dtype and gradient.device == view.device:
                views.append(view)
                values.append(gradient)
            else:
                view.lerp_(gradient.to(view), fraction)
            self.touched[index] = gradient is not None or (self.touched[index] and not first)
        if views:
            torch._foreach_lerp_(views, values, fraction)
        if self._stream is not None:
            self._added = torch.cuda.current_stream(self._stream.device).record_event()

    def encode(self, coder: BatchCoder) -> Iterator[memoryview]:
        if self._stream is not None and self._added is not None:
            self._stream.wait_event(self._added)
        with torch.cuda.stream(self._stream) if self._stream is not None else contextlib.nullcontext():
            yield from coder.encode_all(self.flat, self._parameters[0].device)

    def spare(self) -> torch.Tensor:
        self._leave_to_other_users()
        return self.flat


def _add_on_host(mean: torch.Tensor, gradient: torch.Tensor, fraction: float, first: bool) -> None:
    """Move the gradient a block at a time, since torch keeps the pinned memory that each transfer takes."""
    blocks = (each.reshape(-1).split(ACCELERATOR_BLOCK_VALUES) for each in (mean, gradient))
    for own, new in zip(*blocks, strict=True):
        if first:
            own.copy_(moved(new, CPU))
        else:
            own.lerp_(moved(new, CPU).float(), fraction)


def _count_views(tensor: torch.Tensor) -> int:
    """How many tensors share this one's memory, itself included."""
    # The storage's own Python object counts as one user.
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


@torch.no_grad()
def decode_gradients(
    room: Sequence[torch.Tensor],
    coder: BatchCoder,
    payloads: Sequence[memoryview],
    max_norm: float | None,
    shards: Shards,
) -> float | None:
    """Fill the fp32 vectors of `room`, end to end, with the committed average, clipped as `clip_grad_norm_` would.

    Given `max_norm`, it returns the norm before clipping.
    """
    starts = [0, *itertools.accumulate(map(len, room))]
    row_norms = [room[0].new_empty(0)]

    def measure(values: torch.Tensor) -> None:
        if max_norm is not None:
            whole, rest = values.tensor_split([len(values) - len(values) % _NORM_ROW])
            padded = torch.nn.functional.pad(rest, (0, -len(rest) % _NORM_ROW))
            row_norms.extend(torch.linalg.vector_norm(rows.view(-1, _NORM_ROW), dim=1) for rows in (whole, padded))

    for batch, values in coder.decode_all(payloads, room[0].device, room[0] if len(room) == 1 else None, measure):
        if len(room) > 1:
            span = coder.span(batch)
            for index in range(bisect.bisect_right(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)):
                low, high = max(span.start, starts[index]), min(span.stop, starts[index + 1])
                room[index][low - starts[index] : high - starts[index]] = values[low - span.start : high - span.start]
    if max_norm is None:
        return None
    # Short rows are summed in float64, since one long fp32 sum would differ with the thread count and the kernel.
    squares = torch.cat(row_norms).cpu().double().square().numpy().sum(keepdims=True)
    norm = math.sqrt(shards.total(torch.from_numpy(squares)))
    if (scale := max_norm / (norm + 1e-6)) < 1:
        torch._foreach_mul_(list(room), scale)
    return norm
