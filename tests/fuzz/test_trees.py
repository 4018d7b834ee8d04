"""Any JSON gives a ProtocolError, or a tree that can be stored again and shares no tensor."""

import json
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hivetrain.errors import ConfigError, ProtocolError
from hivetrain.replica.state_tree import MAX_DEPTH, flatten, unflatten
from tests.support.fuzzing import seeded, with_one_bit_flipped, with_one_mistake

NUMPY = st.builds(np.uint8, st.integers(0, 255)) | st.builds(np.float16, st.floats(width=16, allow_nan=False))
KEYS = st.integers(-(2**63), 2**63) | st.text(max_size=3) | st.floats(allow_nan=False)
LEAVES = (
    st.none() | st.booleans() | st.floats() | KEYS | st.binary(max_size=4) | NUMPY | st.builds(torch.zeros, st.just(1))
)
TREES = st.recursive(
    LEAVES,
    lambda trees: st.one_of(
        st.lists(trees, max_size=3),
        st.lists(trees, max_size=3).map(tuple),
        st.dictionaries(KEYS, trees, max_size=3),
        st.dictionaries(KEYS, st.integers(), max_size=3).map(Counter),
    ),
    max_leaves=6,
)
KINDS = st.sampled_from(["float", "bytes", "numpy", "tensor", "tuple", "dict", "counter"])
WORDS = st.sampled_from(["nan", "inf", "root", "AA==", "é", "bool", "int8", "uint64", "float16", "object"])
SKELETONS = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda nodes: st.lists(nodes, max_size=2) | st.dictionaries(KINDS, nodes, min_size=1, max_size=1),
    max_leaves=8,
)


def assert_refused_or_storable(skeleton, tensors):
    try:
        tree = unflatten(skeleton, tensors)
    except ProtocolError as error:
        assert str(error).isprintable()
    else:
        again, found = flatten(tree)
        assert len(set(map(id, found.values()))) == len(found) <= len(tensors)
        assert flatten(unflatten(json.loads(json.dumps(again, allow_nan=False)), found))[0] == again


@seeded(60)
@given(TREES)
def test_a_tree_round_trips_and_damage_is_refused_or_storable(tree):
    skeleton, tensors = flatten(tree)
    text = json.dumps(skeleton, allow_nan=False)
    assert repr(unflatten(json.loads(text), tensors)) == repr(tree)
    assert_refused_or_storable([skeleton, skeleton], tensors)
    for damaged in with_one_mistake(skeleton):
        assert_refused_or_storable(damaged, tensors)
    for damaged in with_one_bit_flipped(text.encode(), most=60):
        try:
            parsed = json.loads(damaged)
        except ValueError:
            continue
        assert_refused_or_storable(parsed, tensors)


@seeded(200)
@given(SKELETONS)
def test_noise_is_refused_or_storable(skeleton):
    assert_refused_or_storable(skeleton, {"root": torch.zeros(1)})


@pytest.mark.parametrize(
    "wrap", [lambda node: [node], lambda node: {"tuple": [node]}, lambda node: {"dict": [[0, node]]}]
)
def test_nesting_is_refused_before_the_stack_runs_out(wrap):
    skeleton = None
    for depth in range(1, sys.getrecursionlimit()):
        skeleton = wrap(skeleton)
        if depth in (MAX_DEPTH, MAX_DEPTH + 1):
            assert_refused_or_storable(skeleton, {})
    with pytest.raises(ProtocolError, match="nested"):
        unflatten(skeleton, {})


@pytest.mark.parametrize("key", [sys.hash_info.modulus * 1000, float("nan"), np.float32("nan")])
def test_keys_that_would_clog_a_dict_or_never_be_found_are_refused_at_both_ends(key):
    """Huge integers can be chosen to share one hash, and a dict of them takes quadratic time to build."""
    with pytest.raises(ConfigError, match="key"):
        flatten({key: 0})
    with pytest.raises(ProtocolError, match="key"):
        unflatten({"dict": [[flatten(key)[0], 0]]}, {})
