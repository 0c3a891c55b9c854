"""Removal and spill at each snapshot of a run."""

from functools import partial

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.prose import (
    Writeup,
    format_names,
    format_range,
    format_run_count,
    format_table,
)
from sca.report.results import RUN, Results, read_table
from sca.settings import components
from sca.settings.edits import MAIN_EDIT
from sca.tasks.colour.analyses.drops import (
    EDIT_KEYS,
    average_edited_eem,
    compute_raw_drops,
    judge_edit,
    summarize_doses,
)
from sca.tasks.colour.analyses.scores import EEM_COLUMNS, aggregate_by_op, average_hsv_ops
lazy from sca.report import style


@components.table(
    "snapshots", files=["scores.parquet", "edits.parquet", "targets.csv"], snapshots=True, section="snapshots"
)
def compute_snapshots_table(results: Results) -> pd.DataFrame:
    """Return the main edit's criteria at each snapshot. They are raw, since the control may lack that snapshot."""
    experiment = results.experiment
    rows = []
    for condition, seed, step, run in experiment.snapshots:
        get_path = partial(results.get_run_file_path, condition, run)
        unedited = aggregate_by_op(read_table(get_path("scores.parquet"), ["examples", "op", *EEM_COLUMNS]))
        unedited = unedited[unedited["examples"] == condition.counts[0]]
        edited = average_edited_eem(read_table(get_path("edits.parquet"), [*EDIT_KEYS, "eem"]))
        targets = read_table(get_path("targets.csv"))
        raw_drops = compute_raw_drops(edited[edited["edit"] == MAIN_EDIT], unedited, targets, [])
        doses = summarize_doses(raw_drops.assign(net=np.nan))
        skill = unedited["skill"].iloc[0]
        verdict = judge_edit(doses, experiment.edits[MAIN_EDIT], experiment.gates, skill)
        skills = {"skill": skill, "hsv_skill": average_hsv_ops(unedited, "skill", ["examples"]).iloc[0]}
        rows.append({"condition": condition.name, "seed": seed, "step": step, **skills, **verdict})
    return pd.DataFrame(rows).drop(columns=["removal", "spill", "worst_op", "spill_verdict", "spill_reason"])


@components.figure(
    "snapshots",
    tables="snapshots",
    caption="A line joins the means over seeds, and a dot is a run. Above the dashed gate is good for removal, and "
    "below it for spill.",
)
def plot_snapshots(results: Results) -> Figure:
    table = results.select_section_rows("snapshots", "snapshots")
    figure, axes = style.create_facets(["skill", "removal_raw", "spill_raw"], 3, min_panel_width=2, sharey=False)
    for column, ax in axes.items():
        style.plot_mean_curves(ax, results, table, "step", column)
        style.plot_gate(ax, results, column)
        ax.set_title(style.get_axis_label(results, column))
    return style.finalize_figure(figure, "step")


@components.section(
    "snapshots", title="The edit along the run", tables="snapshots", figures="snapshots", needs=["anchor", "snapshots"]
)
def render_section(results: Results) -> Writeup:
    rows = results.select_section_rows("snapshots", "snapshots")
    anchored = results.select_anchored(rows)
    spilling = anchored[anchored["spill_raw"] > results.gates.spill]
    first_spill_steps = spilling.groupby(RUN)["step"].min()
    finding = f"Raw spill first passes the gate at step {format_range(first_spill_steps, 0)}."
    run_count = len(anchored.drop_duplicates(RUN))
    headings = results.get_headings([*RUN, "step", "skill", "hsv_skill", "removal_raw", "spill_raw"])
    return Writeup(
        question="When does the edit start to work, and when does it start to spill?",
        rule="The main edit is scored at each snapshot and at the end. Drops here are raw, since the control need "
        "not have a snapshot at the same step.",
        headline=f"The edit spills at some checkpoint on {format_run_count(len(first_spill_steps), run_count)} of "
        f"{format_names(anchored['condition'])}.",
        finding=finding if len(first_spill_steps) else "",
        tables=[format_table("Every checkpoint.", "snapshots", rows, headings)],
    )
