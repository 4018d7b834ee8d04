import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hivetrain.errors import NetworkError
from hivetrain.transport.runtime import ThreadRuntime


def test_closing_ends_another_threads_wait_with_a_network_error():
    runtime, has_begun = ThreadRuntime(), threading.Event()

    async def wait_for_ever():
        has_begun.set()
        await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(runtime.run, wait_for_ever())
        has_begun.wait()
        runtime.close()
        with pytest.raises(NetworkError, match="closed"):
            waiting.result()


def test_a_call_that_comes_while_the_workers_finish_is_refused():
    runtime, is_cancelled = ThreadRuntime(), threading.Event()

    async def start_a_task():
        task = asyncio.create_task(asyncio.Event().wait())
        task.add_done_callback(lambda _: is_cancelled.set())
        return task

    def call_late():
        is_cancelled.wait()
        runtime.run(asyncio.sleep(0))

    task, late = runtime.run(start_a_task()), runtime.disk.submit(call_late)
    runtime.close()
    assert task.cancelled()
    with pytest.raises(NetworkError, match="closed"):
        late.result()
