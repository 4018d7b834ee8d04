"""Founds or joins a run on behalf of another library's loop."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hivetrain.errors import ConfigError
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.replica.replica import plain_state


def founds(settings: Mapping[str, Any]) -> bool:
    return settings.get("initial_peers") is None


def enter_run(
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    scheduler: LRScheduler | None,
    settings: Mapping[str, Any],
    loops_own: Mapping[str, Any],
    before_step: Callable[[int], None] | None = None,
) -> CollaborativeOptimizer:
    """`loops_own` are the run settings that the loop's arguments imply. A joiner follows the run's.

    `before_step` is called within each step of the optimizer, with the number of steps that the run has taken.
    """
    if "run_id" not in settings:
        raise ConfigError("the run has no name; give run_id among its settings")
    if type(scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR"):
        raise ConfigError("a run's schedule cannot follow one peer's evaluation; choose a scheduler that counts steps")
    # A joiner passes only its clipping norm, so that it is warned if the run's differs.
    defaults = loops_own if founds(settings) else {"max_grad_norm": loops_own["max_grad_norm"]}
    # Allocate before initialising, because the hook needs `peer` and a joiner already steps within the constructor.
    peer = CollaborativeOptimizer.__new__(CollaborativeOptimizer)
    with contextlib.ExitStack() as hooks:
        if before_step is not None:
            hooks.enter_context(optimizer.register_step_pre_hook(lambda *_: before_step(peer.global_step)))
        CollaborativeOptimizer.__init__(peer, optimizer, model=model, scheduler=scheduler, **{**defaults, **settings})
        peer._resources.enter_context(hooks.pop_all())
    if founds(settings):
        print(f"Others join with HIVETRAIN_INITIAL_PEERS={peer.addresses[0]}", flush=True)
    return peer


def overrides(instance: object, base: type, method: str) -> bool:
    own = getattr(instance, method, None)
    return own is not None and getattr(own, "__func__", own) is not getattr(base, method)


def resume(peer: CollaborativeOptimizer, optimizer_state: dict[str, Any], step: int, scheduler_state: Any) -> None:
    """Load saved optimizer state. `step` and `scheduler_state` are used only for a checkpoint made outside any run."""
    peer.load_state_dict({"hivetrain": plain_state(step, scheduler_state), **optimizer_state})


class Stepped:
    """Stands in for an optimizer or a scheduler that the run steps and restores, where the loop would do so again."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def step(self, *_: object) -> None:
        """Do nothing, since the run has already stepped."""

    def load_state_dict(self, _: object) -> None:
        """Do nothing, since this state is loaded with the peer's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def restart_timer(peer: CollaborativeOptimizer | None) -> None:
    """Call it after an evaluation or a save, whose time says nothing of this peer's speed."""
    if peer is not None:
        peer._manager.training.pacer.start_batch()
