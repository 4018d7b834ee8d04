"""`hivetrain plan`: will this config work on these links?"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hivetrain.config.plan import PlanArguments
from hivetrain.plan.forecast import Swarm
from hivetrain.plan.options import Option, Planner
from hivetrain.plan.peer_speed import find_speed
from hivetrain.plan.report import Plan, as_fields, as_text
from hivetrain.plan.workload import size_up
from hivetrain.protocol import timing

ASSUMED_PEERS = "Peers are alike, stay in the run, and send to each other directly."


def run_plan(arguments: PlanArguments) -> None:
    plan = make_plan(arguments)
    print(json.dumps(as_fields(plan), indent=2) if arguments.as_json else as_text(plan))


def make_plan(arguments: PlanArguments) -> Plan:
    with tempfile.TemporaryDirectory(prefix="hivetrain-") as folder:
        workload = size_up(arguments.job_settings(), Path(folder), arguments.gradient_checkpointing)
        speed = find_speed(arguments, workload)
    swarm = swarm_of(arguments)
    planner = Planner(arguments.coordinator_arguments(), workload, swarm, speed.speed)
    others = planner.best_under_each_strategy()
    recommendation = planner.recommend(others)
    return Plan(
        trained_values=workload.trained_values,
        frozen_values=workload.frozen_values,
        dataset=workload.dataset,
        swarm=swarm,
        speed=speed,
        given=planner.given,
        others=others,
        recommendation=recommendation,
        warnings=list(_warnings(recommendation.option, swarm, speed.speed.batch_seconds)),
        assumptions=[*workload.assumptions, *_assumptions(arguments)],
    )


def swarm_of(arguments: PlanArguments) -> Swarm:
    return Swarm(
        peers=arguments.peers,
        upload_mbps=arguments.upload_mbps or arguments.bandwidth,
        download_mbps=arguments.bandwidth,
        round_trip_seconds=arguments.round_trip_ms / 1000,
        clients=arguments.clients,
        coordinator_mbps=arguments.coordinator_mbps or arguments.bandwidth,
        cards=arguments.cards,
    )


def _assumptions(arguments: PlanArguments) -> Iterator[str]:
    yield ASSUMED_PEERS
    if arguments.cards > 1:
        yield "A peer's cards exchange shards in no time."
    spared = "offloaded" if arguments.gradient_checkpointing else "recomputed or offloaded"
    yield f"Memory is for one device, with activations in the weights' precision and nothing {spared}."
    if arguments.reducers == "trusted":
        yield "Peers have earned the right to reduce. Until they have, rounds are as with --clients equal to --peers."
    if arguments.is_validated:
        yield "Serving the validator takes no time."


def _warnings(option: Option, swarm: Swarm, batch_seconds: float) -> Iterator[str]:
    """Yield warnings about problems that the recommended run would meet."""
    settings, forecast = option.arguments, option.round
    if (settings.steps_locally or settings.overlap) and settings.optimizer != "muon" and swarm.peers > 1:
        yield "Local steps and overlap cost far less loss with --optimizer muon, at a few times AdamW's learning rate."
    if min(swarm.upload_mbps, swarm.download_mbps) < (least := timing.MIN_RATE * 8e-6):
        yield f"Rounds do not wait for links under {least:g} Mbit/s, so much of these peers' work may be dropped."
    if (batches := settings.round_samples / settings.batch_size_per_step / swarm.cards) < swarm.peers:
        yield (
            f"A round is full after {batches:.3g} micro-batches, fewer than there are peers, so it will overshoot or "
            "drop work. Raise target_batch_size, or lower batch_size_per_step."
        )
    if settings.window_seconds is not None and batch_seconds > settings.window_seconds:
        yield "A micro-batch outlasts the window. Raise window_seconds, or lower batch_size_per_step."
    leader_seconds = forecast.leader.sent * 8e-6 / (swarm.coordinator_mbps or swarm.upload_mbps)
    if forecast.leader.sent > 2 * forecast.member.sent and leader_seconds > forecast.seconds / 4:
        yield (
            f"The coordinator sends {forecast.leader.sent / 1e6:,.1f} MB a round, far more than a peer does. "
            "See what a faster link would gain with --coordinator_mbps."
        )
