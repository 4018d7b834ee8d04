import threading

import numpy as np
import pytest

from hivetrain.data.cache import Cache
from hivetrain.data.corpus import Corpus
from hivetrain.data.files import OwnFiles
from hivetrain.data.order import Order
from hivetrain.data.shards import Index, Page, shard_path, write_shard
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.data.tokens import Tokens
from hivetrain.errors import ConfigError


@pytest.fixture
def corpus(tmp_path):
    """Each token is its own position, so a sample shows where it was cut. A document begins at every tenth."""

    def make(page=950, length=9, seed=0, cut="window"):
        tokens = Tokens(np.arange(1000, dtype=np.uint16), np.arange(0, 1000, 10))
        starts = range(0, 950, page)
        index = Index(
            page_tokens=page,
            last_page_tokens=950 - starts[-1],
            document_tokens=10,
            shards=[write_shard(tokens.between(start, min(950, start + page)), tmp_path) for start in starts],
            held_out=write_shard(tokens.between(950, 1000), tmp_path),
            held_out_tokens=50,
        )
        return Corpus(index, OwnFiles(tmp_path), TokenizerSpec(), seed, length, cut)

    return make


def firsts(corpus, peer="a", indices=range(4)):
    return [int(corpus.sample(peer, index)[0]) for index in indices]


@pytest.mark.parametrize("page", [950, 100])
def test_a_sample_depends_only_on_the_seed_the_peer_and_its_index(corpus, page):
    assert firsts(corpus(page), indices=range(300))[:249:-1] == firsts(corpus(page), indices=range(299, 249, -1))
    assert len({tuple(firsts(corpus(page, seed=seed), peer)) for seed, peer in [(0, "a"), (0, "b"), (1, "a")]}) == 3


def test_the_choice_of_samples_is_part_of_the_format(corpus):
    assert firsts(corpus()) == [377, 890, 276, 252]
    assert firsts(corpus(page=100)) == [727, 537, 391, 73]


@pytest.mark.parametrize("page", [950, 100])
def test_training_covers_all_but_the_end_and_evaluation_only_that(corpus, page):
    text = corpus(page)
    assert np.unique([text.sample("a", index) for index in range(20000)]).tolist() == list(range(950))
    assert np.concatenate([each[1:] for each in text.held_out(None, overlap=1)]).tolist() == list(range(951, 999))
    assert len(list(text.held_out(4))) <= 4


@pytest.mark.parametrize(("pages", "usual", "last"), [(1, 5, 3), (2, 4, 9), (7, 5, 1), (12, 8, 8)])
def test_an_epoch_has_each_sample_once(pages, usual, last):
    total = (pages - 1) * usual + last
    for epoch in range(2):
        places = [Order(pages, usual, last).place("a", epoch * total + index) for index in range(total)]
        wanted = [(page, turn) for page in range(pages) for turn in range(usual if page < pages - 1 else last)]
        assert sorted((place.page, place.turn) for place in places) == wanted


def test_a_peer_reads_only_a_few_pages_of_a_vast_corpus_at_a_time():
    assert len({Order(10**9, 1000, 1000).place("a", index).page for index in range(3000)}) == 4


@pytest.mark.parametrize("cut", ["passage", "document"])
def test_a_passage_or_a_document_does_not_run_into_the_next(corpus, cut):
    text = corpus(page=100, length=16, cut=cut)
    samples = [text.sample("a", index) for index in range(200)]
    assert all(len(sample) >= 8 and sample[0] // 10 == sample[-1] // 10 for sample in samples)


def test_a_held_out_part_shorter_than_a_sample_is_used_whole(corpus):
    assert [each.tolist() for each in corpus(length=65).held_out(None)] == [list(range(950, 1000))]


def test_a_short_text_is_refused(corpus):
    with pytest.raises(ConfigError, match="only 1000 tokens"):
        corpus(length=951)


@pytest.mark.parametrize("tokens", [Tokens(np.ones(9), np.zeros(1)), Tokens(np.ones(9, np.uint8), np.array([-3, 4]))])
def test_a_malformed_shard_is_refused(tmp_path, tokens):
    with pytest.raises(ConfigError, match="cannot be read"):
        Page(shard_path(tmp_path, write_shard(tokens, tmp_path)))


def test_a_newer_index_asks_for_an_upgrade(tmp_path):
    (tmp_path / "index.json").write_text('{"version": 2}')
    with pytest.raises(ConfigError, match="upgrade hivetrain"):
        Index.read(tmp_path / "index.json")


def test_the_cache_drops_the_least_recently_used_also_after_a_restart_and_no_other_file(tmp_path):
    def get(cache, *names):
        for name in names:
            cache.get(f"{name}.shard", lambda path: path.exists() or path.write_bytes(bytes(10)))
        return "".join(sorted(path.stem for path in tmp_path.iterdir()))

    (tmp_path / "z.json").write_bytes(bytes(100))
    assert get(Cache(tmp_path, 30, (".shard",)), *"abcad") == "acdz"
    assert len(get(Cache(tmp_path, 30, (".shard",)), "e")) == 4


def test_two_threads_do_not_fill_one_file_at_once(tmp_path):
    cache, begun, go_on, found = Cache(tmp_path, 100, ()), threading.Event(), threading.Event(), []

    def fill_slowly(path):
        begun.set()
        go_on.wait()
        path.touch()

    cache.in_background(lambda: cache.get("a", fill_slowly))
    begun.wait()
    threading.Timer(0.05, go_on.set).start()
    cache.get("a", lambda path: found.append(path.exists()))
    assert found == [True]
