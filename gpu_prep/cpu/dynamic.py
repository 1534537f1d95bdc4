"""Dynamic voxels on the CPU.

`order` lists the points voxel by voxel, and `spans` holds each voxel's start and length in it. A
reduction gathers a voxel's rows in that order, with up to MAX_LANES channels in vector registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int32, types, uint64

from gpu_prep.core.arrays import get_dtype_name
from gpu_prep.core.specs import Conversion
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.convert import DTYPES, STORAGE, UNQUANTIZED, convert, get_mode
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import (
    allocate_local_array,
    copy_items,
    do_not_unroll,
    fill_bytes,
    prefetch_row,
)
from gpu_prep.cpu.simd.lanes import add_product, broadcast_lanes, store_lanes, update_max_lanes
from gpu_prep.cpu.voxelize import BatchAssignment

PREFETCH_DISTANCE = 48  # points
MAX_LANES = 64  # channels reduced at once


def index_points(
    groups: BatchAssignment, point_voxel: np.ndarray, order: np.ndarray, spans: np.ndarray
) -> None:
    """Fill the tables described at `DynamicVoxels`."""
    first_point = first_row = 0
    for points, *lists, _, sizes in groups.clouds:
        _get_index_kernel()(
            *lists, sizes, len(points), first_point, first_row, point_voxel, order, spans
        )
        first_point, first_row = first_point + len(points), first_row + len(sizes)


@functools.cache
def _get_index_kernel() -> Callable[..., Any]:
    @kernel(
        *(*[make_input_type("uint32")] * 4, *[types.int64] * 3, make_output_type("int32")),
        *(make_output_type("int32"), make_output_type("int32", 2)),
    )
    def index_cloud(
        kept: Any,
        voxels: Any,
        slots: Any,
        sizes: Any,
        points: int,
        first_point: int,
        first_row: int,
        point_voxel: Any,
        order: Any,
        spans: Any,
    ) -> None:
        start = first_point
        for voxel in range(len(sizes)):
            spans[first_row + voxel, 0], spans[first_row + voxel, 1] = start, sizes[voxel]
            start += sizes[voxel]
        fill_bytes(order, start, first_point + points - start, 0)
        fill_bytes(point_voxel, first_point, points, -1)
        for k in range(len(kept)):
            point, row = first_point + kept[k], first_row + voxels[k]
            point_voxel[uint64(point)] = row
            order[uint64(spans[uint64(row), 0] + slots[k])] = point

    return index_cloud


def reduce(
    values: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    reduction: str,
    result: np.ndarray,
    argmax_indices: np.ndarray,
) -> None:
    dtype = get_dtype_name(values)
    task = functools.partial(
        _get_reduce_kernel(dtype, values.shape[1]),
        *(values.view(STORAGE[dtype]).ravel(), order, spans, reduction == "mean"),
        *(reduction == "max", result.view(STORAGE[dtype]), argmax_indices),
    )
    run_spans(task, len(spans), parallel=values.size > 2**18)


@functools.cache
def _get_reduce_kernel(dtype: str, channels: int) -> Callable[..., Any]:
    dtype_index, storage = DTYPES.index(dtype), STORAGE[dtype]
    mode, lanes = get_mode(Conversion(dtype)), -(-channels // -(-channels // MAX_LANES))

    @kernel(
        *(make_input_type(storage), make_input_type("int32"), make_input_type("int32", 2)),
        *(types.boolean, types.boolean, make_output_type(storage, 2), make_output_type("int32", 2)),
        *(types.int64, types.int64),
        variant=(dtype, channels),
    )
    def reduce_spans(
        values: Any,
        order: Any,
        spans: Any,
        mean: bool,
        maximum: bool,
        result: Any,
        argmax_indices: Any,
        first: int,
        end: int,
    ) -> None:
        total, argmax_row = (
            allocate_local_array(channels, float32),
            allocate_local_array(channels, int32),
        )
        for voxel in range(first, end):
            start, length = spans[voxel, 0], spans[voxel, 1]
            for block in range(0, channels, lanes):
                do_not_unroll()
                channel = min(block, channels - lanes)  # the last may overlap
                accumulator = broadcast_lanes(float32(-np.inf if maximum else 0), lanes)
                argmax = broadcast_lanes(order[start], lanes)
                for index in range(start, start + length):
                    do_not_unroll()
                    upcoming = uint64(min(index + PREFETCH_DISTANCE, len(order) - 1))
                    prefetch_row(values, order[upcoming], channels)
                    point = order[uint64(index)]
                    offset = point * channels + channel
                    if maximum:
                        accumulator, argmax = update_max_lanes(
                            accumulator, argmax, values, offset, point, dtype_index
                        )
                    else:
                        accumulator = add_product(
                            accumulator, float32(1), values, offset, dtype_index
                        )
                store_lanes(total, channel, accumulator)
                store_lanes(argmax_row, channel, argmax)
            if maximum:
                copy_items(argmax_indices, voxel * channels, argmax_row, 0, channels)
            elif mean:
                for c in range(channels):
                    total[c] /= float32(length)
            convert(total, result[voxel], channels, mode, UNQUANTIZED)

    return reduce_spans
