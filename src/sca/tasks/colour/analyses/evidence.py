"""α at each answer, against the posterior on the anchored op at that position."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
lazy import seaborn as sns
lazy from matplotlib.figure import Figure

from sca.report.palette import get_condition_colours
from sca.report.prose import Writeup, format_by_condition, format_names, format_number, format_range
from sca.report.results import Results, join_runs, read_table
from sca.settings import components
from sca.settings.experiment import Condition
lazy from sca.report import style

BIN_COUNT = 5
MIN_ANSWERS_PER_BIN = 30  # in one run
MIN_ALPHA_INCREASE = 0.1  # from the lowest bin to the highest


def _list_conditions(results: Results) -> list[Condition]:
    experiment = results.experiment
    return [experiment.conditions[name] for name in experiment.list_section_conditions("evidence")]


def _iter_answers(results: Results) -> Iterator[tuple[Condition, int, pd.DataFrame]]:
    """Yield the answers of each run, at the example counts that it was both trained on and scored at."""
    experiment = results.experiment
    for condition in _list_conditions(results):
        for seed in condition.seeds:
            points = read_table(results.get_run_file_path(condition, seed, "evidence.parquet"))
            points = points[points["concept"] == experiment.get_main_concept(condition)]
            points = points[points["examples"].isin(condition.recipe.task.examples)]
            sites = np.where(points["answer"] > points["examples"], "query", "examples")
            yield condition, seed, points.assign(site=sites)


def _compute_bin_centres(posterior: pd.Series, bin_count: int) -> pd.Series:
    return ((posterior * bin_count).astype(int).clip(upper=bin_count - 1) + 0.5) / bin_count


@components.table("evidence", files="evidence.parquet")
def compute_evidence_table(results: Results) -> pd.DataFrame:
    """Return the mean α by run, site, answer, bin and slice.

    `answer` 0 pools the answers of a site. The other values are answer indices on the main holdout.
    """
    frames = []
    for condition, seed, points in _iter_answers(results):
        points = points.assign(bin=_compute_bin_centres(points["posterior"], BIN_COUNT))
        indexed = points[(points["examples"] == condition.counts[0]) & (points["site"] == "examples")]
        groups = pd.concat([points.assign(answer=0), indexed]).groupby(["site", "answer", "bin"])
        for index in range(condition.recipe.model.blocks + 1):
            means = groups[f"alpha_{index}"].agg(alpha="mean", points="size").reset_index().assign(slice=index)
            frames.append((condition, seed, means[means["points"] >= MIN_ANSWERS_PER_BIN]))
    return join_runs(frames)


@components.table("answer-posteriors", files="evidence.parquet")
def compute_answer_posteriors_table(results: Results) -> pd.DataFrame:
    """Return the fraction of answers in each tenth of the posterior, which depends on the task and not on the run."""
    frames = []
    for condition, seed, points in _iter_answers(results):
        if seed == condition.seeds[0]:
            bins = _compute_bin_centres(points["posterior"], 10)
            fractions = bins.groupby(points["site"]).value_counts(normalize=True)
            frames.append(fractions.sort_index().rename("share").reset_index().assign(condition=condition.name))
    return pd.concat(frames)


@components.figure(
    "answer-posteriors",
    tables="answer-posteriors",
    caption="The share of answers at each level of the posterior. Each condition is read at the example counts that "
    "it trained on.",
)
def plot_answer_posteriors(results: Results) -> Figure:
    table = results.table("answer-posteriors")
    sites = {"example answers": "examples", "query answer": "query"}
    figure, axes = style.create_facets(list(sites), min_panel_width=2)
    palette = get_condition_colours(results.experiment)
    for title, ax in axes.items():
        rows = table[table["site"] == sites[title]]
        sns.barplot(
            rows, x="posterior", y="share", hue="condition", palette=palette, native_scale=True, legend=False, ax=ax
        )
        style.add_condition_legend(ax, results, rows["condition"])
    return style.finalize_figure(figure, "posterior on the anchored op", "share of answers")


def _plot_alpha_panels(results: Results, panels: dict[str, pd.DataFrame], column_count: int) -> Figure:
    """Plot α against the posterior bin for each of `panels`, which maps a title to rows of the table `evidence`."""
    figure, axes = style.create_facets(list(panels), column_count, 1.9)
    for title, rows in panels.items():
        style.plot_mean_curves(axes[title], results, rows, "bin", "alpha")
        axes[title].set(xlim=(-0.05, 1.05), xticks=[0, 0.5, 1])
    return style.finalize_figure(figure, "posterior on the anchored op", "α at the answer")


@components.figure(
    "evidence",
    tables="evidence",
    caption="α at the answers of the examples and of the query, by slice. A line joins the means over seeds, and a "
    "dot is a run. A rising line means that the axis follows the evidence.",
)
def plot_evidence(results: Results) -> Figure:
    table = results.select_section_rows("evidence", "evidence").query("answer == 0")
    slice_count = 1 + max(condition.recipe.model.blocks for condition in _list_conditions(results))
    panels = {
        f"{site}, slice {index}": table[(table["site"] == site) & (table["slice"] == index)]
        for site in ("examples", "query")
        for index in range(slice_count)
    }
    return _plot_alpha_panels(results, panels, slice_count)


@components.figure(
    "evidence-by-index",
    tables="evidence",
    caption="The same at the main example count, one example at a time. A line joins the means over seeds, and a dot "
    "is a run.",
)
def plot_evidence_by_index(results: Results) -> Figure:
    table = results.select_section_rows("evidence", "evidence")
    conditions = _list_conditions(results)
    last_slice = min(condition.recipe.model.blocks for condition in conditions)
    answer_count = max(condition.counts[0] for condition in conditions)
    panels = {
        f"answer {answer}, slice {index}": table[(table["answer"] == answer) & (table["slice"] == index)]
        for index in (last_slice - 1, last_slice)
        for answer in range(1, answer_count + 1)
    }
    return _plot_alpha_panels(results, panels, min(answer_count, 5))


@components.section(
    "evidence",
    title="Alignment against the evidence",
    tables="evidence",
    figures=["answer-posteriors", "evidence", "evidence-by-index"],
    needs="anchor",
)
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    rows = results.select_section_rows("evidence", "evidence")
    rows = rows[(rows["site"] == "examples") & (rows["slice"] > 0)]
    increases = {}
    for key, points in rows.groupby(["condition", "answer"], sort=False):
        means = points.groupby("bin")["alpha"].mean().dropna()
        if len(means) > 1:
            increases[key] = means.iloc[-1] - means.iloc[0]
    pooled = {name: increase for (name, answer), increase in increases.items() if answer == 0}
    following_names = [name for name, increase in pooled.items() if increase >= MIN_ALPHA_INCREASE]
    headline = "How far a state lies along the axis does not follow the evidence for the op."
    if following_names:
        headline = (
            f"With {format_names(following_names)}, states lie further along the axis where the evidence for the op is "
            "stronger."
        )
    indexed = pd.Series(
        [increase for (name, answer), increase in increases.items() if answer and name in experiment.anchored],
        dtype=float,
    )
    changes = {name: format_number(increase, 2, signed=True) for name, increase in pooled.items()}
    finding = (
        "From the lowest posterior bin to the highest, α at the example answers, averaged over the slices past the "
        f"embedding, changes by {format_by_condition(changes)}."
    )
    indexed_sentence = (
        f"With the answer's index held fixed, the change on anchored conditions is {format_range(indexed)}, and is "
        f"positive in {(indexed > 0).sum()} of {len(indexed)} cases."
    )
    return Writeup(
        question="A label is the same however well the examples fit the op. Does α follow the evidence anyway?",
        rule="At each answer of a held-out context of the anchored op, α is set against the ideal posterior on that "
        f"op up to there, in {BIN_COUNT} bins. A run's bin with under {MIN_ANSWERS_PER_BIN} answers is dropped. "
        "Evidence builds along a line, so the comparison is repeated at each answer index. α follows the evidence if "
        f"it rises by {MIN_ALPHA_INCREASE:g} or more.",
        headline=headline if pooled else "Too few bins hold enough answers to say how α changes with the evidence.",
        finding=finding if pooled else "",
        more=[indexed_sentence] if len(indexed) else [],
    )
