"""The corpus and the held-out sets. Each has its own random stream, independent of any run's seed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from sca.tasks.colour.data import ideal
from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.contexts import CLAUSE_LENGTH, sample_contexts, tokenize_contexts
from sca.tasks.colour.settings.task_config import Grammar, TaskConfig, get_line_length

RANDOM_STREAMS = ("corpus", "holdout", "probe", "fit", "tune")
CHUNK_SIZE = 2048  # contexts; bounds the size of arrays [context, op, colour]


class ArrayRecord:
    """A dataclass of arrays, stored as an .npz file."""

    def save(self, path: Path) -> None:
        """Write each field to `path` under its name."""
        np.savez(path, allow_pickle=False, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `save` wrote."""
        with np.load(path) as file:
            return cls(**file)


@dataclass(frozen=True)
class Corpus(ArrayRecord):
    """The lines that a run trains on."""

    tokens: Array  # [token]: the lines, concatenated
    examples: Array  # [line]: the example count
    op: Array  # [line]
    sources: Array  # [clause, op]: the probability that each op produced the answer, for exact targets

    def select_by_example_count(self, k: int) -> tuple[Array, Array, Array]:
        """Return the indices, clause indices [line, k + 1] and contexts [line, k + 1, 3] of lines with `k` examples."""
        lines = np.flatnonzero(self.examples == k)
        clauses = np.cumsum(self.examples + 1)[lines, None] + np.arange(-k - 1, 0)
        return lines, clauses, self.tokens.reshape(-1, CLAUSE_LENGTH)[clauses, ::2]


@dataclass(frozen=True)
class Holdout(ArrayRecord):
    """Evaluation contexts, all with the same example count."""

    contexts: Array  # [context, k + 1, 3]
    op: Array  # [context]: equally many of each, in order
    posterior: Array  # [context, op]

    def select(self, indices: Array | slice) -> Holdout:
        """Return the contexts at `indices`."""
        return Holdout(*(array[indices] for array in vars(self).values()))

    def iter_chunks(self) -> Iterator[Holdout]:
        """Yield consecutive chunks of at most `CHUNK_SIZE` contexts."""
        for start in range(0, len(self.op), CHUNK_SIZE):
            yield self.select(slice(start, start + CHUNK_SIZE))


def make_corpus(task: TaskConfig) -> Corpus:
    """Generate the corpus of `task`. It does not depend on a run's seed."""
    grammar = task.grammar
    rng = np.random.default_rng([RANDOM_STREAMS.index("corpus")])
    is_trained_op = np.array([op not in task.withhold for op in task.ops])
    op = rng.choice(np.flatnonzero(is_trained_op), task.contexts)
    examples = rng.choice(task.examples, task.contexts)
    first_clause = np.concatenate([[0], np.cumsum(get_line_length(examples) // CLAUSE_LENGTH)])
    tokens = np.empty((first_clause[-1], CLAUSE_LENGTH), np.int16)
    sources = np.empty((first_clause[-1], len(task.ops)), np.float32)
    for k in task.examples:
        matching_lines = np.flatnonzero(examples == k)
        for start in range(0, len(matching_lines), CHUNK_SIZE):
            lines = matching_lines[start : start + CHUNK_SIZE]
            contexts = sample_contexts(grammar, op[lines], k, rng)
            clauses = first_clause[lines, None] + np.arange(k + 1)
            tokens[clauses] = tokenize_contexts(contexts, task.levels).reshape(-1, k + 1, CLAUSE_LENGTH)
            sources[clauses] = ideal.compute_answer_sources(grammar, contexts, is_trained_op)
    return Corpus(tokens.ravel(), examples.astype(np.int16), op.astype(np.int16), sources)


def make_holdout(grammar: Grammar, example_count: int, contexts_per_op: int, stream: str = "holdout") -> Holdout:
    """Generate `contexts_per_op` contexts of each op from `stream`, one of `RANDOM_STREAMS`."""
    rng = np.random.default_rng([RANDOM_STREAMS.index(stream), example_count])
    op = np.repeat(np.arange(len(grammar.ops)), contexts_per_op)
    op_chunks = np.split(op, range(CHUNK_SIZE, len(op), CHUNK_SIZE))
    contexts = [sample_contexts(grammar, chunk, example_count, rng) for chunk in op_chunks]
    posteriors = [ideal.compute_posterior(grammar, chunk) for chunk in contexts]
    return Holdout(np.concatenate(contexts), op, np.concatenate(posteriors))


def make_probe(task: TaskConfig) -> Holdout:
    """Generate the small holdout that is scored during training."""
    return make_holdout(task.grammar, task.usual_examples, task.probe, "probe")
