"""The codec of the `sparse` strategy: the largest few values of each chunk, and their positions.

A payload is a header (the number of entries, the Rice shift, the bits in a code), a table with a row for each chunk,
the entries' codes as planes, and their positions. A zero is never an entry.

| | Entries a chunk | Code | A row of the table | A value |
| A contribution | `top_k` | 2 bits | four bf16 levels | its level |
| A mean | `mean_top_k` | 6 bits | an fp32 scale | (code - 31.5) times the scale |
"""

import struct
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from hivetrain.compression import rice
from hivetrain.compression.bits import pack_planes, plane_bytes, unpack_planes
from hivetrain.compression.codec import MAX_MAGNITUDE, MIN_SCALE, Codec, Inputs, all_within, out_of_range
from hivetrain.compression.memory import CPU, MAX_PART_BYTES, arrays_on_host, joined_on_host, to_device
from hivetrain.compression.selection import CHUNK_VALUES, as_chunks, largest_columns
from hivetrain.errors import ProtocolError

_HEADER = struct.Struct("<IHH")
_COARSE, _FINE = 2, 6
_ROW_BYTES = {_COARSE: 8, _FINE: 4}
_MIDDLE_CODE = (2**_FINE - 1) / 2
_MAX_SCALE = float(np.float32(MAX_MAGNITUDE / _MIDDLE_CODE * (1 - 2**-22)))
# A position is divided by its senders' weight, so no weight may round to zero.
_MIN_FRACTION = 1e-9
_MOST_CHUNKS = 1024
_CHUNK_BITS = CHUNK_VALUES.bit_length() - 1


