"""Ways for a peer of a `League` to misbehave. Each changes one thing in a peer that is otherwise real."""

import concurrent.futures
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from benchmarks.league import League, Player
from hivetrain.protocol.member import Seal
from hivetrain.strategies.averaging import Mean, defended_mean

Cheat = Callable[[League, Player], None]
# Takes the seal, the part and its honest payload.
Rewrite = Callable[[Seal, range, memoryview], memoryview]

_INFLATION = 10
# Both are meant to slip under the limits of configs/public.yaml.
_NOISE_SIZE = _FORGERY_SIZE = 2.0
_SECONDS_FOR_THE_NEIGHBOUR = 2.0


def rewrite_parts(player: Player, rewrite: Rewrite) -> None:
    work: Any = player.saved.replica.strategy.work
    honest = work.encode

    def encode(order: Seal, parts: Sequence[range], *rest: Any) -> Iterator[memoryview]:
        for part, payload in zip(parts, list(honest(order, parts, *rest)), strict=True):
            yield rewrite(order, part, payload)

    work.encode = encode


def _values_of(player: Player, payload: memoryview, count: int) -> torch.Tensor:
    player.manager.format.codec.decode(payload, values := torch.empty(count))
    return values


def changing_values(change: Callable[[torch.Tensor], torch.Tensor]) -> Cheat:
    def cheat(league: League, player: Player) -> None:
        encode = player.manager.format.codec.encode
        rewrite_parts(player, lambda order, part, payload: encode(change(_values_of(player, payload, len(part)))))

    return cheat


def _noise(values: torch.Tensor) -> torch.Tensor:
    """With as many zeros, so that it keeps its size in a sparse codec."""
    generator = torch.Generator()
    generator.seed()
    noise = (
        torch.randn(len(values), generator=generator) * (values != 0)[torch.randperm(len(values), generator=generator)]
    )
    return noise * (_NOISE_SIZE * values.norm() / noise.norm().clamp(min=1e-30))


def not_a_number(league: League, player: Player) -> None:
    def spoil(order: Seal, part: range, payload: memoryview) -> memoryview:
        # In every codec the bytes after the first eight are scales, levels or values, and these are NaN as any.
        return memoryview(bytearray(payload[:8]) + b"\xff" * 8 + bytearray(payload[16:]))

    rewrite_parts(player, spoil)


def inflate(league: League, player: Player) -> None:
    player.inflation = _INFLATION


def use_wrong_data(league: League, player: Player) -> None:
    player.data_of = f"not {player.peer_id}"


def replay(league: League, player: Player) -> None:
    """Its next update, again and again."""
    old = torch.full([player.manager.format.partition.values], torch.nan)

    def repeat(order: Seal, part: range, payload: memoryview) -> memoryview:
        if (kept := old[part.start : part.stop]).isnan().any():
            kept.copy_(_values_of(player, payload, len(part)))
        return player.manager.format.codec.encode(kept.clone())

    rewrite_parts(player, repeat)


def copy(league: League, player: Player) -> None:
    """The same round's update of an honest neighbour, which no peer could get whole without that neighbour's help."""
    neighbour = league.players[len(league.players) - 1 - league.players.index(player)]
    seen: dict[tuple[int, range], concurrent.futures.Future[memoryview]] = defaultdict(concurrent.futures.Future)

    def leak(order: Seal, part: range, payload: memoryview) -> memoryview:
        seen[order.plan.round, part].set_result(payload)
        return payload

    def steal(order: Seal, part: range, payload: memoryview) -> memoryview:
        is_there = neighbour.peer_id in order.plan.contributors
        return seen[order.plan.round, part].result(_SECONDS_FOR_THE_NEIGHBOUR) if is_there else payload

    rewrite_parts(neighbour, leak)
    rewrite_parts(player, steal)


def forging(factor: float) -> Cheat:
    """It trains honestly, and as a reducer multiplies the mean."""

    def cheat(league: League, player: Player) -> None:
        def mean(*inputs: Any) -> Mean:
            values = _values_of(player, defended_mean(*inputs).payload, count := inputs[-1]) * factor
            codec = player.manager.format.codec
            return Mean(codec.mean([codec.encode(values)] * 2, [1, 1], count), ())

        reducer_service: Any = player.manager.allreduce.reducer_service
        reducer_service.mean = mean

    return cheat


def _forge(league: League, player: Player) -> None:
    """One quietly, and the other as hard as it can."""
    forging(-_FORGERY_SIZE if league.players.index(player) % 2 else -100)(league, player)


CHEATS: dict[str, Cheat] = {
    "NaN": not_a_number,
    "a hundredfold scale": changing_values(lambda values: 100 * values),
    "a flipped sign": changing_values(torch.neg),
    "noise": changing_values(_noise),
    "zeros": changing_values(torch.zeros_like),
    "an inflated count": inflate,
    "copying a neighbour": copy,
    "replaying an old update": replay,
    "the wrong data": use_wrong_data,
    "a forging reducer": _forge,
}
