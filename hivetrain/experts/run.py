"""`hivetrain expert`."""

import logging
import time

from hivetrain.config.expert import ExpertArguments
from hivetrain.coordinator.join_line import join_line
from hivetrain.experts.expert import Expert, open_expert
from hivetrain.experts.learner import Losses
from hivetrain.loggers import require_packages
from hivetrain.signals import DeferredStop
from hivetrain.transport.runtime import TICK_SECONDS

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


def run_expert(arguments: ExpertArguments) -> None:
    require_packages(arguments)
    with open_expert(arguments) as expert, DeferredStop() as stop:
        if expert.finished:
            return logger.info(
                "This expert has made its %d steps; raise --max_steps, or pass none", expert.learner.step
            )
        _introduce(expert, arguments)
        try:
            _work(expert, arguments, stop)
        finally:
            expert.save_and_stop_serving()
        logger.info("Leaving at step %d", expert.learner.step)


def _work(expert: Expert, arguments: ExpertArguments, stop: DeferredStop) -> None:
    is_ready, next_line = False, 0.0
    while not (stop.requested or expert.finished):
        expert.check()
        is_ready = is_ready or len(expert.caller.usable(expert.directory.others)) >= arguments.min_experts
        if arguments.serve_only or not is_ready:
            time.sleep(TICK_SECONDS)
        elif (losses := expert.step()) is not None and (time.monotonic() >= next_line or expert.finished):
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            logger.info("%s", _describe(losses))


def _introduce(expert: Expert, arguments: ExpertArguments) -> None:
    peer, run = expert.peer, expert.peer.run
    assert run is not None
    doing = "Serving" if peer.addresses else "Learning, with no way to be called,"
    logger.info("%s from step %d as %s, at a width of %d", doing, expert.learner.step, peer.peer_id, expert.spec.width)
    if arguments.min_experts and not arguments.serve_only:
        logger.info("The first step waits for other experts to ask: at least %d", arguments.min_experts)
    if peer.addresses:
        print(join_line(peer.addresses[0], run.manifest), flush=True)


def _describe(losses: Losses) -> str:
    line = f"step {losses.step}, local loss {losses.local_loss:.4f}"
    if not losses.experts:
        return f"{line}, and no expert to ask"
    others = f"{losses.experts} expert{'s' * (losses.experts > 1)}"
    return f"{line}, remote loss {losses.remote_loss:.4f}, distillation loss {losses.distillation_loss:.4f}, {others}"
