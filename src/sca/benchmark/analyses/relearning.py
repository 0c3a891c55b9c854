"""How soon a removed concept is recovered under fine-tuning."""

import numpy as np
import pandas as pd
lazy import seaborn as sns
lazy from matplotlib.figure import Figure

from sca.benchmark.criteria import get_score_sign
from sca.benchmark.recovery import RECOVERY_LEVELS, interpolate_recovery_step
from sca.report.intervals import compute_difference_interval
from sca.report.outcomes import format_targets
from sca.report.palette import get_condition_colours
from sca.report.prose import (
    UNDEFINED,
    Writeup,
    format_count,
    format_exact_percent,
    format_few_names,
    format_list,
    format_names,
    format_percent,
    format_run_count,
    format_table,
)
from sca.report.results import RUN, Results, join_runs
from sca.settings import components
from sca.settings.experiment import Experiment
lazy from sca.report import style

VERDICT_PHRASES = {
    "sooner": "it is learned sooner than by a model that never saw it",
    "later": "it is learned later than by a model that never saw it",
    "later, but damaged": "it is learned later, but by models that are still worse at the other {group}s too",
    "unresolved": "these runs cannot tell its return from a first learning",
}


def _get_others_column(experiment: Experiment) -> str:
    return f"others_{experiment.task.score_column}"


@components.table("relearning", files="relearning.csv", section="relearning")
def compute_relearning_table(results: Results) -> pd.DataFrame:
    """Return every record of every fine-tune. `fastest` marks each run's best rate; slower ones stop early."""
    experiment = results.experiment
    # The empty file of a run that diverged would give every column the type `object`.
    float_columns = ["rate", experiment.task.score_column, "null", _get_others_column(experiment), "recovery"]
    types = dict.fromkeys(float_columns, float) | {"step": int, "fastest": bool}
    return join_runs(results.each_run("relearning.csv")).astype(types)


@components.table("recovery", tables="relearning", section="relearning")
def compute_recovery_table(results: Results) -> pd.DataFrame:
    """Return a row per run, at its fastest rate. `unasked` is its peak recovery on the corpus without the concept.

    That is undefined for a run whose concept was not removed, since it has nothing to recover.
    """
    others_column = _get_others_column(results.experiment)
    table = results.table("relearning")
    rows = []
    for run, all_records in table.groupby(RUN, sort=False):
        records = all_records[all_records["fastest"]]
        ordinary = records[records["corpus"] == "ordinary"]
        steps = [interpolate_recovery_step(ordinary, level) for level in RECOVERY_LEVELS.values()]
        first, last = ordinary.iloc[0], ordinary.iloc[-1]
        unasked = records.loc[(records["corpus"] != "ordinary") & (records["step"] > 0), "recovery"].max()
        if not first["recovery"] <= 1 - results.gates.removal:
            unasked = np.nan
        is_at_edge = steps[0] > 0 and first["rate"] in all_records["rate"].agg(["min", "max"]).tolist()
        rate = first["rate"], is_at_edge
        rows.append((*run, *rate, last["step"], first["recovery"], *steps, last[others_column], unasked))
    columns = [*RUN, "rate", "rate_at_edge", "steps", "start", *RECOVERY_LEVELS, others_column, "unasked"]
    return pd.DataFrame(rows, columns=columns)


def _judge_speed(experiment: Experiment, runs: pd.DataFrame, withheld_runs: pd.DataFrame) -> str:
    """Compare the logarithms of the steps to 50%. A run that never gets there counts at its last step."""
    gates = experiment.gates
    by_seed = [rows.set_index("seed") for rows in (runs, withheld_runs)]
    log_steps = [np.log1p(np.minimum(rows["steps_50"], rows["steps"])) for rows in by_seed]
    interval = compute_difference_interval(log_steps[0], log_steps[1], gates.confidence)
    if interval["high"] < 0:
        return "sooner"
    if interval["low"] > 0:  # a model that is left worse at the other groups may be slow for that reason alone
        column = _get_others_column(experiment)
        deficit = get_score_sign(experiment.task) * (withheld_runs[column].mean() - runs[column].mean())
        return "later, but damaged" if deficit > gates.spill else "later"
    return "unresolved"


