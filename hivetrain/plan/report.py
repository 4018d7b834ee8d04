"""A finished plan, as text and as JSON."""

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

from hivetrain.display import duration, table
from hivetrain.plan.forecast import Round, Swarm
from hivetrain.plan.options import FEWEST_OUTER_STEPS, Option, Recommendation
from hivetrain.plan.peer_speed import FoundSpeed
from hivetrain.protocol.dataset import Dataset

JSON_VERSION = 1
_WIDTH = 110
_MEMORY_FIELDS = ("model", "strategy", "activations", "host", "movable", "total")
_HEADINGS = ("", "Samples", "Sent", "Received", "Exchange", "Round", "Computing", "Loss", "Memory", "Card", "Whole run")


@dataclass(frozen=True)
class Plan:
    trained_values: int
    frozen_values: int
    dataset: Dataset | None
    swarm: Swarm
    speed: FoundSpeed
    given: Option
    # The best option under each strategy.
    others: list[Option]
    recommendation: Recommendation
    warnings: list[str]
    assumptions: list[str]


def as_fields(plan: Plan) -> dict[str, Any]:
    speed = plan.speed.speed
    return {
        "version": JSON_VERSION,
        "parameters": {"trained": plan.trained_values, "frozen": plan.frozen_values},
        "data": plan.dataset and plan.dataset.model_dump(mode="json", exclude={"id"}),
        "swarm": dataclasses.asdict(plan.swarm),
        "speed": {"samples_per_second": speed.batch_size / speed.batch_seconds, "source": plan.speed.source},
        "given": _option_fields(plan.given),
        "strategies": {option.arguments.strategy: _option_fields(option) for option in plan.others},
        "recommended": _option_fields(plan.recommendation.option) | {"reason": plan.recommendation.reason},
        "warnings": plan.warnings,
        "assumptions": plan.assumptions,
    }


def _option_fields(option: Option) -> dict[str, Any]:
    return {
        "strategy": option.arguments.strategy,
        "flags": option.flags,
        "round": _round_fields(option.round),
        "dense_round": option.dense_round and _round_fields(option.dense_round),
        "computing": option.computing,
        "extra_loss": option.extra_loss,
        "samples_needed": option.samples_needed,
        "memory_bytes": {name: getattr(option.memory, name) for name in _MEMORY_FIELDS}
        | {"card": option.memory.least_on_card},
        "rounds": option.rounds,
        "epochs": option.epochs,
        "run_seconds": option.run_seconds,
        "too_short": option.is_too_short,
    }


def _round_fields(forecast: Round) -> dict[str, Any]:
    return {
        "seconds": forecast.seconds,
        "exchange_seconds": forecast.exchange_seconds,
        "samples": forecast.samples,
        "bytes": {role: getattr(forecast, role)._asdict() for role in ("member", "client", "leader")},
    }


def as_text(plan: Plan) -> str:
    rows = [_row(f"As given: {plan.given.arguments.strategy}", plan.given)]
    rows += [_row(option.arguments.strategy, option) for option in plan.others if option.changes]
    legend = ["Figures are for one round; bytes and memory are one peer's. Card is the least of that memory on a GPU."]
    legend.append("Loss is a rough guess at how far above one machine's the run ends.")
    if any(option.is_too_short for option in (plan.given, *plan.others)):
        legend.append(f"* leaves under {FEWEST_OUTER_STEPS} outer steps, too few to learn well.")
    flags = [f"  {option.arguments.strategy}: {' '.join(option.flags)}" for option in plan.others if option.changes]
    sections = [
        _inputs(plan),
        [table(_HEADINGS, rows), textwrap.fill(" ".join(legend), _WIDTH)],
        ["The other rows add these flags, which keep the run's length in samples:", *flags],
        _listed("Assumed:", plan.assumptions),
        _listed("Beware:", plan.warnings),
        _recommendation(plan.recommendation),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _inputs(plan: Plan) -> list[str]:
    swarm = plan.swarm
    frozen = f" and {plan.frozen_values:,} frozen" if plan.frozen_values else ""
    data = plan.dataset.describe() if plan.dataset else ""
    epochs = "" if plan.given.epochs is None else f"; the run takes {plan.given.epochs:.3g} epochs"
    clients = f", {swarm.clients} in client mode" if swarm.clients else ""
    cards = f" of {swarm.cards} cards each" if swarm.cards > 1 else ""
    return [
        f"Model  {plan.trained_values:,} trained parameters{frozen}",
        *([f"Data   {data}{epochs}"] if data else []),
        f"Peers  {swarm.peers}{cards}{clients}, with {swarm.download_mbps:g} Mbit/s down and {swarm.upload_mbps:g} up, "
        f"and round trips of {swarm.round_trip_seconds * 1000:g} ms",
        f"Speed  {speed_text(plan)}",
    ]


def speed_text(plan: Plan) -> str:
    speed = plan.speed.speed
    return f"{_time(speed.batch_seconds)} for a micro-batch of {speed.batch_size}, {plan.speed.basis}"


def _row(name: str, option: Option) -> list[str]:
    forecast = option.round
    return [
        name + " *" * option.is_too_short,
        f"{forecast.samples:,.0f}",
        *map(_size, forecast.member),
        _time(forecast.exchange_seconds),
        _time(forecast.seconds),
        f"{option.computing:.0%}",
        f"{option.extra_loss:+.0%}",
        _size(option.memory.total),
        _size(option.memory.least_on_card),
        "no end" if option.run_seconds is None else _time(option.run_seconds),
    ]


def _listed(heading: str, items: list[str]) -> list[str]:
    lines = [textwrap.fill(item, _WIDTH, initial_indent="  - ", subsequent_indent="    ") for item in items]
    return lines and [heading, *lines]


def _recommendation(recommendation: Recommendation) -> list[str]:
    option, reason = recommendation
    words = [f"Recommended: {option.arguments.strategy if option.changes else 'the config as it is'}.", reason]
    words.append(f"Each peer moves {_size(sum(option.round.member) * 86400 / option.round.seconds)} a day.")
    if not option.changes:
        return [textwrap.fill(" ".join(words), _WIDTH)]
    if option.arguments.steps_locally or option.arguments.overlap:
        words.append("This costs some loss, so try it on a short run first.")
    return [textwrap.fill(" ".join([*words, "Add to the coordinator's flags:"]), _WIDTH), f"  {' '.join(option.flags)}"]


def _size(count: float) -> str:
    scale, unit = next((each for each in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / scale:,.{1 if count < 100 * scale else 0}f} {unit}"


def _time(seconds: float) -> str:
    return duration(seconds) if seconds >= 60 else f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
