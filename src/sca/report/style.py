"""Plotting helpers that the figures share: panels, strips, curves, thresholds, heatmaps and the legend."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sca.report.palette import GREY, PALETTE, apply_palette, get_condition_colours
from sca.report.results import Results
from sca.report.task_report import get_task_report

BAND_COLOUR = "#f3ecd8"


class _FacetGrid(sns.FacetGrid):
    def tight_layout(self, *arguments: Any, **options: Any) -> None:
        """Skip this step, which takes a fifth of a figure's time and which the constrained layout overrides."""


def wrap_label(label: object, width: float) -> str:
    """Break `label` into lines that fit in `width` inches."""
    return textwrap.fill(str(label), max(8, int(1.6 * 72 * width / mpl.rcParams["font.size"])))


def create_facets(
    names: Sequence[Any],
    columns: int = 4,
    height: float = 2.2,
    min_panel_width: float = 1.5,
    show_titles: bool = True,
    sharex: bool = True,
    sharey: bool = True,
) -> tuple[Figure, dict[Any, Axes]]:
    """Create a panel for each of `names`, in at most `columns` columns.

    `height` is that of a row and `min_panel_width` is the minimum width of a panel, both in inches.
    """
    max_width = mpl.rcParams["figure.figsize"][0]
    scaled_min_width = min_panel_width * mpl.rcParams["font.size"] / 9
    fitting_columns = max(1, int((max_width - 0.6) / scaled_min_width))
    rows = math.ceil(len(names) / min(columns, fitting_columns))
    columns = math.ceil(len(names) / rows)
    panels = pd.DataFrame({"panel": range(len(names))})
    figure = _FacetGrid(panels, col="panel", col_wrap=columns, sharex=sharex, sharey=sharey).figure
    figure.set_size_inches(min(max_width, 2.6 + 3.2 * columns), height * rows + 0.4)
    figure.set_layout_engine("constrained", rect=(0, 0, 0.985, 1))  # the last tick label may overhang its panel
    for name, ax in zip(names, figure.axes, strict=True):
        ax.set_title(wrap_label(name, figure.get_figwidth() / columns) if show_titles else "")
    return figure, dict(zip(names, figure.axes, strict=True))


def create_panel(height: float = 3.0) -> tuple[Figure, Axes]:
    figure, axes = create_facets([""], height=height)
    return figure, axes[""]


def create_strip_panels(
    metrics: Sequence[str], names: Sequence[str], min_panel_width: float = 1.5
) -> tuple[Figure, dict[str, Axes]]:
    """Create a panel for each of `metrics`, with the height that `plot_strip` needs for `names`."""
    height = 0.9 + 0.28 * len(names)
    return create_facets(metrics, len(metrics), height, min_panel_width, show_titles=False, sharex=False)


def add_legend_entry(ax: Axes, label: str, colour: str = GREY, **line_options: Any) -> None:
    """Add an entry with no data, which `finalize_figure` includes in the legend."""
    ax.plot([], [], label=label, color=colour, **line_options)


def add_condition_legend(ax: Axes, results: Results, names: Iterable[str]) -> None:
    """Add a legend entry with the colour of each condition in `names`."""
    for name in dict.fromkeys(names):
        add_legend_entry(ax, name, get_condition_colours(results.experiment)[name], lw=3)


