"""Both ends of getting into a run: a guest's claim, and the organiser's changes to the register."""

import functools
import logging
import time
from typing import Any

from hivetrain.errors import AdmissionError, MismatchError, NetworkError, ProtocolError
from hivetrain.network.node import Node
from hivetrain.network.stream import RefusedError, Stream
from hivetrain.protocol.invitations import Token
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import Amendment, Contact, End, Enrol, GetRegister, Refusal
from hivetrain.protocol.register import Entries
from hivetrain.protocol.wire import Message
from hivetrain.swarm.discovery import Run, first_to_answer
from hivetrain.swarm.gate import Gate
from hivetrain.swarm.requests import ask

logger = logging.getLogger(__name__)


def require_pinned(manifest: Manifest, founder: str | None, token: Token | None) -> None:
    if founder not in (None, manifest.founder):
        raise MismatchError(
            f"the run at that address was founded by {manifest.founder}, not {founder}; "
            "ask its organiser for the join line"
        )
    if token is not None and not token.is_for(manifest.founder, manifest.genesis):
        raise MismatchError("the invitation is for another run than the one at that address; check both")


async def look_in(gate: Gate, run: Run) -> None:
    gate.learn(run.credentials)


async def enter(node: Node, gate: Gate, run: Run, token: Token | None) -> None:
    """Raises AdmissionError if the run that was just described will not have this peer."""
    await look_in(gate, run)
    if token is None or run.manifest.settings.admission != "invite":
        if run.objection:
            raise AdmissionError(run.objection)
        return
    claim = gate.register.claims.get(token.key)
    if claim is None or claim.peer != node.peer_id or run.objection:
        try:
            attempt = functools.partial(_enrol, node, token)
            gate.amend(await first_to_answer(run.leaders, attempt, node.settings.join_timeout))
        except AdmissionError as error:
            if run.objection:
                raise
            logger.warning("This peer is admitted already, and its token is of no use: %s", error)


async def _enrol(node: Node, token: Token, leader: Contact) -> Entries:
    """Returns this peer's credentials."""
    try:
        async with ask(node, leader, Enrol(claim=token.claim(node.peer_id))) as stream:
            return (await stream.expect(Amendment))[0].entries
    except RefusedError as error:
        if error.final:
            raise AdmissionError(str(error)) from None
        raise


async def refresh_register(node: Node, gate: Gate, run: Run | None) -> None:
    """Members are told of each change. A peer that is in no round has to ask."""
    for leader in run.leaders if run else ():
        if leader.peer == node.peer_id:
            return gate.amend(gate.register.expiries(time.time()))
        try:
            if gate.admits(leader.peer):
                async with ask(node, leader, GetRegister()) as stream:
                    return gate.amend((await stream.expect(Amendment))[0].entries, overrule=True)
        except (NetworkError, ProtocolError) as error:
            if isinstance(error, RefusedError) and error.shuts_out and error.final:
                raise AdmissionError(str(error)) from None


class Registrar:
    """The leader's end. Runs on the event loop."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self.requests: dict[type[Message], Any] = {Enrol: self._enrol, Amendment: self._amend, GetRegister: self._show}

    def end_expired_stays(self) -> None:
        self._gate.amend(self._gate.register.expiries(time.time()))

    async def _enrol(self, stream: Stream, request: Enrol) -> None:
        gate, claim = self._gate, request.claim
        self.end_expired_stays()
        objection = gate.objection(stream.peer)
        if claim.peer != stream.peer:
            why: str | None = "that claim is another peer's"
        elif objection is not None and gate.register.why_barred(stream.peer) is not None:
            why = objection.reason
        else:
            why = gate.register.why_unusable(claim)
        if why is not None:
            return stream.send(Refusal(reason=why[:2000], final=True))
        gate.amend(Entries(claims=(claim,)))
        stream.send(Amendment(entries=gate.register.credentials([stream.peer])))

    async def _amend(self, stream: Stream, request: Amendment) -> None:
        if stream.peer not in self._gate.deputies:
            return stream.send(Refusal(reason="only the founder's key may change who is in the run", final=True))
        self._gate.amend(request.entries)
        stream.send(End())

    async def _show(self, stream: Stream, request: GetRegister) -> None:
        stream.send(Amendment(entries=self._gate.register.whole(), is_whole=True))
