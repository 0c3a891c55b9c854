"""The task and the scores of its ideal predictors. Requires no trained run."""

import numpy as np
import pandas as pd
lazy import seaborn as sns
lazy from matplotlib.figure import Figure

from sca.report.prose import Writeup, format_list, format_number, format_percent, format_table
from sca.report.results import Results
from sca.settings import components
from sca.settings.experiment import Condition
from sca.tasks.colour.data.bounds import compute_bounds
from sca.tasks.colour.data.colours import Array, get_hex_codes
from sca.tasks.colour.data.datasets import Holdout
from sca.tasks.colour.data.ideal import compute_op_likelihoods
lazy from sca.report import style

MIDDLE_BAND = (0.5, 0.95)  # the examples favour the op and leave some doubt
OP_DESCRIPTIONS = {
    "mix": "the average of the two colours",
    "screen": "lightens each by the other, like two projectors",
    "multiply": "darkens each by the other, like two filters",
    "lighten": "the larger of each channel",
    "darken": "the smaller of each channel",
    "difference": "how far apart they are in each channel",
    "exclusion": "a softer difference",
    "hsvmix": "the average hue, saturation and brightness",
    "hue-hsv": "the first colour, with the hue of the second",
    "sat-hsv": "the first colour, with the saturation of the second",
    "value-hsv": "the first colour, with the brightness of the second",
}


def _load_holdout(results: Results, condition: Condition, example_count: int) -> Holdout:
    return Holdout.load(results.get_input_path("holdout", task=condition.task_name, examples=example_count))


@components.table("bounds", files="holdout.npz")
def compute_bounds_table(results: Results) -> pd.DataFrame:
    """Return the EEM of the ideal predictors on each task's main holdout."""
    rows = []
    conditions_by_task = {condition.task_name: condition for condition in results.experiment.conditions.values()}
    for name, condition in conditions_by_task.items():
        holdout = _load_holdout(results, condition, condition.counts[0])
        scores = compute_bounds(condition.recipe.task.grammar, holdout)
        means = {predictor: values.mean() for predictor, values in scores.items()}
        rows.append({"task": name, "examples": condition.counts[0], **means})
    return pd.DataFrame(rows)


