"""Noisy images of three classes, each with a bright row of its own, and their IDX files."""

import gzip
import struct

import numpy as np


def striped(count, seed, contrast=127):
    random = np.random.default_rng(seed)
    labels, images = random.integers(3, size=count), random.integers(128, size=(count, 6, 5))
    images[np.arange(count), 2 * labels] += contrast
    return images.astype(np.uint8), labels.astype(np.uint8)


def write_idx(folder, splits=("train", "t10k"), contrast=127):
    folder.mkdir()
    for seed, split in enumerate(splits):
        for kind, array in zip(("images", "labels"), striped(200, seed, contrast), strict=True):
            content = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
            (folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(content))
    return folder
