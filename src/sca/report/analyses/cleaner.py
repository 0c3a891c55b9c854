"""Whether any candidate's edit spills less than a baseline's, at no cost in task score."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import adjust_p_values, compute_difference_interval
from sca.report.outcomes import describe_damage_size, describe_outcome
from sca.report.prose import (
    Writeup,
    describe_used_runs,
    format_count,
    format_differences,
    format_few_names,
    format_names,
    format_number,
    format_range,
    format_table,
    join_sentences,
    recommend_seeds,
)
from sca.report.results import NO_VERDICT, Results
from sca.report.task_report import get_task_report
from sca.settings import components
from sca.settings.report import Thresholds
lazy from sca.report import style

VERDICT_TEMPLATES = {
    "cleaner": "The edit spills measurably less with {names}.",
    "cleaner, at a cost": "It spills measurably less with {names}, but at a cost to the task.",
    "spills more": "It spills measurably more with {names}.",
    "removes too little": "With {names}, it fails to remove the {group} on more runs.",
}


def judge_cleaner(row: pd.Series, gates: Thresholds) -> str:
    """Return the verdict on a candidate's `row` of the table `cleaner`."""
    if row["removes_less_often"]:
        return "removes too little"
    if not row["p"] < 1 - gates.confidence:  # also if it is NaN
        return "unresolved"
    if row["spill_difference"] > 0:
        return "spills more"
    return "cleaner, at a cost" if row["is_score_worse"] else "cleaner"


@components.table("cleaner", tables="runs", section="cleaner")
def compute_cleaner_table(results: Results) -> pd.DataFrame:
    """Return the raw spill and score of each anchored condition with the baseline's holdout, minus the baseline's.

    `p` is that of the difference in spill, after Holm's adjustment.
    """
    experiment = results.experiment
    task = experiment.task
    gates = results.gates
    baseline = experiment.conditions[str(experiment.get_section("cleaner").baseline)]
    runs = results.select_section_rows("cleaner", "runs", extra_conditions=[baseline.name])
    means = runs.groupby("condition")[["removal_raw", "spill_raw"]].mean()
    removal_rates = (runs["removal_raw"] >= gates.removal).groupby(runs["condition"]).mean()
    compared = results.select_compared_runs("cleaner", runs).set_index("seed")
    rows = []
    for name in results.list_anchored_conditions("cleaner"):
        has_same_holdout = experiment.conditions[name].get_holdout_identity() == baseline.get_holdout_identity()
        if name == baseline.name or not has_same_holdout:
            continue
        candidate_runs, baseline_runs = (compared[compared["condition"] == other] for other in (name, baseline.name))
        spill, score = (
            compute_difference_interval(candidate_runs[column], baseline_runs[column], gates.confidence)
            for column in ("spill_raw", task.score_column)
        )
        row = {"condition": name, "baseline": baseline.name, **means.loc[name]}
        for metric, interval in (("spill", spill), (task.score_column, score)):
            row |= {f"{metric}_{key}": interval[key] for key in ("difference", "low", "high")}
        row |= {key: spill[key] for key in ("n", "n_other", "p", "seeds_needed", "test")}
        row["is_score_worse"] = score["high"] < 0 if task.higher_is_better else score["low"] > 0
        row["removes_less_often"] = not removal_rates[name] or removal_rates[name] < removal_rates[baseline.name]
        rows.append(row)
    table = pd.DataFrame(rows)
    table["p"] = adjust_p_values(table["p"])
    learned = results.get_learned_conditions(runs)
    has_learned = table["condition"].isin(learned) & (baseline.name in learned)
    table["verdict"] = table.apply(judge_cleaner, axis=1, gates=gates).where(has_learned, NO_VERDICT)
    return table.drop(columns=["is_score_worse", "removes_less_often"])


@components.figure(
    "cleaner",
    tables="runs",
    caption="A dot is a run, and a bar is the mean. The dotted line is the baseline's mean. A good edit lies right of "
    "the dashed gate on removal and left of it on damage. All are as measured, with no control subtracted.",
)
def plot_cleaner(results: Results) -> Figure:
    task_report = get_task_report(results.experiment)
    labels = {
        "removal_raw": f"share of the {task_report.group_noun} removed",
        "spill_raw": f"damage to the worst other {task_report.group_noun}",
        results.experiment.task.score_column: task_report.score_noun,
    }
    baseline = str(results.experiment.get_section("cleaner").baseline)
    runs = results.select_section_rows("cleaner", "runs", extra_conditions=[baseline])
    candidates = dict.fromkeys([baseline, *results.list_anchored_conditions("cleaner")])
    names = [name for name in candidates if name in set(runs["condition"])]
    figure, axes = style.create_facets(list(labels), 3, 0.5 + 0.2 * len(names), 2, show_titles=False, sharex=False)
    for column, ax in axes.items():
        style.plot_strip(ax, results, runs, column, names)
        if baseline in names:
            baseline_mean = runs.loc[runs["condition"] == baseline, column].mean()
            style.plot_threshold(ax, baseline_mean, f"mean of {baseline}", vertical=True)
        ax.set_xlabel(labels[column])
    return style.finalize_figure(figure)


