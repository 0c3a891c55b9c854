"""Whether the runs that spill are those on which the other ops lie along the axis too."""

import pandas as pd
lazy from matplotlib.figure import Figure

from sca.report.intervals import adjust_p_values, compute_rank_correlation
from sca.report.outcomes import describe_damage
from sca.report.palette import get_condition_colours
from sca.report.prose import Writeup, format_count, format_number, format_range, format_table
from sca.report.results import RUN, Results
from sca.settings import components
lazy from sca.report import style


@components.table("other-alignment", tables=["alignment", "runs"], section="spill-source")
def compute_other_alignment_table(results: Results) -> pd.DataFrame:
    """Return a row per anchored run and slice, with the other ops' mean |α| at the role where that is largest."""
    rows = results.select_main_concept(results.select_anchored_rows("spill-source", "alignment"))
    rows = rows[rows["role"] < rows.groupby(RUN)["role"].transform("max")]  # no answer reads the newline
    alphas = rows.assign(alpha=rows["others"].abs()).groupby([*RUN, "slice"], sort=False)["alpha"].max()
    return alphas.reset_index().merge(results.table("runs")[[*RUN, "spill_raw"]], on=RUN)


@components.table("spill-correlations", tables="other-alignment", section="spill-source")
def compute_spill_correlations_table(results: Results) -> pd.DataFrame:
    """Return the rank correlation over runs of the other ops' α with raw spill, by slice. `p` has Holm's adjustment."""
    rows = [
        (index, *compute_rank_correlation(runs["alpha"], runs["spill_raw"]))
        for index, runs in results.table("other-alignment").groupby("slice")
    ]
    table = pd.DataFrame(rows, columns=["slice", "correlation", "p"])
    return table.assign(p=adjust_p_values(table["p"]))


@components.figure(
    "spill-source",
    tables="other-alignment",
    caption="A dot is a run. If spill comes from a slice, the dots of its panel rise to the right. The dashed line is "
    "the gate.",
)
def plot_spill_source(results: Results) -> Figure:
    table = results.table("other-alignment")
    colours = get_condition_colours(results.experiment)
    panels = {f"slice {index}": runs for index, runs in table.groupby("slice")}
    figure, axes = style.create_facets(list(panels), 5)
    for title, runs in panels.items():
        axes[title].scatter(runs["alpha"], runs["spill_raw"], s=16, c=runs["condition"].map(colours), linewidths=0)
        style.plot_gate(axes[title], results, "spill")
        style.annotate_if_empty(axes[title], runs["spill_raw"])
    style.add_condition_legend(figure.axes[0], results, table["condition"])
    return style.finalize_figure(figure, "α of the other ops, at the role where it is largest", "spill, raw")


def _describe_halves(results: Results, runs: pd.DataFrame, slice_index: int) -> str:
    """Count the damage on the `runs` whose α at `slice_index` is above the median, and on the rest."""
    runs = runs[runs["slice"] == slice_index]
    is_high = runs["alpha"] > runs["alpha"].median()
    high, low = runs[is_high], runs[~is_high]
    return (
        f"Where the other ops' α at slice {slice_index} is {format_range(high['alpha'])}, the edit "
        f"{describe_damage(results, high)}. Where it is {format_range(low['alpha'])}, it "
        f"{describe_damage(results, low)}."
    )


@components.section(
    "spill-source",
    title="Where the spill comes from",
    tables=["other-alignment", "spill-correlations"],
    figures="spill-source",
    needs="anchor",
)
def render_section(results: Results) -> Writeup:
    gates = results.gates
    runs = results.table("other-alignment").dropna()
    if not (runs["spill_raw"] > gates.spill).any():
        return Writeup(headline="The edit did no damage to explain.", question="What sets the runs that spill apart?")
    correlations = results.table("spill-correlations")
    significant = correlations[(correlations["p"] < 1 - gates.confidence) & (correlations["correlation"] > 0)]
    run_count = format_count(len(runs.drop_duplicates(RUN)), "run")
    headline = f"These {run_count} show no tie between the damage and how far the other operations lie along the axis."
    finding = ""
    if len(significant):
        strongest = significant.loc[significant["correlation"].idxmax()]
        headline = "The edit does more damage on runs where the other operations lie along the axis too."
        finding = (
            f"The edit deletes their component with the rest. Over {run_count}, the rank correlation is "
            f"{format_number(strongest['correlation'], 2)} at slice {strongest['slice']:.0f}. "
            f"{_describe_halves(results, runs, int(strongest['slice']))}"
        )
    headings = {"slice": "slice", "correlation": "rank correlation", "p": "p"}
    return Writeup(
        question="What sets the runs that spill apart?",
        rule="At each slice, the mean α on contexts of the other ops is taken at the role where it is largest in size, "
        "apart from the newline, which no answer reads. It is tied to raw spill if their rank correlation over the "
        f"anchored runs is positive at p < {1 - gates.confidence:.2g}, after Holm's adjustment for the slices. Runs "
        "that share a seed or a condition are not independent, so p is only a guide.",
        headline=headline,
        finding=finding,
        tables=[format_table("The other ops' α against raw spill.", "spill-correlations", correlations, headings)],
    )
