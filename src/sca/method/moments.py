"""Running moments of states with a binary label: all that a difference of means or LEACE needs."""

import torch
from torch import Tensor

MIN_MEAN_DIFFERENCE = 1e-9  # a smaller norm is rounding error


class RunningMoments:
    """Sums in float64, which is ample for float32 states. Class 1 is the concept and class 0 is the rest."""

    def __init__(self, width: int) -> None:
        self.counts = torch.zeros(2, dtype=torch.float64)  # [class]
        self.sums = torch.zeros(2, width, dtype=torch.float64)  # [class, D]
        self.outer_product_sum = torch.zeros(width, width, dtype=torch.float64)  # [D, D]

    def update(self, states: Tensor, is_concept: Tensor) -> None:
        """Add `states` [n, D] with their boolean labels [n]."""
        states = states.double()
        membership = torch.stack([~is_concept, is_concept]).double()  # [class, n]
        self.counts += membership.sum(1)
        self.sums += membership @ states
        self.outer_product_sum += states.T @ states

    @property
    def mean(self) -> Tensor:
        """[D]: over both classes."""
        return self.sums.sum(0) / self.counts.sum()

    @property
    def class_means(self) -> Tensor:
        """[class, D]"""
        return self.sums / self.counts[:, None]

    @property
    def mean_difference(self) -> Tensor:
        """[D]: the concept's mean less that of the rest; exactly zero if they differ only by rounding."""
        rest_mean, concept_mean = self.class_means
        difference = concept_mean - rest_mean
        return difference * (difference.norm() > MIN_MEAN_DIFFERENCE)

    def estimate_covariance(self) -> Tensor:
        """[D, D]: the sample covariance, shrunk towards the isotropic matrix with the same trace.

        The intensity is the asymptotically optimal one of Bodnar, Gupta and Parolya (arXiv 1308.2608).
        It makes the estimate invertible even with fewer states than dimensions.
        """
        count = self.counts.sum()
        covariance = self.outer_product_sum / count - self.mean.outer(self.mean)
        trace = covariance.trace()
        isotropic = torch.eye(len(covariance), dtype=torch.float64) * trace / len(covariance)
        anisotropy = (covariance - isotropic).square().sum()
        intensity = (trace**2 / count / anisotropy).clamp(max=1)
        return torch.lerp(covariance, isotropic, intensity)
