"""Scores a copy of the model and samples its generations in the background, so that no step waits for it."""

import concurrent.futures
import copy
import itertools
import logging
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from hivetrain.loggers import Generations
from hivetrain.tasks.base import Generation, Scores, evaluating
from hivetrain.transport.runtime import Worker

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Evaluation(NamedTuple):
    step: int
    # Empty if the evaluation failed.
    scores: Scores


class _AbandonedError(Exception):
    pass


class Evaluator:
    """It scores one step at a time. Call it from the thread that steps the model."""

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[nn.Module], Scores],
        generate: Callable[[nn.Module], list[Generation]],
        device: torch.device,
    ) -> None:
        self._model, self._evaluate, self._generate, self._device = model, evaluate, generate, device
        self._copy: nn.Module | None = None
        self._worker = Worker("hivetrain-evaluator")
        # The scores come first and by themselves, so that slow or abandoned generations cannot cost them.
        self._running: list[concurrent.futures.Future[Any]] = []
        self._abandoned = threading.Event()

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self, step: int) -> None:
        try:
            model = self._refreshed_copy()
        except Exception as error:  # noqa: BLE001 - a user's model may not copy, or not fit
            _warn("evaluate", step, error)
            self._running = [self._worker.submit(Evaluation, step, {})]
        else:
            scoring = self._worker.submit(self._score, step, model)
            self._running = [scoring, self._worker.submit(self._sample, scoring, model)]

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
        scores = _attempt("evaluate", step, model, lambda: self._evaluate(model)) or {}
        return Evaluation(step, {name: score for name, score in scores.items() if math.isfinite(score)})

    def _sample(self, scoring: concurrent.futures.Future[Evaluation], model: nn.Module) -> Generations:
        step, scores = scoring.result()
        nothing = Generations(step, [])
        # A restart keeps generations only for steps with scores, by which it knows that they are of this history.
        if not scores:
            return nothing
        return (
            _attempt("generate at", step, model, lambda: Generations(step, self._generate(model)).bounded()) or nothing
        )

    def take(self, timeout: float = 0.0) -> Evaluation | Generations | None:
        """Return the scores, or after them the generations, if they are ready within `timeout`."""
        if not self._running or not concurrent.futures.wait(self._running[:1], timeout).done:
            return None
        result: Evaluation | Generations = self._running.pop(0).result()
        return result

    def abandon(self) -> None:
        """Cancel the evaluation. This blocks until its forward pass reaches the next layer."""
        self._abandoned.set()
        concurrent.futures.wait(self._running)
        self._running = []
        self._abandoned.clear()

    def close(self) -> None:
        self.abandon()
        self._worker.shutdown()


def _attempt(action: str, step: int, model: nn.Module, job: Callable[[], T]) -> T | None:
    try:
        with evaluating(model):
            return job()
    except _AbandonedError:
        pass
    except Exception as error:  # noqa: BLE001 - it may be a user's code, and the run goes on without it
        _warn(action, step, error)
    return None


def _warn(action: str, step: int, error: Exception) -> None:
    logger.warning("Cannot %s step %d (%s: %s); training goes on", action, step, type(error).__name__, error)
    logger.debug("The error came from here", exc_info=error)
