"""The built-in ops, and the table of every op's result for every pair of colours."""

from functools import lru_cache, partial

import numpy as np

from sca.settings.errors import ScaError
from sca.tasks.colour.data.colours import (
    Array,
    compute_rounding_distribution,
    convert_to_hsv,
    convert_to_rgb,
    get_colour_grid,
)
from sca.tasks.colour.settings import ops as registry
from sca.tasks.colour.settings.task_config import Grammar


def _mix_hsv(a: Array, b: Array) -> Array:
    """Return the mean saturation and value of `a` and `b`, at the chroma-weighted circular mean of their hues."""
    hue_a, saturation_a, value_a = convert_to_hsv(a)
    hue_b, saturation_b, value_b = convert_to_hsv(b)
    direction = saturation_a * value_a * np.exp(2j * np.pi * hue_a)
    direction = direction + saturation_b * value_b * np.exp(2j * np.pi * hue_b)
    hue = np.where(abs(direction) < 1e-9, hue_a, np.angle(direction) / (2 * np.pi))
    return convert_to_rgb(hue, (saturation_a + saturation_b) / 2, (value_a + value_b) / 2)


def _create_component_rule(component: int) -> registry.Rule:
    def apply_rule(a: Array, b: Array) -> Array:
        hsv = list(convert_to_hsv(a))
        hsv[component] = convert_to_hsv(b)[component]
        return convert_to_rgb(*hsv)

    return apply_rule


BUILTIN_RULES: dict[str, registry.Rule] = {
    "mix": lambda a, b: (a + b) / 2,
    "screen": lambda a, b: a + b - a * b,
    "multiply": lambda a, b: a * b,
    "lighten": np.maximum,
    "darken": np.minimum,
    "difference": lambda a, b: abs(a - b),
    "exclusion": lambda a, b: a + b - 2 * a * b,
    "hsvmix": _mix_hsv,
    "hue-hsv": _create_component_rule(0),
    "sat-hsv": _create_component_rule(1),
    "value-hsv": _create_component_rule(2),
}


@lru_cache(maxsize=16)
def compute_op_results(grammar: Grammar) -> Array:
    """Return each op's result [a, b, op, 3] before rounding, in units of one level."""
    for name, digest in grammar.custom:
        if registry.hash_custom_op(name, grammar.levels) != digest:
            raise ScaError(f"task.ops: the results of the custom op {name!r} differ from those hashed in the recipe.")
    max_level = grammar.levels - 1
    colours = get_colour_grid(grammar.levels) / max_level
    a, b = np.broadcast_arrays(colours[:, None], colours[None])
    rules = [BUILTIN_RULES.get(op) or partial(registry.apply_custom_op, op) for op in grammar.ops]
    result = np.stack([rule(a, b) for rule in rules], 2) * max_level
    # Snap to integers, or rounding error would give a neighbouring colour a nonzero probability.
    return np.where(abs(result - result.round()) < 1e-9, result.round(), result)


def compute_answer_distributions(grammar: Grammar, a: Array, b: Array) -> Array:
    """Return P_op(y | a, b) as [..., op, colour]."""
    distributions: Array = compute_rounding_distribution(compute_op_results(grammar)[a, b], np.arange(grammar.levels))
    return distributions


def add_builtin_ops(grammar: Grammar) -> Grammar:
    """Return `grammar` extended with all built-in ops, to compute the answers of ops that it omits."""
    ops = sorted({*BUILTIN_RULES, *grammar.ops}, key=registry.get_display_order)
    return grammar.model_copy(update={"ops": tuple(ops)})
