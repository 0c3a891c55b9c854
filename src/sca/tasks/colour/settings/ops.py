"""The names of the ops, and the ops that users add."""

import hashlib
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

lazy import numpy as np

from sca.settings.errors import ScaError, wrap_plugin_errors
from sca.settings.fields import check_name

Rule = Callable[[Any, Any], Any]  # two arrays [..., 3] of channels in 0..1 -> the same

HSV_OPS = ("hue-hsv", "sat-hsv", "value-hsv")
BUILTIN_OPS = ("mix", "screen", "multiply", "lighten", "darken", "difference", "exclusion", "hsvmix", *HSV_OPS)
CUSTOM_OPS: dict[str, Rule] = {}


def get_display_order(op: str) -> tuple[int, str]:
    """Return a sort key that puts the built-in ops in their usual order, and custom ops after them."""
    return (BUILTIN_OPS.index(op) if op in BUILTIN_OPS else len(BUILTIN_OPS), op)


def op(name: str) -> Callable[[Rule], Rule]:
    """Add an op: decorate a function of two arrays [..., 3] in 0..1 that returns a third."""
    if not isinstance(name, str):
        raise ScaError('an op needs a name, as in @sca.op("mine").')
    if check_name(name) in (*BUILTIN_OPS, "all"):
        raise ScaError(f"{name!r} is built in; give your op another name.")

    def register_op(rule: Rule) -> Rule:
        CUSTOM_OPS[name] = rule
        _hash_answers.cache_clear()
        return rule

    return register_op


def apply_custom_op(name: str, a: Any, b: Any) -> Any:
    """Call a user's op on copies of `a` and `b`, which it may overwrite, and return a copy of its result."""
    with wrap_plugin_errors(f"the op {name!r}"):
        return np.array(CUSTOM_OPS[name](a.copy(), b.copy()), float)


def hash_custom_op(name: str, levels: int) -> str:
    """Return a hash of the answers of the custom op `name` on a grid of `levels`. Its code is not hashed."""
    if name not in CUSTOM_OPS:
        raise ScaError(f"the custom op {name!r} is not loaded; run the file that defines it first.")
    return _hash_answers(name, levels)


@cache
def _hash_answers(name: str, levels: int) -> str:
    grid = np.array(list(itertools.product(range(levels), repeat=3))) / (levels - 1)
    a, b = np.broadcast_arrays(grid[:, None], grid[None])
    answers, repeated = (np.round(apply_custom_op(name, a, b), 9) + 0.0 for _ in range(2))
    if answers.shape != a.shape or not ((answers >= 0) & (answers <= 1)).all():
        raise ScaError(f"the op {name!r} must return an array shaped like its operands, with values in 0..1.")
    if not np.array_equal(answers, repeated):
        raise ScaError(
            f"the op {name!r} gave different answers on two calls with the same operands. An op must be "
            "deterministic; for random answers, set task.op_noise or task.cube_noise."
        )
    return hashlib.sha256(answers.tobytes()).hexdigest()[:16]
