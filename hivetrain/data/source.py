"""One file of a corpus, wherever it lies."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple


class Source(NamedTuple):
    name: str
    size: int
    open: Callable[[], AbstractContextManager[io.BufferedReader]]
    # For a file on the Hub, its data set and commit.
    origin: str | None = None
