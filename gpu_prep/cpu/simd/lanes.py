"""Accumulators that LLVM keeps in vector registers, and the widening of inputs to their type.

Numba's own vectorizer would keep a cell's sums in memory and reload them for every point.
Inputs are given in their storage type; `dtype` is a constant index into `convert.DTYPES`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    cgutils,
    has_half_conversion,
    load_vector,
    match_vector_type,
    splat,
    store_vector,
)

FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)
LONG_INT8 = 4  # INT8 whose sums need int64


class Lanes(types.Type):
    def __init__(self, count: int, dtype: int) -> None:
        # LLVM scalarizes a vector between loop iterations unless its length is a power of two.
        widths = [LANES] * (count // LANES) + [n for n in (8, 4, 2, 1) if count & n]
        self.element = _get_accumulator_type(dtype)
        self.pieces = [(sum(widths[:i]), width) for i, width in enumerate(widths)]
        super().__init__(f"Lanes({count}, {dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        vectors = [ir.VectorType(element, width) for _, width in lanes.pieces]
        super().__init__(manager, lanes, ir.LiteralStructType(vectors))


def _get_accumulator_type(dtype: int) -> Any:
    return {INT8: types.int32, LONG_INT8: types.int64}.get(dtype, types.float32)


def emit_widen(context: Any, builder: Any, stored: Any, dtype: int) -> Any:
    """Generate the conversion of a stored scalar or vector to its accumulator type."""
    integer, single = (
        match_vector_type(stored, cgutils.int32_t),
        match_vector_type(stored, ir.FloatType()),
    )
    if dtype in (INT8, LONG_INT8):
        return builder.sext(
            stored, match_vector_type(stored, context.get_value_type(_get_accumulator_type(dtype)))
        )
    if dtype == FLOAT32:
        return builder.bitcast(stored, single)
    if dtype == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, integer), integer(16)), single)
    if has_half_conversion(context):
        return builder.fpext(
            builder.bitcast(stored, match_vector_type(stored, ir.HalfType())), single
        )
    bits = builder.shl(builder.sext(stored, integer), integer(13))
    magnitude = builder.and_(bits, integer(0x0FFFE000))
    scaled = builder.bitcast(
        builder.fmul(builder.bitcast(magnitude, single), single(2.0**112)), integer
    )
    special = builder.icmp_signed(">=", magnitude, integer(0x0F800000))
    magnitude = builder.select(special, builder.or_(magnitude, integer(0x7F800000)), scaled)
    return builder.bitcast(builder.or_(magnitude, builder.and_(bits, integer(-(2**31)))), single)


@intrinsic(prefer_literal=True)
def widen(typing_context: Any, stored: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_widen(context, builder, arguments[0], dtype.literal_value)

    return _get_accumulator_type(dtype.literal_value)(stored, dtype), generate


@intrinsic(prefer_literal=True)
def make_zero_lanes(typing_context: Any, count: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return Lanes(count.literal_value, dtype.literal_value)(count, dtype), generate


@intrinsic(prefer_literal=True)
def add_product(
    typing_context: Any, sums: Any, weight: Any, source: Any, start: Any, dtype: Any
) -> Any:
    """`sums + weight * source[start:start + lanes]`, the product rounded first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals, factor, array, index = arguments[:4]
        integer = sums.element != types.float32
        add, multiply = (builder.add, builder.mul) if integer else (builder.fadd, builder.fmul)
        for position, (offset, width) in enumerate(sums.pieces):
            element_index = builder.add(index, index.type(offset))
            stored = load_vector(context, builder, source, array, element_index, width)
            values = emit_widen(context, builder, stored, dtype.literal_value)
            product = multiply(splat(builder, factor, width), values)
            total = add(builder.extract_value(totals, position), product)
            totals = builder.insert_value(totals, total, position)
        return totals

    return sums(sums, sums.element, source, types.intp, dtype), generate


@intrinsic(prefer_literal=True)
def broadcast_lanes(typing_context: Any, value: Any, count: Any) -> Any:
    """Broadcast a float32 or an int32 to `count` lanes."""
    lanes = Lanes(count.literal_value, FLOAT32 if value == types.float32 else INT8)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = [splat(builder, arguments[0], width) for _, width in lanes.pieces]
        return cgutils.pack_struct(builder, vectors)

    return lanes(lanes.element, count), generate


@intrinsic(prefer_literal=True)
def update_max_lanes(
    typing_context: Any,
    running_max: Any,
    argmax: Any,
    source: Any,
    start: Any,
    point: Any,
    dtype: Any,
) -> Any:
    """Update `running_max` with `source[start:]`, and set `argmax` to `point` where it grew.

    The first NaN is the maximum, and so is the first of equal values.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        maxima, points = (
            cgutils.unpack_tuple(builder, a, len(running_max.pieces)) for a in arguments[:2]
        )
        for position, (offset, width) in enumerate(running_max.pieces):
            element_index, old = builder.add(arguments[3], cgutils.intp_t(offset)), maxima[position]
            stored = load_vector(context, builder, source, arguments[2], element_index, width)
            new = emit_widen(context, builder, stored, dtype.literal_value)
            is_greater = builder.fcmp_unordered(">", new, old)
            is_greater = builder.and_(is_greater, builder.fcmp_ordered("ord", old, old))
            maxima[position] = builder.select(is_greater, new, old)
            points[position] = builder.select(
                is_greater, splat(builder, arguments[4], width), points[position]
            )
        pair = [cgutils.pack_struct(builder, vectors) for vectors in (maxima, points)]
        return context.make_tuple(builder, signature.return_type, pair)

    return types.Tuple((running_max, argmax))(
        running_max, argmax, source, types.intp, types.int32, dtype
    ), generate


@intrinsic
def store_lanes(typing_context: Any, target: Any, start: Any, sums: Any) -> Any:
    """Integer sums are rounded if the target is float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, index, totals = arguments
        for position, (offset, _) in enumerate(sums.pieces):
            total = builder.extract_value(totals, position)
            if target.dtype == types.float32 != sums.element:
                total = builder.sitofp(total, match_vector_type(total, ir.FloatType()))
            element_index = builder.add(index, index.type(offset))
            store_vector(context, builder, target, array, element_index, total)

    return types.void(target, types.intp, sums), generate
