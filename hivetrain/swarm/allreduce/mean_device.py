"""Takes a reducer's means on its own device."""

import contextlib
from collections.abc import Sequence

import torch

from hivetrain.compression import Codec
from hivetrain.config.run import RunSettings
from hivetrain.strategies.averaging import Mean, defended_mean


class MeanDevice:
    """Uses a CUDA card if it is given one, and otherwise the CPU: no second thread may touch an Apple GPU."""

    def __init__(self, device: torch.device) -> None:
        # A stream of its own keeps a mean from queueing behind the micro-batch in flight.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def mean(
        self,
        settings: RunSettings,
        codec: Codec,
        payloads: Sequence[memoryview],
        weights: Sequence[float],
        trust: Sequence[float],
        count: int,
    ) -> Mean:
        if self._stream is not None:
            # A micro-batch may have filled the card, and the round must not fail for that.
            with contextlib.suppress(torch.OutOfMemoryError), torch.cuda.stream(self._stream):
                return defended_mean(settings, codec, payloads, weights, trust, count, self._stream.device)
        return defended_mean(settings, codec, payloads, weights, trust, count)
