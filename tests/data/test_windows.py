import numpy as np
import pytest
import torch

from hivetrain.data.windows import TokenWindows
from hivetrain.errors import ConfigError

# Each token is its own position, so a sample shows where it was cut.
TOKENS = np.arange(1000)


def test_a_sample_depends_on_its_index_and_not_on_the_batch():
    windows = TokenWindows(TOKENS, 8, seed=0)
    assert torch.equal(windows.batch("a", 0, 10)[3:7], windows.batch("a", 3, 4))


def test_peers_and_seeds_get_different_samples():
    batches = [TokenWindows(TOKENS, 8, seed).batch(peer, 0, 8) for seed, peer in [(0, "a"), (0, "b"), (1, "a")]]
    assert len({tuple(batch[:, 0].tolist()) for batch in batches}) == 3


def test_the_choice_of_samples_is_part_of_the_format():
    assert TokenWindows(TOKENS, 8, seed=0).batch("a", 0, 4)[:, 0].tolist() == [377, 890, 276, 252]


def test_training_covers_all_but_the_last_twentieth_and_evaluation_only_that():
    windows = TokenWindows(TOKENS, 8, seed=0)
    assert windows.batch("a", 0, 20000).unique().tolist() == list(range(950))
    assert windows.held_out()[:, 1:].flatten().tolist() == list(range(951, 999))
    assert len(windows.held_out(limit=4)) <= 4


def test_a_held_out_part_shorter_than_a_sample_is_used_whole():
    assert TokenWindows(TOKENS, 64, seed=0).held_out().tolist() == [list(range(950, 1000))]


@pytest.mark.parametrize("length", [0, 30, 66])
def test_a_short_text_is_refused(length):
    with pytest.raises(ConfigError, match=f"only {length} tokens"):
        TokenWindows(TOKENS[:length], 64, seed=0)
