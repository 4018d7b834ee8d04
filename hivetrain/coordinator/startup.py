"""Brings a coordinator into its run, as the founder or as a standby, from the newest checkpoint that it has."""

import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from transformers.utils.logging import disable_progress_bar

from hivetrain.checkpoints.header import Checkpoint
from hivetrain.checkpoints.progress import lineage_of
from hivetrain.checkpoints.source import fetch_checkpoint
from hivetrain.checkpoints.store import CheckpointStore
from hivetrain.config.arguments import CoordinatorSettings
from hivetrain.config.base import quote
from hivetrain.config.run import RunSettings
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.model_source import ModelSource
from hivetrain.coordinator.saved_model import SavedModel
from hivetrain.display import DownloadDisplay
from hivetrain.errors import ConfigError, MismatchError, NetworkError
from hivetrain.protocol.ledger import Accounts
from hivetrain.protocol.manifest import Manifest
from hivetrain.storage.state_dir import StateDir
from hivetrain.subnet.joining import require_netuid
from hivetrain.swarm import Manager, Peer, found_run, join_run
from hivetrain.tasks.schedules import Ends

logger = logging.getLogger(__name__)

# A standby that has the run on disk looks this long for its peers, before it goes on without them.
_STORED_RUN_SECONDS = 8.0


class Started(NamedTuple):
    manager: Manager
    saved: SavedModel
    # Whether the replica's state came from a peer.
    downloaded: bool


