"""A trainer, from joining a run to its last step."""

import logging
import time
from contextlib import closing

from hivetrain.checkpoints.header import Checkpoint
from hivetrain.checkpoints.source import fetch_checkpoint
from hivetrain.config.arguments import TrainerArguments
from hivetrain.config.base import quote
from hivetrain.display import DownloadDisplay, StepDisplay
from hivetrain.errors import ConfigError
from hivetrain.loggers import Loggers, Source, require_packages
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.protocol.wire import printable
from hivetrain.swarm import DhtMetrics, Peer
from hivetrain.tasks import LoadedTask
from hivetrain.tasks.fetch import FetchedFiles, fetch_task
from hivetrain.trainer.batch_norm import has_batch_norm
from hivetrain.trainer.batch_size import BatchSize, explaining_lack_of_memory, should_search
from hivetrain.trainer.connect import connect_to_run
from hivetrain.trainer.device import Hardware, pick_hardware
from hivetrain.trainer.engine import Computer
from hivetrain.trainer.final_model import keep_final_model
from hivetrain.trainer.follower import follow_orders
from hivetrain.trainer.leaving import contribution, leaving_in_good_order
from hivetrain.trainer.local_state_file import LocalStateFile
from hivetrain.trainer.model import WholeModel, build_model
from hivetrain.trainer.prefetch import Prefetcher
from hivetrain.trainer.ranks.process_groups import ProcessGroups, find_rank_info
from hivetrain.trainer.reporter import Reporter
from hivetrain.trainer.workspace import Workspace, open_workspace
from hivetrain.trainer.zero.refusals import require_usable_settings

logger = logging.getLogger(__name__)

_SECONDS_TO_WAIT_FOR_DATA = 0.25


def train(
    optimizer: CollaborativeOptimizer,
    computer: Computer,
    batches: Prefetcher,
    size: BatchSize,
    reporter: Reporter,
    local_state: LocalStateFile,
) -> None:
    manager = optimizer._manager
    manager.training.accumulator.ranks = computer.ranks
    while not optimizer.finished:
        largest = size.samples * computer.ranks
        wanted = optimizer.next_batch_size(largest, computer.ranks if size.may_be_cut else largest)
        samples, later, ahead = manager.training.next_samples(wanted, largest, _SECONDS_TO_WAIT_FOR_DATA)
        if ahead is not None:
            batches.task.fetch_ahead(*ahead)
        if not samples or (pieces := batches.take(samples, later, _SECONDS_TO_WAIT_FOR_DATA)) is None:
            manager.keep_up()
        elif (result := size.backward(computer, pieces)) is not None:
            batch = optimizer.step_on_dealt(samples, result.weight, result.loss, sum(each.padding for each in pieces))
            reporter.add(result.loss, batch)
            local_state.save_if_due()


def run_trainer(arguments: TrainerArguments) -> None:
    """Join the run at `arguments.initial_peers`, and train until it ends."""
    if (rank_info := find_rank_info()) is None and arguments.parallelism != "ddp":
        raise ConfigError(f"--parallelism {arguments.parallelism} needs several ranks; start with torchrun")
    require_packages(arguments)
    require_usable_settings(arguments)
    hardware = pick_hardware(arguments, rank_info.local_rank if rank_info else None)
    groups = ProcessGroups(rank_info, hardware.device) if rank_info else None
    with explaining_lack_of_memory(hardware.device):
        if groups is not None and groups.rank_info.rank:
            follow_orders(groups, hardware, arguments)
        else:
            _be_the_peer(arguments, hardware, groups)
    # This is skipped after an error, when it would wait for ranks that are waiting for this one.
    if groups is not None:
        groups.close()


def _be_the_peer(arguments: TrainerArguments, hardware: Hardware, groups: ProcessGroups | None) -> None:
    deadline = arguments.max_hours and time.monotonic() + 3600 * arguments.max_hours
    with open_workspace(arguments) as workspace:
        checkpoint = None
        if arguments.resume_from is not None:
            checkpoint = fetch_checkpoint(arguments.resume_from, workspace.files)
        with connect_to_run(arguments, workspace) as peer:
            files = FetchedFiles(peer, workspace.files, arguments)
            with closing(files.cache):
                task = fetch_task(peer, files, arguments.task, arguments.rewards)
                _Trainer(arguments, peer, task, hardware, groups).take_part(checkpoint, workspace, deadline)


