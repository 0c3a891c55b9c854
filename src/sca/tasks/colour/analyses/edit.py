"""Whether the edit removes the anchored op and preserves the others."""

from collections.abc import Iterator

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import compute_difference_interval
from sca.report.outcomes import describe_damage_by_condition, describe_damage_size, describe_outcome, list_targets
from sca.report.palette import STATE_COLOURS
from sca.report.prose import (
    Writeup,
    format_few_names,
    format_list,
    format_names,
    format_number,
    format_percent,
    format_run_count,
    join_sentences,
)
from sca.report.ratios import NEAR_ZERO
from sca.report.results import Results
from sca.settings import components
from sca.settings.edits import MAIN_EDIT
from sca.settings.files import format_setting
from sca.tasks.colour.analyses.drops import compute_criteria
from sca.tasks.colour.analyses.edit_tables import format_condition_table, format_run_table, format_seed_mean_table
lazy from sca.report import style

MAX_CONDITIONS_PER_PANEL = 4
REMOVAL_TOLERANCE = 0.1  # two removals that differ by less count as equal


@components.table("criteria", tables="drops")
def compute_criteria_table(results: Results) -> pd.DataFrame:
    """Return the criteria of every condition, from its drops averaged over the seeds of the `edit` section."""
    return compute_criteria(
        results, results.select_section_rows("edit", "drops", extra_conditions=results.experiment.conditions)
    )


@components.figure(
    "before-after",
    tables="drops",
    caption="How often each op's queries are answered rightly, before and after the edit. Bars are means and dots are"
    " runs. The edit is aimed at the op marked ▶: a good one shortens that bar and no other.",
)
def plot_before_after(results: Results) -> Figure:
    experiment = results.experiment
    rows = results.select_with_controls("edit", "drops")
    rows = rows[(rows["edit"] == MAIN_EDIT) & (rows["dose"] == experiment.edits[MAIN_EDIT].full_dose)]
    rows = rows.assign(op=rows["op"].where(~rows["aimed"], "▶ " + rows["op"]))
    rows = rows.rename(columns=dict(zip(["eem", "edited"], STATE_COLOURS, strict=True)))
    rows = rows.melt(["condition", "op"], list(STATE_COLOURS), "state", "score")
    ops = sorted(rows["op"].unique(), key=lambda op: not op.startswith("▶"))
    figure, axes = style.create_facets(list(rows["condition"].unique()), 5, 0.5 + 0.24 * len(ops), min_panel_width=1.05)
    for name, ax in axes.items():
        condition_rows = rows[rows["condition"] == name]
        style.plot_state_bars(ax, condition_rows, STATE_COLOURS, dot_size=2, jitter=False, x="score", y="op", order=ops)
        style.annotate_if_empty(ax, condition_rows["score"])
        ax.set_ylabel("")
    return style.finalize_figure(figure, "chance of the right answer")


