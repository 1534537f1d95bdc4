"""The inner step of the pool's gradients: LANES points of one pixel, over all channels."""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    build_loop,
    cgutils,
    get_row_offsets,
    load_vector,
    shuffle,
    splat,
    store_vector,
)
from gpu_prep.cpu.simd.lanes import emit_widen

# Shuffles for the even and the odd lanes of two vectors: within each group of four lanes, which
# is the cheapest shuffle, and then across the groups.
_WITHIN_GROUPS = [
    [group + lane + odd for group in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
    for odd in (0, 1)
]
_ACROSS_GROUPS = [
    [group + lane + odd for group in range(0, 2 * LANES, 8) for lane in range(4)] for odd in (0, 4)
]


def _reduce_rows(builder: Any, rows: list[Any]) -> Any:
    """Lane i is the sum of the lanes of row i, as a tree of neighbouring pairs."""
    for masks in (_WITHIN_GROUPS, _WITHIN_GROUPS, _ACROSS_GROUPS, _ACROSS_GROUPS):
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [builder.fadd(*(shuffle(builder, *pair, mask) for mask in masks)) for pair in pairs]
    return rows[0]


@intrinsic(prefer_literal=True)
def accumulate_gradients(
    typing_context: Any, upstream: Any, points: Any, pixel: Any, channels: Any, dtype: Any
) -> Any:
    """Add LANES points to their pixel's context gradient, and store their depth gradients.

    Args:
        upstream: the output's gradient.
        points: three arrays and the index of the first point in them. They hold each point's row
            offset in `upstream`, its depth, and its depth gradient, which is written.
        pixel: arrays of context and of its gradient, and the offset of this pixel's rows.
            Both rows are padded to whole vectors, with zeros.
        channels: the channel count, as a constant.
        dtype: of upstream, as a constant.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        intp, (vectors, tail) = cgutils.intp_t, divmod(channels.literal_value, LANES)
        offsets, depths, depth_gradients, first = cgutils.unpack_tuple(builder, arguments[1])
        pixel_row, totals, start = cgutils.unpack_tuple(builder, arguments[2])
        sums = cgutils.alloca_once(builder, ir.VectorType(ir.FloatType(), LANES), size=vectors + 1)

        def load_point_values(array_type: Any, array: Any) -> list[Any]:
            indices = get_row_offsets(builder, first, intp(1))
            values = [load_vector(context, builder, array_type, array, i, 1) for i in indices]
            return [builder.extract_element(value, intp(0)) for value in values]

        rows = load_point_values(points[0], offsets)
        weights = [splat(builder, depth, LANES) for depth in load_point_values(points[1], depths)]

        def add_channels(part: Any, width: int) -> None:
            channel, padded = builder.mul(part, intp(LANES)), [min(n, width) for n in range(LANES)]
            index, products = builder.add(start, channel), []
            factors = load_vector(context, builder, pixel[0], pixel_row, index, LANES)
            total = load_vector(context, builder, pixel[1], totals, index, LANES)
            for row, weight in zip(rows, weights, strict=True):
                offset = builder.add(row, channel)
                stored = load_vector(context, builder, upstream, arguments[0], offset, width)
                stored = shuffle(builder, stored, stored.type(None), padded)
                values = emit_widen(context, builder, stored, dtype.literal_value)
                total = builder.fadd(total, builder.fmul(weight, values))
                products.append(builder.fmul(factors, values))
            store_vector(context, builder, pixel[1], totals, index, total)
            builder.store(_reduce_rows(builder, products), builder.gep(sums, [part]))

        with build_loop(builder, intp(0), intp(vectors), 1, unroll=False) as part:
            add_channels(part, LANES)
        if tail:
            add_channels(intp(vectors), tail)
        parts = [builder.load(builder.gep(sums, [intp(n)])) for n in range(vectors + bool(tail))]
        while len(parts) > 1:
            pairs = [parts[n : n + 2] for n in range(0, len(parts), 2)]
            parts = [functools.reduce(builder.fadd, pair) for pair in pairs]
        store_vector(context, builder, points[2], depth_gradients, first, parts[0])

    return types.void(upstream, points, pixel, channels, dtype), generate
