"""Spaces out the tries of a transaction that keeps failing, since each may cost a fee."""

import logging

logger = logging.getLogger(__name__)

_FIRST_WAIT_BLOCKS, _LONGEST_WAIT_BLOCKS = 5, 100


class Retries:
    def __init__(self, what: str) -> None:
        self._what = what
        self._next_block, self._wait = 0, _FIRST_WAIT_BLOCKS

    def allow(self, block: int) -> bool:
        return block >= self._next_block

    def failed(self, block: int, error: Exception) -> None:
        logger.warning("Could not %s, and will try again in %d blocks: %s", self._what, self._wait, error)
        self._next_block, self._wait = block + self._wait, min(2 * self._wait, _LONGEST_WAIT_BLOCKS)

    def succeeded(self) -> None:
        self._wait = _FIRST_WAIT_BLOCKS
