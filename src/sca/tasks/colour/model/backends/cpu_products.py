"""Numba kernels for matrix products, which are over half of a training step."""

from itertools import chain
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sca.tasks.colour.data.colours import Array
from sca.tasks.colour.model.backends.cpu_quantisation import (
    Operand,
    emit_word_products,
    is_quantisable,
    quantise_columns,
    quantise_rows,
)
from sca.tasks.colour.model.backends.simd import (
    CACHE_LINE_FLOATS,
    LANE_COUNT,
    allocate_scratch,
    broadcast,
    compile_kernel,
    emit_address,
    emit_broadcast,
    load,
    prefetch,
    store,
    sum_lanes,
    transpose_block,
)

TILE_ROWS = 4


def build_tile_kernel(lane_count: int, vector_count: int) -> Any:
    """Return an intrinsic that computes `TILE_ROWS` rows of a product, `vector_count` vectors wide, in registers.

    Its operands are floats if `steps` is None. Otherwise they are words, and `steps` has those
    of each row of `a` and each column of `b`. The tile's shape does not affect rounding.
    """
    float_type = ir.VectorType(ir.FloatType(), lane_count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, a, b = (context.make_array(signature.args[n])(context, builder, args[n]) for n in range(3))
        steps, first_row, first_column, accumulate = args[3:]
        is_quantised = signature.args[3] != types.none
        rows = [builder.add(first_row, first_row.type(i)) for i in range(TILE_ROWS)]
        columns = [builder.add(first_column, first_column.type(j * lane_count)) for j in range(vector_count)]
        sum_type = ir.VectorType(ir.IntType(32), lane_count) if is_quantised else float_type
        accumulators = [[cgutils.alloca_once_value(builder, sum_type(None)) for _ in columns] for _ in rows]

        def load_vectors(matrix: Any, row: Any) -> list[Any]:
            return [builder.load(emit_address(builder, matrix, row, column, float_type), align=4) for column in columns]

        def emit_multiply_add(x: Any, y: Any, total: Any) -> Any:
            if is_quantised:
                return builder.add(total, emit_word_products(builder, x, y))
            return builder.fadd(total, builder.fmul(x, y, flags=["contract"]), flags=["contract"])

        with cgutils.for_range(builder, builder.extract_value(a.shape, 1)) as term:
            b_vectors = load_vectors(b, term.index)
            for row, row_accumulators in zip(rows, accumulators, strict=True):
                entry = cgutils.get_item_pointer(context, builder, signature.args[1], a, [row, term.index])
                a_vector = emit_broadcast(builder, builder.load(entry), float_type)
                for b_vector, accumulator in zip(b_vectors, row_accumulators, strict=True):
                    builder.store(emit_multiply_add(a_vector, b_vector, builder.load(accumulator)), accumulator)

        results = [[builder.load(accumulator) for accumulator in row] for row in accumulators]
        if is_quantised:
            steps_class = context.make_array(signature.args[3].dtype)
            row_steps, column_steps = (steps_class(context, builder, builder.extract_value(steps, n)) for n in (0, 1))
            column_vectors = load_vectors(column_steps, first_row.type(0))
            for row, row_results in zip(rows, results, strict=True):
                row_step = emit_broadcast(builder, builder.load(builder.gep(row_steps.data, [row])), float_type)
                for j, column_step in enumerate(column_vectors):
                    unscaled = builder.sitofp(row_results[j], float_type)
                    row_results[j] = builder.fmul(builder.fmul(unscaled, row_step), column_step)
        targets = [emit_address(builder, out, row, column, float_type) for row in rows for column in columns]
        with builder.if_else(accumulate) as (if_accumulated, if_overwritten):
            with if_accumulated:
                for target, result in zip(targets, chain(*results), strict=True):
                    builder.store(builder.fadd(builder.load(target, align=4), result), target, align=4)
            with if_overwritten:
                for target, result in zip(targets, chain(*results), strict=True):
                    builder.store(result, target, align=4)

    def define(_: Any, out: Any, a: Any, b: Any, steps: Any, row: Any, column: Any, accumulate: Any) -> Any:
        return types.void(out, a, b, steps, types.intp, types.intp, types.boolean), emit

    return intrinsic(define)


_compute_wide_tile = build_tile_kernel(LANE_COUNT, 3)
_compute_medium_tile = build_tile_kernel(LANE_COUNT, 2)
_compute_narrow_tile = build_tile_kernel(LANE_COUNT, 1)


@compile_kernel
def _multiply_tiles(out: Array, a: Array, b: Array, steps: Any, accumulate: bool, prefetched: Array) -> None:
    rows, columns = out.shape
    vector_count = 1 if columns % (2 * LANE_COUNT) else 2
    if steps is None and columns % (3 * LANE_COUNT) == 0:  # integer products need a register more
        vector_count = 3
    prefetch_per_tile = prefetched.size * TILE_ROWS * vector_count * LANE_COUNT // out.size
    prefetch_index = prefetch_end = 0
    for t in range(0, columns, vector_count * LANE_COUNT):  # outermost, so that these columns of `b` stay in L1
        for i in range(0, rows, TILE_ROWS):
            prefetch_end += prefetch_per_tile
            while prefetch_index < prefetch_end:
                prefetch(prefetched, prefetch_index)
                prefetch_index += CACHE_LINE_FLOATS
            if steps is None and vector_count == 3:
                _compute_wide_tile(out, a, b, steps, i, t, accumulate)
            elif vector_count == 2:
                _compute_medium_tile(out, a, b, steps, i, t, accumulate)
            else:
                _compute_narrow_tile(out, a, b, steps, i, t, accumulate)


@compile_kernel
def prepare_operand(a: Array, is_quantised: bool) -> Operand:
    """Return `a`, which may be transposed, as the left operand of any count of products. Floats have no steps."""
    if is_quantised and is_quantisable(*a.shape):
        return quantise_rows(a)
    return a, np.empty((0, 0), np.float32)


@compile_kernel
def multiply_matrices(out: Array, a: Operand, b: Array, accumulate: bool, prefetched: Array) -> None:
    """Set out = a @ b, or out += a @ b if `accumulate`, in the precision that `a` was prepared for.

    A product leaves the memory bus idle, so it also prefetches `prefetched`, which the caller reads next.
    """
    a_entries, row_steps = a
    if row_steps.size:
        b_words, column_steps = quantise_columns(b)
        _multiply_tiles(out, a_entries, b_words, (row_steps, column_steps), accumulate, prefetched)
    else:
        _multiply_tiles(out, a_entries, b, None, accumulate, prefetched)


@compile_kernel
def compute_weight_gradient(
    out: Array, a: Array, b: Array, is_quantised: bool, accumulate: bool, prefetched: Array
) -> None:
    """Compute `multiply_matrices` of `a` [rows, T] and the transpose of `b` [D, T]."""
    a_entries, row_steps = prepare_operand(a, is_quantised)
    b_entries, column_steps = prepare_operand(b, row_steps.size > 0)  # words take half as long to transpose
    transposed = allocate_scratch(b_entries.shape[1], len(b))
    transpose_matrix(transposed, b_entries)
    if row_steps.size:
        _multiply_tiles(out, a_entries, transposed, (row_steps, column_steps), accumulate, prefetched)
    else:
        _multiply_tiles(out, a_entries, transposed, None, accumulate, prefetched)


@compile_kernel
def _compute_gram_tiles(out: Array, x: Array, steps: Any) -> None:
    size = len(out)
    columns = LANE_COUNT if size % (2 * LANE_COUNT) else 2 * LANE_COUNT
    for t in range(0, size, columns):
        for i in range(0, t + columns, TILE_ROWS):
            if columns == LANE_COUNT:
                _compute_narrow_tile(out, x.T, x, steps, i, t, False)
            else:
                _compute_medium_tile(out, x.T, x, steps, i, t, False)
        for row in range(0, t, 8):
            for column in range(t, t + columns, 8):
                transpose_block(out, out, row, column)


@compile_kernel
def compute_gram(out: Array, x: Array, is_quantised: bool) -> None:
    """Set out = x.T @ x. It is symmetric, so the entries below the diagonal tiles are copied."""
    if is_quantised and is_quantisable(x.shape[1], len(x)):
        words, steps = quantise_columns(x)
        _compute_gram_tiles(out, words, (steps, steps))
    else:
        _compute_gram_tiles(out, x, None)


@compile_kernel
def _sum_rows(out: Array, i: int, t: int, a: Array, a_step: int, b: Array, b_row: int, b_step: int, n: int) -> None:
    """Set rows i to i + 3 of out[i, t] = Σ_j<n a[t + j·a_step] · b[t + i·b_row + j·b_step], on flat matrices."""
    s0 = s1 = s2 = s3 = broadcast(0)
    for j in range(n):
        x, offset = load(a, 0, t + j * a_step), t + i * b_row + j * b_step
        s0 += x * load(b, 0, offset)
        s1 += x * load(b, 0, offset + b_row)
        s2 += x * load(b, 0, offset + 2 * b_row)
        s3 += x * load(b, 0, offset + 3 * b_row)
    store(out, i, t, s0)
    store(out, i + 1, t, s1)
    store(out, i + 2, t, s2)
    store(out, i + 3, t, s3)


# Attention is indexed by the distance from query to key, so only a band as wide as a line is
# computed. `bandwidths` holds the count of distances that each vector of tokens needs.


@compile_kernel
def compute_band_scores(out: Array, q: Array, k: Array, bandwidths: Array) -> None:
    """out[distance, t] = Σ_c q[c, t] · k[c, t − distance]"""
    T = out.shape[1]
    for t in range(0, T, LANE_COUNT):
        for distance in range(0, bandwidths[t // LANE_COUNT], TILE_ROWS):
            _sum_rows(out, distance, t, q, T, k, -1, T, len(q))


@compile_kernel
def gather_band(out: Array, p: Array, v: Array, bandwidths: Array) -> None:
    """out[c, t] = Σ_distance p[distance, t] · v[c, t − distance]"""
    T = out.shape[1]
    for c in range(0, len(out), TILE_ROWS):
        for t in range(0, T, LANE_COUNT):
            _sum_rows(out, c, t, p, T, v, T, -1, bandwidths[t // LANE_COUNT])


@compile_kernel
def scatter_band(out: Array, p: Array, q: Array, bandwidths: Array) -> None:
    """out[c, t] = Σ_distance p[distance, t + distance] · q[c, t + distance], the transpose of `gather_band`."""
    T = out.shape[1]
    for c in range(0, len(out), TILE_ROWS):
        for t in range(0, T, LANE_COUNT):
            _sum_rows(out, c, t, p, T + 1, q, T, 1, bandwidths[t // LANE_COUNT])


@compile_kernel
def transpose_matrix(out: Array, x: Array) -> None:
    """out = x.T, where both sizes are multiples of 8."""
    for row in range(0, x.shape[0], 8):
        for column in range(0, x.shape[1], 8):
            transpose_block(out, x, row, column)


@compile_kernel
def run_newton_schulz(out: Array, matrices: Array, coefficients: Array, is_quantised: bool) -> None:
    """Compute `Sublayers.run_newton_schulz` of `matrices` [n, rows, D] into `out`. `coefficients` is [step, 3]."""
    _, rows, D = matrices.shape
    buffer = allocate_scratch(rows, D)
    gram, polynomial = allocate_scratch(D, D), allocate_scratch(D, D)
    for n in range(len(matrices)):
        # The two alternate, and the last step must write to `out`.
        x, other = (buffer, out[n]) if len(coefficients) % 2 else (out[n], buffer)
        matrix = matrices[n]
        square_sum = broadcast(0)
        for offset in range(0, rows * D, LANE_COUNT):
            square_sum += load(matrix, 0, offset) * load(matrix, 0, offset)
        scale = 1 / (np.sqrt(sum_lanes(square_sum)) + 1e-12)
        for offset in range(0, rows * D, LANE_COUNT):
            store(x, 0, offset, load(matrix, 0, offset) * scale)
        for step in range(len(coefficients)):
            a, b, c = coefficients[step]
            compute_gram(gram, x, is_quantised)
            compute_gram(polynomial, gram, is_quantised)
            for offset in range(0, D * D, LANE_COUNT):
                store(polynomial, 0, offset, b * load(gram, 0, offset) + c * load(polynomial, 0, offset))
            for d in range(D):
                polynomial[d, d] += a
            multiply_matrices(other, prepare_operand(x, is_quantised), polynomial, False, matrix[:0])
            x, other = other, x