@components.figure(
    "dose-response",
    tables="doses",
    caption="A line joins the means over seeds, and a dot is a run. Each run has its own worst op at each dose. On "
    "the removed op,"
    " a good edit ends above the dashed gate and near the dotted target null. On the other ops it stays below"
    " the gate.",
)
def plot_dose_response(results: Results) -> Figure:
    experiment = results.experiment
    names = results.list_anchored_conditions("edit")
    doses = results.select_anchored_rows("edit", "doses")
    has_controls = all(experiment.conditions[name].control not in (None, name) for name in names)
    kind, suffix = ("net", "") if has_controls else ("raw", "_raw")
    anchors = {name: experiment.conditions[name].recipe.anchor for name in names}
    pulled_slices = doses["condition"].map(
        {name: format_setting("", anchor.pull.slices) for name, anchor in anchors.items() if anchor}
    )
    if len(names) <= MAX_CONDITIONS_PER_PANEL:
        pulled_slices[:] = ""
    groups = list(doses.groupby([doses["edit"], pulled_slices], sort=False))
    figure, axes = style.create_facets(
        range(2 * len(groups)),
        4 if len(groups) > 2 else 2,
        min_panel_width=1.4,
        show_titles=False,
        sharex=False,
        sharey=False,
    )
    for index, ((edit, slices), rows) in enumerate(groups):
        target_ax, worst_ax = axes[2 * index], axes[2 * index + 1]
        title_lines = [f"{edit} edit"] if doses["edit"].nunique() > 1 else []
        if pulled_slices.nunique() > 1:
            title_lines.append(f"pull on {slices}")
        ops = format_list(list_targets(results, rows["condition"], edit))
        for ax, column, title, first_ax in (
            (target_ax, "target", f"on {ops}", axes[0]),
            (worst_ax, "worst", "on the worst other op", axes[1]),
        ):
            style.plot_mean_curves(ax, results, rows, "dose", column + suffix)
            ax.set_title("\n".join([*title_lines, title]))
            ax.set_xticks(experiment.edits[edit].doses, [f"{dose:g}" for dose in experiment.edits[edit].doses])
            if index:
                ax.sharey(first_ax)
        headroom = rows["room"].mean()
        if headroom >= NEAR_ZERO:
            style.plot_threshold(target_ax, headroom, "target null")
            style.plot_threshold(target_ax, experiment.gates.removal * headroom, "gate")
        style.plot_threshold(worst_ax, experiment.gates.spill, "gate")
    for first_ax in (axes[0], axes[1]):
        first_ax.autoscale(axis="y")
    return style.finalize_figure(figure, "dose", f"{kind} drop in EEM")


@components.figure(
    "spill",
    tables="runs",
    caption="The main edit, run by run. A dot is a run, and a bar is the mean. Right of the dashed gate is good for "
    "removal and HSV skill, and left of it for spill. Net figures subtract what the edit does to the controls.",
)
def plot_spill(results: Results) -> Figure:
    runs = results.select_with_controls("edit", "runs")
    figure, _ = style.plot_strips(results, runs, ["removal_raw", "removal", "spill_raw", "spill", "hsv_skill"])
    return style.finalize_figure(figure)


def _describe_removal_failures(results: Results, runs: pd.DataFrame) -> str:
    """Name the conditions that have a run on which the edit fails to remove its op, if not all have one."""
    names = runs.loc[~(runs["removal_raw"] >= results.gates.removal), "condition"].unique()
    is_informative = 0 < len(names) < runs["condition"].nunique()
    return f"The failures to remove it are with {format_few_names(names)}." if is_informative else ""


