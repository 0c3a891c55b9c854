"""Edits that add or swap a concept, along the anchor's axes and along fitted directions."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import compute_difference_interval
from sca.report.prose import Writeup, format_differences, format_list, format_names, format_percent, format_table
from sca.report.results import RUN, Results
from sca.settings import components
from sca.settings.experiment import Experiment
lazy from sca.report import style

CONTRAST_COLUMNS = ["edit", "op", "condition", "dose", "take_up", "fitted_dose", "fitted", "difference", "low", "high"]


def match_fitted_edits(experiment: Experiment) -> dict[str, str]:
    """Map each fitted edit to the first declared edit that equals it except for `fitted`, if there is one."""
    axis_edits = {}
    for name, edit in experiment.edits.items():
        matches = [other_name for other_name, other in experiment.edits.items() if other == edit.on_axes]
        if edit.fitted and matches:
            axis_edits[name] = matches[0]
    return axis_edits


@components.table("steering", tables="targets", section="take-up")
def compute_steering_table(results: Results) -> pd.DataFrame:
    """Return the take-up of each run.

    A fitted edit that matches an axis edit takes that edit's name, and is included only for unanchored runs.
    """
    experiment = results.experiment
    rows = results.select_with_controls("take-up", "targets")
    rows = rows[rows["edit"].map(lambda name: experiment.edits[name].kind != "remove")]
    axis_edits = match_fitted_edits(experiment)
    rows = rows[~(rows["edit"].isin(axis_edits) & rows["condition"].isin(experiment.anchored))]
    along = rows["edit"].map(lambda name: "fitted" if experiment.edits[name].fitted else "axis")
    rows = rows.assign(along=along, edit=rows["edit"].replace(axis_edits))
    return rows[[*RUN, "edit", "along", "op", "dose", "take_up"]]


def select_best_dose(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` of the dose with the highest mean take-up."""
    means = rows.groupby("dose")["take_up"].mean().fillna(-float("inf"))
    return rows[rows["dose"] == means.idxmax()]


@components.table("steering-contrasts", tables="steering", section="take-up")
def compute_steering_contrasts_table(results: Results) -> pd.DataFrame:
    """Return the take-up along the axes minus the control's along fitted directions, each at its best dose."""
    experiment = results.experiment
    steering = results.table("steering").set_index("seed")
    groups = dict(list(steering.groupby(["edit", "op", "condition", "along"], sort=False)))
    rows = []
    for (edit, op, name, along), condition_rows in groups.items():
        fitted = groups.get((edit, op, experiment.conditions[name].control, "fitted"))
        if name in experiment.anchored and along == "axis" and fitted is not None:
            axis_rows = select_best_dose(condition_rows)
            fitted_rows = select_best_dose(fitted)
            row = {"edit": edit, "op": op, "condition": name}
            row |= {"dose": axis_rows["dose"].iloc[0], "take_up": axis_rows["take_up"].mean()}
            row |= {"fitted_dose": fitted_rows["dose"].iloc[0], "fitted": fitted_rows["take_up"].mean()}
            interval = compute_difference_interval(
                axis_rows["take_up"], fitted_rows["take_up"], results.gates.confidence
            )
            rows.append(row | interval)
    return pd.DataFrame(rows, columns=[*CONTRAST_COLUMNS, "test"])


@components.figure(
    "take-up",
    tables="steering",
    caption="A line joins the means over seeds, and a dot is a run. At the dotted line, other contexts answer with "
    "the op as often as its own do.",
)
def plot_take_up(results: Results) -> Figure:
    table = results.table("steering")
    panels = {f"{edit}: towards {op}": rows for (edit, op), rows in table.groupby(["edit", "op"], sort=False)}
    figure, axes = style.create_facets(list(panels), 4, min_panel_width=2, sharex=False)
    for title, rows in panels.items():
        ax = axes[title]
        for along, direction_rows in rows.groupby("along"):
            linestyle = "--" if along == "fitted" else "-"
            style.plot_mean_curves(ax, results, direction_rows, "dose", "take_up", linestyle=linestyle)
            if along == "fitted":
                style.add_legend_entry(ax, "along a fitted direction", ls="--")
        style.plot_threshold(ax, 1, "as on its own contexts")
        ax.set_xticks(rows["dose"].unique(), [f"{dose:g}" for dose in rows["dose"].unique()])
    return style.finalize_figure(figure, "dose", "take-up")


