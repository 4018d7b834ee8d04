"""Tells the volunteer, their loggers and the DHT how this trainer is doing."""

import logging
import math

from hivetrain.display import StepDisplay
from hivetrain.loggers import Loggers
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.protocol.commit import Commit
from hivetrain.protocol.speeds import SPEED_SECONDS
from hivetrain.strategies.base import MicroBatch
from hivetrain.swarm import DhtMetrics, PeerMetrics
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.pause_clock import PauseClock

logger = logging.getLogger(__name__)

# The least time that a step counts for. One that finishes during a pause takes none by the pause clock.
_LEAST_SECONDS = 0.001


class Reporter:
    """It reports once a step, so a micro-batch costs it only a few additions."""

    _loss_sum: float
    _samples: int
    _padding: int
    _mini_steps: int

    def __init__(
        self,
        optimizer: CollaborativeOptimizer,
        dht_metrics: DhtMetrics,
        display: StepDisplay,
        hardware: Hardware,
        loggers: Loggers,
    ) -> None:
        self._loggers, self._stats = loggers, optimizer._manager.stats
        loggers.rewind(optimizer.global_step)
        self._hardware = hardware
        self._clock = PauseClock(optimizer._manager)
        self._reports = 0
        self._optimizer, self._dht_metrics, self._display = optimizer, dht_metrics, display
        self._recent_samples = self._recent_seconds = 0.0
        self._start_step()

    def add(self, loss: float, batch: MicroBatch) -> None:
        """Count a micro-batch, after the optimizer's `step()`."""
        self._loss_sum += loss
        self._samples += batch.samples
        self._padding += batch.padding
        self._mini_steps += 1
        if self._optimizer.global_step != self._step:
            self._report()
            self._start_step()

    def _start_step(self) -> None:
        self._step = self._optimizer.global_step
        self._started = self._clock.now()
        self._computed_before = self._stats.computing_seconds
        self._loss_sum = 0.0
        self._samples = self._padding = self._mini_steps = 0

    def _report(self) -> None:
        seconds = max(self._clock.now() - self._started, _LEAST_SECONDS)
        # The run's first step may wait for hours until enough trainers have joined, which says nothing of speed.
        counted = seconds if self._step else max(self._stats.computing_seconds - self._computed_before, _LEAST_SECONDS)
        fading = math.exp(-counted / SPEED_SECONDS)
        self._recent_samples = self._recent_samples * fading + self._samples
        self._recent_seconds = self._recent_seconds * fading + counted
        speed = self._recent_samples / self._recent_seconds
        step, commit = self._optimizer.global_step, self._optimizer.last_commit
        self._dht_metrics.publish(
            PeerMetrics(
                step=step,
                samples_per_second=speed,
                samples_accumulated=self._samples,
                loss=self._loss_sum,
                mini_steps=self._mini_steps,
            )
        )
        self._reports += 1
        # By the second report the optimizer has made its state, and a micro-batch has run beside it.
        if self._reports == 2:
            logger.info("Peak memory so far: %s", self._hardware.peak_memory())
        if step < self._step:
            self._loggers.rewind(step)
        # After a download, the last commit that was applied is not this step's.
        if commit is not None and commit.step == step:
            self._display.show(step, commit.loss, self._optimizer.committed_samples, commit.alive_peers, speed)
            self._log(commit, seconds)

    def _log(self, commit: Commit, seconds: float) -> None:
        """Log the step, with this peer's own speeds since its last report."""
        tokens = self._optimizer._manager.settings.tokens_in(self._samples)
        self._loggers.log(
            {
                "step": commit.step,
                "loss": commit.loss,
                "own_loss": self._loss_sum / self._mini_steps,
                "learning_rate": commit.learning_rate,
                "samples_per_second": self._samples / seconds,
                "tokens_per_second": tokens and max(0, tokens - self._padding) / seconds,
                "computing_share": min(1.0, (self._stats.computing_seconds - self._computed_before) / seconds),
                "own_samples": self._optimizer.committed_samples,
                "alive_peers": commit.alive_peers,
            }
        )
