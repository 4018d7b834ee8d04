"""Both ends of getting into a run: a guest's claim, and the organiser's changes to the access list."""

import logging
import time
from typing import Any

from hivetrain.errors import AdmissionError, MismatchError, NetworkError, ProtocolError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.invitations import Token
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import AccessListUpdate, Contact, End, Enrol, GetAccessList, Refusal
from hivetrain.protocol.run import Run
from hivetrain.protocol.wire import Message
from hivetrain.swarm.peer.access_control import AccessControl
from hivetrain.swarm.peer.discovery import first_to_answer
from hivetrain.transport.interface import Transport
from hivetrain.transport.requests import ask
from hivetrain.transport.stream import RefusedError, Stream

logger = logging.getLogger(__name__)


def require_pinned(manifest: Manifest, founder: str | None, token: Token | None) -> None:
    if founder not in (None, manifest.founder):
        raise MismatchError(
            f"the run at that address was founded by {manifest.founder}, not {founder}; "
            "ask its organiser for the join line"
        )
    if token is not None and not token.is_for(manifest.founder, manifest.genesis):
        raise MismatchError("the invitation is for another run than the one at that address; check both")


async def learn_credentials(access: AccessControl, run: Run) -> None:
    access.learn(run.credentials)


async def enter(node: Transport, access: AccessControl, run: Run, token: Token | None) -> None:
    """Redeem the token, if the run needs one. Raises AdmissionError if the run will not admit this peer."""
    await learn_credentials(access, run)
    if token is None or run.manifest.settings.admission != "invite":
        if run.objection:
            raise AdmissionError(run.objection)
        return
    claim = access.access_list.claims.get(token.key)
    if claim is None or claim.peer != node.peer_id or run.objection:
        try:
            await ask_to_be_admitted(node, access, run, Enrol(claim=token.claim(node.peer_id)))
        except AdmissionError as error:
            if run.objection:
                raise
            logger.warning("This peer is admitted already, and its token is of no use: %s", error)


async def ask_to_be_admitted(node: Transport, access: AccessControl, run: Run, request: Message) -> None:
    """Send the request to whoever leads, and keep the credentials that it answers with."""

    async def attempt(leader: Contact) -> AccessEntries:
        try:
            async with ask(node, leader, request) as stream:
                return (await stream.expect(AccessListUpdate))[0].entries
        except RefusedError as error:
            if error.final:
                raise AdmissionError(str(error)) from None
            raise

    access.update_access_list(await first_to_answer(run.leaders, attempt, node.settings.join_timeout))


async def refresh_access_list(node: Transport, access: AccessControl, run: Run | None) -> None:
    """Fetch the leader's access list. Members are told of each change, but a peer outside the rounds has to ask."""
    for leader in run.leaders if run else ():
        if leader.peer == node.peer_id:
            return access.update_access_list(access.access_list.expiries(time.time()))
        try:
            if access.admits(leader.peer):
                async with ask(node, leader, GetAccessList()) as stream:
                    return access.update_access_list((await stream.expect(AccessListUpdate))[0].entries, overrule=True)
        except (NetworkError, ProtocolError) as error:
            if isinstance(error, RefusedError) and error.shuts_out and error.final:
                raise AdmissionError(str(error)) from None


class AdmissionService:
    """The leader's side of admission. Runs on the event loop."""

    def __init__(self, access: AccessControl) -> None:
        self._access = access
        self.requests: dict[type[Message], Any] = {
            Enrol: self._enrol,
            AccessListUpdate: self._update_access_list,
            GetAccessList: self._show,
        }

    def end_expired_stays(self) -> None:
        self._access.update_access_list(self._access.access_list.expiries(time.time()))

    async def _enrol(self, stream: Stream, request: Enrol) -> None:
        access, claim = self._access, request.claim
        self.end_expired_stays()
        objection = access.objection(stream.peer)
        if claim.peer != stream.peer:
            why: str | None = "that claim is another peer's"
        elif objection is not None and access.access_list.why_barred(stream.peer) is not None:
            why = objection.reason
        else:
            why = access.access_list.why_unusable(claim)
        if why is not None:
            return stream.send(Refusal(reason=why[:2000], final=True))
        access.update_access_list(AccessEntries(claims=(claim,)))
        stream.send(AccessListUpdate(entries=access.access_list.credentials([stream.peer])))

    async def _update_access_list(self, stream: Stream, request: AccessListUpdate) -> None:
        if stream.peer not in self._access.delegates:
            return stream.send(Refusal(reason="only the founder's key may change who is in the run", final=True))
        self._access.update_access_list(request.entries)
        stream.send(End())

    async def _show(self, stream: Stream, request: GetAccessList) -> None:
        stream.send(AccessListUpdate(entries=self._access.access_list.whole(), is_whole=True))
