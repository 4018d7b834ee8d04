"""Codecs, which turn a part of the flat update into bytes and back."""

import functools

from hivetrain.compression.batches import batches_of, decode_batches, encode_batches, span_of
from hivetrain.compression.codec import MAX_MAGNITUDE, Codec, Inputs
from hivetrain.compression.memory import CPU, MAX_PART_BYTES, moved
from hivetrain.compression.sparse import SparseCodec
from hivetrain.config.registry import CODECS

__all__ = [
    "CPU",
    "MAX_MAGNITUDE",
    "MAX_PART_BYTES",
    "Codec",
    "Inputs",
    "SparseCodec",
    "batches_of",
    "decode_batches",
    "encode_batches",
    "get_codec",
    "moved",
    "span_of",
]


def get_codec(name: str) -> Codec:
    return _shared_instance(CODECS.load(name))


@functools.cache
def _shared_instance(kind: type[Codec]) -> Codec:
    return kind()
