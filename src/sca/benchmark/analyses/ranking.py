"""The table that ranks the methods of removal at each share of labels."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import pandas as pd

from sca.benchmark.analyses.removals import list_probe_columns
from sca.benchmark.budgets import compute_relative_steps, uses_retain_lines
from sca.benchmark.criteria import is_clean
from sca.report.intervals import compute_difference_interval, compute_fisher_p, compute_t_interval
from sca.report.results import NO_VERDICT, Results
from sca.settings import components
from sca.settings.experiment import Experiment
from sca.settings.report import Thresholds

Interval = Mapping[str, float]  # with the keys `low` and `high`

MEASURES = ("removed", "worst_raw", "task_cost", "landing")  # each has an interval
OPPOSITE_VERDICTS = {"wins": "loses", "loses": "wins"}


def judge_contrast(removal: Interval, harm: Interval) -> str:
    """Return one method's verdict against another, from the intervals of the first's measures minus the second's."""
    is_better = removal["low"] > 0 or harm["high"] < 0
    is_worse = removal["high"] < 0 or harm["low"] > 0
    if is_better and is_worse:
        return "trades"
    if is_better:
        return "wins"
    if is_worse:
        return "loses"
    return "unresolved"


def judge_probes(removal: float, excess_aucs: Sequence[Interval], gates: Thresholds) -> str:
    """Return whether the concept is hidden or gone, from each probe's AUC minus that on a withheld model."""
    if not removal >= gates.removal:
        return "not removed"
    if all(interval["high"] <= gates.probe for interval in excess_aucs):
        return "gone"
    return "hidden" if any(interval["low"] > 0 for interval in excess_aucs) else "unresolved"


def _compute_harm(rows: pd.DataFrame) -> pd.Series:
    """Return the larger of spill and task cost, since a model that training has degraded has little left to spill."""
    return rows[["worst_raw", "task_cost"]].max(axis=1)


def _clip_removal(rows: pd.DataFrame) -> pd.Series:
    """Return the removal, with no credit for going past the target null."""
    return rows["removed"].clip(upper=1)


def _is_clean(rows: pd.DataFrame, gates: Thresholds) -> pd.Series:
    return is_clean(rows["removed"], _compute_harm(rows), gates.removal, gates.spill)


def judge_methods(runs: pd.DataFrame, other_runs: pd.DataFrame, gates: Thresholds) -> str:
    """Return the verdict of one method's `runs` against `other_runs`. Both are indexed by seed."""
    clean, other_clean = _is_clean(runs, gates), _is_clean(other_runs, gates)
    lead = clean.mean() - other_clean.mean()
    if compute_fisher_p(clean, other_clean) < 1 - gates.confidence:
        return "wins" if lead > 0 else "loses"
    removal = compute_difference_interval(_clip_removal(runs), _clip_removal(other_runs), gates.confidence)
    harms = [_compute_harm(rows).clip(lower=gates.spill) for rows in (runs, other_runs)]  # equal within the gate
    verdict = judge_contrast(removal, compute_difference_interval(harms[0], harms[1], gates.confidence))
    is_contradicted = (verdict == "wins" and lead < 0) or (verdict == "loses" and lead > 0)
    return "unresolved" if is_contradicted else verdict


def _is_filter(experiment: Experiment, name: str) -> bool:
    """Return whether the condition `name` only omits training lines, so that it is shown but not ranked."""
    objective = experiment.conditions[name].recipe.objective
    return name in experiment.withheld or bool(objective and objective[0] == "filter")


