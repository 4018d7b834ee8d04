"""The run's charts and each peer's, as numbers."""

import contextlib
import json

import pytest

from benchmarks.dashboard import entry_after, line_of
from hivetrain.dashboard.contributions import SPANS, Contributions
from hivetrain.dashboard.history import History
from hivetrain.protocol.commit import Head
from hivetrain.storage.commit_log import CommitLog
from tests.dashboard.staging import GENESIS


def history_of(lines):
    history = History()
    history.replace(lines)
    return history


def test_a_long_history_is_thinned_and_keeps_its_spike_and_its_sums():
    history = history_of([{"step": step, "loss": 2.0, "bytes_sent": 10} for step in range(1, 100_001)])
    before = history.series(0, None, 500)
    history.append({"step": 100_001, "loss": 50.0, "bytes_sent": 10})
    history.score(70_000, {"loss": 2.5})
    series = history.series(0, None, 500)
    assert len(series["step"]) <= 500 and series["steps_per_point"] == 256
    assert series["step"] == [*before["step"][:-1], 100_001]
    assert (series["loss_min"][-1], series["loss_max"][-1]) == (2, 50)
    assert series["loss"][-1] == pytest.approx(2 + 48 / (100_001 % 256), rel=1e-5)
    assert series["total_bytes_sent"] == [10 * step for step in series["step"]]
    assert series["held_out"] == {"step": [70_000], "loss": [2.5]}
    close_up = history.series(99_999, 100_000, 500)
    assert (close_up["step"], close_up["total_bytes_sent"]) == ([99_999, 100_000], [999_990, 1_000_000])


def test_each_score_keeps_its_own_steps_and_is_thinned():
    history = history_of([{"step": step, "eval_reward": -step, "eval_odd": "text"} for step in range(1, 1001)])
    history.score(500, {"step": 7.0})
    assert history.series(0, None, 4)["held_out_scores"] == {
        "reward": {"step": [256, 512, 768, 1000], "value": [-256, -512, -768, -1000]},
        "step": {"step": [500], "value": [7]},
    }
    assert history.series(2, 3, 4)["held_out_scores"]["reward"] == {"step": [2, 3], "value": [-2, -3]}
    assert history.latest()["scores"] == {"reward": {"step": 1000, "value": -1000}, "step": {"step": 500, "value": 7}}


def test_throughput_is_of_committed_samples_without_pauses_or_else_what_peers_claim():
    timed = {"samples": 30, "idle_seconds": 99, "computing_seconds": 2, "encoding_seconds": 0, "exchanging_seconds": 1}
    lines = [{"step": 1, "samples_per_second": 7} | timed, {"step": 2, "samples": 30, "samples_per_second": 7}]
    assert history_of(lines).series(0, None, 10)["samples_per_second"] == [10, 7]


@pytest.mark.parametrize(
    "lines",
    [
        [],
        [{"step": 0}, {"step": 2**62, "loss": 1e308}, {"step": 2**62 + 1, "loss": 1e308}],
        [{"step": 1, "loss": "high", "samples": [1], "time": 10**400, "eval_loss": {}}, line_of(2, 1)],
    ],
)
def test_odd_lines_still_give_json(lines):
    history = history_of(lines)
    json.dumps([history.latest(), history.series(0, None, 2), history.series(9, 3, 2)], allow_nan=False)


def test_contributions_follow_the_log_through_merges_a_restart_and_a_rollback():
    def samples(peer):
        contributions.follow(log, lambda: True)
        series = contributions.series(peer)
        assert len(series["step"]) <= SPANS and series["step"][-1] == log.head.step
        return sum(series["samples"])

    with contextlib.closing(CommitLog(GENESIS, {})) as log:
        contributions = Contributions()
        for step in range(300):
            log.append(entry_after(log.head, {"a": 3} | ({"b": 1} if step % 2 else {})))
        assert (samples("a"), samples("b"), samples("nobody")) == (900, 150, 0)
        series = contributions.series("b")
        assert (series["steps_per_point"], series["loss"][0]) == (4, 2) and series["share"][0] == pytest.approx(
            1 / 7, 1e-5
        )

        # It is rolled back, into the middle of a span, and passes its old head while the dashboard is away.
        saved, contributions = contributions.to_bytes(), Contributions()
        log.cut(101)
        for _ in range(250):
            log.append(entry_after(log.head, {"c": 1}, loss=None))
        contributions.load(saved)
        assert len(contributions.series("a")["step"]) == 75
        assert (samples("a"), samples("b"), samples("c")) == (303, 50, 250)
        assert contributions.series("c")["loss"][-1] is None

        for damaged in (b"", saved[:1000]):
            (contributions := Contributions()).load(damaged)
            assert samples("a") == 303

        # As when a standby downloads a later snapshot.
        log.restart(Head(step=400, hash=bytes(32)), {})
        log.append(entry_after(log.head, {"a": 1}))
        assert samples("a") == 304
