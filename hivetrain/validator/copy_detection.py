"""Finds contributions to one part that are far more alike than the rest. Which of two is the copy, it cannot tell."""

import random
from collections.abc import Mapping

import torch

from hivetrain.compression import Codec, SparseCodec
from hivetrain.protocol.wire import Payload

_VALUES_COMPARED = 32768
# Early in a run honest updates are much alike too, so a pair must also stand out from the others.
_LEAST_LIKENESS, _LEAST_AMONG_FEW = 0.4, 0.99
_FEWEST_TO_STAND_OUT_AMONG = 4


@torch.inference_mode()
def find_twins(codec: Codec, payloads: Mapping[str, Payload], count: int) -> dict[str, str]:
    """Map each peer to another whose payload is nearly the same. The payloads must already be checked.

    Likeness is the cosine of their values or, if they are sparse, of the positions that they hold.
    """
    if len(peers := list(payloads)) < 2:
        return {}
    start = random.SystemRandom().randrange(max(1, count - _VALUES_COMPARED))
    is_sparse = isinstance(codec, SparseCodec)
    whole = torch.empty(count, dtype=torch.float32, device="cpu")
    rows = whole.new_empty(len(peers), min(count, _VALUES_COMPARED))
    for row, payload in zip(rows, payloads.values(), strict=True):
        codec.decode(payload, whole)
        window = whole[start : start + len(row)]
        row.copy_(window != 0 if is_sparse else window / window.abs().max().clamp(min=1e-30))
    rows = torch.nn.functional.normalize(rows)
    likeness = (rows @ rows.T).fill_diagonal_(torch.nan)
    least = _LEAST_AMONG_FEW
    if len(peers) >= _FEWEST_TO_STAND_OUT_AMONG:
        least = max(_LEAST_LIKENESS, 1 - (1 - float(likeness.nanmedian())) / (4 if is_sparse else 8))
    nearest = likeness.nan_to_num_(-1).max(dim=1)
    pairs = zip(peers, nearest.values.tolist(), nearest.indices.tolist(), strict=True)
    return {peer: peers[other] for peer, value, other in pairs if value >= least}
