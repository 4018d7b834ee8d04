"""Turns a command's arguments into flags and `--help`.

`pydantic-settings` is not used, because it takes `--client_mode` alone or with a value but not both, and suggests
nothing for a misspelt flag.
"""

import argparse
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NoReturn, get_args

from hivetrain.config.arguments import Arguments, CoordinatorArguments, TrainerArguments
from hivetrain.config.base import Settings, did_you_mean, quote, without_tokens
from hivetrain.config.bucket import BucketSettings
from hivetrain.config.common import common_settings
from hivetrain.config.dashboard import DashboardSettings
from hivetrain.config.data import DataSettings
from hivetrain.config.doctor import DoctorArguments
from hivetrain.config.hardware import HardwareSettings, RankSettings
from hivetrain.config.job import JobSettings
from hivetrain.config.loggers import LoggerSettings
from hivetrain.config.output import OutputSettings
from hivetrain.config.peer import PeerSettings
from hivetrain.config.plan import PlanSettings
from hivetrain.config.run import RunSettings
from hivetrain.config.schedule import ScheduleSettings
from hivetrain.config.spellings import RENAMED
from hivetrain.config.strategy import StrategySettings
from hivetrain.config.subnet import ChainSettings, SubnetRules, WeightsSettings
from hivetrain.config.trust import TrustSettings
from hivetrain.config.yaml_file import Entry, find_config, read_config
from hivetrain.errors import ConfigError

