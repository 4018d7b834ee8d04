"""`strategy: auto`: a new run takes the plan's recommendation, and a resumed one keeps what it took."""

import logging
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.plan import PlanArguments
from hivetrain.coordinator.folder import RunFolder
from hivetrain.durable import replace_text, writing_to
from hivetrain.errors import CheckpointError, ConfigError
from hivetrain.plan.recipes import A, Choice, as_flags
from hivetrain.plan.report import speed_text
from hivetrain.plan.run import ASSUMED_PEERS, make_plan
from hivetrain.storage.state_dir import StateDir

logger = logging.getLogger(__name__)


class _StoredChoice(BaseModel):
    version: Literal[1] = 1
    settings: dict[str, Any]
    round_factor: float = Field(gt=0, allow_inf_nan=False)


def with_chosen_strategy(arguments: A) -> A:
    with RunFolder(arguments.output_dir, arguments.run_id) as folder:
        # Another timing or another release might choose otherwise, and a run cannot change its strategy.
        has_begun = StateDir(folder.state_dir, 0).read_run() is not None
        choice = _read_choice(folder.choice_path) if has_begun else _choose(arguments, folder.choice_path)
    chosen = choice.applied_to(arguments)
    flags = " ".join(as_flags({"strategy": chosen.strategy} | choice.changes_to(arguments)))
    logger.info("strategy: auto %s %s", "chose" if has_begun else "chooses", flags)
    return chosen


def _choose(arguments: CoordinatorArguments, path: Path) -> Choice:
    if arguments.resume_from is not None:
        raise ConfigError(
            "--resume_from goes on counting a run's steps, which strategy: auto would resize; "
            "give the strategy's flags that the earlier run logged"
        )
    if arguments.expected_peers is None or arguments.expected_mbps is None:
        raise ConfigError(
            "strategy: auto needs to know the links; say how many peers you expect and each one's Mbit/s, "
            "as in --expected_peers 8 --expected_mbps 20"
        )
    plan = make_plan(PlanArguments.for_coordinator(arguments))
    option, reason = plan.recommendation
    logger.info("%s", reason)
    logger.info("That assumes %s. %s", speed_text(plan), ASSUMED_PEERS)
    for warning in plan.warnings:
        logger.warning("%s", warning)
    with writing_to(path.parent):
        replace_text(path, _StoredChoice(**option.choice._asdict()).model_dump_json(indent=2) + "\n")
    return option.choice


def _read_choice(path: Path) -> Choice:
    advice = "give the strategy and the flags that the run began with"
    if not path.exists():
        raise ConfigError(f"the run in {path.parent} did not begin with strategy: auto; {advice}")
    try:
        stored = _StoredChoice.model_validate_json(path.read_bytes())
    except ValidationError:
        raise CheckpointError(f"{path} is damaged, or from a later hivetrain; upgrade, or {advice}") from None
    return Choice(stored.settings, stored.round_factor)
