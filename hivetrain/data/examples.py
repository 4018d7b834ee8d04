"""A tokenised record of a chat task, and how a shard holds it. See docs/formats.md."""

import json
from typing import Any, NamedTuple

import numpy as np

from hivetrain.data.cutting import Samples
from hivetrain.data.shards import Shard
from hivetrain.errors import ConfigError

# The top two of a stored value's 32 bits say what the others are.
_KIND_SHIFT = 30
_PROMPT, _ANSWER, _REJECTED, _COLUMN_BYTE = range(4)
_NO_TOKENS = np.empty(0, np.int64)


class Example(NamedTuple):
    tokens: np.ndarray
    # Which of the tokens count in the loss.
    is_answer: np.ndarray
    # dpo: the tokens that take the place of the answer.
    rejected: np.ndarray = _NO_TOKENS
    # grpo: what the rewards are given.
    columns: dict[str, Any] | None = None

    @classmethod
    def of(cls, prompt: Any, answer: Any = (), rejected: Any = (), columns: dict[str, Any] | None = None) -> "Example":
        tokens = np.array([*prompt, *answer], np.int64)
        return cls(tokens, np.arange(len(tokens)) >= len(prompt), np.array(rejected, np.int64), columns)

    @property
    def prompt(self) -> np.ndarray:
        """The tokens before the first answer."""
        return self.tokens[: self.is_answer.argmax()] if self.is_answer.any() else self.tokens

    def cut_to(self, length: int) -> "Example":
        rejected = self.rejected[: max(0, length - len(self.prompt))]
        return Example(self.tokens[:length], self.is_answer[:length], rejected, self.columns)

    def pack(self) -> np.ndarray:
        text = b"" if self.columns is None else json.dumps(self.columns, default=str).encode()
        ids = np.concatenate([self.tokens, self.rejected, np.frombuffer(text, np.uint8)])
        kinds = np.r_[self.is_answer * _ANSWER, np.repeat([_REJECTED, _COLUMN_BYTE], [len(self.rejected), len(text)])]
        return (ids | kinds << _KIND_SHIFT).astype(np.uint32)

    @classmethod
    def unpack(cls, values: np.ndarray) -> "Example":
        kinds, ids = np.divmod(values, 1 << _KIND_SHIFT)
        try:
            text = ids[kinds == _COLUMN_BYTE].astype(np.uint8).tobytes()
            columns = dict(json.loads(text)) if text else None
        except (ValueError, TypeError, RecursionError):
            raise ConfigError("a record of the run's data is malformed; tell its organiser") from None
        return cls(ids[kinds <= _ANSWER], kinds[kinds <= _ANSWER] == _ANSWER, ids[kinds == _REJECTED], columns)


def tokens_in(values: np.ndarray) -> np.ndarray:
    kinds, ids = np.divmod(values, 1 << _KIND_SHIFT)
    return ids[kinds != _COLUMN_BYTE]


class Examples(Samples):
    """One sample for each record, as it is stored. A record is left out unless its answer begins within `length`."""

    def __init__(self, shard: Shard, length: int, answer_room: int = 0) -> None:
        """`answer_room` is for records that are only prompts, each of which must leave this many tokens free."""
        self._shard, starts = shard, shard.starts[shard.starts < shard.size]
        kinds, stops = shard.read(0, shard.size) >> _KIND_SHIFT, np.append(starts, shard.size)[1:]
        sizes, rejected = (np.add.reduceat(each, starts, dtype=int) for each in (kinds <= _ANSWER, kinds == _REJECTED))
        if answer_room:
            is_kept = (sizes > 0) & (sizes + answer_room <= length)
        else:
            answers = np.append(np.flatnonzero(kinds == _ANSWER), shard.size)
            prompts = answers[np.searchsorted(answers, starts)] - starts
            is_kept = (prompts < sizes) & (prompts < length)
            # A pair counts as the longer of its two sequences.
            sizes = np.maximum(sizes, prompts + rejected)
        self._spans, excess = np.c_[starts, stops][is_kept], (sizes[is_kept] - length).clip(0)
        self.count, self.left_out = len(self._spans), len(starts) - len(self._spans)
        self.cut_samples, self.cut_tokens = int(np.count_nonzero(excess)), int(excess.sum())
        self.other_values = shard.size - int(sizes[is_kept].sum())

    def __getitem__(self, number: int) -> np.ndarray:
        return self._shard.read(*self._spans[number])
