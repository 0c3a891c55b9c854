"""Scores of the unedited models, averaged over contexts."""

import pandas as pd

from sca.report.ratios import compute_ratio
from sca.report.results import Results
from sca.settings import components
from sca.tasks.colour.settings.ops import HSV_OPS

EEM_COLUMNS = ["eem", "ceiling", "floor", "told", "null"]


def aggregate_by_op(contexts: pd.DataFrame) -> pd.DataFrame:
    """Return the means of `contexts` by example count and op, plus the op `all`, with the gap and the skill."""
    ops = contexts.groupby(["examples", "op"], observed=True)[EEM_COLUMNS].mean().astype(float).reset_index()
    overall = ops.groupby("examples")[EEM_COLUMNS].mean().reset_index().assign(op="all")
    table = pd.concat([overall, ops.astype({"op": str})], ignore_index=True)[["examples", "op", *EEM_COLUMNS]]
    skill = compute_ratio(table["eem"] - table["floor"], table["ceiling"] - table["floor"])
    return table.assign(gap=table["ceiling"] - table["eem"], skill=skill)


def select_main_holdout(scores: pd.DataFrame, results: Results) -> pd.DataFrame:
    """Return the rows of `scores` that are on their condition's main holdout."""
    counts = {name: condition.counts[0] for name, condition in results.experiment.conditions.items()}
    return scores[scores["examples"] == scores["condition"].map(counts)]


def average_hsv_ops(table: pd.DataFrame, column: str, keys: list[str]) -> pd.Series:
    """Return the mean of `column` over the HSV ops, grouped by `keys`."""
    return table[column].where(table["op"].isin(HSV_OPS)).groupby([table[key] for key in keys], sort=False).mean()


@components.table("scores", files="scores.parquet")
def compute_scores_table(results: Results) -> pd.DataFrame:
    """Return a row per run, example count and op."""
    return results.aggregate_runs("scores.parquet", aggregate_by_op, ["examples", "op", *EEM_COLUMNS])
