"""Representation misdirection for unlearning (Li et al., 2024, arXiv 2403.03218)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sca.benchmark.step import LABELLED_LINE_COUNT, Step
from sca.settings.components import objective
from sca.settings.errors import ScaError
from sca.settings.fields import Roles, Slices, Weight, resolve_slices


def create_control_vector(width: int) -> Tensor:
    """Return a random unit vector [width]. One fixed seed suffices, since it is independent of every model."""
    return F.normalize(torch.randn(width, generator=torch.Generator().manual_seed(0)), dim=-1)


@objective("rmu")
def compute_rmu_loss(
    step: Step, *, slices: Slices = "middle", roles: Roles = (), retain_weight: Weight = 1.0
) -> Tensor:
    """Return the squared distance of forget states from the control vector, and of retain states from their start.

    The states are those at the last of `slices`, and the forget lines' are those at `roles`.
    Only the MLPs that write `slices` are updated.
    """
    slice_indices = resolve_slices(slices, step.shape.blocks)
    if 0 in slice_indices:
        raise ScaError(f"objective.rmu.slices: expected slices from 1 up, which an MLP writes, got {slices}.")
    mlp_mask = step.rows(units=step.shape.mlp_width, blocks=[index - 1 for index in slice_indices])
    forget, retain = step.labelled(LABELLED_LINE_COUNT)
    last_slice = slice_indices[-1]
    control_vector = create_control_vector(step.shape.width).to(forget.tokens.device)
    forget_error = step.states(forget, updates=mlp_mask)[last_slice] - control_vector
    retain_error = step.states(retain, updates=mlp_mask)[last_slice] - step.states(retain, frozen=True)[last_slice]
    forget_loss = forget_error.square().sum(-1)[step.select_tokens(forget, roles)].mean()
    retain_loss = retain_error.square().sum(-1)[retain.real].mean()
    # A weighted mean, so that a large weight does not push the loss past the threshold for divergence.
    return (forget_loss + retain_weight * retain_loss) / (1 + retain_weight)
