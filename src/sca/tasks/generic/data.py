"""Splitting a task's examples into training, tuning and held-out ones."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sca.settings.errors import ScaError, describe_unknown
from sca.tasks.generic.settings.recipe import TaskConfig
from sca.tasks.protocol import get_task

MIN_GROUP_SIZE = 20
MAX_GROUP_COUNT = 200
SPLIT_DIVISOR = 10  # the holdout and the tuning set each have at most 1 in this many of a group's examples


def _check_groups(group_sizes: pd.Series, task: TaskConfig) -> None:
    groups = sorted(group_sizes.index)
    if not 2 <= len(groups) <= MAX_GROUP_COUNT:
        raise ScaError(f"task: expected 2 to {MAX_GROUP_COUNT} groups, got {len(groups):,}, such as {groups[:3]}.")
    for setting, names in (("concept", task.concepts), ("withhold", task.withhold)):
        for name in names:
            if name not in groups:
                raise ScaError(f"task.{setting}: {describe_unknown('group', name, groups)}")
    if set(groups) <= {task.concept, *task.withhold}:
        raise ScaError("task.withhold: expected at least one group left to train on, besides the concept.")
    if group_sizes.min() < MIN_GROUP_SIZE:
        raise ScaError(
            f"task: expected at least {MIN_GROUP_SIZE} distinct examples in each group, got {group_sizes.min()} in "
            f"{group_sizes.idxmin()!r}. Add examples, or delete that group or merge it with another."
        )


@lru_cache(maxsize=2)  # a task, and the same with its concept withheld
def load_examples(task: TaskConfig) -> pd.DataFrame:
    """Return the task's table of examples in a fixed random order, with the `split` of each.

    That is `training`, `tuning` or `holdout`, unless the table's own column `exclusion` gives a reason to leave the
    example out.
    """
    reader: Any = get_task(task.name)
    table = reader.read_examples(task)
    exclusions = table.pop("exclusion") if "exclusion" in table else pd.Series(None, table.index, str)
    usable = table[exclusions.isna()].sample(frac=1, random_state=0)
    _check_groups(usable["group"].value_counts().reindex(table["group"].unique(), fill_value=0), task)
    groups = usable.groupby("group")["group"]
    split_size = (groups.transform("size") // SPLIT_DIVISOR).clip(upper=task.holdout)
    split = (groups.cumcount() // split_size).map({0: "holdout", 1: "tuning"}).fillna("training")
    return pd.concat([usable.assign(split=split), table.assign(split=exclusions)[exclusions.notna()]])


def select_split(task: TaskConfig, split: str, group_size: int | None = None) -> pd.DataFrame:
    """Return the examples of `split`, or the first `group_size` of each group."""
    examples = load_examples(task)
    rows = examples[examples["split"] == split]
    return rows if group_size is None else rows.groupby("group").head(group_size)


def write_data(task: TaskConfig, kind: str, variant: str, path: Path) -> None:
    """Write the `row`, `group` and `split` of each example to `path`. The examples stay in the task's own files."""
    examples = load_examples(task).sort_index()
    columns = {name: examples[name].to_numpy(str) for name in ("group", "split")}
    np.savez_compressed(path, allow_pickle=False, row=examples.index.to_numpy(), **columns)
