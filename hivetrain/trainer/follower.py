"""Under torchrun, every rank but the first runs this loop, in which it waits for rank 0's orders."""

import atexit
import logging
import os
import tempfile
import threading
from pathlib import Path

import torch

from hivetrain.config.arguments import TrainerArguments
from hivetrain.data.files import OwnFiles
from hivetrain.errors import LostRankError
from hivetrain.signals import DeferredStop
from hivetrain.tasks.base import LoadedTask
from hivetrain.tasks.loading import make_task
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.ranks.ddp import DataParallelRank
from hivetrain.trainer.ranks.orders import Orders
from hivetrain.trainer.ranks.process_groups import ProcessGroups
from hivetrain.trainer.ranks.rank import Rank
from hivetrain.trainer.sharding import sharded_rank_class

logger = logging.getLogger(__name__)


def follow_orders(groups: ProcessGroups, hardware: Hardware, arguments: TrainerArguments) -> None:
    """Carry out rank 0's orders until it hands out None."""
    job, own_files = groups.compute.hand_out()
    with tempfile.TemporaryDirectory(prefix="hivetrain-") as folder:
        files = OwnFiles(Path(folder))
        while own_files:
            label, content = own_files.popitem()
            files.keep(os.path.basename(label), content, "".join(Path(label).suffixes))
        task = make_task(job, files, arguments.task, arguments.rewards)
        _follow(groups, _make_rank(groups, task, hardware, arguments))
    logger.info("Rank %d used at most %s", groups.rank_info.rank, hardware.peak_memory())


def _make_rank(groups: ProcessGroups, task: LoadedTask, hardware: Hardware, arguments: TrainerArguments) -> Rank:
    if arguments.parallelism == "ddp":
        return DataParallelRank(groups, task, task.architecture().train().to(hardware.device), hardware, arguments)
    return sharded_rank_class(arguments.parallelism)(groups, task, hardware, arguments)


def _follow(groups: ProcessGroups, rank: Rank) -> None:
    needs = groups, rank.target_of_orders(), rank.engine.hardware.device
    obeying = threading.Thread(target=_obey, args=needs, name="hivetrain-orders", daemon=True)
    obeying.start()
    # After an error that thread may still be inside gloo, where a normal exit would abort the process.
    atexit.register(lambda: obeying.is_alive() and os._exit(1))
    # torchrun signals every rank, and rank 0 needs the others to send its last work and save its state.
    with DeferredStop(lambda: setattr(rank, "should_stop", True)) as stop:
        try:
            while (message := groups.compute.hand_out()) is not None:
                order, arguments = message
                order(rank, *arguments)
        except LostRankError:
            if not stop.requested:
                raise
        obeying.join()


def _obey(groups: ProcessGroups, target: object, device: torch.device) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        Orders(groups).obey(target)
    except LostRankError:
        pass  # the main thread finds out too, and says so
    except Exception:
        logger.exception("Rank %d cannot go on", groups.rank_info.rank)
        # The other ranks would wait for ever, and the main thread is blocked where nothing can interrupt it.
        os._exit(1)
