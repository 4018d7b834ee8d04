"""The swarm's `Runtime` in virtual time. The thread that would call `step()` is a greenlet."""

import asyncio
import random
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from hivetrain.transport.runtime import Runtime
from simulator.clock import VirtualLoop

T = TypeVar("T")

_WALL_TIME_AT_START = 1.8e9
# A thread takes up to this long to wake, and a worker to do a job, so that seeds interleave them differently.
_WAKING_SECONDS, _JOB_SECONDS = 0.002, 0.01


class Killed(BaseException):
    """Unwinds a program when its schedule is over."""


class VirtualRuntime(Runtime):
    loop: VirtualLoop

    def __init__(self, loop: VirtualLoop, seed: int) -> None:
        self.loop, self.random = loop, random.Random(seed)
        super().__init__()
        self.encoder, self.reducer, self.state = (_Worker(self) for _ in range(3))
        # A leader blocks on its disk's futures, which only a real thread could finish meanwhile.
        self.disk = _Worker(self, is_instant=True)
        self._caller: greenlet | None = None
        self._is_killed = False
        self._waits = 0

    def start(self, program: Callable[[], None]) -> None:
        self._caller = greenlet(program)
        self.loop.call_soon(self._caller.switch)

    def block(self, until: Callable[[Callable[..., object]], object], seconds: float | None = None) -> None:
        """Stop the caller for that long, or until the function that is passed to `until` is called."""
        if self._is_killed:
            raise Killed
        caller = self._caller
        assert caller is not None and getcurrent() is caller and caller.parent is not None, "the event loop blocks"
        wait = self._waits = self._waits + 1

        def switch() -> None:
            if wait == self._waits and not self._is_killed:
                self._waits += 1
                caller.switch()

        timer = None if seconds is None else self.loop.call_later(seconds, switch)
        until(lambda *_: self.loop.call_later(_WAKING_SECONDS * self.random.random(), switch))
        caller.parent.switch()
        if timer is not None:
            timer.cancel()

    def sleep(self, seconds: float) -> None:
        self.block(lambda wake: None, seconds)

    def kill_caller(self) -> None:
        self._is_killed = True
        if self._caller:
            self._caller.throw(Killed)

    def wall_time(self) -> float:
        return _WALL_TIME_AT_START + self.loop.time()

    def condition(self) -> threading.Condition:
        return _Condition(self)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._is_killed:
            coroutine.close()
            raise Killed
        task = self.loop.create_task(coroutine)
        self.block(task.add_done_callback)
        return task.result()

    def change_state(self, change: Callable[[], T]) -> T:
        return change()

    def close(self) -> None:
        """The process exits next, which stops its loop."""


class _Worker(Executor):
    def __init__(self, runtime: VirtualRuntime, is_instant: bool = False) -> None:
        self._runtime, self._is_instant, self._free_at = runtime, is_instant, 0.0

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future, loop = Future[T](), self._runtime.loop
        job = partial(_run_job, future, partial(function, *args, **kwargs))
        if self._is_instant:
            job()
        else:
            self._free_at = max(self._free_at, loop.time()) + _JOB_SECONDS * self._runtime.random.random()
            loop.call_at(self._free_at, job)
        return future


def _run_job(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001
            future.set_exception(error)


class _Condition(threading.Condition):
    """It needs no lock, since nothing else runs until the caller waits."""

    def __init__(self, runtime: VirtualRuntime) -> None:
        self._runtime = runtime
        self._wakers: list[Callable[[], object]] = []

    def __enter__(self) -> bool:
        return True

    def __exit__(self, *_: object) -> None:
        pass

    def wait(self, timeout: float | None = None) -> bool:
        self._wakers.clear()
        self._runtime.block(self._wakers.append, timeout)
        return True

    def wait_for(self, predicate: Callable[[], T], timeout: float | None = None) -> T:
        now = self._runtime.loop.time
        deadline = None if timeout is None else now() + timeout
        while not (result := predicate()) and (deadline is None or now() < deadline):
            self.wait(None if deadline is None else deadline - now())
        return result

    def notify_all(self) -> None:
        while self._wakers:
            self._wakers.pop()()
