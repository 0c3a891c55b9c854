"""Gradient routing in the residual stream (Cloud et al., 2024, arXiv 2410.04332)."""

import torch
from torch import Tensor

from sca.benchmark.step import Step
from sca.settings.components import objective
from sca.settings.fields import Roles, Slices, resolve_slices


@objective("routing")
def compute_routed_loss(step: Step, *, slices: Slices = "middle", roles: Roles = ()) -> Tensor:
    """Return the task loss, with the gradient at forget lines' `roles` passing through `slices` along e₁ alone."""
    routed_slices = resolve_slices(slices, step.shape.blocks)
    forget = step.lines.forget & step.select_tokens(step.lines, roles)
    is_axis = torch.arange(step.shape.width, device=forget.device) == 0
    gradient_mask = is_axis | ~forget[..., None]  # [row, token, D]

    def mask_gradient(slice_index: int, states: Tensor) -> Tensor:
        if slice_index not in routed_slices:
            return states
        return torch.where(gradient_mask, states, states.detach())

    return step.loss(step.lines, visit=mask_gradient)
