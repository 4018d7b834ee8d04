"""Checks a reducer's result against the signed inputs that it says it came from."""

import torch

from hivetrain.compression import Codec
from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.messages import Plan
from hivetrain.protocol.wire import Payload, digest
from hivetrain.strategies.averaging import defended_mean
from hivetrain.swarm import RetainedPart, is_signed

# The relative error allowed, since another processor may round a few values differently, or keep other sparse entries.
_TOLERANCE = 0.05


class WithheldError(Exception):
    """The reducer did not hand over all its inputs and its result, so the part cannot be checked."""


def is_sound(codec: Codec, payload: Payload, count: int) -> bool:
    try:
        codec.check(payload, count)
    except ProtocolError:
        return False
    return True


def inputs_of(retained: RetainedPart, plan: Plan, part_hash: bytes, absent: tuple[int, ...] | None) -> list[str]:
    """Return the contributors in the part's mean. `absent` comes from the commit, and is None for a doubted part."""
    if retained.result is None or digest(retained.result[1]) != part_hash:
        raise WithheldError
    left_out = retained.result[0].absent if absent is None else absent
    present = [peer for index, peer in enumerate(plan.contributors) if index not in left_out]
    if not present or not retained.inputs.keys() >= set(present):
        raise WithheldError
    return present


def why_forged(
    settings: RunSettings, codec: Codec, plan: Plan, retained: RetainedPart, present: list[str], count: int
) -> str | None:
    assert retained.result is not None
    inputs, result = [retained.inputs[peer] for peer in present], retained.result[1]
    for peer, (contribution, payload) in zip(present, inputs, strict=True):
        if not is_signed(plan, peer, contribution, payload) or not is_sound(codec, payload, count):
            return "as a reducer, it used an input that is not signed, or not finite"
    payloads, weights = [payload for _, payload in inputs], [contribution.weight for contribution, _ in inputs]
    trust = [plan.trust.get(peer, 1.0) for peer in present]
    due = defended_mean(settings, codec, payloads, weights, trust, count).payload
    if due == result:
        return None
    values = torch.empty(2, count, dtype=torch.float32, device="cpu")
    codec.decode(due, values[0])
    codec.decode(result, values[1])
    expected, given = values.double()
    if (given - expected).norm() <= _TOLERANCE * expected.norm():
        return None
    return "as a reducer, it sent a result that is not the mean of its signed inputs"
