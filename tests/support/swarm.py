"""Real peers on loopback, training a small model on data that any test can rebuild."""

import concurrent.futures
import contextlib
import hashlib
import logging
import subprocess
import sys
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from torch import nn

import hivetrain
from hivetrain.replica.state_tree import flatten
from hivetrain.swarm.pacing import Pacer

LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]
WIDTH = 256
ROOT = Path(__file__).parents[2]
# Slices are large enough here to make several parts.
STRATEGIES = {
    "gradients": {},
    "diloco": {"strategy": "diloco", "outer_momentum": 0.5},
    "sparse": {"strategy": "sparse"},
    "slices": {"strategy": "slices", "slice_fraction": 0.25},
}


def build_model(seed, hidden=768):
    """About 400,000 values, which is two parts for each of three reducers."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))


def samples_of(peer_id, start, stop):
    rows = [
        torch.randn(WIDTH, generator=torch.Generator().manual_seed(zlib.crc32(f"{peer_id}/{index}".encode())))
        for index in range(start, stop)
    ]
    return torch.stack(rows)


def loss_of(model, inputs):
    inputs = inputs.to(next(model.parameters()))
    return (model(inputs).float() - inputs.float().roll(1, dims=1)).square().mean()


def state_hash(model, optimizer):
    """Equal only if every bit of the shared weights and the shared optimizer's state is. It may be a `Replica`."""
    replica = getattr(optimizer, "_replica", optimizer)
    if getattr(replica, "_steps_locally", False):
        _, tensors = flatten([replica.strategy.shared, replica.outer_state])
    else:
        weights = dict(model.state_dict())
        if getattr(getattr(replica, "strategy", None), "is_ahead", False):
            real = dict(zip(replica.workings, replica.strategy.shared, strict=True))
            weights |= {name: real[each] for name, each in model.named_parameters() if each in real}
        _, tensors = flatten([weights, getattr(replica, "optimizer", replica).state_dict()["state"]])
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return hasher.hexdigest()


@dataclass
class Trainer:
    model: nn.Module
    opt: hivetrain.CollaborativeOptimizer
    batch_size: int
    loss_of: object = loss_of
    # The state's hash at each step that `step()` returned at.
    states: dict = field(default_factory=dict)

    @property
    def manager(self):
        return self.opt._manager

    def commits(self):
        log = self.manager.log
        return [entry.commit for entry in log.entries_after(log.base.step)]

    def backward(self):
        position = self.opt.position
        loss = self.loss_of(self.model, samples_of(self.opt.peer_id, position, position + self.batch_size))
        loss.backward()
        return loss

    def micro_batch(self):
        self.opt.step(loss=self.backward())
        self.opt.zero_grad()
        if self.opt.global_step not in self.states:
            self.states[self.opt.global_step] = state_hash(self.model, self.opt)

    def train(self, until=None):
        """Loop as a user's program does, keeping to the leader's quotas."""
        self.manager.training.pacer = Pacer(self.manager.inbox)
        self.manager.training.keep_to_quotas(self.batch_size)
        while not (self.opt.finished or (until is not None and until(self))):
            self.micro_batch()
        self.ignore_quotas()

    def ignore_quotas(self):
        """So that one thread can make several peers' micro-batches, in the order that a test chooses."""
        with contextlib.suppress(RuntimeError):
            self.manager.training.ignore_quotas()

    def crash(self):
        """To the others, a dead daemon is a dead peer."""
        socket = f"-listen={self.manager.peer.node.p2p._daemon_listen_maddr}"
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "p2pd" and socket in process.cmdline():
                    return process.kill()
        raise AssertionError("it has no daemon")

    @property
    def leads(self):
        return self.manager.leads

    @property
    def standbys(self):
        return [contact.peer for contact in self.manager.run.election.standby_list.standbys]

    def catch_up(self, step):
        """Apply commits without contributing."""
        while self.opt.global_step < step:
            self.manager.apply_next(1)
            self.states[self.opt.global_step] = state_hash(self.model, self.opt)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


class Swarm(contextlib.ExitStack):
    """The first peer founds the run and the others join it. Leaving the block stops them all."""

    def __init__(self):
        super().__init__()
        self.trainers = []
        # Run settings that a founder gets unless it is given others.
        self.run_settings = {}
        self._threads = self.enter_context(concurrent.futures.ThreadPoolExecutor(16))

    def add_on(self, host, *arguments, **settings):
        """A peer on a host of the `internet` fixture, which listens as a volunteer's does."""
        with host.entered():
            return self.add(*arguments, **{"host_maddrs": ["/ip4/0.0.0.0/tcp/0"], **settings})

    def add(self, model=None, optimizer=adamw, scheduler=None, batch_size=8, loss=loss_of, **settings):
        model = build_model(seed=len(self.trainers)) if model is None else model
        inner = optimizer(model)
        if self.trainers:
            settings.setdefault("initial_peers", self.trainers[0].opt.addresses)
        else:
            settings = {"target_batch_size": 48, **self.run_settings, **settings}
        opt = hivetrain.CollaborativeOptimizer(
            inner,
            model=model,
            scheduler=scheduler(inner) if scheduler else None,
            batch_size_per_step=batch_size,
            **{"run_id": "test", "host_maddrs": LOOPBACK, **settings},
        )
        self.trainers.append(Trainer(model, self.enter_context(opt), batch_size, loss))
        self.trainers[-1].ignore_quotas()
        return self.trainers[-1]

    def start(self, function, *arguments):
        return self._threads.submit(function, *arguments)

    def train(self, trainers=None, until=None):
        futures = [self.start(trainer.train, until) for trainer in trainers or self.trainers]
        for future in concurrent.futures.as_completed(futures):
            future.result()

    def spawn(self, *arguments, env=None):
        """A peer in a process of its own: see remote_peer.py."""
        command = [sys.executable, "-m", "tests.support.remote_peer", self.trainers[0].opt.addresses[0], *arguments]
        process = self.enter_context(subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True))
        self.callback(process.kill)
        process.peer_id = process.stdout.readline().strip()
        assert process.peer_id.startswith("Qm")
        return process


def assert_identical(trainers):
    """At every step that two of them were seen at, the last one included."""
    first, *others = trainers
    for other in others:
        assert other.opt.global_step == first.opt.global_step
        assert state_hash(other.model, other.opt) == state_hash(first.model, first.opt)
        if first.opt.finished:
            assert all(map(torch.equal, other.model.parameters(), first.model.parameters()))
        for step in first.states.keys() & other.states.keys():
            assert other.states[step] == first.states[step], f"the replicas differ at step {step}"


def one_round(contributors, everyone=()):
    """One micro-batch from each, which together fill a round."""
    step = contributors[0].opt.global_step + 1
    for trainer in contributors:
        trainer.micro_batch()
    for trainer in (*contributors, *everyone):
        trainer.catch_up(step)
    return contributors[0].opt.last_commit


def deals_seen_by(manager):
    """Gives a function that counts each reducer's parts in the latest plan."""
    plans, rounds = [], manager.allreduce
    planned = rounds.planned
    rounds.planned = lambda plan: (plans.append(plan), planned(plan))
    return lambda: Counter(plans[-1].reducer_of(part) for part in range(len(plans[-1].deal)))


def warnings_in(caplog):
    """But for the one that any open run begins with."""
    said = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    return [text for text in said if not text.startswith("This run is open")]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
