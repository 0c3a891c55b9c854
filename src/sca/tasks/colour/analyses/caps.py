"""Whether spill depends on the cap on the pull."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import compute_rank_correlation
from sca.report.outcomes import describe_damage_by_condition
from sca.report.prose import Writeup, format_by_condition, format_number, join_sentences
from sca.report.results import Results
from sca.settings import components
from sca.settings.edits import MAIN_EDIT
from sca.tasks.colour.analyses.drops import compute_criteria
from sca.tasks.colour.analyses.edit_tables import format_condition_table, format_run_table, format_seed_mean_table
lazy from sca.report import style


def _get_caps(results: Results) -> dict[str, float | None]:
    anchors = {
        name: results.experiment.conditions[name].recipe.anchor for name in results.list_anchored_conditions("caps")
    }
    return {name: anchor.pull.cap for name, anchor in anchors.items() if anchor}


@components.table("caps", tables="drops", section="caps")
def compute_caps_table(results: Results) -> pd.DataFrame:
    """Return the main edit's criteria by condition, sorted by cap, with uncapped conditions last."""
    rows = results.select_anchored_rows("caps", "drops")
    table = compute_criteria(results, rows[rows["edit"] == MAIN_EDIT])
    return table.assign(cap=table["condition"].map(_get_caps(results)).astype(float)).sort_values("cap", kind="stable")


@components.figure(
    "caps",
    tables="runs",
    caption="Each condition with its cap. A dot is a run, and a bar is the mean. Left of the dashed gate is good for "
    "spill, and right of it for HSV skill. For the other measures, right is better.",
)
def plot_caps(results: Results) -> Figure:
    runs = results.select_section_rows("caps", "runs")
    labels = {name: f"{name} ({cap or 'no cap'})" for name, cap in _get_caps(results).items()}
    runs = runs.assign(cap=runs["condition"].map(labels))
    metrics = ["spill_raw", "spill", "reach", "net_eem", "hsv_skill", "margin"]
    figure, axes = style.create_facets(metrics, 3, 0.9 + 0.28 * len(labels), 2, show_titles=False, sharex=False)
    for metric, ax in axes.items():
        style.plot_strip(ax, results, runs, metric, list(labels.values()), by="cap")
    return style.finalize_figure(figure)


def _format_headline(results: Results, runs: pd.DataFrame, correlation: float, p: float) -> str:
    """Return the headline, from the rank `correlation` of the cap with the raw spill of `runs`, and its `p`."""
    if pd.isna(p):
        return "These runs cannot be ordered by both cap and damage."
    direction = "rises" if correlation > 0 else "falls"
    if p < 1 - results.gates.confidence:
        return f"Damage {direction} with the cap."
    means = runs.groupby("cap")["spill_raw"].mean()
    if means.is_monotonic_increasing if correlation > 0 else means.is_monotonic_decreasing:
        return f"Damage {direction} with the cap on average, but {len(runs)} runs cannot tell that from chance."
    return f"These {len(runs)} runs show no trend in damage with the cap."


@components.section(
    "caps",
    title="The cap on the pull",
    tables=["runs", "caps"],
    figures="caps",
    needs="anchor",
    takes=["conditions", "seeds", "baseline"],
)
def render_section(results: Results) -> Writeup:
    runs = results.select_anchored_rows("caps", "runs")
    caps = runs["condition"].map(_get_caps(results)).astype(float).fillna(float("inf"))
    runs = runs.assign(cap=caps).sort_values("cap", kind="stable")
    correlation, p = compute_rank_correlation(runs["cap"], runs["spill_raw"])
    spills = runs.groupby("condition", sort=False)["spill_raw"].mean().map(format_number)
    cells = runs.assign(cap=[f"{cap:g}".replace("inf", "none") for cap in runs["cap"]])
    tables = [
        format_condition_table(results, "runs", cells, ["condition", "cap"]),
        format_seed_mean_table(results, "caps", results.table("caps"), ["condition"]),
    ]
    if baseline := results.experiment.get_section("caps").baseline:
        baseline_runs = results.table("runs").query("condition == @baseline")
        tables.insert(1, format_run_table(results, f"Every run of `{baseline}`.", baseline_runs))
    return Writeup(
        question="The cap stops pulling states that are already well aligned. Does a lower cap give a cleaner edit?",
        rule="Damage follows the cap if the rank correlation of the cap with each run's raw spill has p below "
        f"{1 - results.gates.confidence:.2g}. No cap counts as the highest.",
        headline=_format_headline(results, runs, correlation, p),
        finding=join_sentences(
            f"From the lowest cap to the highest, the mean raw spill is {format_by_condition(spills.to_dict())}.",
            pd.notna(p) and f"The rank correlation is {format_number(correlation, 2)}, with p = {p:.2g}.",
        ),
        more=list(filter(None, [describe_damage_by_condition(results, runs)])),
        tables=tables,
    )
