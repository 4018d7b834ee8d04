"""Train one model together over the internet."""

from typing import TYPE_CHECKING, Any

from hivetrain.errors import HivetrainError

if TYPE_CHECKING:
    from hivetrain.optimizer import CollaborativeOptimizer

__version__ = "0.1.0"
__all__ = ["CollaborativeOptimizer", "HivetrainError"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` does not wait for torch.
    if name == "CollaborativeOptimizer":
        from hivetrain.optimizer import CollaborativeOptimizer

        return CollaborativeOptimizer
    raise AttributeError(f"module 'hivetrain' has no attribute {name!r}")
