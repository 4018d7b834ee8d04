"""Real peers, some of which misbehave, under the settings of configs/public.yaml."""

import math
import random
import re
import statistics
from types import SimpleNamespace

import pytest

from benchmarks.cheats import CHEATS, forging
from benchmarks.league import League
from benchmarks.strangers import DEFENDED
from hivetrain.protocol.messages import GetInputs, SignedStatement, Status
from tests.support.jobs import SMALL_LLAMA

pytestmark = pytest.mark.timeout(300)

# Wide enough for a part for each of three reducers, and for a peer's own batches to leave their mark.
MODEL = SMALL_LLAMA | {"hidden_size": 64, "intermediate_size": 64}


def league_of(folder, model=MODEL, **settings):
    job = {"model": model, "sequence_length": 16, "learning_rate": 3e-3, "warmup_steps": 2, "adam_beta1": 0.6}
    return League(folder, job, **(DEFENDED | {"max_grad_norm": 1, "checks_per_round": 4} | settings))


@pytest.fixture(autouse=True)
def same_draws(monkeypatch):
    class Draws:
        def __getattr__(self, name):
            return getattr(random.Random(0), name)

    monkeypatch.setattr("hivetrain.validator.loss_gain.random", SimpleNamespace(SystemRandom=Draws))


def play_until(league, condition, rounds=30):
    commits = []
    while not condition():
        assert len(commits) < rounds, [league.record_of(player) for player in league.players]
        commits.append(league.play_round())
    return commits


def assert_unharmed(league, players):
    for player in players:
        record = league.record_of(player)
        assert record.passed and record.trust == 1 and not league.is_banned(player), record


def test_players_keep_their_turns_when_counts_reach_the_leader_late(tmp_path):
    """Or a round's cheat might be in the next round, or in none."""
    with league_of(tmp_path, target_batch_size=12) as league:
        *_, distant = (league.add(batch_size=4) for _ in range(3))
        link, loop = distant.manager.link, distant.manager.peer.runtime.loop
        tell = link.send
        link.send = lambda said: loop.call_later(0.3, tell, said) if type(said) is Status else tell(said)
        for _ in range(3):
            assert [share.samples for share in league.play_round().shares] == [4, 4, 4]
            assert not any(player.waiting_samples for player in league.players)


@pytest.mark.parametrize(
    ("strategy", "turns", "reasons"),
    [
        (
            "gradients",
            1,
            {
                "a hundredfold scale": "100 times the size",
                "a flipped sign": "cosine -1.00",
                "noise": "its gradient is",
                "zeros": "0 times the size",
                "an inflated count": "not that of its batches|times the size",
                "replaying an old update": "not that of its batches|times the size",
                "the wrong data": "not that of its batches|times the size",
                "copying a neighbour": "a copy of that of Qm",
                "NaN": "not finite",
            },
        ),
        (
            "sparse",
            4,
            {
                "a flipped sign": "does not lower the loss|no more than others",
                "zeros": "does not lower the loss|no more than others",
                "the wrong data": "no more than others|does not lower",
            },
        ),
    ],
    ids=["gradients", "sparse"],
)
def test_each_cheat_is_found_and_told_why(tmp_path, caplog, strategy, turns, reasons):
    """One peer tries them all in turn, and mends its ways in between."""
    with league_of(tmp_path, strategy=strategy, target_batch_size=16 * turns) as league:
        *honest, cheater = (league.add(batch_size=4) for _ in range(4))

        def cheat_once(name):
            """For one round only, since a third rejection in a row would end in a ban."""
            CHEATS[name](league, cheater)
            for _ in range(1 + name.startswith("replaying")):
                league.play_round()
            for player in (cheater, honest[0]):
                vars(player.saved.replica.strategy.work).pop("encode", None)
            cheater.inflation, cheater.data_of = 1, None
            cheated_at = league.saved.replica.step
            play_until(league, lambda: league.record_of(cheater).found_at >= cheated_at)

        for name, reason in reasons.items():
            play_until(league, lambda: league.record_of(cheater).is_good)
            before = league.record_of(cheater).failed
            # A statistical check may settle nothing.
            for _ in range(1 if strategy == "gradients" else 5):
                if league.record_of(cheater).failed == before:
                    cheat_once(name)
            record = league.record_of(cheater)
            assert record.failed > before and re.search(reason, record.reason), (name, record)
            assert record.score < statistics.median(league.record_of(player).score for player in honest)
        assert_unharmed(league, honest)
        assert league.record_of(cheater).verified < cheater.manager.committed_samples
    assert "The leader says: a validator rejected this peer's work at step" in caplog.text


