"""A coordinator's part in a run, without its command around it."""

import copy

import pytest
import torch

from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.replica.replica import Replica
from hivetrain.storage.state_dir import StateDir
from hivetrain.swarm.bootstrap import found_run
from hivetrain.swarm.peer.peer import Peer
from tests.support.swarm import LOOPBACK, adamw, build_model, state_hash


class Leader:
    """A leader that does not train, with a checkpoint in memory."""

    def __init__(self, swarm, folder):
        self.swarm, self.folder, self.maddrs, self.saved = swarm, folder, LOOPBACK, None

    def start(self, **settings):
        peer_settings = PeerSettings(host_maddrs=self.maddrs, identity_path=self.folder / "key")
        self.peer = self.swarm.enter_context(Peer(peer_settings))
        self.maddrs, self.model = self.peer.listen_maddrs, build_model(99)
        optimizer = adamw(self.model)
        self.replica = Replica(optimizer, self.model, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        if self.saved:
            self.model.load_state_dict(self.saved[0])
            self.replica.load_training_state(copy.deepcopy(self.saved[1]))
        run = RunSettings(**{"run_id": "test", "target_batch_size": 8, **self.swarm.run_settings, **settings})
        self.run = found_run(self.peer, self.replica, run, folder=StateDir(self.folder), trains=False)
        self.swarm.callback(self.run.close)

    def train_to(self, step, trainer):
        trainer.train(until=lambda trainer: trainer.opt.global_step == step)
        while self.replica.step < step:
            self.run.apply_next(1)
        assert state_hash(self.model, self.replica) == state_hash(trainer.model, trainer.opt)
        assert self.run.commit_at(step).learning_rate == pytest.approx(1e-3 * 0.5 ** (step - 1))

    def stop(self):
        self.run.close()
        self.peer.close()
