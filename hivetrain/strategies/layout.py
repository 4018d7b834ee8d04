"""Which of the trained values a round exchanges, in what order, and in what form."""

import itertools
import math
from collections.abc import Iterator, Sequence

from hivetrain.compression import BatchCoder, Codec
from hivetrain.config.registry import STRATEGIES
from hivetrain.config.run import RunSettings
from hivetrain.protocol.buffer_layout import BufferLayout
from hivetrain.protocol.commit import Commit, Head
from hivetrain.protocol.manifest import TensorSpec
from hivetrain.protocol.partition import Partition
from hivetrain.strategies.pieces import Piece

Shape = tuple[int, ...]
# A dense round's pieces are the same at every step.
ANY_PARENT = Head(step=0, hash=bytes(32))


def codec_for(settings: RunSettings) -> Codec:
    return STRATEGIES.load(settings.strategy).codec(settings)


def partition_for(settings: RunSettings, shapes: Sequence[Shape], buffers: Sequence[TensorSpec] = ()) -> Partition:
    buffer_layout = BufferLayout(buffers)

    def partition(codec: Codec, values: int, whole: Partition | None) -> Partition:
        return Partition(values, codec.part_values, codec.encoded_size(values), whole, buffer_layout)

    layout = Layout(settings, shapes)
    whole = partition(codec_for(settings.in_dense_rounds), layout.total, None) if settings.flushes_densely else None
    return partition(codec_for(settings), layout.turn_values if settings.takes_turns else layout.total, whole)


def part_sizes(commit: Commit, partition: Partition, settings: RunSettings) -> list[int]:
    codec = codec_for(settings.in_dense_rounds if commit.dense else settings)
    sizes = [codec.encoded_size(len(part)) for part in partition.parts_of(commit)]
    sizes += [part.nbytes for part in partition.buffers.parts(commit.buffers)]
    return [record.size or size for record, size in zip(commit.parts, sizes, strict=True)]


class Layout:
    """The trained parameters laid end to end, and the values among them that the run's strategy picks for a round."""

    def __init__(self, settings: RunSettings, shapes: Sequence[Shape]) -> None:
        self.settings = settings
        self.shapes = shapes
        self.sizes = [math.prod(shape) for shape in shapes]
        self.total = sum(self.sizes)
        # The number of values that this process holds. A rank of a sharded peer has only some.
        self.own_total = self.total
        self._strategy = STRATEGIES.load(settings.strategy)
        # If rounds take turns, this is the length of the vector in a round that is not dense.
        self.turn_values: int = self._strategy.turn_values(self)

    def pieces(self, parent: Head, dense: bool) -> Iterator[Piece]:
        """The values that the step after `parent` exchanges. They may leave the end of the round's vector unused."""
        return self._strategy.pieces(self, parent, dense)

    def coder(self, codec: Codec, parts: Sequence[range], parent: Head, dense: bool) -> BatchCoder:
        """Return what turns the values of those pieces into the round's parts, and back."""
        return BatchCoder(codec, parts)

    def between(self, start: int, stop: int) -> Iterator[Piece]:
        """The values from `start` up to `stop`, counted through all the parameters in their order."""
        for index, (first, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(self.sizes)])):
            if (low := max(start, first)) < (high := min(stop, end)):
                yield Piece(index, slice(low - first, high - first), slice(low - start, high - start))
