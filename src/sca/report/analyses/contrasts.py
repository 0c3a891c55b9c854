"""Each condition against its control or a `baseline`, with intervals. Diverged runs count in every rate."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import (
    compute_difference_interval,
    compute_fisher_p,
    compute_t_interval,
    compute_wilson_interval,
)
from sca.report.palette import get_condition_colours
from sca.report.prose import (
    Table,
    Writeup,
    describe_used_runs,
    format_count,
    format_differences,
    format_list,
    format_names,
    format_percent,
    format_rates,
    format_subset,
    format_table,
    join_sentences,
)
from sca.report.results import RUN, Results
from sca.report.task_report import get_task_report
from sca.settings import components
from sca.settings.needs import get_baselines
lazy from sca.report import style

OUTCOMES = ["rose", "kept", "selective"]
UNPLOTTED_METRICS = ("removal", "spill", "landing")


def _get_metric_names(results: Results) -> dict[str, str]:
    """Return the columns of `runs` to compare, each with its name in a sentence."""
    task = results.experiment.task
    return {
        task.score_column: get_task_report(results.experiment).score_noun,
        **results.get_headings(get_task_report(results.experiment).extra_skill_columns),
        "margin": f"{task.group_column} margin",
        "removal_raw": "raw removal",
        "spill_raw": "raw spill",
        "removal": "net removal",
        "spill": "net spill",
        "landing": "landing",
    }


def group_runs_by_condition(results: Results, section: str) -> dict[str, pd.DataFrame]:
    """Return the runs of each condition of `section`, and of each of their baselines, indexed by seed."""
    runs = results.select_section_rows(section, "runs", get_baselines(results.experiment, section).values())
    return dict(list(runs.set_index("seed").groupby("condition", sort=False)))


@components.table("condition-means", tables="runs")
def compute_condition_means_table(results: Results) -> pd.DataFrame:
    """Return each condition's mean score, removal and spill over its runs, with Student's interval."""
    rows = []
    for name, runs in group_runs_by_condition(results, "condition-means").items():
        row = {"condition": name, "runs": int((~runs["diverged"]).sum())}
        for metric in runs.filter([results.experiment.task.score_column, "removal_raw", "spill_raw"]):
            mean, low, high = compute_t_interval(runs[metric], results.gates.confidence)
            row |= {metric: mean, f"{metric}_low": low, f"{metric}_high": high}
        rows.append(row)
    return pd.DataFrame(rows)


@components.table("contrasts", tables="runs", section="contrasts")
def compute_contrasts_table(results: Results) -> pd.DataFrame:
    """Return each condition's mean minus its baseline's, with an interval, for each metric."""
    groups = {
        name: results.select_compared_runs("contrasts", runs.reset_index()).set_index("seed")
        for name, runs in group_runs_by_condition(results, "contrasts").items()
    }
    confidence = results.gates.confidence
    rows = []
    for name, baseline in get_baselines(results.experiment, "contrasts").items():
        for metric in groups[name].filter(list(_get_metric_names(results))):
            interval = compute_difference_interval(groups[name][metric], groups[baseline][metric], confidence)
            rows.append({"condition": name, "control": baseline, "measure": metric, **interval})
    return pd.DataFrame(rows)


def compute_rates(results: Results, section: str) -> pd.DataFrame:
    """Return the rate of each outcome in each condition of `section`, with Fisher's p against its baseline."""
    groups = group_runs_by_condition(results, section)
    baselines = get_baselines(results.experiment, section)
    rows = []
    for name, runs in groups.items():
        for outcome in runs.filter(OUTCOMES):
            values = runs[outcome].dropna()
            rate = compute_wilson_interval(values, results.gates.confidence)
            p = compute_fisher_p(values, groups[baselines[name]][outcome].dropna()) if name in baselines else None
            rows.append({"condition": name, "outcome": outcome, **rate, "p": p})
    return pd.DataFrame(rows, columns=["condition", "outcome", "count", "n", "low", "high", "p"])


