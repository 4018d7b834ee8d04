"""Whatever a codec's `check` accepts decodes and averages to finite values, and honest values come back."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hivetrain.compression import MAX_MAGNITUDE, get_codec
from hivetrain.config.registry import CODECS
from hivetrain.errors import ProtocolError
from tests.support.fuzzing import seeded, with_one_bit_flipped

pytestmark = pytest.mark.parametrize("name", CODECS.built_in)

COUNTS = st.integers(1, 8) | st.sampled_from([127, 128, 129, 2047, 2048, 2049, 4100])
SEEDS = st.integers(0, 2**32 - 1)
# The range of a message's weight.
WEIGHTS = st.sampled_from([5e-324, 1e-40, 1.0, 1e15]) | st.floats(1e-3, 1e6)
# Below this a blockwise codec's smallest scale, rather than its codes, limits the precision.
NEGLIGIBLE = 1e-30
ROUNDING = {"int4": 1 / 13, "ternary": 1}


def gradient(count, seed):
    """Values of any size that a peer may send."""
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.uniform(-0.87, 0.87, count) * 10.0 ** rng.choice([-44, -30, -8, 0, 8, 16])).float()


def received(data):
    return memoryview(bytearray(data))


def decoded(codec, payload, count):
    codec.decode(payload, values := torch.full((count,), math.nan))
    assert values.double().abs().max() <= MAX_MAGNITUDE
    return values.double()


def accepted(codec, candidates, count):
    for payload in map(received, candidates):
        try:
            codec.check(payload, count)
        except ProtocolError:
            continue
        yield payload


@seeded(25)
@given(count=COUNTS, seed=SEEDS)
def test_values_come_back_and_no_other_length_is_accepted(name, count, seed):
    codec, values = get_codec(name), gradient(count, seed)
    payload = codec.encode(values)
    codec.check(payload, count)
    assert (decoded(codec, payload, count) - values).abs().max() <= values.abs().max() * ROUNDING.get(
        name, 1 / 200
    ) + NEGLIGIBLE
    whole = bytes(payload)
    assert not list(accepted(codec, [b"", whole[:-1], whole[1:], whole + b"\0", whole * 2], count))
    assert not [other for other in (0, count - 5, count + 5, 2**62) if list(accepted(codec, [whole], other))]


@seeded(25)
@given(count=COUNTS, seed=SEEDS, poison=st.sampled_from([math.nan, math.inf, -math.inf, 1.1e16, -3e38]))
def test_one_non_finite_or_huge_value_anywhere_is_refused(name, count, seed, poison):
    codec, values = get_codec(name), gradient(count, seed)
    values[seed % count] = poison
    with pytest.raises(ProtocolError, match="non-finite or out of range"):
        codec.check(codec.encode(values), count)


@seeded(25)
@given(count=COUNTS, seeds=st.tuples(SEEDS, SEEDS), weights=st.tuples(WEIGHTS, WEIGHTS))
def test_damaged_bytes_are_refused_or_average_to_a_part_that_is_accepted(name, count, seeds, weights):
    codec, rng = get_codec(name), np.random.default_rng(seeds[0])
    honest, other = (codec.encode(gradient(count, seed)) for seed in seeds)
    whole = bytes(other)
    # A blockwise payload begins with a scale, whose every bit matters.
    rescaled = (start + whole[4:] for start in with_one_bit_flipped(whole[:4]))
    patterns = [rng.bytes(len(whole)), *(byte * len(whole) for byte in (b"\0", b"\x7f", b"\x80", b"\xff"))]
    for payload in accepted(codec, [whole, *with_one_bit_flipped(whole, most=12), *rescaled, *patterns], count):
        inputs = torch.stack([decoded(codec, each, count) for each in (honest, payload)])
        mean = codec.mean([honest, payload], weights, count)
        codec.check(mean, count)
        exact = torch.tensor([weight / sum(weights) for weight in weights], dtype=torch.float64) @ inputs
        assert (decoded(codec, mean, count) - exact).abs().max() <= 2 * inputs.abs().max() * ROUNDING.get(
            name, 1 / 200
        ) + NEGLIGIBLE
