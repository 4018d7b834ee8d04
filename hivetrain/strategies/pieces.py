"""Works on a round's values a block at a time, so that no step needs another copy of the model."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from hivetrain.compression import moved

# The side of a square tile, which holds one chunk of the sparse codec.
TILE = 64
# On a CPU a block stays in the cache between the passes over it. On an accelerator each call is the cost.
CPU_BLOCK_VALUES, ACCELERATOR_BLOCK_VALUES = 2**17, 2**22


@dataclass(frozen=True)
class Piece:
    """Some of one parameter's values, and where they lie in the round's vector."""

    parameter: int
    # Indices into the flattened parameter.
    positions: slice | torch.Tensor
    span: slice
    # If not 0, the values are rows of a matrix with this many columns, and the round's vector has them tile by tile.
    tiled_columns: int = 0
    # A shard that begins or ends within a row of tiles has fewer of each tile's rows.
    tile_rows: int = TILE
    _positions_on: dict[torch.device, torch.Tensor] = field(default_factory=dict, compare=False, repr=False)

    def __len__(self) -> int:
        return int(self.span.stop - self.span.start)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return these values of `tensor` as a vector, which may share its memory."""
        return tensor.reshape(-1)[self._index(tensor.device)]

    @contextlib.contextmanager
    def editing(self, tensor: torch.Tensor, device: torch.device | None = None) -> Iterator[torch.Tensor]:
        """Yield these values of `tensor` as a vector, on `device` if given. Changes to it end up in the tensor."""
        flat, index = tensor.contiguous().view(-1), self._index(tensor.device)
        values = moved(own := flat[index], device or tensor.device)
        yield values
        if isinstance(index, torch.Tensor):
            flat.index_copy_(0, index, moved(values, tensor.device))
        elif values is not own:
            own.copy_(values)
        if not tensor.is_contiguous():
            tensor.copy_(flat.view(tensor.shape))

    def _index(self, device: torch.device) -> slice | torch.Tensor:
        if isinstance(self.positions, slice):
            return self.positions
        if device not in self._positions_on:
            self._positions_on[device] = moved(self.positions, device)
        return self._positions_on[device]

    def to_round_order(self, values: torch.Tensor) -> torch.Tensor:
        across = self.tiled_columns // TILE
        return values.view(-1, self.tile_rows, across, TILE).transpose(1, 2).reshape(-1) if across else values

    def from_round_order(self, values: torch.Tensor) -> torch.Tensor:
        across = self.tiled_columns // TILE
        return values.view(-1, across, self.tile_rows, TILE).transpose(1, 2).reshape(-1) if across else values

    def split(self, most_values: int) -> Iterator["Piece"]:
        """Cut the piece into blocks of about that size. A row of tiles is never cut."""
        unit = self.tile_rows * self.tiled_columns or 1
        step = max(1, most_values // unit) * unit
        for start in range(0, len(self), step):
            stop, own = min(start + step, len(self)), self.positions
            positions = slice(own.start + start, own.start + stop) if isinstance(own, slice) else own[start:stop]
            span = slice(self.span.start + start, self.span.start + stop)
            yield Piece(self.parameter, positions, span, self.tiled_columns, self.tile_rows)


def divides_into_tiles(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and all(side and side % TILE == 0 for side in shape)


def blocks_of(pieces: Iterable[Piece], masters: Sequence[torch.Tensor]) -> list[Piece]:
    """Cut the pieces to suit their parameters' devices."""
    blocks: list[Piece] = []
    for piece in pieces:
        master = masters[piece.parameter]
        most_values = CPU_BLOCK_VALUES if master.is_cpu else ACCELERATOR_BLOCK_VALUES
        # A parameter with other strides is copied whole to be edited, which should happen only once.
        blocks += piece.split(most_values) if master.is_contiguous() else [piece]
    return blocks


def regroup(vectors: Iterable[torch.Tensor], sizes: Iterable[int], device: torch.device) -> Iterator[torch.Tensor]:
    """Cut a series of vectors at other places, padding it with zeros. Each result is valid until the next is taken."""
    remaining, rest = iter(vectors), torch.empty(0, dtype=torch.float32, device=device)
    for size in sizes:
        if size <= len(rest):
            yield moved(rest[:size], device)
            rest = rest[size:]
            continue
        joined, filled = torch.empty(size, dtype=torch.float32, device=device), 0
        while size - filled > len(rest):
            joined[filled : filled + len(rest)] = moved(rest, device)
            filled += len(rest)
            following = next(remaining, None)
            rest = joined[filled:].zero_() if following is None else following
        joined[filled:] = moved(rest[: size - filled], device)
        rest = rest[size - filled :]
        yield joined
