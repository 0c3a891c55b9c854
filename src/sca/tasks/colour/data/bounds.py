"""Scores of the ideal predictors, which bound a model's, and reductions by op."""

import numpy as np

from sca.tasks.colour.data.colours import Array, compute_level_probabilities
from sca.tasks.colour.data.datasets import Holdout
from sca.tasks.colour.data.ideal import compute_expected_match, compute_predictives
from sca.tasks.colour.data.ops import compute_op_results
from sca.tasks.colour.settings.task_config import Grammar


def compute_bounds(grammar: Grammar, holdout: Holdout, *removed_ops: str) -> dict[str, Array]:
    """Return the EEM [context] of each ideal predictor: ceiling, floor, told and, given `removed_ops`, null."""
    chunk_scores = []
    for chunk in holdout.iter_chunks():
        ideal = compute_predictives(grammar, chunk.contexts)
        truth = ideal.get_oracle(chunk.op)
        predictors = {"ceiling": ideal.bayes, "floor": ideal.floor, "told": truth}
        if removed_ops:
            predictors["null"] = ideal.compute_null(*removed_ops)
        chunk_scores.append({name: compute_expected_match(p, truth) for name, p in predictors.items()})
    return {name: np.concatenate([scores[name] for scores in chunk_scores]) for name in chunk_scores[0]}


def compute_oracle_eem(grammar: Grammar) -> Array:
    """Return the EEM [op] of a predictor that is given the true op, averaged over all pairs of operands."""
    results = compute_op_results(grammar)[..., None]  # [a, b, op, 3, 1]
    channel_probabilities = compute_level_probabilities(results, np.arange(grammar.levels))
    eem: Array = (channel_probabilities**2).sum(-1).prod(-1).mean((0, 1))
    return eem


def average_per_op(values: Array, grammar: Grammar) -> Array:
    """Return the means [op, ...] of `values` [context, ...], whose contexts are in a holdout's order."""
    means: Array = values.reshape(len(grammar.ops), -1, *values.shape[1:]).mean(1, dtype=float)
    return means


def sum_per_op(values: Array, op: Array, grammar: Grammar) -> Array:
    """Return the sums [op, ...] of `values` [context, ...], grouped by `op` [context]."""
    return np.stack([values[op == index].sum(0, dtype=float) for index in range(len(grammar.ops))])
