"""The coordinator's and the trainer's arguments, for your own scripts: `parse_arguments(TrainerArguments)`."""

from hivetrain.config.arguments import CoordinatorArguments, TrainerArguments
from hivetrain.config.sources import parse_arguments

__all__ = ["CoordinatorArguments", "TrainerArguments", "parse_arguments"]
