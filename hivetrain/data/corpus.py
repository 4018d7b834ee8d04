"""A run's text as samples, which anyone can rebuild from their indices."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from blake3 import blake3

from hivetrain.data.cutting import Samples
from hivetrain.data.files import RunFiles
from hivetrain.data.order import SHARDS_A_BLOCK, Order
from hivetrain.data.shards import DATA_VERSION, Index, Shard
from hivetrain.errors import ConfigError

Cut = Callable[[Shard], Samples]

_MOST_TOKENS_LOST_A_SAMPLE = 100


def count_samples(index: Index, files: RunFiles, cut: Cut, recipe: str, length: int) -> Index:
    """Add each shard's sample count and the data set's id to the index. This runs on the organiser's machine.

    `recipe` holds everything besides the shards that decides which sample an index means.
    """
    counts, tokens, cut_samples, cut_tokens, left_out = [], 0, 0, 0, 0
    name = blake3(recipe.encode())
    for ref in index.shards:
        samples = cut(shard := Shard(files.shard(ref)))
        counts.append(samples.count)
        tokens += shard.size - samples.cut_tokens - samples.other_values
        left_out += samples.left_out
        cut_samples, cut_tokens = cut_samples + samples.cut_samples, cut_tokens + samples.cut_tokens
        name.update(ref.hash.encode())
    if left_out and not any(counts):
        raise ConfigError(
            f"none of the {left_out:,} records has an answer that fits in {length:,} tokens; "
            "raise sequence_length, or check that they have answers"
        )
    if not (total := sum(counts)):
        raise ConfigError(f"the text has only {tokens} tokens to train on; give --data a longer one")
    if cut_tokens > _MOST_TOKENS_LOST_A_SAMPLE * length * total:
        raise ConfigError(
            f"with packing off, a sample is the start of a document, and these have {cut_tokens // total + length:,} "
            "tokens each; pass --split_text paragraphs or lines, or turn packing on"
        )
    counted = {"samples": total, "tokens": tokens, "cut_samples": cut_samples, "cut_tokens": cut_tokens}
    hashes = {"id": name.hexdigest(length=8), "held_out": index.held_out.hash[:16]}
    dataset = index.dataset.model_copy(update=hashes | counted | {"left_out": left_out})
    return index.model_copy(update={"version": DATA_VERSION, "samples": counts, "dataset": dataset})


class Corpus:
    def __init__(self, index: Index, files: RunFiles, cut: Cut, seed: int) -> None:
        if len(index.samples) != len(index.shards) or not any(index.samples):
            raise ConfigError("the run's index does not count its samples; its organiser must start it again")
        self._index, self._files, self._cut, self._order = index, files, cut, Order(index.samples, seed)
        self._samples_of = functools.lru_cache(2 * SHARDS_A_BLOCK)(self._open)
        self._fetched: set[int] = set()

    def _open(self, shard: int) -> Samples:
        samples = self._cut(Shard(self._files.shard(self._index.shards[shard])))
        if samples.count != self._index.samples[shard]:
            raise ConfigError("a shard does not have the samples that the run's index says; tell its organiser")
        return samples

    def sample(self, index: int) -> np.ndarray:
        shard, number = self._order.place(index)
        return self._samples_of(shard)[number]

    def fetch_ahead(self, start: int, stop: int) -> None:
        """Fetch in the background the shards that a peer needs next, if it is to work through these samples."""
        soon = min(stop - 1, start + self._order.samples // len(self._index.shards))
        shards = set(self._order.shards_for(soon))
        for shard in shards - self._fetched:
            self._files.cache.in_background(functools.partial(self._files.shard, self._index.shards[shard]))
        self._fetched = shards

    def held_out(self, limit: int | None) -> Iterator[np.ndarray]:
        """Yield up to `limit` held-out samples, evenly spread. `sample` never returns any of them."""
        samples = self._cut(Shard(self._files.shard(self._index.held_out)))
        count = min(limit or samples.count, samples.count)
        return (samples[number * samples.count // count] for number in range(count))
