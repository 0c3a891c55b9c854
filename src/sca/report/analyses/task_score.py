"""The task score of each condition, and its difference from the control's."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import compute_difference_interval
from sca.report.palette import GREY
from sca.report.prose import (
    MAX_HEADLINE_NAME_COUNT,
    Writeup,
    describe_used_runs,
    format_counts,
    format_few_names,
    format_names,
    format_number,
    format_percent,
    format_range,
    format_table,
    join_sentences,
)
from sca.report.results import Results
from sca.report.task_report import get_task_report
from sca.settings import components
from sca.settings.needs import get_baselines
lazy from sca.report import style


@components.figure(
    "task-score", tables="runs", caption="The held-out task score. A dot is a run, and a bar is the mean."
)
def plot_task_score(results: Results) -> Figure:
    score = results.experiment.task.score_column
    runs = results.select_section_rows("task-score", "runs")
    columns = [score, f"net_{score}"] if runs[f"net_{score}"].notna().any() else [score]
    figure, axes = style.plot_strips(results, runs, columns)
    if "ceiling" in runs:
        ceilings = runs.groupby("condition", sort=False)["ceiling"].first()
        axes[score].plot(ceilings.to_numpy(), range(len(ceilings)), "<", color=GREY, ms=4, label="ceiling")
    return style.finalize_figure(figure)


def _compare_with_controls(results: Results) -> pd.DataFrame:
    """Return the interval of each condition's score minus its control's, unless it has the control's own runs."""
    experiment = results.experiment
    runs = results.select_compared_runs("task-score", results.select_with_controls("task-score", "runs"))
    runs = runs.set_index("seed")
    rows = []
    for name, control in get_baselines(experiment, "task-score").items():
        scores = [runs.loc[runs["condition"] == other, experiment.task.score_column] for other in (name, control)]
        interval = compute_difference_interval(scores[0], scores[1], experiment.gates.confidence)
        if not interval["low"] == interval["high"] == 0:
            rows.append({"condition": name, "baseline": control, **interval})
    return pd.DataFrame(rows, columns=["condition", "baseline", "n", "n_other", "low", "high"])


def _group_by_direction(intervals: pd.DataFrame) -> dict[str, pd.Series]:
    """Map "lower" and "higher" to the conditions whose interval lies on that side of zero, if there are any."""
    masks = {"lower": intervals["high"] < 0, "higher": intervals["low"] > 0}
    return {direction: intervals.loc[mask, "condition"] for direction, mask in masks.items() if mask.any()}


def _format_headline(results: Results, runs: pd.DataFrame, intervals: pd.DataFrame) -> str:
    """Return the headline for `runs`, from the `intervals` that are defined."""
    if runs["diverged"].any():  # which is a cost that no mean shows
        names = format_few_names(runs.loc[runs["diverged"], "condition"])
        return f"Not every run of {names} finished, so the means understate what can go wrong."
    clauses = [f"{side} with {format_few_names(names)}" for side, names in _group_by_direction(intervals).items()]
    if clauses:
        score_noun = get_task_report(results.experiment).score_noun
        return f"The {score_noun} is measurably {' and '.join(clauses)} than with the control."
    if intervals.empty:
        percentages = format_range(100 * runs["skill"], 0)
        return f"The models get {percentages}% of the way from guessing to the best possible score."
    if set(intervals["condition"]) <= set(results.experiment.anchored):
        return "Anchoring had no measurable cost on the task."
    return "No condition had a measurable cost on the task."


@components.section("task-score", title="Task score", tables="runs", figures="task-score")
def render_section(results: Results) -> Writeup:
    task = results.experiment.task
    task_report = get_task_report(results.experiment)
    runs = results.select_section_rows("task-score", "runs")
    groups = runs.groupby("condition", sort=False)
    metrics = [task.score_column, f"net_{task.score_column}", "skill", *task_report.extra_skill_columns]
    finished_counts = format_counts(groups[task.score_column].count(), groups.size())
    means = groups[metrics].mean().assign(finished=finished_counts).reset_index()

    comparisons = _compare_with_controls(results)
    intervals = comparisons.dropna(subset="low")
    sentences = [
        f"The {task_report.score_noun} is measurably {direction} with {format_names(names)}."
        for direction, names in _group_by_direction(intervals).items()
        if len(names) > MAX_HEADLINE_NAME_COUNT or runs["diverged"].any()
    ]
    unresolved = intervals[(intervals["low"] <= 0) & (intervals["high"] >= 0)]
    if len(unresolved):
        sentences.append(
            f"For {format_few_names(unresolved['condition'])}, the difference from the control's {task.score_label} "
            f"could lie anywhere from {format_number(unresolved['low'].min(), signed=True)} to "
            f"{format_number(unresolved['high'].max(), signed=True)}."
        )
    headings = {"condition": "condition", "finished": "runs that finished"} | results.get_headings(metrics)
    return Writeup(
        question="What does each condition cost, or gain, on the task itself?",
        rule=f"The task score, {task.score_label}, is {task_report.score_definition}. Skill rescales it from the floor "
        "(0) to the ceiling (1). A difference from the control is measurable if its "
        f"{format_percent(results.gates.confidence)} interval leaves out zero, with no adjustment for their number. "
        f"Net {task.score_label} is defined only at the control's seeds.",
        headline=_format_headline(results, runs, intervals),
        finding=join_sentences(
            f"Mean skill is {format_range(means['skill'])}, and that of single runs {format_range(runs['skill'])}.",
            *sentences,
        ),
        caveat=describe_used_runs(intervals, results.select_with_controls("task-score", "runs")),
        tables=[format_table("Means over the runs that finished.", "runs", means, headings)],
    )
