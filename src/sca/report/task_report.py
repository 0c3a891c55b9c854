"""The task-specific content of a report.

The general analyses and the page read only the table `runs`, which each task declares, with one row per run:

- `condition`, `seed`;
- the task's `score_column`, and `net_<score_column>`: the score minus the control's at the same seed;
- `skill`: the score on a scale from 0 (untrained) to 1 (best possible);
- `diverged`, `step`, `device`, `backend`, `libraries`.

They also use these columns where present: `ceiling`, `margin`, `landing`, `removal`, `spill`, `removal_raw`,
`spill_raw`, and the booleans `rose`, `kept` and `selective`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from sca.report.prose import Writeup
from sca.settings.experiment import Experiment


def describe_default_scope(experiment: Experiment) -> Writeup:
    """Return the limitation that applies to every experiment."""
    return Writeup(leaves_open=["That the same holds in larger models."])


@dataclass(frozen=True)
class TaskReport:
    """What a task adds to the page and to the general analyses."""

    score_definition: str  # completes the sentence "The task score, <score_label>, is"
    group_noun: str = "group"  # the unabbreviated name of a group, for headlines
    score_noun: str = "task score"  # in a sentence that says that it is higher or lower
    # Further skill columns of `runs`, which are compared with `gates.risen`.
    extra_skill_columns: tuple[str, ...] = ()
    headings: Mapping[str, str] = field(default_factory=dict)  # by column name
    captions: Mapping[str, str] = field(default_factory=dict)  # by figure name; they replace the general ones
    terms: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # in the format of `glossary.TERMS`
    # Has the widgets of the task's sections, and optionally introduction.html, recipe.html and task.css.
    template_directory: Path | None = None
    # Returns how far the results generalise: its `finding` and `widget` open the page, and its points close it.
    describe_scope: Callable[[Experiment], Writeup] = describe_default_scope


def get_task_report(experiment: Experiment) -> TaskReport:
    """Return the `REPORT` of the module that the task of `experiment` names as its `report_module`."""
    report: TaskReport = import_module(experiment.task.report_module).REPORT
    return report
