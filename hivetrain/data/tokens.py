"""Turns documents into tokens on every core, a bounded amount at a time."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from hivetrain.config.base import quote
from hivetrain.data.documents import Chunk
from hivetrain.data.tokenizers import TokenizerSpec, document_end
from hivetrain.errors import ConfigError

# An encoding is many times its text's size, so a long document is tokenised in pieces.
_PIECE_LENGTH = 1 << 13
_CHARACTERS_AT_ONCE, _PIECES_AT_ONCE = 1 << 20, 4096
# The tokenizer works on one batch while Python reads the next and collects the last.
_BATCHES_IN_FLIGHT = 2
# Where a cut changes no token, best first. Each comes with a text that stands in for what is before the cut, since
# many tokenizers treat the start of a text in a way of its own.
_CUTS = {"a": re.compile(r"(?<=\w)(?= \w)"), "a\n": re.compile(r"(?<=\S\n)(?=\S)")}


class Tokens(NamedTuple):
    ids: np.ndarray
    # Where documents begin.
    starts: np.ndarray
    # Whether the last document is a record, which is never divided between shards or splits.
    ends_in_a_record: bool = True

    @classmethod
    def join(cls, parts: Iterable["Tokens"]) -> "Tokens":
        ids, starts, offset, is_record = [np.empty(0, np.uint8)], [np.empty(0, np.int64)], 0, True
        for part in parts:
            ids.append(part.ids)
            starts.append(part.starts + offset)
            offset, is_record = offset + len(part.ids), part.ends_in_a_record
        return cls(np.concatenate(ids), np.concatenate(starts), is_record)

    def between(self, start: int, stop: int) -> "Tokens":
        starts = self.starts[(start <= self.starts) & (self.starts < stop)] - start
        return self._replace(ids=self.ids[start:stop], starts=starts)


class _Piece(NamedTuple):
    text: str
    # The stand-in for the text before this piece, or None at a document's start.
    context: str | None
    is_last: bool
    is_record: bool


class Encoder:
    """Tokenises documents, and ends each with the tokenizer's end token or, if it has none, with a line break."""

    def __init__(self, spec: TokenizerSpec) -> None:
        tokenizer = spec.open()
        self._backend = None if spec.description is None else tokenizer.backend_tokenizer
        self._dtype = np.min_scalar_type(max(tokenizer.get_vocab().values()))
        self._end = np.array(document_end(tokenizer), self._dtype)
        self._contexts = dict(zip(_CUTS, self._encode(list(_CUTS)), strict=True))

    def encode(self, chunks: Iterable[Chunk]) -> Iterator[Tokens]:
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT, "hivetrain-tokenizer") as pool:
            coming: deque[Future[Tokens]] = deque()
            for batch in _batches(_pieces(chunks)):
                coming.append(pool.submit(self._encode_batch, batch))
                if len(coming) > _BATCHES_IN_FLIGHT:
                    yield coming.popleft().result()
            yield from (future.result() for future in coming)

    def _encode_batch(self, pieces: list[_Piece]) -> Tokens:
        adds_a_break = [each.is_last and not len(self._end) and not each.text.endswith("\n") for each in pieces]
        texts = [
            (each.context or "") + each.text + "\n" * adds for each, adds in zip(pieces, adds_a_break, strict=True)
        ]
        parts, starts, count = [np.empty(0, self._dtype)], [], 0
        for piece, ids in zip(pieces, self._encode(texts), strict=True):
            if piece.context is None and (len(ids) or len(self._end)):
                starts.append(count)
            elif piece.context:
                context = self._contexts[piece.context][: len(ids)]
                ids = ids[int(np.cumprod(context == ids[: len(context)]).sum()) :]
            parts += [ids, self._end] if piece.is_last else [ids]
            count += len(ids) + len(self._end) * piece.is_last
        return Tokens(np.concatenate(parts), np.array(starts, np.int64), pieces[-1].is_record)

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        if self._backend is None:
            return [np.frombuffer(text.encode(), np.uint8).astype(self._dtype, copy=False) for text in texts]
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ConfigError(f"the tokenizer fails on the text: {quote(str(error))}; choose another") from error
        return [np.array(encoding.ids, self._dtype) for encoding in encodings]


def _pieces(chunks: Iterable[Chunk]) -> Iterator[_Piece]:
    text, context = "", None
    for chunk in chunks:
        text, start = text + chunk.text, 0
        while (limit := start + 2 * _PIECE_LENGTH) < len(text):
            found = ((each, cut.search(text, start + _PIECE_LENGTH, limit)) for each, cut in _CUTS.items())
            following, stop = next(((each, match.start()) for each, match in found if match), ("", limit))
            yield _Piece(text[start:stop], context, False, chunk.is_record)
            start, context = stop, following
        text = text[start:]
        if chunk.is_last and text:
            yield _Piece(text, context, True, chunk.is_record)
            text, context = "", None


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _CHARACTERS_AT_ONCE or len(batch) >= _PIECES_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