def _describe_better_edits(results: Results, criteria: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence for each edit of the main edit's op that measurably improves on it in spill or in removal."""
    experiment = results.experiment
    gates = experiment.gates
    groups = dict(list(criteria.set_index("seed").groupby(["condition", "edit"], sort=False)))
    for (name, edit), runs in groups.items():
        condition, main = experiment.conditions[name], groups[name, MAIN_EDIT]
        if set(experiment.get_targets(condition, edit)) != set(experiment.get_targets(condition)):
            continue
        removal, spill = (
            compute_difference_interval(runs[column], main[column], gates.confidence)
            for column in ("removal_raw", "spill_raw")
        )
        spills_less = spill["high"] < 0 and removal["difference"] > -REMOVAL_TOLERANCE
        spills_no_more = runs["spill_raw"].mean() <= max(main["spill_raw"].mean(), gates.spill)
        removes_more = removal["low"] > 0 and removal["difference"] > REMOVAL_TOLERANCE
        if (spills_less or (spills_no_more and removes_more)) and runs["removal_raw"].mean() >= gates.removal:
            removals = " against ".join(format_number(rows["removal_raw"].mean(), 2) for rows in (runs, main))
            spills = " against ".join(format_number(rows["spill_raw"].mean()) for rows in (runs, main))
            yield (
                f"On `{name}` the edit `{edit}` does measurably better than `main`: a mean raw removal of {removals}, "
                f"and a mean raw spill of {spills}."
            )


def _describe_other_targets(results: Results, criteria: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence for each edit in `criteria` whose target ops differ from the main edit's."""
    for edit, runs in criteria.groupby("edit", sort=False):
        if list_targets(results, runs["condition"], edit) != list_targets(results, runs["condition"]):
            yield f"The edit `{edit}` {describe_outcome(results, runs, edit)}."


def _describe_net_spill(results: Results, runs: pd.DataFrame) -> str:
    """Count the `runs` whose net spill is past the gate, and the runs of their controls that are past it too."""
    experiment = results.experiment
    all_runs = results.table("runs")
    controls = all_runs[all_runs["condition"].isin([experiment.conditions[name].control for name in runs["condition"]])]
    net_spills, control_spills = runs["spill"].dropna(), controls["spill"].dropna()
    if net_spills.empty:
        return "No control has runs to set these against, so there are no net figures."

    def count_past_gate(spills: pd.Series) -> str:
        return format_run_count(int((spills > results.gates.spill).sum()), len(spills))

    return join_sentences(
        "The authors' gate is on net spill, which subtracts what the same edit does to the controls. That is past the "
        f"gate on {count_past_gate(net_spills)}.",
        len(control_spills)
        and f"Set against each other, the controls themselves are past it on {count_past_gate(control_spills)}.",
    )


def _describe_rule(results: Results) -> str:
    gates = results.gates
    edits = "; ".join(
        f"`{name}` acts at slices {format_setting('', edit.slices)} and roles {format_list(edit.roles)}, with doses "
        f"{format_setting('', edit.doses)}"
        for name, edit in results.experiment.edits.items()
        if edit.kind == "remove"
    )
    return (
        f"An edit takes a dose of the axis out of each state: {edits}. It removes the op on a run if the op's EEM "
        f"falls at least {format_percent(gates.removal)} of the way to the target null's. It does damage if another "
        f"op loses more than {gates.spill:g} at any dose. Both are raw. An edit that removes nothing easily does no "
        "damage, and so may one on a model that has little to lose, so read spill with removal and HSV skill."
    )


@components.section(
    "edit",
    title="The edit",
    tables=["runs", "run-criteria", "criteria"],
    figures=["before-after", "dose-response", "spill"],
    needs="anchor",
)
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    all_runs = results.select_anchored_rows("edit", "runs")
    criteria = results.select_anchored_rows("edit", "run-criteria")
    keys = ["condition", "edit"] if len(experiment.edits) > 1 else ["condition"]
    tables = [
        format_condition_table(results, "run-criteria", criteria, keys),
        format_run_table(results, "The main edit on each run.", all_runs),
        format_seed_mean_table(results, "criteria", results.select_anchored_rows("edit", "criteria"), keys),
    ]
    question = "Does taking the axis out of the states remove the anchored op, and nothing else?"
    # A condition whose runs all diverged has no skill, and counts as failing.
    skills = all_runs.groupby("condition", sort=False)["skill"].mean()
    has_diverged = all_runs["diverged"].groupby(all_runs["condition"]).all()
    unlearned = [name for name, skill in skills.items() if not (skill >= results.gates.learned or has_diverged[name])]
    runs = all_runs[~all_runs["condition"].isin(unlearned)]
    if runs.empty:
        headline = f"No verdict: {format_names(unlearned)} learned too little of the task."
        return Writeup(question=question, rule=_describe_rule(results), headline=headline, tables=tables)

    edit = experiment.edits[MAIN_EDIT]
    subject = "Deleting the axis" if edit.full_dose == 1 and not (edit.axis or edit.direction) else "The main edit"
    criteria = criteria[~criteria["condition"].isin(unlearned)]
    return Writeup(
        question=question,
        rule=_describe_rule(results),
        headline=f"{subject} {describe_outcome(results, runs)}.",
        finding=join_sentences(
            _describe_removal_failures(results, runs),
            describe_damage_by_condition(results, runs),
            describe_damage_size(results, runs),
        ),
        caveat=f"That leaves out {format_few_names(unlearned)}, which learned too little." if unlearned else "",
        more=[
            *_describe_better_edits(results, criteria),
            *_describe_other_targets(results, criteria),
            _describe_net_spill(results, runs),
        ],
        tables=tables,
    )