class Startup:
    """Starts a coordinator. The peer that it opens is closed when `stack` is."""

    def __init__(
        self,
        arguments: CoordinatorSettings,
        model_source: ModelSource,
        folder: RunFolder,
        store: CheckpointStore,
        stack: ExitStack,
    ) -> None:
        self._model_source = model_source
        self._arguments = arguments
        self._folder = folder
        self._store = store
        self._stack = stack
        self._state = StateDir(folder.state_dir, round(arguments.keep_updates_gb * 1e9))
        self._stored = self._state.read_run()

    def found(self) -> Started:
        job, settings = self._model_source.prepare(self._folder.files_dir), self._arguments.run_settings()
        settings = settings.with_epoch(dataset.samples if (dataset := self._model_source.dataset) else None)
        manifest = self._stored.manifest if self._stored else None
        steered, manager = self._as_last_ordered(settings), None

        def ends() -> Ends:
            return Ends.of(steered if manager is None else manager.settings)

        saved, accounts = self._restore(ends, manifest, founds=True)
        is_untrained = saved.replica.step == 0
        saved.keep_initial(self._folder.initial_path, is_now=is_untrained and manifest is None)
        if is_untrained and manifest is not None:
            saved.load_initial(saved.replica.head)
        peer = self._open_peer()
        if manifest is not None and manifest.founder != peer.peer_id:
            raise MismatchError(
                f"{self._folder.path} holds a run that {manifest.founder} founded, and this peer is {peer.peer_id}; "
                "pass --standby if the folder is a standby's, or else the founder's key as --identity_path"
            )
        if self._stored is not None:
            # Restrict access before sharing, or anyone could fetch a closed run's files for a moment.
            peer.access.follow(self._stored)
        files = self._model_source.share(peer)
        manager = found_run(
            peer,
            saved.replica,
            settings,
            job=job,
            files=files,
            dataset=dataset,
            continues=began_from.progress.lineage if (began_from := self._store.newest()) else "",
            folder=self._state,
            accounts=accounts,
            trains=False,
        )
        saved.lineage = lineage_of(manager.manifest)
        return Started(manager, saved, manager.resyncs > 0)

    def _as_last_ordered(self, settings: RunSettings) -> RunSettings:
        if (stored := self._stored) is None or (
            order := stored.access_list_of(self._state.read_access_list()).order
        ) is None:
            return settings
        return order.after_restart(settings, stored.manifest.settings, now=0).applied_to(settings)

    def stand_by(self) -> Started:
        peer = self._open_peer()
        manifest = self._find_run(peer)
        require_netuid(manifest, self._arguments.netuid)
        self._folder.remember(peer.listen_maddrs, manifest.settings.run_id)
        if (secret := peer.access.keyring.secret) is not None:
            self._folder.keep_secret(secret)
        if not manifest.may_lead(peer.peer_id):
            named = [each for each in manifest.settings.standbys or () if each != "none"]
            logger.warning(
                "The run does not name this standby, so it will keep checkpoints but cannot take over. "
                "Restart the first coordinator with --standbys %s",
                ",".join([*named, peer.peer_id]),
            )
        self._model_source.fetch(peer, self._folder.files_dir, self._stack)
        saved, accounts = self._restore(lambda: Ends.of(peer.run_settings()), manifest, founds=False)
        is_new = saved.replica.step == 0
        with DownloadDisplay("the model") as download:
            manager = join_run(peer, saved.replica, download.show, folder=self._state, accounts=accounts, trains=False)
        saved.keep_initial(self._folder.initial_path, is_now=saved.replica.step == 0)
        return Started(manager, saved, is_new or manager.resyncs > 0)

    def _open_peer(self) -> Peer:
        return self._stack.enter_context(Peer(self._folder.at_same_address(self._arguments.peer_settings())))

    def _find_run(self, peer: Peer) -> Manifest:
        stored = self._stored
        if stored is not None and stored.manifest.founder == peer.peer_id:
            raise ConfigError(f"{self._folder.path} is the founder's folder; give the standby its own --output_dir")
        can_go_alone = stored is not None and stored.manifest.may_lead(peer.peer_id) and self._store.newest()
        peer.use_peer_cache(self._state.peer_cache_path)
        try:
            manifest = peer.find_run(self._arguments.run_id or None, _STORED_RUN_SECONDS if can_go_alone else None)
        except NetworkError:
            if stored is None or not can_go_alone:
                raise
            logger.warning("No peer of the run answers; going on from what %s holds", self._folder.path)
            peer.assume_run(stored)
            return stored.manifest
        if stored is not None and stored.manifest.genesis != manifest.genesis:
            raise MismatchError(
                f"{self._folder.path} holds another run than the one at that address; pass a new --output_dir"
            )
        peer.find_reach()
        peer.require_reach("a standby")
        return manifest

    def _restore(
        self, ends: Callable[[], Ends], manifest: Manifest | None, founds: bool
    ) -> tuple[SavedModel, Accounts]:
        own = self._store.newest()
        checkpoint = own or self._fetch(manifest)
        if own is not None and self._arguments.resume_from is not None:
            logger.info(
                "%s has a checkpoint of its own, so --resume_from is not used; to go back, use `hivetrain rollback`",
                self._folder.path,
            )
        saved = self._model_source.build(ends, initial_weights=founds and checkpoint is None)
        saved.lineage = lineage_of(manifest) if manifest else "new"
        if checkpoint is not None:
            saved.load(checkpoint)
            logger.info("Loaded the checkpoint of step %d", saved.replica.step)
            # Copy the checkpoint only after it has loaded, so that one of the wrong model is not left in the folder.
            self._store.adopt(checkpoint)
            shutil.rmtree(self._folder.download_dir, ignore_errors=True)
        # From here on, transformers' progress bars would be drawn over the log at every checkpoint.
        disable_progress_bar()
        return saved, checkpoint.progress.accounts if checkpoint else {}

    def _fetch(self, manifest: Manifest | None) -> Checkpoint | None:
        if (source := self._arguments.resume_from) is None:
            return None
        checkpoint = fetch_checkpoint(source, self._folder.download_dir)
        if manifest is not None and checkpoint.progress.lineage != lineage_of(manifest):
            raise MismatchError(
                f"--resume_from {quote(source)} is not a checkpoint of this run; "
                "drop the flag or, to found a new run from it, pass a new --output_dir"
            )
        return checkpoint