_SECTIONS: dict[str, type[Settings]] = {
    "the peers to plan for": PlanSettings,
    "the strategy": StrategySettings,
    "a Bittensor subnet's rules": SubnetRules,
    "Bittensor": ChainSettings,
    "Bittensor's weights": WeightsSettings,
    "strangers": TrustSettings,
    "the run": RunSettings,
    "data": DataSettings,
    "the schedule": ScheduleSettings,
    "model and optimizer": JobSettings,
    "hardware": HardwareSettings,
    "under torchrun": RankSettings,
    "the dashboard": DashboardSettings,
    "loggers": LoggerSettings,
    "metrics and checkpoints": OutputSettings,
    "buckets": BucketSettings,
    "connection": PeerSettings,
}
_WITHOUT_BASELINE = (PlanSettings, DoctorArguments)
_METAVARS = {int: "N", float: "X", Path: "PATH", list: "ADDRESS", bool: "True|False"}
_OWN_METAVARS = {
    "data": "PATH",
    "eval_data": "PATH",
    "lora_targets": "NAME",
    "invite": "TOKEN",
    "reason": "TEXT",
    "rewards": "NAME",
    "dashboard_host": "HOST",
    "expires_in": "TIME",
}
_OWN_METAVARS |= dict.fromkeys(
    ("peer", "founder", "allowed_peers", "trusted_peers", "validators", "standbys"), "PEER_ID"
)
_EPILOG = (
    "Each flag is also a key in the --config file and a variable, such as HIVETRAIN_LOG_LEVEL. "
    "Flags win over variables, and variables over the file. Hyphens can stand for underscores."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{without_tokens(message).removeprefix('argument ')}; see --help")


def read_flags(command: type[Arguments], argv: Sequence[str], ignored: Iterable[str], prog: str | None) -> list[Entry]:
    """The flags in `argv`, still as text. `--help` prints the help and raises SystemExit."""
    words = [_with_underscores(word) for word in argv]
    parser = _build_parser(command, ignored, prog, show_all="--help_all" in words)
    given, unknown = parser.parse_known_args(words)
    if unknown and unknown[0].startswith("-"):
        flag = without_tokens(unknown[0].partition("=")[0])
        known = ["config", "help", "help_all", *command.model_fields]
        advice = did_you_mean(flag.lstrip("-"), known, "see --help", prefix="--")
        raise ConfigError(f"unknown flag {flag if flag.isprintable() else quote(flag)}; {advice}")
    entries = [Entry(name, value, f"--{name}") for name, value in vars(given).items()]
    if unknown and command.positional is not None:
        entries.append(Entry(command.positional, unknown.pop(0), "RUN_DIR"))
    if unknown and command.positional is not None:
        raise ConfigError(f"{quote(unknown[0])} follows no flag; give one folder, and see --help")
    if unknown:
        flag = "--config" if unknown[0].endswith((".yaml", ".yml")) else "--initial_peers"
        flag = "--invite" if unknown[0] != without_tokens(unknown[0]) else flag
        raise ConfigError(f"{quote(unknown[0])} follows no flag; put one before it, such as {flag}")
    return entries


def _build_parser(command: type[Arguments], ignored: Iterable[str], prog: str | None, show_all: bool) -> _Parser:
    common = common_settings(command)
    others = [name for name in command.model_fields if name not in common]
    parser = _Parser(
        prog=prog,
        usage=f"%(prog)s {'[RUN_DIR] ' * bool(command.positional)}[--flag VALUE ...]",
        description=command.__doc__,
        epilog=_EPILOG,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    help_all = f"List the other {len(others)} settings too." if others else argparse.SUPPRESS
    parser.add_argument("--help_all", action="help", help=help_all)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")
    if issubclass(command, CoordinatorArguments | TrainerArguments) and not issubclass(command, _WITHOUT_BASELINE):
        parser.add_argument("--baseline", action="store_true", help="Train the --config alone, with no network.")
    common_group = parser.add_argument_group("common settings" if others else "settings")
    for name in common:
        common_group.add_argument(f"--{name}", help=_help(command, name), **_shape(command, name))
    groups = {part: parser.add_argument_group(title) for title, part in _SECTIONS.items() if issubclass(command, part)}
    last_group = parser.add_argument_group("other settings")
    for name in others:
        group = next((group for part, group in groups.items() if name in part.model_fields), last_group)
        text = _help(command, name) if show_all else argparse.SUPPRESS
        group.add_argument(f"--{name}", help=text, **_shape(command, name))
    for old, name in RENAMED.items():
        if name in command.model_fields:
            parser.add_argument(f"--{old}", help=argparse.SUPPRESS, **_shape(command, name))
    for name in ignored:
        parser.add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)
    return parser


def _shape(command: type[Arguments], name: str) -> dict:
    types = command.accepted_types(name)
    if Literal in types:
        annotation = command.model_fields[name].annotation
        return {"metavar": "|".join(get_args(get_args(annotation)[0] if len(types) > 1 else annotation))}
    metavar = _OWN_METAVARS.get(name) or next((word for kind, word in _METAVARS.items() if kind in types), "NAME")
    if bool in types:
        return {"metavar": metavar, "nargs": "?", "const": True}
    if name in ("data", "eval_data"):
        # A later flag replaces an earlier one, as for any other setting.
        return {"metavar": metavar, "nargs": "+"}
    if list in types:
        return {"metavar": metavar, "nargs": "*", "action": "extend"}
    return {"metavar": metavar}


def _help(command: type[Arguments], name: str) -> str:
    field = command.model_fields[name]
    words = [str(field.description), *(f"Also --{old}." for old, new in RENAMED.items() if new == name)]
    default = _default_values(command.default_config).get(name, None if field.is_required() else field.default)
    if default not in (None, "") and not isinstance(default, dict):
        words.append(f"Default: {' '.join(default) if isinstance(default, list) else default}.")
    return " ".join(words).replace("%", "%%")


def _with_underscores(word: str) -> str:
    # Chat programs and word processors turn two hyphens into a dash.
    if word.startswith(("\u2013", "\u2014")):
        word = "--" + word[1:]
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


@functools.cache
def _default_values(config: str | None) -> dict[str, object]:
    return {entry.name: entry.value for entry in read_config(find_config(config))} if config else {}
