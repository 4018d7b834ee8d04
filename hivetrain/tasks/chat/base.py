"""What sft, dpo and grpo share: a causal model, and records of which each is one sample."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from hivetrain.data.cutting import Samples
from hivetrain.data.examples import Example, Examples, tokens_in
from hivetrain.data.shards import Shard
from hivetrain.tasks.base import Generation
from hivetrain.tasks.causal_lm import try_out_causal
from hivetrain.tasks.chat.sampling import Choice, complete
from hivetrain.tasks.model_config import CAUSAL
from hivetrain.tasks.text import Sample, TextTask

_SHOWN_GENERATIONS, _MOST_SHOWN_TOKENS = 3, 256


class ChatBatch(NamedTuple):
    # What the task's loss reads.
    inputs: Any
    # The tokens by which the samples fall short of the sequence length.
    padding: int


class ChatTask(TextTask):
    head = CAUSAL
    # Whether dropout is on while training. It would add its noise to a comparison of two passes.
    has_dropout = False

    @property
    def sequences_a_sample(self) -> int:
        return 1

    def _cut(self, shard: Shard) -> Samples:
        return Examples(shard, self.job.sequence_length)

    def _tokens_in(self, stored: np.ndarray) -> np.ndarray:
        return tokens_in(stored)

    def _added_tokens(self) -> list[int]:
        return []

    def _collate(self, samples: Sequence[Sample]) -> ChatBatch:
        length = self.job.sequence_length
        examples = [Example.unpack(values).cut_to(length) for values, _ in samples]
        sizes = (max(len(each.tokens), len(each.prompt) + len(each.rejected)) for each in examples)
        return ChatBatch(self._inputs(examples, [key for _, key in samples]), sum(length - size for size in sizes))

    @abstractmethod
    def _inputs(self, examples: list[Example], keys: list[str]) -> Any: ...

    def padding_in(self, batch: ChatBatch) -> int:
        return batch.padding

    def _try_out(self, model: nn.Module) -> torch.Tensor:
        return try_out_causal(model)

    def architecture(self) -> nn.Module:
        return self._with_its_dropout(super().architecture())

    def _build(self, initial_weights: bool) -> nn.Module:
        return self._with_its_dropout(super()._build(initial_weights))

    def _with_its_dropout(self, model: nn.Module) -> nn.Module:
        for layer in () if self.has_dropout else model.modules():
            # Some layers keep their rate as a number, and not as a module.
            rates = (
                ["p"] if isinstance(layer, nn.Dropout) else [name for name in vars(layer) if name.endswith("dropout")]
            )
            vars(layer).update({name: 0.0 for name in rates if isinstance(vars(layer)[name], float)})
        return model

    def sample_generations(self, model: nn.Module) -> list[Generation]:
        prompts = (Example.unpack(values).prompt for values in self._corpus.held_out(_SHOWN_GENERATIONS))
        generations = []
        # A record of plain text has no prompt but its start token.
        for prompt in (prompt for prompt in prompts if len(prompt) > 1):
            most = min(self._most_shown_tokens(), self.job.sequence_length - len(prompt))
            (answer,) = complete(model, [prompt], most, self.job.stop_tokens, Choice(self._vocabulary_size))
            generations.append(Generation(self._decode(prompt.tolist()), self._decode(answer)))
        return generations

    def _most_shown_tokens(self) -> int:
        return _MOST_SHOWN_TOKENS

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))
