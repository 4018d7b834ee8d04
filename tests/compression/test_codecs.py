import contextlib
import math
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hivetrain.compression import MAX_MAGNITUDE, get_codec
from hivetrain.compression.codec import MOST_PART_VALUES
from hivetrain.errors import ConfigError, ProtocolError

ERRORS = {"none": 0.0, "fp16": 3e-4, "bf16": 3e-3, "int8": 1e-2, "int4": 0.13, "ternary": 0.55}
every_codec = pytest.mark.parametrize("name", ERRORS)
pytestmark = pytest.mark.filterwarnings("error")


def normal(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def block_scaled(count):
    scales = torch.rand(count // 4096, 1, generator=torch.Generator().manual_seed(1)) ** 4
    return (normal(count).view(-1, 4096) * scales).flatten()


def decoded(codec, payload, count, device="cpu"):
    codec.check(payload, count)
    out = torch.full((count,), math.nan, device=device)
    codec.decode(payload, out)
    return out.cpu()


def round_trip(codec, values):
    return decoded(codec, codec.encode(values), len(values))


def is_near(actual, expected, relative):
    return (actual.double() - expected).norm() <= relative * expected.double().norm()


def packed(layout, *fields):
    return memoryview(bytearray(struct.pack("<" + layout, *fields)))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ConfigError, match="none, fp16, bf16, int8"):
        get_codec("zip")


@every_codec
@pytest.mark.parametrize("count", [0, 1, 127, 128, 129, 2049, 2**19, 2**20 + 77])
def test_any_count_round_trips(name, count):
    codec, values = get_codec(name), normal(count + 1)[1:]
    payload = codec.encode(values)
    assert torch.equal(values, normal(count + 1)[1:])
    assert len(payload) == codec.encoded_size(count) and payload.format == "B" and not payload.readonly
    assert is_near(decoded(codec, payload, count), values, ERRORS[name])


@every_codec
def test_a_full_part_nearly_fills_a_megabyte(name):
    codec = get_codec(name)
    assert 0.99 * 2**20 < codec.encoded_size(codec.part_values) <= 2**20 or codec.part_values == MOST_PART_VALUES


@every_codec
def test_a_payload_owns_its_memory(name):
    codec, values = get_codec(name), normal(1000)
    payload = codec.encode(values)
    before = bytes(payload)
    codec.encode(values.zero_())
    codec.mean([payload, codec.encode(values)], [1, 1], 1000)
    assert bytes(payload) == before


@every_codec
def test_a_full_parts_memory_is_reused_only_after_its_last_view_is_gone(name):
    codec = get_codec(name)
    ones, zeros = torch.ones(codec.part_values), torch.zeros(codec.part_values)
    tail = torch.frombuffer(codec.encode(ones)[-8:], dtype=torch.uint8)
    before, address = tail.clone(), tail.data_ptr()
    other = codec.encode(zeros)
    assert torch.equal(tail, before) and not decoded(codec, other, len(zeros)).any()
    del tail
    assert torch.frombuffer(codec.encode(zeros)[-8:], dtype=torch.uint8).data_ptr() == address


@every_codec
@pytest.mark.parametrize("scale", [1e-25, 1e-8, 1.0, 1e15])
def test_the_error_is_small_at_every_scale(name, scale):
    values = block_scaled(2**18) * scale
    assert is_near(round_trip(get_codec(name), values), values, ERRORS[name])


@every_codec
def test_a_large_parameter_spoils_few_of_its_neighbours_values(name):
    values = torch.cat([normal(100), normal(1000, seed=1) * 1e-6])
    spoilt = 256 if name == "ternary" else 128
    assert is_near(round_trip(get_codec(name), values)[spoilt:], values[spoilt:], ERRORS[name])


@every_codec
def test_zeros_stay_zero_and_denormals_stay_finite(name):
    values = torch.cat([torch.zeros(4096), normal(4096) * 1e-42, normal(4096).relu()])
    result = round_trip(get_codec(name), values)
    assert not result[values == 0].any()
    assert result[4096:8192].abs().max() < 1e-38


def test_int4_packs_two_codes_to_a_byte():
    assert get_codec("int4").encode(torch.tensor([14.0, -2.9, 4.2])) == packed("f2B", 2.0, 0xF7, 0x02)


def test_ternary_packs_five_codes_to_a_byte():
    payload = get_codec("ternary").encode(torch.tensor([2.0, -2, 0, 0, 2, -2]))
    assert payload == packed("f2B", 2.0, 2 + 0 * 3 + 1 * 9 + 1 * 27 + 2 * 81, 0 + 3 + 9 + 27 + 81)
    assert get_codec("ternary").encoded_size(256_000) == 256_000 * 1.75 / 8


def test_a_ternary_mean_goes_as_far_as_the_true_mean():
    codec, inputs = get_codec("ternary"), [normal(2**16) + normal(2**16, seed) for seed in range(1, 5)]
    mean, true = decoded(codec, codec.mean(list(map(codec.encode, inputs)), [1] * 4, 2**16), 2**16), sum(inputs) / 4
    assert float(mean @ true / (true @ true)) == pytest.approx(1, abs=0.03)


def test_int8_rounds_to_the_nearest_code():
    values = torch.tensor([127, -127, 0.49, 0.51, -0.49, -0.51, 126.6, -1.5])
    assert round_trip(get_codec("int8"), values).tolist() == [127, -127, 0, 1, 0, -1, 127, -2]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("none", [1.5, -2.0], packed("2f", 1.5, -2.0)),
        ("bf16", [1.5, -2.0], packed("2H", 0x3FC0, 0xC000)),
        ("fp16", [131008.0] * 2048 + [-32752.0], packed("2f2049e", 2.0, 0.5, *[65504.0] * 2048, -65504.0)),
        ("int8", [254.0] * 128 + [-63.5, 1.0], packed("2f130b", 2.0, 0.5, *[127] * 128, -127, 2)),
    ],
)
def test_the_wire_format(name, values, expected):
    assert get_codec(name).encode(torch.tensor(values)) == expected
    assert decoded(get_codec(name), expected, len(values)).tolist() == values


