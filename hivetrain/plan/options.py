"""Recasts a config under each strategy, as docs/strategies.md advises, and chooses among the results."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.registry import traits_of
from hivetrain.plan.forecast import Memory, Round, Speed, Swarm, forecast_round, trainer_memory
from hivetrain.plan.workload import Workload

ENOUGH_COMPUTING = 0.8
# The outer optimizer's defaults were tuned on no shorter run.
FEWEST_OUTER_STEPS = 30
# With fewer micro-batches a peer, overlap's late gradients cost much loss.
_BATCHES_FOR_OVERLAP = 8
# A change of recipe is not worth a smaller gain in the share of time computing.
_WORTHWHILE_GAIN = 1.2
_ENLARGEMENTS = (1, 2, 4, 8, 16)
_COUNTED_IN_ROUNDS = ("max_steps", "warmup_steps", "save_checkpoint_step_interval", "eval_interval", "dense_interval")


class _Recipe(NamedTuple):
    # The local steps that each peer takes in a round.
    local_steps: int
    settings: Mapping[str, Any]


# Strategies come in the order in which docs/strategies.md tries them, and each one's gentlest recipe first.
# One that is not listed here is forecast when a config names it, and is never proposed.
_RECIPES = {
    "gradients": [_Recipe(1, {"overlap": overlap, "compression": "int8"}) for overlap in (False, True)],
    "diloco": [
        _Recipe(steps, {"overlap": False, "compression": "int4", "fragments": fragments})
        for steps, fragments in ((15, 1), (5, 3), (10, 3))
    ],
    "sparse": [_Recipe(steps, {"overlap": True}) for steps in (10, 20, 30)],
    "slices": [_Recipe(steps, {"overlap": True}) for steps in (1, 2)],
}
_WHY = {
    "gradients": "gradients keeps one machine's recipe",
    "diloco": "gradients would wait too long on these links, and diloco sends less",
    "sparse": "gradients and diloco would wait too long on these links, and sparse sends less",
}


@dataclass(frozen=True)
class Option:
    # The settings that differ from the given config.
    changes: dict[str, Any]
    arguments: CoordinatorArguments
    round: Round
    # If each round covers only some values: the occasional round that covers them all.
    dense_round: Round | None
    memory: Memory
    epoch_samples: int | None = None

    @property
    def flags(self) -> list[str]:
        return [word for name, value in self.changes.items() for word in (f"--{name}", str(value))]

    @property
    def round_samples(self) -> float:
        """The samples in a round as the config intends them, without any overshoot."""
        return self.arguments.target_batch_size or self.round.samples

    @property
    def rounds(self) -> int | None:
        """The number of rounds in the whole run, if it has an end."""
        settings = self.arguments.run_settings().with_epoch(self.epoch_samples)
        tokens = self.round.samples * (settings.tokens_per_sample or 0)
        by_tokens = math.ceil(settings.max_tokens / tokens) if settings.max_tokens and tokens else None
        by_epochs = settings.max_samples and math.ceil(settings.max_samples / self.round.samples)
        return min(filter(None, (settings.max_steps, by_tokens, by_epochs)), default=None)

    @property
    def epochs(self) -> float | None:
        if self.rounds is None or self.epoch_samples is None:
            return None
        return min(self.rounds * self.round.samples / self.epoch_samples, self.arguments.num_train_epochs or math.inf)

    @property
    def mean_seconds(self) -> float:
        """The mean length of a round, dense ones included."""
        settings = self.arguments.run_settings()
        if self.dense_round is None or (interval := settings.dense_round_interval) is None:
            return self.round.seconds
        return self.round.seconds + (self.dense_round.seconds - self.round.seconds) / interval

    @property
    def computing(self) -> float:
        return min(1.0, self.round.computing * self.round.seconds / self.mean_seconds)

    @property
    def run_seconds(self) -> float | None:
        return None if self.rounds is None else self.rounds * self.mean_seconds

    @property
    def is_too_short(self) -> bool:
        settings = self.arguments
        return settings.steps_locally and (self.rounds or math.inf) / settings.fragments < FEWEST_OUTER_STEPS


class Recommendation(NamedTuple):
    option: Option
    reason: str


class Planner:
    def __init__(self, arguments: CoordinatorArguments, workload: Workload, swarm: Swarm, speed: Speed) -> None:
        self._arguments, self._workload, self._swarm, self._speed = arguments, workload, swarm, speed
        self.given = self._option({})

    def best_under_each_strategy(self) -> list[Option]:
        """The first recipe that keeps the peers busy, or else the one that comes nearest."""
        best = []
        for strategy in _RECIPES:
            options = list(self._options_under(strategy))
            options = [option for option in options if not option.is_too_short] or options[:1]
            best.append(max(options, key=_busyness))
        return best

    def recommend(self, others: list[Option]) -> Recommendation:
        """Recommend the least change that keeps the peers busy, but never a change to `slices`, which learns worst."""
        given = self.given
        if given.computing >= ENOUGH_COMPUTING:
            return Recommendation(given, f"Peers compute {given.computing:.0%} of the time.")
        same = [option for option in others if option.arguments.strategy == given.arguments.strategy]
        options = same + [option for option in others if option not in same and option.arguments.strategy in _WHY]
        if (best := next(filter(_will_do, options), None)) is not None:
            return self._instead(best, "the strategy can stay" if best in same else _WHY[best.arguments.strategy])
        enlarged = (self._enlarged(option, factor) for factor in _ENLARGEMENTS for option in options)
        if (best := min(filter(_will_do, enlarged), key=self._lengthening, default=None)) is not None:
            times = self._lengthening(best)
            how = f"trains on about {times} times the samples" if times > 1 else "has larger or more rounds"
            return self._instead(best, f"no usual recipe is enough for this run, so this one {how}")
        best = max([given, *(option for option in options if not option.is_too_short)], key=_busyness)
        why = "nothing within reach is enough; it takes faster links, or fewer parameters to train"
        if best.computing <= _WORTHWHILE_GAIN * given.computing:
            return Recommendation(given, f"Peers compute only {given.computing:.1%} of the time, but {why}.")
        return self._instead(best, why)

    def _enlarged(self, option: Option, factor: int) -> Option:
        """Return the option with rounds `factor` times as large, and enough of them for the outer optimizer."""
        settings = option.arguments
        changes = option.changes | _scaled_round(settings, factor)
        if settings.steps_locally and settings.max_steps is not None:
            fewest = FEWEST_OUTER_STEPS * settings.fragments
            changes["max_steps"] = max(fewest, round(settings.max_steps / factor))
            changes["warmup_steps"] = math.ceil(settings.warmup_steps * changes["max_steps"] / settings.max_steps)
        return self._option(changes)

    def _lengthening(self, option: Option) -> int:
        """How many times the given run's samples it trains on."""
        if option.rounds is None or self.given.rounds is None:
            return 1
        return max(1, round(option.rounds * option.round_samples / (self.given.rounds * self.given.round_samples)))

    def _instead(self, option: Option, why: str) -> Recommendation:
        gain = f"Peers would compute {option.computing:.0%} of the time, not {self.given.computing:.1%}"
        return Recommendation(option, f"{gain}: {why}.")

    def _options_under(self, strategy: str) -> Iterator[Option]:
        given, peers, micro_batch = self._arguments, self._swarm.peers, self._speed.batch_size
        # What the optimizer steps on stays the same, so that the learning rate still suits it.
        batches = self.given.round_samples / peers / micro_batch
        if given.steps_locally:
            batches = math.ceil((given.local_batch_size or 1) / micro_batch)
        local_batch = max(1, round(batches)) * micro_batch
        steps_locally = traits_of(strategy).steps_locally
        for recipe in _RECIPES[strategy]:
            changes, samples = {"strategy": strategy, **recipe.settings}, recipe.local_steps * local_batch * peers
            if not steps_locally and recipe.settings["overlap"] and batches < _BATCHES_FOR_OVERLAP:
                continue
            if steps_locally and not given.steps_locally:
                changes["local_batch_size"] = local_batch
            if steps_locally or given.steps_locally:
                changes |= self._resized(samples / self.given.round_samples)
            yield self._option(changes)

    def _resized(self, factor: float) -> dict[str, Any]:
        """Return the changes that make rounds `factor` times as large, and keep the run's total samples."""
        given = self._arguments
        counts = {name: count for name in _COUNTED_IN_ROUNDS if (count := getattr(given, name))}
        return _scaled_round(given, factor) | {name: max(1, round(count / factor)) for name, count in counts.items()}

    def _option(self, wanted: Mapping[str, Any]) -> Option:
        given, workload = self._arguments, self._workload
        # Reset the settings that the new strategy does not read, or the coordinator would warn of them.
        unread = given.model_copy(update=wanted).unread() if wanted else []
        wanted = {**wanted, **{name: CoordinatorArguments.model_fields[name].default for name in unread}}
        changes = {name: value for name, value in wanted.items() if value != getattr(given, name)}
        arguments = CoordinatorArguments.parse(
            {name: getattr(given, name) for name in given.model_fields_set} | changes
        )
        settings = arguments.run_settings()
        inputs = settings, workload.shapes, self._swarm, self._speed
        return Option(
            changes,
            arguments,
            forecast_round(*inputs),
            forecast_round(*inputs, dense=True) if settings.takes_turns else None,
            trainer_memory(
                settings,
                workload.shapes,
                workload.frozen_values,
                given.optimizer,
                workload.activation_bytes,
                self._swarm.cards,
            ),
            workload.dataset.samples if workload.dataset else None,
        )


def _scaled_round(settings: CoordinatorArguments, factor: float) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if settings.target_batch_size is not None:
        changes["target_batch_size"] = round(settings.target_batch_size * factor)
        changes["batch_size_lead"] = int(settings.batch_size_lead * min(1, factor))
    if settings.window_seconds is not None:
        changes["window_seconds"] = min(max(round(settings.window_seconds * factor, 2), 0.01), 86400)
    return changes


def _will_do(option: Option) -> bool:
    return option.computing >= ENOUGH_COMPUTING and not option.is_too_short


def _busyness(option: Option) -> float:
    """The share of time computing, capped at what is enough, so that `max` takes the first option that suffices."""
    return min(option.computing, ENOUGH_COMPUTING)
