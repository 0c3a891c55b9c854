"""Every anchored condition against every criterion."""

import numpy as np
import pandas as pd

from sca.report.intervals import adjust_p_values, compute_fisher_p, compute_seed_band
from sca.report.prose import (
    Writeup,
    describe_used_runs,
    format_counts,
    format_few_names,
    format_names,
    format_run_count,
    format_table,
    join_sentences,
)
from sca.report.results import Results
from sca.settings import components
from sca.settings.edits import MAIN_EDIT
from sca.tasks.colour.analyses.drops import compute_criteria
from sca.tasks.colour.analyses.edit_tables import format_seed_mean_table, is_run_clean


def is_eliminated(shortfall: float, band: float, tolerance: float) -> bool | None:
    """Return whether `shortfall` exceeds both `tolerance` and the seed `band`, or None if that needs a NaN `band`."""
    if shortfall <= tolerance:
        return False
    if np.isnan(band):
        return None
    return bool(shortfall > band)


@components.table("decision", tables=["runs", "drops"], section="decision")
def compute_decision_table(results: Results) -> pd.DataFrame:
    """Return every criterion for each anchored condition. `out` is the result of `is_eliminated`."""
    experiment = results.experiment
    all_runs = results.select_with_controls("decision", "runs")
    all_runs = all_runs.assign(clean=is_run_clean(results, all_runs))
    compared = results.select_compared_runs("decision", all_runs)
    anchored = results.select_anchored_rows("decision", all_runs)
    rows = []
    for name in results.list_anchored_conditions("decision"):
        control = experiment.conditions[name].control
        runs = all_runs[all_runs["condition"] == name]
        scores, control_scores = (compared.loc[compared["condition"] == other, "eem"] for other in (name, control))
        shortfall = control_scores.mean() - scores.mean()
        band = compute_seed_band(scores, control_scores)
        is_out = None
        if control in results.get_learned_conditions(all_runs):
            is_out = is_eliminated(shortfall, band, experiment.gates.trail)
        row = {"condition": name, "baseline": control, "n": scores.count(), "n_other": control_scores.count()}
        row |= {"trail": shortfall, "band": band, "out": is_out}
        row |= runs[["hsv_skill", "margin", "landing"]].mean().to_dict()
        row |= {"runs": len(runs)}
        row |= {f"runs_{column}": runs[column].sum() for column in ("selective", "kept", "grades", "clean")}
        row["p"] = compute_fisher_p(runs["clean"], anchored.loc[anchored["condition"] != name, "clean"])
        rows.append(row)
    drops = results.select_section_rows("decision", "drops")
    criteria = compute_criteria(results, drops[drops["edit"] == MAIN_EDIT])
    return pd.DataFrame(rows).merge(criteria.drop(columns="edit"), on="condition")


def _describe_passing(results: Results, rows: pd.DataFrame) -> tuple[str, str]:
    """Return the headline and the finding. A candidate is singled out only if chance does not explain its record."""
    is_passing = ~rows["out"].eq(True) & rows[["runs_clean", "runs_grades"]].eq(rows["runs"], axis=0).all(axis=1)
    if not is_passing.any():
        total = format_run_count(rows["runs_clean"].sum(), rows["runs"].sum())
        return "No candidate meets every criterion on every run.", f"Over all of them, the edit is clean on {total}."
    if is_passing.all():
        return f"Every criterion is met on every run of {format_few_names(rows['condition'])}.", ""
    others = rows[~is_passing]
    finding = (
        f"Every criterion is met on every run of {format_names(rows.loc[is_passing, 'condition'])}. With the other "
        f"candidates, the edit is clean on {format_run_count(others['runs_clean'].sum(), others['runs'].sum())}."
    )
    names = rows.loc[is_passing & (adjust_p_values(rows["p"]) < 1 - results.gates.confidence), "condition"]
    if len(names):
        return f"These runs single out {format_few_names(names)}.", finding
    return "These runs single out no candidate.", f"{finding} So few runs can differ that much by chance."


@components.section(
    "decision", title="Every candidate against every criterion", tables=["decision", "runs"], needs="anchor"
)
def render_section(results: Results) -> Writeup:
    rows = results.table("decision")
    gates = results.gates
    headline, finding = _describe_passing(results, rows)
    cells = rows.assign(**{name: format_counts(rows[name], rows["runs"]) for name in ("runs_clean", "runs_grades")})
    headings = {"condition": "condition", "runs_clean": "clean runs", "runs_grades": "runs on which it grades"}
    headings |= {"out": "out", "trail": "EEM behind the control", "band": "seed band"}
    headings |= results.get_headings(["hsv_skill", "margin", "landing"])
    eliminated = rows.loc[rows["out"].eq(True), "condition"]
    undecided = rows.loc[rows["out"].isna(), "condition"]
    caveat = f"Without a trained control or a seed band, {format_names(undecided)} cannot be ruled out."
    return Writeup(
        question="Which candidates remain, and how does each do?",
        rule=f"A candidate is out if its mean EEM trails the control's by more than both {gates.trail:g} and the seed "
        "band. It meets every criterion if it is not out, and its edit is clean and grades on every run. It is singled "
        f"out if Fisher's test also tells its count of clean runs from that of the rest, at p < "
        f"{1 - gates.confidence:.2g} after Holm's adjustment.",
        headline=headline,
        finding=join_sentences(finding, len(eliminated) and f"Out for their task score: {format_names(eliminated)}."),
        caveat=describe_used_runs(rows, results.select_with_controls("decision", "runs")),
        more=[caveat] if len(undecided) else [],
        tables=[
            format_table("Counts of runs, and means over them.", "decision", cells, headings),
            format_seed_mean_table(results, "decision", rows, ["condition"]),
        ],
    )
