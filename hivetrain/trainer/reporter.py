"""Tells the volunteer and the DHT how this trainer is doing."""

import math
import time

import torch

from hivetrain.display import StepDisplay
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.swarm.metrics import MetricsBoard, PeerMetrics

# The speed is an average over about this long.
_SPEED_SECONDS = 10.0


class Reporter:
    """It reports once a step, so a micro-batch costs it one addition and no wait for the device."""

    _loss_sum: torch.Tensor | float
    _samples: int
    _mini_steps: int

    def __init__(self, optimizer: CollaborativeOptimizer, board: MetricsBoard, display: StepDisplay) -> None:
        self._optimizer, self._board, self._display = optimizer, board, display
        self._recent_samples = self._recent_seconds = 0.0
        self._start_step()

    def add(self, loss: torch.Tensor, samples: int) -> None:
        """Count a micro-batch, after the optimizer's `step()`."""
        self._loss_sum = self._loss_sum + loss.detach()
        self._samples += samples
        self._mini_steps += 1
        if self._optimizer.global_step != self._step:
            self._report()
            self._start_step()

    def _start_step(self) -> None:
        self._step = self._optimizer.global_step
        self._started = time.perf_counter()
        self._loss_sum = 0.0
        self._samples = self._mini_steps = 0

    def _report(self) -> None:
        seconds = time.perf_counter() - self._started
        fading = math.exp(-seconds / _SPEED_SECONDS)
        self._recent_samples = self._recent_samples * fading + self._samples
        self._recent_seconds = self._recent_seconds * fading + seconds
        speed = self._recent_samples / self._recent_seconds
        step, commit = self._optimizer.global_step, self._optimizer.last_commit
        self._board.publish(
            PeerMetrics(
                step=step,
                samples_per_second=speed,
                samples_accumulated=self._samples,
                loss=float(self._loss_sum),
                mini_steps=self._mini_steps,
            )
        )
        if commit is not None:
            self._display.show(step, commit.loss, self._optimizer.committed_samples, commit.alive_peers, speed)