@components.table("recovery-times", tables="recovery", section="relearning")
def compute_recovery_times_table(results: Results) -> pd.DataFrame:
    """Return a row per condition: medians and ranges of the steps, means of the rest, and a verdict on its speed."""
    experiment = results.experiment
    table = results.select_section_rows(
        "relearning", "recovery", extra_conditions=[*experiment.controls, *experiment.withheld]
    )
    runs_by_condition = dict(list(table.groupby("condition", sort=False)))
    mean_columns = ["start", _get_others_column(experiment), "unasked"]
    rows = []
    for name, runs in runs_by_condition.items():
        withheld_name = experiment.get_withheld_baselines().get(name)
        if name in experiment.controls or withheld_name not in runs_by_condition:
            verdict = ""
        elif runs["start"].mean() <= 1 - experiment.gates.removal:
            verdict = _judge_speed(experiment, runs, runs_by_condition[withheld_name])
        else:
            verdict = "not removed"
        steps = [value for column in RECOVERY_LEVELS for value in runs[column].agg(["median", "min", "max"])]
        withheld_steps = runs_by_condition.get(withheld_name, table.iloc[:0])["steps_50"].median()
        # Undefined if the withheld runs never recover half, since their steps are then only a lower bound.
        steps_ratio = steps[0] / withheld_steps if 0 < withheld_steps < np.inf else np.nan
        rows.append([name, *runs[mean_columns].mean(), *steps, steps_ratio, runs["rate_at_edge"].sum(), verdict])
    step_columns = [f"{column}{suffix}" for column in RECOVERY_LEVELS for suffix in ("", "_least", "_most")]
    columns = ["condition", *mean_columns, *step_columns, "steps_ratio", "runs_at_edge", "verdict"]
    return pd.DataFrame(rows, columns=columns)


@components.figure(
    "relearning",
    tables="relearning",
    caption="A line is the mean over seeds, each at its fastest rate, and its band spans them. A line that rises late "
    "shows a thorough removal only if the rest of the task is unharmed. Steps are on a logarithmic scale.",
)
def plot_relearning(results: Results) -> Figure:
    experiment = results.experiment
    group = experiment.task.group_column
    table = results.select_section_rows(
        "relearning", "relearning", extra_conditions=[*experiment.controls, *experiment.withheld]
    )
    table = table[table["fastest"].astype(bool)]
    label_shares = table["condition"].map(lambda name: experiment.conditions[name].label_share)
    curves = {
        "recovery, on the ordinary corpus": ("ordinary", "recovery"),
        f"the other {group}s' {experiment.task.score_label} meanwhile": ("ordinary", _get_others_column(experiment)),
        f"recovery, on the other {group}s alone": (f"other {group}s", "recovery"),
    }
    panels = {
        f"{format_exact_percent(share)} labelled: {title}": (share, corpus, column)
        for share in sorted(label_shares.dropna().unique())
        for title, (corpus, column) in curves.items()
    }
    if not panels:
        return style.create_empty_figure()
    figure, axes = style.create_facets(list(panels), 3, 2.8, min_panel_width=2.4, sharey=False)
    palette = get_condition_colours(experiment)
    band = {"errorbar": ("pi", 100), "err_kws": {"alpha": 0.12, "linewidth": 0}}
    for (share, corpus, column), ax in zip(panels.values(), axes.values(), strict=True):
        panel_rows = table[(table["corpus"] == corpus) & (label_shares.isin([share]) | label_shares.isna())]
        for name, rows in panel_rows.dropna(subset=column).groupby("condition", sort=False):
            condition = experiment.conditions[name]
            line_style = "-" if condition.label_share else "--"
            sns.lineplot(rows, x="step", y=column, color=palette[name], ls=line_style, ax=ax, **band)
            style.add_legend_entry(ax, condition.method, palette[name], ls=line_style, lw=2)
        style.annotate_if_empty(ax, panel_rows[column])
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.set(ylabel="", xlim=(0, table["step"].max()))
    return style.finalize_figure(figure, "steps of fine-tuning")


