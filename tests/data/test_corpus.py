import itertools
import threading

import numpy as np
import pytest

from hivetrain.data.cache import Cache
from hivetrain.data.corpus import Corpus, count_samples
from hivetrain.data.cutting import Documents, Passages, Windows
from hivetrain.data.files import OwnFiles
from hivetrain.data.order import Order
from hivetrain.data.shards import Index, Shard, shard_path, write_shard
from hivetrain.data.tokens import Tokens
from hivetrain.errors import ConfigError

CUTS = {
    "windows": lambda shard: Windows(shard, 8, ()),
    "separated": lambda shard: Windows(shard, 8, (2000, 2001)),
    "passages": lambda shard: Passages(shard, 8),
    "documents": lambda shard: Documents(shard, 10, 0),
}


@pytest.fixture
def corpus(tmp_path):
    """Each token is its own position, so a sample shows where it was cut. A document begins at every tenth."""

    def make(cut="windows", seed=0, edges=(0, 30, 400, 420, 500, 700, 950)):
        tokens = Tokens(np.arange(1000, dtype=np.uint16), np.arange(0, 1000, 10))
        *shards, held_out = (
            write_shard(tokens.between(*span), tmp_path) for span in itertools.pairwise((*edges, 1000))
        )
        files = OwnFiles(tmp_path)
        index = count_samples(Index(shards=shards, held_out=held_out), files, CUTS[cut], "", 8)
        return Corpus(index, files, CUTS[cut], seed), index.dataset.samples

    return make


@pytest.mark.parametrize("cut", CUTS)
def test_an_epoch_has_each_token_once_and_evaluation_has_the_rest(corpus, cut):
    text, count = corpus(cut)
    epochs = [np.concatenate([text.sample(epoch * count + index) for index in range(count)]) for epoch in (0, 1, 10**9)]
    assert all(sorted(tokens[tokens < 1000]) == list(range(950)) for tokens in epochs)
    assert len({tuple(tokens) for tokens in epochs}) == 3
    assert [token for token in np.concatenate(list(text.held_out(None))) if token < 1000] == list(range(950, 1000))
    assert len(list(text.held_out(4))) == 4


def test_the_order_follows_the_seed_and_is_part_of_the_format(corpus):
    first, other = ([int(corpus(seed=seed)[0].sample(index)[0]) for index in range(4)] for seed in (0, 1))
    assert first == [310, 294, 158, 62] != other


def test_a_batch_of_a_sorted_corpus_is_as_mixed_as_a_random_one():
    order = Order([10_000], seed=0)
    classes = np.array([order.place(index)[1] // 1000 for index in range(10_000)]).reshape(-1, 10)
    assert np.mean([len(set(batch)) for batch in classes]) == pytest.approx(10 * (1 - 0.9**10), abs=0.1)


def test_a_stretch_of_a_vast_corpus_needs_only_a_few_shards():
    order = Order([1000] * 10_000, seed=0)
    assert {order.place(index)[0] for index in range(4000)} == set(order.shards_for(0))


@pytest.mark.parametrize("cut", ["passages", "documents"])
def test_a_passage_or_a_document_does_not_run_into_the_next(corpus, cut):
    text, count = corpus(cut)
    assert all(len(each) >= 5 and each[0] // 10 == each[-1] // 10 for each in map(text.sample, range(count)))


@pytest.mark.parametrize("tokens", [Tokens(np.ones(9), np.zeros(1)), Tokens(np.ones(9, np.uint8), np.array([-3, 4]))])
def test_a_malformed_shard_is_refused(tmp_path, tokens):
    with pytest.raises(ConfigError, match="cannot be read"):
        Shard(shard_path(tmp_path, write_shard(tokens, tmp_path)))


def test_a_newer_index_asks_for_an_upgrade(tmp_path):
    (tmp_path / "index.json").write_text('{"version": 3}')
    with pytest.raises(ConfigError, match="upgrade hivetrain"):
        Index.read(tmp_path / "index.json")


def test_the_cache_drops_the_least_recently_used_also_after_a_restart_and_no_other_file(tmp_path):
    def get(cache, *names):
        for name in names:
            cache.get(f"{name}.shard", lambda path: path.exists() or path.write_bytes(bytes(10)))
        return "".join(sorted(path.stem for path in tmp_path.iterdir()))

    (tmp_path / "z.json").write_bytes(bytes(100))
    assert get(Cache(tmp_path, 30, ".shard"), *"abcad") == "acdz"
    assert len(get(Cache(tmp_path, 30, ".shard"), "e")) == 4


def test_two_threads_do_not_fill_one_file_at_once(tmp_path):
    cache, begun, go_on, found = Cache(tmp_path, 100, ".shard"), threading.Event(), threading.Event(), []

    def fill_slowly(path):
        begun.set()
        go_on.wait()
        path.touch()

    cache.in_background(lambda: cache.get("a", fill_slowly))
    begun.wait()
    threading.Timer(0.05, go_on.set).start()
    cache.get("a", lambda path: found.append(path.exists()))
    assert found == [True]
