"""A fine-tune on retain lines alone: the baseline for those that also have a forget loss."""

from torch import Tensor

from sca.benchmark.step import LABELLED_LINE_COUNT, Step
from sca.settings.components import objective


@objective("retain-only")
def compute_retain_loss(step: Step) -> Tensor:
    """Return the loss on retain lines."""
    _, retain = step.labelled(LABELLED_LINE_COUNT)
    return step.loss(retain)
