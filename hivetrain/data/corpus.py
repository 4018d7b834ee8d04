"""Cuts samples from a corpus's pages, so that anyone can rebuild any peer's batch."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from hivetrain.data.files import RunFiles
from hivetrain.data.order import LANES, Order, Place, Shuffle, draw
from hivetrain.data.sharding import HELD_OUT_PERCENT
from hivetrain.data.shards import Index, Page, shard_bytes
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.data.tokens import Encoder
from hivetrain.errors import ConfigError

# Tokens in a row; the longest stretch of those that is in one document; or the start of a document.
Cut = Literal["window", "passage", "document"]

_MOST_DOCUMENT_LENGTHS = 100


class Corpus:
    """A sample has at most `length` tokens. It may have fewer, or none."""

    def __init__(
        self, index: Index, files: RunFiles, tokenizer: TokenizerSpec, seed: int, length: int, cut: Cut
    ) -> None:
        if index.held_out_tokens < 2 or (cut == "window" and index.training_tokens < length):
            raise ConfigError(
                f"the text has only {index.training_tokens + index.held_out_tokens} tokens, too few for samples of "
                f"{length} with {HELD_OUT_PERCENT}% held out; give --data a longer text, or lower --sequence_length"
            )
        if cut == "document" and index.document_tokens > _MOST_DOCUMENT_LENGTHS * length:
            raise ConfigError(
                f"with packing off, a sample is the start of a document, and these have {index.document_tokens:,.0f} "
                "tokens each; pass --split_text paragraphs or lines, or turn packing on"
            )
        self._index, self._files, self._seed, self._length, self._cut = index, files, seed, length, cut
        sample_tokens = index.document_tokens if cut == "document" else length
        sizes = (max(1, int(tokens / sample_tokens)) for tokens in (index.page_tokens, index.last_page_tokens))
        self._order = Order(index.pages, *sizes)
        self._encoder: Callable[[], Encoder] = functools.cache(lambda: Encoder(tokenizer))
        self._page = functools.lru_cache(2 * LANES)(lambda number: Page(self._fetch(number)))

    def sample(self, peer_id: str, index: int) -> np.ndarray:
        key = f"{self._seed}/{peer_id}"
        if self._index.pages == 1 and self._cut != "document":
            # So small a text is seen many times over, and then it is best that a sample can begin anywhere.
            page = self._page(0)
            return self._from(page, draw(f"{key}/{index}") % max(1, page.size - self._length + 1))
        place = self._order.place(key, index)
        if place.turn == place.turns // 2:
            following = self._order.place(key, index + LANES * (place.turns - place.turn)).page
            self._files.cache.in_background(lambda: self._fetch(following))
        return self._at(self._page(place.page), place)

    def _at(self, page: Page, place: Place) -> np.ndarray:
        if self._cut == "document":
            return page.document(Shuffle(len(page.starts), place.visit)[place.turn], self._length)
        windows, spare = divmod(max(page.size, self._length), self._length)
        return self._from(
            page, draw(place.visit) % (spare + 1) + Shuffle(windows, place.visit)[place.turn] * self._length
        )

    def _from(self, page: Page, start: int) -> np.ndarray:
        return (page.read if self._cut == "window" else page.longest_passage)(start, start + self._length)

    def held_out(self, limit: int | None, overlap: int = 0) -> Iterator[np.ndarray]:
        """Samples that `sample` never reaches; at most `limit`, evenly spread. Neighbours share `overlap` tokens."""
        page = Page(self._files.shard(self._index.held_out))
        if self._cut == "document":
            places = range(len(page.starts))
        else:
            length = min(self._length, page.size)
            places = range(0, page.size - length + 1, length - overlap)
        for place in places[:: -(-len(places) // limit) if limit else 1]:
            yield page.document(place, self._length) if self._cut == "document" else self._from(page, place)

    def _fetch(self, number: int) -> Path:
        if (hub := self._index.hub) is None:
            return self._files.shard(self._index.shards[number])
        from hivetrain.data.hub import read_page

        def make() -> bytes:
            return shard_bytes(read_page(hub, number, self._encoder(), self._files.use_hub_login))

        return self._files.page(number, make)
