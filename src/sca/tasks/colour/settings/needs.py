"""The preconditions that only the colour task's sections and tables list in `needs`."""

from sca.settings.experiment import Experiment
from sca.settings.needs import Need, Part, get_section_conditions, require_any_condition


def _has_hsv_op(experiment: Experiment, part: Part) -> bool:
    return any(condition.recipe.task.hsv_ops for condition in experiment.conditions.values())


def _is_scored_on_baseline_holdout(experiment: Experiment, part: Part) -> bool:
    baseline = experiment.conditions[str(experiment.get_section(part).baseline)]
    candidate = get_section_conditions(experiment, part)[0]
    return baseline.get_holdout_identity() in map(candidate.get_holdout_identity, candidate.counts)


def _has_published_values(experiment: Experiment, part: Part) -> bool:
    task = experiment.recipe.task
    return bool(experiment.published) and (task.levels, task.op_noise, task.cube_noise) == (6, 0.3, 0.02)


NEEDS = {
    "edit-aware": require_any_condition(
        lambda condition: condition.recipe.edit_aware, "no condition sets anchor.edit_aware"
    ),
    "hsv": Need(_has_hsv_op, "the task has no HSV op"),
    "holdout": Need(
        _is_scored_on_baseline_holdout,
        "its two conditions are not scored on the same contexts; if only their example counts differ, give the "
        "candidate the baseline's in `also_score`",
    ),
    "published": Need(_has_published_values, "there are published values only for some experiments, on their own task"),
}