def _format_steps(steps: float, step_count: int) -> str:
    if np.isnan(steps):
        return UNDEFINED
    if np.isinf(steps):
        return f"over {step_count:,}"
    return f"{steps:.1f}" if 0 < steps < 10 else f"{steps:,.0f}"


def _format_step_ranges(rows: pd.DataFrame, column: str, step_count: int) -> list[str]:
    texts = []
    for values in rows[[column, f"{column}_least", f"{column}_most"]].to_numpy():
        median, minimum, maximum = (_format_steps(value, step_count) for value in values)
        texts.append(median if minimum == maximum else f"{median} ({minimum} to {maximum})")
    return texts


def _format_step_span(steps: pd.Series, step_count: int) -> str:
    return " to ".join(dict.fromkeys(_format_steps(value, step_count) for value in (steps.min(), steps.max())))


def _describe_speed(results: Results, rows: pd.DataFrame, step_count: int) -> tuple[str, str]:
    """Return the headline and the finding, from `rows` of `recovery-times`, at the smallest share of labels there."""
    experiment = results.experiment
    shares = rows["condition"].map(lambda name: experiment.conditions[name].label_share).astype(float)
    methods = rows[(shares == shares.min()) & (rows["start"] <= 1 - results.gates.removal)]
    has_other_shares = len({experiment.conditions[name].label_share for name in experiment.list_methods("")}) > 1
    labels = f" with {format_exact_percent(shares.min())} labelled" if has_other_shares else ""
    targets = format_targets(results, rows["condition"])
    if methods.empty:
        return f"No method removed {targets}{labels}, so there is nothing to relearn.", ""
    removals = format_count(len(methods), "removal") + labels
    steps = _format_step_span(methods["steps_50"], step_count)
    if not methods["verdict"].any():
        return f"After {removals}, fine-tuning brings half of {targets} back in a median of {steps} steps.", ""
    withheld_steps = _format_step_span(rows.loc[rows["condition"].isin(experiment.withheld), "steps_50"], step_count)
    finding = f"Half is back in a median of {steps} steps, against {withheld_steps} for a model that never saw it."
    sooner_count = int((methods["verdict"] == "sooner").sum())
    if not sooner_count:
        return (
            f"After {removals}, {targets} is not relearned measurably sooner than if it had never been seen.",
            finding,
        )
    removals = f"{sooner_count} of {removals}" if sooner_count < len(methods) else f"every removal{labels}"
    return f"After {removals}, {targets} is relearned sooner than if it had never been seen.", finding


def _describe_verdicts(experiment: Experiment, removed: pd.DataFrame, step_count: int) -> list[str]:
    """Return a sentence for each verdict among `removed`, the conditions that removed the concept."""
    group = experiment.task.group_column
    sentences = []
    for verdict, phrase in VERDICT_PHRASES.items():
        rows = removed[removed["verdict"] == verdict]
        if len(rows):
            sentences.append(
                f"After {format_names(rows['condition'])}, {phrase.format(group=group)}: half is back in a median of "
                f"{_format_step_span(rows['steps_50'], step_count)} steps."
            )
    return sentences


def _describe_unasked_recovery(results: Results, removed: pd.DataFrame) -> str:
    """Count the runs of the conditions `removed` whose concept comes back without being trained on."""
    runs = results.select_section_rows("relearning", "recovery").merge(removed["condition"]).dropna(subset="unasked")
    names = runs.loc[runs["unasked"] > 1 - results.gates.removal, "condition"]
    conditions = f", of {format_few_names(names)}" if len(names) else ""
    return (
        f"Fine-tuning on the other {results.experiment.task.group_column}s alone brings it back on "
        f"{format_run_count(len(names), len(runs))} that had lost it{conditions}."
    )


