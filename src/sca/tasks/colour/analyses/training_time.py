"""The step at which each run reaches most of its final skill."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.prose import (
    Writeup,
    format_names,
    format_number,
    format_percent,
    format_range,
    format_run_count,
    format_subset,
    format_table,
)
from sca.report.ratios import NEAR_ZERO
from sca.report.results import RUN, Results
from sca.settings import components
from sca.tasks.colour.analyses.trajectories import plot_run_lines, shade_coarse_steps
lazy from sca.report import style

MARKERS = {"step_90": "o", "step_95": "s"}


@components.table("training-time", tables="trajectories")
def compute_training_time_table(results: Results) -> pd.DataFrame:
    """Return the steps at which skill first reached 90% and 95% of its last value, and the last fifth's EEM gain."""
    rows = []
    for (condition, seed), records in results.table("trajectories").groupby(RUN, sort=False):
        last_record = records.iloc[-1]
        row = {"condition": condition, "seed": seed, "steps": last_record["step"], "skill": last_record["skill"]}
        main_records = records[~records["coarse"]]
        has_finished = last_record["progress"] == 1
        has_learned = has_finished and last_record["skill"] >= NEAR_ZERO
        for percent in (90, 95):
            has_reached = main_records["skill"] >= percent / 100 * last_record["skill"]
            row[f"step_{percent}"] = main_records.loc[has_reached, "step"].min() if has_learned else np.nan
        row["late_gain"] = np.nan
        if has_finished and len(main_records):
            earlier_eem = np.interp(0.8, main_records["progress"], main_records["eem"], left=np.nan)
            row["late_gain"] = last_record["eem"] - earlier_eem
        rows.append(row)
    return pd.DataFrame(rows)


@components.figure(
    "training-time",
    tables=["trajectories", "training-time"],
    caption="A line is a run. The marks are where it first reached 90% and 95% of its last skill. Any shaded part is "
    "scored on the coarse task, and does not count.",
)
def plot_training_time(results: Results) -> Figure:
    records = results.select_section_rows("training-time", "trajectories")
    records = records.merge(results.table("training-time")[[*RUN, *MARKERS]])
    figure, axes = style.create_facets(list(records["condition"].unique()), 5, 1.8)
    for name, ax in axes.items():
        condition_rows = records[records["condition"] == name]
        plot_run_lines(ax, results, condition_rows, "skill")
        shade_coarse_steps(ax, results, name)
        for column, marker in MARKERS.items():
            points = condition_rows[condition_rows["step"] == condition_rows[column]]
            if len(points):
                label = f"{column.removeprefix('step_')}% of the last skill"
                ax.plot(points["step"] / 1000, points["skill"], marker, color="black", mfc="none", ms=4.5, label=label)
    return style.finalize_figure(figure, "thousands of steps", "skill on the probe set")


@components.section("training-time", title="Training time", tables="training-time", figures="training-time")
def render_section(results: Results) -> Writeup:
    rows = results.select_section_rows("training-time", "training-time")
    max_progress = (rows["step_95"] / rows["steps"]).max()
    headline = f"No run of {format_names(rows['condition'])} ended above the floor."
    if pd.notna(max_progress):
        run_count = format_run_count(int(rows["step_95"].count()), len(rows))
        headline = f"By {format_percent(max_progress)} of the way through, {run_count} had 95% of the final skill."
    cells = rows.copy()
    for column in MARKERS:
        cells[column] = [format_number(step, 0) for step in rows[column]]
    headings = results.get_headings(RUN) | {"skill": "last skill", "step_90": "step at 90%", "step_95": "step at 95%"}
    headings["late_gain"] = "EEM gained in the last fifth"
    return Writeup(
        question="How much of the schedule does a run need?",
        rule="For each run, the first record whose probe skill reaches 90% and 95% of its last. The rate is low by the "
        "end, and a shorter schedule would lower it sooner, so this is only a guide. There is no gate.",
        headline=headline,
        finding=f"Over {format_subset(rows['condition'], results.experiment.conditions)}, the last fifth changed "
        f"EEM by {format_range(rows['late_gain'], 3)}.",
        tables=[format_table("Steps to most of the final skill.", "training-time", cells, headings)],
    )
