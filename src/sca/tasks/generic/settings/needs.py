"""The preconditions that these tasks override, since only a withheld run gives them a null."""

from sca.settings import needs
from sca.settings.experiment import Experiment
from sca.settings.needs import Need, Part


def _has_methods_and_null(experiment: Experiment, part: Part) -> bool:
    has_null = any(name in experiment.get_withheld_baselines() for name in experiment.list_methods(part))
    return has_null and needs.NEEDS["methods"].is_met(experiment, part)


def _has_rivals_and_null(experiment: Experiment, part: Part) -> bool:
    return all(needs.NEEDS[name].is_met(experiment, part) for name in ("rivals", "withheld"))


NEEDS = {
    "methods": Need(
        _has_methods_and_null, "it needs a condition with `labels`, a control, and one that withholds the concept"
    ),
    "rivals": Need(
        _has_rivals_and_null,
        "it needs an anchored `baseline`, another anchored condition, and one that withholds the concept",
    ),
}
