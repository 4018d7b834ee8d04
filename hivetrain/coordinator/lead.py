"""Founds a run, or resumes it, and follows it to its last step."""

import logging
import time
from contextlib import ExitStack, closing

from transformers.utils.logging import disable_progress_bar

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.coordinator.checkpointer import Checkpointer
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.join_line import join_line
from hivetrain.coordinator.publisher import Publisher
from hivetrain.coordinator.reporter import Reporter
from hivetrain.coordinator.signals import DeferredStop
from hivetrain.coordinator.step_metrics import StepMetrics, finite
from hivetrain.coordinator.throughput import Throughput
from hivetrain.protocol.commit import Commit
from hivetrain.swarm.participant import Participant, found_run
from hivetrain.swarm.peer import Peer
from hivetrain.tasks import load_task, prepare_job

logger = logging.getLogger(__name__)

_STOP_CHECK_SECONDS = 0.25
_FIRST_STALL_SECONDS = 60.0
_STALLED = (
    "No step for %.0f s, with %d trainers. Either a step takes that long, or min_peers is not met, "
    "or their gradients are not finite, in which case lower learning_rate"
)


def lead_run(arguments: CoordinatorArguments, folder: RunFolder) -> None:
    job, paths = prepare_job(arguments.job_settings(), folder.files_dir)
    task = load_task(job, paths)
    with ExitStack() as stack:
        # Entered first and so left last: the final upload keeps no peer waiting.
        publisher = stack.enter_context(Publisher(arguments, folder.checkpoints_dir))
        checkpointer = Checkpointer(task, publisher, arguments)
        # From here on they would be drawn over the log at every checkpoint.
        disable_progress_bar()

        peer = stack.enter_context(Peer(folder.at_same_address(arguments.peer_settings())))
        files = {label: peer.share_file(path) for label, path in paths.items()}
        replica, settings = checkpointer.replica, arguments.run_settings()
        participant = found_run(peer, replica, settings, job=job, files=files, state_dir=folder.state_dir, trains=False)
        stack.enter_context(closing(participant))
        folder.remember(peer.listen_maddrs)

        board = peer.open_metrics(arguments.run_id)
        throughput = stack.enter_context(Throughput(board, arguments.refresh_period))
        reporter = stack.enter_context(Reporter(folder, arguments.run_id, peer.peer_id, arguments.wandb_project))
        with DeferredStop() as stop:
            reporter.resume_at(
                replica.step, checkpointer.restored_step, lambda step: _metrics_of(participant.commit_at(step))
            )
            checkpointer.resume(participant)
            _announce(peer, participant, replica.step)
            quiet_since, patience = time.monotonic(), _FIRST_STALL_SECONDS
            while not (participant.finished or stop.requested):
                if commit := participant.apply_next(timeout=_STOP_CHECK_SECONDS):
                    # A contributor may have left by now, as they all do at the last step.
                    members = {*participant.members, *(share.peer for share in commit.shares)}
                    reporter.report(_metrics_of(commit, throughput.samples_per_second(members)))
                    checkpointer.after_step(commit)
                    quiet_since = time.monotonic()
                elif (quiet := time.monotonic() - quiet_since) > patience and participant.members:
                    patience = 2 * quiet
                    logger.warning(_STALLED, quiet, len(participant.members))
            checkpointer.save()
            logger.info(
                "The run is finished at step %d" if participant.finished else "Stopping at step %d", replica.step
            )


def _announce(peer: Peer, participant: Participant, step: int) -> None:
    if participant.finished:
        logger.info("This run has reached its end; raise --max_steps to train on")
        return
    if step:
        logger.info("Resuming at step %d", step)
    best, *others = peer.addresses
    if others:
        logger.info("Other addresses of this coordinator: %s", " ".join(others))
    print(join_line(best), flush=True)


def _metrics_of(commit: Commit, samples_per_second: float | None = None) -> StepMetrics:
    return StepMetrics(
        step=commit.step,
        loss=finite(commit.loss),
        samples=commit.samples,
        alive_peers=commit.alive_peers,
        bytes_sent=commit.bytes_sent,
        learning_rate=finite(commit.learning_rate),
        samples_per_second=samples_per_second,
    )
