"""Writes and opens safetensors files a piece at a time. The library would first bring every tensor to the host."""

import json
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from hivetrain.errors import CheckpointError
from hivetrain.replica.stored_tensors import AnyTensor, StoredTensor, TensorFile

_HEADER_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def save_tensors(tensors: Mapping[str, AnyTensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """The tensors may be on any device, have any strides, and share memory. Only its owner can read the file."""
    # With the widest dtypes first, every tensor is aligned for a reader that maps the file.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _DTYPE_NAMES:
            raise CheckpointError(f"{name} cannot be saved, since it is of {tensor.dtype}; give it another dtype")
        offsets = [end, end := end + tensor.nbytes]
        shape = list(tensor.shape)
        if tensor.dtype == torch.float4_e2m1fn_x2:
            # The file counts 4-bit values, and torch counts pairs of them.
            shape[-1] *= 2
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as opened:
        file = TensorFile(opened)
        file.write(0, memoryview(_HEADER_LENGTH.pack(len(text)) + text))
        file.write_tensors(_HEADER_LENGTH.size + len(text), [tensors[name] for name in names])


def open_tensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Return a file's tensors, which can still be read if it is deleted, and its metadata."""
    # The library checks the header against the file, and raises SafetensorError.
    with safe_open(path, "np"):
        file = TensorFile(opened := path.open("rb", buffering=0))
    (length,) = _HEADER_LENGTH.unpack(opened.read(_HEADER_LENGTH.size))
    header, start = json.loads(opened.read(length)), _HEADER_LENGTH.size + length
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{path} holds a tensor of {entry['dtype']}, which is unknown; upgrade hivetrain")
        if entry["dtype"] == "F4":
            entry["shape"][-1] //= 2
        tensors[name] = StoredTensor(
            file, start + entry["data_offsets"][0], _DTYPES[entry["dtype"]], (*entry["shape"],)
        )
    return tensors, metadata
