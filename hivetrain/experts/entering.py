"""Founds or joins a run of experts. It has a manifest and a register like any other, and no rounds."""

import logging
import secrets

from hivetrain.config.expert import ExpertArguments
from hivetrain.coordinator.folder import RunFolder
from hivetrain.errors import MismatchError
from hivetrain.experts.charter import Charter
from hivetrain.protocol.manifest import EXPERTS_JOB, Blueprint, Manifest
from hivetrain.swarm.discovery import Run
from hivetrain.swarm.enrolling import Registrar
from hivetrain.swarm.folder import StateFolder
from hivetrain.swarm.founding import say_who_may_join, with_defaults
from hivetrain.swarm.peer import Peer

logger = logging.getLogger(__name__)

_NO_MODEL = Blueprint(parameters=(), buffers=(), optimizer="", optimizer_attributes={}, groups=())


def require_own_folder(folder: RunFolder, arguments: ExpertArguments) -> None:
    """Before anything in it is changed."""
    if (run := StateFolder(folder.state_dir, create=False).read_run()) is None:
        return
    if not run.manifest.is_of_experts:
        raise MismatchError(f"{folder.path} is a coordinator's folder; give the expert its own --output_dir")
    if arguments.initial_peers:
        raise MismatchError(f"{folder.path} is a founder's folder; drop --initial_peers, or pass another --output_dir")


def join(peer: Peer, arguments: ExpertArguments, folder: RunFolder) -> Charter:
    peer.use_address_book(folder.path / "peers.json")
    charter = Charter.of(peer.find_run(arguments.run_id, as_expert=True).job)
    peer.find_reach()
    for name in arguments.model_fields_set & {"width", "max_call_samples"}:
        if (theirs := getattr(charter, name)) != getattr(arguments, name):
            logger.warning("The run's %s is %d; this peer follows the run", name, theirs)
    return charter


def found(peer: Peer, arguments: ExpertArguments, folder: RunFolder, charter: Charter) -> None:
    state = StateFolder(folder.state_dir)
    stored = run.manifest if (run := state.read_run()) else None
    if stored is not None:
        Charter.of(stored.job).require_same_inputs(charter)
        if stored.founder != peer.peer_id or Charter.of(stored.job) != charter:
            raise MismatchError(
                f"{folder.path} holds a run with another founder, width or max_call_samples; "
                "change it back, or pass a new --output_dir"
            )
    manifest = Manifest(
        genesis=stored.genesis if stored else secrets.token_hex(32),
        founder=peer.peer_id,
        settings=with_defaults(arguments.run_settings(), stored.settings if stored else None, trains=False),
        blueprint=_NO_MODEL,
        job={EXPERTS_JOB: charter.model_dump(mode="json")},
        files={},
        revision=stored.revision + 1 if stored else 0,
        durable=True,
    )
    state.write_manifest(signed := peer.node.identity.sign(manifest))

    async def open_the_door() -> None:
        peer.run = Run(manifest, signed, (peer.node.contact,))
        peer.gate.register.merge(state.read_register())
        peer.take_founders_secret(manifest.settings.run_id)
        state.write_register(peer.gate.register.whole())
        peer.gate.listeners.append(lambda news: state.write_register(peer.gate.register.whole()))
        peer.requests.update(Registrar(peer.gate).requests)

    peer.runtime.run(open_the_door())
    say_who_may_join(manifest.settings, peer.listen_maddrs)
