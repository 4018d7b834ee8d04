"""Sends metrics and sample generations to W&B, TensorBoard and CSV. Whatever one of them does, training goes on."""

from hivetrain.loggers.background import Loggers, require_packages
from hivetrain.loggers.generations import Generations
from hivetrain.loggers.sink import Source

__all__ = ["Generations", "Loggers", "Source", "require_packages"]
