"""Runs a hivetrain command in a container, and does the two things that Compose cannot.

It starts the command again after a failure, but not after a finished run or bad input. And it passes a coordinator's
peer id and secret to its trainers, through a file that they share.
"""

import argparse
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType

FINISHED = "finished"
# A finished run, bad input, and a clean stop by SIGINT or SIGTERM.
_FINAL_STATUSES = (0, 2, 130, 143)
_MOST_FAILURES = 10
# A command that has lasted this long starts its count of failures again.
_STEADY_SECONDS = 3600.0
_LONGEST_PAUSE_SECONDS, _POLL_SECONDS = 60.0, 0.2


class Supervisor:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._child: subprocess.Popen[bytes] | None = None
        self._stopped_by: int | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        self._stopped_by = number
        if self._child is None:
            sys.exit(128 + number)
        self._child.send_signal(number)

    def run(self) -> int:
        failures = 0
        while True:
            started, status = time.monotonic(), self._run_once()
            failures = 1 if time.monotonic() - started > _STEADY_SECONDS else failures + 1
            if status in _FINAL_STATUSES or self._stopped_by or failures == _MOST_FAILURES:
                return status
            pause = min(2.0 ** (failures - 1), _LONGEST_PAUSE_SECONDS)
            _say(f"hivetrain ended with status {status}; starting it again in {pause:.0f} s")
            time.sleep(pause)

    def _run_once(self) -> int:
        options, command = self._options, [sys.executable, "-m", "hivetrain", *self._options.command]
        if options.announce:
            options.announce.unlink(missing_ok=True)
        if options.join:
            if (peer := _wait_for(options.join)) == FINISHED:
                _say("The run has finished")
                return 0
            command.append(f"--initial_peers={options.at}/p2p/{peer}")
        with subprocess.Popen(command, stdout=subprocess.PIPE if options.announce else None) as self._child:
            for line in self._child.stdout or ():
                sys.stdout.buffer.write(line)
                sys.stdout.flush()
                if options.announce and (address := re.search(rb"--initial_peers \S+/p2p/(\S+)", line)):
                    _write(options.announce, address[1].decode())
        status, self._child = self._child.returncode, None
        if options.announce and status == 0:
            _write(options.announce, FINISHED)
        return status if status >= 0 else 128 - status


def _write(path: Path, text: str) -> None:
    draft = path.with_suffix(".partial")
    draft.write_text(text)
    draft.replace(path)


def _wait_for(path: Path) -> str:
    if not path.exists():
        _say("Waiting for the coordinator")
    while True:
        try:
            return path.read_text()
        except FileNotFoundError:
            time.sleep(_POLL_SECONDS)


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--announce", type=Path, metavar="FILE", help="write the coordinator's peer id here")
    parser.add_argument("--join", type=Path, metavar="FILE", help="join the coordinator whose peer id is here")
    parser.add_argument("--at", metavar="MADDR", help="where that coordinator listens")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a hivetrain command and its flags")
    options = parser.parse_args()
    if bool(options.join) != bool(options.at):
        parser.error("--join and --at go together; give both")
    return Supervisor(options).run()


if __name__ == "__main__":
    sys.exit(main())