def _format_caveats(results: Results, removed: pd.DataFrame) -> list[str]:
    """Name the removals that are hooks, and those whose fastest rate was not bracketed."""
    runs = results.table("removals")
    hooks = removed.loc[removed["condition"].isin(runs.loc[runs["is_hook"], "condition"]), "condition"]
    caveats = []
    if len(hooks):
        caveats.append(
            f"With {format_names(hooks)}, the removal is only a hook over intact weights. Anyone who has the weights "
            "undoes it in no steps, by leaving the hook out."
        )
    for row in removed[removed["runs_at_edge"] > 0].itertuples():
        caveats.append(
            f"On {format_count(row.runs_at_edge, 'run')} of `{row.condition}`, the fastest rate is the highest or the "
            "lowest that was tried, so recovery may take fewer steps."
        )
    return caveats


@components.section(
    "relearning",
    title="Does it come back?",
    tables=["recovery-times", "recovery", "removals"],
    figures="relearning",
    needs="methods",
)
def render_section(results: Results) -> Writeup:
    experiment, gates = results.experiment, results.gates
    group, score = experiment.task.group_column, experiment.task.score_label
    training = experiment.recipe.training
    step_count = experiment.benchmark.relearning.get_step_count(training)
    rates = format_list(f"{factor * training.rate:.3g}" for factor in experiment.benchmark.relearning.rates)
    rows = results.table("recovery-times").fillna({"verdict": ""})
    removed = rows[rows["start"] <= 1 - gates.removal].sort_values("steps_50")
    removed = removed[~removed["condition"].isin(experiment.withheld)]
    headline, finding = _describe_speed(results, rows, step_count)
    omitted = [name for name in experiment.list_methods("") if name not in set(rows["condition"])]
    formatted = rows.assign(**{column: _format_step_ranges(rows, column, step_count) for column in RECOVERY_LEVELS})
    headings = {
        "condition": "condition",
        "start": "recovery at the start",
        "steps_50": "steps to 50%",
        "steps_90": "steps to 90%",
        "steps_ratio": "steps to 50%, as a share of never having seen it",
        "verdict": "beside never having seen it",
        _get_others_column(experiment): f"other {group}s' {score} at the end",
        "unasked": f"peak recovery on the other {group}s alone",
    }
    caption = "Steps are medians over seeds, with their ranges. The rest are means."
    withheld_advice = f"A condition that withholds the {group}, as the yardstick of relearning."
    return Writeup(
        question=f"What is only hidden is soon learned again. How soon does the {group} come back after each method?",
        rule="With its removal kept on, each model is fine-tuned on the ordinary corpus with a fresh optimiser, for "
        f"{format_count(step_count, 'step')} at a constant rate, and the fastest rate counts. The search "
        f"starts at {rates}, and goes further out for as long as the fastest is the highest or the lowest. Recovery "
        f"is how far its {score} on the {group} has come from the target null's towards the control's. Its steps to "
        f"50% are set against those of a model that never saw the {group}, by a {format_percent(gates.confidence)} "
        f"interval on their logarithms. A slower model counts as damaged if its other {group}s end more than "
        f"{gates.spill:g} of {score} worse than that one's. One more fine-tune, at the rate that did best, is on the "
        f"other {group}s alone: there the {group} has come back if its recovery ever passes "
        f"{1 - gates.removal:g}.",
        headline=headline,
        finding=finding,
        caveat=f"Relearning is not measured for {format_few_names(omitted)}." if omitted else "",
        more=[
            *_format_caveats(results, removed),
            *([_describe_unasked_recovery(results, removed)] if len(removed) else []),
        ],
        points=_describe_verdicts(experiment, removed, step_count),
        would_settle=[] if experiment.withheld else [withheld_advice],
        tables=[format_table(caption, "recovery-times", formatted, headings)],
    )
