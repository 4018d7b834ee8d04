"""How an organiser's command reaches a run: through its folder if it is stopped, or else through its leader."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

from hivetrain.config.addresses import with_secret
from hivetrain.config.admin import OrganiserArguments
from hivetrain.config.peer import PeerSettings
from hivetrain.coordinator.folder import FolderInUseError, RunFolder
from hivetrain.errors import ConfigError, NetworkError
from hivetrain.protocol.access_list import AccessEntries, AccessList
from hivetrain.protocol.keyring import Keyring, first_secret
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import AccessListUpdate, Contact, Delegation, End, GetAccessList, Introduce
from hivetrain.protocol.run import Run
from hivetrain.protocol.signing import Identity
from hivetrain.protocol.wire import Message
from hivetrain.storage.state_dir import StateDir
from hivetrain.swarm import Peer
from hivetrain.transport.libp2p.key_file import read_identity
from hivetrain.transport.requests import ask
from hivetrain.transport.stream import NotHereError, RefusedError

M = TypeVar("M", bound=Message)

ANSWER_SECONDS = 15.0


class AdminClient(NamedTuple):
    run: Run
    founder: Identity
    folder: RunFolder
    # None if the run is stopped. The folder is then locked.
    peer: Peer | None

    def read_access_list(self) -> AccessList:
        if self.peer is None:
            return self.run.access_list_of(StateDir(self.folder.state_dir).read_access_list())
        return self.run.access_list_of(ask_leader(self.peer, GetAccessList(), AccessListUpdate).entries)

    def update_access_list(self, access_list: AccessList, entries: AccessEntries) -> None:
        if self.peer is None:
            access_list.merge(entries)
            StateDir(self.folder.state_dir).write_access_list(access_list.whole())
        else:
            ask_leader(self.peer, AccessListUpdate(entries=entries), End)


def stored_run(folder: RunFolder) -> Run:
    if (run := StateDir(folder.state_dir, create=False).read_run()) is None:
        raise ConfigError(f"{folder.path} holds no run; pass the coordinator's --output_dir")
    return run


def local_addresses(folder: RunFolder, identity: Identity) -> list[str]:
    """Return the local addresses of the coordinator that runs from `folder` with the key `identity`."""
    run = stored_run(folder)
    is_founder = identity.peer_id == run.manifest.founder
    secret = first_secret(identity, run.manifest.settings.run_id) if is_founder else folder.read_secret()
    access_list = run.access_list_of(StateDir(folder.state_dir, create=False).read_access_list())
    keyring = Keyring(secret, access_list.secret_changes)
    return [with_secret(f"{maddr}/p2p/{identity.peer_id}", keyring.newest) for maddr in folder.local_maddrs()]


@contextmanager
def open_admin_client(arguments: OrganiserArguments) -> Iterator[AdminClient]:
    """Connect to the run, or lock its folder if it is stopped. Raises ConfigError unless the key is the founder's."""
    folder = RunFolder(arguments.output_dir, run_id="")
    stored = stored_run(folder) if arguments.initial_peers is None else None
    founder = read_identity(arguments.identity_path or folder.identity_path)
    with ExitStack() as stack:
        addresses = arguments.initial_peers
        if stored is not None:
            _require_founder(founder, stored.manifest)
            try:
                stack.enter_context(folder)
            except FolderInUseError:
                addresses = local_addresses(folder, founder)
            else:
                yield AdminClient(stored, founder, folder, None)
                return
        peer = stack.enter_context(visitor(addresses))
        _require_founder(founder, peer.find_run(enters=False))
        introduce(peer, founder)
        assert peer.run is not None
        yield AdminClient(peer.run, founder, folder, peer)


def visitor(addresses: list[str] | None) -> Peer:
    return Peer(PeerSettings(initial_peers=addresses, client_mode=True, join_timeout=ANSWER_SECONDS))


def introduce(peer: Peer, founder: Identity) -> None:
    assert peer.run is not None
    delegation = founder.sign(Delegation(genesis=peer.run.manifest.genesis, peer=peer.peer_id))
    ask_leader(peer, Introduce(delegation=delegation), End)


def _require_founder(founder: Identity, manifest: Manifest) -> None:
    if founder.peer_id != manifest.founder:
        raise ConfigError(
            f"that key is {founder.peer_id}'s, and the run was founded by {manifest.founder}; "
            "give the first coordinator's --output_dir, or its key as --identity_path"
        )


def ask_leader(peer: Peer, request: Message, answer: type[M], instead: Contact | None = None) -> M:
    async def exchange() -> M:
        assert peer.run is not None
        async with ask(peer.node, instead or peer.run.leaders[0], request) as stream:
            return (await stream.expect(answer))[0]

    try:
        return peer.runtime.run(exchange())
    except NotHereError:
        raise NetworkError("the run is between two leaders; try again") from None
    except RefusedError as error:
        raise ConfigError(f"the leader refused: {error}") from None
