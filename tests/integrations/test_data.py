"""Peers that build their loaders from one script must draw different samples, and count them rightly."""

import dataclasses
import itertools
import random

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from hivetrain.errors import ConfigError
from hivetrain.integrations.batch_size import count_samples
from hivetrain.integrations.rotation import rotated
from hivetrain.integrations.seeding import reseed_globals, reseed_loader

NUMBERS = list(range(256))


class Drawn(IterableDataset):
    def __init__(self, draw, source=None):
        self.draw, self.source = draw, source

    def __iter__(self):
        while True:
            yield self.draw(self.source)


class Listed(IterableDataset):
    def __init__(self, numbers=NUMBERS):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


def seeded():
    return torch.Generator().manual_seed(0)


def uniform(source):
    return (source or np.random).random()


RANDOM = {
    "shuffle": lambda: DataLoader(NUMBERS, 4, shuffle=True),
    "the loader's generator": lambda: DataLoader(NUMBERS, 4, shuffle=True, generator=seeded()),
    "the sampler's generator": lambda: DataLoader(NUMBERS, 4, sampler=RandomSampler(NUMBERS, generator=seeded())),
    "random": lambda: DataLoader(Drawn(lambda _: random.random()), 4),
    "numpy": lambda: DataLoader(Drawn(uniform), 4),
    "an own Random": lambda: DataLoader(Drawn(uniform, random.Random(0)), 4),
    "an own Generator": lambda: DataLoader(Drawn(uniform, np.random.default_rng(0)), 4),
    "a worker's seed": lambda: DataLoader(Drawn(uniform), 4, num_workers=1, worker_init_fn=np.random.seed),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", RANDOM)
def test_reseeding_reaches(name):
    def first_batches(peers_seed):
        transformers.set_seed(42)
        loader = RANDOM[name]()
        reseed_globals(peers_seed)
        reseed_loader(loader, peers_seed)
        return [batch.tolist() for batch in itertools.islice(loader, 2)]

    assert first_batches(1) == first_batches(1) != first_batches(2)


def sharded():
    return datasets.Dataset.from_dict({"n": NUMBERS}).to_iterable_dataset(num_shards=32)


FIXED = {
    "unshuffled": lambda: DataLoader(NUMBERS, 4),
    "DistributedSampler": lambda: DataLoader(NUMBERS, 4, sampler=DistributedSampler(NUMBERS, 1, 0)),
    "ready batches": lambda: DataLoader(torch.arange(256).split(4), batch_size=None),
    "a list": lambda: list(torch.arange(256).split(4)),
    "a stream": lambda: DataLoader(Listed(), 4),
    "shards": lambda: DataLoader(sharded(), 4, collate_fn=lambda rows: torch.tensor([row["n"] for row in rows])),
}


@pytest.mark.parametrize("name", FIXED)
def test_a_joiner_starts_elsewhere_and_its_epoch_is_still_every_sample_once(name):
    epochs = [
        torch.cat(list(loader)).tolist() for loader in (FIXED[name](), *(rotated(FIXED[name](), n) for n in (1, 2)))
    ]
    assert len({epoch[0] for epoch in epochs}) == 3
    assert [sorted(epoch) for epoch in epochs] == [NUMBERS] * 3


def test_a_stream_that_counting_has_used_up_is_refused():
    with pytest.raises(ConfigError, match="only once"):
        list(rotated(DataLoader(Listed(iter(NUMBERS)), 4), 1))


@dataclasses.dataclass
class Pair:
    table: torch.Tensor
    points: torch.Tensor


COLLATORS = {
    "flattened": lambda rows: transformers.DataCollatorWithFlattening()([{"input_ids": [1, 2, 3]} for _ in rows]),
    "time first": lambda rows: torch.zeros(7, len(rows)).unbind(),
    "nested": lambda rows: {"scale": torch.tensor(1.0), "views": [{"image": torch.zeros(len(rows), 3)}] * 2},
    "images of any size": lambda rows: ([torch.zeros(3, 5, 5) for _ in rows], [{} for _ in rows]),
    "texts": lambda rows: ["text"] * len(rows),
    "a dataclass": lambda rows: Pair(torch.zeros(100), torch.zeros(len(rows))),
}


@pytest.mark.parametrize("name", COLLATORS)
def test_samples_are_counted_in(name):
    loader = DataLoader(range(21), 8, collate_fn=COLLATORS[name])
    assert [count_samples(batch, loader) for batch in loader] == [8, 8, 5]


def test_a_loader_with_no_batch_size_needs_a_batch_that_has_one():
    assert count_samples({"points": torch.zeros(5, 2)}, loader=[]) == 5
    with pytest.raises(ConfigError, match="batch_size"):
        count_samples(object(), loader=[])
