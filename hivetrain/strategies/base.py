"""What every strategy offers a replica and its contributor, and what it needs of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch

from hivetrain.compression import BatchCoder, Codec, get_codec
from hivetrain.config.run import RunSettings
from hivetrain.config.strategy_traits import StrategyTraits
from hivetrain.protocol.commit import Head, Share, Update
from hivetrain.protocol.member import Seal
from hivetrain.protocol.ranges import Ranges
from hivetrain.strategies.layout import Layout, Shape
from hivetrain.strategies.pieces import Piece
from hivetrain.strategies.shards import Shards

Gradients = Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class MicroBatch:
    samples: int
    weight: float
    loss: float | None
    # The samples' indices in the run's data, if the leader dealt them.
    indices: Ranges | None = None
    # The number of padding tokens in the samples.
    padding: int = 0


class Accumulating(Protocol):
    """The weighted mean of some micro-batches' gradients."""

    touched: list[bool]

    def add(self, gradients: Gradients, fraction: float, first: bool) -> None:
        """Move the mean `fraction` of the way to `gradients`; the `first` of a round replaces it."""

    def encode(self, coder: BatchCoder) -> Iterator[memoryview]: ...

    def spare(self) -> torch.Tensor | None:
        """Its flat fp32 vector, if it has one. Others may use that while it holds no work."""


class GradientSource(Protocol):
    """Where a peer's gradients are: on its parameters, or spread over its ranks."""

    def take(self) -> Gradients | None:
        """Return the last micro-batch's gradients, or None if any is non-finite or too large to send."""

    def accumulator(self, on_host: bool) -> Accumulating: ...


class Learner(Protocol):
    """A model's trained parameters, and the optimizer that the caller gave."""

    # The fp32 weights that the optimizer steps. A model in lower precision computes with copies of them.
    masters: list[torch.Tensor]
    # The parameters that the model computes with, and on which gradients arrive.
    workings: list[torch.Tensor]
    # On a rank of a sharded peer, both lists hold only its rows of parameters with these shapes.
    shapes: list[Shape]
    shards: Shards
    optimizer: torch.optim.Optimizer
    gradients: GradientSource
    # The outer optimizer's state, by kind, with a tensor for each parameter. Every replica has the same.
    outer_state: dict[str, list[torch.Tensor]]

    def descend(self, gradients: Gradients) -> None:
        """One step of the optimizer, on fp32 gradients."""

    def refresh_model(self) -> None:
        """Copy the masters into the model. Call it after writing to them."""


class UnsendableError(Exception):
    """The work is not finite, or too large to travel."""


class Work(ABC):
    """What a training peer has computed for the next round.

    To *seal* the work is to encode it for a round, and start on the next. `add` and `encode` never run at once.
    """

    # For each parameter, whether it has had a gradient since the last seal.
    touched: list[bool]

    @abstractmethod
    def add(self, gradients: Gradients, batch: MicroBatch, held_weight: float, settings: RunSettings) -> None:
        """Add one micro-batch's finite gradients.

        `held_weight` is the weight of the micro-batches before it. If that is 0, they were sealed or are to be dropped.
        """

    @abstractmethod
    def encode(self, order: Seal, parts: Sequence[range], share: Share, settings: RunSettings) -> Iterator[memoryview]:
        """Seal the work, and yield each part's bytes. It may raise UnsendableError before the first part."""

    def has_progress(self, order: Seal) -> bool:
        """Whether that seal would have something to send, even with no new samples."""
        return False


class Passes(NamedTuple):
    """What a strategy's own work costs, in multiples of one optimizer step. `hivetrain plan` uses these.

    The last two are for each value that the round exchanges. The built-in strategies' were timed on one CPU thread.
    """

    # Adding one micro-batch to the work.
    add: float
    # Encoding the work for a round.
    seal: float
    # Applying the round's commit.
    apply: float


class Strategy(ABC):
    """One replica's side of a strategy.

    The class methods describe a round's bytes, for peers such as reducers that may have no replica.
    """

    traits: ClassVar[StrategyTraits]
    passes: ClassVar[Passes]

    # This is None on a peer that does not train.
    work: Work | None
    # The trained weights that every replica agrees on. They may be the masters, whose `data` a caller may replace.
    shared: list[torch.Tensor]
    # Shared weights with a larger norm than this count as having diverged.
    largest_norm = math.inf
    # The norm of the last step's mean gradient, if the run clips that.
    gradient_norm: float | None = None

    @abstractmethod
    def __init__(self, settings: RunSettings, learner: Learner, trains: bool) -> None:
        """`trains` is False on a peer that only follows the run, such as a coordinator."""

    @classmethod
    def codec(cls, settings: RunSettings) -> Codec:
        return get_codec(settings.compression)

    @classmethod
    def turn_values(cls, layout: Layout) -> int:
        """If rounds take turns, return the most values in a round that is not dense."""
        return -(-layout.total // layout.settings.fragments)

    @classmethod
    def pieces(cls, layout: Layout, parent: Head, dense: bool) -> Iterator[Piece]:
        """Choose the values that the step after `parent` exchanges. A dense round must cover them all."""
        if dense or not layout.settings.takes_turns:
            return layout.between(0, layout.total)
        start = parent.step % layout.settings.fragments * layout.turn_values
        return layout.between(start, start + layout.turn_values)

    @classmethod
    def weight_copies(cls, settings: RunSettings) -> int:
        """How many fp32 copies of the trained weights it keeps on a trainer. By default, one holds the gradients."""
        return 1

    def make_room(self, holds_work: bool = True) -> list[torch.Tensor]:
        """Find the memory that `apply` needs. Call it in the thread that freed the gradients, so as to reuse theirs.

        `holds_work` tells whether `work` has micro-batches that are not yet sealed and encoded.
        """
        return []

    @abstractmethod
    def apply(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], final: bool) -> None:
        """Take the committed step. After the `final` one, the model has the shared weights."""

    def load(self, shared: Sequence[torch.Tensor] | None, local: Sequence[torch.Tensor] | None) -> None:  # noqa: B027
        """Start afresh, after the masters were overwritten. They are the shared weights unless those are given.

        `local` is what another peer's `local_weights` gave.
        """

    @property
    def is_ahead(self) -> bool:
        """Whether `look_ahead` has moved the masters away from the shared weights."""
        return False

    def look_ahead(self, ahead: bool) -> None:  # noqa: B027
        """Say whether the next micro-batches will miss the step whose round is under way."""

    def local_weights(self) -> list[torch.Tensor] | None:
        """Return this peer's own weights, if a joiner should start from them and not from the shared ones."""
        return None
