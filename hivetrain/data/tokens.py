"""Turns documents into tokens, a bounded amount at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hivetrain.config.base import quote
from hivetrain.data.documents import Pieces
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.errors import ConfigError

# An encoding is many times its text's size.
_CHARACTERS_AT_ONCE = 1 << 19
_PIECES_AT_ONCE = 4096


class Tokens(NamedTuple):
    ids: np.ndarray
    # Where documents begin.
    starts: np.ndarray

    @classmethod
    def join(cls, parts: Iterable["Tokens"]) -> "Tokens":
        ids, starts, offset = [np.empty(0, np.uint8)], [np.empty(0, np.int64)], 0
        for part in parts:
            ids.append(part.ids)
            starts.append(part.starts + offset)
            offset += len(part.ids)
        return cls(np.concatenate(ids), np.concatenate(starts))

    def between(self, start: int, stop: int) -> "Tokens":
        return Tokens(self.ids[start:stop], self.starts[(start <= self.starts) & (self.starts < stop)] - start)


class Encoder:
    """A document ends with the tokenizer's end or separator token or, if it has neither, with a line break."""

    def __init__(self, spec: TokenizerSpec) -> None:
        tokenizer = spec.open()
        self._backend = None if spec.description is None else tokenizer.backend_tokenizer
        self._dtype = np.min_scalar_type(max(tokenizer.get_vocab().values()))
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self._ends_with_line_break = end is None
        self._end = self._encode(["\n"])[0] if end is None else np.array([end], self._dtype)

    def encode(self, pieces: Pieces) -> Iterator[Tokens]:
        # The piece before, if its document has not ended.
        last: str | None = None
        for batch in _batches(pieces):
            encoded = iter(self._encode([piece for piece in batch if piece]))
            ids, starts, count = [], [], 0
            for piece in batch:
                if piece:
                    starts += [count] if last is None else []
                    ids.append(next(encoded))
                elif last is not None and not (self._ends_with_line_break and last.endswith("\n")):
                    ids.append(self._end)
                else:
                    last = None
                    continue
                last, count = piece or None, count + len(ids[-1])
            if count:
                yield Tokens(np.concatenate(ids), np.array(starts, np.int64))

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        if self._backend is None:
            return [np.frombuffer(text.encode(), np.uint8).astype(self._dtype, copy=False) for text in texts]
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ConfigError(f"the tokenizer fails on the text: {quote(str(error))}; choose another") from error
        return [np.array(encoding.ids, self._dtype) for encoding in encodings]


def _batches(pieces: Pieces) -> Iterator[list[str | None]]:
    batch: list[str | None] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece or "")
        if characters >= _CHARACTERS_AT_ONCE or len(batch) >= _PIECES_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch
