"""The model of a round. Its agreement with real runs is the `plan` benchmark's business."""

import dataclasses
import itertools

import pytest
import torch

from hivetrain.config.run import RunSettings
from hivetrain.plan.forecast import Speed, Swarm, forecast_round, trainer_memory
from hivetrain.strategies import codec_for

VALUES = 2**22
SHAPES = [(2048, 2048)]
SWARM = Swarm(peers=4, upload_mbps=50, download_mbps=50, round_trip_seconds=0.04, coordinator_mbps=50)
# Micro-batches of one sample and a tenth of a second, and no other work.
SPEED = Speed(1, 0.1, value_seconds=0)


def run(**settings):
    return RunSettings(**{"run_id": "test", "target_batch_size": 40} | settings)


def forecast(speed=SPEED, swarm=None, dense=False, **settings):
    return forecast_round(run(**settings), SHAPES, dataclasses.replace(SWARM, **swarm or {}), speed, dense)


@pytest.mark.parametrize(
    "settings", [{"compression": "none"}, {"compression": "int4"}, {"strategy": "sparse", "top_k": 88}], ids=str
)
def test_a_client_sends_what_the_codec_makes_of_an_update(settings):
    payload = codec_for(run(**settings)).encode(torch.randn(VALUES // 16))
    assert forecast(**settings).client.sent == pytest.approx(16 * payload.nbytes, rel=0.01)


@pytest.mark.parametrize(("strategy", "clients"), [("gradients", 0), ("gradients", 3), ("sparse", 1), ("sparse", 4)])
def test_every_byte_that_is_sent_is_received(strategy, clients):
    traffic = forecast(strategy=strategy, swarm={"clients": clients})
    sent, received = map(
        sum, zip(*[traffic.member] * (4 - clients), *[traffic.client] * clients, traffic.leader, strict=True)
    )
    assert sent == pytest.approx(received, abs=5)


def test_rounds_that_take_turns_send_their_share_unless_they_are_dense():
    whole = forecast().member.sent
    assert forecast(strategy="diloco", fragments=4).member.sent == pytest.approx(whole / 4, rel=0.01)
    assert forecast(strategy="slices").member.sent == pytest.approx(whole / 100, rel=0.01)
    assert forecast(strategy="slices", dense=True).member.sent == whole


def test_a_sparse_download_stops_growing_with_the_peers():
    def download(peers):
        return forecast(strategy="sparse", swarm={"peers": peers}).leader.received

    assert download(4) < download(16) == pytest.approx(download(1000), rel=0.01)


def test_by_default_a_step_takes_its_computing_and_its_exchange_in_turn():
    usual = forecast()
    assert usual.seconds == pytest.approx(1 + usual.exchange_seconds)
    assert usual.computing == pytest.approx(1 / usual.seconds)


def test_with_local_steps_the_micro_batch_in_flight_hides_some_of_the_exchange_unless_it_is_dropped():
    usual, strict = (forecast(strategy="slices", dense=True, max_staleness=steps) for steps in (1, 0))
    assert strict.seconds == pytest.approx(usual.seconds + 0.1)


def test_overlap_leaves_the_longer_of_computing_and_exchanging():
    assert forecast(overlap=True, target_batch_size=400).computing == pytest.approx(1)
    small = forecast(overlap=True, target_batch_size=8)
    assert small.seconds == pytest.approx(small.exchange_seconds - SWARM.round_trip_seconds)


def test_a_window_or_a_target_ends_the_round_whichever_is_sooner():
    by_time = forecast(window_seconds=5, target_batch_size=None, overlap=True)
    assert (by_time.seconds, by_time.samples) == pytest.approx((5, 200))
    assert forecast(window_seconds=5, target_batch_size=4000, overlap=True) == by_time
    assert forecast(window_seconds=5) == forecast()


def test_a_micro_batch_that_outlasts_the_window_spans_several():
    slow = forecast(Speed(1, 2.5, 0), window_seconds=1, target_batch_size=None, strategy="sparse", overlap=True)
    assert slow.seconds == 3


@pytest.mark.parametrize(
    "worse",
    [{"upload_mbps": 5}, {"download_mbps": 5}, {"coordinator_mbps": 5}, {"clients": 3}, {"round_trip_seconds": 1}],
    ids=str,
)
def test_a_worse_network_lengthens_the_exchange(worse):
    assert forecast(swarm=worse).exchange_seconds > 1.5 * forecast().exchange_seconds


def test_a_peer_that_leads_itself_sends_nothing():
    alone = forecast(swarm={"peers": 1, "coordinator_mbps": None})
    assert (alone.member, alone.seconds, alone.computing) == ((0, 0), 4, 1)


def test_extremes_give_sane_figures():
    endings = [{"target_batch_size": 1}, {"target_batch_size": None, "window_seconds": 0.01}]
    for strategy, peers, overlap, ending, shapes in itertools.product(
        ("gradients", "sparse", "slices"), (1, 10_000), (False, True), endings, ([(1,)], [(10**5, 10**6)])
    ):
        settings, swarm = run(strategy=strategy, overlap=overlap, **ending), Swarm(peers, 0.01, 1e6, 0)
        result = forecast_round(settings, shapes, swarm, Speed(16, 1e-3))
        assert result.seconds > 0 and 0 < result.computing <= 1 and result.samples >= 16


def test_memory_counts_the_optimizers_and_the_strategys_copies():
    def copies(optimizer="adamw", **settings):
        return trainer_memory(run(**settings), SHAPES, optimizer=optimizer).on_card(10**15) / (4 * VALUES)

    assert (copies(), copies("sgd")) == (5, 4)
    assert (copies(strategy="slices"), copies(strategy="sparse"), copies(strategy="diloco")) == (6, 7, 7)
    assert trainer_memory(run(), SHAPES, frozen_bytes=40, activation_bytes=2).on_card(10**15) == 20 * VALUES + 42


@pytest.mark.parametrize(("strategy", "copies"), [("gradients", 5), ("diloco", 4), ("sparse", 4), ("slices", 4)])
def test_a_card_that_is_short_of_room_holds_none_of_the_copies_for_local_steps(strategy, copies):
    assert trainer_memory(run(strategy=strategy), SHAPES).on_card(24 * VALUES) == 4 * VALUES * copies


def test_the_mean_gradient_leaves_a_card_that_it_would_nearly_fill():
    assert trainer_memory(run(), SHAPES).on_card(22 * VALUES) == 16 * VALUES
