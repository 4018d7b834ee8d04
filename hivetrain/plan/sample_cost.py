"""How many more samples a recipe needs than one machine does, to reach the same loss.

The constants are rough fits to simulations of small models, which docs/performance.md describes. Each is a share by
which the final loss rises, with Muon and four peers.
"""

import math

from hivetrain.config.run import RunSettings

# The loss falls by this share each time that the samples grow by a factor of e.
_LOSS_PER_E_FOLD = 0.09

_PER_E_FOLD_OF_LOCAL_STEPS = 0.011
# This is divided by the number of outer steps.
_FEW_ROUNDS = 0.25
_CODECS = {"int4": 0.001, "ternary": 0.011}
# For top_k 128 and 10 local steps. It grows nearly in proportion to the local steps for each value that is sent.
_SPARSE, _SPARSE_DENSITY, _SPARSE_POWER = 0.03, 128 / 10, 0.85
_SLICES = 0.04
# If all of the work is late.
_LATE_GRADIENTS, _LATE_PROGRESS, _LATE_SPARSE_PROGRESS = 0.014, 0.04, 0.016
# Other optimizers are taken to be like AdamW, which loses this many times as much.
_WITHOUT_MUON, _LATE_GRADIENTS_WITHOUT_MUON = 2.0, 10.0
_PEERS, _PEERS_POWER = 4, 0.6
# A lone peer has no others to drift from, but still pays for the codec and for a coarse schedule.
_LONE_PEER = 0.25


def extra_loss(
    settings: RunSettings, optimizer: str, peers: int, local_steps: float, rounds: int | None, late_share: float
) -> float:
    """`local_steps` are a peer's in one round, of which `late_share` come before the last round's result."""
    has_muon = optimizer == "muon"
    codec = _CODECS.get(settings.codec_name, 0.0)
    if not settings.steps_locally:
        return codec + late_share * _LATE_GRADIENTS * (1 if has_muon else _LATE_GRADIENTS_WITHOUT_MUON)
    turns = _rounds_between_turns(settings)
    loss = codec + _PER_E_FOLD_OF_LOCAL_STEPS * math.log(max(1.0, local_steps * turns))
    if settings.traits.has_stale_shared_weights:
        loss += _SLICES
    elif rounds is not None:
        loss += _FEW_ROUNDS * turns / rounds
    if settings.traits.is_sparse:
        loss += _SPARSE * (_SPARSE_DENSITY * local_steps / settings.top_k) ** _SPARSE_POWER
    loss += late_share / turns * (_LATE_SPARSE_PROGRESS if settings.traits.is_sparse else _LATE_PROGRESS)
    crowding = (max(peers - 1, _LONE_PEER) / (_PEERS - 1)) ** _PEERS_POWER
    return float(loss * crowding * (1 if has_muon else _WITHOUT_MUON))


def samples_needed(loss: float) -> float:
    """The factor on a run's samples that makes up for that `extra_loss`."""
    return float((1 + loss) ** (1 / _LOSS_PER_E_FOLD))


def _rounds_between_turns(settings: RunSettings) -> float:
    if "slice_fraction" in settings.traits.reads:
        return 1 / settings.slice_fraction
    return settings.fragments if settings.streams else 1
