"""Causal language modelling: predict each token of a text from the ones before it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hivetrain.errors import ConfigError
from hivetrain.tasks.base import evaluating
from hivetrain.tasks.model_config import CAUSAL
from hivetrain.tasks.text import IGNORED, Sample, TextTask, padded, token_loss


class CausalLM(TextTask):
    """A batch is one tensor of tokens. Padding comes last, where no real token attends to it."""

    head = CAUSAL
    extra_tokens = 1

    def _collate(self, samples: Sequence[Sample]) -> torch.Tensor:
        return padded([tokens for tokens, _ in samples], IGNORED)

    def _measure(self, model: nn.Module, batch: torch.Tensor) -> tuple[Mapping[str, Any], torch.Tensor]:
        loss, count = token_loss(_logits(model, batch[:, :-1].clamp(min=0)), batch[:, 1:])
        return {"loss": loss, "log_perplexity": loss}, count

    def _try_out(self, model: nn.Module) -> torch.Tensor:
        """A model that can read the answer looks as if it learns fast."""
        first, second = _logits(model, torch.tensor([[5, 6], [5, 7]]))[:, 0]
        if (first - second).abs().max() > 1e-4 * first.abs().max():
            raise ConfigError("this model sees the tokens that it is to predict; choose a causal one, such as llama")
        return first

    def sample(self, model: nn.Module, prompt: str = "The ", length: int = 240, temperature: float = 0.7) -> str:
        """The prompt and `length` tokens that the model writes after it. It can hold any character."""
        generator, device = torch.Generator().manual_seed(self.job.seed), next(model.parameters()).device
        ids = self.tokenizer.encode(prompt, add_special_tokens=False)
        with evaluating(model):
            for _ in range(length):
                # The window slides, since the model has never seen a longer one.
                context = torch.tensor([ids[-self.job.sequence_length :]], device=device)
                logits = _logits(model, context)[0, -1, : len(self.tokenizer)].float().cpu()
                ids.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
        return str(self.tokenizer.decode(ids))


def _logits(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, use_cache=False, return_dict=True).logits
