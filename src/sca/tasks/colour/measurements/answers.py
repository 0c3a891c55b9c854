"""Per-context comparison of a model's answer distributions with the ideal predictor's."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import rel_entr

from sca.tasks.colour.data.bounds import compute_bounds
from sca.tasks.colour.data.colours import Array, compute_rounding_distribution
from sca.tasks.colour.data.datasets import CHUNK_SIZE, Holdout
from sca.tasks.colour.data.ideal import compute_expected_match, compute_predictives
from sca.tasks.colour.data.ops import add_builtin_ops, compute_answer_distributions, compute_op_results
from sca.tasks.colour.settings.task_config import TaskConfig

MAX_CACHED_ELEMENTS = 2**23  # contexts × colours; about 200 MB


def compute_total_variation(p: Array, q: Array) -> Array:
    """Return the total variation over the last dimension. Mass of `p` on non-colour tokens counts as distance."""
    distance: Array = (abs(p - q).sum(-1) + 1 - p.sum(-1)) / 2
    return distance


class IdealReference:
    """The ideal predictor's outputs on one holdout, cached and shared by all runs.

    The target null excludes `excluded_ops`, by default the first concept. A chunk starts at `offset` in its holdout.
    [context, colour] arrays can be very large, so read them only from the results of `iter_chunks`.
    """

    def __init__(self, task: TaskConfig, holdout: Holdout, excluded_ops: tuple[str, ...] = (), offset: int = 0) -> None:
        self.task = task
        self.holdout = holdout
        self.excluded_ops = excluded_ops or task.concepts[:1]
        self.full_grammar = add_builtin_ops(task.grammar)
        self.index = pd.RangeIndex(offset, offset + len(holdout.op))
        self._chunks: list[IdealReference] = []

    def with_excluded_ops(self, excluded_ops: tuple[str, ...]) -> IdealReference:
        """Return a reference on the same holdout whose target null excludes `excluded_ops`."""
        return self if excluded_ops == self.excluded_ops else IdealReference(self.task, self.holdout, excluded_ops)

    def iter_chunks(self) -> Iterator[IdealReference]:
        """Return a reference for each `CHUNK_SIZE` contexts. Those of a small holdout are cached, with their arrays."""
        holdouts = enumerate(self.holdout.iter_chunks())
        chunks = (IdealReference(self.task, holdout, self.excluded_ops, i * CHUNK_SIZE) for i, holdout in holdouts)
        if len(self.index) * self.task.colours > MAX_CACHED_ELEMENTS:
            return chunks
        self._chunks = self._chunks or list(chunks)
        return iter(self._chunks)

    @cached_property
    def _predictives(self) -> Array:
        ideal = compute_predictives(self.task.grammar, self.holdout.contexts)
        predictives = [ideal.get_oracle(self.holdout.op), ideal.bayes, ideal.compute_null(*self.excluded_ops)]
        return np.array(predictives, np.float32)

    truth = property(lambda self: self._predictives[0], doc="[context, colour]: the true op's answers")
    bayes = property(lambda self: self._predictives[1], doc="[context, colour]: the Bayes predictive")
    null = property(lambda self: self._predictives[2], doc="[context, colour]: the target null")

    @cached_property
    def context_table(self) -> pd.DataFrame:
        """A row per context: its index, its true op and the posterior on it, and the ideal scores."""
        holdout = self.holdout
        columns = {
            "examples": holdout.contexts.shape[1] - 1,
            "context": self.index,
            "op": pd.Categorical.from_codes(holdout.op, self.task.ops),
            "posterior": holdout.posterior[np.arange(len(holdout.op)), holdout.op],
        }
        return pd.DataFrame(columns | compute_bounds(self.task.grammar, holdout, *self.excluded_ops), self.index)

    @cached_property
    def answer_support(self) -> Array:
        """[context, op, colour]: whether each op of `full_grammar` can answer the query with that colour."""
        query = self.holdout.contexts[:, -1]
        return compute_answer_distributions(self.full_grammar, query[:, 0], query[:, 1]) > 0

    def compute_scores(self, p: Array) -> pd.DataFrame:
        """Return the EEM of `p` [context, colour], and its distances from the target null and the Bayes predictive."""
        return pd.DataFrame({
            "eem": compute_expected_match(p, self.truth),
            "tv": compute_total_variation(p, self.null),
            "kl": rel_entr(self.null, np.maximum(p, 1e-30)).sum(-1),
            "tv_bayes": compute_total_variation(p, self.bayes),
        }, self.index)  # fmt: skip

    def compute_breakdown(self, p: Array) -> pd.DataFrame:
        """Return the mass of `p` on each op's answers, and its distance from the target null by class of colour.

        `on_<op>` counts all of that op's answers, and `leak_<op>` those that the true op cannot give.
        """
        ops, support = self.full_grammar.ops, self.answer_support
        answer_mass = np.einsum("nc,noc->no", p, support)
        leak_mass = np.einsum("nc,noc->no", p * (self.truth == 0), support)
        other_indices = [ops.index(op) for op in self.task.ops if op not in self.excluded_ops]
        is_other_answer = support[:, other_indices].any(1)  # [context, colour]
        is_concept_answer = support[:, [ops.index(op) for op in self.excluded_ops]].any(1)
        distance = abs(p - self.null) / 2
        columns = {
            "distance_other": (distance * is_other_answer).sum(-1),
            "distance_concept": (distance * (is_concept_answer & ~is_other_answer)).sum(-1),
            "distance_none": (distance * ~(is_concept_answer | is_other_answer)).sum(-1),
        }
        for prefix, mass in (("on", answer_mass), ("leak", leak_mass)):
            columns |= {f"{prefix}_{op}": mass[:, index] for index, op in enumerate(ops)}
        return pd.DataFrame(columns, self.index)

    def tabulate_answers(self, p: Array, with_breakdown: bool = True) -> pd.DataFrame:
        """Return a row per context for `p` [context, colour], as in scores.parquet."""
        frames = [self.context_table, self.compute_scores(p)]
        if with_breakdown:
            frames.append(self.compute_breakdown(p))
        return pd.concat(frames, axis=1)

    def compute_match(self, op: str, p: Array) -> Array:
        """Return the probability [context] that `p` answers the query as `op` would, whatever the true op."""
        a, b, _ = self.holdout.contexts[:, -1].T
        result = compute_op_results(self.task.grammar)[a, b, self.task.ops.index(op)]
        return compute_expected_match(p, compute_rounding_distribution(result, np.arange(self.task.levels)))

    @cached_property
    def null_breakdown(self) -> pd.DataFrame:
        """`context_table` with the breakdown of the target null."""
        return self.context_table.join(self.compute_breakdown(self.null))
