"""Forecasts a config under each recipe, and chooses the one that should reach a loss soonest."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.config.registry import traits_of
from hivetrain.plan.forecast import Memory, Round, Speed, Swarm, forecast_round, trainer_memory
from hivetrain.plan.recipes import Choice, Recipe, as_flags, recipes
from hivetrain.plan.sample_cost import extra_loss, samples_needed
from hivetrain.plan.workload import Workload

# The cost of local steps has not been measured in a shorter run.
FEWEST_OUTER_STEPS = 15
# The forecast is too rough to give up the config's own recipe for a smaller gain.
_WORTHWHILE_GAIN = 1.2
_ENOUGH_COMPUTING = 0.5


@dataclass(frozen=True)
class Option:
    choice: Choice
    # The settings that differ from the given config.
    changes: dict[str, Any]
    arguments: CoordinatorArguments
    round: Round
    # If each round covers only some values: the occasional round that covers them all.
    dense_round: Round | None
    memory: Memory
    epoch_samples: int | None
    peers: int
    # The samples in one of a peer's own optimizer steps, if it takes any.
    local_batch: int
    # The samples that the config means a round to have.
    meant_samples: float | None

    @property
    def flags(self) -> list[str]:
        # The strategy is always named, so that the flags also replace `strategy: auto`.
        return as_flags({"strategy": self.arguments.strategy} | self.changes) if self.changes else []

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
    def extra_loss(self) -> float:
        """The share by which the loss should end above one machine's, on as many samples."""
        settings, forecast = self.arguments.run_settings(), self.round
        late_share = min(1.0, forecast.exchange_seconds / forecast.seconds) if settings.overlaps else 0.0
        local_steps = forecast.samples / self.peers / self.local_batch
        return extra_loss(settings, self.arguments.optimizer, self.peers, local_steps, self.rounds, late_share)

    @property
    def samples_needed(self) -> float:
        return samples_needed(self.extra_loss)

    @property
    def seconds_to_loss(self) -> float:
        """The time in which it learns as much as one machine does from one sample."""
        samples = self.round.samples
        if not self.arguments.steps_locally:
            # One step is taken however far the round overshoots.
            samples = min(samples, self.meant_samples or samples)
        return self.samples_needed * self.mean_seconds / samples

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
        self.given = self._option(Choice({}), arguments.target_batch_size)

    def best_under_each_strategy(self) -> list[Option]:
        by_strategy: dict[str, list[Option]] = {}
        for recipe in recipes():
            choice = self._sized(recipe)
            option = self._option(choice, self.given.round_samples * choice.round_factor)
            by_strategy.setdefault(recipe.settings["strategy"], []).append(option)
        return [min(options, key=_preference) for options in by_strategy.values()]

    def recommend(self, others: list[Option]) -> Recommendation:
        """Never recommend a change to `slices`, whose coordinator holds a worse model between dense rounds."""
        given = self.given
        usable = [each for each in others if not (each.is_too_short or each.arguments.traits.has_stale_shared_weights)]
        best = min(usable, key=_preference)
        if (gain := given.seconds_to_loss / best.seconds_to_loss) < _WORTHWHILE_GAIN:
            best, reason = given, f"Peers compute {given.computing:.0%} of the time, and no recipe is much faster."
        else:
            reason = (
                f"It should reach a given loss {gain:,.1f} times as soon as the config's own recipe: peers compute "
                f"{best.computing:.0%} of the time, not {given.computing:.1%}, and need about "
                f"{best.samples_needed:.1f} times one machine's samples, not {given.samples_needed:.1f}."
            )
        if best.computing < _ENOUGH_COMPUTING:
            reason += " To do better takes faster links, a longer run, or fewer parameters to train."
        return Recommendation(best, reason)

    def _sized(self, recipe: Recipe) -> Choice:
        """What the optimizer steps on stays the same, so that the learning rate still suits it."""
        given, peers, micro_batch = self._arguments, self._swarm.peers, self._speed.batch_size
        steps_locally = traits_of(recipe.settings["strategy"]).steps_locally
        if not (steps_locally or given.steps_locally):
            return Choice(recipe.settings)
        if given.steps_locally:
            settings, local_batch = recipe.settings, self.given.local_batch
        else:
            local_batch = max(1, round(self.given.round_samples / peers / micro_batch)) * micro_batch
            settings = {**recipe.settings, "local_batch_size": local_batch}
        return Choice(settings, recipe.local_steps * local_batch * peers / self.given.round_samples)

    def _option(self, choice: Choice, meant_samples: float | None) -> Option:
        given, workload, micro_batch = self._arguments, self._workload, self._speed.batch_size
        arguments = choice.applied_to(given)
        settings = arguments.run_settings()
        inputs = settings, workload.shapes, self._swarm, self._speed
        return Option(
            choice,
            choice.changes_to(given),
            arguments,
            forecast_round(*inputs),
            forecast_round(*inputs, dense=True) if settings.takes_turns else None,
            trainer_memory(
                settings,
                workload.shapes,
                workload.frozen_bytes,
                given.optimizer,
                workload.activation_bytes,
                self._swarm.cards,
                workload.muon_values,
            ),
            workload.dataset.samples if workload.dataset else None,
            self._swarm.peers,
            math.ceil((arguments.local_batch_size or 1) / micro_batch) * micro_batch,
            meant_samples,
        )


def _preference(option: Option) -> tuple[bool, float]:
    return option.is_too_short, option.seconds_to_loss