class _Trainer:
    def __init__(
        self,
        arguments: TrainerArguments,
        peer: Peer,
        task: LoadedTask,
        hardware: Hardware,
        groups: ProcessGroups | None,
    ) -> None:
        self._arguments, self._peer, self._task, self._hardware = arguments, peer, task, hardware
        self._model = build_model(groups, task, hardware, arguments, peer.run_settings)
        self._size = BatchSize(arguments.batch_size_per_step or task.job.batch_size_per_step, hardware.device)
        self._size.may_be_cut = task.has_independent_samples and not has_batch_norm(self._model.module)

    def take_part(self, checkpoint: Checkpoint | None, workspace: Workspace, deadline: float | None) -> None:
        peer, run, replica = self._peer, self._peer.run_settings(), self._model.replica
        dht_metrics, ranks = peer.open_metrics(run.run_id), self._model.computer.ranks
        trained = f"{replica.blueprint().trained_values:,}"
        where = f"{ranks} ranks under {self._arguments.parallelism}, the first " if ranks > 1 else ""
        logger.info("Joining %s: %s parameters to train, on %s%s", quote(run.run_id), trained, where, self._hardware)
        self._search_for_batch_size()
        with DownloadDisplay("the model") as download:
            optimizer = CollaborativeOptimizer.from_peer(
                peer,
                replica,
                on_download=download.show,
                read_checkpoint=None if checkpoint is None else lambda: self._model.read_checkpoint(checkpoint),
            )
        try:
            with optimizer:
                self._train(optimizer, dht_metrics, workspace, deadline)
        except KeyboardInterrupt:
            # After a signal, the peer has left in good order.
            self._model.close()
            raise
        finally:
            print(contribution(optimizer._manager), flush=True)
        self._model.close()
        logger.info("Peak memory: %s", self._hardware.peak_memory())
        if optimizer.finished:
            step, samples = optimizer.global_step, optimizer.committed_samples
            logger.info("The run ended at step %d, with %d samples from here", step, samples)

    def _search_for_batch_size(self) -> None:
        arguments, model = self._arguments, self._model
        searches = should_search(arguments.find_batch_size, arguments.batch_size_per_step, self._hardware.device)
        if searches and isinstance(model, WholeModel):
            run = self._peer.run_settings()
            self._size.search(model.engine, self._task, run, model.computer.ranks, arguments.offload_optimizer)
            model.replica.buffers.reset_model()

    def _train(
        self, optimizer: CollaborativeOptimizer, dht_metrics: DhtMetrics, workspace: Workspace, deadline: float | None
    ) -> None:
        peer, manager, run = self._peer, optimizer._manager, self._peer.run_settings()
        computer, local_state = self._model.computer, LocalStateFile(workspace.local_state, manager)
        local_state.restore()
        with (
            Loggers(self._arguments, Source(run.run_id, peer.peer_id, workspace.folder, "trainer")) as loggers,
            StepDisplay(lambda: peer.run_settings().expected_steps) as display,
            closing(Prefetcher(self._task, computer.ranks)) as batches,
            leaving_in_good_order(manager, deadline, local_state.save),
        ):
            logger.info("Joined at step %d as %s", optimizer.global_step, optimizer.peer_id)
            if description := printable(self._task.dataset.describe()):
                logger.info("The run's data: %s", description)
            if optimizer.global_step == 0 and run.min_peers > 1:
                logger.info("The first step waits until %d trainers have joined", run.min_peers)
            reporter = Reporter(optimizer, dht_metrics, display, self._hardware, loggers)
            train(optimizer, computer, batches, self._size, reporter, local_state)
            if manager.leads:
                keep_final_model(manager, self._model.whole, self._task, workspace.checkpoints)
