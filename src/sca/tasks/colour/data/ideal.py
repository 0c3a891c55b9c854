"""The ideal predictor: Bayes' rule over the ops, with the noise known."""

from dataclasses import dataclass

import numpy as np

from sca.tasks.colour.data.colours import Array, compute_level_probabilities, get_colour_grid
from sca.tasks.colour.data.ops import compute_answer_distributions, compute_op_results
from sca.tasks.colour.settings.task_config import Grammar


def compute_noise_matrix(grammar: Grammar) -> Array:
    """Return the probability [true op, op] that each op produces an example's answer. The remainder is cube noise."""
    op_count = len(grammar.ops)
    return np.where(np.eye(op_count), 1 - grammar.op_noise - grammar.cube_noise, grammar.op_noise / (op_count - 1))


def compute_op_likelihoods(grammar: Grammar, triples: Array) -> Array:
    """Return the noise-free P_op(y | a, b) as [..., op], for `triples` [..., 3] of (a, b, y)."""
    a, b, y = np.moveaxis(triples, -1, 0)
    p = compute_level_probabilities(compute_op_results(grammar)[a, b], get_colour_grid(grammar.levels)[y][..., None, :])
    likelihoods: Array = p[..., 0] * p[..., 1] * p[..., 2]
    return likelihoods


def normalise_weights(weights: Array, prior: Array | float = 1.0) -> Array:
    """Return `weights` [..., op] times `prior`, scaled to sum to 1. Where that product is all zero, use `prior`."""
    weights = weights * prior
    weights = np.where(weights.sum(-1, keepdims=True) > 0, weights, prior)
    return np.divide(weights, weights.sum(-1, keepdims=True))


def compute_running_posterior(grammar: Grammar, contexts: Array, prior: Array | float = 1.0) -> Array:
    """Return the posterior [context, k + 1, op] after 0, 1, ..., k examples."""
    op_likelihoods = compute_op_likelihoods(grammar, contexts[:, :-1])
    likelihood = op_likelihoods @ compute_noise_matrix(grammar).T + grammar.cube_noise / grammar.colours
    initial = np.ones((len(contexts), 1, len(grammar.ops)))
    return normalise_weights(np.concatenate([initial, likelihood.cumprod(1)], 1), prior)


def compute_posterior(grammar: Grammar, contexts: Array) -> Array:
    """Return the posterior [context, op] given all examples."""
    return compute_running_posterior(grammar, contexts)[:, -1]


def compute_answer_posteriors(grammar: Grammar, contexts: Array) -> Array:
    """Return the posterior [context, k + 1, op] after each answer, including the query's."""
    running = compute_running_posterior(grammar, contexts)
    final = normalise_weights(running[:, -1] * compute_op_likelihoods(grammar, contexts[:, -1]))
    return np.concatenate([running[:, 1:], final[:, None]], 1)


def compute_answer_sources(grammar: Grammar, contexts: Array, prior: Array) -> Array:
    """Return the probability [context, k + 1, op] that each op produces each answer, given the preceding tokens."""
    sources = compute_running_posterior(grammar, contexts, prior)
    sources[:, :-1] = sources[:, :-1] @ compute_noise_matrix(grammar)
    return sources


@dataclass(frozen=True)
class Predictives:
    """Distributions over the query's answer, each [context, colour]."""

    grammar: Grammar
    posterior: Array  # [context, op]
    by_op: Array  # [context, op, colour]

    def mix_ops(self, weights: Array) -> Array:
        """Return the mixture of the ops' answer distributions under `weights` [context, op]."""
        mixture: Array = (weights[:, None] @ self.by_op)[:, 0]
        return mixture

    @property
    def bayes(self) -> Array:
        """The Bayes predictive: the ops mixed by their posterior."""
        return self.mix_ops(self.posterior)

    @property
    def floor(self) -> Array:
        """The floor predictive, which ignores the examples."""
        return self.mix_ops(normalise_weights(np.ones_like(self.posterior)))

    def compute_null(self, *removed_ops: str) -> Array:
        """Return the target null: the Bayes predictive with a prior of 0 on `removed_ops`."""
        return self.mix_ops(normalise_weights(self.posterior, ~np.isin(self.grammar.ops, removed_ops)))

    def get_oracle(self, op: Array) -> Array:
        """Return the answer distribution of each context's true `op` [context]."""
        return self.by_op[np.arange(len(op)), op]


def compute_predictives(grammar: Grammar, contexts: Array) -> Predictives:
    """Return the ideal predictors' distributions for the query of each of `contexts`."""
    by_op = compute_answer_distributions(grammar, contexts[:, -1, 0], contexts[:, -1, 1])
    return Predictives(grammar, compute_posterior(grammar, contexts), by_op)


def compute_expected_match(predictive: Array, truth: Array) -> Array:
    """Return the expected exact match (EEM) [context]: the probability that samples of both distributions agree."""
    match: Array = np.einsum("nc,nc->n", predictive, truth)
    return match
