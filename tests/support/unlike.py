"""Optimizers that round as other hardware does, and replicas that take the same steps in one process.

`python -m tests.support.unlike adamw 0.1 1000000` prints how far two such replicas drift, given the
optimizer (adamw or lamb), its weight decay and the number of steps.
"""

import functools
import sys
from types import SimpleNamespace

import torch
import torch_optimizer
from torch import nn

from hivetrain.replica.drift import Drift
from hivetrain.replica.replica import Replica, disagreement
from tests.support import cuda_adamw


class Lamb(torch_optimizer.Lamb):
    """LAMB with exact norms, and with each formula rounded once, as a GPU's fused multiply-adds would."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weights in (each for each in group["params"] if each.grad is not None):
                state, gradient = self.state[weights], weights.grad.double()
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(weights), exp_avg_sq=torch.zeros_like(weights))
                state["step"] += 1
                mean = state["exp_avg"].copy_(_average(state["exp_avg"], gradient, beta1))
                square = state["exp_avg_sq"].copy_(_average(state["exp_avg_sq"], gradient * gradient, beta2))
                direction = (mean / (square.sqrt() + group["eps"])).double().add_(weights, alpha=group["weight_decay"])
                weight_norm, adam_norm = min(float(weights.double().norm()), self.clamp_value), float(direction.norm())
                ratio = weight_norm / adam_norm if weight_norm and adam_norm else 1
                state.update(weight_norm=weight_norm, adam_norm=adam_norm, trust_ratio=ratio)
                correction = (1 - beta2 ** state["step"]) ** 0.5 / (1 - beta1 ** state["step"]) if self.debias else 1
                weights.copy_(direction.mul_(-group["lr"] * correction * ratio).add_(weights))


def _average(average, value, beta):
    # Every kernel casts Python's numbers to fp32.
    kept, added = torch.tensor([beta, 1 - beta]).tolist()
    return (value * added).add_(average, alpha=kept)


class AdamW(cuda_adamw.AdamW):
    """A kernel with biases that no rounding of the options foresees."""

    # What it adds to each squared gradient, and takes from each weight at every step, as fractions of them.
    _square_bias, _shrinkage = 1.3e-5, 0.0

    def biased(self, shrinkage):
        self._shrinkage = shrinkage
        return self

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for group in self.param_groups:
            for weights in (each for each in group["params"] if each.grad is not None):
                extra = (1 - group["betas"][1]) * self._square_bias
                self.state[weights]["exp_avg_sq"].addcmul_(weights.grad, weights.grad, value=extra)
                weights.sub_(weights, alpha=self._shrinkage)


class Pair:
    """Two replicas of one tensor, which step on the same random gradients, and compare fingerprints as peers do."""

    def __init__(self, leaders_optimizer, members_optimizer, values=2048, portable=True):
        self._generator = torch.Generator().manual_seed(0)
        weights = 0.02 * torch.randn(values, generator=self._generator)
        # As in a real model, the gradients' sizes span orders of magnitude.
        self._sizes = 1e-3 * torch.randn(values, generator=self._generator).exp()
        kinds = (leaders_optimizer, members_optimizer)
        self.leader, self.member = (Replica(kind([nn.Parameter(weights.clone())])) for kind in kinds)
        self.drift, self.step = Drift(), 0
        for replica in (self.leader, self.member):
            commit = SimpleNamespace(groups=[{}], latest_rate_scale=None, portable=portable, outer=None)
            replica.schedule.begin(commit)

    def gradient(self):
        return torch.randn(self._sizes.shape, generator=self._generator).mul_(self._sizes)

    def train(self, steps, replicas=None):
        for _ in range(steps):
            gradient = self.gradient()
            for replica in replicas or (self.leader, self.member):
                replica.descend([gradient])
        self.step += steps

    def set_rate(self, rate):
        for replica in (self.leader, self.member):
            replica.optimizer.param_groups[0]["lr"] = rate

    def fault(self):
        seed = self.step.to_bytes(32)
        mine, leaders = (r.fingerprint(seed).model_copy(update={"step": self.step}) for r in (self.member, self.leader))
        return disagreement(mine, leaders) or (None if self.drift.record(mine, leaders) else "weights")

    def distance(self):
        mine, leaders = (replica.masters[0].detach().double() for replica in (self.member, self.leader))
        return float((mine - leaders).norm() / leaders.norm())


def _measure(name, weight_decay, steps):
    fused = functools.partial(torch.optim.AdamW, fused=True)
    kinds = {"adamw": (fused, cuda_adamw.AdamW), "lamb": (torch_optimizer.Lamb, Lamb)}[name]
    pair = Pair(*(functools.partial(kind, lr=1e-3, weight_decay=weight_decay) for kind in kinds), values=1024)
    faults = largest = 0
    while pair.step < steps:
        # The rate stays level, and falls to zero over the last fifth.
        pair.set_rate(1e-3 * min(1, 5 * (1 - pair.step / steps)))
        pair.train(500)
        faults, largest = faults + bool(pair.fault()), max(largest, pair.distance())
        if pair.step in (1000, 10_000) or pair.step % (steps // 10) == 0:
            print(f"step {pair.step}: at most {largest:.1e} apart, {faults} faults, refresh {pair.drift.needs_refresh}")


if __name__ == "__main__":
    _measure(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
