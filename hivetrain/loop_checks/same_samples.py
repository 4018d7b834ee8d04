"""Tells a loop that it draws the same samples as another peer."""

import asyncio
import contextlib
import logging
from concurrent.futures import Future

from hivetrain.errors import ConfigError, NetworkError, ProtocolError
from hivetrain.loop_checks.first_samples import FirstSamples
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.sample_hashes import CompareSamples, SamplesCompared
from hivetrain.swarm import Manager
from hivetrain.transport.requests import ask

logger = logging.getLogger(__name__)

_ADVICE = "give each peer another seed or another part of the data, as with torch.seed() once the model is built"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 30.0


class SameSamplesCheck:
    """Asks each new leader, in the background, to compare this peer's first samples with the others'.

    Only a match with the leader's own samples is an error. Any other peer could have lied about its hashes in order
    to put this one out, so that match is a warning.
    """

    def __init__(self, first: FirstSamples) -> None:
        self._first = first
        self._question: tuple[str, Future[SamplesCompared | None]] | None = None
        # The last leader that gave a final answer.
        self._answered_by: str | None = None
        self._has_warned = False
        self._pause = 0.0

    def check(self, manager: Manager) -> None:
        """Call it with each micro-batch's gradients."""
        if self._first.hashes is None:
            self._first.add_micro_batch(salt=manager.manifest.genesis.encode())
        manager.set_sample_hashes(hashes := self._first.hashes)
        if self._question is not None and self._question[1].done():
            (asked, answer), self._question = self._question, None
            self._heed(asked, answer.result())
        if hashes and self._question is None and not manager.leads and manager.run.leader.peer != self._answered_by:
            question = _ask(manager, leader := manager.run.leader, hashes, self._pause)
            self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            self._question = leader.peer, asyncio.run_coroutine_threadsafe(question, manager.peer.runtime.loop)

    def _heed(self, leader: str, answer: SamplesCompared | None) -> None:
        if answer is not None and not answer.is_provisional:
            self._answered_by = leader
        if answer is None or answer.same_as is None:
            return
        # One equal gradient is weaker evidence than several equal micro-batches.
        if answer.same_as == leader and self._first.saw_inputs:
            raise ConfigError(f"this peer draws the same samples as the leader, so its work adds nothing; {_ADVICE}")
        if not self._has_warned:
            self._has_warned = True
            logger.warning("This peer draws the same samples as %s reports having drawn; %s", answer.same_as, _ADVICE)


async def _ask(manager: Manager, leader: Contact, hashes: tuple[bytes, ...], pause: float) -> SamplesCompared | None:
    await asyncio.sleep(pause)
    with contextlib.suppress(NetworkError, ProtocolError):
        async with ask(manager.peer.node, leader, CompareSamples(hashes=hashes)) as stream:
            return (await stream.expect(SamplesCompared))[0]
    return None
