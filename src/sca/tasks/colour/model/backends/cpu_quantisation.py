"""Numba kernels that round the operands of a product to 16-bit integers, which x86 multiplies faster than floats.

Each row of the left operand and each column of the right one is scaled to the norm `INTEGER_NORM`. By Cauchy–Schwarz
no 32-bit sum can then overflow, and an entry's error is about 1e-5 times the norms of its row and its column.

Of K terms, the integers of k and k + K/2 share one *word*, which is stored in a float32 array. A *step* is the
value of the integer 1.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.extending import intrinsic, overload

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.model.backends.simd import (
    LANE_COUNT,
    allocate_scratch,
    compile_kernel,
    dot_columns,
    dot_rows,
    float_vector,
    load,
    sqrt,
    store,
)

Operand = tuple[Array, Array]  # the words and their steps

# On other CPUs, integer products are no faster than those of floats.
HAS_INTEGER_PRODUCTS = bool(binding.get_host_cpu_features().get("avx512vnni" if LANE_COUNT == 16 else "avx2"))
INTEGER_NORM = 32_000  # under 2**15, with a margin for rounding
ROUNDING_OFFSET = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits of a float32
MIN_SQUARED_NORM = 1e-32  # keeps the scale of a zero vector finite


def emit_word_products(builder: Any, a: Any, b: Any) -> Any:
    """Emit the int32 dot product of each word of the vector `a` with that of `b`. LLVM selects one instruction."""
    lane_count = a.type.count
    halves, widened = (ir.VectorType(ir.IntType(bits), 2 * lane_count) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(words, halves), widened) for words in (a, b)))
    index_type = ir.VectorType(ir.IntType(32), lane_count)
    even, odd = (index_type(list(range(first, 2 * lane_count, 2))) for first in (0, 1))
    return builder.add(
        builder.shuffle_vector(products, products, even), builder.shuffle_vector(products, products, odd)
    )


@intrinsic
def _join_halves(_: Any, low: Any, high: Any) -> Any:
    """Return the words whose halves are the lowest 16 bits of each lane of `low` and of `high`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = ir.VectorType(ir.IntType(32), LANE_COUNT)
        low_half = builder.and_(builder.bitcast(args[0], integers), integers([0xFFFF] * LANE_COUNT))
        high_half = builder.shl(builder.bitcast(args[1], integers), integers([16] * LANE_COUNT))
        return builder.bitcast(builder.or_(low_half, high_half), args[0].type)

    return float_vector(float_vector, float_vector), emit


@compile_kernel
def _round_to_words(low: Any, high: Any, scale: Any) -> Any:
    return _join_halves(low * scale + ROUNDING_OFFSET, high * scale + ROUNDING_OFFSET)


@compile_kernel
def _compute_step(squared_norm: Any) -> Any:
    return sqrt(squared_norm + MIN_SQUARED_NORM) * (1 / INTEGER_NORM)


@compile_kernel
def is_quantisable(rows: int, terms: int) -> bool:
    """Return whether the kernels below support a left operand [`rows`, `terms`]."""
    return rows % LANE_COUNT == 0 and terms % (2 * LANE_COUNT) == 0


@compile_kernel
def quantise_columns(x: Array) -> Operand:
    """Return the words [K / 2, N] of `x` [K, N], and the step [1, N] of each column."""
    half, N = len(x) // 2, x.shape[1]
    words, steps = allocate_scratch(half, N), allocate_scratch(1, N)
    for t in range(0, N, LANE_COUNT):
        store(steps, 0, t, _compute_step(dot_columns(x, x, t)))
    for t in range(0, N, LANE_COUNT):
        scale = 1.0 / load(steps, 0, t)
        for k in range(half):
            store(words, k, t, _round_to_words(load(x, k, t), load(x, k + half, t), scale))
    return words, steps


@compile_kernel
def _quantise_contiguous_rows(x: Array) -> Operand:
    M, half = len(x), x.shape[1] // 2
    words, steps = allocate_scratch(M, half), allocate_scratch(1, M)
    for row in range(M):
        steps[0, row] = dot_rows(x, x, row)
    for row in range(0, M, LANE_COUNT):
        store(steps, 0, row, _compute_step(load(steps, 0, row)))
    for row in range(M):
        scale = np.float32(1) / steps[0, row]
        for k in range(0, half, LANE_COUNT):
            store(words, row, k, _round_to_words(load(x, row, k), load(x, row, k + half), scale))
    return words, steps


@compile_kernel
def _quantise_transposed_rows(x: Array) -> Operand:
    words, steps = quantise_columns(x.T)
    return words.T, steps


def quantise_rows(x: Array) -> Operand:
    """Return the words [M, K / 2] of `x` [M, K] in its own layout, and the step [1, M] of each row."""
    raise NotImplementedError("quantise_rows: only a Numba kernel can call it.")


@overload(quantise_rows)
def _select_by_layout(x):  # type: ignore[no-untyped-def]  # Numba needs the two signatures to match
    if x.layout == "C":
        return lambda x: _quantise_contiguous_rows(x)
    return lambda x: _quantise_transposed_rows(x)
