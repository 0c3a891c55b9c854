"""Probe scores and margins during training."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
lazy import seaborn as sns
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from sca.report.palette import GREY, get_condition_colours
from sca.report.prose import Writeup, format_list, format_range, format_run_count
from sca.report.ratios import NEAR_ZERO
from sca.report.results import RUN, Results, join_runs
from sca.settings import components
from sca.tasks.colour.data.bounds import average_per_op, compute_bounds
from sca.tasks.colour.data.datasets import make_probe
from sca.tasks.colour.settings.task_config import TaskConfig
lazy from sca.report import style

COARSE_COLOUR = "#f1f1f1"


def _list_undefined_skills(task: TaskConfig) -> list[str]:
    """Return the skill columns whose ceiling is within `NEAR_ZERO` of their floor on the probe set of `task`."""
    bounds = compute_bounds(task.grammar, make_probe(task))
    headroom = average_per_op(bounds["ceiling"] - bounds["floor"], task)
    headrooms = {f"skill_{op}": value for op, value in zip(task.ops, headroom, strict=True)}
    headrooms["skill"] = headroom.mean()
    return [column for column, value in headrooms.items() if value < NEAR_ZERO]


@components.table("trajectories", files="trajectory.csv")
def compute_trajectories_table(results: Results) -> pd.DataFrame:
    """Return every run's records, with the mean skill and EEM on the HSV ops and the margin at the best slice.

    Records marked `coarse` are scored on the coarse task, so they are not comparable with the others.
    """
    frames = []
    list_undefined_skills = cache(_list_undefined_skills)
    for condition, seed, records in results.each_run("trajectory.csv"):
        recipe = condition.recipe
        coarse = records["step"] <= recipe.training.coarse_steps
        records.loc[~coarse, list_undefined_skills(recipe.task)] = np.nan
        if coarse_task := recipe.coarse_task:
            records.loc[coarse, list_undefined_skills(coarse_task)] = np.nan
        concept = results.experiment.get_main_concept(condition)
        prefix = "margin" if concept == recipe.task.concepts[0] else f"margin_{concept}"
        new_columns = {
            "progress": records["step"] / recipe.training.total_steps,
            "coarse": coarse,
            "margin": records[[f"{prefix}_{index}" for index in range(recipe.model.blocks + 1)]].max(axis=1),
        }
        for metric in ("skill", "eem"):
            new_columns[f"hsv_{metric}"] = records[[f"{metric}_{op}" for op in recipe.task.hsv_ops]].mean(axis=1)
        frames.append((condition, seed, records.assign(**new_columns)))
    return join_runs(frames)


def plot_run_lines(ax: Axes, results: Results, records: pd.DataFrame, column: str, **line_options: Any) -> None:
    """Plot `column` by step, a line per run. Lines break after the coarse steps, which are scored on another task."""
    defined = records.dropna(subset=column).reset_index(drop=True)
    if len(defined):
        line_ids = defined.groupby(["seed", "coarse"]).ngroup()
        palette = get_condition_colours(results.experiment)
        line_options |= {"hue": "condition", "palette": palette, "linewidth": 1.1, "legend": False}
        sns.lineplot(defined, x=defined["step"] / 1000, y=column, units=line_ids, estimator=None, ax=ax, **line_options)


def shade_coarse_steps(ax: Axes, results: Results, condition: str) -> None:
    """Shade the coarse steps of `condition`, on an x axis in thousands of steps."""
    if end := results.experiment.conditions[condition].recipe.training.coarse_steps:
        ax.axvspan(0, end / 1000, color=COARSE_COLOUR, zorder=0, label="on the coarse task")


def _plot_trajectory_panels(results: Results, column: str) -> tuple[Figure, dict[str, Axes]]:
    """Plot `column` by step, with a panel per condition and a line per run."""
    records = results.select_section_rows("trajectories", "trajectories")
    records = records.merge(results.table("runs")[[*RUN, "rose"]])
    figure, axes = style.create_facets(list(records["condition"].unique()), 5, 1.8)
    for name, ax in axes.items():
        condition_rows = records[records["condition"] == name]
        is_not_risen = condition_rows["rose"].eq(False)
        for label, linestyle, rows in (
            ("a run", "-", condition_rows[~is_not_risen]),
            ("a run that missed the hardest ops", "--", condition_rows[is_not_risen]),
        ):
            if len(rows):
                plot_run_lines(ax, results, rows, column, linestyle=linestyle)
                style.add_legend_entry(ax, label, ls=linestyle)
        shade_coarse_steps(ax, results, name)
    return figure, axes


@components.figure(
    "trajectories",
    tables=["trajectories", "runs"],
    caption="A line is a run, and higher is better. The dotted line is the ceiling. Any shaded part is scored on the "
    "coarse task, which is easier.",
)
def plot_trajectories(results: Results) -> Figure:
    figure, axes = _plot_trajectory_panels(results, "eem")
    ceilings = results.table("runs").groupby("condition")["ceiling"].first()
    for name, ax in axes.items():
        training = results.experiment.conditions[name].recipe.training
        span = training.coarse_steps / 1000, training.total_steps / 1000  # a coarse task has another ceiling
        ax.hlines(ceilings[name], *span, color=GREY, ls=":", lw=1, label="ceiling")
    return style.finalize_figure(figure, "thousands of steps", "EEM on the probe set")


@components.figure(
    "margin-trajectories",
    tables=["trajectories", "runs"],
    caption="The same runs. A line rises as its op moves onto the axis. Any shaded part is on the coarse task.",
)
def plot_margin_trajectories(results: Results) -> Figure:
    figure, _ = _plot_trajectory_panels(results, "margin")
    return style.finalize_figure(figure, "thousands of steps", "op margin at the best slice")


@components.section(
    "trajectories", title="Training trajectories", tables="runs", figures=["trajectories", "margin-trajectories"]
)
def render_section(results: Results) -> Writeup:
    runs = results.select_section_rows("trajectories", "runs")
    judged = runs[runs["rose"].notna()]
    not_risen = runs[runs["rose"].eq(False)]
    finding = f"Final skill is {format_range(runs['skill'])}."
    if judged.empty:
        headline = "The task has none of the HSV ops, by which a run is judged to have risen."
    elif not_risen.empty:
        headline = f"The hardest ops were learned on {format_run_count(len(judged), len(judged))}"
        headline += ", so no edit here is clean for lack of them." if results.experiment.edits else "."
    else:
        headline = f"The hardest ops went unlearned on {format_run_count(len(not_risen), len(judged))}."
        groups = not_risen.groupby("condition", sort=False)["seed"]
        names = format_list(f"`{name}` ({', '.join(map(str, seeds))})" for name, seeds in groups)
        skills = format_range(not_risen["skill"])
        finding = f"The final skill of {names} is {skills}. Every figure and table counts such runs."
    more = []
    anchored = results.select_anchored(runs)
    if len(anchored):
        more.append(f"Anchored runs end with an op margin of {format_range(anchored['margin'])} at their best slice.")
    return Writeup(
        question="Do all runs learn the whole task, and when?",
        rule="The HSV ops are the hard part. A run has risen once its mean skill on them, on the probe set, reaches "
        f"{results.gates.risen:g}. Records of a coarse part do not count.",
        headline=headline,
        finding=finding,
        more=more,
    )
