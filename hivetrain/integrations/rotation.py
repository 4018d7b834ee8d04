"""Makes a joiner start each epoch at a place of its own, so that data in a fixed order differs between peers too."""

import contextlib
import itertools
import random
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from hivetrain.errors import ConfigError

# A stream must be read in order to be skipped, so a longer one is left in its order.
_LONGEST_STREAM_BATCHES = 1000


def rotated(loader: Any, seed: int) -> Any:
    """Return what to read in place of `loader`. A `DataLoader` may be changed in place and returned."""
    # Accelerate's loaders wrap a plain DataLoader.
    base = getattr(loader, "base_dataloader", loader)
    if not isinstance(base, DataLoader):
        return loader if isinstance(loader, Iterator) else _RotatedStream(loader, seed)
    # A DataLoader's own setter refuses these attributes once it is built.
    attributes, dataset = vars(base), base.dataset
    if not isinstance(dataset, IterableDataset):
        name = "sampler" if base.batch_sampler is None else "batch_sampler"
        attributes[name] = _RotatedSampler(attributes[name], seed)
    elif _has_shards(dataset):
        # This changes the order in which the shards are read, and buffers nothing.
        attributes["dataset"] = dataset.shuffle(seed, buffer_size=1)  # type: ignore[attr-defined]
    elif not isinstance(dataset, Iterator):
        return _RotatedStream(loader, seed)
    return loader


def _has_shards(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(dataset, datasets.IterableDataset) and dataset.num_shards > 1


class _Rotated:
    def __init__(self, original: Any, seed: int) -> None:
        self._original, self._random = original, random.Random(seed)

    def _draw_start(self, length: int) -> int:
        """Draw where to start. It avoids 0, which is where the founder starts."""
        return self._random.randrange(1, length) if length > 1 else 0

    def _known_length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self._original)
        return None

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        # While it is being unpickled, it has no `_original` yet.
        if name == "_original":
            raise AttributeError(name)
        return getattr(self._original, name)


class _RotatedSampler(_Rotated):
    def __iter__(self) -> Iterator[Any]:
        indices = iter(self._original)
        passed = list(itertools.islice(indices, self._draw_start(self._known_length() or 0)))
        yield from indices
        yield from passed


class _RotatedStream(_Rotated):
    _length: int | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._length is None:
            self._length = self._known_length() or _count(self._original, _LONGEST_STREAM_BATCHES + 1)
        start = self._draw_start(self._length) if self._length <= _LONGEST_STREAM_BATCHES else 0
        yield from itertools.islice(self._original, start, None)
        if start and not (yield from _first(self._original, start)):
            raise ConfigError("the training set can be read only once; its __iter__ must start again each time")


def _count(batches: Iterable[Any], limit: int) -> int:
    return sum(1 for _ in itertools.islice(batches, limit))


def _first(batches: Iterable[Any], limit: int) -> Generator[Any, None, bool]:
    """Yield the first `limit` batches, and return whether there were any."""
    has_any = False
    for batch in itertools.islice(batches, limit):
        has_any = True
        yield batch
    return has_any
