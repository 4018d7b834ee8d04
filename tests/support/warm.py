"""Runs commands and examples in processes that are forked with their imports done, so that one starts at once."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.forkserver
import re
from pathlib import Path

import psutil

from tests.support.daemons import daemons_are_lean
from tests.support.keys import next_key_as_bytes
from tests.support.swarm import wait_until


@contextlib.contextmanager
def warm_commands(log_folder):
    """Gives `start(*words, **options)`, which returns a WarmCommand. The options are those of `run_command`."""
    context, numbers = multiprocessing.get_context("forkserver"), itertools.count()
    context.set_forkserver_preload(["tests.support.preloaded"])

    def start(*words, **options):
        log = log_folder / f"{next(numbers)}-{Path(words[0]).stem}.log"
        log.touch()
        arguments = list(map(str, words)), log, next_key_as_bytes(), daemons_are_lean()
        process = context.Process(target=_run_command, args=arguments, kwargs=options)
        process.start()
        return WarmCommand(process, log)

    try:
        yield start
    finally:
        multiprocessing.forkserver._forkserver._stop()


def _run_command(*arguments, **options):
    # Imported only in the child, since it replaces the clock.
    from tests.support.preloaded import run_command

    run_command(*arguments, **options)


class WarmCommand:
    """As a context manager, it kills the process at the end."""

    def __init__(self, process, log):
        self._process, self._log = process, log
        self.process = psutil.Process(process.pid)

    @property
    def output(self):
        return self._log.read_text()

    def expect(self, pattern, after=0):
        """The first match beyond `after` characters of the output."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: re.search(pattern, self.output[after:]) or not self._process.is_alive(), 60)
        match = re.search(pattern, self.output[after:])
        assert match, f"no {pattern!r} in {self._log.name}"
        return match

    def expect_next(self, pattern):
        return self.expect(pattern, after=len(self.output))

    def kill(self):
        self._process.kill()
        self._process.join()

    def wait(self, seconds=60):
        self._process.join(seconds)
        assert self.output.count("Traceback") == 0
        return self._process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        # Shown if the test has failed.
        print(f"--- {self._log.name}\n{_without_most_steps(self.output)}")


def _without_most_steps(output):
    lines = output.splitlines()
    is_step = [bool(re.search(r"step \d+[,/]", line)) for line in lines]
    return "\n".join(line for i, line in enumerate(lines) if is_step[i - 1 : i + 2] != [True] * 3)
