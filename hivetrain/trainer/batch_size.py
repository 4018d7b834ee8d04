"""The micro-batch's size: found by trying, and halved when memory runs out."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError
from hivetrain.strategies import strategy_class
from hivetrain.strategies.placement import keeps_copies_on_host, keeps_mean_on_host
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.device import is_out_of_memory
from hivetrain.trainer.engine import Computer, Engine, Piece, Result
from hivetrain.trainer.prefetch import build_pieces

logger = logging.getLogger(__name__)

# Keep a micro-batch within this fraction of a round, since a larger one would overshoot the target or be late.
_BATCHES_A_ROUND = 8
_WORTHWHILE_GAIN = 1.05
_LARGEST = 4096
_TRIALS = 3


class BatchSize:
    def __init__(self, samples: int, device: torch.device) -> None:
        # The samples in a micro-batch, for each rank.
        self.samples = samples
        # Whether a micro-batch may be smaller, so as to end when the other trainers' do.
        self.may_be_cut = True
        self._device = device

    def backward(self, computer: Computer, pieces: list[Piece]) -> Result | None:
        """Compute a micro-batch. If memory runs out, halve the size and return None, so the samples are tried again."""
        if (result := computer.backward(pieces)) is None:
            self._save_memory(computer)
            logger.warning("%s ran out of memory; going on with micro-batches of %d", self._device, self.samples)
        return result

    def _save_memory(self, computer: Computer | None) -> None:
        if self.samples > 1:
            self.samples //= 2
        elif isinstance(computer, Engine) and computer.start_recomputing():
            logger.warning("A single sample does not fit, so activations will be recomputed")
        else:
            raise ConfigError(
                f"{self._device} ran out of memory on a single sample; try --gradient_checkpointing, "
                "--offload_optimizer, or several cards under torchrun with --parallelism fsdp"
            )

    def search(self, engine: Engine, task: LoadedTask, run: RunSettings, ranks: int, offloads: bool) -> None:
        """Double the size while it fits in memory, improves throughput and suits the run."""
        ballast = torch.empty(_values_added_later(engine, run, offloads), device=engine.hardware.device)
        while (seconds := _time(engine, task, self.samples)) is None:
            self._save_memory(engine if ranks == 1 else None)
        most_seconds = (run.window_seconds or math.inf) / _BATCHES_A_ROUND
        while 2 * self.samples * ranks <= _most_samples(run):
            doubled = _time(engine, task, 2 * self.samples)
            if doubled is None or doubled > min(most_seconds, 2 * seconds / _WORTHWHILE_GAIN):
                break
            self.samples, seconds = 2 * self.samples, doubled
        del ballast
        engine.model.zero_grad()
        engine.hardware.release_memory()
        logger.info("Found a micro-batch of %d, which takes %.3g s", self.samples, seconds)


def _values_added_later(engine: Engine, run: RunSettings, offloads: bool) -> int:
    """What a run will put on the device besides weights and gradients: the strategy's copies, and Adam's moments."""
    trained = [parameter for parameter in engine.model.parameters() if parameter.requires_grad]
    copies = strategy_class(run).weight_copies(run)
    if run.steps_locally and (offloads or keeps_copies_on_host(trained, copies)):
        copies = run.local_batch_size is not None
    elif not (run.steps_locally or offloads) and keeps_mean_on_host(trained):
        copies = 0
    elif run.looks_ahead and (offloads or keeps_copies_on_host(trained, copies)):
        copies = 1
    return (copies + 2 * (not offloads)) * sum(parameter.numel() for parameter in trained)


def _most_samples(run: RunSettings) -> int:
    if run.steps_locally:
        # Under local steps a micro-batch is an optimizer step, so a larger one would change the recipe.
        return run.local_batch_size or 0
    return min(_LARGEST, (run.target_batch_size or _LARGEST * _BATCHES_A_ROUND) // _BATCHES_A_ROUND)


def _time(engine: Engine, task: LoadedTask, size: int) -> float | None:
    """Return the quickest of a few timings, since the first also warms up. None if memory ran out."""
    pieces, durations = build_pieces(task, range(size)), []
    for _ in range(_TRIALS):
        started = time.perf_counter()
        if engine.backward(pieces) is None:
            return None
        durations.append(time.perf_counter() - started)
    return min(durations)


@contextmanager
def explaining_lack_of_memory(device: torch.device) -> Iterator[None]:
    """Turn running out of memory into advice, for the cases that halving the micro-batch cannot fix."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(
            f"{device} ran out of memory; try --offload_optimizer or, when sharding, "
            "a lower --batch_size_per_step, --gradient_checkpointing and --offload_shards"
        ) from None


def should_search(asked: bool | None, given_size: int | None, device: torch.device) -> bool:
    return device.type == "cuda" and given_size is None if asked is None else asked
