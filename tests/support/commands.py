"""Runs hivetrain's commands as a user would, and watches their output and their descendants."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from tests.support.jobs import SMALL_LLAMA

LOOPBACK = "--host_maddrs=/ip4/127.0.0.1/tcp/0"
SMALL_RUN = [
    "--run_id=small",
    f"--model={json.dumps(SMALL_LLAMA)}",
    "--sequence_length=16",
    "--batch_size_per_step=4",
    "--target_batch_size=16",
    "--learning_rate=0.02",
    "--warmup_steps=2",
    LOOPBACK,
]
TIMEOUT = 180


class Command:
    """`hivetrain WORDS`, as a context manager that kills whatever is left of it."""

    def __init__(self, *words, cwd=None):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "hivetrain", *map(str, words)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
        )
        self.output = ""
        self._root = psutil.Process(self.process.pid)
        self._family = {self._root}
        self._changed = threading.Condition()
        self._ended = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def expect(self, pattern):
        with self._changed:
            self._changed.wait_for(lambda: self._ended or re.search(pattern, self.output), TIMEOUT)
            match = re.search(pattern, self.output)
        assert match, f"no {pattern!r} in:\n{self.output}"
        return match

    def wait(self):
        status = self.process.wait(TIMEOUT)
        self._reader.join(TIMEOUT)
        assert "Traceback" not in self.output and "FutureWarning" not in self.output, self.output
        return status

    def family(self):
        """The process, and every descendant that was alive at one of its lines of output or is now."""
        with self._changed, suppress(psutil.NoSuchProcess):
            self._family.update(self._root.children(recursive=True))
        return list(self._family)

    def survivors(self, timeout=0):
        deadline = time.monotonic() + timeout
        while (alive := [each for each in self.family() if not _is_dead(each)]) and time.monotonic() < deadline:
            psutil.wait_procs(alive, timeout=0.1)
        return alive

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self.family()
                with self._changed:
                    self.output += line
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()


def _is_dead(process):
    # In a container, nothing may reap an orphan.
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
