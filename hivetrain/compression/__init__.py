"""Codecs, which turn a part of the flat update into bytes and back."""

import torch

from hivetrain.compression.blockwise import Fp16Codec, Int8Codec
from hivetrain.compression.cast import CastCodec
from hivetrain.compression.codec import MAX_MAGNITUDE, Codec
from hivetrain.compression.memory import MAX_PART_BYTES
from hivetrain.compression.nibbles import Int4Codec
from hivetrain.compression.sparse import SparseCodec
from hivetrain.errors import ConfigError

__all__ = ["MAX_MAGNITUDE", "MAX_PART_BYTES", "Codec", "SparseCodec", "get_codec"]

_CODECS: dict[str, Codec] = {
    "none": CastCodec(torch.float32),
    "fp16": Fp16Codec(),
    "bf16": CastCodec(torch.bfloat16),
    "int8": Int8Codec(),
    "int4": Int4Codec(),
}


def get_codec(name: str) -> Codec:
    if name not in _CODECS:
        raise ConfigError(f"There is no compression named {name!r}. Use one of: {', '.join(_CODECS)}.")
    return _CODECS[name]