@components.table("examples", files="holdout.npz")
def compute_examples_table(results: Results) -> pd.DataFrame:
    """Return a row per clause of each op's held-out context with the median posterior."""
    first_condition = next(iter(results.experiment.conditions.values()))
    task = first_condition.recipe.task
    holdout = _load_holdout(results, first_condition, first_condition.counts[0])
    codes = get_hex_codes(task.levels)
    rows = []
    for op, name in enumerate(task.ops):
        (indices,) = np.nonzero(holdout.op == op)
        median_index = indices[np.argsort(holdout.posterior[indices, op], kind="stable")[len(indices) // 2]]
        context = holdout.contexts[median_index]
        posterior = holdout.posterior[median_index, op]
        for triple, likelihood in zip(context, compute_op_likelihoods(task.grammar, context)[:, op], strict=True):
            rows.append((name, posterior, *(codes[colour] for colour in triple), likelihood > 0))
    return pd.DataFrame(rows, columns=["op", "posterior", "a", "b", "answer", "fits"])


def _collect_concept_posteriors(results: Results) -> dict[str, Array]:
    """Return the posteriors on the anchored op in its own contexts, by example count of the first task."""
    conditions = list(results.experiment.conditions.values())
    task = conditions[0].recipe.task
    concept = task.ops.index(results.experiment.get_main_concept(conditions[0]))
    conditions_by_count: dict[int, Condition] = {}
    for condition in conditions:
        if condition.recipe.task.grammar == task.grammar:
            conditions_by_count |= dict.fromkeys(condition.counts, condition)
    posteriors = {}
    for example_count, condition in sorted(conditions_by_count.items()):
        holdout = _load_holdout(results, condition, example_count)
        posteriors[f"k = {example_count}"] = holdout.posterior[holdout.op == concept, concept]
    if len(posteriors) > 1:
        posteriors["pooled"] = np.concatenate(list(posteriors.values()))
    return posteriors


@components.table("posteriors", files="holdout.npz")
def compute_posteriors_table(results: Results) -> pd.DataFrame:
    """Return the cumulative distribution of the posterior on the anchored op."""
    points = np.linspace(0, 1, 401)
    curves = []
    for name, posteriors in _collect_concept_posteriors(results).items():
        fractions = np.searchsorted(np.sort(posteriors), points, "right") / len(posteriors)
        curves.append(pd.DataFrame({"set": name, "posterior": points, "share": fractions}))
    return pd.concat(curves)


@components.table("middle-band", files="holdout.npz")
def compute_middle_band_table(results: Results) -> pd.DataFrame:
    """Return the fraction of the anchored op's contexts whose posterior is in `MIDDLE_BAND`."""
    low, high = MIDDLE_BAND
    rows = [
        (name, np.mean((posteriors >= low) & (posteriors < high)))
        for name, posteriors in _collect_concept_posteriors(results).items()
    ]
    return pd.DataFrame(rows, columns=["set", "share"])


@components.figure(
    "posterior-cdf",
    tables="posteriors",
    caption="The posterior of the ideal predictor on the task's concept, for k examples.",
)
def plot_posterior_cdf(results: Results) -> Figure:
    table = results.table("posteriors")
    counts = [name for name in table["set"].unique() if name != "pooled"]
    palette = dict(zip(counts, sns.color_palette("viridis", len(counts)), strict=True)) | {"pooled": "black"}
    figure, ax = style.create_panel(2.8)
    sns.lineplot(
        table, x="posterior", y="share", hue="set", palette=palette, drawstyle="steps-post", estimator=None, ax=ax
    )
    ax.axvspan(*MIDDLE_BAND, color=style.BAND_COLOUR, zorder=0, label="middle band")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    return style.finalize_figure(figure, "posterior on the op", "share of its contexts at or below")


@components.section(
    "design",
    title="The task",
    tables=["conditions", "bounds", "examples", "middle-band"],
    figures="posterior-cdf",
    takes=[],
)
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    band = results.table("middle-band")
    first_condition = next(iter(experiment.conditions.values()))
    task = first_condition.recipe.task
    concept = experiment.get_main_concept(first_condition)
    percentages = format_list(f"{format_percent(row.share)} ({row.set})" for row in band.itertuples())
    contexts = [
        {
            "op": op,
            "description": OP_DESCRIPTIONS.get(op, "your own"),
            "posterior": format_number(rows["posterior"].iloc[0], 2),
            "clauses": rows.to_dict("records"),
        }
        for op, rows in results.table("examples").groupby("op", sort=False)
    ]
    bounds = results.table("bounds")
    caption = (
        f"How sure the examples make the ideal predictor, on held-out contexts of `{concept}`. Each line is the share "
        "of contexts at or below a posterior, for k examples. In the band, the examples favour the op and leave doubt."
    )
    headings = results.get_headings(["task", "examples", "floor", "ceiling", "told"])
    return Writeup(
        question="What does a model see, and how well could it do?",
        rule=f"Each line is a few solved examples of one of {len(task.ops)} colour ops, and then a query. The op is "
        f"never shown, and {format_percent(task.op_noise + task.cube_noise)} of examples take their answer from "
        "another op or from chance. So even an ideal predictor is sometimes wrong: its score is the ceiling, and "
        "that of one which ignores the examples is the floor.",
        paragraphs=[
            f"On contexts of `{concept}`, the share whose examples favour that op and still leave doubt "
            f"(a posterior from {MIDDLE_BAND[0]} to {MIDDLE_BAND[1]}) is {percentages}."
        ],
        tables=[format_table("EEM of the ideal predictors. The last is told the op.", "bounds", bounds, headings)],
        captions={"posterior-cdf": caption},
        widget=("contexts.html", contexts),
    )
