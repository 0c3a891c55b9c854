"""The gap to the ceiling, by op."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.prose import Writeup, format_names, format_range, format_subset, format_table
from sca.report.results import Results
from sca.settings import components
from sca.tasks.colour.analyses.op_sets import compare_with_ceilings
from sca.tasks.colour.analyses.scores import select_main_holdout
from sca.tasks.colour.analyses.trajectories import plot_run_lines, shade_coarse_steps
from sca.tasks.colour.settings.ops import get_display_order
lazy from sca.report import style


@components.table("hsv-gaps", tables="scores")
def compute_hsv_gaps_table(results: Results) -> pd.DataFrame:
    """Return each op set's gap on the HSV ops, and whether it exceeds `gates.hsv_gap`."""
    return compare_with_ceilings(results, "gap-by-op")[["condition", "gap", "hsv_gap", "fell_short"]]


@components.figure(
    "gap-by-op",
    tables="scores",
    caption="The mean gap to the ceiling for each op and op set. Paler is better. A grey cell is an op that is not in"
    " the set.",
)
def plot_gap_by_op(results: Results) -> Figure:
    scores = select_main_holdout(results.select_section_rows("gap-by-op", "scores"), results)
    gaps = scores[scores["op"] != "all"].groupby(["op", "condition"])["gap"].mean().unstack()
    gaps = gaps.loc[sorted(gaps.index, key=get_display_order), scores["condition"].unique()]
    figure, ax = style.create_panel(1.6 + 0.28 * len(gaps))
    style.plot_heatmaps(
        {"": ax}, {"": gaps}, "gap to the ceiling", min_annotated=0, vmax=max(0.01, gaps.max(axis=None))
    )
    return figure


@components.figure(
    "hsv-curves",
    tables="trajectories",
    caption="A line is a run, and higher is better. Any shaded part is scored on the coarse task.",
)
def plot_hsv_curves(results: Results) -> Figure:
    records = results.select_section_rows("gap-by-op", "trajectories")
    figure, ax = style.create_panel()
    plot_run_lines(ax, results, records, "hsv_eem")
    style.add_condition_legend(ax, results, records.dropna(subset="hsv_eem")["condition"])
    shade_coarse_steps(ax, results, records["condition"].iloc[0])
    return style.finalize_figure(figure, "thousands of steps", "mean EEM on the HSV ops")


@components.section(
    "gap-by-op", title="The gap, op by op", tables="hsv-gaps", figures=["gap-by-op", "hsv-curves"], needs="hsv"
)
def render_section(results: Results) -> Writeup:
    rows = results.table("hsv-gaps")
    threshold = results.gates.hsv_gap
    headline = f"On the hardest ops, every op set comes within {threshold:g} of the ideal predictor on average."
    if rows["fell_short"].any():
        names = format_names(rows.loc[rows["fell_short"], "condition"])
        headline = f"On the hardest ops, the mean gap to the ideal predictor is over {threshold:g} with {names}."
    headings = {
        "condition": "condition",
        "hsv_gap": "mean HSV gap",
        "gap": "gap on all ops",
        "fell_short": "fell short",
    }
    return Writeup(
        question="Is the gap spread over all ops, or does it come from the HSV ops?",
        rule=f"The gap is taken op by op. An op set fell short if its mean gap on the HSV ops is above {threshold:g}.",
        headline=headline,
        finding=f"Over {format_subset(rows['condition'], results.experiment.conditions)}, the mean gap on those is "
        f"{format_range(rows['hsv_gap'], 3)}, and on all ops {format_range(rows['gap'], 3)}.",
        tables=[format_table("The HSV ops.", "hsv-gaps", rows, headings)],
    )
