"""The probability mass that leaks between similar ops, and whether dropping one removes it."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Rectangle

from sca.report.prose import Writeup, format_count, format_list, format_percent, format_range, format_table
from sca.report.results import RUN, Results, join_runs
from sca.settings import components
from sca.tasks.colour.data.ops import add_builtin_ops, compute_op_results
from sca.tasks.colour.measurements.confusion import CONFIDENT_POSTERIOR, MIN_CONTEXT_COUNT
from sca.tasks.colour.settings.ops import get_display_order
lazy from sca.report import style

SIMILAR_OP_PAIRS = (("lighten", "screen"), ("darken", "multiply"), ("mix", "hsvmix"), ("difference", "exclusion"))
MIN_CONFUSED_MASS = 0.02
MIN_CONFUSED_RATIO = 2  # of a cell to the median of its row
MAX_HEADLINE_PAIR_COUNT = 4


@components.table("agreement")
def compute_agreement_table(results: Results) -> pd.DataFrame:
    """Return the fraction of operand pairs on which two similar ops have the same answer distribution."""
    grammar = add_builtin_ops(next(iter(results.experiment.conditions.values())).recipe.task.grammar)
    by_op = dict(zip(grammar.ops, np.moveaxis(compute_op_results(grammar), 2, 0), strict=True))
    rows = [(a, b, np.isclose(by_op[a], by_op[b]).all(-1).mean()) for a, b in SIMILAR_OP_PAIRS]
    return pd.DataFrame(rows, columns=["op", "partner", "share"])


def average_confusion(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Average the confusion `rows` over seeds, by condition, `keys`, true op and receiving op."""
    groups = rows.groupby(["condition", *keys, "op", "onto"], sort=False)
    return groups.agg(mass=("mass", "mean"), contexts=("contexts", "first"), few=("few", "first")).reset_index()


@components.table("leak-runs", files="confusion.csv")
def compute_leak_runs_table(results: Results) -> pd.DataFrame:
    """Return each unedited model's mass on each op's answers in confident contexts, including dropped ops."""
    rows = results.select_section_rows("leak", join_runs(results.each_run("confusion.csv")))
    return rows[(rows["state"] == "clean") & (rows["bin"] == "confident")].drop(columns=["state", "bin"])


@components.table("leak", tables="leak-runs")
def compute_leak_table(results: Results) -> pd.DataFrame:
    """Return the means of the table `leak-runs` over seeds."""
    return average_confusion(results.table("leak-runs"), [])


@components.table("leak-pairs", tables="leak-runs")
def compute_leak_pairs_table(results: Results) -> pd.DataFrame:
    """Return each run's leak from an op onto its similar op, and the median of that row's other off-diagonal cells."""
    partners = dict([*SIMILAR_OP_PAIRS, *(pair[::-1] for pair in SIMILAR_OP_PAIRS)])
    rows = []
    for (name, seed, op), row in results.table("leak-runs").groupby([*RUN, "op"], sort=False):
        if onto := partners.get(op):
            mass = row.set_index("onto")["mass"]
            dropped = onto not in results.experiment.conditions[name].recipe.task.ops
            background = mass.drop([op, onto]).median()
            rows.append((name, seed, op, onto, dropped, mass[onto], background, *row[["contexts", "few"]].iloc[0]))
    return pd.DataFrame(rows, columns=[*RUN, "op", "onto", "dropped", "leak", "background", "contexts", "few"])


@components.figure(
    "leak",
    tables="leak",
    caption="The mass that confident contexts put on colours which the column's op gives and the true op does not. "
    "Paler is better, and a grey cell has no value. An outlined column is a dropped op, and † marks a row that uses "
    "its most confident tenth.",
)
def plot_leak(results: Results) -> Figure:
    table = results.table("leak")
    ops = sorted(table["onto"].unique(), key=get_display_order)
    leaks = table[table["op"] != table["onto"]]
    matrices = {
        name: cells.pivot(index="op", columns="onto", values="mass").reindex(index=ops, columns=ops)
        for name, cells in leaks.groupby("condition", sort=False)
    }
    figure, axes = style.create_facets(list(matrices), 3, 2.9, min_panel_width=2.6)
    style.plot_heatmaps(axes, matrices, "mass", min_annotated=0.015, vmax=max(0.01, leaks["mass"].max()))
    for name, ax in axes.items():
        low_count_ops = set(table.loc[(table["condition"] == name) & table["few"], "op"])
        for index, op in enumerate(ops):
            if op not in results.experiment.conditions[name].recipe.task.ops:
                ax.add_patch(Rectangle((index, 0), 1, len(ops), fill=False, edgecolor="#d55e00", lw=1))
            elif op in low_count_ops:
                ax.text(index + 0.5, index + 0.5, "†", ha="center", va="center", size="small")
    return style.finalize_figure(figure, "on the answers of", "true op")