class SparseCodec(Codec):
    def __init__(self, top_k: int, mean_top_k: int) -> None:
        self._most_entries = {_COARSE: top_k, _FINE: mean_top_k}
        chunks = min(_MOST_CHUNKS, MAX_PART_BYTES // self.encoded_size(CHUNK_VALUES))
        self.part_values = chunks * CHUNK_VALUES

    def encoded_size(self, count: int) -> int:
        return max(self._most_bytes(count, bits) for bits in _ROW_BYTES)

    def _most_bytes(self, count: int, bits: int) -> int:
        entries = min(count, _chunks(count) * self._most_entries[bits])
        return _positions_start(count, entries, bits) + rice.most_bytes(entries, count)

    def encode(self, values: torch.Tensor) -> memoryview:
        return self.encode_parts(values, [values.numel()])[0]

    @torch.inference_mode()
    def encode_parts(self, values: torch.Tensor, counts: Sequence[int]) -> list[memoryview]:
        if any(count % CHUNK_VALUES for count in counts[:-1]):
            return super().encode_parts(values, counts)
        columns, kept = _largest(values, self._most_entries[_COARSE])
        codes, levels = _four_levels(kept)
        return _pack(columns, kept, codes, _COARSE, levels.bfloat16(), counts)

    def load(self, payloads: Sequence[memoryview], count: int, device: torch.device = CPU) -> Inputs:
        most_entries = min(self._most_entries[_FINE], len(payloads) * self._most_entries[_COARSE])
        return _SparseInputs(payloads, count, [self.entries(each, count, device) for each in payloads], most_entries)

    def check(self, payload: memoryview, count: int) -> None:
        self._check(payload, count, (_COARSE,))

    def check_mean(self, payload: memoryview, count: int) -> None:
        self._check(payload, count, (_COARSE, _FINE))

    @torch.inference_mode()
    def _check(self, payload: memoryview, count: int, allowed_bits: tuple[int, ...]) -> None:
        entries, shift, bits = _HEADER.unpack_from(payload) if payload.nbytes >= _HEADER.size else (0, 0, 0)
        if (
            bits not in allowed_bits
            or entries > _chunks(count) * self._most_entries[bits]
            or not _positions_start(count, entries, bits) <= payload.nbytes <= self._most_bytes(count, bits)
        ):
            raise ProtocolError(f"A sparse part of {count} values has a wrong header or size ({payload.nbytes} bytes).")
        encoded = to_device(payload, CPU)
        limits = (-MAX_MAGNITUDE, MAX_MAGNITUDE) if bits == _COARSE else (MIN_SCALE, _MAX_SCALE)
        if count and not all_within(_table(encoded, count, bits), *limits):
            raise out_of_range()
        if rice.checked_span(encoded[_positions_start(count, entries, bits) :].numpy(), shift, entries) > count:
            raise ProtocolError(f"A sparse part of {count} values has an entry past its end.")

    @torch.inference_mode()
    def decode(self, payload: memoryview, out: torch.Tensor) -> None:
        out.zero_().index_copy_(0, *self.entries(payload, out.numel(), out.device))

    @torch.inference_mode()
    def entries(self, payload: memoryview, count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """A checked payload's positions and values."""
        entries, shift, bits = _HEADER.unpack_from(payload)
        encoded, boundary = to_device(payload, device), _positions_start(count, entries, bits)
        positions = rice.unpack_positions(encoded[boundary:], shift, entries)
        codes = unpack_planes(encoded[_positions_start(count, 0, bits) : boundary], bits, entries)
        table, chunks = _table(encoded, count, bits), positions >> _CHUNK_BITS
        if bits == _COARSE:
            return positions, table.index_select(0, chunks.mul_(2**_COARSE).add_(codes))
        return positions, codes.float().sub_(_MIDDLE_CODE).mul_(table.index_select(0, chunks))


class _SparseInputs(Inputs):
    def __init__(
        self,
        payloads: Sequence[memoryview],
        count: int,
        entries: list[tuple[torch.Tensor, torch.Tensor]],
        most_entries: int,
    ) -> None:
        super().__init__(payloads, count)
        self._entries, self._most_entries = entries, most_entries

    def norms(self) -> list[float]:
        norms = [torch.linalg.vector_norm(values, dtype=torch.float64) for _, values in self._entries]
        return torch.stack(norms).tolist()

    def side_by_side(self) -> Iterator[torch.Tensor]:
        yield torch.stack([values.new_zeros(self._count).index_copy_(0, at, values) for at, values in self._entries])

    def _blend(self, fractions: list[float], scales: Sequence[float]) -> memoryview:
        """Each position's mean is over the peers that sent it. The positions with the largest sums are kept."""
        sums, senders = self._entries[0][1].new_zeros(2, _chunks(self._count) * CHUNK_VALUES)
        for (positions, values), fraction, scale in zip(self._entries, fractions, scales, strict=True):
            share = max(fraction, _MIN_FRACTION)
            sums.index_add_(0, positions, values * (share * scale))
            senders.index_add_(0, positions, torch.full_like(values, share))
        columns, kept = _largest(sums, self._most_entries)
        kept /= senders.view(-1, CHUNK_VALUES).gather(1, columns.long()).clamp_(min=_MIN_FRACTION)
        steps = (kept.abs().amax(1, keepdim=True) / _MIDDLE_CODE).clamp_(MIN_SCALE, _MAX_SCALE)
        codes = (kept / steps).add_(_MIDDLE_CODE).round_().clamp_(0, 2**_FINE - 1)
        return _pack(columns, kept, codes, _FINE, steps, [self._count])[0]


def _chunks(count: int) -> int:
    return -(-count // CHUNK_VALUES)


def _positions_start(count: int, entries: int, bits: int) -> int:
    return _HEADER.size + _chunks(count) * _ROW_BYTES[bits] + bits * plane_bytes(entries)


def _table(encoded: torch.Tensor, count: int, bits: int) -> torch.Tensor:
    table = encoded[_HEADER.size : _positions_start(count, 0, bits)]
    return table.view(torch.bfloat16 if bits == _COARSE else torch.float32).float()


def _largest(values: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the columns and the values of each chunk's `k` largest magnitudes, with a row for each chunk."""
    matrices = as_chunks(values)
    columns = [largest_columns(rows, k) for rows in matrices]
    kept = [rows.gather(1, chosen.long()) for rows, chosen in zip(matrices, columns, strict=True)]
    return (columns[0], kept[0]) if len(kept) == 1 else (torch.cat(columns), torch.cat(kept))


def _four_levels(kept: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the 2-bit codes and each row's levels. A level is the mean of the small or large values of one sign."""
    signs, sizes = kept.sign(), kept.abs()
    mean_sizes = sizes.sum(1, keepdim=True) / signs.abs().sum(1, keepdim=True).clamp_(min=1)
    large = sizes.sub_(mean_sizes).sign_().relu_()
    positive = signs.relu()
    codes, levels = large.add(positive, alpha=2), []
    for of_one_sign in (signs.neg_().relu_(), positive):
        large_members = of_one_sign * large
        for members in (of_one_sign.sub_(large_members), large_members):
            count = members.sum(1).clamp_(min=1)
            levels.append(members.mul_(kept).sum(1) / count)
    return codes, torch.stack(levels, dim=1)


def _pack(
    columns: torch.Tensor,
    kept: torch.Tensor,
    codes: torch.Tensor,
    bits: int,
    table: torch.Tensor,
    counts: Sequence[int],
) -> list[memoryview]:
    """Make a payload of each part's rows. The host packs the bits, since that needs sizes that the values decide."""
    # numpy has no bf16, so the table travels as integers of the same width.
    raw_table = table.view(torch.int16 if bits == _COARSE else torch.int32)
    matrices = arrays_on_host([raw_table, columns, codes.to(torch.uint8), kept.bool()])
    edges = np.cumsum([_chunks(count) for count in counts[:-1]], dtype=int)
    parts = zip(counts, *(np.split(matrix, edges) for matrix in matrices), strict=True)
    return [_payload(bits, *part) for part in parts]


def _payload(
    bits: int, count: int, table: np.ndarray, columns: np.ndarray, codes: np.ndarray, is_entry: np.ndarray
) -> memoryview:
    positions = (columns + np.arange(len(columns), dtype=np.int32)[:, None] * CHUNK_VALUES).ravel()
    codes = codes.ravel()
    if not is_entry.all():
        present = np.flatnonzero(is_entry)
        positions, codes = positions.take(present), codes.take(present)
    shift, packed = rice.pack_positions(positions, count)
    header = memoryview(_HEADER.pack(len(positions), shift, bits))
    return joined_on_host([header, table.ravel().data, pack_planes(codes, bits).data, packed.data])
