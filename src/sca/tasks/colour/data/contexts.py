"""Sampling and tokenization of contexts.

A set of contexts is an array [context, k + 1, 3] of colours: (a, b, answer) for each example, then
for the query. As tokens, each triple becomes `a ? b = y ,` and the last comma a newline.
"""

import numpy as np

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.data.ops import compute_op_results
from sca.tasks.colour.settings.task_config import Grammar

SYNTAX_TOKENS = ("?", "=", ",", "⏎")  # their tokens follow the colours'
CLAUSE_LENGTH = 6  # tokens in `a ? b = y ,`
EQUALS_OFFSET, ANSWER_OFFSET = 3, 4  # within a clause
QUERY_EQUALS = EQUALS_OFFSET - CLAUSE_LENGTH  # negative: an index from the end of a line
QUERY_ANSWER = ANSWER_OFFSET - CLAUSE_LENGTH
EXAMPLE_ANSWERS = slice(ANSWER_OFFSET, -CLAUSE_LENGTH, CLAUSE_LENGTH)


def get_newline_token(levels: int) -> int:
    """Return the token that ends a line."""
    return levels**3 + SYNTAX_TOKENS.index("⏎")


def get_vocabulary_size(levels: int) -> int:
    """Return the count of colour and syntax tokens, padded to a power of two that is at least 32."""
    return max(32, 1 << get_newline_token(levels).bit_length())


def sample_contexts(grammar: Grammar, op: Array, example_count: int, rng: np.random.Generator) -> Array:
    """Return a random context for each op index in `op`, as [context, example_count + 1, 3]."""
    size = (len(op), example_count + 1)
    op_count = len(grammar.ops)
    levels = grammar.levels
    a, b = rng.integers(grammar.colours, size=(2, *size))
    noise = rng.random(size)
    noise[:, -1] = np.inf  # the query is always answered by the true op
    other_op = (op[:, None] + rng.integers(1, op_count, size=size)) % op_count
    source_op = np.where(noise < grammar.op_noise, other_op, op[:, None])
    rounded = np.floor(compute_op_results(grammar)[a, b, source_op] + rng.random((*size, 3))).astype(int)
    answer = rounded @ [levels**2, levels, 1]
    is_cube_noise = (noise >= grammar.op_noise) & (noise < grammar.op_noise + grammar.cube_noise)
    answer = np.where(is_cube_noise, rng.integers(grammar.colours, size=size), answer)
    return np.stack([a, b, answer], -1).astype(np.int16)


def tokenize_contexts(contexts: Array, levels: int) -> Array:
    """Return the tokens [context, 6k + 6] of `contexts` [context, k + 1, 3]."""
    tokens = np.empty((*contexts.shape[:2], CLAUSE_LENGTH), np.int16)
    tokens[..., ::2] = contexts
    tokens[..., 1::2] = levels**3 + np.arange(3)
    tokens[:, -1, -1] = get_newline_token(levels)
    return tokens.reshape(len(contexts), contexts.shape[1] * CLAUSE_LENGTH)
