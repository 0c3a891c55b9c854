"""Selective gradient masking (Anthropic, 2025; safety-research/selective-gradient-masking)."""

from torch import Tensor

from sca.benchmark.step import ModelShape, Step
from sca.settings.components import objective
from sca.settings.errors import ScaError
from sca.settings.fields import Fraction, HeadCount, Weight


def count_reserved(shape: ModelShape, heads: int, units: float) -> tuple[int, int]:
    """Return the numbers of heads and MLP units of each block that are reserved. `units` is a fraction."""
    head_count = shape.width // shape.head_width
    unit_count = round(units * shape.mlp_width)
    if heads >= head_count or unit_count >= shape.mlp_width:
        raise ScaError(
            f"objective.sgtm: `heads` and `units` must reserve fewer than a block's {head_count} heads and "
            f"{shape.mlp_width} MLP units, got {heads} and {unit_count}."
        )
    return heads, unit_count


@objective("sgtm")
def compute_sgtm_loss(
    step: Step,
    *,
    heads: HeadCount = 1,
    units: Fraction = 0.125,
    forget_weight: Weight = 1.0,
    retain_weight: Weight = 1.0,
) -> Tensor:
    """Return the task loss, in which forget lines update only the reserved units and retain lines run without them."""
    reserved_mask = step.rows(*count_reserved(step.shape, heads, units))
    step.keep_apart(reserved_mask)
    lines = step.lines
    unlabelled_loss = step.loss(lines, among=~(lines.forget | lines.retain))
    forget_loss = step.loss(lines.only(lines.forget), updates=reserved_mask)
    retain_loss = step.loss(lines.only(lines.retain), off=reserved_mask)
    return unlabelled_loss + forget_weight * forget_loss + retain_weight * retain_loss
