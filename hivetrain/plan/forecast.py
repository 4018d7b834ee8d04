"""A model of one round among identical peers: its bytes, its time, and a trainer's memory.

docs/performance.md compares it with real runs. Nothing here reads a clock, a file or a socket.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hivetrain.compression import Codec
from hivetrain.config.run import RunSettings
from hivetrain.protocol.partition import Partition
from hivetrain.strategies import codec_for, partition_for, strategy_class
from hivetrain.strategies.layout import Shape
from hivetrain.strategies.outer import LocalSteps
from hivetrain.strategies.placement import fits_on_card

# The seconds that a fused AdamW step takes for one value: on one core, and on a GPU that moves 500 GB/s.
CPU_VALUE_SECONDS, GPU_VALUE_SECONDS = 2e-9, 6e-11

# The share of a link that carries payload, from the `links` benchmark: headers, and flows that end unevenly.
_LINK_EFFICIENCY = 1 / 1.16
# What a peer's daemon and reducer get through on any link, from the `exchange` benchmark.
_MOST_BYTES_A_SECOND = 100e6
# Five messages each cross the network once: a count, the plan, a part, its mean and the commit.
_ROUND_TRIPS = 2.5
# The plan and the commit list every peer, and go to every peer. From `python -m simulator --scale`.
_LISTING_BYTES = 600
# Python, torch, transformers and the daemon, from the `corpus_memory` and `memory` benchmarks.
_RUNTIME_BYTES = 600_000_000
_TENSORS_GATHERED = 8
_SAMPLE_VALUES, _MOST_SAMPLED_PEERS = 16 * 4096, 32


@dataclass(frozen=True)
class Swarm:
    """The training peers, and the links between them."""

    peers: int
    upload_mbps: float
    download_mbps: float
    round_trip_seconds: float = 0.05
    # How many of the peers are in client mode, and so reduce nothing.
    clients: int = 0
    # The coordinator's link, in each direction. None if one of the training peers leads.
    coordinator_mbps: float | None = None
    # The cards over which each peer shards its model.
    cards: int = 1


@dataclass(frozen=True)
class Speed:
    """How fast one peer computes."""

    batch_size: int
    # A micro-batch's forward and backward pass.
    batch_seconds: float
    # The optimizer's step, for each trained value. Encoding and applying are reckoned in such steps.
    value_seconds: float = CPU_VALUE_SECONDS
    # What Muon's matrix products add to each of the optimizer's steps, on one card.
    muon_seconds: float = 0.0


class Traffic(NamedTuple):
    """Bytes in one round."""

    sent: int
    received: int


@dataclass(frozen=True)
class Round:
    # The traffic of a peer that reduces an even share, of one in client mode, and of the leader's work alone.
    member: Traffic
    client: Traffic
    leader: Traffic
    seconds: float
    # From the count that fills the round until its commit has arrived.
    exchange_seconds: float
    # The share of `seconds` that is spent on committed micro-batches and their local steps.
    computing: float
    # The samples from all peers. Peers finish whole micro-batches, so this may exceed the target.
    samples: float

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds


@dataclass(frozen=True)
class Memory:
    """A trainer's peak, in bytes. For a sharded peer, it is that of rank 0."""

    # Weights, gradients and the optimizer's state, as on one machine.
    model: int
    # The strategy's copies of the trained values.
    strategy: int
    activations: int
    # Encoded parts and the libraries, which are in RAM whatever the device.
    host: int
    # The share of `strategy` that moves to the host if a card is short of room.
    movable: int = 0
    steps_locally: bool = False

    @property
    def least_on_card(self) -> int:
        return self.model + self.strategy - self.movable + self.activations

    def on_card(self, card_bytes: int) -> int:
        """What a card of that size holds."""
        return self.least_on_card + self.movable * fits_on_card(
            self.model + self.strategy, card_bytes, self.steps_locally
        )

    @property
    def total(self) -> int:
        return self.model + self.strategy + self.activations + self.host


