"""Where a trainer keeps its extra copies of the weights: on its card, or on the host."""

from collections.abc import Sequence

import torch

# Besides the weights, any trainer's card holds their gradients and Adam's two moments.
_USUAL_COPIES = 3
# The rest of the card is left for activations.
LARGEST_CARD_SHARE = 0.5
# The mean gradient would cross to the host at every micro-batch, so it stays until hardly a sample would fit.
LARGEST_CARD_SHARE_WITH_MEAN = 0.85


def fits_on_card(state_bytes: int, card_bytes: int, steps_locally: bool) -> bool:
    """Whether a strategy's copies stay on a card, given the size of the state with them."""
    return state_bytes <= (LARGEST_CARD_SHARE if steps_locally else LARGEST_CARD_SHARE_WITH_MEAN) * card_bytes


def keeps_copies_on_host(trained: Sequence[torch.Tensor], copies: int) -> bool:
    """Copies on the host cost a transfer in each round, so they go there only if the card is short of room."""
    return _is_short_of_room(trained, copies, steps_locally=True)


def keeps_mean_on_host(trained: Sequence[torch.Tensor]) -> bool:
    return _is_short_of_room(trained, 1, steps_locally=False)


def _is_short_of_room(trained: Sequence[torch.Tensor], copies: int, steps_locally: bool) -> bool:
    if (device := trained[0].device).type != "cuda":
        return False
    to_come = 4 * sum(each.numel() for each in trained) * (_USUAL_COPIES + copies)
    card_bytes = torch.cuda.get_device_properties(device).total_memory
    return not fits_on_card(torch.cuda.memory_allocated(device) + to_come, card_bytes, steps_locally)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def are_equal(some: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    return all(torch.equal(one, other.to(one.device)) for one, other in zip(some, others, strict=True))