def finalize_figure(figure: Figure, x: str = "", y: str = "") -> Figure:
    """Add the shared axis labels `x` and `y`, and one legend of every labelled artist."""
    for ax in figure.axes:
        if legend := ax.get_legend():
            legend.remove()
        is_panel = ax.get_subplotspec() is not None  # a colour bar keeps its label
        if x and is_panel:
            ax.set_xlabel("")
        if y and is_panel:
            ax.set_ylabel("")
    if x:
        figure.supxlabel(x)
    if y:
        figure.supylabel(y)
    handles = {
        label: handle for ax in figure.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if handles:
        em = mpl.rcParams["font.size"] / 72
        labels = [wrap_label(label, 0.8 * figure.get_figwidth()) for label in handles]
        entry_width = 4.8 + 0.56 * max(len(line) for label in labels for line in label.splitlines())  # in em
        columns = min(len(handles), max(1, int(figure.get_figwidth() / em / entry_width)))
        figure.legend(handles.values(), labels, loc="outside upper center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 1.6 * em * math.ceil(len(handles) / columns))
    return figure


def annotate_if_empty(ax: Axes, values: pd.Series) -> None:
    """Label `ax` as undefined if all `values` are NaN."""
    if values.isna().all() and not ax.texts:  # a panel with several series is labelled once
        ax.text(0.5, 0.6, "undefined\nfor these runs", transform=ax.transAxes, ha="center", va="center", color=GREY)


def create_empty_figure() -> Figure:
    """Create the placeholder for a figure that has no data."""
    figure, ax = create_panel(1)
    annotate_if_empty(ax, pd.Series())
    ax.set_axis_off()
    return figure


def get_axis_label(results: Results, column: str) -> str:
    """Return the label of an axis that displays `column`."""
    task = results.experiment.task
    if column == f"net_{task.score_column}":
        return f"{task.score_label}, net of the control"
    return "gap to the ceiling" if column == "gap" else results.get_heading(column)


def plot_strip(
    ax: Axes, results: Results, runs: pd.DataFrame, column: str, names: Sequence[str], by: str = "condition"
) -> None:
    """Plot `column` of `runs` as a dot per run, a bar at the mean and its gate. `names` are the rows, from `by`."""
    runs = runs[runs[by].isin(names)].astype({column: float}).reset_index(drop=True)
    defined = runs.dropna(subset=column)
    plot_options: dict[str, Any] = {"x": column, "y": by, "order": list(names), "orient": "y", "ax": ax}
    is_not_risen = defined["rose"].eq(False) if "rose" in defined else pd.Series(False, defined.index)
    for label, marker, rows in (
        ("a run", "o", defined[~is_not_risen]),
        ("a run that missed the hardest ops", "X", defined[is_not_risen]),
    ):
        if len(rows):
            palette = get_condition_colours(results.experiment)
            sns.stripplot(
                rows,
                hue="condition",
                palette=palette,
                marker=marker,
                jitter=0.2,
                alpha=0.8,
                legend=False,
                **plot_options,
            )
            add_legend_entry(ax, label, marker=marker, ls="", ms=5, mew=0)
    multi_run_rows = defined[defined[by].duplicated(keep=False)]
    if len(multi_run_rows):
        mean_options: dict[str, Any] = {"marker": "|", "linestyle": "none", "markersize": 12, "markeredgewidth": 1.5}
        sns.pointplot(
            multi_run_rows, errorbar=None, legend=False, color="black", zorder=4, **mean_options, **plot_options
        )
        add_legend_entry(ax, "mean", "black", **mean_options)
    ax.set_yticks(range(len(names)), [wrap_label(name, 0.45 * mpl.rcParams["figure.figsize"][0]) for name in names])
    ax.set(xlabel=get_axis_label(results, column), ylabel="", ylim=(len(names) - 0.4, -0.6))
    ax.locator_params("x", nbins=3)
    annotate_if_empty(ax, runs[column])
    plot_gate(ax, results, column, vertical=True)


def plot_strips(
    results: Results, runs: pd.DataFrame, columns: Sequence[str], names: Sequence[str] = ()
) -> tuple[Figure, dict[str, Axes]]:
    """Create a panel with the strips of each of `columns`. `names` defaults to every condition in `runs`."""
    names = names or list(runs["condition"].unique())
    figure, axes = create_strip_panels(columns, names)
    for column, ax in axes.items():
        plot_strip(ax, results, runs, column, names)
    return figure, axes


def plot_state_bars(
    ax: Axes, rows: pd.DataFrame, colours: dict[str, str], dot_size: float, jitter: bool, **plot_options: Any
) -> None:
    """Plot a horizontal bar at the mean of each `state` in `rows`, and a dot per run. `colours` is keyed by state."""
    colours = apply_palette(colours)
    plot_options |= {"hue": "state", "orient": "y", "legend": False, "ax": ax}
    sns.barplot(rows, errorbar=None, palette=colours, saturation=1, **plot_options)
    sns.stripplot(
        rows, dodge=True, jitter=jitter, size=dot_size, palette=dict.fromkeys(colours, "black"), **plot_options
    )
    for state, colour in colours.items():
        add_legend_entry(ax, state, colour, lw=3 + 2 * dot_size)
    add_legend_entry(ax, "a run", "black", marker="o", ls="", ms=dot_size)


def plot_mean_curves(ax: Axes, results: Results, runs: pd.DataFrame, x: str, y: str, **line_options: Any) -> None:
    """Plot `y` against `x` for each condition: a line through the means over seeds, and a dot per run."""
    defined = runs.dropna(subset=y).reset_index(drop=True)
    if len(defined):
        palette = get_condition_colours(results.experiment)
        plot_options: dict[str, Any] = {"x": x, "y": y, "hue": "condition", "palette": palette}
        sns.scatterplot(defined, s=11, alpha=0.45, linewidth=0, legend=False, ax=ax, **plot_options)
        sns.lineplot(
            defined,
            errorbar=None,
            marker="_",
            markeredgecolor=None,
            legend=False,
            ax=ax,
            **plot_options,
            **line_options,
        )
        add_condition_legend(ax, results, defined["condition"])
    ax.set(xlabel=x, ylabel="")
    annotate_if_empty(ax, runs[y])


def plot_threshold(ax: Axes, value: float, label: str = "", vertical: bool = False) -> None:
    """Plot a line at `value`: dashed if `label` is "gate", solid if it is empty, and otherwise dotted."""
    linestyle = {"gate": "--", "": "-"}.get(label, ":")
    plot_line = ax.axvline if vertical else ax.axhline
    plot_line(value, color=GREY, ls=linestyle, lw=1 if label else 0.6, zorder=1, label=label)


def plot_gate(ax: Axes, results: Results, metric: str, vertical: bool = False) -> None:
    """Plot the threshold of `metric`, if it has one."""
    gates = results.gates
    thresholds = {"spill": gates.spill, "removal": gates.removal, "landing": gates.landing}
    thresholds |= dict.fromkeys(get_task_report(results.experiment).extra_skill_columns, gates.risen)
    if metric.removesuffix("_raw") in thresholds:
        plot_threshold(ax, thresholds[metric.removesuffix("_raw")], "gate", vertical)
    elif metric == f"net_{results.experiment.task.score_column}":
        plot_threshold(ax, 0, "", vertical)


def _format_heatmap_cell(value: float) -> str:
    return re.sub(r"\b0\.", ".", f"{value:z.2f}")


def plot_heatmaps(
    axes: Mapping[Any, Axes],
    matrices: Mapping[Any, pd.DataFrame],
    label: str,
    min_annotated: float = math.inf,
    **colour_options: Any,
) -> None:
    """Plot `matrices` on `axes` with one colour bar. Cells with magnitude at least `min_annotated` are annotated."""
    figure: Any = next(iter(axes.values())).figure
    if PALETTE.get() and not isinstance(PALETTE.get(), Mapping):
        colour_options["cmap"] = sns.blend_palette(sns.color_palette(PALETTE.get()), as_cmap=True)
    is_one_column = len(axes) > 1 and len({ax.get_position().x0 for ax in figure.axes}) == 1
    figure.set_visible(False)  # or seaborn would draw it all again for each panel
    for name, ax in axes.items():
        matrix = matrices[name].astype(float)
        text = matrix.map(lambda value: _format_heatmap_cell(value) if abs(value) >= min_annotated else "")
        size = 0.65 if matrix.shape[1] > 9 else 0.8
        annotation_options = {
            "annot": text,
            "fmt": "",
            "annot_kws": {"size": size * mpl.rcParams["font.size"], "in_layout": False},
        }
        options = (
            {"cmap": "Blues", "vmin": 0} | colour_options | (annotation_options if min_annotated < math.inf else {})
        )
        sns.heatmap(matrix, cbar=False, xticklabels=False, yticklabels=False, ax=ax, **options)
        has_long_labels = max(len(str(column)) for column in matrix) > 4
        ax.set_xticks(
            np.arange(matrix.shape[1]) + 0.5, matrix.columns, rotation=90 if has_long_labels else 0, size="small"
        )
        ax.set_yticks(np.arange(len(matrix)) + 0.5, matrix.index, rotation=0, size="small")
        ax.set(xlabel="", ylabel="", facecolor="#e4e4e4")
        ax.tick_params(length=0)
        if is_one_column:  # the last panel's labels would be too far away
            ax.tick_params("x", labelbottom=True, labelrotation=90 if has_long_labels else 0, labelsize="small")
            figure.set_figheight(figure.get_figheight() + (0.6 if has_long_labels else 0))
        ax.grid(False)
    figure.set_visible(True)
    figure.colorbar(
        ax.collections[0],
        ax=list(axes.values()),
        label=label,
        ticks=MaxNLocator(4, steps=[1, 2, 5, 10]),  # more would overlap on a short bar
        location="top",
        shrink=0.5 if figure.get_figwidth() > 6 else 0.9,
        aspect=30,
        pad=0.12 / figure.get_figheight(),
    )
