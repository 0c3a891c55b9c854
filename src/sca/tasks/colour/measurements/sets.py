"""Contexts for fitting and tuning, disjoint from the holdout."""

import numpy as np

from sca.tasks.colour.data.datasets import Holdout, make_holdout
from sca.tasks.colour.settings.task_config import TaskConfig


def draw_disjoint_set(task: TaskConfig, stream: str, size_per_op: int, *excluded_sets: Holdout) -> Holdout:
    """Draw contexts from the random `stream`, and drop any that are in one of `excluded_sets`.

    They have as many examples as those of the first excluded set.
    """
    excluded = {context.tobytes() for contexts in excluded_sets for context in contexts.contexts}
    example_count = excluded_sets[0].contexts.shape[1] - 1
    drawn = make_holdout(task.grammar, example_count, size_per_op, stream)
    is_new = np.array([context.tobytes() not in excluded for context in drawn.contexts])
    return drawn.select(is_new)
