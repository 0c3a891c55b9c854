"""Evaluation of a model on the probe set, for its trajectory.

`sca.tasks.colour.measurements` imports this module and not the reverse, so a new measurement retrains nothing.
"""

from typing import Any

import numpy as np

from sca.tasks.colour.data.bounds import average_per_op, compute_bounds, sum_per_op
from sca.tasks.colour.data.colours import Array, compute_rounding_distribution
from sca.tasks.colour.data.datasets import Holdout
from sca.tasks.colour.data.ideal import compute_expected_match
from sca.tasks.colour.data.ops import compute_op_results
from sca.tasks.colour.model.inference import run_inference
from sca.tasks.colour.model.ngpt import NGPT
from sca.tasks.colour.settings.task_config import TaskConfig


def compute_op_margins(alpha: Array, task: TaskConfig) -> Array:
    """Return the op margins [concept, slice], from the mean `alpha` [op, slice, role, concept].

    A margin is the concept's α minus the mean over all ops, at the role where that is largest.
    """
    excess = [alpha[task.ops.index(op), ..., axis] - alpha[..., axis].mean(0) for axis, op in enumerate(task.concepts)]
    margins: Array = np.array(excess).max(-1)
    return margins


def _compute_skill(eem: Any, floor: Any, ceiling: Any) -> Any:
    """Return `eem` rescaled from [floor, ceiling] to [0, 1], or NaN if that is empty. Tables apply a stricter limit."""
    return (eem - floor) / np.where(ceiling > floor, ceiling - floor, np.nan)


class ProbeEvaluator:
    """A callable that returns a model's scores on `probe_set`, as the columns of one trajectory record."""

    def __init__(self, task: TaskConfig, probe_set: Holdout) -> None:
        self.task = task
        self.probe_set = probe_set
        bounds = compute_bounds(task.grammar, probe_set)
        self.floor = average_per_op(bounds["floor"], task)
        self.ceiling = average_per_op(bounds["ceiling"], task)

    def __call__(self, model: NGPT) -> dict[str, float]:
        task = self.task
        matches = []
        alpha = np.zeros(())  # broadcasts to [op, slice, role, concept]
        for chunk in self.probe_set.iter_chunks():
            output = run_inference(model, chunk.contexts, axis_count=len(task.concepts))
            a, b, _ = chunk.contexts[:, -1].T
            results = compute_op_results(task.grammar)[a, b, chunk.op]
            truth = compute_rounding_distribution(results, np.arange(task.levels))
            matches.append(compute_expected_match(output.probabilities, truth))
            alpha = alpha + sum_per_op(output.states, chunk.op, task) / (len(self.probe_set.op) // len(task.ops))
        eem = average_per_op(np.concatenate(matches), task)
        skill = _compute_skill(eem, self.floor, self.ceiling)
        record = {"eem": eem.mean(), "skill": _compute_skill(eem.mean(), self.floor.mean(), self.ceiling.mean())}
        record |= {f"eem_{op}": value for op, value in zip(task.ops, eem, strict=True)}
        record |= {f"skill_{op}": value for op, value in zip(task.ops, skill, strict=True)}
        for concept, margins in zip(task.concepts, compute_op_margins(alpha, task), strict=True):
            prefix = "margin" if concept == task.concepts[0] else f"margin_{concept}"
            record |= {f"{prefix}_{slice_index}": value for slice_index, value in enumerate(margins)}
        return {name: float(value) for name, value in record.items()}
