"""Codecs, which turn a part of the flat update into bytes and back."""

import functools

from hivetrain.compression.batches import BatchCoder
from hivetrain.compression.codec import MAX_MAGNITUDE, Codec, Inputs
from hivetrain.compression.memory import CPU, MAX_PART_BYTES, moved
from hivetrain.compression.sparse import SparseCodec
from hivetrain.config.registry import CODECS

__all__ = [
    "CPU",
    "MAX_MAGNITUDE",
    "MAX_PART_BYTES",
    "BatchCoder",
    "Codec",
    "Inputs",
    "SparseCodec",
    "get_codec",
    "moved",
]


def get_codec(name: str) -> Codec:
    return _shared_instance(CODECS.load(name))


@functools.cache
def _shared_instance(kind: type[Codec]) -> Codec:
    return kind()
