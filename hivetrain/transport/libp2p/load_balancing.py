"""Splits the reduce work by bandwidth."""

import functools
import warnings

from hivemind.averaging.load_balancing import hagenbach_bishoff, load_balance_peers

from hivetrain.protocol.limits import UNSTATED_BANDWIDTH

# Claimed bandwidths are clamped to this range in Mbit/s, since extremes harm the solver's arithmetic.
_SLOWEST, _FASTEST = 0.1, 1e5
# The solver takes seconds for a hundred peers, and with many its answer is nearly proportional to bandwidth anyway.
_MOST_PEERS_SOLVED = 24


@functools.lru_cache(maxsize=64)
def split_by_bandwidth(parts: int, bandwidths: tuple[float | None, ...]) -> tuple[int, ...]:
    """Each peer's number of parts. A bandwidth of 0 gets none; None stands for a good home link."""
    bounded = [
        UNSTATED_BANDWIDTH if value is None else value and min(max(value, _SLOWEST), _FASTEST) for value in bandwidths
    ]
    # With equal links, or two peers, the traffic is the same for every split; an even one shares the arithmetic.
    if len(bounded) <= 2 or len({value for value in bounded if value}) <= 1:
        return tuple(hagenbach_bishoff(parts, [float(value > 0) for value in bounded]))
    if len(bounded) > _MOST_PEERS_SOLVED:
        return tuple(hagenbach_bishoff(parts, bounded))
    with warnings.catch_warnings():
        # hivemind asks SciPy for a solver that SciPy has deprecated.
        warnings.simplefilter("ignore")
        return load_balance_peers(parts, bounded)
