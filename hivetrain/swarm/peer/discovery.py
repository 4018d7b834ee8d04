"""Finds a run through the initial peers."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from hivetrain.config.compatibility import UPGRADE
from hivetrain.errors import AdmissionError, HivetrainError, MismatchError, NetworkError, ProtocolError
from hivetrain.protocol.messages import Contact, Describe, Description
from hivetrain.protocol.run import Run
from hivetrain.protocol.wire import PROTOCOL_VERSION, printable
from hivetrain.transport.interface import BackoffError, NotServedError, Transport, WrongPeerError
from hivetrain.transport.libp2p.dht import RunRecords
from hivetrain.transport.requests import ask
from hivetrain.transport.stream import RefusedError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 2.0
_MAX_FOUNDERS_TRIED = 8
# Warn about clocks that differ by more than this, since a metrics record expires after 30 s by its writer's clock.
CLOCK_SECONDS = 20.0


async def first_to_answer(
    contacts: Sequence[Contact],
    attempt: Callable[[Contact], Awaitable[T]],
    seconds: float,
    spares: Sequence[Contact] = (),
) -> T:
    """Try all the contacts at once, each again and again, until one succeeds. `spares` start later, and quietly."""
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
                if first and not isinstance(error, NotServedError | RefusedError):
                    logger.info("No answer from %s (%s). Trying for %.0f s", _spell(contact), error, seconds)
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    async def try_spare(contact: Contact) -> T:
        while True:
            await asyncio.sleep(_LONGEST_RETRY_SECONDS)
            with contextlib.suppress(HivetrainError):
                return await attempt(contact)

    tasks = [asyncio.create_task(trial) for trial in (*map(keep_trying, contacts), *map(try_spare, spares))]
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


async def _description(node: Transport, contact: Contact) -> Description:
    try:
        async with ask(node, contact, Describe()) as stream:
            return (await stream.expect(Description))[0]
    except RefusedError as error:
        if error.final:
            raise AdmissionError(str(error)) from None
        raise


async def has_manifest(node: Transport, contact: Contact) -> bool:
    try:
        return (await _description(node, contact)).manifest is not None
    except NotServedError:
        return False


async def describe(
    node: Transport, contact: Contact, run_id: str | None, wall_time: Callable[[], float] = time.time
) -> Run:
    description = await _description(node, contact)
    if description.version != PROTOCOL_VERSION:
        raise MismatchError(
            f"the run speaks protocol {description.version} and this peer {PROTOCOL_VERSION}; "
            + (UPGRADE if description.version > PROTOCOL_VERSION else "its organiser has to upgrade hivetrain")
        )
    if description.manifest is None:
        raise NetworkError("that peer is not in a run yet")
    # The address that has just worked goes first, since that peer may not know its own public address.
    leaders = [contact.merged(leader) if leader.peer == contact.peer else leader for leader in description.leaders]
    run = Run.open(description.manifest, leaders)
    if run_id is not None and run_id != run.manifest.settings.run_id:
        found = printable(run.manifest.settings.run_id)
        raise MismatchError(f"the run at that address is {found!r}, not {run_id!r}; change run_id or the address")
    offset = None if description.wall_time is None else wall_time() - description.wall_time
    if offset is not None and abs(offset) > CLOCK_SECONDS:
        logger.warning(
            "This machine's clock is %.0f s %s that of %s. Training does not mind, but the DHT may drop this peer's "
            "metrics; turn on time synchronisation (NTP)",
            *(abs(offset), "ahead of" if offset > 0 else "behind", contact.peer),
        )
    objection = printable(description.objection)
    return replace(run, credentials=description.credentials, objection=objection, clock_offset=offset)


async def describe_through_dht(
    node: Transport, records: RunRecords, contact: Contact, run_id: str, founder: str | None
) -> Run:
    """Find the run by looking up its founder through `contact`, a plain hivemind DHT node."""
    await records.meet(contact)
    runs, refusal = [], None
    founders = [each for each in (await records.read("founders")).items() if founder in (None, each[0])]
    for peer, addresses in founders[:_MAX_FOUNDERS_TRIED]:
        try:
            runs.append(await describe(node, Contact(peer=peer, addresses=addresses), run_id))
        except (HivetrainError, ValueError) as error:
            logger.debug("%s does not lead %r: %s", peer, run_id, error)
            refusal = error if isinstance(error, AdmissionError) else refusal
    if not runs and refusal is not None:
        raise refusal
    if not runs:
        raise NetworkError(f"its DHT knows no run called {run_id!r}; check run_id, and that the coordinator is running")
    if len({run.manifest.genesis for run in runs}) > 1:
        raise MismatchError(f"several runs are called {run_id!r}; use the address that your coordinator printed")
    return runs[0]
