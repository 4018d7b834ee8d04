"""Arrays as the API gives them."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def number(value: float) -> float | None:
    """Convert a value for JSON, which has no NaN. Whole numbers stay exact, and the rest keep six digits."""
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) and abs(value) < 2**63 else float(f"{value:.6g}")


def listed(values: Floats) -> list[float | None]:
    return [number(value) for value in values.tolist()]


def ratio(above: Floats, below: Floats) -> Floats:
    """NaN where there is nothing to divide by."""
    with np.errstate(all="ignore"):
        return np.where(below > 0, above / below, np.nan)
