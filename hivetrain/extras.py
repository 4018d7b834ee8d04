"""The heavy packages that only some runs need."""

import importlib.util

from hivetrain.errors import ConfigError

# By module: its package, and the extra of hivetrain that holds it.
_PACKAGES = {
    "accelerate": ("accelerate", "trainer"),
    "bitsandbytes": ("bitsandbytes", "4bit"),
    "bittensor": ("bittensor", "bittensor"),
    "deepspeed": ("deepspeed", "deepspeed"),
    "lightning": ("lightning", "lightning"),
    "peft": ("peft", "lora"),
    "PIL": ("pillow", "data"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "trl": ("trl", "chat"),
    "wandb": ("wandb", "wandb"),
}


def require(module: str, purpose: str) -> None:
    """Raise a ConfigError with the command that installs `module`, if it is missing."""
    if importlib.util.find_spec(module) is None:
        package, extra = _PACKAGES[module]
        raise ConfigError(
            f'{purpose} needs the {package} package: pip install {package} (or, in a clone, pip install ".[{extra}]")'
        )
