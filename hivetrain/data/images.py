"""Labelled images, from IDX files or the Hub, as one file of tensors that trainers fetch."""

import glob
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError

from hivetrain import extras
from hivetrain.config.base import quote
from hivetrain.config.data import DataSettings, hub_name
from hivetrain.config.text_files import unreadable
from hivetrain.data.order import Order
from hivetrain.data.sharding import HELD_OUT_PERCENT
from hivetrain.data.sources import choose_split, held_out_split
from hivetrain.data.unpacking import unpacked
from hivetrain.errors import ConfigError

_IDX_NAME = re.compile(r"(?P<split>train|t10k|test)[-_](?P<kind>images|labels)[-_.]idx[13][-_.]ubyte(\.\w+)?$", re.I)
_MOST_BYTES = 1 << 31
_IMAGES_VERSION = "1"


class Labelled(NamedTuple):
    images: np.ndarray  # uint8: count, height, width and any channels
    labels: np.ndarray


class ImageFile(NamedTuple):
    content: bytes
    shape: list[int]
    classes: int


def pack_images(settings: DataSettings) -> ImageFile:
    if settings.data is None:
        raise ConfigError("image_classification has no data; pass --data ylecun/mnist, or a folder of IDX files")
    training, test = _read(settings.data, settings)
    if settings.eval_data:
        given, its_test = _read(settings.eval_data, DataSettings())
        test = its_test or given
    if test is None:
        # Hold out every twentieth image, since such files are often sorted by class.
        held = np.arange(len(training.labels)) % (100 // HELD_OUT_PERCENT) == 0
        training, test = (Labelled(training.images[rows], training.labels[rows]) for rows in (~held, held))
    if not (len(training.labels) and len(test.labels)) or training.images.shape[1:] != test.images.shape[1:]:
        raise ConfigError(f"{quote(settings.data)} needs training and test images of one size; check --data")
    tensors = {"images": training.images, "labels": training.labels}
    tensors |= {"test_images": test.images, "test_labels": test.labels}
    content = safetensors.numpy.save(tensors, {"hivetrain_data": _IMAGES_VERSION})
    return ImageFile(content, list(test.images.shape[1:]), 1 + int(max(training.labels.max(), test.labels.max())))


def _read(data: list[str], settings: DataSettings) -> tuple[Labelled, Labelled | None]:
    return _from_the_hub(data[0], settings) if len(data) == 1 and hub_name(data[0]) else _from_idx(data)


def _from_idx(data: list[str]) -> tuple[Labelled, Labelled | None]:
    groups = (Path(each).iterdir() if Path(each).is_dir() else map(Path, glob.glob(each)) for each in data)
    paths = sorted(path for group in groups for path in group)
    found: dict[tuple[bool, str], Path] = {}
    for path in paths:
        if path.is_file() and (name := _IDX_NAME.search(path.name)):
            other = found.setdefault((name["split"].lower() == "train", name["kind"].lower()), path)
            # A file may lie beside its own archive.
            if not path.name.startswith(other.name):
                raise ConfigError(f"{quote(other)} and {quote(path)} are of two data sets; name one with a glob")

    def read(is_training: bool) -> Labelled:
        for kind, dimensions in (("images", 3), ("labels", 1)):
            if (is_training, kind) not in found:
                name = f"{'train' if is_training else 't10k'}-{kind}-idx{dimensions}-ubyte"
                raise ConfigError(f"{quote(data)} has no {name}; give --data the folder of IDX files, or a Hub name")
        images, labels = (read_idx(found[is_training, kind]) for kind in ("images", "labels"))
        if images.ndim < 3 or labels.shape != images.shape[:1]:
            raise ConfigError(
                f"{quote(found[is_training, 'labels'])} does not have one label an image; fetch both again"
            )
        return Labelled(images, labels.astype(np.int64))

    return read(True), read(False) if any(not is_training for is_training, _ in found) else None


def read_idx(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file, unpacked(file, str(path)) as stream:
            content = stream.read()
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        kind, dimensions = struct.unpack_from(">3sB", content)
        if kind != b"\0\0\x08" or not dimensions:
            raise ValueError
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (ValueError, struct.error):
        raise ConfigError(f"{quote(path)} is not a whole IDX file of bytes; fetch it again") from None


def _from_the_hub(data: str, settings: DataSettings) -> tuple[Labelled, Labelled | None]:
    from hivetrain.data.hub import HubDataset

    extras.require("PIL", "an image data set on the Hub")
    dataset = HubDataset(data, settings)
    with dataset.asking():
        splits = dataset.builder().as_streaming_dataset()
        training = choose_split(splits, settings.data_split)
        held_out = "test" if "test" in splits and training != "test" else held_out_split(splits, training)
        test = _decode(splits[held_out], dataset.name) if held_out else None
        return _decode(splits[training], dataset.name), test


def _decode(split: Any, name: str) -> Labelled:
    kinds = {type(feature).__name__: column for column, feature in reversed((split.features or {}).items())}
    if "Image" not in kinds or not (label := kinds.get("ClassLabel") or ("label" in split.features and "label")):
        raise ConfigError(f"{name} has no columns of images and of class labels; check --data and --data_config")
    images, labels = [], []
    for row in split:
        image = row[kinds["Image"]]
        images.append(np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB")))
        labels.append(int(row[label]))
        if images[-1].shape != images[0].shape or len(images) * images[0].size > _MOST_BYTES or labels[-1] < 0:
            raise ConfigError(
                f"{name}, row {len(images)}: this task takes labelled images of one size, and 2 GB of them at most; "
                "write a task of your own for others"
            )
    return Labelled(np.stack(images), np.array(labels, np.int64))


class Images:
    """The file that `pack_images` made. Its bytes are not trusted."""

    def __init__(self, path: Path, shape: list[int], classes: int, seed: int) -> None:
        self._seed = seed
        try:
            tensors = safetensors.numpy.load_file(path)
            self._training, self._test = (Labelled(tensors[f"{n}images"], tensors[f"{n}labels"]) for n in ("", "test_"))
            for images, labels in (self._training, self._test):
                fits = images.shape == (len(labels), *shape) and labels.ndim == 1 and labels.dtype == np.int64
                if not (fits and images.dtype == np.uint8 and 0 <= labels.min() <= labels.max() < classes):
                    raise ValueError("they do not fit the model")
        except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
            raise ConfigError(f"the run's images cannot be read ({quote(str(error))}); tell its organiser") from None

    @property
    def count(self) -> int:
        return len(self._training.labels)

    def batch(self, indices: Iterable[int], among: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """With `among`, draw from only that many images, evenly spaced since files are often sorted by class."""
        order = Order([count := min(among or self.count, self.count)], self._seed)
        return _rows(self._training, [order.place(index)[1] * self.count // count for index in indices])

    def held_out(self, limit: int | None, size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        count = len(self._test.labels)
        rows = range(0, count, -(-count // limit) if limit else 1)
        return (_rows(self._test, list(rows[start : start + size])) for start in range(0, len(rows), size))


def _rows(labelled: Labelled, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(labelled.images[rows]), torch.from_numpy(labelled.labels[rows])
