"""Cuts samples from a text's tokens, so that anyone can rebuild any peer's batch."""

import hashlib

import numpy as np
import torch

from hivetrain.errors import ConfigError

_HELD_OUT_PERCENT = 5


class TokenWindows:
    """A sample is `sequence_length + 1` tokens in a row: each input token, and the one that follows it."""

    def __init__(self, tokens: np.ndarray, sequence_length: int, seed: int) -> None:
        split = len(tokens) - len(tokens) * _HELD_OUT_PERCENT // 100
        self._training, self._held_out = tokens[:split], tokens[split:]
        if len(self._training) <= sequence_length or len(self._held_out) < 2:
            raise ConfigError(
                f"the text has only {len(tokens)} tokens, too few for samples of {sequence_length} with "
                f"{_HELD_OUT_PERCENT}% held out; give --data a longer text, or lower --sequence_length"
            )
        self._sequence_length = sequence_length
        self._seed = seed

    def batch(self, peer_id: str, position: int, size: int) -> torch.Tensor:
        """The peer's samples from `position` to `position + size`."""
        starts = [self._start(peer_id, index) for index in range(position, position + size)]
        return _windows(self._training, starts, self._sequence_length)

    def held_out(self, limit: int | None = None) -> torch.Tensor:
        """Samples that tile the end of the text, which `batch` never reaches; at most `limit`, evenly spread."""
        length = min(self._sequence_length, len(self._held_out) - 1)
        starts = range(0, len(self._held_out) - length, length)
        stride = -(-len(starts) // limit) if limit else 1
        return _windows(self._held_out, list(starts[::stride]), length)

    def _start(self, peer_id: str, index: int) -> int:
        # A hash, because the streams of numpy's and torch's generators can change between releases.
        digest = hashlib.blake2b(f"{self._seed}/{peer_id}/{index}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") % (len(self._training) - self._sequence_length)


def _windows(tokens: np.ndarray, starts: list[int], length: int) -> torch.Tensor:
    return torch.from_numpy(tokens[np.add.outer(starts, np.arange(length + 1))].astype(np.int64))
