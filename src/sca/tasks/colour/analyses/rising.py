"""How often a run fails to learn the HSV ops, and whether that is associated with anchoring or spill."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.analyses.contrasts import compute_rates, group_runs_by_condition
from sca.report.intervals import compute_fisher_p, compute_welch_interval
from sca.report.palette import get_condition_colours
from sca.report.prose import (
    Writeup,
    format_counts,
    format_differences,
    format_names,
    format_rates,
    format_run_count,
    format_table,
)
from sca.report.results import Results
from sca.settings import components
lazy from sca.report import style


@components.table("rising", tables="runs", section="rising")
def compute_rising_table(results: Results) -> pd.DataFrame:
    """Return the rate of risen runs in each condition."""
    return compute_rates(results, "rising").query("outcome == 'rose'")


@components.table("spill-by-rising", tables="runs", section="rising")
def compute_spill_by_rising_table(results: Results) -> pd.DataFrame:
    """Compare the spill of runs that rose with that of runs that did not, within each anchored condition."""
    groups = group_runs_by_condition(results, "rising")
    rows = []
    for name in results.list_anchored_conditions("rising"):
        runs = groups[name][~groups[name]["diverged"]]  # a diverged run has no spill
        risen = runs[runs["rose"].eq(True)]
        not_risen = runs[runs["rose"].eq(False)]
        row = {"condition": name, "risen": len(risen), "stuck": len(not_risen)}
        row |= {"risen_past": (~risen["selective"]).sum(), "stuck_past": (~not_risen["selective"]).sum()}
        interval = compute_welch_interval(risen["spill"], not_risen["spill"], results.gates.confidence)
        rows.append(row | {**interval, "fisher_p": compute_fisher_p(risen["selective"], not_risen["selective"])})
    return pd.DataFrame(rows)


@components.figure(
    "rising",
    tables=["runs", "rising"],
    caption="First, the share of runs that rose, with its interval as a band. Second, a dot for each run: below the "
    "one gate the edit spares the other ops, and right of the other is a risen run.",
)
def plot_rising(results: Results) -> Figure:
    experiment = results.experiment
    runs = results.select_with_controls("rising", "runs")
    rates = results.table("rising")
    figure, axes = style.create_facets(["rates", "runs"], 2, 2.8, 3, show_titles=False, sharex=False, sharey=False)
    rate_ax, run_ax = axes.values()
    positions = range(len(rates))
    palette = get_condition_colours(experiment)
    colours = rates["condition"].map(palette)
    rate_ax.hlines(positions, rates["low"], rates["high"], list(colours), lw=6, alpha=0.3)
    rate_ax.scatter(rates["count"] / rates["n"].clip(lower=1), positions, c=colours)
    rate_ax.set_yticks(positions, rates["condition"])
    rate_ax.set(xlabel="share of runs that rose", xlim=(-0.03, 1.03), ylim=(len(rates) - 0.4, -0.6))
    style.add_legend_entry(rate_ax, f"{experiment.gates.confidence:.0%} interval", lw=6, alpha=0.3)
    run_ax.scatter(runs["hsv_skill"], runs["spill"], s=22, c=runs["condition"].map(palette), alpha=0.85)
    run_ax.set(xlabel="HSV skill", ylabel="spill, net")
    style.plot_gate(run_ax, results, "spill")
    style.plot_gate(run_ax, results, "hsv_skill", vertical=True)
    return style.finalize_figure(figure)


@components.section(
    "rising",
    title="Rising, anchoring and spill",
    tables=["rising", "spill-by-rising"],
    figures="rising",
    needs=["anchor", "control", "hsv"],
)
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    rates = results.table("rising").set_index("condition")
    by_rising = results.table("spill-by-rising")
    significance = 1 - experiment.gates.confidence
    failures = rates.assign(count=rates["n"] - rates["count"], low=1 - rates["high"], high=1 - rates["low"])
    rise_rates = (rates["count"] / rates["n"]).to_dict()
    affected_names = [
        name
        for name in rates.index[rates["p"] < significance]
        if name in experiment.anchored and rise_rates[name] < rise_rates.get(experiment.conditions[name].control, 0)
    ]
    testable = by_rising[(by_rising["risen"] > 0) & (by_rising["stuck"] > 0)]
    associated_names = testable.loc[testable["fisher_p"] < significance, "condition"]
    anchoring_clause = (
        f"Anchoring made that likelier with {format_names(affected_names)}"
        if affected_names
        else "These runs do not show that anchoring makes that likelier"
    )
    spill_clause = (
        f"the edit's damage is tied to it on {format_names(associated_names)}"
        if len(associated_names)
        else "they do not show that the edit's damage is tied to it"
    )
    if testable.empty:
        spill_clause = "no anchored condition has both kinds of run, so a tie to the edit's damage cannot be tested"
    spill_cells = by_rising.assign(spill=format_differences(by_rising))
    for column in ("risen", "stuck"):
        spill_cells[column] = format_counts(by_rising[f"{column}_past"], by_rising[column])
    failure_count = format_run_count(int(failures["count"].sum()), int(rates["n"].sum()))
    headline = f"The hardest operations went unlearned on {failure_count}."
    rate_cells = failures.reset_index().assign(rate=format_rates(failures))
    rate_headings = {"condition": "condition", "rate": "never rose", "p": "p against the control"}
    spill_headings = {"condition": "condition", "risen": "risen runs past the gate"}
    spill_headings |= {"stuck": "other runs past the gate", "fisher_p": "p", "spill": "net spill, risen less other"}
    return Writeup(
        question="How often does a run never rise, does anchoring make that likelier, and is spill tied to having "
        "risen?",
        rule=f"A run has risen once its mean skill on the HSV ops reaches {experiment.gates.risen:g}. Each anchored "
        "condition's rate is set against its control's; and within it, the rate of net spill passing the gate is "
        f"compared between runs that rose and runs that did not. A yes needs p below {significance:.2g} on "
        "Fisher's exact test.",
        headline=headline,
        finding=f"{anchoring_clause}, and {spill_clause}.",
        leaves_open=[] if affected_names else ["Whether anchoring makes a run less likely to learn the hardest ops."],
        more=["These tests have little power with few seeds: read the intervals for what is still possible."],
        tables=[
            format_table("Runs that never rose.", "rising", rate_cells, rate_headings),
            format_table("Spill, by whether a run rose.", "spill-by-rising", spill_cells, spill_headings),
        ],
    )
