"""Preconditions that a section or a table may list in `needs`. A task adds its own through `Task.needs`."""

from collections.abc import Callable
from typing import NamedTuple

from sca.settings.conditions import assign_controls
from sca.settings.experiment import Condition, Experiment
from sca.settings.report import SectionConfig

Part = str | SectionConfig


class Need(NamedTuple):
    """A predicate on an experiment and one of its sections, and the reason that a report gives if it is false."""

    is_met: Callable[[Experiment, Part], bool]
    reason: str


def get_section_conditions(experiment: Experiment, part: Part) -> list[Condition]:
    """Return the conditions that the section `part` covers."""
    return [experiment.conditions[name] for name in experiment.list_section_conditions(part)]


def require_any_condition(predicate: Callable[[Condition], object], reason: str) -> Need:
    """Return the need that `predicate` is true of some condition of the section."""
    return Need(lambda experiment, part: any(map(predicate, get_section_conditions(experiment, part))), reason)


def get_baselines(experiment: Experiment, part: Part) -> dict[str, str]:
    """Map each condition of the section `part` to the other one that it is compared with: by default, its control."""
    baseline = experiment.get_section(part).baseline
    names = experiment.list_section_conditions(part)
    if baseline in experiment.conditions:
        return {name: baseline for name in names if name != baseline}
    # A swept `baseline` is matched by its values, as a swept control is.
    conditions = assign_controls(experiment.conditions, baseline) if baseline else experiment.conditions
    return {name: control for name in names if (control := conditions[name].control) and control != name}


def _has_candidate(experiment: Experiment, part: Part) -> bool:
    section = experiment.get_section(part)
    has_one_condition = len(section.conditions) == len(experiment.list_section_conditions(part)) == 1
    return has_one_condition and section.baseline in experiment.conditions


def _has_rivals(experiment: Experiment, part: Part) -> bool:
    baseline_name = experiment.get_section(part).baseline
    if baseline_name not in experiment.anchored:
        return False
    baseline = experiment.conditions[baseline_name]
    others = [c for c in get_section_conditions(experiment, part) if c.recipe.anchor and c is not baseline]
    return any(other.get_holdout_identity() == baseline.get_holdout_identity() for other in others)


def _has_steering_edit(experiment: Experiment, part: Part) -> bool:
    conditions = get_section_conditions(experiment, part)
    return any(edit.kind != "remove" for condition in conditions for edit in experiment.get_edits(condition).values())


def _has_withheld_baseline(experiment: Experiment, part: Part) -> bool:
    anchored = set(experiment.anchored).intersection(experiment.list_section_conditions(part))
    return not anchored.isdisjoint(experiment.get_withheld_baselines())


def _has_several_control_seeds(experiment: Experiment, part: Part) -> bool:
    baselines = get_baselines(experiment, part).values() or experiment.controls
    seed_lists = (experiment.conditions[name].seeds for name in baselines)
    return any(sum(experiment.is_seed_compared(part, seed) for seed in seeds) > 1 for seeds in seed_lists)


def _has_method_with_control(experiment: Experiment, part: Part) -> bool:
    return any(experiment.conditions[name].control for name in experiment.list_methods(part))


NEEDS = {
    "anchor": require_any_condition(lambda condition: condition.recipe.anchor, "no condition in it is anchored"),
    "edit": Need(lambda experiment, _: bool(experiment.edits), "the experiment has no edit"),
    "steering": Need(_has_steering_edit, "no edit adds or swaps"),
    "control": require_any_condition(
        lambda condition: condition.control not in (None, condition.name),
        "no condition has a control that is scored on the same contexts",
    ),
    "baseline": Need(
        lambda experiment, part: bool(get_baselines(experiment, part)),
        "no condition has a control that is scored on the same contexts, or a `baseline`",
    ),
    "seeds": Need(_has_several_control_seeds, "one seed gives no interval, and the control has one"),
    "sweep": require_any_condition(lambda condition: condition.swept, "no setting is swept"),
    "snapshots": require_any_condition(
        lambda condition: condition.recipe.training.snapshot_steps, "no condition sets training.snapshots"
    ),
    "withheld": Need(
        _has_withheld_baseline,
        "no condition withholds the anchored op and is scored on the same contexts as an anchored one",
    ),
    "rivals": Need(
        _has_rivals, "it needs an anchored `baseline`, and another anchored condition scored on the same contexts"
    ),
    "methods": Need(
        _has_method_with_control, "no condition sets `labels` and has a control that is scored on the same contexts"
    ),
    "late": require_any_condition(
        lambda condition: condition.recipe.anchor and condition.parent, "no anchored condition starts from another"
    ),
    "candidate": Need(_has_candidate, "it needs a `baseline` and exactly one entry in `conditions`"),
}
