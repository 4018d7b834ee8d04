"""Founds or joins a run on behalf of another library's loop."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hivetrain.config.run import RunSettings
from hivetrain.data.order import draw
from hivetrain.errors import ConfigError
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.swarm.replica import plain_state


def founds(settings: Mapping[str, Any]) -> bool:
    return settings.get("initial_peers") is None


def enter_run(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    scheduler: LRScheduler | None,
    settings: Mapping[str, Any],
    loops_own: Mapping[str, Any],
) -> CollaborativeOptimizer:
    """`loops_own` are the run settings that the loop's arguments imply. They count only for a founder."""
    if "run_id" not in settings:
        raise ConfigError("the run has no name; give run_id among its settings")
    if type(scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR"):
        raise ConfigError("a run's schedule cannot follow one peer's evaluation; choose a scheduler that counts steps")
    defaults = loops_own if founds(settings) else {}
    peer = CollaborativeOptimizer(optimizer, model=model, scheduler=scheduler, **{**defaults, **settings})
    if founds(settings):
        print(f"Others join with HIVETRAIN_INITIAL_PEERS={peer.addresses[0]}", flush=True)
    # Copies of one script set one seed, and would all shuffle their data alike.
    torch.manual_seed(own_seed(peer))
    return peer


def resume(peer: CollaborativeOptimizer, optimizer_state: dict[str, Any], step: int, scheduler_state: Any) -> None:
    """The last two count only for a checkpoint that the loop wrote by itself, outside any run."""
    peer.load_state_dict({"hivetrain": plain_state(step, scheduler_state), **optimizer_state})


class Stepped:
    """Stands in for an optimizer or a scheduler that the run steps and restores, where the loop would do so again."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def step(self, *_: object) -> None:
        """Nothing is left to do."""

    def load_state_dict(self, _: object) -> None:
        """The peer's state holds it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def own_seed(peer: CollaborativeOptimizer) -> int:
    return draw(f"{peer.peer_id}/{peer.global_step}") % 2**31


def settings_of(peer: CollaborativeOptimizer) -> RunSettings:
    return peer._participant.context.manifest.settings