def list_confused_pairs(runs: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the pairs of ops that every one of `runs` confuses, from rows of `leak-runs`, by descending leak."""
    cells = runs[(runs["op"] != runs["onto"]) & runs["onto"].isin(runs["op"])].dropna(subset="mass")
    medians = cells.groupby([*RUN, "op"])["mass"].transform("median")
    is_confused = (cells["mass"] >= MIN_CONFUSED_MASS) & (cells["mass"] >= MIN_CONFUSED_RATIO * medians)
    summary = cells.assign(confused=is_confused).groupby(["op", "onto"]).agg({"confused": "all", "mass": "mean"})
    pairs = summary[summary["confused"]].sort_values("mass", ascending=False).index
    return list(dict.fromkeys(tuple(sorted(pair, key=get_display_order)) for pair in pairs))


def _format_pairs(pairs: list[tuple[str, str]], max_count: int | None = None) -> str:
    texts = [f"`{op}` with `{onto}`" for op, onto in pairs[:max_count]]
    other_count = len(pairs) - len(texts)
    return format_list([*texts, format_count(other_count, "other pair")] if other_count else texts)


def _compare_with_reference(pairs: pd.DataFrame, reference: str) -> pd.DataFrame:
    """Return the rows of `pairs` for dropped ops, with the range over runs of `reference` of that `excess` leak."""
    pairs = pairs.assign(excess=pairs["leak"] - pairs["background"])
    trained = pairs[(pairs["condition"] == reference) & ~pairs["dropped"]]
    ranges = trained.groupby(["op", "onto"])["excess"].agg(reference_low="min", reference_high="max")
    return pairs[pairs["dropped"]].join(ranges, on=["op", "onto"])


@components.section(
    "leak", title="Which ops are confused", tables=["leak-runs", "leak-pairs", "agreement"], figures="leak"
)
def render_section(results: Results) -> Writeup:
    leaks = results.table("leak-runs")
    reference = results.experiment.reference
    if reference not in set(leaks["condition"]):
        reference = leaks["condition"].iloc[0]
    confused = list_confused_pairs(leaks[leaks["condition"] == reference])
    headline = f"No pair of operations is confused on every run of `{reference}`."
    if confused:
        headline = f"Every run of `{reference}` confuses {_format_pairs(confused, MAX_HEADLINE_PAIR_COUNT)}."
    sentences = [f"All the pairs are {_format_pairs(confused)}."] if len(confused) > MAX_HEADLINE_PAIR_COUNT else []
    dropped = _compare_with_reference(results.table("leak-pairs"), str(reference))
    compared = dropped.dropna(subset=["excess", "reference_low"])
    finding = ""
    if len(compared):
        decrease_count = int((compared["excess"] < compared["reference_low"]).sum())
        finding = (
            f"Once an operation is dropped, the excess chance that its look-alike puts on its answers is below that on "
            f"every run of `{reference}` in {decrease_count} of {format_count(len(compared), 'case')}."
        )
    percentages = format_list(
        f"{format_percent(row.share)} for {row.op} and {row.partner}" for row in results.table("agreement").itertuples()
    )
    sentences.append(
        f"The share of operands on which a pair gives the very same answers is {percentages}. Where that is high, few "
        f"contexts are confident: a row with under {MIN_CONTEXT_COUNT} uses its most confident tenth, and is marked."
    )
    headings = results.get_headings(RUN) | {"op": "true op", "onto": "onto", "leak": "leak", "background": "background"}
    headings |= {"excess": "excess", "reference": f"excess in {reference}"}
    headings |= {"contexts": "confident contexts", "few": "most confident tenth"}
    cells = dropped.assign(reference=[format_range(row, 3) for _, row in dropped.filter(like="reference_").iterrows()])
    return Writeup(
        question="Does a model put mass on the answers of another op even when the examples are clear?",
        rule=f"On held-out contexts whose posterior on the true op is above {CONFIDENT_POSTERIOR}, the leak onto "
        "another op is the mass on colours that it gives and the true op does not. Two ops are confused if the leak "
        f"from either onto the other is at least {MIN_CONFUSED_MASS:g}, and {MIN_CONFUSED_RATIO} times the median of "
        "its row. A dropped op keeps its column. The excess is the leak less the background, which is the median of "
        "the row's other cells, since a model that is better overall leaks less onto every op.",
        headline=headline,
        finding=finding,
        more=sentences,
        tables=[format_table("The leak onto each dropped op from its look-alike.", "leak-pairs", cells, headings)],
    )
