"""Picks a command, runs it, and turns the way that it ends into an exit status."""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from hivetrain import __version__
from hivetrain.cli.signals import StopSignals
from hivetrain.cli.terminal import configure_output, log_error, log_to_file, printable, set_log_level
from hivetrain.config.admin import (
    AuditArguments,
    BanArguments,
    InviteArguments,
    PushArguments,
    RollbackArguments,
    ScoresArguments,
    SecretArguments,
    SetArguments,
    StatusArguments,
)
from hivetrain.config.arguments import (
    Arguments,
    BaselineArguments,
    CoordinatorArguments,
    DemoArguments,
    PrepareArguments,
    TrainerArguments,
    ValidatorArguments,
)
from hivetrain.config.base import did_you_mean, quote, without_tokens
from hivetrain.config.doctor import DoctorArguments
from hivetrain.config.expert import ExpertArguments
from hivetrain.config.export import ExportArguments
from hivetrain.config.loggers import LogFileSettings
from hivetrain.config.plan import PlanArguments
from hivetrain.config.sources import parse_arguments
from hivetrain.errors import ConfigError, HivetrainError, MismatchError

logger = logging.getLogger(__name__)

_OPEN_FILES = 16384


def _trainer(arguments: TrainerArguments) -> None:
    if arguments.auxiliary:
        from hivetrain.trainer.auxiliary import run_auxiliary

        run_auxiliary(arguments)
    else:
        from hivetrain.trainer.run import run_trainer

        run_trainer(arguments)


def _coordinator(arguments: CoordinatorArguments) -> None:
    from hivetrain.coordinator.run import run_coordinator

    if arguments.chooses_strategy:
        from hivetrain.plan.auto import with_chosen_strategy

        arguments = with_chosen_strategy(arguments)
    run_coordinator(arguments)


def _demo(arguments: DemoArguments) -> None:
    from hivetrain.cli.demo import run_demo

    run_demo(arguments)


def _baseline(arguments: BaselineArguments) -> None:
    from hivetrain.baseline import run_baseline

    run_baseline(arguments)


def _demo_baseline(arguments: DemoArguments) -> None:
    from hivetrain.cli.demo import new_folder

    _baseline(arguments.model_copy(update={"output_dir": arguments.output_dir or new_folder()}))


def _prepare(arguments: PrepareArguments) -> None:
    from hivetrain.data.prepared import prepare_folder

    index = prepare_folder(arguments, arguments.output_dir)
    shards = f"{len(index.shards):,} shard{'s' * (len(index.shards) > 1)}"
    print(f"Prepared {index.dataset.describe()}, in {shards}. Train on them with --data {arguments.output_dir}")


def _loaded_late(module: str, function: str) -> Callable[[Any], None]:
    """So that `--help` and a mistake in the flags do not wait for torch."""
    return lambda arguments: getattr(importlib.import_module(f"hivetrain.{module}"), function)(arguments)


_Command = tuple[type[Arguments], Callable[[Any], None]]

_COMMANDS: dict[str, _Command] = {
    "demo": (DemoArguments, _demo),
    "coordinator": (CoordinatorArguments, _coordinator),
    "trainer": (TrainerArguments, _trainer),
    "expert": (ExpertArguments, _loaded_late("experts.run", "run_expert")),
    "plan": (PlanArguments, _loaded_late("plan.run", "run_plan")),
    "doctor": (DoctorArguments, _loaded_late("doctor.run", "run_doctor")),
    "prepare": (PrepareArguments, _prepare),
    "validator": (ValidatorArguments, _loaded_late("validator.run", "run_validator")),
    "status": (StatusArguments, _loaded_late("cli.status", "run_status")),
    "set": (SetArguments, _loaded_late("coordinator.set_command", "run_set")),
    "invite": (InviteArguments, _loaded_late("coordinator.admission_commands", "run_invite")),
    "secret": (SecretArguments, _loaded_late("coordinator.secret_command", "run_secret")),
    "ban": (BanArguments, _loaded_late("coordinator.admission_commands", "run_ban")),
    "rollback": (RollbackArguments, _loaded_late("coordinator.rollback_command", "run_rollback")),
    "push": (PushArguments, _loaded_late("coordinator.push_command", "run_push")),
    "export": (ExportArguments, _loaded_late("checkpoints.export", "run_export")),
    "scores": (ScoresArguments, _loaded_late("coordinator.scores_command", "run_scores")),
    "audit": (AuditArguments, _loaded_late("audit.run", "run_audit")),
}
_WITH_BASELINE: dict[str, _Command] = {
    "demo": (DemoArguments, _demo_baseline),
    "coordinator": (BaselineArguments, _baseline),
    "trainer": (BaselineArguments, _baseline),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `hivetrain COMMAND ...` and return its exit status."""
    name, *flags = (sys.argv[1:] if argv is None else argv) or [""]
    if name in _COMMANDS:
        return run_command(name, flags, prog=f"hivetrain {name}")
    if name == "--version":
        print(f"hivetrain {__version__}")
        return 0
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    advice = did_you_mean(name, _COMMANDS, f"start with one of {', '.join(_COMMANDS)}, or --help")
    return _fail(ConfigError(f"{quote(name)} is not a command; {advice}" if name else f"no command; {advice}"))


def run_command(name: str, flags: Sequence[str], prog: str) -> int:
    """The status is 0 for a finished run, 2 for bad input, 1 for another failure, and 128 + N after signal N."""
    command, run = _COMMANDS[name]
    if "--baseline" in flags and name in _WITH_BASELINE:
        (command, run), flags = _WITH_BASELINE[name], [flag for flag in flags if flag != "--baseline"]
    configure_output()
    with StopSignals() as signals:
        try:
            arguments = parse_arguments(command, flags, prog=prog)
            if sys.platform == "win32":
                raise HivetrainError("hivetrain's libp2p daemon does not run on native Windows; use WSL2")
            set_log_level(arguments.log_level)
            if isinstance(arguments, LogFileSettings):
                log_to_file(arguments)
            # torch's threads spin while they wait, which is several times slower once anything else wants the cores.
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
            # A fifth of the time that torch and transformers take to load would go to collecting garbage.
            gc.set_threshold(50_000)
            # Python's last collections would walk all that they loaded, and hold up the exit for a second.
            atexit.register(gc.freeze)
            _allow_many_files()
            run(arguments)
        except (HivetrainError, OSError) as error:
            return _fail(error)
    if signals.received:
        logger.info("Stopped by %s", signals.received.name)
        return 128 + signals.received
    return 0


def _allow_many_files() -> None:
    """Each stream takes a descriptor, and the usual soft limit of 1,024 would be a few hundred members' worth."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _fail(error: Exception) -> int:
    logger.debug("The error came from here", exc_info=error)
    log_error(line := " ".join(str(error).splitlines()))
    print(f"error: {printable(without_tokens(line))}", file=sys.stderr)
    return 2 if isinstance(error, ConfigError | MismatchError) else 1


def _overview() -> str:
    commands = "\n".join(f"  {name:<12} {command.__doc__}" for name, (command, _) in _COMMANDS.items())
    return (
        "usage: hivetrain COMMAND [--flag VALUE ...]\n\nTrain one model together over the internet.\n\n"
        f"commands:\n{commands}\n\n`hivetrain COMMAND --help` lists its flags; `hivetrain --version` names the release."
    )