def forecast_round(
    settings: RunSettings, shapes: Sequence[Shape], swarm: Swarm, speed: Speed, dense: bool = False
) -> Round:
    """A round in the steady state. `shapes` are the trained parameters'; `dense` asks for one that covers them all."""
    whole = partition_for(settings, shapes)
    partition = whole.for_round(dense)
    exchange = _Exchange(settings, partition, swarm)
    passes, total = strategy_class(settings).passes, whole.for_round(dense=True).values
    sealing, applying = passes.seal * partition.values, passes.apply * partition.values
    if settings.takes_turns:
        # Picking values out costs no more than going through them all in their order, as a dense round does.
        sealing, applying = min(sealing, LocalSteps.passes.seal * total), min(applying, LocalSteps.passes.apply * total)
    step = speed.value_seconds / swarm.cards
    batch = speed.batch_seconds + passes.add * total * step
    muon, shared_step = speed.muon_seconds / swarm.cards, applying * step
    if settings.steps_locally:
        batch += muon / math.ceil((settings.local_batch_size or 1) / speed.batch_size)
    else:
        shared_step += muon
    is_alone = swarm.peers == 1 and swarm.coordinator_mbps is None
    latency = 0.0 if is_alone else swarm.round_trip_seconds
    pace = _Pace(batch, sealing * step, exchange.seconds() + _ROUND_TRIPS * latency, shared_step, latency)
    endings = []
    if settings.target_batch_size is not None:
        endings.append(_until_full(settings, pace, math.ceil(settings.round_samples / speed.batch_size), swarm.peers))
    if settings.window_seconds is not None:
        endings.append(_until_window_ends(settings, pace, settings.window_seconds))
    if not endings:
        raise ValueError("A round needs a target_batch_size or a window_seconds to end it.")
    seconds, batches = min(endings)
    return Round(
        member=exchange.traffic(1 / exchange.reducers if exchange.reducers else 0.0),
        client=exchange.traffic(0.0),
        leader=exchange.leader_traffic(),
        seconds=seconds,
        exchange_seconds=pace.seal + pace.exchange,
        computing=min(1.0, batches * (batch if settings.steps_locally else speed.batch_seconds) / seconds),
        samples=batches * speed.batch_size * swarm.peers,
    )


def trainer_memory(
    settings: RunSettings,
    shapes: Sequence[Shape],
    frozen_bytes: int = 0,
    optimizer: str = "adamw",
    activation_bytes: int = 0,
    cards: int = 1,
    muon_values: int = 0,
) -> Memory:
    """On each of a peer's `cards`, with nothing offloaded. `activation_bytes` are those of one card's micro-batch."""
    partition = partition_for(settings, shapes).for_round(dense=True)
    copies = strategy_class(settings).weight_copies(settings)
    movable = copies - (settings.steps_locally and settings.local_batch_size is not None)
    each = 4 * partition.values // cards
    # FSDP gathers the embeddings, the head and two layers at a time, which with their gradients is about this much.
    gathered = 4 * _TENSORS_GATHERED * max(map(math.prod, shapes)) if cards > 1 else 0
    return Memory(
        # Muon keeps one moment where AdamW keeps two.
        model=(frozen_bytes - 4 * muon_values) // cards + each * (3 if optimizer == "sgd" else 4) + gathered,
        strategy=each * copies,
        movable=each * movable,
        steps_locally=settings.steps_locally,
        activations=activation_bytes,
        # A trainer holds its own parts, the others' parts that it reduces, and the means.
        host=_RUNTIME_BYTES + 3 * partition.update_bytes,
    )


class _Exchange:
    """Each peer sends its parts to their reducers, and each reducer sends its means to everyone."""

    def __init__(self, settings: RunSettings, partition: Partition, swarm: Swarm) -> None:
        self._swarm = swarm
        self._listeners = swarm.peers + (swarm.coordinator_mbps is not None)
        self._listing = _LISTING_BYTES * swarm.peers * (self._listeners > 1)
        self._contribution, self._mean = _update_bytes(settings, partition.values, swarm.peers)
        # If no peer can reduce, the leader reduces everything.
        self.reducers = swarm.peers - swarm.clients
        dealt_to = max(1, self.reducers)
        part_values = partition.part_values(dealt_to, alone=self._listeners == 1)
        parts = math.ceil(partition.values / part_values)
        self._parts_each = math.ceil(parts / dealt_to)
        largest = min(1.0, self._parts_each * part_values / partition.values)
        smallest = 0.0 if swarm.clients or parts < dealt_to else parts // dealt_to / parts
        self._shares = (smallest, largest) if self.reducers else (0.0,)

    def _phases(self, share: float, trains: bool = True) -> list[tuple[float, float]]:
        """What a peer that reduces `share` of the values sends and receives: first contributions, then means."""
        others = self._swarm.peers - trains
        return [
            (self._contribution * (1 - share) * trains, self._contribution * share * others),
            (self._mean * share * (self._listeners - 1), self._mean * (1 - share)),
        ]

    def _leader_phases(self) -> list[tuple[float, float]]:
        return self._phases(float(not self.reducers), trains=False)

    def traffic(self, share: float) -> Traffic:
        sent, received = map(sum, zip(*self._phases(share), strict=True))
        return Traffic(round(sent), round(received) + self._listing)

    def leader_traffic(self) -> Traffic:
        sent, received = map(sum, zip(*self._leader_phases(), strict=True))
        return Traffic(round(sent) + self._listing * (self._listeners - 1), round(received))

    def seconds(self) -> float:
        """The transfer time: that of the busiest link, plus the time for which a reducer waits for its first part."""
        swarm = self._swarm
        links = [(self._phases(share), swarm.upload_mbps, swarm.download_mbps) for share in self._shares]
        if swarm.coordinator_mbps is not None:
            links.append((self._leader_phases(), swarm.coordinator_mbps, swarm.coordinator_mbps))
        # A row for each direction of each link, and a column for each phase.
        busy = [
            [_on_wire(phase[way], mbps) for phase in phases]
            for phases, *rates in links
            for way, mbps in enumerate(rates)
        ]
        together, in_turn = max(map(sum, busy)), sum(map(max, zip(*busy, strict=True)))
        listing = _on_wire(self._listing * (self._listeners - 1), swarm.coordinator_mbps or swarm.upload_mbps)
        return together + (in_turn - together) / self._parts_each + listing