@every_codec
@pytest.mark.parametrize("count", [0, 295, 302])
def test_a_payload_of_the_wrong_size_is_refused(name, count):
    with pytest.raises(ProtocolError, match="bytes"):
        get_codec(name).check(get_codec(name).encode(normal(300)), count)


@every_codec
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1.1e16, -3e38])
@pytest.mark.parametrize("index", [0, 2500, 4999])
def test_a_poisoned_value_is_refused(name, poison, index):
    codec, values = get_codec(name), normal(5000)
    values[index] = poison
    with pytest.raises(ProtocolError, match="non-finite"):
        codec.check(codec.encode(values), 5000)


@pytest.mark.parametrize(
    ("name", "payload"),
    [
        ("int8", packed("fb", MAX_MAGNITUDE / 127.5, -128)),
        ("int8", packed("fb", -1e30, 1)),
        ("int8", packed("fb", math.inf, 0)),
        ("int8", packed("fb", 1e-40, 1)),
        ("fp16", packed("fe", 1.0, math.nan)),
        ("fp16", packed("fe", 1.0, -math.inf)),
        ("fp16", packed("fe", 1e12, 60000.0)),
    ],
)
def test_a_payload_that_no_encoder_writes_is_refused(name, payload):
    with pytest.raises(ProtocolError):
        get_codec(name).check(payload, 1)


@every_codec
@pytest.mark.parametrize("count", [0, 5, 2**19 + 2049])
def test_the_mean_is_weighted_and_rounded_once(name, count):
    codec, weights = get_codec(name), [3.0, 0.0, 16.0, 1.0]
    payloads = [codec.encode(normal(count, seed) * (seed + 1)) for seed in range(4)]
    exact = sum(decoded(codec, part, count).double() * weight for part, weight in zip(payloads, weights, strict=True))
    mean = decoded(codec, codec.mean(payloads, weights, count), count)
    assert is_near(mean, exact / 20, ERRORS[name] + 2e-7)


@every_codec
def test_the_mean_of_one_payload_is_that_payload(name):
    payload = get_codec(name).encode(normal(10))
    assert get_codec(name).mean([payload], [2.0], 10) is payload


@pytest.mark.parametrize("weights", [[0, 0], [2, -1], [1, math.nan], [1, math.inf], [1]])
def test_the_mean_needs_usable_weights(weights):
    payload = get_codec("int8").encode(normal(10))
    with pytest.raises(ValueError, match="weight"):
        get_codec("int8").mean([payload, payload], weights, 10)


