"""A user's own task: the interface, and how a peer comes by the code. A run can name it, but never supply it."""

import functools
import importlib
import json
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hivetrain.config.base import did_you_mean, quote
from hivetrain.config.job import BUILT_IN_TASKS
from hivetrain.data.files import RunFiles
from hivetrain.data.order import Order, draw
from hivetrain.errors import ConfigError, MismatchError
from hivetrain.hashing import hash_files
from hivetrain.protocol.dataset import Dataset
from hivetrain.tasks.base import LoadedTask, Loss, Scores, evaluating
from hivetrain.tasks.job import OWN_DATA_FILE, Job

ENTRY_POINTS = "hivetrain.tasks"


class Task(ABC):
    """Subclass it to train a model of your own with hivetrain's commands; docs/tasks.md says how.

    `options` are the run's `task_options`, and `data` is a copy of the file that its organiser gave as `--data`.
    """

    # Set it if no sample's loss depends on the rest of its batch. Trainers then cut micro-batches to fit a step.
    has_independent_samples = False
    # Set it if the data is a fixed list. The seeds are then 0 to `num_samples - 1`, each once in an epoch.
    num_samples: int | None = None

    def __init__(self, options: dict[str, Any], data: Path | None) -> None:
        self.options, self.data = options, data

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A new model, on the CPU. torch's generator has been seeded."""

    @abstractmethod
    def batch(self, seeds: Sequence[int]) -> Any:
        """A sample for each seed, decided by that seed alone: tensors, which may be in tuples, lists or dicts."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor | tuple[torch.Tensor, float]:
        """The mean loss; or that and its denominator, if it is not the number of samples."""

    def evaluate(self, model: nn.Module) -> Mapping[str, float]:
        """Scores on held-out data, by name. The lowest "loss" marks the best checkpoint."""
        return {}


def find_task(name: str, allowed: str | None) -> type[Task]:
    """`name` is the run's. It is imported only if it is installed as a task, or the user has `allowed` one."""
    name = allowed or name
    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names and not (allowed and ":" in name):
        if ":" in name:
            raise MismatchError(
                f"this run trains its organiser's own task; if you have that code and trust it, pass --task {name}"
            )
        advice = did_you_mean(
            name, [*BUILT_IN_TASKS, *installed.names], "install its package, or pass --task module:Class"
        )
        raise ConfigError(f"no task {quote(name)} is installed; {advice}")
    try:
        found = installed[name].load() if name in installed.names else import_named(name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ConfigError(f"cannot load the task {quote(name)}: {error}; check the name and the folder") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ConfigError(f"{quote(name)} is not a subclass of hivetrain.Task; make it one")
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(f"the task {quote(name)} has no {missing[0]} method; add it")
    return found


def import_named(name: str) -> object:
    """Import `module:attribute`. Call it only with a name that the user has given."""
    module, _, attribute = name.partition(":")
    # The working folder goes last on the path, so that a file there hides no installed module.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return getattr(importlib.import_module(module.removesuffix(".py")), attribute)


class OwnTask(LoadedTask):
    builds_on_meta = False
    is_reproducible = False

    def __init__(self, job: Job, files: RunFiles, kind: type[Task]) -> None:
        super().__init__(job, files)
        data = next((files.path(label) for label in files.labels if label.startswith(OWN_DATA_FILE)), None)
        self._task = kind(dict(job.task_options), data)
        self.has_independent_samples = self._task.has_independent_samples

    def architecture(self) -> nn.Module:
        if not isinstance(model := self._task.build_model(), nn.Module):
            raise ConfigError(f"the task's build_model gave {quote(model)}; return a torch.nn.Module")
        return model

    @functools.cached_property
    def dataset(self) -> Dataset:
        count = self._task.num_samples
        if count is not None and not (isinstance(count, int) and 0 < count < 2**50):
            raise ConfigError(f"the task's num_samples is {quote(count)}; give a whole number above 0, or None")
        content = self._task.data and hash_files(self._task.data)
        recipe = json.dumps([self.job.seed, self.job.task_options, content, count], sort_keys=True)
        return Dataset(id=f"{draw(recipe):016x}", samples=count)

    def batch(self, indices: Sequence[int]) -> tuple[Any, int]:
        if (count := self.dataset.samples) is None:
            seeds = [draw(f"{self.job.seed}/{index}") >> 1 for index in indices]
        else:
            order = Order([count], self.job.seed)
            seeds = [order.place(index)[1] for index in indices]
        return self._task.batch(seeds), len(seeds)

    def loss(self, model: nn.Module, batch: tuple[Any, int]) -> Loss:
        samples, size = batch
        result = self._task.loss(model, samples)
        loss, weight = result if isinstance(result, tuple) else (result, size)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            raise ConfigError("the task's loss is not a tensor of one number; reduce it with .mean()")
        return loss, weight

    def evaluate(self, model: nn.Module, max_samples: int | None) -> Scores:
        with evaluating(model):
            return as_scores(self._task.evaluate(model))


def as_scores(result: Any) -> Scores:
    """Convert what a user's function returned, which is either numbers by name or just the loss."""
    named = result if isinstance(result, Mapping) else {} if result is None else {"loss": result}
    return {str(name).removeprefix("eval_"): float(value) for name, value in named.items()}
