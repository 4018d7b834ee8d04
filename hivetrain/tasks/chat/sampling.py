"""Has a model complete prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from hivetrain.tasks.base import evaluating
from hivetrain.tasks.text import padded


class Choice(LogitsProcessor):
    """Picks each token from the first `vocabulary` ones: the likeliest or, given `draws`, by its probability.

    `draws` has a row of numbers in [0, 1) for each prompt. So a completion does not depend on the rest of its batch,
    as it would with torch's own generator.
    """

    def __init__(self, vocabulary: int, draws: torch.Tensor | None = None, temperature: float = 1.0) -> None:
        self._vocabulary, self._temperature = vocabulary, temperature
        self._draws = None if draws is None else iter(draws.T.contiguous())

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        known = scores[:, : self._vocabulary]
        if self._draws is None:
            chosen = known.argmax(-1, keepdim=True)
        else:
            sums = (known / self._temperature).softmax(-1).cumsum(-1)
            chosen = torch.searchsorted(sums, next(self._draws)[:, None] * sums[:, -1:], right=True)
        return torch.zeros_like(scores).scatter_(1, chosen.clamp(max=known.shape[1] - 1), 1.0)


def complete(
    model: Any, prompts: Sequence[np.ndarray], most_tokens: int, stop_tokens: list[int], choice: Choice
) -> list[list[int]]:
    """Return each prompt's completion, which ends with its first stop token if it has one."""
    device = next(model.parameters()).device
    # Padding comes first here, so that all the completions begin together.
    tokens = padded([prompt[::-1] for prompt in prompts], -1, least_width=1).flip(1).to(device)
    config = GenerationConfig(
        max_new_tokens=most_tokens, eos_token_id=stop_tokens or None, pad_token_id=0, use_cache=True
    )
    with evaluating(model):
        rows = model.generate(
            input_ids=tokens.clamp(min=0),
            attention_mask=(tokens >= 0).long(),
            generation_config=config,
            logits_processor=LogitsProcessorList([choice]),
        )
    # Autocast would otherwise reuse the weights that it cast here, through which no gradient flows.
    torch.clear_autocast_cache()
    completions = rows[:, tokens.shape[1] :].tolist()
    return [row[: next((n + 1 for n, token in enumerate(row) if token in stop_tokens), None)] for row in completions]