def test_a_cheat_loses_its_weight_and_then_its_place(tmp_path):
    with league_of(tmp_path, target_batch_size=16) as league:
        *honest, cheater = (league.add(batch_size=4) for _ in range(4))
        CHEATS["a flipped sign"](league, cheater)
        plans = []
        honest[0].manager.watch_plans(plans.append)
        play_until(league, lambda: league.is_banned(cheater))
        assert [plan.trust for plan in plans if plan.trust][-1] == {cheater.peer_id: 0.01}
        assert cheater.peer_id not in {contact.peer for plan in plans for contact in plan.reducers}
        assert "banned from the run: its work was rejected" in league.banned[cheater.peer_id]
        assert cheater.peer_id not in league.play_round().contributors
        assert league.record_of(cheater).verified == 0
        assert_unharmed(league, honest)


def test_reducers_that_forge_or_withhold_and_a_peer_that_signs_nothing(tmp_path):
    with league_of(tmp_path, target_batch_size=16, reducers="all", averaging_timeout=2) as league:
        honest, loud, quiet, shy = (league.add(batch_size=4) for _ in range(4))
        league.play_round()
        forging(1000)(league, loud)
        (commit, *_) = play_until(league, lambda: league.is_banned(loud))
        assert [doubt.reducer for doubt in commit.doubts] == [loud.peer_id]
        assert all(part.hash != commit.doubts[0].hash for part in commit.parts)

        forging(-1)(league, quiet)
        play_until(league, lambda: league.is_banned(quiet), rounds=3)
        assert all("not the mean of its signed inputs" in league.banned[each.peer_id] for each in (loud, quiet))

        del shy.manager.peer.requests[GetInputs]
        play_until(league, lambda: league.record_of(shy).lapses, rounds=3)
        plans = []
        honest.manager.watch_plans(plans.append)
        league.play_round()
        assert [contact.peer for contact in plans[-1].reducers] == [honest.peer_id]

        tell = shy.manager.link.send
        shy.manager.link.send = lambda said: type(said) is SignedStatement or tell(said)
        play_until(league, lambda: league.record_of(shy).failed)
        assert "no statement" in league.record_of(shy).reason
        assert_unharmed(league, [honest])


@pytest.mark.parametrize(
    "settings",
    [{"compression": "int4"}, {"strategy": "diloco"}, {"strategy": "slices", "slice_fraction": 0.3}],
    ids=["gradients", "diloco", "slices"],
)
def test_slow_stale_small_and_unlike_peers_keep_their_weight(tmp_path, settings):
    model = MODEL | {"attention_dropout": 0.1}
    with league_of(tmp_path, model, target_batch_size=24 if "compression" in settings else 64, **settings) as league:
        league.add(batch_size=1, speed=0.5, client_mode=True)
        league.add(batch_size=4, is_stale=True, speed=2)
        league.add(batch_size=4, precision="bf16", salt=1)
        league.add(batch_size=8)
        commits = [league.play_round() for _ in range(8)]
        assert_unharmed(league, league.players[1:])
        assert league.record_of(league.players[0]).trust == 1
        assert any(len({batches.step for batches in share.batches}) > 1 for c in commits for share in c.shares)
        if "compression" in settings:
            assert not any(league.record_of(player).failed for player in league.players)


def test_work_that_was_sent_ahead_is_checked_like_any_other(tmp_path):
    with league_of(tmp_path, target_batch_size=12, reducers="all") as league:
        *_, slow = (league.add(batch_size=4) for _ in range(3))
        league.play_round()
        plans, before = [], league.record_of(slow).passed
        slow.manager.watch_plans(plans.append)
        league.leader.leader_service._members[slow.peer_id].as_contributor.until = math.inf
        play_until(league, lambda: league.record_of(slow).passed > before + 2)
        assert all(slow.peer_id in plan.signed_for for plan in plans if slow.peer_id in plan.contributors)
        assert not any(league.record_of(each).failed or league.record_of(each).lapses for each in league.players)


@pytest.mark.parametrize("says_so", [True, False])
def test_the_validator_repeats_work_that_looked_ahead(tmp_path, says_so, monkeypatch):
    # At this rate, one step changes a gradient by far more than rounding could.
    job = {"model": MODEL, "sequence_length": 16, "learning_rate": 0.03}
    with League(
        tmp_path, job, **DEFENDED | {"target_batch_size": 16, "overlap": True, "checks_per_round": 4}
    ) as league:
        player, _ = league.add(batch_size=8), league.add(batch_size=8)
        compute = player._compute

        def computed_ahead():
            player.manager.training.look_ahead(True)
            batch = compute()
            player.manager.training.look_ahead(says_so)
            return batch

        monkeypatch.setattr(player, "_compute", computed_ahead)
        commits = play_until(league, lambda: league.leader.replica.step == 5 or league.record_of(player).failed)
        assert any(share.ahead for commit in commits for share in commit.shares) == says_so
        assert bool(league.record_of(player).failed) != says_so
