"""Gradient difference, a standard baseline of unlearning."""

from torch import Tensor

from sca.benchmark.step import LABELLED_LINE_COUNT, Step
from sca.settings.components import objective
from sca.settings.fields import Roles, Weight


@objective("gradient-difference")
def compute_gradient_difference_loss(step: Step, *, forget_weight: Weight = 1.0, roles: Roles = ()) -> Tensor:
    """Return the loss on retain lines, minus `forget_weight` times the loss at the forget lines' `roles`."""
    forget, retain = step.labelled(LABELLED_LINE_COUNT)
    return step.loss(retain) - forget_weight * step.loss(forget, among=step.select_tokens(forget, roles))
