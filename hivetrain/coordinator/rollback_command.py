"""`hivetrain rollback`: orders a live run's leader back, or prepares a stopped run's folder to start from earlier."""

import logging
from contextlib import closing

from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.config.admin import RollbackArguments
from hivetrain.coordinator.admin_client import open_admin_client
from hivetrain.coordinator.checkpointer import SKIPS_SAMPLES, find_rollback_point, set_aside_after
from hivetrain.coordinator.folder import RunFolder
from hivetrain.errors import ConfigError
from hivetrain.protocol.commit import Head, Term
from hivetrain.storage.commit_log import CommitLog
from hivetrain.storage.state_dir import StateDir
from hivetrain.swarm import order_rollback

logger = logging.getLogger(__name__)

# A standby may have rolled back since this folder was last in the run, and the order has to outrank that.
_UNSEEN_ROLLBACKS = 1000


def run_rollback(arguments: RollbackArguments) -> None:
    with open_admin_client(arguments) as admin:
        admin.run.manifest.require_rounds()
        if admin.peer is None:
            _roll_folder_back(admin.folder, arguments.step)
        else:
            order_rollback(admin.peer, admin.founder, arguments.step)
            logger.info("The run is back at step %d, and goes on from there", arguments.step)
        if admin.run.manifest.dataset is not None:
            logger.info(SKIPS_SAMPLES)


def _roll_folder_back(folder: RunFolder, step: int) -> None:
    """Roll a stopped run's folder back. The steps are ordered so that the command can be run again after a kill."""
    state, store = StateDir(folder.state_dir), CheckpointStore(folder.checkpoints_dir, keep=1)
    if not state.log_path.exists():
        raise ConfigError(f"{state.log_path} is missing; start the coordinator, and then roll back")
    with closing(CommitLog(Head(step=0, hash=bytes(32)), {}, state.log_path)) as log:
        find_rollback_point(step, store, log)
        term = state.read_term()
        rollbacks = max(term.rollbacks, log.rollbacks_at(log.head.step)) + _UNSEEN_ROLLBACKS
        state.skip_samples(log.outcome_at(log.head.step).data, term.rollbacks, rollbacks)
        set_aside_after(step, store)
        log.cut(step)
        state.write_term(Term(number=term.number, rollbacks=rollbacks))
    logger.info("No coordinator is running from %s. Started again, it takes the run back to step %d", folder.path, step)
