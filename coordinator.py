"""The same as `hivetrain coordinator`."""

import sys

from hivetrain.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("coordinator", sys.argv[1:], prog="python coordinator.py"))
