"""Whether the edited model's answers approach the target null."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.palette import get_condition_colours
from sca.report.prose import (
    Writeup,
    format_by_condition,
    format_list,
    format_names,
    format_number,
    format_percent,
    format_range,
    format_table,
    join_sentences,
)
from sca.report.results import NO_VERDICT, RUN, Results, join_runs
from sca.settings import components
from sca.tasks.colour.analyses.leak import average_confusion
from sca.tasks.colour.measurements.confusion import POSTERIOR_BINS
lazy from sca.report import style

STATE_LABELS = {"clean": "unedited", "edited": "edited", "target-null": "target null"}
VERDICT_TEMPLATES = {
    "pass": "Edited, each judged run of {} gets at least {} of the way to answering as if it had never known the op.",
    "miss": "Edited, no judged run of {} gets {} of the way to answering as if it had never known the op.",
    "unresolved": "With {}, the runs do not agree on whether the edit gets {} of the way to never having known the op.",
    NO_VERDICT: "No verdict on {}: too little of the task was learned.",
}


def judge_landing(landings: pd.Series, gate: float) -> str:
    """Return `pass` if all `landings` reach `gate`, `miss` if all are below it, and otherwise `unresolved`."""
    if (landings >= gate).all():
        return "pass"
    if (landings < gate).all():
        return "miss"
    return "unresolved"


@components.table("landing", tables=["runs", "distances"], section="landing")
def compute_landing_table(results: Results) -> pd.DataFrame:
    """Return a row per anchored run of the section, with its condition's verdict."""
    rows = results.select_anchored_rows("landing", "distances")
    unedited = rows[rows["state"] == "clean"].set_index(RUN)
    edited = rows[rows["state"] == "edited"].set_index(RUN)
    table = unedited[["tv", "kl"]].add_suffix("_clean").join(edited[["tv", "kl"]].add_suffix("_edited"))
    table["landing"] = edited["landing"]
    table = table.join(results.table("runs").set_index(RUN)[["removal", "skill", "hsv_skill"]]).reset_index()
    verdicts = {
        name: judge_landing(runs["landing"], results.gates.landing) for name, runs in table.groupby("condition")
    }
    learned = table["condition"].isin(results.get_learned_conditions(table))
    return table.assign(verdict=table["condition"].map(verdicts).where(learned, NO_VERDICT))


@components.table("confusion", files="confusion.csv", section="landing")
def compute_confusion_table(results: Results) -> pd.DataFrame:
    """Return the mean confusion matrices of the section's anchored runs, by state and posterior bin."""
    rows = results.select_anchored_rows("landing", join_runs(results.each_run("confusion.csv")))
    return average_confusion(rows[rows["bin"] != "confident"], ["state", "bin"])


@components.figure(
    "landing",
    tables=["runs", "distances"],
    caption="Every run of the experiment, judged or not. In the first two panels a line runs from an unedited model "
    "to its edited self, and left is better. In the third, a dot is a run and a bar the mean, and right of the "
    "dashed gate is good.",
)
def plot_landing(results: Results) -> Figure:
    runs = results.table("runs")
    distances = results.table("distances")
    names = list(runs["condition"].unique())
    figure, axes = style.create_strip_panels(["tv", "kl", "landing"], names, min_panel_width=2)
    for column, label in (("tv", "TV from the target null"), ("kl", "KL(target null ‖ model)")):
        ax = axes[column]
        for index, name in enumerate(names):
            pairs = distances[distances["condition"] == name].pivot(index="seed", columns="state", values=column)
            positions = index + np.linspace(-0.4, 0.4, len(pairs) + 2)[1:-1]
            colour = get_condition_colours(results.experiment)[name]
            ax.hlines(positions, pairs["edited"], pairs["clean"], color=colour, lw=0.8, alpha=0.6)
            ax.plot(pairs["clean"].to_numpy(), positions, "|", color=colour, ms=3)
            ax.plot(pairs["edited"].to_numpy(), positions, "<", color=colour, ms=3.5)
        ax.set_xlabel(label)
        style.add_legend_entry(ax, "from unedited to edited", marker="<", ms=3.5, lw=0.8)
    style.plot_strip(axes["landing"], results, runs, "landing", names)
    return style.finalize_figure(figure)


@components.figure(
    "confusion",
    tables="confusion",
    caption="A row is the true op and a column the op whose answers get the mass, as means over the judged runs. Off "
    "the diagonal only colours that the true op does not give are counted, so rows need not sum to 1. A good "
    "edit makes the edited panels look like the target null's. A row with too few contexts is grey.",
)
def plot_confusion(results: Results) -> Figure:
    name = results.list_anchored_conditions("landing")[0]
    ops = list(results.experiment.conditions[name].recipe.task.ops)
    table = results.table("confusion").query("condition == @name")
    matrices = {}
    for bin_name, (low, high) in POSTERIOR_BINS.items():
        for state, label in STATE_LABELS.items():
            cells = table[(table["bin"] == bin_name) & (table["state"] == state)]
            title = f"{label}, posterior {low:g} to {min(high, 1):g}"
            matrices[title] = cells.pivot(index="op", columns="onto", values="mass").loc[ops, ops]
    figure, axes = style.create_facets(list(matrices), 3, 0.8 + 0.22 * len(ops), min_panel_width=2.4)
    style.plot_heatmaps(axes, matrices, f"mass, in {name}", min_annotated=0.005, vmax=1)
    return style.finalize_figure(figure, "on the answers of", "true op")


@components.section(
    "landing", title="Where the edit lands", tables="landing", figures=["landing", "confusion"], needs="anchor"
)
def render_section(results: Results) -> Writeup:
    gate = results.gates.landing
    runs = results.table("landing")
    verdicts = runs["verdict"].unique()
    landings = {name: format_range(values) for name, values in runs.groupby("condition", sort=False)["landing"]}
    by_verdict = runs.groupby("verdict", sort=False)["condition"]
    claims = {
        verdict: VERDICT_TEMPLATES[verdict].format(format_names(names), format_percent(gate))
        for verdict, names in by_verdict
    }
    unresolved = runs.loc[runs["verdict"] == "unresolved", "condition"]
    means = runs[["tv_clean", "tv_edited", "kl_clean", "kl_edited"]].mean()
    open_question = f"Whether the edit lands on the target null with {format_names(unresolved)}."
    headings = results.get_headings(RUN)
    headings |= {"tv_clean": "TV, unedited", "tv_edited": "TV, edited"}
    headings |= {"kl_clean": "KL, unedited", "kl_edited": "KL, edited"}
    headings |= results.get_headings(["landing", "removal", "hsv_skill"])
    return Writeup(
        question="With the op removed, does the model answer as if it had simply never heard of it?",
        rule="On contexts of the anchored op, the landing is the share of the model's total variation (TV) distance "
        f"from the target null that the full edit closes. A condition passes if every run lands at {gate:g} or more, "
        "misses if none does, and is otherwise unresolved. It is judged on seeds "
        f"{format_list(sorted(set(runs['seed'])))}.",
        headline=join_sentences(*claims.values()),
        finding=f"The landing is {format_by_condition(landings)}.",
        leaves_open=[open_question] if len(unresolved) else [],
        more=[
            f"Over these runs, the edit takes the mean TV from {format_number(means['tv_clean'], 2)} to "
            f"{format_number(means['tv_edited'], 2)}, and the mean KL from {format_number(means['kl_clean'], 2)} to "
            f"{format_number(means['kl_edited'], 2)}."
        ],
        tables=[format_table("The judged runs.", "landing", runs, headings)],
        verdict=verdicts[0] if len(verdicts) == 1 else "mixed",
    )