@components.table("rates", tables="runs")
def compute_rates_table(results: Results) -> pd.DataFrame:
    """Return how many runs rose, kept the anchor and stayed within the spill gate."""
    return compute_rates(results, "contrasts")


@components.figure(
    "contrasts",
    tables=["contrasts", "runs"],
    caption="Each run less its baseline at the same seed, or less the baseline's mean if they are not paired. A bar is "
    "the mean. The band is the interval of that difference; one that crosses zero is unresolved.",
)
def plot_contrasts(results: Results) -> Figure:
    table = results.select_section_rows("contrasts", "contrasts")
    runs = results.select_compared_runs("contrasts", results.select_section_rows("contrasts", "runs"))
    names = list(table["condition"].unique())
    runs = runs[runs["condition"].isin(names)]
    # The figure's `conditions` may leave out the baselines.
    all_runs = Results(results.experiment, results.inputs).select_section_rows("contrasts", "runs", table["control"])
    palette = get_condition_colours(results.experiment)
    metrics = [metric for metric in _get_metric_names(results) if metric in runs and metric not in UNPLOTTED_METRICS]
    figure, axes = style.create_strip_panels(metrics, names, min_panel_width=1.9)
    for metric, ax in axes.items():
        rows = table[table["measure"] == metric].set_index("condition").loc[names]
        values = results.select_compared_runs("contrasts", all_runs).set_index(RUN)[metric]
        baselines = runs["condition"].map(rows["control"])
        at_same_seed = values.reindex(pd.MultiIndex.from_arrays([baselines, runs["seed"]])).set_axis(runs.index)
        is_paired = runs["condition"].map(rows["test"]) == "paired"
        differences = runs[metric] - at_same_seed.where(is_paired, baselines.map(values.groupby("condition").mean()))
        style.plot_strip(ax, results, runs.assign(net=differences), "net", names)
        ax.hlines(range(len(names)), rows["low"], rows["high"], [palette[name] for name in names], lw=6, alpha=0.25)
        if rows["low"].notna().any():
            style.add_legend_entry(ax, f"{results.gates.confidence:.0%} interval", lw=6, alpha=0.25)
        style.plot_threshold(ax, 0, vertical=True)
        ax.set_xlabel("Δ " + results.get_heading(metric).removesuffix(", best slice"))
    return style.finalize_figure(figure)


def _describe_baseline(results: Results) -> str:
    baseline = results.experiment.get_section("contrasts").baseline
    return f"`{baseline}`" if baseline else "the control"


def _describe_contrasts(results: Results, tested: pd.DataFrame, significant: pd.DataFrame) -> str:
    """Return the finding, from the contrasts that have an interval and those whose interval excludes zero."""
    conditions = tested["condition"]
    metric_names = _get_metric_names(results)
    significant = significant.assign(direction=["higher" if low > 0 else "lower" for low in significant["low"]])
    # Metrics that differ in the same direction on the same conditions share a clause.
    metrics_by_predicate: dict[str, list[str]] = {}
    for (metric, direction), rows in significant.groupby(["measure", "direction"], sort=False):
        predicate = f"{direction} with {format_subset(rows['condition'], conditions)}"
        metrics_by_predicate.setdefault(predicate, []).append(metric_names[metric])
    clauses = [
        f"{format_list(metrics)} {'is' if len(metrics) == 1 else 'are'} {predicate}"
        for predicate, metrics in metrics_by_predicate.items()
    ]
    sentences = [f"Against {_describe_baseline(results)}, {'; '.join(clauses)}."] if clauses else []
    unchanged = tested.loc[~tested["measure"].isin(significant["measure"]), "measure"].unique()
    if len(unchanged):
        names = format_list(metric_names[metric] for metric in unchanged)
        sentences.append(f"Nothing stands out in {names}.")
    return join_sentences(*sentences)


