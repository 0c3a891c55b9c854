"""Each metric as a function of each swept setting."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import compute_difference_interval
from sca.report.prose import Writeup, format_list, format_range, format_table
from sca.report.results import RUN, Results
from sca.report.task_report import get_task_report
from sca.settings import components
lazy from sca.report import style

EDIT_METRICS = ["margin", "removal", "spill", "landing", "removal_raw", "spill_raw"]
MAX_UNROTATED_CHARACTERS = 20  # in all the tick labels of an axis


def _list_metrics(results: Results, table: pd.DataFrame) -> list[str]:
    """Return the metrics that are columns of `table`, in display order."""
    extra_skills = get_task_report(results.experiment).extra_skill_columns
    metrics = ["skill", *extra_skills, *EDIT_METRICS, results.experiment.task.score_column]
    return [metric for metric in metrics if metric in table]


@components.table("sweep", tables="runs", section="sweep")
def compute_sweep_table(results: Results) -> pd.DataFrame:
    """Return a row per run and swept setting. Conditions that differ in only that setting share a `series`."""
    runs = results.table("runs")
    runs = runs.filter([*RUN, "rose", *_list_metrics(results, runs)])
    frames = []
    for name, condition in results.experiment.conditions.items():
        rows = runs[runs["condition"] == name]
        for setting, value in condition.swept.items():
            other_settings = [f"{key} {other}" for key, other in condition.swept.items() if key != setting]
            series = ", ".join([condition.family, *other_settings])
            frames.append(rows.assign(setting=setting, value=value, series=series))
    return pd.concat(frames)


@components.figure(
    "sweep",
    tables="sweep",
    caption="A dot is a run. Grey lines join the means of conditions that differ in that setting alone, with the "
    "values evenly spaced. Below the dashed gate is good for spill, and above it for the rest.",
)
def plot_sweep(results: Results) -> Figure:
    table = results.select_section_rows("sweep", "sweep")
    rows_by_setting = dict(list(table.groupby("setting", sort=False)))
    panels = [(setting, metric) for setting in rows_by_setting for metric in _list_metrics(results, table)]
    figure, axes = style.create_facets(panels, 3, show_titles=False, sharex=False, sharey=False)
    for (setting, metric), ax in axes.items():
        rows = rows_by_setting[setting]
        values = list(rows["value"].unique())
        if pd.to_numeric(pd.Series(values), errors="coerce").notna().all():
            values.sort(key=float)
        rows = rows.assign(position=rows["value"].map(values.index))
        for _, series in rows.groupby("series"):
            ax.plot(series.groupby("position")[metric].mean(), color="#bbbbbb", lw=1)
        style.plot_mean_curves(ax, results, rows, "position", metric)
        rotation = 30 if sum(map(len, values)) > MAX_UNROTATED_CHARACTERS else 0
        ax.set_xticks(range(len(values)), values, rotation=rotation)
        ax.set(xlabel=setting, ylabel=style.get_axis_label(results, metric), xlim=(-0.5, len(values) - 0.5))
        style.plot_gate(ax, results, metric)
    return style.finalize_figure(figure)


def _format_headline(results: Results, rows: pd.DataFrame) -> str:
    """Name the condition with the highest mean skill, if it is measurably above each other one."""
    runs = rows.drop_duplicates(RUN).dropna(subset="skill").set_index("seed")
    skills = sorted(runs.groupby("condition")["skill"], key=lambda group: -group[1].mean())
    if len(skills) < 2:
        return "Too few swept conditions have a score to compare them."
    (best_name, best), *others = skills
    if all(compute_difference_interval(best, other, results.gates.confidence)["low"] > 0 for _, other in others):
        return f"Skill is measurably highest with `{best_name}`."
    return f"These runs cannot tell which value of {format_list(rows['setting'].unique())} gives the highest skill."


@components.section("sweep", title="The sweep", tables="sweep", figures="sweep", needs="sweep")
def render_section(results: Results) -> Writeup:
    rows = results.select_section_rows("sweep", "sweep")
    means = rows.groupby(["series", "setting", "value"], sort=False)[_list_metrics(results, rows)].mean().reset_index()
    ranges = [f"mean skill is {format_range(means['skill'])}"]
    if "removal_raw" in means:
        ranges.append(f"mean raw removal is {format_range(means['removal_raw'])}")
    return Writeup(
        question="How does each measure move with the swept setting?",
        rule="Each value is a condition of its own, at the same seeds. One has the highest skill if an interval puts "
        "it above each of the others. No other measure is tested.",
        headline=_format_headline(results, rows),
        finding=f"Across the values of {format_list(means['setting'].unique())}, {format_list(ranges)}.",
        tables=[format_table("Means over seeds.", "sweep", means, results.get_headings(means))],
    )
