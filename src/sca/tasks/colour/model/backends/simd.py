"""A Numba type for a register of floats that move together, so that CPU kernels vectorise by construction.

Numba's own vectoriser gives up on loops that read and write several arrays. `Lanes` maps to an LLVM
vector, which becomes AVX-512, AVX2 or NEON registers as the machine allows. Loads and stores check
no bounds.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from sca.cache.code import compute_fingerprint

LANE_COUNT = 16 if binding.get_host_cpu_features().get("avx512f") else 8
CACHE_LINE = 16  # floats
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANE_COUNT), ir.VectorType(ir.IntType(32), LANE_COUNT)


def kernel(function: Any) -> Any:
    """Compile a function once per installation.

    Numba's cache watches only the function's own file, so the name it is kept under covers the others.
    """
    function.__qualname__ += "_" + compute_fingerprint("sca.tasks.colour.model.backends.cpu_kernels")
    return njit(cache=True, error_model="numpy", nogil=True)(function)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


lanes = Lanes()


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def spread(builder: Any, value: Any, floats: Any) -> Any:
    """A vector of the LLVM type `floats` with `value` in every lane."""
    first = builder.insert_element(floats(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), floats.count)(None))


def _vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The arguments as vectors; a number fills every lane."""
    return [
        value if kind == lanes else spread(builder, context.cast(builder, value, kind, types.float32), _FLOATS)
        for value, kind in zip(args, signature.args, strict=True)
    ]


def _unary(emit: Any) -> Any:
    def define(_: Any, x: Any) -> Any:
        return lanes(x), lambda c, builder, s, args: emit(builder, *_vectors(c, builder, s, args))

    return intrinsic(define)


def _binary(emit: Any) -> Any:
    def define(_: Any, x: Any, y: Any) -> Any:
        return lanes(x, y), lambda c, builder, s, args: emit(builder, *_vectors(c, builder, s, args))

    return intrinsic(define)


def _llvm(builder: Any, name: str, x: Any) -> Any:
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_FLOATS, [_FLOATS]), f"llvm.{name}.v{LANE_COUNT}f32"
    )
    return builder.call(function, [x])


def _add_to_exponent(builder: Any, x: Any, low_bits: Any) -> Any:
    exponent = builder.shl(builder.bitcast(low_bits, _INTS), _INTS([23] * LANE_COUNT))
    return builder.bitcast(builder.add(builder.bitcast(x, _INTS), exponent), _FLOATS)


fill = _unary(lambda _, x: x)
sqrt = _unary(lambda builder, x: _llvm(builder, "sqrt", x))
add_to_exponent = _binary(_add_to_exponent)
maximum = _binary(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
minimum = _binary(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))


def _define_operator(python_operator: Any, instruction: str) -> None:
    # `contract` lets a multiply and an add become one instruction; sums are never reordered.
    apply = _binary(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))

    @overload(python_operator)
    def _(x, y):  # type: ignore[no-untyped-def]  # Numba needs the two signatures to match
        return (lambda x, y: apply(x, y)) if lanes in (x, y) else None


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def address(builder: Any, matrix: Any, row: Any, column: Any, floats: Any) -> Any:
    """A pointer to the vector of the LLVM type `floats` that starts at an entry of a contiguous matrix."""
    offset = builder.add(builder.mul(row, builder.extract_value(matrix.shape, 1)), column)
    return builder.bitcast(builder.gep(matrix.data, [offset]), floats.as_pointer())


def _address(context: Any, builder: Any, signature: Any, args: Any, floats: Any = _FLOATS) -> Any:
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    return address(builder, matrix, args[1], args[2], floats)


def _is_matrix(kind: Any) -> bool:
    return isinstance(kind, types.Array) and (kind.dtype, kind.ndim, kind.layout) == (types.float32, 2, "C")


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column : column + WIDTH]. Columns past either end run on into the next or last row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return (lanes(matrix, types.intp, types.intp), emit) if _is_matrix(matrix) else None


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=4)

    return (types.void(matrix, types.intp, types.intp, lanes), emit) if _is_matrix(matrix) else None


@intrinsic
def turn(_: Any, out: Any, matrix: Any, row: Any, column: Any) -> Any:
    """out[column : column + 8, row : row + 8] = matrix[row : row + 8, column : column + 8].T"""
    eight, index = ir.VectorType(ir.FloatType(), 8), ir.VectorType(ir.IntType(32), 8)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def rows(which: int, first: Any, start: Any) -> list[Any]:
            at = [(args[which], builder.add(first, first.type(i)), start) for i in range(8)]
            return [_address(context, builder, signature, a, eight) for a in at]

        x = [builder.load(pointer, align=4) for pointer in rows(1, args[2], args[3])]
        for bit in (1, 2, 4):  # swap this bit of the row number with that of the column number
            low = index([8 + lane - bit if lane & bit else lane for lane in range(8)])
            high = index([8 + lane if lane & bit else lane + bit for lane in range(8)])
            x = [builder.shuffle_vector(x[i & ~bit], x[i | bit], high if i & bit else low) for i in range(8)]
        for value, pointer in zip(x, rows(0, args[3], args[2]), strict=True):
            builder.store(value, pointer, align=4)

    return (types.void(out, matrix, types.intp, types.intp), emit) if _is_matrix(out) and _is_matrix(matrix) else None


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = ir.FloatType()(0)
        for lane in range(LANE_COUNT):
            result = builder.fadd(result, builder.extract_element(args[0], ir.IntType(32)(lane)))
        return result

    return types.float32(lanes), emit


@kernel
def scratch(rows: int, columns: int) -> Any:
    """An uninitialised matrix that starts on a cache line, so that no load of a whole register straddles two."""
    raw = np.empty(rows * columns + CACHE_LINE, np.float32)
    first = np.intp(CACHE_LINE - raw.ctypes.data // 4 % CACHE_LINE)
    return raw[first : first + rows * columns].reshape(rows, columns)


@intrinsic
def prefetch(_: Any, matrix: Any, entry: Any) -> Any:
    """Start to bring the cache line of one entry into the second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, *[ir.IntType(32)] * 3])
        read, second_level, data = map(ir.IntType(32), (0, 2, 1))
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, read, second_level, data])

    return (types.void(matrix, types.intp), emit) if _is_matrix(matrix) else None


@njit(inline="always")
def exp2(x: Any) -> Any:
    """2**x to float32 precision, for x within ±50. That keeps later products clear of slow subnormal numbers."""
    shifted = x + 1.5 * 2**23  # the nearest integer is now in the lowest bits
    f = x - (shifted - 1.5 * 2**23)
    square = f * f  # a minimax polynomial for 2**f on [-0.5, 0.5], in pairs of terms so that they overlap
    low, middle, high = 1.0 + 0.693146978 * f, 0.240222421 + 0.0555073375 * f, 0.00967151305 + 0.00132647273 * f
    return add_to_exponent(low + square * (middle + square * high), shifted)
