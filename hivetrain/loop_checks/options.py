"""Refuses changes to the schedule and to the optimizer's options that the run would not use."""

from typing import Any, NamedTuple

from hivetrain.errors import ConfigError
from hivetrain.protocol.commit import Commit
from hivetrain.replica.lr_schedule import Schedule
from hivetrain.swarm import Manager

# A group's index, and an option's name.
Key = tuple[int, str]


class _Change(NamedTuple):
    step: int
    # The option's value before the change.
    replaced: Any


class OptionChecks:
    """Call `remember` before the loop gets control, and `check` when it calls `step()`."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        # Changes that the loop has made and that no commit has shown yet.
        self._unused: dict[Key, _Change] = {}
        self._last_changed_at: dict[Key, int] = {}
        self.remember()

    @property
    def has_seen_a_change(self) -> bool:
        return bool(self._last_changed_at)

    def remember(self) -> None:
        self._options, self._scheduler_steps = self._read_options(), self._read_scheduler_steps()
        self._remembered_at = self._schedule.step

    def _read_options(self) -> dict[Key, Any]:
        groups = self._schedule.options()
        return {(index, name): value for index, group in enumerate(groups) for name, value in group.items()}

    def _read_scheduler_steps(self) -> int | None:
        return getattr(self._schedule.scheduler, "last_epoch", None)

    def check(self, manager: Manager, last_commit: Commit | None, is_part_of_a_step: bool) -> None:
        # If the run has stepped since, it has moved the scheduler itself.
        if self._schedule.step == self._remembered_at and self._read_scheduler_steps() != self._scheduler_steps:
            raise ConfigError("the loop steps the scheduler, which the run steps too; remove scheduler.step()")
        # Each local step takes the options that the peer's own loop has set.
        must_be_steady = is_part_of_a_step and not manager.settings.steps_locally
        step, options = manager.replica.step, self._read_options()
        for key in (key for key, value in options.items() if self._options.get(key, value) != value):
            if must_be_steady and self._last_changed_at.get(key) == step:
                raise ConfigError(
                    f"the loop changes {key[1]} with each micro-batch, and a step of the run has several; "
                    "pass the scheduler as scheduler= and remove its step(), or compute the value from global_step"
                )
            self._last_changed_at[key] = step
            self._unused.setdefault(key, _Change(step, self._options[key]))
        if manager.leads:
            self._unused.clear()
        elif last_commit is not None:
            self._require_used(manager, last_commit)

    def _require_used(self, manager: Manager, commit: Commit) -> None:
        """Refuse a change that the leader has not made too, once the leader has trained past that step."""
        leader = manager.run.leader.peer
        leaders_step = max((share.base_step for share in commit.shares if share.peer == leader), default=-1)
        if manager.manifest.durable and manager.manifest.is_coordinator(leader):
            leaders_step = commit.step
        for (group, name), change in list(self._unused.items()):
            if commit.latest_groups[group].get(name) != change.replaced:
                del self._unused[group, name]
            elif leaders_step > change.step:
                del self._unused[group, name]
                raise ConfigError(
                    f"this peer changed {name} at step {change.step} and the leader did not, whose options every "
                    "step uses; give all peers the same scheduler=, or change it on the leader"
                )
