"""The score of each op set, relative to its own ceiling."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import adjust_p_values, compute_pooled_p_values
from sca.report.prose import (
    MAX_HEADLINE_NAME_COUNT,
    Writeup,
    format_few_names,
    format_names,
    format_range,
    format_table,
)
from sca.report.results import RUN, Results
from sca.settings import components
from sca.tasks.colour.analyses.scores import average_hsv_ops, select_main_holdout
lazy from sca.report import style


def compare_with_ceilings(results: Results, section: str) -> pd.DataFrame:
    """Return each condition's mean scores and its range of gaps.

    `p` is that of its gap against the reference's, after Holm's adjustment.
    """
    experiment = results.experiment
    table = select_main_holdout(results.table("scores"), results)
    runs = table[table["op"] == "all"].join(average_hsv_ops(table, "gap", RUN).rename("hsv_gap"), on=RUN)
    metrics = ["eem", "ceiling", "floor", "gap", "skill", "hsv_gap"]
    runs = results.select_section_rows(section, runs)
    means = runs.groupby("condition", sort=False)[metrics].mean().assign(p=float("nan"))
    if experiment.reference in means.index:
        means["p"] = adjust_p_values(compute_pooled_p_values(runs["gap"], runs["condition"], str(experiment.reference)))
    gap_ranges = runs.groupby("condition")["gap"].agg(seeds="size", gap_low="min", gap_high="max")
    dropped = [
        " ".join(op for op in experiment.recipe.task.ops if op not in experiment.conditions[name].recipe.task.ops)
        for name in means.index
    ]
    fell_short = means["hsv_gap"] > experiment.gates.hsv_gap
    return means.join(gap_ranges).assign(dropped=dropped, fell_short=fell_short).reset_index()


@components.table("op-sets", tables="scores")
def compute_op_sets_table(results: Results) -> pd.DataFrame:
    """Return the score of each op set, relative to its own ceiling."""
    return compare_with_ceilings(results, "op-sets")


@components.figure(
    "scores",
    tables="runs",
    caption="A dot is a run, and a bar is the mean. The grey bar spans each op set's floor and ceiling, and the band "
    "spans the reference's seeds. A smaller gap and a higher skill are better.",
)
def plot_scores(results: Results) -> Figure:
    experiment = results.experiment
    runs = results.select_section_rows("op-sets", "runs")
    names = list(runs["condition"].unique())
    figure, axes = style.create_strip_panels(["eem", "gap", "skill"], names, min_panel_width=2)
    for column, ax in axes.items():
        style.plot_strip(ax, results, runs, column, names)
        reference = runs.loc[runs["condition"] == experiment.reference, column].dropna()
        if column != "eem" and len(reference) > 1:
            label = f"seed range of {experiment.reference}"
            ax.axvspan(reference.min(), reference.max(), color=style.BAND_COLOUR, zorder=0, label=label)
    limits = runs.groupby("condition")[["floor", "ceiling"]].first().loc[names]
    axes["eem"].hlines(
        range(len(names)), limits["floor"], limits["ceiling"], "#dddddd", lw=7, zorder=0.8, label="floor to ceiling"
    )
    return style.finalize_figure(figure)


def _format_share(rows: pd.DataFrame, total: int) -> str:
    """Name the conditions of `rows`, or count them among `total` others."""
    if len(rows) <= MAX_HEADLINE_NAME_COUNT:
        return format_names(rows["condition"])
    return f"all {total} other sets" if len(rows) == total else f"{len(rows)} of the {total} other sets"


def _format_headline(results: Results, others: pd.DataFrame, reference: pd.Series) -> str:
    """Compare the gaps of the conditions `others` with that of `reference`. Each is a row of the table `op-sets`."""
    name = f"`{reference['condition']}`"
    is_significant = others["p"] < 1 - results.gates.confidence
    is_closer = others["gap"] < reference["gap"]
    masks = {"closer to": is_significant & is_closer, "further from": is_significant & ~is_closer}
    clauses = [
        f"{direction} the ideal predictor with {_format_share(others[mask], len(others))}"
        for direction, mask in masks.items()
        if mask.any()
    ]
    if clauses:
        return f"Against {name}, a model ends measurably {', and '.join(clauses)}."
    closer = others[others["gap"] < reference["gap_low"]]
    if closer.empty:
        return f"No other set of operations brings a model measurably closer to the ideal predictor than {name}."
    return (
        f"Models ended closer to the ideal predictor with {_format_share(closer, len(others))} than on any run of "
        f"{name}, but these seeds cannot rule out chance."
    )


@components.section("op-sets", title="Scores against each ceiling", tables="op-sets", figures="scores")
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    rows = results.select_section_rows("op-sets", "op-sets")
    rows = rows.assign(dropped=rows["dropped"].astype(object).fillna(""))
    is_reference = rows["condition"] == experiment.reference
    others = rows[~is_reference]
    headline = "These runs cannot compare the sets of operations: that needs a reference, and several seeds of one set."
    finding = f"Models fall short of the best possible score by {format_range(rows['gap'], 3)}."
    if others["p"].notna().any():
        reference = rows[is_reference].iloc[0]
        headline = _format_headline(results, others, reference)
        finding = (
            f"Runs of `{experiment.reference}` fall short by {format_range(reference[['gap_low', 'gap_high']], 3)}, "
            f"and the other sets by {format_range(others['gap'], 3)}."
        )
    leaves_open, would_settle = [], []
    single_seed_names = others.loc[others["seeds"] == 1, "condition"]
    if len(single_seed_names) > 1:
        leaves_open.append(f"The order of the op sets: there is one run each of {format_few_names(single_seed_names)}.")
        would_settle.append("Train every op set at several seeds, so that each gap has an interval.")
    headings = results.get_headings(["condition", "dropped", "seeds", "floor", "ceiling", "eem", "gap", "skill"])
    return Writeup(
        question="Does a model come closer to the ideal predictor on some op sets than on others?",
        rule="Dropping an op changes the task, so each op set has its own corpus, holdout, floor and ceiling. Sets are "
        "compared by their gap, the ceiling less EEM. A gap differs measurably from the reference's if a t-test gives "
        f"p < {1 - results.gates.confidence:.2g} after Holm's adjustment. That assumes that every set is as noisy as "
        "those with several seeds.",
        headline=headline,
        finding=finding,
        leaves_open=leaves_open,
        would_settle=would_settle,
        more=[f"Ceilings are {format_range(rows['ceiling'], 3)}, so a higher EEM need not mean a better model."],
        tables=[format_table("Means over each op set's runs.", "op-sets", rows, headings | {"p": "p of the gap"})],
    )
