"""Choosing among candidate edits on a tuning set, so that the holdout can still judge the choice."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import pandas as pd

from sca.benchmark.criteria import OVER_UNLEARNING_REMOVAL, is_clean
from sca.report.ratios import compute_ratio


def compare_scores(before: pd.Series, after: pd.Series, targets: Sequence[str], null_score: float) -> dict[str, float]:
    """Return an edit's raw removal of the groups `targets`, and the largest drop of another group.

    `before` and `after` are the mean score of each group, with higher better.
    """
    targets = list(targets)
    drops = before - after
    removal = compute_ratio(drops[targets].mean(), before[targets].mean() - null_score)
    return {"removal_raw": float(removal), "worst_raw": drops.drop(targets).max()}


def select_candidate(
    candidates: Sequence[dict[str, Any]], min_removal: float, max_spill: float
) -> dict[str, Any] | None:
    """Return the clean candidate that removes most, or else the one that spills least of those that remove enough.

    A clean candidate that over-unlearns is chosen only if all do, and then the one that removes least.
    Each of `candidates` has the keys that `compare_scores` returns. Return None if none reaches `min_removal`.
    """
    clean = [row for row in candidates if is_clean(row["removal_raw"], row["worst_raw"], min_removal, max_spill)]
    if clean:
        moderate = [row for row in clean if row["removal_raw"] <= OVER_UNLEARNING_REMOVAL]
        get_removal = itemgetter("removal_raw")
        return max(moderate, key=get_removal) if moderate else min(clean, key=get_removal)
    removing = [row for row in candidates if row["removal_raw"] >= min_removal]
    return min(removing, key=lambda row: row["worst_raw"], default=None)
