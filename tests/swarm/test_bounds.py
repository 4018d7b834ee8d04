"""What a long run keeps does not grow with it."""

import threading

import torch

import hivetrain
from hivetrain.storage import commit_log
from hivetrain.storage.state_dir import StateDir
from tests.support.swarm import LOOPBACK, wait_until

RUN = {"run_id": "r", "host_maddrs": LOOPBACK, "batch_size_per_step": 1}


def optimizer(**settings):
    weight = torch.nn.Parameter(torch.ones(4))
    return hivetrain.CollaborativeOptimizer(torch.optim.SGD([weight], lr=0.1), **RUN, **settings), weight


def test_a_temporary_commit_log_is_bounded_and_keeps_the_accounts(monkeypatch):
    monkeypatch.setattr(commit_log, "TEMPORARY_BYTES_KEPT", 10_000)
    opt, weight = optimizer(target_batch_size=1)
    with opt:
        while opt.global_step < 100:
            weight.square().sum().backward()
            opt.step()
            opt.zero_grad()
        log = opt._manager.log
        assert commit_log.size_of(log._file) < 25_000 and opt.committed_samples == 100
        assert [entry.commit.step for entry in log.entries_after(log.base.step)] == [*range(log.base.step + 1, 101)]
        assert log.accounts_at(log.base.step)[opt.peer_id].samples == log.base.step > 0
        with optimizer(initial_peers=opt.addresses)[0] as joiner:
            assert joiner.global_step == 100


def test_a_leader_with_a_slow_disk_waits_for_it_and_keeps_every_update(tmp_path, monkeypatch):
    disk_works, keep = threading.Event(), StateDir.keep_update
    monkeypatch.setattr(StateDir, "keep_update", lambda *call: (disk_works.wait(60), keep(*call)))
    monkeypatch.setattr("hivetrain.swarm.history._SMALLEST_BACKLOG_BYTES", 1)
    kept, model = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    run = {"run_id": "r", "host_maddrs": LOOPBACK}
    own = {"target_batch_size": 1, "max_steps": 100, "dashboard": False, "output_dir": tmp_path}

    def train():
        while not opt.finished:
            model(torch.ones(64)).square().mean().backward()
            opt.step()
            opt.zero_grad()

    with (
        hivetrain.Coordinator(torch.optim.SGD(kept.parameters(), lr=0.001), model=kept, **run, **own) as coordinator,
        hivetrain.CollaborativeOptimizer(
            torch.optim.SGD(model.parameters(), lr=0.001), model=model, initial_peers=coordinator.addresses, **RUN
        ) as opt,
    ):
        (training := threading.Thread(target=train)).start()
        try:
            wait_until(lambda: coordinator._manager.leader_service._leader.paused)
            assert coordinator.global_step <= 5 and opt.global_step < 50
        finally:
            disk_works.set()
            training.join()
        assert coordinator.wait(60)
    assert len(list((tmp_path / "state" / "updates").glob("*.bin"))) == 100
