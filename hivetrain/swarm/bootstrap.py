"""The ways into a run: founding one, resuming one from disk, and joining one."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError, MismatchError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Head, Term
from hivetrain.protocol.dataset import Dataset
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.manifest import FileRef
from hivetrain.protocol.run import Run
from hivetrain.replica.replica import Replica
from hivetrain.storage.commit_log import CommitLog
from hivetrain.storage.state_dir import StateDir
from hivetrain.swarm.manager import Manager
from hivetrain.swarm.new_manifest import draft_manifest, resume_manifest, say_who_may_join, with_defaults
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.requests import Progress

logger = logging.getLogger(__name__)


def found_run(
    peer: Peer,
    replica: Replica,
    settings: RunSettings,
    *,
    job: dict[str, Any] | None = None,
    files: dict[str, FileRef] | None = None,
    dataset: Dataset | None = None,
    continues: str = "",
    folder: StateDir | None = None,
    accounts: Accounts | None = None,
    trains: bool = True,
) -> Manager:
    """Lead a new run from the replica's state or, if `folder` holds one, go on with that run.

    `accounts` are the peers' totals at the replica's step, in case the commit log has to start there.
    """
    if peer.settings.client_mode:
        raise ConfigError("a peer in client mode cannot found a run, since nobody could reach it; drop client_mode")
    settings.require_countable_end()
    if settings.netuid is not None and dataset is None:
        raise ConfigError("a subnet pays for verified work, and only a task's can be verified; see docs/tasks.md")
    stored = folder.read_run() if folder is not None else None
    settings = with_defaults(
        settings, stored.manifest.settings if stored else None, trains, can_validate=dataset is not None
    )
    if settings.is_validated and dataset is None:
        raise ConfigError("a validator rebuilds batches from a task, and this run has its own loop; drop validators")
    if unread := settings.unread():
        logger.warning("The %s strategy has no use for %s", settings.strategy, ", ".join(unread))
    manifest = draft_manifest(
        peer.runtime.random.randbytes(32),
        peer.peer_id,
        replica,
        settings,
        job or {},
        files or {},
        durable=folder is not None,
    )
    manifest = manifest.model_copy(
        update={"dataset": dataset, "continues": stored.manifest.continues if stored else continues}
    )
    if folder is not None and stored is not None:
        manifest = resume_manifest(manifest, stored.manifest, str(folder.path))
        access_list = stored.access_list_of(folder.read_access_list())
        if access_list.order is not None:
            order = access_list.order.after_restart(settings, stored.manifest.settings, peer.runtime.wall_time())
            if order.sets and access_list.merge(AccessEntries(orders=(peer.node.identity.sign(order),))):
                folder.write_access_list(access_list.whole())
    run = Run(manifest, peer.node.identity.sign(manifest), (peer.node.contact,))
    if replica.step == 0:
        replica.head = Head(step=0, hash=bytes.fromhex(manifest.genesis))
    manager = _manager(peer, run, replica, folder, accounts or {}, trains)
    manager.run.former = stored.manifest if stored else None
    say_who_may_join(settings, peer.listen_maddrs)
    is_new = stored is None and manager.log.head == replica.head
    return _started(manager, manager.found if is_new else manager.resume)


def join_run(
    peer: Peer,
    replica: Replica,
    on_download: Progress | None = None,
    *,
    folder: StateDir | None = None,
    accounts: Accounts | None = None,
    trains: bool = True,
) -> Manager:
    """Take part in `peer.run`. Returns with the run's state loaded.

    A replica past step 0 holds a checkpoint. With a `folder` it is trusted as this peer's own, and otherwise it is
    checked against the leader.
    """
    assert peer.run is not None
    if (difference := replica.blueprint().first_difference(peer.run.manifest.blueprint)) is not None:
        raise MismatchError(f"cannot join the run: {difference}; build the model and optimizer as its founder does")
    manager = _manager(peer, peer.run, replica, folder, accounts or {}, trains, on_download)
    return _started(manager, manager.resume if folder is not None and replica.step else manager.join)


def _manager(
    peer: Peer,
    run: Run,
    replica: Replica,
    folder: StateDir | None,
    accounts: Accounts,
    trains: bool,
    on_download: Progress | None = None,
) -> Manager:
    replica.follow(run.manifest.settings, trains)
    replica.buffers.follow(run.manifest.blueprint.buffers, trains)
    peer.access.follow(run)
    term = Term()
    if folder is not None:
        peer.access.access_list.merge(folder.read_access_list())
        folder.write_manifest(run.signed)
        peer.use_peer_cache(folder.peer_cache_path)
        term = folder.read_term()
    if run.manifest.founder == peer.peer_id:
        peer.take_founders_secret(run.manifest.settings.run_id)
        if folder is not None and peer.access.access_list.secret_changes():
            folder.write_access_list(peer.access.access_list.whole())
    log = CommitLog(replica.head, accounts, folder.log_path if folder else None)
    if replica.head in log:
        term = Term(number=term.number, rollbacks=max(term.rollbacks, log.rollbacks_at(replica.step)))
    return Manager(peer, run, term, replica, log, folder, trains, accounts, on_download)


def _started(manager: Manager, start: Callable[[], None]) -> Manager:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(manager.close)
        start()
        on_failure.pop_all()
    return manager
