"""The gate, which learns whom to ask, and the mixing of their answers."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from hivetrain.experts.rankings import MOST_EXPERTS, Ranking

_FEATURES = 64
_ADAPTER_RATE, _GATE_RATE = 3e-3, 1e-2
# Scores stay near enough to each other for the noise to give every peer another try.
_LARGEST_SCORE = 3.0


class _Route(nn.Module):
    """The gate's score and an adapter for one peer. Each needs its own, since no two models share a hidden space."""

    def __init__(self, width: int, own_width: int, device: torch.device) -> None:
        super().__init__()
        self.score, self.adapter = nn.Linear(_FEATURES, 1, device=device), nn.Linear(width, own_width, device=device)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        groups = [(self.score, _GATE_RATE), (self.adapter, _ADAPTER_RATE)]
        self.optimizer = torch.optim.Adam([{"params": part.parameters(), "lr": rate} for part, rate in groups])

    def scores(self, features: torch.Tensor) -> torch.Tensor:
        return _LARGEST_SCORE * (self.score(features).squeeze(-1) / _LARGEST_SCORE).tanh()


class Router:
    def __init__(self, width: int, own_width: int, device: torch.device, seed: int) -> None:
        self._sizes, self._device = (width, own_width), device
        self._routes: dict[str, _Route] = {}
        self._noise = torch.Generator().manual_seed(seed)

    def _route(self, peer: str) -> _Route:
        """Get or make a peer's route, and drop the least recently used one if there are too many."""
        route = self._routes[peer] = (
            self._routes.pop(peer) if peer in self._routes else _Route(*self._sizes, self._device)
        )
        if len(self._routes) > MOST_EXPERTS:
            del self._routes[next(iter(self._routes))]
        return route

    @torch.no_grad()
    def choose(self, inputs: torch.Tensor, live: Collection[str], count: int) -> list[str]:
        """Pick the peers with the best mean scores plus Gumbel noise. A peer that was never asked scores 0."""
        features, peers = _features(inputs.to(self._device)), sorted(live)
        scores = [float(self._routes[peer].scores(features).mean()) if peer in self._routes else 0.0 for peer in peers]
        noise = -torch.empty(len(peers)).exponential_(generator=self._noise).log()
        return [peers[index] for index in (torch.tensor(scores) + noise).topk(min(count, len(peers))).indices]

    def mix(self, inputs: torch.Tensor, answers: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, Ranking]:
        """The mixture, in the width of this peer's own model; and the gate's mean weights."""
        features, routes = _features(inputs), [self._route(peer) for peer in answers]
        weights = torch.stack([route.scores(features) for route in routes]).softmax(0)
        # Normalise the answers, so that no peer counts for more by sending larger values.
        normal = (nn.functional.layer_norm(hidden.to(self._device), self._sizes[:1]) for hidden in answers.values())
        adapted = torch.stack([route.adapter(hidden) for route, hidden in zip(routes, normal, strict=True)])
        mixture = torch.einsum("ps,ps...->s...", weights, adapted)
        return mixture, dict(zip(answers, weights.detach().mean(1).tolist(), strict=True))

    def parameters(self, peers: Collection[str]) -> list[torch.Tensor]:
        return [parameter for peer in peers for parameter in self._routes[peer].parameters()]

    def step(self, peers: Collection[str]) -> None:
        for peer in peers:
            self._routes[peer].optimizer.step()
            self._routes[peer].zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {peer: [route.state_dict(), route.optimizer.state_dict()] for peer, route in self._routes.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._routes = {}
        for peer, (weights, moments) in state.items():
            self._route(peer).load_state_dict(weights)
            self._route(peer).optimizer.load_state_dict(moments)


def _features(inputs: torch.Tensor) -> torch.Tensor:
    """A unit vector for each sample: a thumbnail, or a histogram of its tokens. It needs no pass through the model."""
    if inputs.is_floating_point():
        coarse = nn.functional.adaptive_avg_pool1d(inputs.flatten(1), _FEATURES)
    else:
        coarse = nn.functional.one_hot(inputs % _FEATURES, _FEATURES).sum(1).float()
    return nn.functional.normalize(coarse - coarse.mean(1, keepdim=True), dim=1)
