"""Gives a peer random numbers of its own, although every copy of a script sets the same seeds."""

import random
import secrets
from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from hivetrain.data.order import draw

# A generator may lie as deep as loader.dataset.dataset.transform.transforms[0].generator.
_DEEPEST = 6
# A longer collection is taken to hold samples, and is not searched for generators.
_LONGEST_COLLECTION = 64


def new_seed() -> int:
    """Draw a seed that is small enough for numpy, with room to add an epoch."""
    return secrets.randbelow(2**30)


def reseed_globals(seed: int) -> None:
    torch.manual_seed(_mix(seed, torch.randint(2**31, (), device="cpu")))
    random.seed(_mix(seed, random.random()))
    np.random.seed(_mix(seed, np.random.random()))


def reseed_loader(loader: object, seed: int) -> None:
    """Reseeds the generators of a loader, its sampler and its data set. A `DataLoader` gets a new `worker_init_fn`."""
    _reseed_generators(loader, seed, _DEEPEST, set())
    if isinstance(loader, DataLoader) and loader.worker_init_fn is not None:
        loader.worker_init_fn = _WorkerInit(loader.worker_init_fn, seed)


def _mix(seed: int, next_draw: object) -> int:
    """Derive a seed from a generator's next draw, so that those in step stay so, as workers sharing a stream must."""
    return draw(f"{seed}/{next_draw}") % 2**32


def _reseed_generators(owner: object, seed: int, depth: int, seen: set[int]) -> None:
    if depth < 0 or id(owner) in seen or isinstance(owner, type | ModuleType | torch.nn.Module | torch.Tensor):
        return
    seen.add(id(owner))
    if isinstance(owner, torch.Generator):
        owner.manual_seed(_mix(seed, torch.randint(2**31, (), generator=owner, device=owner.device)))
    elif isinstance(owner, random.Random | np.random.RandomState):
        owner.seed(_mix(seed, owner.random()))
    elif isinstance(owner, np.random.Generator):
        owner.bit_generator.state = type(owner.bit_generator)(_mix(seed, owner.random())).state
    else:
        if isinstance(owner, DistributedSampler):
            owner.seed = _mix(seed, owner.seed)
        for member in _members(owner):
            _reseed_generators(member, seed, depth - 1, seen)


def _members(owner: object) -> list[object]:
    if isinstance(owner, list | tuple | dict):
        members = owner.values() if isinstance(owner, dict) else owner
        return list(members) if len(owner) <= _LONGEST_COLLECTION else []
    return list(getattr(owner, "__dict__", {}).values())


class _WorkerInit:
    """Calls the user's `worker_init_fn` and then reseeds, since that function may set a fixed seed."""

    def __init__(self, users: Callable[[int], None], seed: int) -> None:
        self._users, self._seed = users, seed

    def __call__(self, worker_id: int) -> None:
        self._users(worker_id)
        reseed_globals(self._seed)
        if (worker := get_worker_info()) is not None:
            _reseed_generators(worker.dataset, self._seed, _DEEPEST, set())
