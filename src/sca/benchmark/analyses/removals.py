"""The removal, spill and task cost of each run of each method."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
lazy import seaborn as sns
lazy from matplotlib.figure import Figure

from sca.benchmark.criteria import get_score_sign
from sca.report.palette import GREY, get_condition_colours
from sca.report.prose import format_exact_percent
from sca.report.ratios import compute_ratio
from sca.report.results import Results
from sca.report.task_report import get_task_report
from sca.settings import components
from sca.settings.experiment import Condition
from sca.tasks.protocol import Task
lazy from sca.report import style

RING_STYLE: dict[str, Any] = {"marker": "o", "ls": "", "ms": 11, "mfc": "none", "mec": GREY, "mew": 0.6}


def list_probe_columns(rows: pd.DataFrame) -> list[str]:
    return [column for column in rows if column.startswith("auc_") and not column.endswith("_floor")]


def _compare_run(task: Task, condition: Condition, run: pd.DataFrame, control: pd.DataFrame) -> dict[str, Any]:
    """Return the measures of one run. `run` and `control` are the two runs' removal.csv, indexed by group."""
    concept = condition.recipe.task.concepts[0]
    sign = get_score_sign(task)
    before_column = f"{task.score_column}_before"
    scores = sign * run[task.score_column]
    control_scores = sign * control[before_column]
    scores_before = sign * run[before_column] if condition.removal else control_scores
    drops = (scores_before - scores).drop(concept)
    control_above_null = control_scores[concept] - sign * run.at[concept, "null"]
    return {
        **run.loc[concept, ["labelled", "retain_labelled", "is_hook"]],
        "removed": compute_ratio(control_scores[concept] - scores[concept], control_above_null),
        "worst_raw": drops.max(),
        f"worst_{task.group_column}_raw": drops.idxmax() if drops.notna().any() else None,
        "task_cost": (control_scores - scores).drop(concept).mean(),
        "landing": 1 - compute_ratio(run.at[concept, "tv"], control.at[concept, "tv_before"]),
        **run.loc[concept, list_probe_columns(run)],
        **run.filter(["slices", "roles", "dose"]).loc[concept],  # of a tuned removal
    }


@components.table("removals", files="removal.csv", section="rivals")
def compute_removals_table(results: Results) -> pd.DataFrame:
    """Return a row per run of each method and filter, against the control at its seed. Without one it is undefined."""
    experiment = results.experiment
    scores_by_run = {
        (condition.name, seed): scores.set_index(experiment.task.group_column)
        for condition, seed, scores in results.each_run("removal.csv")
    }
    rows = []
    for (name, seed), scores in scores_by_run.items():
        if name in experiment.controls:
            continue
        condition = experiment.conditions[name]
        control = scores_by_run.get((str(condition.control), seed), pd.DataFrame(np.nan, scores.index, scores.columns))
        row = {"condition": name, "seed": seed, "method": condition.method, "labels": condition.label_share}
        rows.append(row | _compare_run(experiment.task, condition, scores, control))
    return pd.DataFrame(rows)


@components.figure(
    "rivals",
    tables="removals",
    caption="A mark is one run. The dashed lines are the gates: a good removal lies above the one and left of the "
    "other. Damage is raw spill. A ring marks a run whose other scores end too far below the control's. The "
    "horizontal scale is linear up to the gate, and logarithmic past it.",
)
def plot_removals(results: Results) -> Figure:
    experiment = results.experiment
    table = results.select_section_rows("rivals", "removals", extra_conditions=experiment.withheld)
    shares = sorted(table["labels"].dropna().unique())
    if not shares:
        return style.create_empty_figure()
    first_conditions = table.groupby("method", sort=False)["condition"].first()
    palette = first_conditions.map(get_condition_colours(experiment)).to_dict()
    markers = dict(zip(palette, itertools.cycle("o^sDvPXp<>hd*")))
    semantics = {"hue": "method", "palette": palette, "style": "method", "markers": markers}
    titles = [f"{format_exact_percent(share)} labelled" for share in shares]
    figure, axes = style.create_facets(titles, 3, 3.2, min_panel_width=2.4)
    linear_limit = max(results.gates.spill, 0.001)
    for share, ax in zip(shares, axes.values(), strict=True):
        panel_rows = table[table["labels"].isin([share]) | table["labels"].isna()]
        runs = panel_rows.dropna(subset="removed")
        if len(runs):
            sns.scatterplot(runs, x="worst_raw", y="removed", s=42, alpha=0.85, legend=False, ax=ax, **semantics)
            costly_runs = runs[runs["task_cost"] > results.gates.spill]
            ax.plot(costly_runs["worst_raw"], costly_runs["removed"], **RING_STYLE)
        for method, colour in palette.items():
            label = f"{method} (needs every label)" if first_conditions[method] in experiment.withheld else method
            style.add_legend_entry(ax, label, colour, marker=markers[method], ls="", mew=0)
        style.add_legend_entry(ax, "costs the task", **RING_STYLE)
        style.plot_gate(ax, results, "removal")
        style.plot_gate(ax, results, "spill", vertical=True)
        style.annotate_if_empty(ax, panel_rows["removed"])
        ax.set_xscale("symlog", linthresh=linear_limit, linscale=0.6)
    ax.autoscale_view()
    low, high = ax.get_xlim()
    ticks = [tick for tick in (-0.1, -linear_limit, 0, linear_limit, 0.1, 0.5) if low <= tick <= high]
    ax.set_xticks(ticks, [f"{tick:g}".replace("-", "−") for tick in ticks])
    group_noun = get_task_report(experiment).group_noun
    return style.finalize_figure(
        figure, f"damage to the worst other {group_noun}", f"share of the {group_noun} removed"
    )
