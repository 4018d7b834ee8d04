"""Scores a copy of the model in the background, so that no step waits for it."""

import concurrent.futures
import copy
import itertools
import logging
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from hivetrain.tasks.base import Scores, evaluating
from hivetrain.transport.runtime import Worker

logger = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    step: int
    # Empty if the evaluation failed.
    scores: Scores


class _AbandonedError(Exception):
    pass


class Evaluator:
    """It scores one step at a time. Call it from the thread that steps the model."""

    def __init__(self, model: nn.Module, evaluate: Callable[[nn.Module], Scores], device: torch.device) -> None:
        self._model, self._evaluate, self._device = model, evaluate, device
        self._copy: nn.Module | None = None
        self._worker = Worker("hivetrain-evaluator")
        self._running: concurrent.futures.Future[Evaluation] | None = None
        self._abandoned = threading.Event()

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    def start(self, step: int) -> None:
        try:
            model = self._refreshed_copy()
        except Exception as error:  # noqa: BLE001 - a user's model may not copy, or not fit
            self._running = self._worker.submit(_failed, step, error)
        else:
            self._running = self._worker.submit(self._score, step, model)

    @torch.no_grad()
    def _refreshed_copy(self) -> nn.Module:
        if self._copy is None:
            # Share the frozen parameters, since an adapter's base is most of the model and never changes.
            frozen = {id(p): p for p in self._model.parameters() if not p.requires_grad and p.device == self._device}
            self._copy = nn.Module.to(copy.deepcopy(self._model, frozen), self._device)
            for module in self._copy.modules():
                module.register_forward_pre_hook(self._stop_if_abandoned)
        for own, live in zip(
            *(itertools.chain(m.parameters(), m.buffers()) for m in (self._copy, self._model)), strict=False
        ):
            if own is not live and own.shape == live.shape:
                own.copy_(live)
        return self._copy

    def _stop_if_abandoned(self, *_: object) -> None:
        if self._abandoned.is_set():
            raise _AbandonedError

    def _score(self, step: int, model: nn.Module) -> Evaluation:
        try:
            with evaluating(model):
                scores = self._evaluate(model)
        except _AbandonedError:
            return Evaluation(step, {})
        except Exception as error:  # noqa: BLE001 - it may be a user's code, and the run goes on without it
            return _failed(step, error)
        return Evaluation(step, {name: score for name, score in scores.items() if math.isfinite(score)})

    def take(self, timeout: float = 0.0) -> Evaluation | None:
        """Return the evaluation if it finishes within `timeout`."""
        if self._running is None or not concurrent.futures.wait([self._running], timeout).done:
            return None
        running, self._running = self._running, None
        return running.result()

    def abandon(self) -> None:
        """Cancel the evaluation. This blocks until its forward pass reaches the next layer."""
        if self._running is not None:
            self._abandoned.set()
            concurrent.futures.wait([self._running])
            self._running = None
            self._abandoned.clear()

    def close(self) -> None:
        self.abandon()
        self._worker.shutdown()


def _failed(step: int, error: Exception) -> Evaluation:
    logger.warning("Cannot evaluate step %d (%s: %s); training goes on", step, type(error).__name__, error)
    logger.debug("The error came from here", exc_info=error)
    return Evaluation(step, {})
