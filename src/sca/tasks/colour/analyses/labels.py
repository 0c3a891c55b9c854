"""How many distinct contexts each run saw with a label."""

import numpy as np
import pandas as pd

from sca.report.prose import Writeup, format_by_condition, format_percent, format_range, format_table
from sca.report.results import RUN, Results
from sca.settings import components
from sca.tasks.colour.data.datasets import Corpus


@components.table("labels", files="corpus.npz", tables="trajectories")
def compute_labels_table(results: Results) -> pd.DataFrame:
    """Return how many distinct contexts each anchored run saw with a label, and how many were eligible for one."""
    experiment = results.experiment
    tasks = {condition.task_name: condition.recipe.task for condition in experiment.conditions.values()}
    counts_by_task = {}
    for name, task in tasks.items():
        ops = Corpus.load(results.get_input_path("corpus", task=name)).op[: task.training_contexts]
        counts_by_task[name] = int(np.isin(ops, [task.ops.index(op) for op in task.concepts]).sum())
    eligible_counts = {}
    for name, condition in experiment.conditions.items():
        # The coarse steps train on a second corpus, whose lines have the same ops.
        corpus_count = 2 if condition.recipe.training.coarse_steps else 1
        eligible_counts[name] = corpus_count * counts_by_task[condition.task_name]
    table = results.table("trajectories").groupby(RUN, sort=False)["labelled"].max().reset_index()
    table = results.select_anchored(table)
    return table.assign(eligible=table["condition"].map(eligible_counts))


@components.section("labels", title="How many contexts were labelled", tables="labels", needs="anchor")
def render_section(results: Results) -> Writeup:
    experiment = results.experiment
    rows = results.select_section_rows("labels", "labels")
    means = rows.groupby("condition", sort=False)[["labelled", "eligible"]].mean().round().astype(int).reset_index()
    anchors = [experiment.conditions[name].recipe.anchor for name in means["condition"]]
    means["redraw"] = [bool(anchor and anchor.redraw) for anchor in anchors]
    fractions = means["labelled"] / means["eligible"].where(means["eligible"] > 0)
    means["share"] = fractions.map(format_percent)
    counts = {row.condition: f"{row.labelled:,} ({row.share})" for row in means.itertuples()}
    headings = {"condition": "condition", "redraw": "labels redrawn", "labelled": "ever labelled"}
    headings |= {"eligible": "training contexts of the op", "share": "share"}
    return Writeup(
        question="Labels are rare in any one batch. How many different contexts does a whole run see labelled?",
        rule="A context counts once it has been in a batch with a label. Redrawn labels pile up over a run; fixed ones "
        "cannot pass the label rate.",
        headline=f"A run sees a label on {format_range(100 * fractions, 0)}% of the op's contexts.",
        finding=f"The mean number is {format_by_condition(counts)}.",
        tables=[format_table("Means over seeds.", "labels", means, headings)],
    )
