"""What a method of removal uses: retain lines and training steps."""

import math

from sca.cache import registry
from sca.settings.experiment import Condition, Experiment

OBJECTIVES_WITHOUT_RETAIN_LINES = ("filter", "routing", "expand-route-ablate")


def _count_repair_steps(experiment: Experiment, condition: Condition) -> int:
    removal = registry.resolve_removal(experiment, condition)
    return int(removal[1].get("steps", 0)) if removal and removal[0].built_in else 0


def uses_retain_lines(experiment: Experiment, condition: Condition) -> bool:
    """Return whether any stage of the method reads the retain labels. A plugin's objective is assumed to."""
    objective = condition.recipe.objective
    removal = registry.resolve_removal(experiment, condition)
    distillation = registry.resolve_distillation(experiment, condition)
    if objective and objective[0] not in OBJECTIVES_WITHOUT_RETAIN_LINES:
        return True
    if removal and len(set(removal[0].inputs) - {"adapter"}) > 1:  # it takes the labelled lines, besides the model
        return True
    has_probe = distillation is not None and distillation.pseudo_labels == "probe"
    return has_probe or _count_repair_steps(experiment, condition) > 0


def compute_relative_steps(experiment: Experiment, condition: Condition) -> float:
    """Return the training steps of a method, with any parent, repair and student, as a multiple of its control's."""
    step_count = experiment.count_steps(condition.name) + _count_repair_steps(experiment, condition)
    if distillation := registry.resolve_distillation(experiment, condition):
        step_count += distillation.scale_training(experiment.recipe.training).total_steps
    return step_count / experiment.count_steps(condition.control) if condition.control else math.nan
