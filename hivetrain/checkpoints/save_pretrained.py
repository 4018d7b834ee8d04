"""Calls a model's `save_pretrained`, which by itself would import DeepSpeed wherever that is installed."""

import sys
from pathlib import Path
from typing import Any


def save_pretrained(model: Any, folder: Path, **options: Any) -> None:
    """accelerate imports DeepSpeed to see if the model is its engine, which it cannot be before that import."""
    unwrapping: Any = sys.modules.get("accelerate.utils.other")
    if (is_installed := getattr(unwrapping, "is_deepspeed_available", None)) is not None:
        unwrapping.is_deepspeed_available = lambda: sys.modules.get("deepspeed") is not None
    try:
        model.save_pretrained(str(folder), **options)
    finally:
        if is_installed is not None:
            unwrapping.is_deepspeed_available = is_installed
