"""Masked language modelling: predict hidden tokens from both sides, and for ALBERT the order of two passages too."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from hivetrain.data.cutting import Documents, Passages, Samples, Windows
from hivetrain.data.order import draw
from hivetrain.data.shards import Shard
from hivetrain.data.tokenizers import Template, TokenizerSpec, document_end
from hivetrain.errors import ConfigError
from hivetrain.tasks.model_config import ALBERT, MASKED
from hivetrain.tasks.text import IGNORED, Sample, TextTask, padded, token_loss

_NEEDED_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}

Tensors = dict[str, torch.Tensor]


class MaskedLM(TextTask):
    """As in BERT: of the chosen tokens, 80% are masked, 10% swapped for others, and 10% left as they are."""

    head = MASKED

    @classmethod
    def complete(cls, spec: TokenizerSpec) -> TokenizerSpec:
        return spec.with_special_tokens(_NEEDED_TOKENS | dict(spec.special_tokens))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {role: getattr(self.tokenizer, f"{role}_token_id") for role in ("pad", "mask")}

    def _added_tokens(self) -> list[int]:
        return [*self._ids.values(), *self._template.tokens]

    @functools.cached_property
    def _document_end(self) -> list[int]:
        return document_end(self._spec.open())

    @functools.cached_property
    def _is_ordinary(self) -> np.ndarray:
        return ~np.isin(np.arange(self._vocabulary_size), [*self.tokenizer.all_special_ids, *self._added_tokens()])

    @functools.cached_property
    def _ordinary(self) -> np.ndarray:
        return np.flatnonzero(self._is_ordinary)

    def _cut(self, shard: Shard) -> Samples:
        room = self._room(len(self._template.tokens))
        return Windows(shard, room, ()) if self.job.packing else Documents(shard, room, len(self._document_end))

    def _collate(self, samples: Sequence[Sample]) -> Tensors:
        return self._masked([(self._template.fill(self._without_end(tokens))[0], key) for tokens, key in samples])

    def _without_end(self, tokens: np.ndarray) -> np.ndarray:
        """Strip the document's end token. The template adds its own, and in a pair it would give the order away."""
        while len(tokens) and tokens[-1] in self._document_end:
            tokens = tokens[:-1]
        return tokens

    def padding_in(self, batch: Tensors) -> int:
        return len(batch["attention_mask"]) * self.job.sequence_length - int(batch["attention_mask"].sum())

    def _masked(self, samples: Sequence[Sample]) -> Tensors:
        inputs, labels = zip(*(self._mask(tokens, key) for tokens, key in samples), strict=True)
        return {
            "input_ids": padded(inputs, self._ids["pad"]),
            "attention_mask": padded([np.ones_like(row) for row in inputs], 0),
            "labels": padded(labels, IGNORED),
        }

    def _mask(self, tokens: np.ndarray, key: str) -> tuple[np.ndarray, np.ndarray]:
        # The noise comes from a hash, since numpy's generators can change between releases.
        noise = hashlib.shake_128(f"{self.job.seed}/{key}".encode()).digest(12 * len(tokens))
        ranks, fates, others = np.frombuffer(noise, "<u4").reshape(3, -1).astype(np.int64)
        places = np.flatnonzero(self._is_ordinary[tokens])
        count = max(1, round(self.job.mask_probability * len(places)))
        chosen = places[np.argsort(ranks[places], kind="stable")[:count]]
        inputs, labels = tokens.copy(), np.full_like(tokens, IGNORED)
        labels[chosen] = tokens[chosen]
        swapped = chosen[fates[chosen] % 10 == 8]
        inputs[chosen[fates[chosen] % 10 < 8]] = self._ids["mask"]
        inputs[swapped] = self._ordinary[others[swapped] % len(self._ordinary)]
        return inputs, labels

    def _measure(self, model: nn.Module, batch: Tensors) -> tuple[Mapping[str, Any], torch.Tensor]:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], return_dict=True).logits
        return _of_masked_tokens(model, logits, batch["labels"])

    def _try_out(self, model: nn.Module) -> torch.Tensor:
        first, second = model(input_ids=torch.tensor([[5, 6], [5, 7]]), return_dict=True)[0][:, 0]
        if torch.equal(first, second):
            raise ConfigError("this model cannot see the tokens after a masked one; turn off is_decoder and causal")
        return first


class Albert(MaskedLM):
    """A sample is a passage of one document, cut in two. Half of the time the pieces change places."""

    head = ALBERT

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, is_pair=True)

    def _cut(self, shard: Shard) -> Samples:
        return Passages(shard, self._room(len(self._template.tokens))) if self.job.packing else super()._cut(shard)

    def _collate(self, samples: Sequence[Sample]) -> Tensors:
        framed, segments, orders = [], [], []
        for whole, key in samples:
            tokens = self._without_end(whole)
            cut, is_swapped = divmod(draw(f"{self.job.seed}/{key}/order"), 2)
            pair, segment = self._template.fill(
                *np.split(tokens, [_place_to_cut(tokens, cut)])[:: -1 if is_swapped else 1]
            )
            framed.append((pair, key))
            segments.append(segment)
            orders.append(is_swapped if len(tokens) > 1 else IGNORED)
        return self._masked(framed) | {"token_type_ids": padded(segments, 0), "order": torch.tensor(orders)}

    def _measure(self, model: nn.Module, batch: Tensors) -> tuple[Mapping[str, Any], torch.Tensor]:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
        output = model(**inputs, return_dict=True)
        means, count = _of_masked_tokens(model, output.prediction_logits, batch["labels"])
        # One weight has to serve both losses, or the mean would depend on how samples fall into micro-batches.
        shares = (batch["labels"] != IGNORED).sum(1) / count.clamp(min=1)
        order_losses = nn.functional.cross_entropy(output.sop_logits.float(), batch["order"], reduction="none")
        means["loss"] = means["loss"] + (order_losses * shares).sum()
        means["order_accuracy"] = ((output.sop_logits.argmax(-1) == batch["order"]) * shares).sum()
        return means, count


def _place_to_cut(tokens: np.ndarray, random: int) -> int:
    return 1 + random % max(1, len(tokens) - 1)


def _of_masked_tokens(model: nn.Module, logits: torch.Tensor, labels: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    loss, count = token_loss(logits, labels)
    means = {"loss": loss, "log_perplexity": loss}
    if not model.training:
        means["accuracy"] = (logits.argmax(-1) == labels).sum() / count.clamp(min=1)
    return means, count
