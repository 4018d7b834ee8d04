"""`hivetrain.read_settings`: lets one script found a run or join it, as its environment says."""

import os
from pathlib import Path
from typing import Any

from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.config.sources import ENVIRONMENT_PREFIX
from hivetrain.config.yaml_file import read_config


def read_settings(config: str | os.PathLike[str] | None = None, **defaults: Any) -> dict[str, Any]:
    """Keyword arguments for `CollaborativeOptimizer`: `defaults`, under a YAML file, under HIVETRAIN_* variables.

    Only the variables of run and peer settings are read. The values are checked by whatever is given them.
    """
    in_file = {entry.name: entry.value for entry in read_config(Path(config))} if config is not None else {}
    variables = {
        name: f"{ENVIRONMENT_PREFIX}{name.upper()}" for name in RunSettings.model_fields | PeerSettings.model_fields
    }
    return defaults | in_file | {name: os.environ[key] for name, key in variables.items() if key in os.environ}
