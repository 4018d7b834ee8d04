"""The `gradients` strategy: contribute the mean gradient; everyone clips the average and runs the optimizer."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from hivetrain.compression import MAX_MAGNITUDE, Codec
from hivetrain.config.registry import traits_of
from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Share, Update, unpack_bits
from hivetrain.protocol.member import Seal
from hivetrain.strategies.base import Gradients, Learner, MicroBatch, Passes, Strategy, Work

MAX_GRADIENT_NORM = MAX_MAGNITUDE / 4
_NORM_ROW = 1024


class OwnGradients:
    """Reads the gradients from the parameters of a model that is all in this process."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters

    def take(self) -> Gradients | None:
        return take_gradients(self._parameters)

    def accumulator(self) -> "GradientAccumulator":
        return GradientAccumulator(self._parameters)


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
    passes = Passes(add=0.5, seal=1, apply=2)

    def __init__(self, settings: RunSettings, learner: Learner, trains: bool) -> None:
        self._learner = learner
        self._codec = self.codec(settings)
        self.work = _GradientWork(learner, self._codec) if trains else None
        self.shared = learner.masters

    def make_room(self, parts: Sequence[range]) -> list[torch.Tensor]:
        return [torch.empty(master.shape, dtype=torch.float32, device=master.device) for master in self.shared]

    def apply(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], final: bool) -> None:
        commit = update.entry.commit
        self.gradient_norm = decode_gradients(room, self._codec, parts, update.payloads, commit.max_grad_norm)
        touched = unpack_bits(commit.touched, len(room))
        self._learner.descend([gradient if had else None for gradient, had in zip(room, touched, strict=True)])


class _GradientWork(Work):
    def __init__(self, learner: Learner, codec: Codec) -> None:
        self._accumulator = learner.gradients.accumulator()
        self._codec = codec
        self.touched = self._accumulator.touched

    def add(self, gradients: Gradients, batch: MicroBatch, held_weight: float, settings: RunSettings) -> None:
        self._accumulator.add(gradients, batch.weight / (held_weight + batch.weight), first=not held_weight)

    def encode(self, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> Iterator[memoryview]:
        return self._accumulator.encode(self._codec, parts)


class GradientAccumulator:
    """The weighted mean of some micro-batches' gradients, as one flat fp32 vector on the model's device."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes), dtype=torch.float32, device=parameters[0].device)
        self._views = [view.view(p.shape) for view, p in zip(self.flat.split(sizes), parameters, strict=True)]
        self.touched = [False] * len(parameters)
        # On CUDA, encoding has a stream of its own, so that it does not queue behind the micro-batch in flight.
        self._stream = torch.cuda.Stream(self.flat.device) if self.flat.is_cuda else None
        self._added: torch.cuda.Event | None = None

    def means(self) -> Gradients:
        means = zip(self._views, self._parameters, self.touched, strict=True)
        return [view.to(parameter.device) if touched else None for view, parameter, touched in means]

    @torch.no_grad()
    def add(self, gradients: Gradients, fraction: float, first: bool) -> None:
        views, values = [], []
        for index, (view, gradient) in enumerate(zip(self._views, gradients, strict=True)):
            if gradient is None:
                if first:
                    view.zero_()
                else:
                    view.mul_(1 - fraction)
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
            self._added = torch.cuda.current_stream(self.flat.device).record_event()

    def encode(self, codec: Codec, parts: Sequence[range]) -> Iterator[memoryview]:
        if self._stream is not None and self._added is not None:
            self._stream.wait_event(self._added)
        with torch.cuda.stream(self._stream) if self._stream is not None else contextlib.nullcontext():
            for part in parts:
                yield codec.encode(self.flat[part.start : part.stop])


@torch.no_grad()
def decode_gradients(
    gradients: Sequence[torch.Tensor],
    codec: Codec,
    parts: Sequence[range],
    payloads: Sequence[memoryview],
    max_norm: float | None,
) -> float | None:
    """Fill contiguous fp32 `gradients` with the committed average, clipped as `clip_grad_norm_` would.

    Given `max_norm`, it returns the norm before clipping.
    """
    flat = [gradient.view(-1) for gradient in gradients]
    starts = [0, *itertools.accumulate(values.numel() for values in flat)]
    scratch = torch.empty(_whole_rows(len(parts[0])), dtype=torch.float32, device=flat[0].device)
    row_norms = []
    for part, payload in zip(parts, payloads, strict=True):
        codec.decode(payload, scratch[: len(part)])
        for index in range(bisect.bisect_right(starts, part.start) - 1, bisect.bisect_left(starts, part.stop)):
            low, high = max(part.start, starts[index]), min(part.stop, starts[index + 1])
            flat[index][low - starts[index] : high - starts[index]] = scratch[low - part.start : high - part.start]
        if max_norm is not None:
            rows = scratch[: _whole_rows(len(part))]
            rows[len(part) :] = 0
            row_norms.append(torch.linalg.vector_norm(rows.view(-1, _NORM_ROW), dim=1))
    if max_norm is not None:
        # Short rows are summed in float64, since one long fp32 sum would differ with the thread count and the kernel.
        norm = math.sqrt(torch.cat(row_norms).cpu().double().square().numpy().sum())
        if (scale := max_norm / (norm + 1e-6)) < 1:
            torch._foreach_mul_(flat, scale)
        return norm
    return None


def _whole_rows(count: int) -> int:
    return count + -count % _NORM_ROW
