"""Ports for servers that cannot be told to pick their own."""

import contextlib
import itertools
import os
import random
import socket

# Below those that the kernel hands out, or another test's connection could take one before its server has started.
_FIRST = 20_000 + 500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 24)
_turns = itertools.count(random.SystemRandom().randrange(500))


def free_port():
    for _ in range(500):
        port = _FIRST + next(_turns) % 500
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError(f"no port is free from {_FIRST} on")
