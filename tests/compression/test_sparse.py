import math
import struct

import numpy as np
import pytest
import torch

from hivetrain.compression import MAX_MAGNITUDE, MAX_PART_BYTES, SparseCodec, rice
from hivetrain.compression.bits import pack_planes, sum_of_planes, unpack_planes
from hivetrain.compression.selection import largest_columns
from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.strategies import codec_for
from tests.support.fuzzing import with_one_bit_flipped

CODEC = codec_for(RunSettings(run_id="test", strategy="sparse"))
pytestmark = pytest.mark.filterwarnings("error")


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def decoded(payload, count, codec=CODEC):
    codec.check_mean(payload, count)
    codec.decode(payload, values := torch.full((count,), math.nan))
    return values


@pytest.mark.parametrize("k", [1, 7, 128, 500, 1024, 4096])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_largest_are_chosen_however_they_cluster(k, device):
    rows = normal(35, 4096)
    rows[0, ::256] *= 1000
    rows[1, :200] *= 1000
    rows[2], rows[3] = 0, 1
    columns = largest_columns(rows.to(device), k).cpu().long()
    assert (columns.diff() > 0).all()
    smallest_kept = rows.abs().gather(1, columns).amin(1)
    assert (rows.abs().scatter(1, columns, 0).amax(1) <= smallest_kept * (1 + 2**-11)).all()


@pytest.mark.parametrize("width", [0, 1, 6, 8, 9, 22])
@pytest.mark.parametrize("count", [0, 1, 8, 77])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_planes_round_trip_and_add_up_whatever_their_padding(width, count, device):
    numbers = torch.randint(2**width, (count,), dtype=torch.int32)
    packed = pack_planes(numbers.numpy(), width)
    assert unpack_planes(torch.from_numpy(packed).to(device), width, count).tolist() == numbers.tolist()
    packed.reshape(width, -(-count // 8))[:, -1:] |= 0xFF << (count - 1) % 8 + 1 & 0xFF
    assert sum_of_planes(packed, width, count) == numbers.sum()


def test_the_form_of_a_contribution():
    values = torch.zeros(40)
    values[[2, 3, 20, 39]] = torch.tensor([1.0, -4.0, 5.0, 2.0])
    levels = torch.tensor([0, -4, 1.5, 5]).bfloat16().view(torch.uint8).numpy().tobytes()
    # Codes 2, 1, 3, 2. Gaps 2, 0, 16, 18: low halves 2, 0, 0, 2, and high ones 0, 0, 4, 4.
    expected = struct.pack("<IHH", 4, 2, 2) + levels + bytes([0b0110, 0b1101, 0, 0b1001, 0b1000011, 0b1000])
    assert bytes(CODEC.encode(values)) == expected


@pytest.mark.parametrize("top_k", [1, 128, 4096])
@pytest.mark.parametrize("count", [0, 1, 4095, 4097, 50_000])
def test_any_count_round_trips_within_the_stated_size(top_k, count):
    codec = codec_for(RunSettings(run_id="test", strategy="sparse", top_k=top_k))
    values = normal(count)
    payloads = [codec.encode(each) for each in (values, values.flip(0), values.sort().values, torch.zeros(count))]
    for payload in (*payloads, codec.mean(payloads * 3, [1] * 12, count)):
        assert len(payload) <= codec.encoded_size(count)
        decoded(payload, count, codec)
    sent = decoded(payloads[0], count, codec)
    assert sent.count_nonzero() == sum(min(top_k, len(chunk)) for chunk in values.split(4096))
    assert torch.equal(sent.sign()[sent != 0], values.sign()[sent != 0])
    assert not decoded(payloads[-1], count, codec).any()
    assert codec.encoded_size(codec.part_values) <= MAX_PART_BYTES


def test_a_kept_value_costs_about_nine_bits():
    assert 8 * len(CODEC.encode(normal(2**20))) / (2**20 / 32) < 9.1


def test_the_download_stops_growing_with_the_peers():
    count = 2**16
    payloads = [CODEC.encode(normal(count, seed=seed)) for seed in range(64)]
    few, many = (len(CODEC.mean(payloads[:peers], [1] * peers, count)) for peers in (4, 64))
    assert many < 2.5 * few


@pytest.mark.parametrize("poison", [math.nan, math.inf, -3e38])
def test_a_value_that_is_not_finite_or_is_huge_is_refused(poison):
    values = normal(5000)
    values[4500] = poison
    with pytest.raises(ProtocolError, match="non-finite or out of range"):
        CODEC.check(CODEC.encode(values), 5000)


def test_a_contributor_cannot_send_more_than_its_share():
    values = normal(8192)
    mean = CODEC.mean([CODEC.encode(values), CODEC.encode(values.flip(0))], [1, 1], 8192)
    for payload in (mean, SparseCodec(129, 1024).encode(values)):
        with pytest.raises(ProtocolError, match="wrong header or size"):
            CODEC.check(payload, 8192)


def test_positions_past_the_end_or_with_bytes_to_spare_are_refused():
    values = torch.zeros(100)
    values[99] = 1
    with pytest.raises(ProtocolError, match="past its end"):
        CODEC.check(CODEC.encode(values), 99)
    shift, packed = rice.pack_positions(np.array([3, 9], np.int32), 10)
    assert rice.checked_span(packed, shift, 2) == 10
    with pytest.raises(ProtocolError, match="malformed"):
        rice.checked_span(np.pad(packed, (0, 1)), shift, 2)


@pytest.mark.parametrize("weights", [(1, 1), (5e-324, 1e15)])
@pytest.mark.parametrize("scale", [1e-44, 1, 3e15])
def test_damaged_bytes_are_refused_or_average_to_a_part_that_is_accepted(weights, scale):
    codec, count = SparseCodec(4, 32), 4100
    honest = codec.encode(normal(count).clamp(-3, 3) * scale)
    whole, accepted = bytes(honest), 0
    for data in (*with_one_bit_flipped(whole), *(whole[:end] for end in range(len(whole))), b"\xff" * len(whole)):
        try:
            codec.check(payload := memoryview(bytearray(data)), count)
        except ProtocolError:
            continue
        accepted += 1
        assert decoded(codec.mean([honest, payload], weights, count), count, codec).abs().max() <= MAX_MAGNITUDE
    assert 0 < accepted < 8 * len(whole)


@pytest.mark.cuda
def test_a_gpu_encodes_and_decodes_as_the_cpu_does():
    values = normal(100_000)
    payload = CODEC.encode(values.cuda())
    CODEC.decode(payload, on_gpu := torch.empty(len(values), device="cuda"))
    assert torch.equal(on_gpu.cpu(), decoded(payload, len(values)))
    assert torch.equal(on_gpu.cpu() != 0, decoded(CODEC.encode(values), len(values)) != 0)
