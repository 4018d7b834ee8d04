"""Follows the chain in a thread of its own, so that nothing in a run ever waits for it."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable

from hivetrain.config.subnet import NetworkSettings
from hivetrain.subnet.block_clock import BlockClock
from hivetrain.subnet.chain import Chain, ChainError, Subnet

logger = logging.getLogger(__name__)

# Is given each reading of the subnet. It returns True once it needs no more of them.
Listener = Callable[[Chain, Subnet], Awaitable[bool | None]]

_BLOCKS_BETWEEN_READINGS = 5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_EXIT_SECONDS = 5.0


class Watcher:
    """Reads the subnet every few blocks, until `close` or until the listener is done. It reconnects for ever."""

    def __init__(self, settings: NetworkSettings) -> None:
        self.clock = BlockClock()
        self._settings = settings
        self._thread = threading.Thread(target=self._keep_following, name="hivetrain-chain", daemon=True)
        self._closed = threading.Event()
        self._interrupt: Callable[[], object] = tuple
        self._is_wanted = False
        self._newest = 0
        self._retry_seconds, self._trouble = _FIRST_RETRY_SECONDS, ""

    def start(self, listener: Listener) -> None:
        self._listener = listener
        self._thread.start()

    def read_soon(self) -> None:
        """Have the subnet read at the next block. Any thread may call it."""
        self._is_wanted = True

    def _keep_following(self) -> None:
        while True:
            try:
                # An event loop for each connection, so that the tasks of one that was cut off end with it.
                return asyncio.run(self._follow())
            except* asyncio.CancelledError:
                pass
            except* ChainError as errors:
                if (trouble := str(errors.exceptions[0])) != self._trouble:
                    logger.warning("Going on without the chain, and trying it again: %s", trouble)
                self._trouble = trouble
            except* Exception:
                # Giving up would leave a run that looks well, and that admits and pays nobody new.
                logger.exception("Following the chain failed, and will be tried again")
            if self._closed.wait(self._retry_seconds):
                return
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    async def _follow(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._interrupt = lambda: task.get_loop().call_soon_threadsafe(task.cancel)
        if self._closed.is_set():
            return
        async with Chain(self._settings) as chain, asyncio.TaskGroup() as group:
            is_due = asyncio.Event()
            counting = group.create_task(self._count_blocks(chain, is_due))
            await self._read(chain, is_due)
            counting.cancel()

    async def _count_blocks(self, chain: Chain, is_due: asyncio.Event) -> None:
        block_seconds = await chain.block_seconds()
        async for block in chain.blocks():
            self.clock.seen(block, block_seconds)
            if self._is_wanted or block >= self._newest + _BLOCKS_BETWEEN_READINGS:
                is_due.set()

    async def _read(self, chain: Chain, is_due: asyncio.Event) -> None:
        while True:
            self._is_wanted = False
            subnet = await chain.subnet()
            is_due.clear()
            # One address often stands for several nodes, of which one may lag.
            if subnet.block < self._newest:
                raise ChainError(f"its node is behind block {self._newest}, which it had reached before")
            self._newest = subnet.block
            is_done = await self._listener(chain, subnet)
            if self._trouble:
                logger.info("The chain answers again, at block %d", subnet.block)
            self._retry_seconds, self._trouble = _FIRST_RETRY_SECONDS, ""
            if is_done:
                return
            await is_due.wait()

    def close(self) -> None:
        self._closed.set()
        # Between two connections, the last one's event loop is closed.
        with contextlib.suppress(RuntimeError):
            self._interrupt()
        self._thread.join(_EXIT_SECONDS)
