"""A peer before, during and after its part in a run: the connection, and what it serves to anyone."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Self

from hivetrain.config.addresses import secret_of, with_secret
from hivetrain.config.peer import PeerSettings
from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError, MismatchError, NetworkError, ProtocolError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.invitations import Token
from hivetrain.protocol.keyring import Keyring, SecretChange, first_secret
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import (
    NOT_HERE,
    Contact,
    Describe,
    Description,
    DialBack,
    ElectionStatus,
    End,
    Enrol,
    GetAccessList,
    GetAccounts,
    GetFile,
    GetRecentCommits,
    Introduce,
    LinkHotkey,
    Refusal,
)
from hivetrain.protocol.overview import GetOverview
from hivetrain.protocol.run import Run
from hivetrain.protocol.wire import PROTOCOL_VERSION, Message
from hivetrain.storage.peer_cache import PeerCache
from hivetrain.swarm.peer.access_control import AccessControl, refuse
from hivetrain.swarm.peer.admission import enter, learn_credentials, require_pinned
from hivetrain.swarm.peer.dht_metrics import DhtMetrics
from hivetrain.swarm.peer.discovery import describe, describe_through_dht, first_to_answer, has_manifest
from hivetrain.swarm.peer.file_sharing import SharedFiles
from hivetrain.swarm.peer.reachability import answer_dial_back, ask_for_dial_back
from hivetrain.transport.interface import Handler, NotServedError, Transport
from hivetrain.transport.libp2p.dht import RunRecords
from hivetrain.transport.libp2p.dial_back import Prober
from hivetrain.transport.libp2p.node import Node, contacts_of
from hivetrain.transport.libp2p.relay import relays_freely
from hivetrain.transport.object_store.access import ObjectAccess
from hivetrain.transport.requests import CONTROL_PROTOCOL, DATA_PROTOCOL, REQUEST_PROTOCOL, send_file
from hivetrain.transport.runtime import Runtime, Tasks, ThreadRuntime
from hivetrain.transport.stream import FRAME_SECONDS, Stream

logger = logging.getLogger(__name__)

TransportFactory = Callable[[PeerSettings, asyncio.AbstractEventLoop, Keyring], Transport]

_SPARES_TRIED = 24
_RELAY_STARTS = 10
_UNREACHABLE = "No peer can dial this one at %s, as behind NAT or a firewall, so it %s and does not reduce"


class Peer:
    """Owns the transport and the runtime, which by default are libp2p and threads. Its methods block until done."""

    def __init__(
        self,
        settings: PeerSettings,
        offers_relay: bool = False,
        runtime: Runtime | None = None,
        make_transport: TransportFactory | None = None,
    ) -> None:
        self.settings, self._make_transport = settings, make_transport
        self._token = Token.read(settings.invite.get_secret_value()) if settings.invite else None
        self._run: Run | None = None
        self.access = AccessControl(secret_of(settings.initial_peers or ()), settings.identity_path)
        # Set while this peer takes part in a run: handlers by protocol, and for the requests about the run's state.
        self.handlers: dict[str, Handler] = {}
        self.requests: dict[type[Message], Callable[[Stream, Any], Awaitable[None]]] = {}
        self.relays: Callable[[], Sequence[Contact]] = tuple
        # Set by a subnet's coordinator: how long a window is, and each peer's share of the weights.
        self.window_length: Callable[[float], float] = lambda seconds: seconds
        self.subnet_weights: dict[str, float] = {}
        # The peers that the peer cache held when it was opened.
        self.remembered: list[Contact] = []
        self.objects = ObjectAccess(settings)
        self.runtime = runtime or ThreadRuntime()
        self._initial = contacts_of(settings.initial_peers or [])
        self.files = SharedFiles(self.runtime, lambda: self.node, self.known_peers)
        self._records: RunRecords | None = None
        self._dht_metrics: DhtMetrics | None = None
        self._tasks = Tasks(lambda error: logger.error("Metrics are no longer published", exc_info=error))
        self._cache: PeerCache | None = None
        # The folder of the peer cache, where snapshots are kept too.
        self.folder: Path | None = None
        self._noted: list[Contact] = []
        self._prober = Prober()
        # The peer through which the run was found.
        self._entry_peer: Contact | None = None
        self.node = self._new_node(offers_relay=offers_relay)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.runtime.run(self._start())
            on_failure.pop_all()

    def _new_node(self, relays: Sequence[Contact] = (), offers_relay: bool = False) -> Transport:
        if self._make_transport is not None:
            return self._make_transport(self.settings, self.runtime.loop, self.access.keyring)
        return Node(self.settings, self.runtime.loop, relays, offers_relay, self.access.keyring)

    async def _start(self) -> None:
        await self.node.start()
        starts = 1
        while isinstance(self.node, Node) and self.node.offers_relay and not await relays_freely(self.node):
            if (starts := starts + 1) > _RELAY_STARTS:
                raise NetworkError("the libp2p daemon will not relay; install the hivemind that constraints.txt names")
            await self.node.close()
            self.node = self._new_node(offers_relay=True)
            await self.node.start()
        await self.node.serve(REQUEST_PROTOCOL, self._answer)
        for protocol in (CONTROL_PROTOCOL, DATA_PROTOCOL):
            await self.node.serve(protocol, functools.partial(self._dispatch, protocol))

    @property
    def run(self) -> Run | None:
        return self._run

    @run.setter
    def run(self, run: Run | None) -> None:
        self._run = run
        if run is not None:
            self.access.follow(run)

    @property
    def libp2p(self) -> Node:
        """The transport, for what only the real one can do: the DHT, relays, and calls to experts."""
        assert isinstance(self.node, Node)
        return self.node

    @property
    def peer_id(self) -> str:
        return self.node.peer_id

    @property
    def addresses(self) -> list[str]:
        """For other peers' `initial_peers`, the most widely reachable first. They end in the run's secret."""
        keyring = self.access.keyring
        secret = keyring.newest if keyring.is_required() else None
        return [with_secret(f"{address}/p2p/{self.peer_id}", secret) for address in self.node.contact.addresses]

    def take_founders_secret(self, run_id: str) -> None:
        """Derive the run's secret from this peer's key. Load the stored access list first, since it records changes.

        Changes that this key made in an earlier run of that name are made again, so that a revoked join line stays
        revoked.
        """
        access = self.access
        access.keyring.secret = first_secret(self.node.identity, run_id)
        access.secret_changes.add(access.access_list.secret_changes())
        keyring = Keyring(access.keyring.secret, access.access_list.secret_changes)
        for change in access.secret_changes.seen:
            if keyring.newest is not None and change.next_secret(keyring.newest) is not None:
                access.access_list.merge(self._as_next_change(change))

    def change_secret(self) -> None:
        """Replace the run's secret. Only the founder may, and only while it leads."""

        async def change() -> None:
            assert self.access.keyring.newest is not None
            self.access.update_access_list(self._as_next_change(SecretChange.after(self.access.keyring.newest, "", 0)))

        self.runtime.run(change())

    def _as_next_change(self, change: SecretChange) -> AccessEntries:
        access_list = self.access.access_list
        in_this_run = {"genesis": access_list.genesis, "serial": len(access_list.secret_changes())}
        return AccessEntries(secrets=(self.node.identity.sign(change.model_copy(update=in_this_run)),))

    @property
    def listen_maddrs(self) -> list[str]:
        return self.node.listen_maddrs

    def run_settings(self) -> RunSettings:
        """The current settings of this peer's run, with the founder's orders applied."""
        assert self.run is not None
        return self.access.access_list.steered(self.run.manifest.settings)

    def use_peer_cache(self, path: Path) -> None:
        if self._cache is None:
            self._cache, self.folder = PeerCache(path), path.parent
            self.remembered = self._cache.contacts

    def remember(self, contacts: Sequence[Contact]) -> None:
        """Save contacts to the peer cache. Put the most useful ones last."""
        latest = {c.peer: c for c in reversed(contacts) if c.addresses and c.peer != self.peer_id}
        noted = list(latest.values())[::-1]
        if self._cache is not None and self.run is not None and noted and noted != self._noted:
            self._noted, entered_through = noted, [contact.peer for contact in self._initial]
            self.runtime.disk.submit(self._cache.write, self.run.manifest.genesis, entered_through, noted)

    def find_run(
        self, run_id: str | None = None, seconds: float | None = None, enters: bool = True, as_expert: bool = False
    ) -> Manifest:
        """Find the run through the initial peers or, if they are gone, through the peers in the cache.

        Raises AdmissionError if `enters` is set and the run does not admit this peer.
        """
        if not self._initial:
            raise ConfigError("there is no address to join through; give initial_peers")
        if self._cache is None or not any(contact.peer in self._cache.entered_through for contact in self._initial):
            self.remembered = []
        spares = [contact for contact in self.remembered[-_SPARES_TRIED:] if contact not in self._initial]
        attempt = functools.partial(self._describe, run_id)
        seconds = seconds or self.settings.join_timeout
        run = self.runtime.run(first_to_answer(self._initial, attempt, seconds, spares))
        require_pinned(run.manifest, self.settings.founder, self._token)
        # Check the kind of run first, so that an invitation is not used up on the wrong kind.
        if as_expert and not run.manifest.is_of_experts:
            raise MismatchError("the run at that address averages one model; join it with `hivetrain trainer`")
        if enters and not as_expert:
            run.manifest.require_rounds()
        self.run, self.remembered = run, []
        self.runtime.run(
            enter(self.node, self.access, run, self._token) if enters else learn_credentials(self.access, run)
        )
        return run.manifest

    def meets_a_run(self) -> bool:
        """False if the initial peers are stock hivemind's, which have no manifest and admit everyone."""
        attempt = functools.partial(has_manifest, self.node)
        return self.runtime.run(first_to_answer(self.known_peers(), attempt, self.settings.join_timeout))

    def assume_run(self, run: Run) -> None:
        """Use a stored run in place of `find_run`, when its peers do not answer."""
        leaders = tuple(contact for contact in self._initial if run.manifest.may_lead(contact.peer))
        self.run = Run.open(run.signed, leaders)

    async def _describe(self, run_id: str | None, contact: Contact) -> Run:
        try:
            run = await describe(self.node, contact, run_id, self.runtime.wall_time)
        except NotServedError:
            if run_id is None or contact not in self._initial:
                raise
            founder = self.settings.founder
            return await describe_through_dht(self.node, await self.open_records(run_id), contact, run_id, founder)
        if contact not in self._initial:
            if self._cache is None or run.manifest.genesis != self._cache.genesis:
                raise NetworkError("that peer is in another run now")
            logger.info("Found the run through %s, a peer that was in it before", contact.peer)
        self._entry_peer = contact
        return run

    def find_reach(self) -> None:
        """Ask for a dial-back. If it fails, become reachable through a relay, or else go to client mode."""
        self.runtime.run(self._find_reach())

    async def _find_reach(self) -> None:
        assert self.run is not None
        answer = await ask_for_dial_back(self.libp2p, [self.run.leaders[0], *self.known_peers()])
        if answer is None:
            return
        if answer.address is not None:
            return self.libp2p.confirm_address(answer.address)
        tried = self.node.contact.addresses[0] if self.node.contact.addresses else "any address"
        if answer.relays and not self.libp2p.offers_relay:
            # The daemon takes its relays only as it starts.
            await self.node.close()
            self.node, self._records = self._new_node(relays=answer.relays), None
            await self._start()
            if await self.libp2p.wait_for_relay():
                return logger.info(_UNREACHABLE, tried, "is reached through a relay")
        self.node.contact = Contact(peer=self.peer_id, addresses=())
        logger.info(_UNREACHABLE, tried, "is in client mode")

    def require_reach(self, role: str) -> None:
        if not self.node.contact.is_direct:
            raise ConfigError(
                f"{role} must be reachable, and no peer can dial this one; "
                "open or forward a port, and give it in --host_maddrs /ip4/0.0.0.0/tcp/PORT"
            )

    def known_peers(self) -> list[Contact]:
        contacts = [*filter(None, [self._entry_peer]), *self._initial, *(self.run.leaders[:3] if self.run else ())]
        return [contact for peer, contact in {c.peer: c for c in contacts}.items() if peer != self.peer_id]

    def open_metrics(self, run_id: str) -> DhtMetrics:
        """Join the DHT, through the initial peers if there are any."""
        if self._dht_metrics is None:
            self._dht_metrics = self.runtime.run(self._open_metrics(run_id))
        return self._dht_metrics

    async def _open_metrics(self, run_id: str) -> DhtMetrics:
        records = await self.open_records(run_id)
        if self._initial and (self.run is None or self.run.manifest.founder == self.peer_id):
            await first_to_answer(self._initial, records.meet, self.settings.join_timeout)
        dht_metrics = DhtMetrics(self.runtime, records, self.access.admits)
        self._tasks.spawn(dht_metrics.keep_fresh(self.known_peers, self._as_founder))
        return dht_metrics

    def _as_founder(self) -> Contact | None:
        return self.node.contact if self.run is not None and self.run.leaders[0].peer == self.peer_id else None

    async def open_records(self, run_id: str) -> RunRecords:
        if self._records is None:
            self._records = RunRecords(self.libp2p, run_id, self.access.admits)
        await self._records.started()
        return self._records

    async def _dispatch(self, protocol: str, stream: Stream) -> None:
        if (refusal := await self.access.refusal(stream.peer)) is not None:
            await refuse(stream, refusal)
        elif (handler := self.handlers.get(protocol)) is not None:
            await handler(stream)

    async def _answer(self, stream: Stream) -> None:
        request, _ = await asyncio.wait_for(stream.receive(), FRAME_SECONDS)
        if isinstance(request, ElectionStatus):
            self.access.learn(request.credentials)
        # The requests by which a stranger gets in skip the access check. So does `GetOverview`, which has its own.
        is_for_anyone = isinstance(request, Enrol | LinkHotkey | GetOverview) or (
            self.access.shows_credit and isinstance(request, GetAccessList | GetAccounts | GetRecentCommits)
        )
        if isinstance(request, Describe):
            stream.send(self._description(stream.peer))
        elif isinstance(request, Introduce) and self.access.knows_a_run:
            stream.send(self._add_delegate(stream.peer, request))
        elif not is_for_anyone and (refusal := await self.access.refusal(stream.peer)) is not None:
            stream.send(refusal)
        elif isinstance(request, GetFile) and (path := self._shared_path(request.hash)) is not None:
            with contextlib.suppress(OSError):
                await send_file(stream, path, request.offset)
        elif isinstance(request, DialBack):
            await answer_dial_back(stream, request, self._prober, self.relays())
        elif (answer := self.requests.get(type(request))) is not None:
            await answer(stream, request)
        else:
            stream.send(NOT_HERE)
        await stream.finish()

    def _shared_path(self, file_hash: str) -> Path | None:
        """Return the file to serve. In a closed run, none is served until this peer has joined and knows the bans."""
        return None if self.access.is_closed and not self.handlers else self.files.path_of(file_hash)

    def _description(self, asker: str) -> Description:
        if self.run is None:
            return Description(version=PROTOCOL_VERSION)
        credentials = self.access.access_list.credentials([asker, *(contact.peer for contact in self.run.leaders)])
        reason = objection.reason if (objection := self.access.objection(asker)) else ""
        return self.run.description(credentials, reason, self.runtime.wall_time())

    def _add_delegate(self, peer: str, request: Introduce) -> Message:
        try:
            self.access.add_delegate(peer, request.delegation)
        except ProtocolError as error:
            return Refusal(reason=str(error), final=True)
        return End()

    def leave_run(self) -> None:
        self.access.listeners.clear()
        self.access.has_account = lambda peer: False
        self.handlers.clear()
        self.requests.clear()
        self.run = None

    async def _stop(self) -> None:
        try:
            await self.node.close()
        finally:
            await self._prober.close()

    def close(self) -> None:
        if not self.runtime.loop.is_closed():
            try:
                self.runtime.run(self._stop())
            finally:
                self.runtime.close()
                self.objects.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