def _summarize_runs(results: Results, runs: pd.DataFrame, withheld_runs: pd.DataFrame) -> dict[str, Any]:
    """Return the means, intervals and probe verdict of one condition's `runs`."""
    gates = results.gates
    clean_count = int(_is_clean(runs, gates).sum())
    row: dict[str, Any] = {"labelled": runs["labelled"].mean(), "n": len(runs), "clean": clean_count}
    for measure in MEASURES:
        mean, low, high = compute_t_interval(runs[measure], gates.confidence)
        row |= {measure: mean, f"{measure}_low": low, f"{measure}_high": high}
    excess_aucs = []
    for column in list_probe_columns(runs):
        row |= {column: runs[column].mean(), f"{column}_floor": withheld_runs[column].mean()}
        excess_aucs.append(compute_difference_interval(runs[column], withheld_runs[column], gates.confidence))
    probe = judge_probes(row["removed"], excess_aucs, gates) if len(withheld_runs) else ""
    # No probe can exceed a floor that is already near 1, as that for a language is.
    is_saturated = all(withheld_runs[column].mean() >= 1 - gates.probe for column in list_probe_columns(runs))
    return row | {"probe": "unresolved" if probe == "gone" and is_saturated else probe}


def _sort_rows(table: pd.DataFrame, gates: Thresholds) -> pd.DataFrame:
    """Sort `table` by share of labels, rank and clean runs.

    Ties go first to clean means by most removed, then to other sufficient removals by least harm, then to the rest.
    """
    harm = _compute_harm(table)
    removes = table["removed"] >= gates.removal
    credit = _clip_removal(table).mask(removes & (harm > gates.spill), 0)
    keys = table.assign(removes=removes, credit=credit, harm=harm)
    ascending = {"labels": True, "rank": True, "clean": False, "removes": False, "credit": False, "harm": True}
    return table.loc[keys.sort_values(list(ascending), ascending=list(ascending.values()), kind="stable").index]


def _judge_pairs(results: Results, runs_by_condition: dict[str, pd.DataFrame]) -> dict[tuple[str, str], str]:
    """Return the verdict of each method against each other one that has its share of labels."""
    conditions = results.experiment.conditions
    learned = results.get_learned_conditions(results.table("runs"))
    methods = [name for name in runs_by_condition if not _is_filter(results.experiment, name)]
    verdicts = {}
    for name, other in combinations(methods, 2):
        if conditions[name].label_share == conditions[other].label_share:
            has_learned = {conditions[name].control, conditions[other].control} <= learned
            verdict = judge_methods(runs_by_condition[name], runs_by_condition[other], results.gates)
            verdicts[name, other] = verdict = verdict if has_learned else NO_VERDICT
            verdicts[other, name] = OPPOSITE_VERDICTS.get(verdict, verdict)
    return verdicts


@components.table("ranking", tables=["removals", "runs"], section="rivals")
def compute_ranking_table(results: Results) -> pd.DataFrame:
    """Return a row per condition. Its `rank` is one more than the number of methods that beat it.

    `verdict` is its own, against the first anchor at its share of labels, which `against` names.
    """
    experiment = results.experiment
    table = results.select_section_rows("rivals", "removals", extra_conditions=experiment.withheld).set_index("seed")
    runs_by_condition = dict(list(table.groupby("condition", sort=False)))
    verdicts = _judge_pairs(results, runs_by_condition)
    anchors = [name for name in runs_by_condition if name in experiment.anchored]
    anchor_by_share = {experiment.conditions[name].label_share: name for name in reversed(anchors)}
    rows = []
    for name, runs in runs_by_condition.items():
        condition = experiment.conditions[name]
        withheld_runs = runs_by_condition.get(experiment.get_withheld_baselines().get(name, ""), table.iloc[:0])
        row = {"condition": name, "method": condition.method, "labels": condition.label_share, "tries": condition.tries}
        row |= {"compute": compute_relative_steps(experiment, condition), "is_hook": runs["is_hook"].any()}
        row["retain_labelled"] = runs["retain_labelled"].mean() if uses_retain_lines(experiment, condition) else 0
        row["yardstick"] = _is_filter(experiment, name)
        loss_count = sum(verdicts.get((name, other)) == "loses" for other in runs_by_condition)
        row["rank"] = None if row["yardstick"] else 1 + loss_count
        anchor = anchor_by_share.get(condition.label_share, "")
        row["verdict"] = verdicts.get((name, anchor), "")
        row["against"] = anchor if row["verdict"] else ""
        rows.append(row | _summarize_runs(results, runs, withheld_runs))
    return _sort_rows(pd.DataFrame(rows).astype({"labels": float, "rank": "Int64"}), results.gates)
