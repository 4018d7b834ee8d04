"""Decides whose streams a peer serves, by the identity that libp2p has authenticated."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from hivetrain.errors import ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.access_list import AccessEntries, AccessList, Denial
from hivetrain.protocol.keyring import Keyring, SecretChange
from hivetrain.protocol.messages import Delegation, Refusal
from hivetrain.protocol.overview import GetOverview
from hivetrain.protocol.run import Run
from hivetrain.protocol.signing import Signed
from hivetrain.swarm.peer.secret_changes import SecretChanges
from hivetrain.transport.stream import Stream

# The leader admits a guest and tells the members at the same time, so the guest may call before they have heard.
_SECONDS_FOR_NEWS = 1.0
_DELEGATES_KEPT = 64
_MOST_CREDENTIALS = 32


class AccessControl:
    """Change it on the event loop only. Until it knows a run, it admits everyone."""

    # Set by `follow`.
    access_list: AccessList

    def __init__(self, secret: bytes | None, identity_path: Path | None) -> None:
        self.secret_changes = SecretChanges(identity_path)
        self.keyring = Keyring(secret, self._changes_of_the_secret, self._needs_the_secret, self._is_member)
        # Set by a peer that keeps the run's log.
        self.has_account: Callable[[str], bool] = lambda peer: False
        # Callbacks that get each batch of new entries in the access list.
        self.listeners: list[Callable[[AccessEntries], None]] = []
        self.delegates: deque[str] = deque(maxlen=_DELEGATES_KEPT)
        self._run: Run | None = None
        self._changed = asyncio.Event()

    @property
    def knows_a_run(self) -> bool:
        return self._run is not None

    @property
    def is_closed(self) -> bool:
        return self._run is not None and self._run.manifest.settings.admission != "open"

    @property
    def shows_credit(self) -> bool:
        """Whether anyone may read the run's progress, commits and access list, as a subnet's validators have to."""
        return self._run is not None and self._run.manifest.settings.netuid is not None

    def _needs_the_secret(self) -> bool:
        return not self._run.manifest.settings.is_public if self._run else self.keyring.secret is not None

    def _changes_of_the_secret(self) -> list[SecretChange]:
        return [*(self.access_list.secret_changes() if self.knows_a_run else ()), *self.secret_changes.seen]

    def _is_member(self, peer: str) -> bool:
        if self._run is None:
            return False
        manifest = self._run.manifest
        is_named = (
            peer == manifest.founder or peer in manifest.named_peers or self.access_list.name_of(peer) is not None
        )
        return is_named or self.has_account(peer)

    def follow(self, run: Run) -> None:
        if self._run is None or self._run.manifest.genesis != run.manifest.genesis:
            self.access_list = AccessList(run.founder, run.manifest.genesis)
            self.delegates.clear()
        self._run = run

    def objection(self, peer: str) -> Denial | None:
        if self._run is None or peer in self.delegates:
            return None
        return self.access_list.objection(peer, self._run.manifest)

    def admits(self, peer: str) -> bool:
        return self.objection(peer) is None

    async def refusal(self, peer: str) -> Refusal | None:
        if (objection := self.objection(peer)) is not None and not objection.is_bar:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_FOR_NEWS):
                    while not self.admits(peer):
                        await self._changed.wait()
            objection = self.objection(peer)
        return objection and Refusal(reason=objection.reason[:2000], final=objection.is_bar, shuts_out=True)

    def refusal_to_show(self, peer: str, request: GetOverview) -> Refusal | None:
        if self.shows_credit or (objection := self.objection(peer)) is None or self._is_vouched_for(peer, request):
            return None
        return Refusal(reason=objection.reason[:2000], final=True, shuts_out=True)

    def _is_vouched_for(self, peer: str, request: GetOverview) -> bool:
        access_list, claim, voucher = self.access_list, request.claim, request.voucher
        if claim is not None and claim.peer == peer and claim.key in access_list.invitations and claim.is_genuine:
            guest = access_list.claims.get(claim.key)
            return self.admits(guest.peer) if guest else access_list.why_barred(claim.key.hex()) is None
        with contextlib.suppress(ProtocolError):
            if voucher is not None and self.admits(voucher.signer.peer_id):
                return voucher.signer.open(Delegation, voucher) == Delegation(genesis=access_list.genesis, peer=peer)
        return False

    def update_access_list(self, entries: AccessEntries, overrule: bool = False) -> None:
        if news := self.access_list.merge(entries, overrule):
            self.secret_changes.add(self.access_list.secret_changes())
            self._changed.set()
            self._changed = asyncio.Event()
            for listener in list(self.listeners):
                listener(news)

    def learn(self, credentials: AccessEntries) -> None:
        """Take proofs of invitation. They are signed, so they may come from any peer."""
        if self._run is None or self._run.manifest.settings.admission != "invite" or not credentials:
            return
        most = _MOST_CREDENTIALS
        shown = self._run.access_list_of(
            AccessEntries(invitations=credentials.invitations[:most], claims=credentials.claims[:most])
        )
        shown.merge(shown.expiries(time.time()))
        self.update_access_list(shown.credentials(claim.peer for claim in shown.claims.values()))

    def add_delegate(self, peer: str, signed: Signed) -> None:
        assert self._run is not None
        if self._run.founder.open(Delegation, signed) != Delegation(genesis=self._run.manifest.genesis, peer=peer):
            raise ProtocolError("the founder signed that for another peer or run")
        self.delegates.append(peer)


async def refuse(stream: Stream, refusal: Refusal) -> None:
    """Send a refusal, and read the first message: closing a stream unread may reset it before the reason arrives."""
    stream.send(refusal)
    async with asyncio.timeout(timing.STALL_SECONDS):
        await stream.receive()
        await stream.finish()
