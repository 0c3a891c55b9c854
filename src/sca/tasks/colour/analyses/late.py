"""Anchors that are added part of the way through training."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import compute_t_interval, compute_wilson_interval
from sca.report.outcomes import format_targets
from sca.report.prose import (
    Writeup,
    format_few_names,
    format_interval,
    format_list,
    format_percent,
    format_range,
    format_rates,
    format_table,
)
from sca.report.results import Results
from sca.settings import components
from sca.settings.experiment import Condition, Experiment
lazy from sca.report import style


def count_training_steps(
    experiment: Experiment, condition: Condition, final_step: int | None = None
) -> tuple[int, int]:
    """Return (steps before any anchor, total steps) of `condition` up to `final_step`, including its parents'."""
    own_steps = final_step or condition.recipe.training.total_steps
    unanchored_steps = parent_steps = 0
    if parent := condition.parent:
        parent_condition = experiment.conditions[parent.condition]
        unanchored_steps, parent_steps = count_training_steps(experiment, parent_condition, parent.step)
    if unanchored_steps == parent_steps and not condition.recipe.anchor:
        unanchored_steps += own_steps
    return unanchored_steps, parent_steps + own_steps


@components.table("late", tables="runs", section="late")
def compute_late_table(results: Results) -> pd.DataFrame:
    """Return the means over seeds of each anchored condition, sorted by the step at which its anchor starts."""
    experiment = results.experiment
    rows = []
    for name, runs in results.select_anchored_rows("late", "runs").groupby("condition", sort=False):
        unanchored_steps, total_steps = count_training_steps(experiment, experiment.conditions[name])
        row = {"condition": name, "before": unanchored_steps, "total": total_steps}
        row |= runs[["skill", "margin", "spill_raw"]].mean().to_dict()
        removal, low, high = compute_t_interval(runs["removal"], results.gates.confidence)
        row |= {"removal": removal, "removal_low": low, "removal_high": high}
        rows.append(row | compute_wilson_interval(runs["kept"], results.gates.confidence))
    return pd.DataFrame(rows).sort_values("before", kind="stable")


@components.figure(
    "late",
    tables=["late", "runs"],
    caption="From the earliest anchor, at the top, to the latest. A dot is a run, and a bar is the mean. A margin says "
    "that the axis reads the op; removal right of the dashed gate says that it carries it.",
)
def plot_late(results: Results) -> Figure:
    runs = results.select_section_rows("late", "runs")
    names = list(results.table("late")["condition"])
    figure, _ = style.plot_strips(results, runs, ["margin", "removal", "spill_raw", "skill"], names)
    return style.finalize_figure(figure)


@components.section("late", title="Anchoring late", tables="late", figures="late", needs=["late", "control"])
def render_section(results: Results) -> Writeup:
    gates = results.gates
    rows = results.table("late")
    outcomes = {
        "on every run of": rows["count"] == rows["n"],
        "on some runs of": rows["count"].between(1, rows["n"] - 1),
        "on no run of": rows["count"] == 0,
    }
    clauses = [
        f"{phrase} {format_few_names(rows.loc[mask, 'condition'])}" for phrase, mask in outcomes.items() if mask.any()
    ]
    headline = f"Deleting the axis removes {format_targets(results, rows['condition'])} {'; '.join(clauses)}."
    removals = [format_interval(row.removal, row.removal_low, row.removal_high, 2, False) for row in rows.itertuples()]
    starts = [f"after {steps:,} steps" if steps else "from the start" for steps in rows["before"]]
    removal_list = format_list(f"{removal} anchored {start}" for removal, start in zip(removals, starts, strict=True))
    more = [f"Mean net removal is {removal_list}. The mean op margin is {format_range(rows['margin'])}."]
    if rows["total"].max() - rows["total"].min() > 1:
        totals = format_range(rows["total"], 0)
        more.append(f"The conditions train for {totals} steps in all, so they differ in more than their start.")
    cells = rows.assign(removal=removals, kept=format_rates(rows))
    headings = {"condition": "condition", "before": "steps before the anchor", "total": "steps in all"}
    headings |= {"skill": "skill", "margin": "op margin"} | results.get_headings(["removal", "kept", "spill_raw"])
    return Writeup(
        question="When does the axis stop carrying the op, if the anchor is added to a model that is already learning?",
        rule="A fork takes an unanchored model's weights, and trains on with the anchor, a fresh optimiser and a "
        "schedule of its own. The axis carries the op on a run if deleting it gives a net removal of "
        f"{gates.removal:g} or more. Brackets hold {format_percent(gates.confidence)} intervals.",
        headline=headline,
        more=more,
        tables=[format_table("Means over seeds.", "late", cells, headings)],
    )