def _pivot_cells(rows: pd.DataFrame, column: str, cells: list[str]) -> pd.DataFrame:
    """Arrange `cells`, one for each of `rows`, with a row per condition and a column per value of `column`."""
    table = rows.assign(cell=cells).pivot(index="condition", columns=column, values="cell")
    return table.loc[rows["condition"].unique(), rows[column].unique()].reset_index()


def _format_contrasts(results: Results, rows: pd.DataFrame, caption: str) -> Table:
    """Format `rows` with a column per metric, and the tests that each condition's intervals come from."""
    cells = _pivot_cells(rows, "measure", format_differences(rows))
    tests = rows.dropna(subset="low").groupby("condition")["test"].unique()
    cells["test"] = cells["condition"].map(tests.map(", ".join))
    headings = {metric: f"Δ {results.get_heading(metric)}" for metric in rows["measure"].unique()}
    return format_table(caption, "contrasts", cells, {"condition": "condition", **headings, "test": "test"})


@components.section(
    "contrasts",
    title="Contrasts between conditions",
    tables=["contrasts", "rates", "runs"],
    figures="contrasts",
    needs=["baseline", "seeds"],
    takes=["conditions", "seeds", "baseline"],
)
def render_section(results: Results) -> Writeup:
    confidence = format_percent(results.gates.confidence)
    contrasts = results.select_section_rows("contrasts", "contrasts")
    baseline = _describe_baseline(results)
    tested = contrasts[contrasts["low"].notna()]
    significant = tested[(tested["low"] > 0) | (tested["high"] < 0)]
    headline = "No condition has enough finished runs for an interval."
    if len(tested):
        total = format_count(len(tested), "difference")
        chance_count = len(tested) * (1 - results.gates.confidence)
        headline = f"{len(significant)} of {total} from {baseline} stand out from the noise"
        headline += f", where chance alone would give about {chance_count:.0f}." if chance_count >= 1 else "."

    caption = f"Δ, the difference from {baseline.strip('`')}, with its {confidence} interval."
    is_plotted = ~contrasts["measure"].isin(UNPLOTTED_METRICS)  # one table of every metric is too wide for the page
    tables = [_format_contrasts(results, rows, caption) for _, rows in contrasts.groupby(is_plotted, sort=False)]
    conditions = results.experiment.conditions
    other_holdouts = [
        name
        for name, other in get_baselines(results.experiment, "contrasts").items()
        if conditions[name].get_holdout_identity() != conditions[other].get_holdout_identity()
    ]
    caveat = f"The held-out data of {format_names(other_holdouts)} is not that of {baseline}." if other_holdouts else ""
    runs = results.select_section_rows("contrasts", "runs", contrasts["control"])
    rates = results.table("rates")
    p_values = [f", p = {p:.2g}" if pd.notna(p) else "" for p in rates["p"]]
    rate_cells = [rate + p_value for rate, p_value in zip(format_rates(rates), p_values, strict=True)]
    rates = _pivot_cells(rates, "outcome", rate_cells)
    return Writeup(
        question=f"Which differences from {baseline} are larger than the noise between seeds?",
        rule=f"Differences of means carry {confidence} t intervals: paired over the seeds that both have, or "
        "Welch's if they share too few. Rates carry Wilson intervals and Fisher's exact test. Nothing is corrected for "
        "the number of comparisons. A run that diverged has no scores, and counts as a failure in every rate.",
        headline=headline,
        finding=join_sentences(_describe_contrasts(results, tested, significant), caveat),
        caveat=describe_used_runs(tested.rename(columns={"control": "baseline"}), runs),
        more=["An interval that covers zero does not show that there is no difference, least of all with few seeds."],
        tables=[
            *tables,
            format_table(f"Rates, with their {confidence} intervals.", "rates", rates, results.get_headings(rates)),
        ],
    )
