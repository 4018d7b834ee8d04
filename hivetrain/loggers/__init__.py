"""Sends metrics to W&B, TensorBoard and CSV. Whatever one of them does, training goes on."""

from hivetrain.loggers.background import Loggers, require_packages
from hivetrain.loggers.sink import Source

__all__ = ["Loggers", "Source", "require_packages"]
