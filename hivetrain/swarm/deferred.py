"""Background work on a device that two threads must never use at once."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from hivetrain.swarm.inbox import Inbox
from hivetrain.transport.runtime import Runtime

T = TypeVar("T")


class DeferredExecutor(Executor):
    """Holds each job until the caller is inside `step()`, and runs it in the state thread while the caller waits."""

    def __init__(self, inbox: Inbox, runtime: Runtime) -> None:
        self._inbox, self._runtime = inbox, runtime
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        self._jobs.append((future := Future[T](), partial(function, *args, **kwargs)))
        self._inbox.ask_caller(lambda: self._runtime.change_state(self.run_jobs))
        return future

    def run_jobs(self) -> None:
        """Call it in the state thread."""
        while self._jobs:
            future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:  # noqa: BLE001
                    future.set_exception(error)
