"""A coordinator that is slow to apply steps or to write checkpoints holds up neither the rounds nor a joiner."""

import json
import logging
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import hivetrain
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.protocol.messages import Heartbeat
from hivetrain.swarm import resync
from hivetrain.swarm.state_transfer import server
from hivetrain.swarm.state_transfer.catch_up import CatchUp
from tests.support.swarm import LOOPBACK, adamw, assert_identical, build_model, one_round, wait_until

BACKLOG = 12


@pytest.fixture(autouse=True)
def small_backlogs(monkeypatch):
    """Every peer's backlog holds `BACKLOG` updates."""
    monkeypatch.setattr("hivetrain.protocol.commit.Update.size", 1)
    monkeypatch.setattr("hivetrain.swarm.history._SMALLEST_BACKLOG_BYTES", BACKLOG)
    monkeypatch.setattr("hivetrain.swarm.history._BACKLOG_BYTES_PER_VALUE", 0)


def coordinate(swarm, folder, **settings):
    model = build_model(99, 8)
    settings = {"run_id": "test", "host_maddrs": LOOPBACK, "dashboard": False, "keep_checkpoints": 99, **settings}
    return swarm.enter_context(hivetrain.Coordinator(adamw(model), model=model, output_dir=folder, **settings))


def add_trainer(swarm, **settings):
    return swarm.add(build_model(len(swarm.trainers), 8), **settings)


def train_to(step, trainer):
    while trainer.opt.global_step < step:
        one_round([trainer])


@contextmanager
def blocked(owner, name):
    """Calls wait until the block ends. It gives an event that is set once one of them waits."""
    method, waits, may_go_on = getattr(owner, name), threading.Event(), threading.Event()
    setattr(owner, name, lambda *call: (waits.set(), may_go_on.wait(120), method(*call))[-1])
    try:
        yield waits
    finally:
        setattr(owner, name, method)
        may_go_on.set()


def saved_steps(folder):
    return sorted(checkpoint.progress.step for checkpoint in CheckpointStore(folder / "checkpoints", 99).whole())


def reported_steps(folder):
    return [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("strategy", ["gradients", "sparse"])
def test_rounds_go_on_during_a_checkpoint_and_the_next_waits_for_a_short_backlog(
    swarm, tmp_path, monkeypatch, strategy
):
    monkeypatch.setattr("hivetrain.coordinator.checkpointer._TIME_SHARE_WHILE_BEHIND", 1e-9)
    run = {"target_batch_size": 8, "max_steps": 12, "save_checkpoint_step_interval": 1, "strategy": strategy}
    coordinator = coordinate(swarm, tmp_path, **run)
    trainer = add_trainer(swarm, initial_peers=coordinator.addresses)
    with blocked(CheckpointStore, "save") as is_saving:
        train_to(1, trainer)
        assert is_saving.wait(60)
        train_to(12, trainer)
        assert coordinator.global_step == 1
    assert coordinator.wait(60)
    # From step 9 on, no more than a quarter of the backlog is left.
    assert saved_steps(tmp_path) == [1, 9, 10, 11, 12] and reported_steps(tmp_path) == [*range(1, 13)]


@pytest.mark.parametrize("strategy", ["gradients", "sparse"])
def test_rounds_go_on_until_the_backlog_is_full_and_even_then_a_peer_can_join(swarm, tmp_path, monkeypatch, strategy):
    def with_the_whole_backlog(joining, leaders, verify=CatchUp._verify):
        wait_until(lambda: len(joining._inbox.updates.pending) > BACKLOG or joining._inbox.sync.is_stale)
        verify(joining, leaders)

    coordinator = coordinate(swarm, tmp_path, target_batch_size=8, strategy=strategy)
    trainer, manager = add_trainer(swarm, initial_peers=coordinator.addresses), coordinator._manager
    with blocked(manager.replica, "before_commit"):
        train_to(BACKLOG + 1, trainer)
        wait_until(lambda: manager.leader_service._leader.paused)
        monkeypatch.setattr(CatchUp, "_verify", with_the_whole_backlog)
        joiner = add_trainer(swarm, initial_peers=coordinator.addresses)
        assert (coordinator.global_step, joiner.opt.global_step) == (0, BACKLOG + 1)
    one_round([trainer], [joiner])
    assert_identical([trainer, joiner])


def test_a_joiner_keeps_its_download_if_the_coordinator_begins_a_checkpoint(swarm, tmp_path, monkeypatch, caplog):
    coordinator = coordinate(swarm, tmp_path, target_batch_size=8, save_checkpoint_step_interval=1)
    donor, has_waited = add_trainer(swarm, initial_peers=coordinator.addresses), threading.Event()
    wait_until(lambda: coordinator._manager.members)
    caplog.set_level(logging.INFO, "hivetrain")

    def after_three_steps(*call, take_state=CatchUp._take_state):
        train_to(3, donor)
        take_state(*call)

    async def one_heartbeat(stream):
        stream.send(Heartbeat())
        has_waited.set()

    monkeypatch.setattr(CatchUp, "_take_state", after_three_steps)
    monkeypatch.setattr(server, "send_heartbeats", one_heartbeat)
    # The brief wait that a trainer gets is over at once.
    monkeypatch.setattr(server, "timing", SimpleNamespace(GRACE_SECONDS=0))
    with blocked(CheckpointStore, "save"):
        joining = swarm.start(lambda: add_trainer(swarm, initial_peers=coordinator.addresses))
        assert has_waited.wait(60) and coordinator.global_step <= 1
    assert_identical([donor, joining.result()])
    assert f"at step 3 from {donor.opt.peer_id}" in caplog.text and "Cannot take" not in caplog.text


def test_a_standby_that_keeps_falling_behind_skips_ahead_and_no_round_waits(swarm, tmp_path, monkeypatch):
    monkeypatch.setattr(resync, "MAX_RESYNCS", 1)
    founder = add_trainer(swarm, target_batch_size=8, max_steps=(last := 2 * (BACKLOG + 3)))
    standby = coordinate(swarm, tmp_path, standby=True, initial_peers=founder.opt.addresses)
    manager = standby._manager

    def and_another_step_comes(joining, leaders, verify=CatchUp._verify):
        verify(joining, leaders)
        one_round([founder])
        wait_until(lambda: manager.inbox.updates.pending)

    monkeypatch.setattr(CatchUp, "_verify", and_another_step_comes)
    for step in (BACKLOG + 2, last - 1):
        with blocked(manager.history, "wait_for_disk"):
            train_to(step, founder)
            wait_until(lambda: not manager.in_sync)
        wait_until(lambda step=step: standby.wait(0) or standby.global_step > step)
    assert standby.wait(60) and manager.resyncs == 2 and reported_steps(tmp_path) == [*range(1, last + 1)]
    assert {BACKLOG + 2, last - 1} < set(saved_steps(tmp_path))
    saved = load_file(tmp_path / "checkpoints" / f"step-{last}" / "model.safetensors")
    torch.testing.assert_close(saved, founder.model.state_dict(), rtol=0, atol=0)
