"""The terms of `sca.method` with their gradients in closed form, on NumPy arrays.

α is small, so autograd's cost is that of calling some sixty operations, which is several percent of a small model's
step. The tests compare values and gradients with `sca.method`.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sca.method.terms import HINGE_SOFTNESS, MAX_TEMPERATURE

Array = NDArray[Any]


class PrecomputedLoss(torch.autograd.Function):
    """Attaches `value`, whose gradients with respect to `inputs` are `gradients`, to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, value: float, gradients: list[Array], *inputs: Tensor) -> Tensor:
        ctx.gradients = [(array, tensor.device) for array, tensor in zip(gradients, inputs, strict=True)]
        return inputs[-1].new_full((), value)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad_loss.item()
        return None, None, *(torch.from_numpy(array * scale).to(device) for array, device in ctx.gradients)


def compute_feature_gradient(gradient: Array, alpha: Array, inverse_norm: Array) -> Array:
    """Return the gradient [..., concept + 1] of `FeatureFunction`'s features, from the `gradient` of `alpha`."""
    component_gradient = gradient * inverse_norm
    squared_norm_gradient = (component_gradient * alpha).sum(-1, keepdims=True) * inverse_norm / -2
    return np.concatenate([component_gradient, squared_norm_gradient], -1)


def compute_repulsion(alpha: Array, mask: Array, weight: float) -> tuple[float, Array]:
    """Return the weighted repulsion of `alpha` [site, example, token, concept], summed over sites; and its gradient.

    `mask` is [example, token], and `alpha` must be finite where it is false.
    """
    token_weight = weight / max(int(np.count_nonzero(mask)), 1)
    half_gradient = alpha * (mask.astype(alpha.dtype) * token_weight)[..., None]
    return float(np.vdot(half_gradient, alpha)), 2 * half_gradient


def _compute_soft_minimum(x: Array, tau: float, mask: Array | None = None) -> tuple[Array, Array]:
    """Return the soft minimum of `x` along its last dimension, where `mask` is true; and its gradient."""
    tau = min(tau, MAX_TEMPERATURE)
    count = x.shape[-1]
    if mask is not None:
        x, count = np.where(mask, x, math.inf), mask.sum(-1)
    minimum = x.min(-1)
    weights = np.exp((minimum[..., None] - x) / tau)
    total = weights.sum(-1)
    return minimum - tau * np.log(total / count), weights / total[..., None]


def compute_pull(
    alphas: list[Array], masks: list[Array], cap: float | None, position_tau: float, site_tau: float
) -> tuple[float, list[Array]]:
    """Return the pull summed over examples, and its gradients. Each of `alphas` is [site, example, token].

    Each of `masks` is [example, token], with a true entry for every example.
    """
    site_pulls, gradients = [], []
    for alpha, mask in zip(alphas, masks, strict=True):
        miss, slope = 1 - alpha.astype(float), -1.0
        if cap is not None:
            excess = (cap - alpha.astype(float)) / HINGE_SOFTNESS
            miss, slope = np.logaddexp(0, excess) * (HINGE_SOFTNESS / cap), -1 / (1 + np.exp(-excess)) / cap
        pulls, token_weights = _compute_soft_minimum(miss, position_tau, mask)
        site_pulls.append(pulls)
        gradients.append(token_weights * slope)
    pulls, site_weights = _compute_soft_minimum(np.concatenate(site_pulls).T, site_tau)  # [example], [example, site]
    start = 0
    for gradient in gradients:
        gradient *= site_weights.T[start : start + len(gradient), :, None]
        start += len(gradient)
    return float(pulls.sum()), gradients
