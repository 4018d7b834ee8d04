"""The run's buffers, such as batch norm's statistics, which a replica keeps beside its model's own.

A trainer's forward passes move its model's buffers away from the shared ones. `capture` copies those that have moved,
`seal` sends the copies to a round, and `apply` takes the round's mean as the new shared buffers and brings the model
there.
"""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from blake3 import blake3
from torch import nn

from hivetrain.protocol.buffer_layout import BufferLayout, mask_of
from hivetrain.protocol.commit import Commit, Share
from hivetrain.protocol.manifest import TensorSpec
from hivetrain.replica.model_buffers import Buffers, ModelBuffers, bytes_of
from hivetrain.strategies.buffer_parts import as_real, decode_buffers, encode_buffers

_SEALS_REMEMBERED = 4


class SharedBuffers:
    """`seal` and `changed` may be used from any thread. The rest must not run during a forward pass."""

    def __init__(self, model: nn.Module | None) -> None:
        self._live = ModelBuffers(model)
        self.specs = self._live.specs
        # Every replica has the same ones, on the CPU. The list and its tensors are replaced, and never written to.
        self.values: list[torch.Tensor] = []
        # The mask of the buffers that differed from the shared ones after the last micro-batch.
        self.changed = b""
        self._layout = BufferLayout()
        # The shared buffers are kept in the founder's dtypes, so that its checkpoints hold them exactly.
        self._dtypes: list[torch.dtype] = []
        self._trains = False
        self._captured: Buffers = {}
        # What was sent to rounds whose commits have not been applied, the oldest first.
        self._sealed: deque[tuple[Share, Buffers]] = deque(maxlen=_SEALS_REMEMBERED)
        self._lock = threading.Lock()
        self.load_state({})

    def follow(self, specs: Sequence[TensorSpec], trains: bool) -> None:
        """Take up a run whose manifest lists these buffers."""
        self._layout, self._trains = BufferLayout(specs), trains
        self._dtypes = [getattr(torch, spec.dtype) for spec in specs]
        self._start_from(self.values)

    def _start_from(self, values: Sequence[torch.Tensor]) -> None:
        dtypes = self._dtypes or [value.dtype for value in values]
        with self._lock:
            self.values = [value.to("cpu", dtype) for value, dtype in zip(values, dtypes, strict=True)]
            self._captured, self.changed = {}, b""
            self._sealed.clear()
        self._live.set_baseline(dict(enumerate(self.values)))

    def capture(self, is_first_of_a_step: bool) -> None:
        """Copy the buffers that have changed, since the next forward pass may write to them during a seal."""
        if is_first_of_a_step:
            self._live.refuse_new()
        captured = self._live.read(self._live.changed())
        with self._lock:
            self._captured, self.changed = captured, mask_of(captured)

    def seal(self, mask: bytes, share: Share) -> Iterator[memoryview]:
        """The parts of the buffers that a round exchanges, as of the last `capture`."""
        parts = self._layout.parts(mask)
        with self._lock:
            sent = {index: self._captured.get(index, self.values[index]) for part in parts for index, _ in part.spans}
            self._sealed.append((share, dict(sent)))
        return (encode_buffers(part, sent) for part in parts)

    def apply(self, commit: Commit, payloads: Sequence[memoryview], final: bool) -> None:
        """Take the commit's parts of the buffers. After the `final` one, the model has the shared buffers."""
        means = decode_buffers(self._layout.parts(commit.buffers), payloads, self.values)
        live = self._live.read(means) if self._trains else {}
        with self._lock:
            sent = self._take_seal_in(commit)
            bases = {index: sent.get(index, self.values[index]) for index in means}
            # With overlap, work has gone on since the seal, and the next round may even have sealed some of it.
            for later in (live, self._captured, *(values for _, values in self._sealed)):
                later.update({i: _rebased(later[i], bases[i], means[i]) for i in later.keys() & means.keys()})
            self.values = [means.get(index, value) for index, value in enumerate(self.values)]
        self._live.write(means | live)
        self._live.set_baseline(means)
        if final:
            self.reset_model()

    def _take_seal_in(self, commit: Commit) -> Buffers:
        """What this peer sent to the commit's round, if anything. Earlier seals are in no commit, and are forgotten."""
        taken = {(share.peer, share.positions) for share in commit.shares} if self._sealed else set()
        sent: Buffers = {}
        while any((share.peer, share.positions) in taken for share, _ in self._sealed):
            _, sent = self._sealed.popleft()
        return sent

    def reset_model(self) -> None:
        """Undo what forward passes have done to the model's buffers since the last commit."""
        self._live.write({index: self.values[index] for index in self._live.changed()})
        with self._lock:
            self._captured, self.changed = {}, b""

    def digest(self) -> bytes:
        """Buffers are copied from a commit's bytes and never computed, so even unlike hardware has the same bits."""
        hasher = blake3()
        for value in self.values:
            hasher.update(bytes_of(value).numpy().data)
        return hasher.digest()

    def check(self, values: Any) -> None:
        """Raise ValueError unless `load` can take a peer's `values`. The fingerprint tells if they are the run's."""
        if [(given.shape, given.is_complex()) for given in values] != [(v.shape, v.is_complex()) for v in self.values]:
            raise ValueError("a buffer has the wrong shape")

    def load(self, values: Sequence[torch.Tensor]) -> None:
        """Make these the shared buffers, and the model's."""
        # They are copied, since they may be the model's own.
        self._start_from([value.clone() for value in values])
        self._live.write(dict(enumerate(self.values)))

    def state(self) -> Buffers:
        """The shared buffers that the model's own state does not hold exactly."""
        cast = (index for index, value in enumerate(self.values) if value.dtype != self._live.dtype(index))
        return {index: self.values[index] for index in sorted({*self._live.changed(), *cast})}

    def values_in(self, state: Mapping[int, torch.Tensor]) -> list[torch.Tensor]:
        """The shared buffers of a saved `state`. Load the model's own state first."""
        return [state[index].clone() if index in state else own for index, own in self._live.read().items()]

    def load_state(self, state: Mapping[int, torch.Tensor]) -> None:
        self._start_from(self.values_in(state))


def _rebased(own: torch.Tensor, base: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """Adjust a buffer that has moved from `base` to `own`, now that the run has replaced `base` with `mean`.

    It moves as the base did, but only towards the mean and never past it, so a variance stays positive.
    """
    base, mean = base.to(own.dtype), mean.to(own.dtype)
    if torch.equal(bytes_of(own), bytes_of(base)):
        return mean
    if not as_real(own).is_floating_point():
        return torch.where(mean == base, own, mean)
    start, old, new = (as_real(each).double() for each in (own, base, mean))
    moved = (start + (new - old)).clamp(torch.minimum(start, new), torch.maximum(start, new))
    moved = torch.where(moved.isfinite() & (start != old), moved, new)
    # A value may have become finite since the base, as the bounds of a quantization observer do.
    moved = torch.where(start.isfinite() & ~old.isfinite(), start, moved)
    return (torch.view_as_complex(moved) if own.is_complex() else moved).to(own.dtype)
