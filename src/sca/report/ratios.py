"""Ratios that are NaN when the denominator is near zero."""

from typing import Any

import numpy as np

NEAR_ZERO = 0.02  # the smallest denominator, in units of score or distance


def compute_ratio(numerator: Any, denominator: Any) -> Any:
    """Return `numerator` / `denominator`, or NaN where `denominator` is below `NEAR_ZERO`."""
    return numerator / np.where(np.asarray(denominator) >= NEAR_ZERO, denominator, np.nan)
