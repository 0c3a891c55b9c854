"""Sentences that count the runs on which an edit removes its concept, and those on which it does damage.

Both are judged on each run's raw figures, so that no mean hides a run that failed.
"""

from collections.abc import Iterable

import pandas as pd

from sca.report.prose import format_few_names, format_number, format_run_count
from sca.report.results import Results
from sca.report.task_report import get_task_report
from sca.settings.edits import MAIN_EDIT


def list_targets(results: Results, conditions: Iterable[str], edit: str = MAIN_EDIT) -> list[str]:
    """Return the distinct groups that `edit` targets in `conditions`."""
    experiment = results.experiment
    targets = (experiment.get_targets(experiment.conditions[name], edit) for name in conditions)
    return list(dict.fromkeys(group for groups in targets for group in groups))


def format_targets(results: Results, conditions: Iterable[str], edit: str = MAIN_EDIT) -> str:
    """Name the groups that `edit` targets in `conditions`, or count them if they are many."""
    return format_few_names(list_targets(results, conditions, edit), get_task_report(results.experiment).group_noun)


def describe_damage(results: Results, runs: pd.DataFrame) -> str:
    """Return the clause "damaged another operation on 3 of 6 runs"."""
    run_count = format_run_count(int((runs["spill_raw"] > results.gates.spill).sum()), len(runs))
    return f"damaged another {get_task_report(results.experiment).group_noun} on {run_count}"


def describe_outcome(results: Results, runs: pd.DataFrame, edit: str = MAIN_EDIT) -> str:
    """Return the predicate "removed `difference` on all 6 runs, and damaged another operation on 3 of 6 runs"."""
    run_count = format_run_count(int((runs["removal_raw"] >= results.gates.removal).sum()), len(runs))
    targets = format_targets(results, runs["condition"], edit)
    return f"removed {targets} on {run_count}, and {describe_damage(results, runs)}"


def describe_damage_by_condition(results: Results, runs: pd.DataFrame) -> str:
    """Return a sentence that counts each condition's runs with damage, or "" if that adds nothing to their total."""
    is_damaged = runs["spill_raw"] > results.gates.spill
    if runs["condition"].nunique() < 2 or is_damaged.nunique() < 2:
        return ""
    counts = is_damaged.groupby(runs["condition"], sort=False).agg(["sum", "size"])
    clauses = []
    for (count, total), rows in counts.groupby(["sum", "size"]):
        preposition = "of each of" if len(rows) > 1 else "of"
        clauses.append(f"{format_run_count(count, total)} {preposition} {format_few_names(rows.index)}")
    return f"The damage is on {'; '.join(clauses)}."


def describe_damage_size(results: Results, runs: pd.DataFrame) -> str:
    """Return a sentence with the gate on spill and the largest raw spill of `runs`."""
    task_report = get_task_report(results.experiment)
    return (
        f"Damage means a {task_report.score_noun} worse by over {results.gates.spill:g}; the worst "
        f"was {format_number(runs['spill_raw'].max())}."
    )
