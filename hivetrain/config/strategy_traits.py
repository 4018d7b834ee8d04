"""What each strategy does, stated without torch so that the settings and the protocol can ask."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StrategyTraits:
    """The rest of hivetrain asks these questions about a strategy, and never tests its name."""

    # The strategy settings that it uses. The founder is warned about any other that is not at its default.
    reads: frozenset[str]
    # Peers step their own optimizers and send their progress, instead of sending gradients.
    steps_locally: bool = False
    # Every round but a dense one covers only some of the values. Setting `fragments` has that effect too.
    takes_turns: bool = False
    # Most shared weights are many rounds old, so a joiner must start from a live trainer's own weights.
    has_stale_shared_weights: bool = False
    # Each peer chooses which positions to send, and a position is averaged over the peers that sent it.
    is_sparse: bool = False
    # The outer step's defaults follow the run's length, as tuned for DiLoCo. Otherwise they give the plain mean.
    tunes_outer_step: bool = False
    # If its own codec cannot send every value, a dense round is encoded as in a run with these settings.
    dense_round_settings: Mapping[str, Any] = field(default_factory=dict)


_OUTER_STEP = frozenset({"outer_optimizer", "outer_learning_rate", "outer_momentum"})

# Each name has the class that implements it, and its traits.
BUILT_IN_STRATEGIES = {
    "gradients": ("hivetrain.strategies.gradients:MeanGradient", StrategyTraits(reads=frozenset({"compression"}))),
    "diloco": (
        "hivetrain.strategies.outer:LocalSteps",
        StrategyTraits(
            reads=_OUTER_STEP | {"compression", "local_batch_size", "fragments"},
            steps_locally=True,
            tunes_outer_step=True,
        ),
    ),
    "sparse": (
        "hivetrain.strategies.sparse:SparseSteps",
        StrategyTraits(
            reads=_OUTER_STEP | {"local_batch_size", "top_k", "error_decay", "error_lookahead"},
            steps_locally=True,
            is_sparse=True,
            dense_round_settings={"strategy": "diloco", "fragments": 1, "compression": "int8"},
        ),
    ),
    "slices": (
        "hivetrain.strategies.slices:RandomSlices",
        StrategyTraits(
            reads=frozenset({"compression", "local_batch_size", "slice_fraction", "dense_interval"}),
            steps_locally=True,
            takes_turns=True,
            has_stale_shared_weights=True,
        ),
    ),
}
