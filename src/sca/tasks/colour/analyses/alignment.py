"""Alignment with the axis, by slice and role."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.prose import Writeup, format_few_names, format_range, format_run_count, format_table
from sca.report.results import Results
from sca.settings import components
from sca.tasks.colour.data.contexts import CLAUSE_LENGTH, EXAMPLE_ANSWERS
lazy from sca.report import style

SERIES_KEYS = ["condition", "concept"]
MIN_MARGIN = 0.2  # the smallest op margin that counts as an anchor


def _average_by_role(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the mean α by concept, slice and role, on the concept's contexts and on the others."""
    is_concept = frame["op"] == frame["concept"]
    groups = {"anchored": frame[is_concept], "others": frame[~is_concept]}
    means = {
        name: rows.groupby(["concept", "slice", "role"], sort=False)["alpha"].mean() for name, rows in groups.items()
    }
    return pd.DataFrame(means).reset_index()


@components.table("alignment", files="alignment.parquet")
def compute_alignment_table(results: Results) -> pd.DataFrame:
    """Return the mean α of each run by concept, slice and role, on that op's contexts and on the others."""
    return results.aggregate_runs("alignment.parquet", _average_by_role)


def _average_by_slice(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the op margin and the mean α at the example answers, by concept and slice."""
    roles = _average_by_role(frame)
    answers = roles[roles["role"].isin(range(roles["role"].max() + 1)[EXAMPLE_ANSWERS])]
    table = answers.groupby(["concept", "slice"], sort=False)[["anchored", "others"]].mean()
    return table.assign(margin=frame.groupby(["concept", "slice"])["margin"].first()).reset_index()


@components.table("margins", files="alignment.parquet")
def compute_margins_table(results: Results) -> pd.DataFrame:
    """Return the op margin and the mean α at the example answers, by run, concept and slice."""
    return results.aggregate_runs("alignment.parquet", _average_by_slice)


@components.figure(
    "alignment-by-slice",
    tables="margins",
    caption="α at the example answers, and the op margin at the best role. A line joins the means over seeds, and a "
    "dot is a run. Slice 0 is the embedding. A larger margin means a stronger anchor.",
)
def plot_alignment_by_slice(results: Results) -> Figure:
    margins = results.select_section_rows("alignment", "margins")
    titles = {"anchored": "α on {}", "others": "α on ops other than {}", "margin": "op margin of {}"}
    panels = {
        title.format(concept): (rows, column)
        for concept, rows in margins.groupby("concept", sort=False)
        for column, title in titles.items()
    }
    figure, axes = style.create_facets(list(panels), 3, min_panel_width=2)
    for title, (rows, column) in panels.items():
        style.plot_mean_curves(axes[title], results, rows, "slice", column)
        axes[title].set_xticks(margins["slice"].unique())
    return style.finalize_figure(figure, "slice")


@components.figure(
    "alignment-by-role",
    tables="alignment",
    caption="Mean α over seeds at each role of a line and each slice. Red is along the axis and blue against it. A "
    "good anchor is red on its own op and pale on the others.",
)
def plot_alignment_by_role(results: Results) -> Figure:
    table = results.select_anchored_rows("alignment", "alignment")
    matrices = {}
    for (name, concept), rows in table.groupby(["condition", "concept"], sort=False):
        for column, contexts in (("anchored", concept), ("others", f"ops other than {concept}")):
            matrix = rows.groupby(["slice", "role"])[column].mean().unstack()[::-1]
            symbols = list("a?b=y,") * (matrix.shape[1] // CLAUSE_LENGTH)
            matrix.columns = [*symbols[:-1], "⏎"]
            matrices[f"{name}: on {contexts}"] = matrix
    figure, axes = style.create_facets(list(matrices), 2, 1.4, min_panel_width=3, sharex=False, sharey=False)
    style.plot_heatmaps(axes, matrices, "α", cmap="RdBu_r", vmin=-1, vmax=1)
    return style.finalize_figure(figure, "token", "slice")


@components.section(
    "alignment",
    title="Where the anchor sits",
    tables="margins",
    figures=["alignment-by-slice", "alignment-by-role"],
    needs="anchor",
)
def render_section(results: Results) -> Writeup:
    margins = results.select_section_rows("alignment", "margins")
    means = margins.groupby([*SERIES_KEYS, "slice"], sort=False)[["margin", "anchored", "others"]].mean().reset_index()
    anchored = results.select_anchored(means)
    last_slices = anchored.drop_duplicates(SERIES_KEYS, keep="last")
    best_slices = anchored.sort_values("margin", ascending=False).drop_duplicates(SERIES_KEYS)
    margins_by_slice = means.pivot_table("margin", SERIES_KEYS, "slice", sort=False)
    run_margins = results.select_anchored(margins).groupby(["condition", "seed", "concept"])["margin"].max()
    has_margin = (run_margins >= MIN_MARGIN).groupby(["condition", "seed"]).all()
    concepts = format_few_names(anchored["concept"], "operation")
    headline = f"The pull put {concepts} on the axis on {format_run_count(int(has_margin.sum()), len(has_margin))}."
    headings = results.get_headings(SERIES_KEYS) | {index: f"slice {index}" for index in margins_by_slice}
    return Writeup(
        question="Did the pull put the anchored op on the axis, and where?",
        rule="The alignment α of a state is its cosine with e₁. The op margin of a slice is how far mean α on the "
        "anchored op exceeds that on all contexts, at the role where it does so most. The op is on the "
        f"axis if some slice has a margin of {MIN_MARGIN:g}. Training asks for this margin, so it shows only whether "
        "the pull worked.",
        headline=headline,
        finding=f"The mean op margin is {format_range(best_slices['margin'])} at the slice where it is largest, and "
        f"{format_range(last_slices['margin'])} at the last.",
        more=[
            f"At the example answers of that best slice, α is {format_range(best_slices['anchored'])} on the anchored "
            f"op and {format_range(best_slices['others'])} on the others."
        ],
        tables=[format_table("Mean op margin by slice.", "margins", margins_by_slice.reset_index(), headings)],
    )
