"""`hivetrain rollback`: orders a live run's leader back, or prepares a stopped run's folder to start from earlier."""

import logging
from contextlib import ExitStack, closing

from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.config.arguments import RollbackArguments
from hivetrain.config.peer import PeerSettings
from hivetrain.coordinator.checkpointer import find_rollback_point, set_aside_after
from hivetrain.coordinator.folder import FolderInUseError, RunFolder
from hivetrain.errors import ConfigError
from hivetrain.network.identity import read_identity
from hivetrain.protocol.commit import Head, Term
from hivetrain.swarm.commit_log import CommitLog
from hivetrain.swarm.folder import StateFolder
from hivetrain.swarm.orders import order_rollback
from hivetrain.swarm.peer import Peer

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 15.0
# A standby may have rolled back since this folder was last in the run, and the order has to outrank that.
_UNSEEN_ROLLBACKS = 1000


def run_rollback(arguments: RollbackArguments) -> None:
    folder = RunFolder(arguments.output_dir, run_id="")
    if arguments.initial_peers is None:
        if not (folder.state_dir / "run.json").exists():
            raise ConfigError(f"{folder.path} holds no run; pass the coordinator's --output_dir")
        with ExitStack() as stack:
            try:
                stack.enter_context(folder)
            except FolderInUseError:
                pass
            else:
                return _roll_folder_back(folder, arguments.step)
    founder = read_identity(arguments.identity_path or folder.identity_path)
    addresses = arguments.initial_peers or [f"{maddr}/p2p/{founder.peer_id}" for maddr in folder.local_maddrs()]
    with Peer(PeerSettings(initial_peers=addresses, client_mode=True, join_timeout=_ANSWER_SECONDS)) as peer:
        peer.find_run()
        order_rollback(peer, founder, arguments.step)
    logger.info("The run is back at step %d, and goes on from there", arguments.step)


def _roll_folder_back(folder: RunFolder, step: int) -> None:
    """In an order that a kill may cut short anywhere: the command can then be run again."""
    state, store = StateFolder(folder.state_dir), CheckpointStore(folder.checkpoints_dir, keep=1)
    if not state.log_path.exists():
        raise ConfigError(f"{state.log_path} is missing; start the coordinator, and then roll back")
    with closing(CommitLog(Head(step=0, hash=bytes(32)), {}, state.log_path)) as log:
        find_rollback_point(step, store, log)
        term = state.read_term()
        rollbacks = max(term.rollbacks, log.rollbacks_at(log.head.step)) + _UNSEEN_ROLLBACKS
        set_aside_after(step, store)
        log.cut(step)
        state.write_term(Term(number=term.number, rollbacks=rollbacks))
    logger.info("No coordinator is running from %s. Started again, it takes the run back to step %d", folder.path, step)
