"""The same as `hivetrain trainer`."""

import sys

from hivetrain.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("trainer", sys.argv[1:], prog="python trainer.py"))