@pytest.mark.parametrize(
    ("name", "layout", "codes"), [("none", "I", []), ("bf16", "H", []), ("fp16", "Ie", [65504]), ("int8", "Ib", [-128])]
)
def test_the_mean_of_the_largest_accepted_payloads_is_accepted(name, layout, codes):
    codec = get_codec(name)
    # Positive floats sort as their bits do, so the largest accepted value or scale is found a bit at a time.
    bits = 0x4000 if layout == "H" else 0x4000_0000
    for position in reversed(range(bits.bit_length() - 1)):
        with contextlib.suppress(ProtocolError):
            codec.check(packed(layout, bits | 1 << position, *codes), 1)
            bits |= 1 << position
    largest = packed(layout, bits, *codes)
    value = decoded(codec, largest, 1).item()
    assert 0.99 * MAX_MAGNITUDE < abs(value) <= MAX_MAGNITUDE
    for peers in range(2, 30):
        mean = codec.mean([largest] * peers, list(range(1, peers + 1)), 1)
        assert decoded(codec, mean, 1).item() == pytest.approx(value, rel=1e-5)


@every_codec
def test_threads_share_a_codec(name):
    codec = get_codec(name)
    inputs = [normal(codec.part_values, seed) for seed in range(8)]

    def reduced(values):
        return bytes(codec.mean([codec.encode(values), codec.encode(inputs[0])], [1, 2], len(values)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reduced, inputs)) == list(map(reduced, inputs))


@every_codec
def test_the_callers_torch_modes_change_nothing(name):
    codec, values = get_codec(name), normal(1000)
    payload = codec.encode(values)
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        assert codec.encode(values.requires_grad_()) == payload
        mean = codec.mean([payload, payload], [1, 3], 1000)
    assert mean == codec.mean([payload, payload], [1, 3], 1000)


@every_codec
@pytest.mark.parametrize("count", [1, 128, 2049, 2**18, 2**19 + 77])
def test_payloads_side_by_side_are_their_decoded_values_a_few_at_a_time(name, count):
    codec = get_codec(name)
    payloads = [codec.encode(normal(count, seed)) for seed in range(3)]
    runs = []
    for rows in codec.load(payloads, count).side_by_side():
        runs.append(rows.clone())
        rows.zero_()
    assert torch.equal(torch.cat(runs, dim=1), torch.stack([decoded(codec, each, count) for each in payloads]))
    assert max(rows.numel() for rows in runs) <= 2**19


def test_other_cpu_kernels_decode_the_same_bits(tmp_path):
    script = """
import pathlib, sys, torch
from hivetrain.compression import get_codec
for path in pathlib.Path(sys.argv[1]).iterdir():
    out = torch.empty(40_001)
    get_codec(path.name).decode(memoryview(bytearray(path.read_bytes())), out)
    path.write_bytes(out.numpy().tobytes())
"""
    values, expected = normal(40_001) * torch.logspace(-44, 15, 40_001), {}
    for name in ERRORS:
        (tmp_path / name).write_bytes(get_codec(name).encode(values))
        expected[name] = round_trip(get_codec(name), values).numpy().tobytes()
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True, timeout=100)
    assert {name: (tmp_path / name).read_bytes() for name in ERRORS} == expected


@pytest.mark.cuda
@every_codec
@pytest.mark.parametrize("count", [1, 2**20 + 77])
def test_a_gpu_encodes_into_pinned_memory_on_the_current_stream(name, count):
    codec, values = get_codec(name), normal(count)
    with torch.cuda.stream(torch.cuda.Stream()):
        payload = codec.encode(values.cuda() * 2)
    assert torch.frombuffer(payload, dtype=torch.uint8).is_pinned()
    assert is_near(decoded(codec, payload, count), values * 2, ERRORS[name])


@pytest.mark.cuda
@every_codec
def test_a_gpu_decodes_the_same_bits(name):
    codec, count = get_codec(name), 2**20 + 77
    payload = codec.encode(normal(count) * torch.logspace(-44, 15, count))
    on_gpu, on_cpu = (decoded(codec, payload, count, device).view(torch.int32) for device in ("cuda", "cpu"))
    assert torch.equal(on_gpu, on_cpu)
