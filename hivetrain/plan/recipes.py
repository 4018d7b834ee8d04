"""The recipes that a plan compares, and how one of them changes a config."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from hivetrain.config.arguments import CoordinatorArguments

A = TypeVar("A", bound=CoordinatorArguments)

_COUNTED_IN_ROUNDS = ("max_steps", "warmup_steps", "save_checkpoint_step_interval", "eval_interval", "dense_interval")
# The rate changes only between rounds, so a warm-up of one round would be none.
_FEWEST_WARMUP_ROUNDS = 3

_LOCAL_STEPS = (4, 8, 16, 32, 64, 128, 256, 512)
_TOP_KS = (32, 64, 128, 256, 512)
_MOST_SPARSE_STEPS = 64
# Each fragment is then late by at most a quarter of the time between its turns.
_FRAGMENTS = 4


class Recipe(NamedTuple):
    settings: Mapping[str, Any]
    # The local steps that each peer takes in a round.
    local_steps: int = 1


def recipes() -> Iterator[Recipe]:
    """A strategy that is not here is forecast when a config names it, and is never proposed."""
    for overlap in (False, True):
        yield Recipe({"strategy": "gradients", "overlap": overlap, "compression": "int8"})
    for steps in _LOCAL_STEPS:
        for codec in ("int4", "ternary"):
            for fragments in (1, _FRAGMENTS):
                settings = {"strategy": "diloco", "overlap": False, "compression": codec, "fragments": fragments}
                yield Recipe(settings, steps // fragments)
    for steps in (each for each in _LOCAL_STEPS if each <= _MOST_SPARSE_STEPS):
        for top_k in _TOP_KS:
            for overlap in (False, True):
                yield Recipe({"strategy": "sparse", "overlap": overlap, "top_k": top_k}, steps)
    for steps in (1, 2):
        yield Recipe({"strategy": "slices", "overlap": True}, steps)


class Choice(NamedTuple):
    """A recipe, sized for a swarm. It still applies if the config's length or intervals change."""

    settings: Mapping[str, Any]
    # How many times as large a round becomes. The run keeps its samples.
    round_factor: float = 1.0

    def changes_to(self, given: CoordinatorArguments) -> dict[str, Any]:
        wanted = {**self.settings, **_resized(given, self.round_factor)}
        # Reset the settings that the new strategy does not read, or the coordinator would warn of them.
        unread = given.model_copy(update=wanted).unread() if wanted else []
        wanted |= {name: CoordinatorArguments.model_fields[name].default for name in unread}
        return {name: value for name, value in wanted.items() if value != getattr(given, name)}

    def applied_to(self, given: A) -> A:
        return type(given).parse(given.stated(type(given).model_fields) | self.changes_to(given))


def as_flags(changes: Mapping[str, Any]) -> list[str]:
    return [word for name, value in changes.items() for word in (f"--{name}", str(value))]


def _resized(given: CoordinatorArguments, factor: float) -> dict[str, Any]:
    if factor == 1:
        return {}
    changes: dict[str, Any] = {}
    if given.target_batch_size is not None:
        changes["target_batch_size"] = max(1, round(given.target_batch_size * factor))
        changes["batch_size_lead"] = min(int(given.batch_size_lead * min(1, factor)), changes["target_batch_size"] - 1)
    if given.window_seconds is not None:
        changes["window_seconds"] = min(max(round(given.window_seconds * factor, 2), 0.01), 86400)
    if given.window_blocks is not None:
        changes["window_blocks"] = min(max(round(given.window_blocks * factor), 1), 7200)
    counts = {name: count for name in _COUNTED_IN_ROUNDS if (count := getattr(given, name))}
    changes |= {name: max(1, round(count / factor)) for name, count in counts.items()}
    if given.warmup_steps:
        changes["warmup_steps"] = max(changes["warmup_steps"], min(given.warmup_steps, _FEWEST_WARMUP_ROUNDS))
    return changes
