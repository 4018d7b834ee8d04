"""Codecs, which turn a part of the flat update into bytes and back."""

import functools

from hivetrain.compression.codec import MAX_MAGNITUDE, Codec
from hivetrain.compression.memory import MAX_PART_BYTES
from hivetrain.compression.sparse import SparseCodec
from hivetrain.config.registry import CODECS

__all__ = ["MAX_MAGNITUDE", "MAX_PART_BYTES", "Codec", "SparseCodec", "get_codec"]


def get_codec(name: str) -> Codec:
    return _shared_instance(CODECS.load(name))


@functools.cache
def _shared_instance(kind: type[Codec]) -> Codec:
    return kind()
