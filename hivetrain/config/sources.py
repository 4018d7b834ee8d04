"""Merges a config file, HIVETRAIN_* variables and flags into a command's arguments.

`pydantic-settings` is not used, because it neither warns of a misspelt variable nor says where a bad value was written.
"""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from hivetrain.config import admin, doctor, expert, plan  # noqa: F401 - their variables are known to every command
from hivetrain.config.addresses import maddr_of_endpoint
from hivetrain.config.arguments import (
    Arguments,
    CoordinatorArguments,
    DemoArguments,
    PrepareArguments,
    TrainerArguments,
)
from hivetrain.config.base import did_you_mean
from hivetrain.config.data import DataSettings
from hivetrain.config.flags import read_flags
from hivetrain.config.spellings import MEANINGLESS, RENAMED
from hivetrain.config.yaml_file import Entry, find_config, read_config
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)

A = TypeVar("A", bound=Arguments)

ENVIRONMENT_PREFIX = "HIVETRAIN_"


def parse_arguments(command: type[A], argv: Sequence[str] | None = None, *, prog: str | None = None) -> A:
    """Read `command` from flags, then variables, then the --config file, raising a one-line ConfigError."""
    organisers = _organisers_settings(command)
    flags = read_flags(command, sys.argv[1:] if argv is None else argv, MEANINGLESS | organisers, prog)
    given = _by_name(list(_read_environment(command, os.environ))) | _by_name(flags)
    if config := given.pop("config", None):
        if not config.value.strip():
            raise ConfigError(f"{config.label}: the value is empty, as from an unset shell variable; name a YAML file")
        base = _by_name(read_config(find_config(config.value)))
    else:
        base = _by_name(read_config(find_config(command.default_config))) if command.default_config else {}
        if "task" in given and given["task"].value != "causal_lm":
            base.pop("model", None)
    if issubclass(command, PrepareArguments):
        base = _for_preparing(base)
    if "data" in given:
        base = {name: entry for name, entry in base.items() if name not in ("data_revision", "data_config")}
    if "num_train_epochs" in given:
        base = {name: entry for name, entry in base.items() if name not in ("max_steps", "max_tokens")}
    if "model" in given:
        base.pop("model_config_path", None)
        # Pretrained weights come with their own tokenizer.
        if not given["model"].value.lstrip().startswith("{"):
            base.pop("tokenizer", None)
            base.pop("special_tokens", None)
    if "model_config_path" in given:
        base.pop("model", None)
    entries = base | given
    used = {name: entry for name, entry in entries.items() if name not in MEANINGLESS | organisers}
    arguments = command.parse(
        {name: entry.value for name, entry in used.items()}, {name: entry.label for name, entry in used.items()}
    )
    reasons = {"no meaning in hivetrain": MEANINGLESS, "the run's organiser decides": organisers}
    ignored = [
        f"{', '.join(found)} ({why})" for why, names in reasons.items() if (found := sorted(entries.keys() & names))
    ]
    if ignored:
        logger.warning("ignoring %s", "; ".join(ignored))
    return arguments


def _for_preparing(config: dict[str, Entry]) -> dict[str, Entry]:
    """Keep only a config's data settings, for `hivetrain prepare`. Its output_dir is the coordinator's, and is
    dropped.
    """
    model = config.get("model")
    implied = {"tokenizer": model._replace(name="tokenizer")} if model and isinstance(model.value, str) else {}
    foreign = DemoArguments.model_fields.keys() - DataSettings.model_fields.keys()
    return implied | {name: entry for name, entry in config.items() if name not in foreign}


def _organisers_settings(command: type[Arguments]) -> set[str]:
    """The run settings that a trainer accepts and ignores, since hivemind's scripts repeat them on every trainer."""
    if not issubclass(command, TrainerArguments):
        return set()
    names = CoordinatorArguments.model_fields.keys() - command.model_fields.keys()
    return names | {old for old, name in RENAMED.items() if name in names}


def _settings_below(command: type[Arguments]) -> set[str]:
    return set(command.model_fields).union(*map(_settings_below, command.__subclasses__()))


def _read_environment(command: type[Arguments], environment: Mapping[str, str]) -> Iterator[Entry]:
    known = {"config", *RENAMED, *MEANINGLESS}
    known.update(_settings_below(Arguments))
    for variable, value in environment.items():
        if not variable.startswith(ENVIRONMENT_PREFIX):
            continue
        name = variable.removeprefix(ENVIRONMENT_PREFIX).lower()
        if name == "config" or RENAMED.get(name, name) in command.model_fields:
            yield Entry(name, value, variable)
        elif name not in known:
            # One shell serves every command, and other programs too, so a strange variable is not fatal.
            advice = did_you_mean(name, known, "check its name in docs/settings.md", prefix="the variable for ")
            logger.warning("ignoring %s, which is not a setting; %s", variable, advice)


def _by_name(entries: list[Entry]) -> dict[str, Entry]:
    """One source's entries, under their current names."""
    named: dict[str, Entry] = {}
    for entry in entries:
        name = RENAMED.get(entry.name, entry.name)
        if name in named:
            raise ConfigError(f"{entry.label} repeats {named[name].label}; keep one of them")
        named[name] = _from_endpoints(entry) if entry.name == "dht_listen_on" else entry
    return named


def _from_endpoints(entry: Entry) -> Entry:
    endpoints = entry.value if isinstance(entry.value, list) else [entry.value]
    try:
        return entry._replace(value=[maddr_of_endpoint(str(endpoint)) for endpoint in endpoints])
    except ValueError as error:
        raise ConfigError(f"{entry.label}: {error}") from None