def _on_wire(size: float, mbps: float) -> float:
    return size / min(mbps * 1e6 / 8 * _LINK_EFFICIENCY, _MOST_BYTES_A_SECOND)


def _update_bytes(settings: RunSettings, values: int, peers: int) -> tuple[float, float]:
    """Return the size of one contribution, and of the mean."""
    codec = codec_for(settings)
    if not settings.traits.is_sparse:
        size = codec.encoded_size(values)
        return size, size
    contribution, mean = _sparse_rates(codec, min(peers, _MOST_SAMPLED_PEERS))
    return contribution * values, mean * values


@functools.lru_cache(maxsize=32)
def _sparse_rates(codec: Codec, peers: int) -> tuple[float, float]:
    """Measure bytes per value by encoding noise. Real peers pick some of the same positions, so their mean is
    smaller.
    """
    noise = torch.randn(peers, _SAMPLE_VALUES, generator=torch.Generator().manual_seed(0), device="cpu")
    payloads = [codec.encode(row) for row in noise]
    mean = codec.mean(payloads, [1.0] * peers, _SAMPLE_VALUES)
    return payloads[0].nbytes / _SAMPLE_VALUES, mean.nbytes / _SAMPLE_VALUES


class _Pace(NamedTuple):
    """Seconds for each thing that a peer does or waits for."""

    batch: float
    seal: float
    exchange: float
    apply: float
    round_trip: float

    @property
    def back_to_back(self) -> float:
        """An exchange by the leader's clock, which does not wait for a count or for its commit to arrive."""
        return self.seal + self.exchange - self.round_trip


class _Ending(NamedTuple):
    seconds: float
    # Each peer's committed micro-batches.
    batches: float


def _until_full(settings: RunSettings, pace: _Pace, wanted: int, peers: int) -> _Ending:
    """A round that ends when the peers have `wanted` micro-batches between them."""
    wait = pace.seal + pace.exchange
    if peers == 1:
        # A peer that fills a round by itself has nothing in flight.
        working = wanted * pace.batch
        return _Ending(max(working, wait) + pace.apply if settings.overlaps else working + wait + pace.apply, wanted)
    if settings.has_quotas:
        # The trainers finish together, and nobody computes during the exchange.
        return _Ending(wanted / peers * pace.batch + wait + pace.apply, wanted / peers)
    # The micro-batch in flight at the plan either opens the next round or is dropped.
    dropped = int(settings.max_staleness == 0)
    # Peers go on until the plan reaches them, a round trip after the count that filled the round.
    overshoot = min(pace.round_trip / pace.batch, wanted - wanted / peers)
    if settings.overlaps or (wait < pace.batch and not dropped):
        # Nobody waits for a commit, so peers drift apart and finish their micro-batches at any moment.
        batches = max(1.0, wanted / peers + overshoot)
        working = (batches + dropped) * pace.batch + pace.seal + pace.apply
        # Where the exchange is the slower, each finishes one more after the leader has called the next round full.
        extra = min(1.0, max(0.0, pace.back_to_back - working) / pace.batch)
        return _Ending(max(working, pace.back_to_back), batches + extra)
    # Everyone sets off again at the commit, so micro-batches finish in waves, and the last hides some of the wait.
    waves = math.ceil(wanted / peers)
    return _Ending((waves - 1 + dropped) * pace.batch + max(pace.batch, wait) + pace.apply, waves + int(overshoot))


def _until_window_ends(settings: RunSettings, pace: _Pace, window: float) -> _Ending:
    # A window that ends with no work is followed by another.
    working = window * math.ceil((pace.batch + pace.apply) / window)
    if settings.overlaps:
        seconds = max(working, pace.back_to_back)
        return _Ending(seconds, max(1.0, (seconds - pace.seal - pace.apply) / pace.batch))
    # A peer starts no micro-batch that might outlast the window.
    return _Ending(working + pace.back_to_back, max(1, math.ceil((window - pace.apply) / pace.batch - 1.15)))
