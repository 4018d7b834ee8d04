"""A batch of sequences whose answers are to be scored, and the model's logits for those tokens alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hivetrain.data.examples import Example
from hivetrain.tasks.text import padded


class Answers(NamedTuple):
    # A row for each sequence, so that none attends to another. Padding comes last, where no real token sees it.
    tokens: torch.Tensor
    # For each token of an answer, the place in the flattened `tokens` from which it is predicted.
    places: torch.Tensor

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Answers":
        is_answer = padded([example.is_answer[1:] for example in examples], 0, max(len(e.tokens) for e in examples))
        tokens = padded([example.tokens for example in examples], 0, is_answer.shape[1])
        return cls(tokens, torch.from_numpy(np.flatnonzero(is_answer.numpy())))

    @property
    def targets(self) -> torch.Tensor:
        return self.tokens.flatten()[self.places + 1]

    @property
    def rows(self) -> torch.Tensor:
        return self.places // self.tokens.shape[1]

    def logits(self, model: Any) -> torch.Tensor:
        """Return a row of logits for each target. Those of prompts and padding could take gigabytes, so none is made.

        The whole model is still called, since some scale or cap the head's output.
        """
        head = model.get_output_embeddings()
        if not hasattr(head, "kept_places"):
            head.register_forward_pre_hook(_keep_places)
        head.kept_places = self.places
        try:
            logits = model(input_ids=self.tokens, use_cache=False, return_dict=True).logits.flatten(0, 1)
        finally:
            head.kept_places = None
        # A few models use the head's weights without calling it.
        return (logits if len(logits) == len(self.places) else logits[self.places]).float()

    def log_probabilities(self, model: nn.Module, temperature: float = 1.0) -> torch.Tensor:
        logits = self.logits(model)
        scaled = logits if temperature == 1 else logits / temperature
        return -nn.functional.cross_entropy(scaled, self.targets, reduction="none")


def _keep_places(head: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor | None:
    return None if head.kept_places is None else inputs[0].flatten(0, 1)[head.kept_places][None]
