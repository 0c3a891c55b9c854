"""The RGB grid. A colour's token is its index in base `levels`, with red the most significant digit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def get_colour_grid(levels: int) -> Array:
    """Return each colour's channel levels [colour, 3], from 0 to `levels` - 1."""
    return np.indices((levels,) * 3).reshape(3, -1).T


def get_hex_codes(levels: int) -> list[str]:
    """Return each colour's code, as `#rgb`."""
    digits = np.rint(get_colour_grid(levels) * 15 / (levels - 1)).astype(int)
    return [f"#{r:x}{g:x}{b:x}" for r, g, b in digits]


def convert_to_hsv(rgb: Array) -> tuple[Array, Array, Array]:
    """Return the hue (in turns; 0 for a grey), saturation and value of `rgb` [..., 3]."""
    r, g, b = np.moveaxis(rgb, -1, 0)
    value = rgb.max(-1)
    chroma = np.ptp(rgb, axis=-1)
    divisor = np.where(chroma > 0, chroma, 1)
    sextant = np.select([r == value, g == value], [(g - b) / divisor, 2 + (b - r) / divisor], 4 + (r - g) / divisor)
    return sextant / 6 % 1, chroma / np.where(value > 0, value, 1), value


def convert_to_rgb(hue: Array, saturation: Array, value: Array) -> Array:
    """Return the channels [..., 3]; the inverse of `convert_to_hsv`."""
    sextant = (np.array([5, 3, 1]) + 6 * hue[..., None]) % 6
    return value[..., None] * (1 - saturation[..., None] * np.minimum(sextant, 4 - sextant).clip(0, 1))


def compute_level_probabilities(channel: Any, level: Any) -> Any:
    """Return the probability that a real-valued `channel` rounds to `level`. Accepts NumPy arrays or tensors."""
    return (1 - abs(channel - level)).clip(0, 1)


def compute_rounding_distribution(result: Array, level_range: Array) -> Array:
    """Return the distribution [..., colour] of `result` [..., 3] after stochastic rounding to `level_range`."""
    p = compute_level_probabilities(result[..., None], level_range)
    joint = p[..., 0, :, None, None] * p[..., 1, None, :, None] * p[..., 2, None, None, :]
    return joint.reshape(*result.shape[:-1], len(level_range) ** 3)
