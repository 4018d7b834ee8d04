"""Train one model together over the internet."""

import importlib
from typing import TYPE_CHECKING, Any

from hivetrain.errors import HivetrainError

if TYPE_CHECKING:
    from hivetrain.compression.codec import Codec
    from hivetrain.config.library import read_settings
    from hivetrain.config.registry import register
    from hivetrain.coordinator.library import Coordinator
    from hivetrain.integrations.lightning import CollaborativeStrategy as CollaborativeStrategy
    from hivetrain.integrations.lightning_callback import CollaborativeCallback as CollaborativeCallback
    from hivetrain.integrations.transformers import CollaborativeTrainer as CollaborativeTrainer
    from hivetrain.integrations.trl import CollaborativeDPOTrainer as CollaborativeDPOTrainer
    from hivetrain.integrations.trl import CollaborativeSFTTrainer as CollaborativeSFTTrainer
    from hivetrain.muon import Muon
    from hivetrain.optimizer import CollaborativeOptimizer
    from hivetrain.strategies.outer import LocalSteps
    from hivetrain.strategies.outer_optimizer import OuterOptimizer
    from hivetrain.tasks.images import ImageClassifier
    from hivetrain.tasks.own import Task

__version__ = "0.1.0"
# Without those that need an extra.
__all__ = [
    "Codec",
    "CollaborativeOptimizer",
    "Coordinator",
    "HivetrainError",
    "ImageClassifier",
    "LocalSteps",
    "Muon",
    "OuterOptimizer",
    "Task",
    "read_settings",
    "register",
]

# Loaded on first use, so that `--help` does not wait for torch.
_MODULES = {
    "Codec": "compression.codec",
    "CollaborativeCallback": "integrations.lightning_callback",
    "CollaborativeDPOTrainer": "integrations.trl",
    "CollaborativeOptimizer": "optimizer",
    "CollaborativeSFTTrainer": "integrations.trl",
    "CollaborativeStrategy": "integrations.lightning",
    "CollaborativeTrainer": "integrations.transformers",
    "Coordinator": "coordinator.library",
    "ImageClassifier": "tasks.images",
    "LocalSteps": "strategies.outer",
    "Muon": "muon",
    "OuterOptimizer": "strategies.outer_optimizer",
    "Task": "tasks.own",
    "read_settings": "config.library",
    "register": "config.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hivetrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hivetrain.{_MODULES[name]}"), name)
