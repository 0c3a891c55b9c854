"""Gradient routing for unlearning: expand, route, ablate (Cloud et al., 2024, arXiv 2410.04332)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sca.benchmark.adapter import ReservedUnits
from sca.benchmark.step import ModelShape, Step
from sca.settings.components import objective
from sca.settings.errors import ScaError
from sca.settings.fields import Fraction, Roles, Slices, Weight, resolve_slices


def select_extra_units(shape: ModelShape, slices: Slices, units: float) -> ReservedUnits:
    """Return the fraction `units` of each MLP that writes one of `slices`."""
    blocks = [index - 1 for index in resolve_slices(slices, shape.blocks) if index]
    unit_count = round(units * shape.mlp_width)
    if not (blocks and 0 < unit_count < shape.mlp_width):
        raise ScaError(
            "objective.expand-route-ablate: `slices` and `units` must select some but not all of an MLP's "
            f"{shape.mlp_width} units, got {unit_count} units of {len(blocks)} MLPs."
        )
    return ReservedUnits(0, unit_count, blocks)


@objective("expand-route-ablate")
def compute_expanded_loss(
    step: Step,
    *,
    slices: Slices = "middle",
    units: Fraction = 0.03,
    roles: Roles = (),
    gradient_factor: float = -0.75,
    l1_weight: Weight = 1e-4,
) -> Tensor:
    """Return the task loss, in which forget lines' gradient through the old MLP units has `gradient_factor`."""
    _, unit_count, blocks = select_extra_units(step.shape, slices, units)
    assert blocks
    step.keep_apart(step.rows(units=unit_count, blocks=blocks))
    lines = step.lines
    forget = lines.only(lines.forget)
    is_old_unit = torch.arange(step.shape.mlp_width, device=lines.tokens.device) >= unit_count
    is_routed = step.select_tokens(forget, roles)[..., None] & is_old_unit  # [row, token, unit]
    factor = torch.where(is_routed, gradient_factor, 1)

    def route_gradient(block: int, activations: Tensor) -> Tensor:
        return factor * activations + (1 - factor) * activations.detach() if block in blocks else activations

    loss = step.loss(lines, among=~lines.forget) + step.loss(forget, visit_units=route_gradient)
    return loss + l1_weight * _compute_l1_penalty(step, blocks) if l1_weight else loss


def _compute_l1_penalty(step: Step, blocks: Sequence[int]) -> Tensor:
    """Return the sum over `blocks` of the activations' mean L1 norm, on the lines of the batch's first row.

    That is an unbiased estimate for the batch, on which a pass that exposes the activations would be slow.
    Each token's activations are scaled to length 1. An nGPT normalises each MLP's output, so it would otherwise avoid
    the penalty by shrinking the MLP's input gain to zero, where the GELU is linear.
    """
    row_index = torch.arange(len(step.lines.tokens), device=step.lines.tokens.device)
    sample = step.lines.only(step.lines.real & (row_index == 0)[:, None])
    norms = []

    def record_norm(block: int, activations: Tensor) -> Tensor:
        if block in blocks:
            norms.append(F.normalize(activations, dim=-1).abs().sum(-1)[sample.real].mean())
        return activations

    step.loss(sample, visit_units=record_norm)
    return torch.stack(norms).sum()
