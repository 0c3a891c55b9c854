"""The same-label filter: a reference for what the labels alone can do."""

from torch import Tensor

from sca.benchmark.step import Step
from sca.settings.components import objective


@objective("filter")
def compute_filtered_loss(step: Step) -> Tensor:
    """Return the task loss on every line but the forget lines."""
    return step.loss(step.lines, among=~step.lines.forget)
