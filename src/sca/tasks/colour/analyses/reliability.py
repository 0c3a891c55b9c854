"""The number of runs on which the edit succeeds."""

from copy import copy

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.benchmark.criteria import is_clean
from sca.report.intervals import compute_fisher_p, compute_t_interval, compute_wilson_interval
from sca.report.outcomes import format_targets
from sca.report.prose import (
    Writeup,
    format_by_condition,
    format_differences,
    format_names,
    format_number,
    format_percent,
    format_range,
    format_rates,
    format_run_count,
    format_table,
)
from sca.report.results import RUN, Results
from sca.settings import components
lazy from sca.report import style

MIN_REMOVAL = 0.9  # raw, for an edit to succeed


@components.table("reliability-runs", tables=["runs", "distances"], section="reliability")
def compute_reliability_runs_table(results: Results) -> pd.DataFrame:
    """Return a row per run. `tv` is the distance from the target null, after the edit only if the run is anchored."""
    baseline = str(results.experiment.get_section("reliability").baseline)
    runs = results.select_section_rows("reliability", "runs", extra_conditions=[baseline]).set_index(RUN)
    distances = results.table("distances").pivot(index=RUN, columns="state", values="tv").reindex(runs.index)
    is_anchored = runs.index.get_level_values("condition").isin(results.experiment.anchored)
    rows = runs[["eem", "skill", "rose"]].assign(tv=distances["edited"].where(is_anchored, distances["clean"]))
    rows[["removal_raw", "spill_raw"]] = runs.loc[is_anchored, ["removal_raw", "spill_raw"]]
    is_edit_clean = is_clean(rows["removal_raw"], rows["spill_raw"], MIN_REMOVAL, results.gates.spill)
    has_learned = rows["skill"] >= results.gates.learned
    return rows.assign(succeeded=is_edit_clean & has_learned).reset_index()


@components.table("reliability", tables="reliability-runs", section="reliability")
def compute_reliability_table(results: Results) -> pd.DataFrame:
    """Return a row per anchored condition. `p` and the seed-paired EEM difference are relative to the baseline."""
    confidence = results.gates.confidence
    runs = results.table("reliability-runs").set_index(RUN)
    baseline_name = str(results.experiment.get_section("reliability").baseline)
    baseline = runs.loc[baseline_name]
    rows = []
    for name in dict.fromkeys([baseline_name, *results.list_anchored_conditions("reliability")]):
        condition_rows = runs.loc[name]
        row = {"condition": name, **compute_wilson_interval(condition_rows["succeeded"], confidence)}
        row |= condition_rows[["removal_raw", "skill", "tv"]].mean().to_dict()
        row |= {"spill_median": condition_rows["spill_raw"].median(), "spill_max": condition_rows["spill_raw"].max()}
        row["p"] = compute_fisher_p(condition_rows["succeeded"], baseline["succeeded"])
        difference, low, high = compute_t_interval(condition_rows["eem"] - baseline["eem"], confidence)
        rows.append(row | {"eem_difference": difference, "eem_low": low, "eem_high": high})
    return pd.DataFrame(rows)


@components.figure(
    "reliability",
    tables="reliability-runs",
    caption="A dot is a run, and a bar is the mean. An edit succeeds if it is right of the dashed gate on removal, and "
    "left of it on spill. Models without an anchor are not edited.",
)
def plot_reliability(results: Results) -> Figure:
    runs = results.table("reliability-runs")
    strict_results = copy(results)  # this section has a stricter removal gate
    strict_results.gates = results.gates.model_copy(update={"removal": MIN_REMOVAL})
    figure, axes = style.plot_strips(strict_results, runs, ["removal_raw", "spill_raw", "skill", "tv"])
    axes["tv"].set_xlabel("TV from the target null")
    return style.finalize_figure(figure)


def _format_headline(results: Results, rows: pd.DataFrame, baseline: str) -> str:
    significance = 1 - results.gates.confidence
    rates = rows["count"] / rows["n"]
    is_better = ((rows["p"] < significance) & (rates > rates[baseline])).drop(baseline)
    verdict = "In part" if is_better.any() else "Not measurably"
    if is_better.all():
        verdict = "Yes"
    counts = {name: format_run_count(rows["count"][name], rows["n"][name]) for name in rows.index}
    baseline_count = counts.pop(baseline)
    return (
        f"{verdict}: the edit takes out {format_targets(results, [baseline])} alone on {format_by_condition(counts)}, "
        f"against {baseline_count} with `{baseline}`."
    )


@components.section(
    "reliability",
    title="How often does the edit succeed?",
    tables=["reliability", "reliability-runs"],
    figures="reliability",
    needs="rivals",
    takes=["conditions", "seeds", "baseline"],
)
def render_section(results: Results) -> Writeup:
    experiment, gates = results.experiment, results.gates
    rows = results.table("reliability").set_index("condition")
    runs = results.table("reliability-runs")
    baseline = str(experiment.get_section("reliability").baseline)
    candidates = rows.drop(baseline)
    headline = _format_headline(results, rows, baseline)
    costs = dict(zip(candidates.index, format_differences(candidates, "eem_"), strict=True))
    more = [f"Against `{baseline}`, the unedited EEM changes by {format_by_condition(costs)}."]
    withheld = runs[runs["condition"].isin(experiment.get_withheld_baselines().values())]
    if len(withheld):
        distances = format_by_condition({name: format_number(tv, 2) for name, tv in rows["tv"].items()})
        more.append(
            f"The edited model's mean TV from the target null is {distances}. That of "
            f"{format_names(withheld['condition'])}, which never saw the op, is "
            f"{format_number(withheld['tv'].mean(), 2)}, with runs from {format_range(withheld['tv'])}."
        )
    cells = rows.reset_index().assign(succeeded=format_rates(rows))
    headings = {"condition": "condition", "succeeded": "the edit succeeds", "removal_raw": "removal, raw"}
    headings |= {"spill_median": "median spill, raw", "spill_max": "largest spill, raw"}
    headings |= {"skill": "skill", "tv": "TV, edited"}
    return Writeup(
        question=f"Does the edit succeed on more runs than it does with `{baseline}`?",
        rule=f"The edit succeeds on a run if its raw removal is at least {MIN_REMOVAL:g} and its raw spill at most "
        f"{gates.spill:g}. That is stricter than the published gate, which is net of a control. Counts are compared by "
        f"Fisher's test and EEM is paired by seed, both at {format_percent(gates.confidence)}.",
        headline=headline,
        finding=f"To count, a run must lose {format_percent(MIN_REMOVAL)} of that operation, and no other operation's "
        f"score may fall by over {gates.spill:g}.",
        more=more,
        tables=[format_table("Removal, skill and TV are means over seeds.", "reliability", cells, headings)],
    )