def _describe_fitted_contrasts(contrasts: pd.DataFrame) -> str:
    """Return a sentence that compares the axis with a fitted direction, for each row of `contrasts`."""
    is_better = contrasts["low"] > 0
    is_worse = contrasts["high"] < 0
    masks = {
        "better than": is_better,
        "worse than": is_worse,
        "no differently, as far as these runs show, from": ~(is_better | is_worse),
    }
    subjects = "`" + contrasts["edit"] + "` towards `" + contrasts["op"] + "`"
    if contrasts["condition"].nunique() > 1:
        subjects += " on `" + contrasts["condition"] + "`"
    clauses = [
        f"{comparison} a fitted direction with {format_list(subjects[mask])}"
        for comparison, mask in masks.items()
        if mask.any()
    ]
    return f"The axis steers {'; and '.join(clauses)}." if clauses else ""


@components.section(
    "take-up",
    title="Adding and swapping",
    tables=["steering", "steering-contrasts"],
    figures="take-up",
    needs="steering",
)
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    contrasts = results.table("steering-contrasts")
    groups = results.table("steering").groupby(["edit", "op", "condition", "along"], sort=False)
    best = pd.concat(select_best_dose(rows) for _, rows in groups)
    best = best.groupby(["edit", "op", "condition", "along", "dose"], sort=False)["take_up"].mean().reset_index()
    sentences = []
    for (edit, op), edit_rows in best.groupby(["edit", "op"], sort=False):
        values = []
        for row in edit_rows.itertuples():
            suffix = " along a fitted direction" if row.along == "fitted" else ""
            values.append(f"{format_percent(row.take_up)} on `{row.condition}`{suffix}")
        sentences.append(f"With `{edit}`, the take-up of `{op}` reaches {format_list(values)}.")
    steered = best[(best["take_up"] >= experiment.gates.removal) & (best["along"] == "axis")]
    clauses = (
        f"`{edit}` on {format_names(edit_rows['condition'])}" for edit, edit_rows in steered.groupby("edit", sort=False)
    )
    threshold = format_percent(experiment.gates.removal)
    headline = f"No edit along an axis steers other contexts {threshold} of the way to its op."
    if len(steered):
        headline = (
            f"Other contexts are steered at least {threshold} of the way to an op by {'; and by '.join(clauses)}."
        )
    rule = (
        "Take-up is the rise in the chance of the target op's answer, as a share of the way from the unedited model "
        "to its score on that op's own contexts. It is measured on every other op's contexts when an axis is added, "
        "and on those of the other op of the pair in a swap. Each edit is quoted at its best dose. There is no gate."
    )
    if len(contrasts):
        rule += (
            " The rival is the same edit on the control, along a difference of means that is fitted at each slice on "
            f"{experiment.erasure.fit:,} other contexts per op. The two are compared by a "
            f"{format_percent(experiment.gates.confidence)} interval, paired where they share seeds."
        )
    cells = contrasts.assign(difference=format_differences(contrasts))
    headings = {"edit": "edit", "op": "towards", "condition": "condition", "take_up": "along the axis"}
    headings |= {"fitted": "fitted", "difference": "difference"}
    return Writeup(
        question="Does putting an op's axis into other contexts make the model apply that op?",
        rule=rule,
        headline=headline,
        finding=_describe_fitted_contrasts(contrasts) or " ".join(sentences),
        more=sentences if len(contrasts) else [],
        tables=[
            format_table(
                "Take-up along the axis, less that along a fitted direction.", "steering-contrasts", cells, headings
            ),
            format_table("Means over seeds, at the best dose.", "steering", best, results.get_headings(best.columns)),
        ],
    )
