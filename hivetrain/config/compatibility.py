"""Lets a peer read the settings of a later release, unless the run uses one that it lacks."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from hivetrain.config.base import quote
from hivetrain.errors import MismatchError

# Lists the settings that are not at their defaults. A new setting's default must therefore be the old behaviour.
IN_USE = "in_use"
UPGRADE = "upgrade hivetrain to the version that the run's organiser has"


def for_other_releases(settings: BaseModel) -> dict[str, Any]:
    return settings.model_dump(mode="json") | {IN_USE: sorted(settings.model_dump(exclude_defaults=True))}


def known_settings(kind: type[BaseModel], fields: Mapping[str, Any]) -> dict[str, Any]:
    in_use = fields.get(IN_USE)
    if unknown := [name for name in (in_use if isinstance(in_use, list) else ()) if str(name) not in kind.model_fields]:
        raise MismatchError(f"the run uses {quote(unknown[0])}, which this hivetrain lacks; {UPGRADE}")
    return {name: value for name, value in fields.items() if name in kind.model_fields}
