"""Counts the samples in a batch of any structure."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from hivetrain.errors import ConfigError


def count_samples(batch: Any, loader: Any) -> int:
    """The loader's batch size, unless the batch is a shorter last one. A flattened batch's shape would mislead."""
    # Accelerate's loaders wrap a plain DataLoader.
    loader = getattr(loader, "base_dataloader", loader)
    full = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if not isinstance(full, int):
        if not (size := next(_possible_sizes(batch), 0)):
            raise ConfigError("cannot count the samples in a batch; give its DataLoader a batch_size")
        return size
    sizes = list(_possible_sizes(batch))
    if full in sizes or getattr(loader.batch_sampler, "drop_last", False):
        return full
    last_sizes: range | list[int] = range(1, full)
    if not isinstance(loader.dataset, IterableDataset) and hasattr(sampler := _sampler_of(loader), "__len__"):
        last_sizes = [len(sampler) % full or full]
    return next((size for size in sizes if size in last_sizes), full)


def _sampler_of(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.dataset)


def _possible_sizes(batch: Any) -> Iterator[int]:
    """Yield the sizes that the batch might have, the likeliest first."""
    if isinstance(batch, Mapping):
        positions = batch.get("position_ids")
        if positions is not None and getattr(positions, "shape", ())[:-1] == (1,):
            # A padding-free batch is one row, in which each sample counts its positions from the same start.
            yield int((positions == positions[0, 0]).sum())
        for value in batch.values():
            yield from _possible_sizes(value)
    elif shape := getattr(batch, "shape", ()):
        yield shape[0]
    elif dataclasses.is_dataclass(batch):
        for field in dataclasses.fields(batch):
            yield from _possible_sizes(getattr(batch, field.name))
    elif isinstance(batch, list | tuple):
        # A list holds either a batch's columns, or its samples one by one.
        for value in batch:
            yield from _possible_sizes(value)
        yield len(batch)
