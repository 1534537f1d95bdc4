"""Load `Lanes`, apply a ReLU to them, and take their maxima.

A rectified float is +0.0, positive or NaN. Read as unsigned integers, those are in order, with
every NaN above every number.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpu_prep.cpu.simd.intrinsics import cgutils, load_vector, splat
from gpu_prep.cpu.simd.lanes import FLOAT32, Lanes


def _build_lanes(
    context: Any, builder: Any, lanes: Lanes, build_piece: Callable[[int], Any]
) -> Any:
    result = context.get_value_type(lanes)(None)
    for index in range(len(lanes.pieces)):
        result = builder.insert_value(result, build_piece(index), index)
    return result


def _compare_greater(builder: Any, first: Any, second: Any, index: int) -> Any:
    pair = [builder.extract_value(lanes, index) for lanes in (first, second)]
    integer = ir.VectorType(cgutils.int32_t, pair[0].type.count)
    return builder.icmp_unsigned(">", *(builder.bitcast(vector, integer) for vector in pair))


@intrinsic(prefer_literal=True)
def load_lanes(typing_context: Any, source: Any, start: Any, count: Any) -> Any:
    """float32 `source[start:start + count]`, unchecked."""
    lanes = Lanes(count.literal_value, FLOAT32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def build_piece(index: int) -> Any:
            offset, width = lanes.pieces[index]
            position = builder.add(arguments[1], arguments[1].type(offset))
            return load_vector(context, builder, source, arguments[0], position, width)

        return _build_lanes(context, builder, lanes, build_piece)

    return lanes(source, types.intp, count), generate


@intrinsic
def apply_relu(typing_context: Any, sums: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def build_piece(index: int) -> Any:
            value = builder.extract_value(arguments[0], index)
            zero = value.type(None)
            return builder.select(builder.fcmp_ordered("<=", value, zero), zero, value)

        return _build_lanes(context, builder, sums, build_piece)

    return sums(sums), generate


@intrinsic
def take_maximum(typing_context: Any, values: Any, maximum: Any) -> Any:
    """The lane-wise maximum of two rectified `Lanes`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def build_piece(index: int) -> Any:
            pair = (builder.extract_value(lanes, index) for lanes in arguments)
            return builder.select(
                _compare_greater(builder, arguments[0], arguments[1], index), *pair
            )

        return _build_lanes(context, builder, maximum, build_piece)

    return maximum(values, maximum), generate


@intrinsic
def update_argmax(typing_context: Any, values: Any, maximum: Any, row: Any, argmax: Any) -> Any:
    """`argmax`, with `row` in each lane where the rectified `values` exceed `maximum`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def build_piece(index: int) -> Any:
            is_greater = _compare_greater(builder, arguments[0], arguments[1], index)
            previous = builder.extract_value(arguments[3], index)
            return builder.select(
                is_greater, splat(builder, arguments[2], previous.type.count), previous
            )

        return _build_lanes(context, builder, argmax, build_piece)

    return argmax(values, maximum, types.int32, argmax), generate
