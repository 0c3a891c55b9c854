"""Keyframe schedules for weights and temperatures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def keyframes(keyframes: Sequence[tuple[float, Any]], t: NDArray[Any]) -> NDArray[Any]:
    """Return the smootherstep interpolation of `keyframes` at times `t`. It is constant outside their range."""
    times, values = (np.array(column, float) for column in zip(*keyframes, strict=True))
    fractional_index = np.interp(t, times, np.arange(len(times)))
    start_index = fractional_index.astype(int)
    end_index = np.minimum(start_index + 1, len(times) - 1)
    u = (fractional_index % 1).reshape(-1, *[1] * (values.ndim - 1))  # the fractional position between the two
    start, end = values[start_index], values[end_index]
    interpolated: NDArray[Any] = start + (end - start) * u**3 * (10 - 15 * u + 6 * u**2)
    return interpolated
