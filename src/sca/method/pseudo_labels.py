"""Pseudo-labels for edit-aware training: the examples that the axis classifies as the concept's.

The edited model is trained on the others. So it learns the data without the concept, from no more labels than the
pull has. Every argument is [..., example] unless its shape is given. An example's `mean_alignment` is its mean α over
tokens and slices, and only `valid` examples count.
"""

import torch
from torch import Tensor

MEAN_DECAY = 0.97  # of the running mean, per labelled example


def update_labelled_sums(labelled_sums: Tensor, mean_alignment: Tensor, labelled: Tensor) -> Tensor:
    """Return the updated numerator and denominator [..., 2] of labelled examples' mean alignment. Start from zeros."""
    count = labelled.sum(-1, keepdim=True)
    batch_mean = (mean_alignment * labelled).sum(-1, keepdim=True) / count.clamp(min=1)
    batch_sums = torch.cat([batch_mean, torch.ones_like(batch_mean)], -1)
    return labelled_sums + (1 - MEAN_DECAY**count) * (batch_sums - labelled_sums)


def assign_pseudo_labels(
    mean_alignment: Tensor, labelled: Tensor, valid: Tensor, labelled_sums: Tensor, threshold: Tensor | float = 0.5
) -> Tensor:
    """Return whether each example is pseudo-positive: `labelled`, or with a `mean_alignment` above `threshold`.

    `threshold` interpolates from the batch's median to the labelled examples' running mean. The median represents
    the other examples, so the concept must be under half of the data. Until a label has been seen, all are positive.
    """
    median = torch.where(valid, mean_alignment, torch.nan).nanmedian(-1, keepdim=True).values
    labelled_mean = labelled_sums[..., :1] / labelled_sums[..., 1:]
    is_negative = mean_alignment <= median + threshold * (labelled_mean - median)  # false for NaN
    return labelled | ~is_negative
