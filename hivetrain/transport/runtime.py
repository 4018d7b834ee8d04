"""Where a peer's code runs: its event loop, the workers that keep arithmetic off that loop, and its clocks."""

import asyncio
import concurrent.futures
import contextlib
import functools
import queue
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, TypeVar

from hivetrain.errors import NetworkError

T = TypeVar("T")

TICK_SECONDS = 0.25
_LONGEST_TICK = 1.0
_CLOSED = "this peer is closed; make a new one"


class Worker(concurrent.futures.Executor):
    """One thread. Unlike the standard pool it goes on working after the main thread has returned."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[concurrent.futures.Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        if not self._thread.is_alive():
            raise NetworkError(_CLOSED)
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._jobs.put((future, functools.partial(function, *args, **kwargs)))
        return future

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            if job[0].set_running_or_notify_cancel():
                try:
                    job[0].set_result(job[1]())
                except BaseException as error:  # noqa: BLE001
                    job[0].set_exception(error)
            # Drop the reference now, since a result may be as large as the model.
            del job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._jobs.put(None)
        if wait:
            self._thread.join()


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Run a call that may hang on a server in its own thread, which holds up neither other calls nor the exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def work() -> None:
        # The caller may have stopped waiting.
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            try:
                result = function(*arguments)
            except Exception as error:  # noqa: BLE001
                future.set_exception(error)
            else:
                future.set_result(result)

    threading.Thread(target=work, name="hivetrain-bucket", daemon=True).start()
    return await asyncio.wrap_future(future)


def _report_unless_cancelled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # Python 3.11 reports a connection's handler that is cancelled at shutdown as if it had failed.
    # Nor is it a failure if the daemon stops between opening a connection and saying whose it is.
    error = context.get("exception")
    was_cut_off = isinstance(error, asyncio.IncompleteReadError) and "client_connected_cb" in context["message"]
    if not (was_cut_off or isinstance(error, asyncio.CancelledError)):
        loop.default_exception_handler(context)


class Runtime(ABC):
    """The swarm takes time, threads and random numbers only from here, so that a simulator can supply them."""

    loop: asyncio.AbstractEventLoop
    # Each runs one job at a time. All work on the replica's tensors runs in `state`, so none of it overlaps.
    encoder: Executor
    reducer: Executor
    state: Executor
    disk: Executor
    random: random.Random

    def __init__(self) -> None:
        self._now = 0.0
        self._last_reading = self.loop.time()

    def now(self) -> float:
        """A clock that skips time in which the loop was suspended, so that peers are not blamed for that silence."""
        reading = self.loop.time()
        self._now += min(reading - self._last_reading, _LONGEST_TICK)
        self._last_reading = reading
        return self._now

    @abstractmethod
    def wall_time(self) -> float: ...

    @abstractmethod
    def condition(self) -> threading.Condition:
        """Return a new re-entrant condition, on which the caller's thread and the workers can wait."""

    @abstractmethod
    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Wait for a coroutine on the loop. An interrupt cancels it, and closing raises a NetworkError."""

    @abstractmethod
    def change_state(self, change: Callable[[], T]) -> T:
        """Run `change` in the `state` thread to its end. An interrupt is raised afterwards, so no step is left half
        done.
        """

    @abstractmethod
    def close(self) -> None: ...


class ThreadRuntime(Runtime):
    """Runs the event loop and each worker in a thread of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(_report_unless_cancelled)
        super().__init__()
        self._workers = [Worker(f"hivetrain-{name}") for name in ("encoder", "reducer", "state", "disk")]
        self.encoder, self.reducer, self._state_worker, self.disk = self._workers
        self.state, self.random = self._state_worker, random.SystemRandom()
        self._is_closing = False
        # It orders each call before or after the start of `close`, so that none waits on a loop that has stopped.
        self._submitting = threading.Lock()
        self._thread = threading.Thread(target=self.loop.run_forever, name="hivetrain-loop", daemon=True)
        self._thread.start()

    def wall_time(self) -> float:
        return time.time()

    def condition(self) -> threading.Condition:
        # `Condition.__enter__` is Python code, so a notebook's interrupt could land in it and leave the lock held for
        # ever.
        lock = threading.RLock()
        return type("Condition", (threading.Condition,), {"__enter__": lock.__enter__, "__exit__": lock.__exit__})(lock)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._submitting:
            if self._is_closing:
                coroutine.close()
                raise NetworkError(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise NetworkError(_CLOSED) from None
        finally:
            future.cancel()

    def change_state(self, change: Callable[[], T]) -> T:
        if self._state_worker.is_current:
            return change()
        done, future = threading.Lock(), concurrent.futures.Future[T]()
        done.acquire()
        outcome: list[concurrent.futures.Future[T]] = []

        def run_once() -> None:
            # After an interrupt the caller cannot tell whether this was queued, so it may be queued twice.
            if not outcome:
                try:
                    future.set_result(change())
                except BaseException as error:  # noqa: BLE001
                    future.set_exception(error)
                outcome.append(future)
                done.release()

        interrupt: BaseException | None = None
        while not outcome:
            try:
                self.state.submit(run_once)
                # Wait on a bare lock, since an interrupt inside a future's condition can leave that condition locked.
                done.acquire()
            except NetworkError:
                raise
            except BaseException as caught:  # noqa: BLE001
                interrupt = caught
        if interrupt is not None:
            raise interrupt
        return future.result()

    def close(self) -> None:
        with self._submitting:
            self._is_closing = True
        asyncio.run_coroutine_threadsafe(self._cancel_tasks(), self.loop).result()
        for worker in self._workers:
            worker.shutdown()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _cancel_tasks(self) -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=5)
        await self.loop.shutdown_asyncgens()


class Tasks:
    """Background tasks that end together, and whose failure is reported rather than lost."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        # A dict keeps their order, so that they are cancelled in the same order in every run.
        self._running: dict[asyncio.Task[Any], None] = {}

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()) is not None:
            self._on_error(error)

    def abandon(self) -> None:
        for task in self._running:
            task.cancel()

    async def cancel(self) -> None:
        self.abandon()
        await asyncio.gather(*self._running, return_exceptions=True)
