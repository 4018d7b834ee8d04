"""Finds a run through the initial peers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hivetrain.errors import HivetrainError, MismatchError, NetworkError, ProtocolError
from hivetrain.network.dht import RunRecords
from hivetrain.network.node import BackoffError, Node, NotServedError, WrongPeerError
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import Contact, Describe, Description
from hivetrain.protocol.signing import PublicKey, Signed
from hivetrain.protocol.wire import PROTOCOL_VERSION, printable
from hivetrain.swarm.requests import ask

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 2.0
_MAX_FOUNDERS_TRIED = 8


@dataclass(frozen=True)
class Run:
    """A run whose manifest has been checked against its founder's key."""

    manifest: Manifest
    signed: Signed
    founder: PublicKey
    leader: Contact

    def description(self) -> Description:
        return Description(
            version=PROTOCOL_VERSION,
            founder_key=self.founder.der,
            manifest=self.signed,
            leader_addresses=self.leader.addresses,
        )


async def first_to_answer(contacts: Sequence[Contact], attempt: Callable[[Contact], Awaitable[T]], seconds: float) -> T:
    """Try all the contacts at once, each again and again, until one succeeds."""
    failures: dict[str, HivetrainError] = {}

    async def keep_trying(contact: Contact) -> T:
        delay = _FIRST_RETRY_SECONDS
        while True:
            try:
                return await attempt(contact)
            except BackoffError as error:
                failures.setdefault(contact.peer, error)
            except (NetworkError, ProtocolError) as error:
                first = contact.peer not in failures
                failures[contact.peer] = error
                # A peer that is just starting is reachable a moment before it serves.
                if isinstance(error, WrongPeerError) or (isinstance(error, NotServedError) and delay > 1):
                    raise
                if first and not isinstance(error, NotServedError):
                    logger.info("No answer from %s (%s). Trying for %.0f s", _spell(contact), error, seconds)
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    tasks = [asyncio.create_task(keep_trying(contact)) for contact in contacts]
    try:
        for finished in asyncio.as_completed(tasks, timeout=seconds):
            try:
                return await finished
            except (NetworkError, TimeoutError):
                continue
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    causes = (
        f"{_spell(contact)}: {failures.get(contact.peer, 'no answer; check the address')}" for contact in contacts
    )
    raise NetworkError("cannot join through " + "; nor through ".join(causes))


def _spell(contact: Contact) -> str:
    return f"{contact.addresses[0] if contact.addresses else ''}/p2p/{contact.peer}"


async def describe(node: Node, contact: Contact, run_id: str | None) -> Run:
    async with ask(node, contact, Describe()) as stream:
        description, _ = await stream.expect(Description)
    if description.version != PROTOCOL_VERSION:
        raise MismatchError(
            f"the run speaks protocol {description.version} and this peer {PROTOCOL_VERSION}; "
            "install the organiser's version of hivetrain"
        )
    if description.manifest is None:
        raise NetworkError("that peer is not in a run yet")
    founder = PublicKey(description.founder_key)
    manifest = founder.open(Manifest, description.manifest)
    if manifest.founder != founder.peer_id:
        raise ProtocolError("the run's manifest is not its founder's")
    if run_id is not None and run_id != manifest.settings.run_id:
        found = printable(manifest.settings.run_id)
        raise MismatchError(f"the run at that address is {found!r}, not {run_id!r}; change run_id or the address")
    # The address that has just worked goes first: the founder may not know what it is called from outside.
    dialled = contact.addresses if contact.peer == founder.peer_id else ()
    addresses = tuple(dict.fromkeys((*dialled, *description.leader_addresses)))[:32]
    return Run(manifest, description.manifest, founder, Contact(peer=founder.peer_id, addresses=addresses))


async def describe_through_dht(node: Node, records: RunRecords, contact: Contact, run_id: str) -> Run:
    """`contact` is a plain hivemind DHT node, such as a bootstrap server."""
    await records.meet(contact)
    runs = []
    for peer, addresses in list((await records.read("founders")).items())[:_MAX_FOUNDERS_TRIED]:
        try:
            runs.append(await describe(node, Contact(peer=peer, addresses=addresses), run_id))
        except (HivetrainError, ValueError) as error:
            logger.debug("%s does not lead %r: %s", peer, run_id, error)
    if not runs:
        raise NetworkError(f"its DHT knows no run called {run_id!r}; check run_id, and that the coordinator is running")
    if len({run.manifest.genesis for run in runs}) > 1:
        raise MismatchError(f"several runs are called {run_id!r}; use the address that your coordinator printed")
    return runs[0]
