"""Founds or joins a run of experts. It has a manifest and an access list like any other, and no rounds."""

import logging
import secrets

from hivetrain.config.expert import ExpertArguments
from hivetrain.coordinator.folder import RunFolder
from hivetrain.errors import MismatchError
from hivetrain.experts.spec import ExpertSpec
from hivetrain.protocol.manifest import EXPERTS_JOB, Blueprint, Manifest
from hivetrain.protocol.run import Run
from hivetrain.storage.state_dir import StateDir
from hivetrain.swarm import AdmissionService, Peer, say_who_may_join, with_defaults

logger = logging.getLogger(__name__)

_NO_MODEL = Blueprint(parameters=(), buffers=(), optimizer="", optimizer_attributes={}, groups=())


def require_own_folder(folder: RunFolder, arguments: ExpertArguments) -> None:
    """Refuse a folder that belongs to another kind of peer. Call it before anything in the folder is changed."""
    if (run := StateDir(folder.state_dir, create=False).read_run()) is None:
        return
    if not run.manifest.is_of_experts:
        raise MismatchError(f"{folder.path} is a coordinator's folder; give the expert its own --output_dir")
    if arguments.initial_peers:
        raise MismatchError(f"{folder.path} is a founder's folder; drop --initial_peers, or pass another --output_dir")


def join(peer: Peer, arguments: ExpertArguments, folder: RunFolder) -> ExpertSpec:
    peer.use_peer_cache(folder.path / "peers.json")
    spec = ExpertSpec.of(peer.find_run(arguments.run_id, as_expert=True).job)
    peer.find_reach()
    for name in arguments.model_fields_set & {"width", "max_call_samples"}:
        if (theirs := getattr(spec, name)) != getattr(arguments, name):
            logger.warning("The run's %s is %d; this peer follows the run", name, theirs)
    return spec


def found(peer: Peer, arguments: ExpertArguments, folder: RunFolder, spec: ExpertSpec) -> None:
    state = StateDir(folder.state_dir)
    stored = run.manifest if (run := state.read_run()) else None
    if stored is not None:
        ExpertSpec.of(stored.job).require_same_inputs(spec)
        if stored.founder != peer.peer_id or ExpertSpec.of(stored.job) != spec:
            raise MismatchError(
                f"{folder.path} holds a run with another founder, width or max_call_samples; "
                "change it back, or pass a new --output_dir"
            )
    manifest = Manifest(
        genesis=stored.genesis if stored else secrets.token_hex(32),
        founder=peer.peer_id,
        settings=with_defaults(arguments.run_settings(), stored.settings if stored else None, trains=False),
        blueprint=_NO_MODEL,
        job={EXPERTS_JOB: spec.model_dump(mode="json")},
        files={},
        revision=stored.revision + 1 if stored else 0,
        durable=True,
    )
    state.write_manifest(signed := peer.node.identity.sign(manifest))

    async def start_admitting() -> None:
        peer.run = Run(manifest, signed, (peer.node.contact,))
        peer.access.access_list.merge(state.read_access_list())
        peer.take_founders_secret(manifest.settings.run_id)
        state.write_access_list(peer.access.access_list.whole())
        peer.access.listeners.append(lambda news: state.write_access_list(peer.access.access_list.whole()))
        peer.requests.update(AdmissionService(peer.access).requests)

    peer.runtime.run(start_admitting())
    say_who_may_join(manifest.settings, peer.listen_maddrs)
