"""Where a trainer keeps its extra copies of the weights: on its card, or on the host."""

from collections.abc import Sequence

import torch

# Besides the weights, any trainer's card holds their gradients and Adam's two moments.
_USUAL_COPIES = 3
# The rest of the card is left for activations.
LARGEST_CARD_SHARE = 0.5
# The mean gradient would cross to the host at every micro-batch, so it stays until hardly a sample would fit.
LARGEST_CARD_SHARE_WITH_MEAN = 0.85
# Smaller copies, such as an adapter's, would free too little to be worth moving.
LEAST_SHARE_TO_MOVE = 0.01


def fits_on_card(state_bytes: int, card_bytes: int, steps_locally: bool) -> bool:
    """Whether a strategy's copies stay on a card, given the size of the state with them."""
    return state_bytes <= (LARGEST_CARD_SHARE if steps_locally else LARGEST_CARD_SHARE_WITH_MEAN) * card_bytes


def keeps_copies_on_host(trained: Sequence[torch.Tensor], copies: int, moments: int = 0) -> bool:
    """Copies on the host cost a transfer in each round, so they go there only if the card is short of room.

    `moments` is the bytes of the optimizer's state that are on the card already.
    """
    return _is_short_of_room(trained, copies, moments, steps_locally=True)


def keeps_mean_on_host(trained: Sequence[torch.Tensor], moments: int = 0) -> bool:
    return _is_short_of_room(trained, 1, moments, steps_locally=False)


def _is_short_of_room(trained: Sequence[torch.Tensor], copies: int, moments: int, steps_locally: bool) -> bool:
    if (device := trained[0].device).type != "cuda":
        return False
    each = 4 * sum(map(torch.numel, trained))
    state_bytes = torch.cuda.memory_allocated(device) - moments + each * (_USUAL_COPIES + copies)
    card_bytes = torch.cuda.get_device_properties(device).total_memory
    return each * copies >= LEAST_SHARE_TO_MOVE * card_bytes and not fits_on_card(
        state_bytes, card_bytes, steps_locally
    )


def bytes_on_card(optimizer: torch.optim.Optimizer) -> int:
    values = (value for entries in optimizer.state.values() if isinstance(entries, dict) for value in entries.values())
    return sum(each.numel() * each.itemsize for each in values if isinstance(each, torch.Tensor) and each.is_cuda)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def are_equal(some: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    return all(torch.equal(one, other.to(one.device)) for one, other in zip(some, others, strict=True))
