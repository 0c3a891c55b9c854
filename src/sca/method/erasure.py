"""Linear erasure of a binary concept from a trained model's states: the difference of means, and LEACE."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sca.method.moments import RunningMoments


class Eraser(NamedTuple):
    """The map from a state h to h − ((h − centre)·reads)·writes. Each field is [D].

    The fitting functions put `centre` at the mean of the other class, so that only the concept's mean moves.
    """

    reads: Tensor
    writes: Tensor
    centre: Tensor


FitFunction = Callable[[RunningMoments], Eraser]


def fit_mean_difference(moments: RunningMoments) -> Eraser:
    """Return the orthogonal projection along the difference of the two class means."""
    direction = F.normalize(moments.mean_difference, dim=0)
    return Eraser(direction, direction, moments.class_means[0])


def fit_leace(moments: RunningMoments) -> Eraser:
    """Return the least-squares concept eraser (Belrose et al., 2023, arXiv 2306.03819).

    For a binary concept the cross-covariance is a multiple of the mean difference d, so the eraser has rank 1:
    h − d·(Σ⁻¹d)ᵀ(h − centre) / (dᵀΣ⁻¹d). The paper's centre is the mean of both classes, which with balanced
    classes would move every other state halfway towards the concept.
    """
    difference = moments.mean_difference
    centre = moments.class_means[0]
    if not difference.any():
        return Eraser(difference, difference, centre)
    discriminant = torch.linalg.solve(moments.estimate_covariance(), difference)
    return Eraser(discriminant / (discriminant @ difference), difference, centre)


def fit_sequentially[Site](
    fit: FitFunction, sites: Iterable[Site], compute_moments: Callable[[Site, dict[Site, Eraser]], RunningMoments]
) -> dict[Site, Eraser]:
    """Return a float32 eraser for each of `sites`, fitted to the states that the erasers before it leave.

    `compute_moments(site, erasers)` returns the moments of the states at `site` with `erasers` applied at dose 1.
    """
    erasers: dict[Site, Eraser] = {}
    for site in sites:
        eraser = fit(compute_moments(site, erasers))
        erasers[site] = Eraser(*(vector.float() for vector in eraser))
    return erasers
