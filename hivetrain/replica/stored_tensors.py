"""Tensors in a file, which are written, checked and read a piece at a time so that memory holds no second copy."""

import errno
import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import torch

from hivetrain.replica.model_buffers import bytes_of

PIECE_VALUES = 1 << 20
_AMINMAX_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class PieceReader(Protocol):
    """A file, or the memory of a sharded peer's other ranks."""

    def read_piece(self, offset: int, size: int) -> torch.Tensor:
        """Return bytes on the CPU, which the next read may overwrite."""


class TensorFile:
    """An unbuffered file that any thread may use. It is closed once nothing refers to it, if not before.

    It is not mapped, since a mapping counts as resident memory, and a fault of the disk would kill the process.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self._piece = torch.empty(0, dtype=torch.uint8, device="cpu")
        weakref.finalize(self, file.close)

    def write(self, offset: int, data: memoryview) -> None:
        with self._lock:
            while data.nbytes:
                count = os.pwrite(self._descriptor(), data, offset)
                data, offset = data[count:], offset + count

    def read_into(self, offset: int, room: memoryview) -> None:
        with self._lock:
            while room.nbytes:
                if not (count := os.preadv(self._descriptor(), [room], offset)):
                    raise OSError(errno.EIO, "the file ends too early")
                room, offset = room[count:], offset + count

    def read_piece(self, offset: int, size: int) -> torch.Tensor:
        """Read bytes into one reused buffer, so only one thread at a time may read pieces.

        Fresh buffers, freed between the tensors that stay, would fragment the heap by as much as the state's size.
        """
        if self._piece.numel() < size:
            self._piece = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.read_into(offset, (piece := self._piece[:size]).numpy().data)
        return piece

    def _descriptor(self) -> int:
        if self._file.closed:
            raise OSError(errno.EBADF, "the file has been closed")
        return self._file.fileno()

    def write_tensors(self, offset: int, tensors: Sequence["AnyTensor"]) -> None:
        """Write the tensors' values end to end, in row-major order, from any device."""
        for tensor in tensors:
            for piece in _pieces(tensor):
                self.write(offset, bytes_of(piece.cpu()).numpy().data)
                offset += piece.nbytes

    def close(self) -> None:
        with self._lock:
            self._file.close()


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Stands for a tensor in a state. Whatever is read from it is a copy, which does not depend on the file."""

    file: PieceReader
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.itemsize * self.numel()

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def piece(self, start: int, count: int) -> torch.Tensor:
        """Return some of the values, in memory that the next piece from this file overwrites."""
        size = self.dtype.itemsize
        return self.file.read_piece(self.offset + start * size, count * size).view(self.dtype)


AnyTensor = torch.Tensor | StoredTensor


def _views(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Cut a tensor into views of at most `PIECE_VALUES` values, in row-major order whatever its strides."""
    if tensor.numel() > PIECE_VALUES:
        for part in tensor.view(-1).split(PIECE_VALUES) if tensor.is_contiguous() else tensor.squeeze().chunk(2):
            yield from _views(part)
    elif tensor.numel():
        yield tensor


def _pieces(tensor: AnyTensor) -> Iterator[torch.Tensor]:
    """Yield the values in row-major order. Each piece is valid until the next is taken."""
    if not isinstance(tensor, StoredTensor):
        return _views(tensor.detach())
    size = tensor.numel()
    return (tensor.piece(start, min(PIECE_VALUES, size - start)) for start in range(0, size, PIECE_VALUES))


def _extremes(tensor: AnyTensor) -> Iterator[float]:
    """Yield the least and the greatest value of each piece. Both are NaN if any of its values is."""
    for piece in _pieces(tensor):
        real = torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece
        yield from torch.stack(torch.aminmax(real if real.dtype in _AMINMAX_DTYPES else real.float())).tolist()


def is_finite(tensor: AnyTensor) -> bool:
    return all(map(math.isfinite, _extremes(tensor)))


def has_nan(tensor: AnyTensor) -> bool:
    return any(map(math.isnan, _extremes(tensor)))


def copy_into(target: torch.Tensor, source: AnyTensor) -> torch.Tensor:
    """Copy `source` into `target`, which may have any device, dtype and strides, and return `target`."""
    if not isinstance(source, StoredTensor):
        target.detach().copy_(source.detach())
        return target
    if target.shape != source.shape:
        raise ValueError("a tensor has the wrong shape")
    start = 0
    for piece in _views(target.detach()):
        piece.copy_(source.piece(start, piece.numel()).view(piece.shape))
        start += piece.numel()
    return target


def on_device(tensor: AnyTensor, device: torch.device | str, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `Tensor.to`, which copies a tensor that is in memory only if it must."""
    if not isinstance(tensor, StoredTensor):
        return tensor.to(device, dtype or tensor.dtype)
    return copy_into(torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device), tensor)


def tensors_in(tree: Any) -> Iterator[AnyTensor]:
    if isinstance(tree, AnyTensor):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(branch)


def in_memory(tree: Any, device: torch.device | str = "cpu") -> Any:
    """Return the tree with its stored tensors read onto `device`. Everything else stays as it is."""
    if isinstance(tree, StoredTensor):
        return on_device(tree, device)
    if not any(isinstance(tensor, StoredTensor) for tensor in tensors_in(tree)):
        return tree
    if isinstance(tree, dict):
        return {key: in_memory(branch, device) for key, branch in tree.items()}
    return type(tree)(in_memory(branch, device) for branch in tree)


class OneAtATime(Sequence[torch.Tensor]):
    """Reads each stored tensor when it is reached, and does not keep it."""

    def __init__(self, tensors: Sequence[AnyTensor]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: Any) -> Any:
        return in_memory(self._tensors[index])
