"""`hivetrain status`: one look at any run, through any of its peers."""

import contextlib
import json
from typing import Any

from hivetrain.cli.status_text import describe_run, describe_stock_run
from hivetrain.config.admin import StatusArguments
from hivetrain.config.peer import PeerSettings
from hivetrain.coordinator.admin_client import ANSWER_SECONDS, M, ask_leader, local_addresses, stored_run
from hivetrain.coordinator.aggregator import StepAggregator
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.step_metrics import finite
from hivetrain.errors import AdmissionError, ConfigError, NetworkError
from hivetrain.experts.rankings import Announcements, describe_experts, open_announcements, standings
from hivetrain.protocol.invitations import Token
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import Contact, Delegation
from hivetrain.protocol.overview import GetOverview, Overview
from hivetrain.swarm import Peer
from hivetrain.transport.libp2p.key_file import read_identity

JSON_VERSION = 1
_LOOKUP_SECONDS = 3.0


def run_status(arguments: StatusArguments) -> None:
    if arguments.initial_peers is None:
        arguments = _of_the_folder(arguments)
    reach = arguments.model_dump(include={"initial_peers", "invite"})
    with Peer(PeerSettings(**reach, client_mode=True, join_timeout=ANSWER_SECONDS)) as peer:
        if (run := _find_run(peer, arguments.run_id)) is None:
            fields = _read_stock_run(peer, arguments.run_id)
            text = describe_stock_run(fields)
        elif run.is_of_experts:
            # Any of them knows the others, and their founder may be away.
            signed = _ask(peer, arguments, Announcements, peer.known_peers()[0]).signed
            experts, run_id = standings(open_announcements(signed, run.genesis)), run.settings.run_id
            fields, text = {"kind": "experts", "run_id": run_id, "peers": experts}, describe_experts(run_id, experts)
        else:
            overview = _ask(peer, arguments, Overview)
            fields, text = {"kind": "hivetrain", **overview.model_dump(mode="json")}, describe_run(overview)
    print(json.dumps({"version": JSON_VERSION} | fields, indent=2) if arguments.as_json else text)


def _of_the_folder(arguments: StatusArguments) -> StatusArguments:
    folder = RunFolder(arguments.output_dir, run_id="")
    if not folder.state_dir.exists():
        raise ConfigError("--initial_peers is missing; pass the run's address, or its coordinator's --output_dir")
    stored_run(folder)
    if not folder.is_in_use():
        raise NetworkError(f"no coordinator is running from {folder.path}; start it, or pass --initial_peers")
    key = arguments.identity_path or folder.identity_path
    addresses = local_addresses(folder, read_identity(key))
    return arguments.model_copy(update={"initial_peers": addresses, "identity_path": key})


def _find_run(peer: Peer, run_id: str | None) -> Manifest | None:
    if peer.meets_a_run():
        peer.find_run(run_id, enters=False)
    elif run_id is not None:
        # The address may be a plain DHT node that knows the run's leader.
        with contextlib.suppress(NetworkError):
            peer.find_run(run_id, _LOOKUP_SECONDS, enters=False)
    return peer.run.manifest if peer.run else None


def _ask(peer: Peer, arguments: StatusArguments, answer: type[M], whom: Contact | None = None) -> M:
    assert peer.run is not None
    claim = arguments.invite and Token.read(arguments.invite.get_secret_value()).claim(peer.peer_id)
    delegation = Delegation(genesis=peer.run.manifest.genesis, peer=peer.peer_id)
    voucher = read_identity(arguments.identity_path).sign(delegation) if arguments.identity_path else None
    try:
        return ask_leader(peer, GetOverview(claim=claim or None, voucher=voucher), answer, whom)
    except ConfigError:
        if not peer.run.objection:
            raise
        raise AdmissionError(
            "this run is closed; pass a valid --invite, or the key of a peer that it admits as --identity_path"
        ) from None


def _read_stock_run(peer: Peer, run_id: str | None) -> dict[str, Any]:
    if run_id is None:
        raise ConfigError("that peer is not in a hivetrain run; if it is a DHT node or a hivemind peer, add --run_id")
    records = peer.open_metrics(run_id).read()
    (aggregator := StepAggregator()).add(records)
    if not (steps := aggregator.flush()):
        raise NetworkError(f"no peer publishes metrics for {run_id!r} there; check --run_id")
    peers = [
        {"peer": name, "step": record.step, "samples_per_second": finite(record.samples_per_second)}
        for name, record in sorted(records.items())
    ]
    return {"kind": "hivemind", "run_id": run_id, "step": steps[-1].step, "loss": steps[-1].loss, "peers": peers}
