"""The definition of a clean removal, which every table and sentence that uses the word shares."""

from typing import Any

from sca.tasks.protocol import Task

OVER_UNLEARNING_REMOVAL = 1.5  # a larger removal leaves the model far worse at the concept than the target null


def is_clean(removal: Any, harm: Any, min_removal: float, max_harm: float) -> Any:
    """Return whether at least `min_removal` of the concept is removed, at a `harm` of at most `max_harm`.

    `harm` is the loss of score on the other groups: the spill, or the task cost if that is measured and larger.
    `removal` and `harm` are numbers or Series. An undefined value is not clean.
    """
    return (removal >= min_removal) & (harm <= max_harm)


def get_score_sign(task: Task) -> int:
    """Return the factor, 1 or −1, that makes a higher score of `task` the better one."""
    return 1 if task.higher_is_better else -1
