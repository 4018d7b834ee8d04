"""Runs a command for the demo, and stops it when its standard input closes: even a killed demo leaves nothing."""

import os
import signal
import sys
import threading
import time

from hivetrain.cli.commands import main
from hivetrain.cli.processes import STOP_SECONDS


def _stop_at_end_of_input() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)  # the demo makes each child lead a group, which holds its daemon


if __name__ == "__main__":
    threading.Thread(target=_stop_at_end_of_input, daemon=True).start()
    sys.exit(main())
