"""CollaborativeOptimizer as a torch optimizer, and as a guest in the caller's process."""

import asyncio
import gc
import io
import os
import signal
import subprocess
import sys
import textwrap
import threading

import psutil
import pytest
import torch

import hivetrain
from tests.support.swarm import LOOPBACK, ROOT, adamw, assert_identical, build_model, state_hash, wait_until


def found(**arguments):
    defaults = {"run_id": "test", "target_batch_size": 8, "host_maddrs": LOOPBACK}
    return hivetrain.CollaborativeOptimizer(adamw(build_model(0, 8)), **{**defaults, **arguments})


def footprint():
    gc.collect()
    process = psutil.Process()
    return len(process.children(recursive=True)), threading.active_count(), process.num_fds()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"initial_peers": []}, "initial_peers"),
        ({"initial_peers": ["localhost:1337"]}, "initial_peers"),
        ({"target_batch_size": None}, "a founder needs target_batch_size"),
        ({"target_batch_size": 0}, "target_batch_size"),
        ({"compression": "int3"}, "compression"),
        ({"max_stepz": 3}, "max_steps"),
        ({"batch_size_per_step": 0}, "batch_size_per_step"),
        ({"client_mode": True}, "client mode cannot found"),
        ({"scheduler": torch.optim.lr_scheduler.StepLR(adamw(build_model(0, 8)), 1)}, "built on the optimizer"),
    ],
)
def test_a_bad_argument_is_one_line_and_leaves_nothing_running(arguments, message):
    before = footprint()
    with pytest.raises(hivetrain.HivetrainError, match=message) as raised:
        found(**arguments)
    assert "\n" not in str(raised.value)
    assert footprint()[:2] == before[:2]


def test_a_bad_step_keeps_the_gradients(swarm):
    trainer = swarm.add(target_batch_size=8)
    trainer.backward()
    for bad in ({"batch_size": -1}, {"weight": float("nan")}, {"loss": torch.ones(2)}):
        with pytest.raises(hivetrain.HivetrainError, match=next(iter(bad))):
            trainer.opt.step(**bad)
    trainer.opt.step()
    assert trainer.opt.global_step == 1


def test_it_is_a_torch_optimizer(swarm):
    trainer = swarm.add(target_batch_size=8)
    opt, calls = trainer.opt, []
    assert isinstance(opt, torch.optim.Optimizer)
    opt.register_step_post_hook(lambda *arguments: calls.append(opt.global_step))
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, gamma=0.5)
    for _ in range(2):
        loss = opt.step(trainer.backward)
        scheduler.step()
    assert calls == [1, 2]
    assert (opt.last_commit.learning_rate, opt.last_commit.loss) == (0.0005, loss.item())
    assert "lr" in repr(opt)
    opt.load_state_dict(opt.state_dict())
    opt.close()
    with pytest.raises(hivetrain.HivetrainError, match="closed"):
        opt.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_state_resumes_exactly(swarm, tmp_path, dtype):
    def founder(seed):
        return swarm.add(
            build_model(seed).to(dtype),
            scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2),
            initial_peers=None,
            target_batch_size=8,
            max_steps=6,
            identity_path=tmp_path / "key",
        )

    first = founder(0)
    first.train(until=lambda trainer: trainer.opt.global_step == 3)
    torch.save({"model": first.model.state_dict(), "opt": first.opt.state_dict()}, file := io.BytesIO())
    first.train()
    first.opt.close()

    saved, second = torch.load(io.BytesIO(file.getvalue())), founder(1)
    second.model.load_state_dict(saved["model"])
    second.opt.load_state_dict(saved["opt"])
    assert second.opt.global_step == 3
    joiner = swarm.add(build_model(2).to(dtype), initial_peers=second.opt.addresses)
    second.train()
    joiner.catch_up(6)
    assert_identical([first, second, joiner])
    with pytest.raises(hivetrain.HivetrainError, match="a run that has begun"):
        joiner.opt.load_state_dict(saved["opt"])


def test_load_state_from_peers_undoes_a_local_change(swarm):
    founder, joiner = swarm.add(target_batch_size=8), swarm.add()
    founder.micro_batch()
    joiner.model[0].weight.data.zero_()
    joiner.opt.load_state_from_peers()
    assert_identical(swarm.trainers)


def test_weights_change_only_inside_step(swarm):
    founder, joiner = swarm.add(target_batch_size=8), swarm.add()
    before = state_hash(joiner.model, joiner.opt)
    founder.micro_batch()
    wait_until(lambda: joiner.manager.inbox.updates.pending)
    assert (joiner.opt.global_step, state_hash(joiner.model, joiner.opt)) == (0, before)


def test_an_interrupt_stops_the_wait_and_leaves_the_peer_in(swarm):
    founder = swarm.add(target_batch_size=8, min_peers=2)

    def interrupt_the_wait():
        wait_until(lambda: founder.manager._roles.leader_service._leader.member_table.waiting_samples(0, 0))
        os.kill(os.getpid(), signal.SIGINT)

    swarm.start(interrupt_the_wait)
    with pytest.raises(KeyboardInterrupt):
        founder.micro_batch()
    joiner = swarm.add()
    founder.catch_up(1)
    joiner.catch_up(1)
    assert founder.opt.committed_samples == 8
    assert_identical(swarm.trainers)


def test_an_interrupt_never_tears_a_step(swarm):
    founder, joiner = swarm.add(target_batch_size=8), swarm.add()
    founder.manager.replica.optimizer.register_step_pre_hook(
        lambda *arguments: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        founder.micro_batch()
    joiner.catch_up(1)
    assert_identical(swarm.trainers)


def test_a_step_that_raises_is_never_taken_twice(swarm):
    founder, joiner = swarm.add(target_batch_size=8), swarm.add()
    hook = joiner.manager.replica.optimizer.register_step_post_hook(lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        joiner.micro_batch()
    hook.remove()
    founder.catch_up(1)
    joiner.micro_batch()
    assert_identical(swarm.trainers)


def test_a_cell_run_again_inside_an_event_loop_leaves_nothing():
    async def notebook():
        for _ in range(3):
            opt = found()
            gc.collect()
            assert footprint()[0] == before[0] + 2
        opt.close()

    found().close()
    before = footprint()
    asyncio.run(notebook())
    assert footprint() == before


GUEST = """
    import logging, os, signal, sys, time, psutil, torch, torch.multiprocessing

    def settings():
        return (torch.multiprocessing.get_sharing_strategy(), torch.get_num_threads(), logging.getLevelName(30),
                logging.root.handlers[:], [signal.getsignal(number) for number in signal.Signals])

    before = settings()
    import hivetrain
    model = torch.nn.Linear(4, 4)
    opt = hivetrain.CollaborativeOptimizer(torch.optim.SGD(model.parameters()), run_id="guest", target_batch_size=1,
                                           batch_size_per_step=1, host_maddrs=["/ip4/127.0.0.1/tcp/0"])
    try:
        os.killpg(0, signal.SIGINT)
        time.sleep(30)
    except KeyboardInterrupt:
        model(torch.ones(4)).sum().backward()
        opt.step()
    assert opt.global_step == 1 and settings() == before
    print(*(child.pid for child in psutil.Process().children(recursive=True)))
"""


def test_a_script_that_is_interrupted_and_never_closes(tmp_path_factory):
    temp = tmp_path_factory.mktemp("t")
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(GUEST)],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(temp)},
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert [psutil.pid_exists(int(pid)) for pid in result.stdout.split()] == [False, False]
    assert not list(temp.glob("hivetrain-*"))
