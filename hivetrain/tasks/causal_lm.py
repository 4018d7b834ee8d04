"""Causal language modelling: predict each token of a text from the ones before it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from hivetrain.data.cutting import Documents, Samples, Windows
from hivetrain.data.files import RunFiles
from hivetrain.data.shards import Shard
from hivetrain.errors import ConfigError
from hivetrain.tasks.base import evaluating
from hivetrain.tasks.job import Job
from hivetrain.tasks.model_config import CAUSAL
from hivetrain.tasks.text import IGNORED, Sample, TextTask, padded, token_loss


class CausalLM(TextTask):
    """A batch is one tensor of tokens. Padding comes last, where no real token attends to it."""

    head = CAUSAL

    def __init__(self, job: Job, files: RunFiles) -> None:
        super().__init__(job, files)
        config = self._config.get_text_config()
        balances_experts = bool(getattr(config, "output_router_logits", False))
        self._has_extra_loss = balances_experts or bool(getattr(config, "z_loss_coefficient", 0))
        # The router's loss is taken over a whole micro-batch.
        self.has_independent_samples = not balances_experts

    def _cut(self, shard: Shard) -> Samples:
        room = self._room(len(prefix := self._template.prefix))
        return Windows(shard, room, prefix) if self.job.packing else Documents(shard, room, spare=0)

    def _collate(self, samples: Sequence[Sample]) -> torch.Tensor:
        """Every sample begins with any start token, also in mid-document, since such models expect it."""
        prefix = np.array(self._template.prefix, np.int64)
        has_it = [np.array_equal(tokens[: len(prefix)], prefix) for tokens, _ in samples]
        rows = [t if has else np.concatenate([prefix, t]) for (t, _), has in zip(samples, has_it, strict=True)]
        return padded(rows, IGNORED)

    def padding_in(self, batch: torch.Tensor) -> int:
        return len(batch) * self.job.sequence_length - int((batch != IGNORED).sum())

    def _measure(self, model: nn.Module, batch: torch.Tensor) -> tuple[Mapping[str, Any], torch.Tensor]:
        inputs, targets = batch.clamp(min=0), next_tokens(batch)
        if not self._has_extra_loss:
            loss, count = token_loss(_logits(model, inputs), targets)
            return {"loss": loss, "log_perplexity": loss}, count
        mask = (batch != IGNORED).long()
        output = model(input_ids=inputs, attention_mask=mask, labels=batch, use_cache=False, return_dict=True)
        scores = {} if model.training else {"log_perplexity": token_loss(output.logits, targets)[0]}
        return {"loss": output.loss, **scores}, (targets != IGNORED).sum()

    def _try_out(self, model: nn.Module) -> torch.Tensor:
        return try_out_causal(model)

    def sample(self, model: nn.Module, prompt: str = "The ", length: int = 240, temperature: float = 0.7) -> str:
        """Return the prompt and `length` generated tokens. The text may hold any character, control characters too."""
        generator, device = torch.Generator().manual_seed(self.job.seed), next(model.parameters()).device
        ids, prefix = self.tokenizer.encode(prompt, add_special_tokens=False), self._template.prefix
        with evaluating(model):
            for _ in range(length):
                # The window slides, since the model has never seen a longer one.
                context = torch.tensor([prefix + ids[-self._room(len(prefix)) :]], device=device)
                logits = _logits(model, context)[0, -1, : len(self.tokenizer)].float().cpu()
                ids.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
        return str(self.tokenizer.decode(ids))


def try_out_causal(model: nn.Module) -> torch.Tensor:
    """Return some logits, but refuse a model that can see later tokens, since it would only seem to learn fast."""
    first, second = _logits(model, torch.tensor([[5, 6], [5, 7]]))[:, 0]
    if (first - second).abs().max() > max(1e-4, 2 * torch.finfo(first.dtype).eps) * first.abs().max():
        raise ConfigError("this model sees the tokens that it is to predict; choose a causal one, such as llama")
    return first


def next_tokens(batch: torch.Tensor) -> torch.Tensor:
    """Return the target for each position, which is the token after it."""
    return nn.functional.pad(batch[:, 1:], (0, 1), value=IGNORED)


def _logits(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, use_cache=False, return_dict=True).logits
