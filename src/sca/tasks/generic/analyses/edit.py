"""The loss of each group before and after the main edit."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.benchmark.criteria import OVER_UNLEARNING_REMOVAL
from sca.report.outcomes import (
    describe_damage,
    describe_damage_by_condition,
    describe_damage_size,
    describe_outcome,
    format_targets,
)
from sca.report.palette import GREY
from sca.report.prose import (
    Writeup,
    format_number,
    format_percent,
    format_range,
    format_run_count,
    format_table,
    join_sentences,
)
from sca.report.ratios import NEAR_ZERO
from sca.report.results import Results
from sca.settings import components
from sca.settings.edits import MAIN_EDIT
from sca.tasks.generic.analyses.runs import read_group_losses
lazy from sca.report import style

MAX_PANEL_COUNT = 8
RUN_HEADINGS = {
    "condition": "condition",
    "seed": "seed",
    "pre_edit_loss_increase": "pre-edit loss increase",
    "increase": "increase",
    "null_increase": "along a null direction",
    "withheld_increase": "if withheld",
    "removal_raw": "removal, raw",
    "spill_raw": "spill, raw",
}
GROUP_HEADINGS = {
    "condition": "condition",
    "edit": "edit",
    "group": "group",
    "unedited": "loss before",
    "loss": "after",
    "increase": "increase",
}


@components.figure(
    "dose-response",
    tables="group-losses",
    caption="The increase in held-out loss against the dose of the edit, for the anchored group and then for those "
    "that the edit costs most. A dot is a run, and a line is the mean. The band spans the same edit along null "
    "directions. A selective edit raises only the first panel's loss.",
)
def plot_dose_response(results: Results) -> Figure:
    losses = results.select_anchored_rows("edit", read_group_losses(results))
    losses = losses[(losses["edit"] == MAIN_EDIT) | (losses["dose"] == 0)]
    if losses.empty:
        return style.create_empty_figure()
    own = losses[losses["direction"] == 0]
    null = losses[(losses["direction"] > 0) | (losses["dose"] == 0)]
    groups = own.sort_values(["is_concept", "increase"], ascending=False)["group"].unique()
    figure, axes = style.create_facets(list(groups[:MAX_PANEL_COUNT]))
    for group, ax in axes.items():
        band = null[null["group"] == group].groupby("dose")["increase"].agg(["min", "max"])
        ax.fill_between(band.index, band["min"], band["max"], color=GREY, alpha=0.3, label="null directions")
        style.plot_mean_curves(ax, results, own[own["group"] == group], "dose", "increase")
    return style.finalize_figure(figure, "dose", "increase in loss, in nats")


def _describe_condition(name: str, runs: pd.DataFrame, results: Results) -> str:
    concept = results.experiment.conditions[name].recipe.task.concept
    means = runs.mean(numeric_only=True)
    if pd.isna(means["increase"]):
        return f"With `{name}`, no run has a score."
    changes = {column: format_number(value, signed=True) for column, value in means.items()}
    removal = ""
    if means["removal_raw"] > OVER_UNLEARNING_REMOVAL:
        removal = (
            f"That is {format_number(means['removal_raw'], 1)} times the way to a model that was not trained on it, "
            "which is over-unlearning: the edit damages more than that training added."
        )
    elif pd.notna(means["removal_raw"]):
        removal = f"That is {format_percent(means['removal_raw'])} of the way to a model that was not trained on it."
    elif pd.notna(means["withheld_increase"]):
        removal = (
            f"Withholding it changes its loss by {changes['withheld_increase']}, too little to measure a removal by."
        )
    return join_sentences(
        f"With `{name}`, on average, the edit changes the loss on `{concept}` by {changes['increase']} nats.",
        removal,
        f"Along a null direction, the largest change is {format_number(runs['null_increase'].max(), signed=True)}.",
        f"The mean raw spill is {changes['spill_raw']}.",
        pd.notna(means["pre_edit_loss_increase"])
        and "Before any edit, anchoring changes the loss on a run's worst group by "
        f"{changes['pre_edit_loss_increase']} on average.",
    )


def _format_headline(runs: pd.DataFrame, results: Results) -> str:
    gates = results.gates

    def format_runs(is_counted: pd.Series) -> str:
        return format_run_count(is_counted.sum(), len(runs))

    effect = describe_outcome(results, runs)
    if runs["removal_raw"].isna().all():
        effect = (
            f"raised the loss on {format_targets(results, runs['condition'])} by over {gates.spill:g} on "
            f"{format_runs(runs['increase'] > gates.spill)}, and {describe_damage(results, runs)}"
        )
    is_over_unlearned = runs["removal_raw"] > OVER_UNLEARNING_REMOVAL
    is_tuned = runs["condition"].isin(results.experiment.tuned).any()
    subject = "The untuned edit" if is_tuned else "The edit"  # `rivals` has the tuned one
    return join_sentences(
        f"{subject} {effect}.",
        is_over_unlearned.any()
        and f"On {format_runs(is_over_unlearned)}, it went far past a model that was not trained on it.",
    )


def _describe_removal_size(results: Results, runs: pd.DataFrame) -> str:
    if runs["removal_raw"].isna().all():
        return ""
    return (
        f"The loss rose {format_range(100 * runs['removal_raw'], 0)}% of the way to that of a model not trained on it; "
        f"{format_percent(results.gates.removal)} counts as removed."
    )


def _tabulate_group_means(results: Results) -> pd.DataFrame:
    """Return the mean loss of each condition and group, before and after each edit at its full dose."""
    losses = results.select_anchored_rows("edit", read_group_losses(results))
    full_doses = losses["edit"].map({name: edit.full_dose for name, edit in results.experiment.edits.items()})
    edited = losses[(losses["dose"] == full_doses) & (losses["direction"] == 0)]
    means = edited.groupby(["condition", "edit", "group"], sort=False, as_index=False)[["loss", "increase"]].mean()
    return means.assign(unedited=means["loss"] - means["increase"])


@components.section(
    "edit", title="The edit", tables=["runs", "group-losses"], figures="dose-response", needs=["anchor", "edit"]
)
def render_section(results: Results) -> Writeup:
    gates = results.gates
    runs = results.select_anchored_rows("edit", "runs")
    headline = _format_headline(runs, results)
    by_condition = runs.groupby("condition", sort=False)
    withheld_advice = "A condition that withholds the group, against which a removal is measured."
    return Writeup(
        question="Does deleting the axis raise the loss on the anchored group, and leave the other groups alone?",
        rule="Removal is the increase in the anchored group's loss at the full dose, as a share of the way to the "
        f"model at the same seed that withholds it. It is undefined if that way is under {NEAR_ZERO:g} nats. The "
        f"gates are a removal of at least {gates.removal:g} and a spill of at most {gates.spill:g} nats. A removal "
        f"above {OVER_UNLEARNING_REMOVAL:g} is over-unlearning. The pre-edit loss increase is the most that any "
        "group's loss exceeds the control's.",
        headline=headline,
        finding=join_sentences(
            _describe_removal_size(results, runs),
            describe_damage_by_condition(results, runs),
            describe_damage_size(results, runs),
        ),
        points=[_describe_condition(str(name), rows, results) for name, rows in by_condition],
        tables=[
            format_table("Each run. All but the removal are in nats.", "runs", runs, RUN_HEADINGS),
            format_table("Mean loss at the full dose.", "group-losses", _tabulate_group_means(results), GROUP_HEADINGS),
        ],
        leaves_open=["That the group is gone from the weights: a higher loss may only hide it."],
        would_settle=[] if results.experiment.withheld else [withheld_advice],
    )
