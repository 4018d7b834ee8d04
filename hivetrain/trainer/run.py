"""A trainer, from joining a run to its last step."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from torch import nn

from hivetrain.checkpoints.contents import load_contents
from hivetrain.checkpoints.header import Checkpoint
from hivetrain.checkpoints.source import fetch_checkpoint
from hivetrain.config.arguments import TrainerArguments
from hivetrain.config.base import quote
from hivetrain.display import DownloadDisplay, StepDisplay
from hivetrain.errors import ConfigError
from hivetrain.loggers import Loggers, Source, require_packages
from hivetrain.optimizer import CollaborativeOptimizer
from hivetrain.protocol.wire import printable
from hivetrain.replica.replica import Replica
from hivetrain.swarm import DhtMetrics, Peer
from hivetrain.tasks import LoadedTask
from hivetrain.tasks.fetch import FetchedFiles, fetch_task
from hivetrain.tasks.schedules import Ends
from hivetrain.trainer.batch_norm import has_batch_norm
from hivetrain.trainer.batch_size import BatchSize, explaining_lack_of_memory, should_search
from hivetrain.trainer.connect import connect_to_run
from hivetrain.trainer.device import Hardware, pick_hardware
from hivetrain.trainer.engine import Computer, Engine
from hivetrain.trainer.final_model import keep_final_model
from hivetrain.trainer.leaving import contribution, leaving_in_good_order
from hivetrain.trainer.local_state_file import LocalStateFile
from hivetrain.trainer.prefetch import Prefetcher
from hivetrain.trainer.ranks.process_groups import ProcessGroups, find_rank_info
from hivetrain.trainer.ranks.rank import follow_orders
from hivetrain.trainer.ranks.rank0 import RankZero
from hivetrain.trainer.reporter import Reporter
from hivetrain.trainer.workspace import Workspace, open_workspace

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
                task = fetch_task(peer, files, arguments.task)
                _Trainer(arguments, peer, task, hardware).take_part(checkpoint, groups, workspace, deadline)


class _Trainer:
    def __init__(self, arguments: TrainerArguments, peer: Peer, task: LoadedTask, hardware: Hardware) -> None:
        self._arguments, self._peer, self._task, self._hardware = arguments, peer, task, hardware
        self._model = task.build_model(initial_weights=False)
        self._size = BatchSize(arguments.batch_size_per_step or task.job.batch_size_per_step, hardware.device)
        self._size.may_be_cut = task.has_independent_samples and not has_batch_norm(self._model)

    def take_part(
        self, checkpoint: Checkpoint | None, groups: ProcessGroups | None, workspace: Workspace, deadline: float | None
    ) -> None:
        peer, run = self._peer, self._peer.run_settings()
        # The state is held in a list, so that popping it closes its file once it has been loaded.
        states = [load_contents(checkpoint, self._model) if checkpoint else None]
        replica, dht_metrics = self._build_replica(), peer.open_metrics(run.run_id)
        trained = f"{replica.blueprint().trained_values:,}"
        where = f"{groups.rank_info.ranks} ranks under {self._arguments.parallelism}, the first " if groups else ""
        logger.info("Joining %s: %s parameters to train, on %s%s", quote(run.run_id), trained, where, self._hardware)
        with self._computer(replica, groups) as computer:
            with DownloadDisplay("the model") as download:
                optimizer = CollaborativeOptimizer.from_peer(
                    peer, replica, on_download=download.show, checkpoint_state=states.pop()
                )
            try:
                with optimizer:
                    self._train(optimizer, computer, dht_metrics, workspace, deadline)
            finally:
                print(contribution(optimizer._manager), flush=True)
        logger.info("Peak memory: %s", self._hardware.peak_memory())
        if optimizer.finished:
            step, samples = optimizer.global_step, optimizer.committed_samples
            logger.info("The run ended at step %d, with %d samples from here", step, samples)

    def _train(
        self,
        optimizer: CollaborativeOptimizer,
        computer: Computer,
        dht_metrics: DhtMetrics,
        workspace: Workspace,
        deadline: float | None,
    ) -> None:
        peer, manager, run = self._peer, optimizer._manager, self._peer.run_settings()
        local_state = LocalStateFile(workspace.local_state, manager)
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
                keep_final_model(manager, self._model, self._task, workspace.checkpoints)

    def _build_replica(self) -> Replica:
        task, model, is_whole = self._task, self._model, self._arguments.parallelism == "ddp"
        if is_whole:
            nn.Module.to(model, self._hardware.device)
        inner = task.build_optimizer(model)
        scheduler = task.build_scheduler(inner, lambda: Ends.of(self._peer.run_settings()))
        return Replica(inner, task.shared_part(model), scheduler, self._arguments.offload_optimizer and is_whole)

    @contextmanager
    def _computer(self, replica: Replica, groups: ProcessGroups | None) -> Iterator[Computer]:
        arguments, task, hardware, run = self._arguments, self._task, self._hardware, self._peer.run_settings()
        rank0 = groups and RankZero(groups, task, self._model, replica, hardware, arguments, run.steps_locally)
        engine = rank0.engine if rank0 else Engine(task, self._model, hardware, arguments)
        computer: Computer = rank0 or engine
        searches = should_search(arguments.find_batch_size, arguments.batch_size_per_step, hardware.device)
        if searches and arguments.parallelism == "ddp":
            self._size.search(engine, task, run, computer.ranks, arguments.offload_optimizer)
            replica.buffers.reset_model()
        yield computer
        if rank0:
            rank0.dismiss()
