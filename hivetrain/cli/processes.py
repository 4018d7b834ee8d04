"""The demo's child processes: starts them, merges their output, and ends them."""

import json
import os
import queue
import signal
import site
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from hivetrain.config.sources import ENVIRONMENT_PREFIX

STOP_SECONDS = 20.0

_PACKAGE_PARENT = Path(__file__).resolve().parents[2]


class Line(NamedTuple):
    process: str
    text: str


class Exit(NamedTuple):
    process: str
    status: int


class Processes:
    """A context manager; none of its processes outlives it."""

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[str]] = []
        self._events: queue.SimpleQueue[Line | Exit] = queue.SimpleQueue()

    def start(self, name: str, command: str, settings: Mapping[str, Any]) -> None:
        flags = [f"--{key}={_as_text(value)}" for key, value in settings.items() if value is not None]
        child = subprocess.Popen(
            # -P, or a user's random.py in the working folder would be imported in place of the standard one.
            [sys.executable, "-P", "-u", "-m", "hivetrain.cli.child", command, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_environment(),
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches only the demo, which then stops each child once
        )
        self._children.append(child)
        threading.Thread(target=self._relay, args=(name, child), daemon=True).start()

    def next_event(self, timeout: float | None = None) -> Line | Exit | None:
        """What a child did next, or None on timeout. A child's Exit comes after its last Line."""
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for child in self._children:
                assert child.stdin
                child.stdin.close()
            deadline = time.monotonic() + STOP_SECONDS
            for child in self._children:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(max(0.0, deadline - time.monotonic()))
        finally:
            for child in self._children:
                if child.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)
                    child.wait()

    def _relay(self, name: str, child: subprocess.Popen[str]) -> None:
        assert child.stdout
        with child.stdout:
            for text in child.stdout:
                self._events.put(Line(name, text.rstrip("\n")))
        self._events.put(Exit(name, child.wait()))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(value)
    return json.dumps(value) if isinstance(value, dict) else str(value)


def _environment() -> dict[str, str]:
    # The demo has read the variables already, and passes each child its share as flags.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ENVIRONMENT_PREFIX)}
    if not any(Path(folder).resolve() == _PACKAGE_PARENT for folder in site.getsitepackages()):
        # A checkout, which may not be installed.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_PACKAGE_PARENT), os.environ.get("PYTHONPATH")]))
    return environment | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
