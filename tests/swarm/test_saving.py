"""`state_dict()` works at any moment, and is of one step."""

import copy
import signal
import threading

import torch

from hivetrain.protocol.sync import Cause
from tests.support.swarm import adamw, build_model, one_round, wait_until


def test_a_peer_that_the_run_has_left_behind_saves_the_step_that_it_is_at(swarm):
    founder, member = swarm.add(build_model(0, 8), target_batch_size=16), swarm.add(build_model(1, 8))
    one_round([founder, member])
    before, manager = copy.deepcopy(member.opt.state_dict()), member.manager
    manager.inbox.update_sync(Cause.MOVED_ON)
    founder.train(until=lambda trainer: trainer.opt.global_step == 4)
    manager.peer.runtime.loop.call_soon_threadsafe(member.manager.member.control_stream.greet_again)
    wait_until(lambda: manager.log.base.step == 4)

    for is_closed in (False, True):
        if is_closed:
            member.opt.close()
        saved = member.opt.state_dict()
        torch.testing.assert_close(saved["state"], before["state"], rtol=0, atol=0)
        assert saved["hivetrain"]["step"] == 1
        assert [samples for samples, _ in saved["hivetrain"]["accounts"].values()] == [8, 8]


def test_a_signal_handler_that_saves_in_the_middle_of_a_step_gets_the_whole_step(swarm):
    saved, is_saving = [], threading.Event()

    def save(*_):
        if not is_saving.is_set():
            is_saving.set()
            saved.append(copy.deepcopy(trainer.opt.state_dict()))

    def signalling_adamw(model):
        def signal_the_loop(*_):
            # Python puts off a signal that comes just before a thread blocks on a lock, so this repeats it.
            while not is_saving.wait(0.02):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

        (optimizer := adamw(model)).register_step_pre_hook(signal_the_loop)
        return optimizer

    trainer = swarm.add(build_model(0, 8), signalling_adamw, target_batch_size=8)
    swarm.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, save))
    trainer.micro_batch()
    assert (saved[0]["hivetrain"]["step"], [float(each["step"]) for each in saved[0]["state"].values()]) == (1, [1] * 4)
