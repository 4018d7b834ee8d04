"""A training peer in a process of its own: `python -m tests.support.remote_peer ADDRESS [FAULT STEP]`.

It prints its peer id once it has joined, and a JSON report when the run ends. From STEP on, in the first round
that it contributes to, the fault `kill_contributor`, `kill_reducer` or `suspend` strikes after its first part.
"""

import json
import os
import signal
import sys
import time

import torch

from hivetrain.protocol.messages import Contribution
from hivetrain.swarm.allreduce.data_stream import DataStream
from hivetrain.swarm.allreduce.reducer_streams import ReducerStreams
from tests.support.swarm import Swarm, state_hash


def inject(fault, step, trainer):
    def strike():
        plan = trainer.manager.allreduce.member.plan
        if plan is not None and plan.parent.step + 1 >= step and trainer.opt.peer_id in plan.contributors:
            # With the loop held here nothing more is sent, while the daemon passes on what it has.
            time.sleep(0.2)
            print(json.dumps({"step": plan.parent.step + 1}), flush=True)
            ReducerStreams.send, DataStream.send = send_up, send_down
            os.kill(os.getpid(), signal.SIGSTOP if fault == "suspend" else signal.SIGKILL)

    def send_up_then_strike(self, action):
        send_up(self, action)
        if isinstance(action.message, Contribution) and self._links[action.reducer.peer].data_stream is not None:
            strike()

    def send_down_then_strike(self, message, outgoing=None):
        send_down(self, message, outgoing)
        if outgoing is not None and outgoing.is_mean:
            strike()

    send_up, send_down = ReducerStreams.send, DataStream.send
    if fault == "kill_reducer":
        DataStream.send = send_down_then_strike
    else:
        ReducerStreams.send = send_up_then_strike


def main(address, fault=None, step=0):
    with Swarm() as swarm:
        trainer = swarm.add(initial_peers=[address], target_batch_size=None, client_mode=fault == "kill_contributor")
        print(trainer.opt.peer_id, flush=True)
        if fault is not None:
            inject(fault, int(step), trainer)
        trainer.train()
        report = {
            "resyncs": trainer.manager.resyncs,
            "state": state_hash(trainer.model, trainer.opt),
            "kernels": torch.backends.cpu.get_cpu_capability(),
        }
    print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
