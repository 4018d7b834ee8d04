"""Announces this expert in the DHT, and keeps track of the others."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable

from hivetrain.errors import AdmissionError, HivetrainError, NetworkError, ProtocolError
from hivetrain.experts.rankings import MOST_EXPERTS, Announcement, Announcements, open_announcements
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.overview import GetOverview
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import printable
from hivetrain.swarm import Peer, describe, refresh_access_list
from hivetrain.transport.libp2p.expert_rpc import uid_of
from hivetrain.transport.runtime import Tasks
from hivetrain.transport.stream import Stream

logger = logging.getLogger(__name__)

_REFRESH_SECONDS, _LIFETIME_SECONDS, _TIMEOUT_SECONDS = 2.0, 30.0, 20.0
_SECONDS_TO_WITHDRAW = 10.0
# Experts finish at different times, and the last ranking of each is its best informed.
_SECONDS_SHOWN_AFTER_LEAVING = 600.0


class ExpertDirectory:
    """Runs on the event loop. Any thread may read `others`, and call `check`."""

    def __init__(self, peer: Peer, announce: Callable[[], Announcement]) -> None:
        assert peer.run is not None
        self.others: dict[str, Announcement] = {}
        self._peer, self._announce, self._manifest = peer, announce, peer.run.manifest
        # Each other expert's announcement for `hivetrain status`, and until when it is shown if its record is gone.
        self._shown: dict[str, tuple[Signed, float]] = {}
        self._error: BaseException | None = None
        self._tasks = Tasks(self._fail)
        peer.open_metrics(self._manifest.settings.run_id)
        self._records = peer.runtime.run(peer.open_records(self._manifest.settings.run_id))
        peer.runtime.run(self._start())

    async def _start(self) -> None:
        self._peer.requests[GetOverview] = self._show
        self._tasks.spawn(self._keep_fresh())
        self._tasks.spawn(self._follow_the_access_list())

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error

    def check(self) -> None:
        """Raises what has put this peer out of the run."""
        if self._peer.node.death.done():
            raise NetworkError(self._peer.node.death.result())
        if (objection := self._peer.access.objection(self._peer.peer_id)) is not None:
            raise AdmissionError(printable(objection.reason))
        if self._error is not None:
            raise self._error

    async def _keep_fresh(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await self._read()
                    await self._publish(self._announce())
            # Refresh sooner while no other expert is known, as before this peer has joined the DHT.
            await asyncio.sleep(_REFRESH_SECONDS if self.others else _REFRESH_SECONDS / 4)

    async def _follow_the_access_list(self) -> None:
        while True:
            await self._adopt_a_newer_manifest()
            await refresh_access_list(self._peer.node, self._peer.access, self._peer.run)
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _adopt_a_newer_manifest(self) -> None:
        """Check for a newer manifest, since a founder that has restarted may have restricted who may join."""
        peer = self._peer
        if peer.run is not None and self._manifest.founder != peer.peer_id:
            with contextlib.suppress(HivetrainError):
                theirs, own = await describe(peer.node, peer.run.leaders[0], None), peer.run.manifest
                is_this_run = (theirs.manifest.founder, theirs.manifest.genesis) == (own.founder, own.genesis)
                if is_this_run and theirs.manifest.revision > own.revision:
                    peer.run = theirs

    async def _publish(self, announcement: Announcement) -> None:
        signed = self._peer.node.identity.sign(announcement)
        await self._records.store("experts", signed.to_bytes(), _LIFETIME_SECONDS)
        if announcement.addresses:
            await self._records.declare_expert(uid_of(self._peer.peer_id), _LIFETIME_SECONDS)

    async def _read(self) -> None:
        peer, signed = self._peer, dict[str, Signed]()
        values = list((await self._records.read("experts")).items())
        # Known experts come first, so that a flood of new names displaces none of them.
        random.shuffle(values)
        for owner, value in sorted(values, key=lambda each: each[0] not in self.others):
            with contextlib.suppress(ProtocolError):
                is_wanted = owner != peer.peer_id and peer.access.admits(owner) and len(signed) < MOST_EXPERTS
                if (
                    is_wanted
                    and isinstance(value, bytes)
                    and (each := Signed.from_bytes(value)).signer.peer_id == owner
                ):
                    signed[owner] = each
        others = open_announcements(signed.values(), self._manifest.genesis)
        for new in others.keys() - self.others.keys():
            if others[new].addresses:
                logger.info("Found the %s expert %s", printable(others[new].model), new)
                self._tasks.spawn(self._meet(Contact(peer=new, addresses=others[new].addresses)))
        self.others = others
        self._update_shown(signed)
        peer.remember([Contact(peer=other, addresses=each.addresses) for other, each in sorted(others.items())])

    def _update_shown(self, signed: dict[str, Signed]) -> None:
        """An expert that said that it no longer serves stays listed for a while. One that vanished does not."""
        now, admits = time.monotonic(), self._peer.access.admits
        shown = {
            peer: (signed[peer], now if each.addresses else now + _SECONDS_SHOWN_AFTER_LEAVING)
            for peer, each in self.others.items()
        }
        for peer, (announcement, until) in self._shown.items():
            if until > now and admits(peer) and len(shown) < MOST_EXPERTS:
                shown.setdefault(peer, (announcement, until))
        self._shown = shown

    async def _meet(self, contact: Contact) -> None:
        """Add an expert to this peer's DHT routing table, so that it does not depend on the peer that it joined
        through.
        """
        with contextlib.suppress(NetworkError, TimeoutError):
            await asyncio.wait_for(self._records.meet(contact), _TIMEOUT_SECONDS)

    async def _show(self, stream: Stream, request: GetOverview) -> None:
        own = self._peer.node.identity.sign(self._announce())
        refusal = self._peer.access.refusal_to_show(stream.peer, request)
        stream.send(refusal or Announcements(signed=(own, *(each for each, _ in self._shown.values()))))

    def close(self) -> None:
        """Publish the last ranking, and say that this expert no longer serves."""

        async def withdraw() -> None:
            await self._tasks.cancel()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_TO_WITHDRAW):
                    await self._publish(self._announce().model_copy(update={"addresses": ()}))

        self._peer.runtime.run(withdraw())
