import math

import numpy as np
import pytest
import torch

from hivetrain.compression import MAX_PART_BYTES
from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.buffer_layout import BufferLayout, BufferPart, mask_of
from hivetrain.replica.parameters import describe
from hivetrain.strategies.buffer_parts import check_buffers, decode_buffers, encode_buffers, mean_of_buffers


def mean(rows, samples, dtype="float32", **settings):
    part = BufferPart(dtype, ((0, range(len(rows[0]))),))
    payloads = [np.array(row, dtype).view(np.uint8).data for row in rows]
    result = mean_of_buffers(RunSettings(run_id="any", **settings), part, payloads, samples, [1.0] * len(rows))
    check_buffers(part, result.payload)
    return np.frombuffer(result.payload, dtype).tolist(), result.clipped


def test_buffers_of_any_dtype_and_size_come_back_exactly():
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.int8, torch.bool]
    buffers = [(100 * torch.randn(3, 5, dtype=torch.float64)).to(dtype).T for dtype in dtypes]
    buffers += [torch.randn(600_000), torch.tensor(2**62 + 1), torch.zeros(0)]
    layout = BufferLayout([describe("any", buffer) for buffer in buffers])
    parts = layout.parts(layout.union([b"\xff" * 100]))
    payloads = [encode_buffers(part, dict(enumerate(buffers))) for part in parts]
    assert [payload.nbytes for payload in payloads] == [part.nbytes for part in parts]
    assert max(part.nbytes for part in parts) == MAX_PART_BYTES
    decoded = decode_buffers(parts, payloads, [torch.zeros_like(buffer) for buffer in buffers])
    torch.testing.assert_close(decoded, dict(enumerate(buffers[:-1])), rtol=0, atol=0)


def test_a_value_that_overflows_the_runs_dtype_is_not_taken():
    before = [torch.ones(2, dtype=torch.float16)]
    parts = BufferLayout([describe("any", before[0])]).parts(mask_of([0]))
    payloads = [encode_buffers(parts[0], {0: torch.tensor([1e6, 3.0])})]
    assert decode_buffers(parts, payloads, before)[0].tolist() == [1, 3]


@pytest.mark.parametrize("values", [[1.0], [1.0, 2.0, 3.0], [1.0, -math.inf]])
def test_a_part_of_the_wrong_size_or_with_an_infinity_is_refused(values):
    with pytest.raises(ProtocolError, match="part of the buffers"):
        check_buffers(BufferPart("float32", ((0, range(2)),)), np.array(values, "float32").view(np.uint8).data)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_on_which_the_peers_agree_do_not_drift(dtype):
    row = [*np.random.default_rng(0).normal(size=1000).astype(dtype).tolist(), float(np.finfo(dtype).max)]
    assert mean([row] * 3, [7, 11, 13], dtype)[0] == row


def test_a_fast_peer_that_has_moved_much_further_counts_by_its_samples():
    values, clipped = mean([[50.0], [1.0], [1.0]], [1000, 4, 4], clipping="median")
    assert values == pytest.approx([(50 * 1000 + 8) / 1008]) and not clipped


def test_median_clipping_leaves_out_and_names_a_peer_whose_values_are_wild():
    assert mean([[1.0, 2.0], [1e9, 0.0], [3.0, 4.0]], [8, 8, 8], clipping="median") == ([2, 3], (1,))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_two_liars_among_seven_cannot_leave_the_range_of_the_rest_whatever_samples_they_claim(dtype):
    rows = [[value, value] for value in range(1, 6)] + [[-1e9, 1e9]] * 2
    assert all(1 <= value <= 5 for value in mean(rows, [1] * 5 + [1e15] * 2, dtype, clipping="centered")[0])


@pytest.mark.parametrize(("largest", "wild"), [(500.0, ()), (1e9, (1,))])
def test_the_default_guard_leaves_out_only_values_that_are_plainly_broken(largest, wild):
    assert mean([[1.0, 2.0], [largest, 0.0], [3.0, 4.0]], [8, 8, 8], clipping="extreme")[1] == wild
