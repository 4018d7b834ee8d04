"""`hivetrain.Coordinator`: the coordinator, for a model that its caller has built."""

import atexit
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedTokenizerBase

from hivetrain.config.arguments import CoordinatorSettings
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.lifecycle import lead_run
from hivetrain.coordinator.model_source import OwnModelSource
from hivetrain.coordinator.run import made_ready
from hivetrain.coordinator.saved_model import SavedModel
from hivetrain.dashboard import Dashboard
from hivetrain.errors import ConfigError
from hivetrain.optimizer import require_optimizer
from hivetrain.replica.replica import Replica
from hivetrain.swarm import Manager
from hivetrain.tasks.base import Scores
from hivetrain.tasks.own import as_scores


class Coordinator:
    """Founds a run, or resumes the one in `output_dir`, and keeps its metrics and checkpoints in the background.

    Peers join with `CollaborativeOptimizer(..., initial_peers=coordinator.addresses)`. `settings` are those of
    `hivetrain coordinator`, but for the ones that describe a task. `evaluate` is given a copy of the model, and
    returns its held-out loss, or scores by name. Leave `model` and `optimizer` alone until `wait` or `close` returns.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        run_id: str,
        output_dir: str | os.PathLike[str] = "run",
        scheduler: LRScheduler | None = None,
        evaluate: Callable[[nn.Module], float | Mapping[str, float]] | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        **settings: Any,
    ) -> None:
        require_optimizer(optimizer)
        given = {name: value for name, value in settings.items() if value is not None}
        arguments = made_ready(
            CoordinatorSettings.parse(given | {"run_id": run_id, "output_dir": os.fspath(output_dir)})
        )
        if arguments.monitor_only:
            raise ConfigError("a Coordinator holds a model; to only watch, run `hivetrain coordinator --monitor_only`")

        def scores(model: nn.Module, max_samples: int | None) -> Scores:
            return as_scores(evaluate and evaluate(model))

        self._replica = Replica(optimizer, model, scheduler)
        saved = SavedModel(model, self._replica, tokenizer, scores if evaluate else None)
        self._stop = threading.Event()
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._has_told_its_end = False
        # Run in a separate thread, where the coordinator does not touch the caller's signal handlers.
        threading.Thread(target=self._run, args=(arguments, saved), name="hivetrain-coordinator", daemon=True).start()
        atexit.register(self.close)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._stop.set)
            concurrent.futures.wait([self._started, self._ended], return_when=concurrent.futures.FIRST_COMPLETED)
            if not self._started.done():
                self.close()
            on_failure.pop_all()

    def _run(self, arguments: CoordinatorSettings, saved: SavedModel) -> None:
        try:
            with (
                RunFolder(arguments.output_dir, arguments.run_id) as folder,
                Dashboard(arguments, folder.dashboard_dir, arguments.run_id) as dashboard,
            ):
                self._dashboard_url = dashboard.url
                lead_run(arguments, OwnModelSource(saved), folder, dashboard, self._announce, self._stop)
        except BaseException as error:  # noqa: BLE001 - `wait` or `close` raises it
            self._ended.set_exception(error)
        else:
            self._ended.set_result(None)

    def _announce(self, manager: Manager) -> None:
        self._manager, peer = manager, manager.peer
        self._peer_id = peer.peer_id
        if not self._started.done():
            self._started.set_result(None)

    @property
    def addresses(self) -> list[str]:
        """Strings for the peers' `initial_peers`."""
        return self._manager.peer.addresses

    @property
    def peer_id(self) -> str:
        return self._peer_id

    @property
    def dashboard_url(self) -> str | None:
        """The page's address, which answers until the run ends or `close`. None with `dashboard=False`."""
        return self._dashboard_url

    @property
    def global_step(self) -> int:
        return self._replica.step

    @property
    def finished(self) -> bool:
        return self._manager.finished

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the run has ended and its last checkpoint is saved and pushed. Returns False on a timeout.

        An interrupt stops the wait and leaves the run going.
        """
        if not concurrent.futures.wait([self._ended], timeout).done:
            return False
        self._has_told_its_end = True
        self._ended.result()
        return True

    def close(self) -> None:
        """Save a checkpoint, and stop. A new Coordinator on the same `output_dir` resumes the run."""
        self._stop.set()
        atexit.unregister(self.close)
        if not self._has_told_its_end:
            self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
