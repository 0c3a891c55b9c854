"""Negative preference optimisation (Zhang et al., 2024, arXiv 2404.05868)."""

import torch.nn.functional as F
from torch import Tensor

from sca.benchmark.step import LABELLED_LINE_COUNT, Step
from sca.settings.components import objective
from sca.settings.fields import Positive, Roles, Weight


@objective("npo")
def compute_npo_loss(step: Step, *, beta: Positive = 0.1, forget_weight: Weight = 1.0, roles: Roles = ()) -> Tensor:
    """Return the loss on retain lines, plus `forget_weight` times −(2/β)·log σ(−β·log(p/p_frozen)) on forget lines.

    That term is divided by the token count, so as β approaches 0 its gradient is that of gradient difference.
    """
    forget, retain = step.labelled(LABELLED_LINE_COUNT)
    token_log_ratios = step.compute_token_losses(forget, frozen=True) - step.compute_token_losses(forget)
    log_ratios = (token_log_ratios * step.select_tokens(forget, roles)).sum(1)  # [line]
    line_losses = -2 / beta * F.logsigmoid(-beta * log_ratios)
    return step.loss(retain) + forget_weight * line_losses.sum() / forget.real.sum()