def _format_headline(results: Results, rows: pd.DataFrame, baseline_runs: pd.DataFrame) -> str:
    gates = results.gates
    baseline = rows["baseline"].iloc[0]
    if (rows["verdict"] == NO_VERDICT).all():
        return "No verdict: these models learned too little of the task."
    cleaner = rows.loc[rows["verdict"] == "cleaner", "condition"]
    if len(cleaner):
        return (
            f"The edit does measurably less damage with {format_few_names(cleaner)} than with the baseline "
            f"recipe, `{baseline}`, at no measurable cost to the task."
        )
    subject = f"None of the {len(rows)} changes is" if len(rows) > 1 else f"`{rows['condition'].iloc[0]}` is not"
    has_failure = ~(baseline_runs["removal_raw"] >= gates.removal) | (baseline_runs["spill_raw"] > gates.spill)
    clause = ", which is itself unreliable" if has_failure.any() else ""
    has_trade_off = (rows["verdict"] == "cleaner, at a cost").any()
    proviso = ", at no cost to the task," if has_trade_off else ""
    return f"{subject} measurably cleaner{proviso} than the baseline recipe, `{baseline}`{clause}."


@components.section(
    "cleaner",
    title="Is any edit cleaner?",
    tables=["cleaner", "runs"],
    figures="cleaner",
    needs="rivals",
    takes=["conditions", "seeds", "baseline"],
)
def render_section(results: Results) -> Writeup:
    task = results.experiment.task
    group = task.group_column
    gates = results.gates
    rows = results.table("cleaner")
    baseline = rows["baseline"].iloc[0]
    runs = results.select_section_rows("cleaner", "runs", extra_conditions=[baseline])
    baseline_runs = runs[runs["condition"] == baseline]
    sentences = [
        template.format(names=format_names(names), group=group)
        for verdict, template in VERDICT_TEMPLATES.items()
        if len(names := rows.loc[rows["verdict"] == verdict, "condition"])
    ]
    leaves_open = []
    unresolved = rows[rows["verdict"] == "unresolved"].set_index("condition")
    if len(unresolved):
        names = format_few_names(unresolved.index)
        sentences.append(
            f"With {names}, the mean raw spill is {format_range(unresolved['spill_raw'], 3)}, which these seeds cannot "
            f"tell from the {format_number(baseline_runs['spill_raw'].mean())} of `{baseline}`."
        )
        leaves_open.append(f"Whether the edit spills less or more with {names} than with `{baseline}`.")
    omitted = [
        name for name in results.list_anchored_conditions("cleaner") if name not in {baseline, *rows["condition"]}
    ]
    omission = f"Scored on other data, and so not compared: {format_few_names(omitted)}." if omitted else ""

    cells = rows.assign(spill=format_differences(rows, "spill_"))
    cells["score"] = format_differences(rows, f"{task.score_column}_")
    headings = results.get_headings(["condition", "removal_raw", "spill_raw"]) | {"spill": "Δ spill, raw", "p": "its p"}
    headings |= {"score": f"Δ {task.score_label}", "test": "test", "verdict": "verdict"}
    caption = f"Each candidate's means over all its runs, and its difference Δ from `{baseline}`."
    return Writeup(
        question=f"Does any condition damage the other {group}s less than `{baseline}` does, and keep its task score?",
        rule=f"A candidate is cleaner if it removes the {group} on as large a share of its runs, and its raw spill is "
        f"below the baseline's at p < {1 - gates.confidence:.2g}, after Holm's adjustment for "
        f"{format_count(len(rows), 'comparison')}. That has a cost if the interval puts its {task.score_label} "
        f"{'below' if task.higher_is_better else 'above'} the baseline's. The intervals are not adjusted.",
        headline=_format_headline(results, rows, baseline_runs),
        finding=join_sentences(
            f"The baseline's edit {describe_outcome(results, baseline_runs)}.",
            describe_damage_size(results, baseline_runs),
        ),
        caveat=join_sentences(describe_used_runs(rows, runs), omission),
        more=sentences,
        tables=[format_table(caption, "cleaner", cells, headings)],
        leaves_open=leaves_open,
        would_settle=recommend_seeds(unresolved["seeds_needed"], f"the difference in spill from `{baseline}`"),
    )
