"""The two terms that anchor a concept to an axis.

    loss = task + pull weight · mean over labelled examples of pull(miss(α)) + Σ slices repel weight · repulsion(α)

The pull aligns some state of each labelled example with the axis. The repulsion makes every state orthogonal to it.
Their sum is lowest when the axis encodes the feature that distinguishes the labelled examples.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

HINGE_SOFTNESS = 0.05  # the width of the hinge at the cap
MAX_TEMPERATURE = 1e9  # replaces τ = ∞: the soft minimum then equals the mean to float32 precision


def alignment(h: Tensor, axes: Tensor) -> Tensor:
    """Return α [..., concept]: the cosine of states h [..., D] with each of the unit vectors `axes` [concept, D]."""
    return F.normalize(h, dim=-1) @ axes.T


def miss(alpha: Tensor, cap: Tensor | float | None = None) -> Tensor:
    """Return 1 − α; or with a `cap` c, the soft hinge (0.05/c)·softplus((c − α)/0.05)."""
    if cap is None:
        return 1 - alpha
    return F.softplus(cap - alpha, beta=1 / HINGE_SOFTNESS) / cap


def _expm1(z: Tensor) -> Tensor:
    """Return expm1(z). On a CPU, torch.compile lowers that to exp(z) − 1, which rounds to 0 at a high τ."""
    if torch.compiler.is_compiling():
        return torch.where(z.abs() < 0.01, z + z * z / 2 + z * z * z / 6, torch.expm1(z))
    return torch.expm1(z)


def soft_minimum(x: Tensor, tau: Tensor | float, among: Tensor | None = None) -> Tensor:
    """Return −τ·log(mean(exp(−x/τ))) over the last dimension, or over its entries where `among` is true.

    A small τ gives the minimum, and τ = ∞ the mean. Shifting by the minimum and using expm1 and log1p
    keeps both limits accurate.
    """
    if among is None:
        among = torch.ones_like(x, dtype=torch.bool)
    inverse_tau = (1 / tau).to(x.dtype) if isinstance(tau, Tensor) else 1 / min(tau, MAX_TEMPERATURE)
    minimum = torch.where(among, x.detach(), 1e4).amin(-1, keepdim=True)
    count = among.sum(-1, keepdim=True).clamp(min=1)
    excess = _expm1((x - minimum) * (among * -inverse_tau)).sum(-1, keepdim=True) / count
    return (minimum - torch.log1p(excess) / inverse_tau).squeeze(-1)


def pull(
    misses: Tensor,
    position_tau: Tensor | float = 0.1,
    slice_tau: Tensor | float = math.inf,
    positions: Tensor | None = None,
    slices: Tensor | None = None,
) -> Tensor:
    """Return the soft minimum [example] of `misses` [example, slice, position] over positions, then over slices.

    The model therefore chooses where to encode the concept. `positions` [example, position] and `slices`
    [example, slice] are boolean masks. A temperature is a number, or a finite tensor [example].
    """
    if isinstance(position_tau, Tensor):
        position_tau = position_tau[:, None, None]
    if isinstance(slice_tau, Tensor):
        slice_tau = slice_tau[:, None]
    if positions is not None:
        positions = positions[:, None]
    slice_minima = soft_minimum(misses, position_tau, positions)  # [example, slice]
    return soft_minimum(slice_minima, slice_tau, slices)


def repulsion(alpha: Tensor, positions: Tensor | None = None) -> Tensor:
    """Return the mean [..., slice] of α² over examples and positions, summed over the concepts' axes.

    `alpha` is [..., example, slice, concept, position], and `positions` [..., example, position] is a boolean mask.
    """
    squares = (alpha * alpha).sum(-2)  # [..., example, slice, position]
    if positions is None:
        return squares.mean((-3, -1))
    mask = positions.unsqueeze(-2)
    return (squares * mask).sum((-3, -1)) / mask.sum((-3, -1)).clamp(min=1)
