"""The `hivetrain` command. Nothing here imports torch until the arguments are known to be good."""

from hivetrain.cli.commands import main, run_command

__all__ = ["main", "run_command"]
