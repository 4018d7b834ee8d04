"""Asks other experts, and does without any that is slow, dead or wrong."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.experts.rankings import Announcement
from hivetrain.experts.spec import ExpertSpec
from hivetrain.protocol.messages import Contact
from hivetrain.swarm import Peer, RetryBackoff
from hivetrain.transport.libp2p.expert_rpc import Direction, call_expert

logger = logging.getLogger(__name__)


class ExpertClient:
    """Its methods block, for at most `seconds`."""

    def __init__(self, peer: Peer, spec: ExpertSpec, seconds: float, is_causal: bool) -> None:
        self._peer, self._spec, self._seconds, self._is_causal = peer, spec, seconds, is_causal
        self._backoffs: dict[str, RetryBackoff] = defaultdict(RetryBackoff)

    def usable(self, announced: Mapping[str, Announcement]) -> dict[str, Contact]:
        """Return the experts that may be asked now. A causal model skips those that see later tokens, which would
        cheat.
        """
        now = self._peer.runtime.loop.time()
        self._backoffs = defaultdict(
            RetryBackoff, {peer: backoff for peer, backoff in self._backoffs.items() if peer in announced}
        )
        return {
            peer: Contact(peer=peer, addresses=each.addresses)
            for peer, each in announced.items()
            if each.addresses and each.is_causal >= self._is_causal
            if self._backoffs[peer].until <= now and self._peer.access.admits(peer)
        }

    def forward(self, experts: Sequence[Contact], inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return self._peer.runtime.run(self._call_all("forward", [(expert, [inputs]) for expert in experts]))

    def backward(self, gradients: Sequence[tuple[Contact, torch.Tensor]], inputs: torch.Tensor) -> None:
        self._peer.runtime.run(self._call_all("backward", [(expert, [inputs, each]) for expert, each in gradients]))

    async def _call_all(
        self, direction: Direction, calls: Sequence[tuple[Contact, list[torch.Tensor]]]
    ) -> dict[str, torch.Tensor]:
        answers = await asyncio.gather(*(self._call(direction, *call) for call in calls))
        return {expert.peer: answer for (expert, _), answer in zip(calls, answers, strict=True) if answer is not None}

    async def _call(self, direction: Direction, expert: Contact, tensors: list[torch.Tensor]) -> torch.Tensor | None:
        backoff, spec, now = self._backoffs[expert.peer], self._spec, self._peer.runtime.loop.time
        began = now()
        try:
            answer = await call_expert(self._peer.libp2p, expert, direction, tensors, spec.most_bytes, self._seconds)
            if direction == "forward":
                spec.check_hidden(answer, tensors[0], "its hidden states")
        except (NetworkError, ProtocolError) as error:
            level = logging.DEBUG if backoff.seconds else logging.WARNING
            logger.log(level, "Going on without %s for a while: %s", expert.peer, error)
            backoff.failed(now())
            # Back off for long enough that waiting for a slow expert takes at most a fifth of the time.
            backoff.until = max(backoff.until, now() + 4 * (now() - began))
            return None
        if direction == "forward":
            backoff.worked()
        return answer
