"""The pool's gradients on the CPU, an image column at a time.

A context gradient is summed over depths in order. A depth gradient is summed over channels as a
tree of neighbouring pairs, which a GPU can do in parallel and get the same bytes. A thread
copies one column's depths and context into [fH, D or C] rows that are padded to whole vectors, and
processes LANES depths of a pixel at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int64, types, uint32, uint64

from gpu_prep.core import memory
from gpu_prep.core.specs import Conversion, PlanShape, PoolSpec
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.convert import DTYPES, STORAGE, UNQUANTIZED, convert, get_mode
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.pixels import get_stored_rows
from gpu_prep.cpu.rays import (
    CELLS_AHEAD,
    RAYS_AHEAD,
    RaySchedule,
    get_schedules,
    get_top_pixel,
    prefetch_entries,
)
from gpu_prep.cpu.simd.gradients import accumulate_gradients
from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    do_not_unroll,
    fill_bytes,
    prefetch,
    prefetch_far,
    prefetch_far_row,
)
from gpu_prep.cpu.simd.lanes import widen


def backward(
    gradient: np.ndarray,
    depth: np.ndarray,
    context: np.ndarray,
    spans: np.ndarray,
    entries: np.ndarray,
    spec: PoolSpec,
    depth_gradient: np.ndarray,
    context_gradient: np.ndarray,
) -> None:
    """`gradient` is [B, rows, columns, nZ * C] with any strides; the two results are contiguous."""
    shape, storage, channels = spec.shape, STORAGE[spec.dtype], context.shape[4]
    cell_indices = memory.empty((shape.points,), np.int32)
    schedules = get_schedules(spans, entries, spec)
    sizes = shape.height, shape.width, shape.depths

    def compute_sample_gradients(sample: int, schedule: RaySchedule) -> None:
        inputs = [
            get_stored_rows(a) for a in (depth[sample], context[sample], gradient[sample, None])
        ]
        outputs = [a[sample].view(storage).ravel() for a in (depth_gradient, context_gradient)]
        zeros = np.zeros(channels + 1, storage)
        zero_row = (zeros.ctypes.data - inputs[2].ctypes.data) // zeros.itemsize + 1
        run_spans(
            lambda *span: _get_gradient_kernel(spec.dtype, channels)(
                *(*inputs, cell_indices, *schedule[:2], (*sizes, zero_row)),
                *(*_allocate_column_workspace(shape, channels), *outputs, *span),
            ),
            shape.cameras * shape.width,
            parallel=shape.points > 2**15,
        )

    for sample in range(len(gradient)):
        schedule = schedules[sample % len(spans)]
        if sample < len(spans):
            _get_cell_index_kernel()(
                *schedule[:2], entries[sample], (*sizes, shape.depth_bits), cell_indices
            )
        compute_sample_gradients(sample, schedule)


def _allocate_column_workspace(shape: PlanShape, channels: int) -> list[np.ndarray]:
    """One thread's arrays, of rows that are whole vectors on whole cache lines."""
    sizes = [shape.height * -(-n // LANES) * LANES for n in (shape.depths, channels)]
    point_arrays, pixel_arrays = (memory.empty_aligned((2, size), np.float32) for size in sizes)
    return [np.empty(sizes[0], np.int64), *point_arrays, *pixel_arrays]


@functools.cache
def _get_cell_index_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("int32", 2), make_input_type("int32"), make_input_type("int32")),
        *(types.UniTuple(types.int64, 4), make_output_type("int32")),
    )
    def find_cell_indices(
        cells: Any, ray_starts: Any, entries: Any, sizes: Any, cell_indices: Any
    ) -> None:
        """Each point's cell, as its index in the output, or -1."""
        height, width, depths, depth_bits = sizes
        shift, unused_depths = uint64(depth_bits), uint64((1 << depth_bits) - depths)
        fill_bytes(cell_indices, 0, len(cell_indices), -1)
        for ray in range(len(ray_starts) - 2):
            prefetch_index = get_top_pixel(ray + RAYS_AHEAD, height, width)
            for h in range(height):
                prefetch_far_row(cell_indices, prefetch_index + h * width, depths)
            for i in range(int64(ray_starts[ray]), int64(ray_starts[ray + 1])):
                prefetch_entries(cells, i + CELLS_AHEAD, entries)  # twice as far as the pool
                cell = cells[uint64(i), 0]
                for k in range(int64(cells[uint64(i), 1]), int64(cells[uint64(i), 2])):
                    do_not_unroll()
                    entry = uint64(uint32(entries[uint64(k)]))
                    cell_indices[entry - (entry >> shift) * unused_depths] = cell

    return find_cell_indices


@functools.cache
def _get_gradient_kernel(dtype: str, channels: int) -> Callable[..., Any]:
    dtype_index, storage, mode = DTYPES.index(dtype), STORAGE[dtype], get_mode(Conversion(dtype))
    channel_stride = -(-channels // LANES) * LANES

    @kernel(
        *(*[make_input_type(storage)] * 3, make_input_type("int32"), make_input_type("int32", 2)),
        *(make_input_type("int32"), types.UniTuple(types.int64, 4), make_output_type("int64")),
        *(*[make_output_type("float32")] * 4, make_output_type(storage), make_output_type(storage)),
        *(types.int64, types.int64),
        variant=(dtype, channels),
    )
    def compute_column_gradients(
        depth: Any,
        context: Any,
        gradient: Any,
        cell_indices: Any,
        cells: Any,
        ray_starts: Any,
        sizes: Any,
        row_offsets: Any,
        weights: Any,
        depth_sums: Any,
        column_context: Any,
        context_sums: Any,
        depth_gradient: Any,
        context_gradient: Any,
        first: int,
        end: int,
    ) -> None:
        """A point in no cell has weight 0, and reads the zeros at `gradient[zero_row]`."""
        height, width, depths, zero_row = sizes
        depth_stride, columns = len(row_offsets) // height, len(ray_starts) - 2
        for index in range(len(row_offsets)):
            do_not_unroll()
            row_offsets[index], weights[index] = zero_row, 0
        fill_bytes(column_context, 0, len(column_context), 0)
        for column in range(first, end):
            top = get_top_pixel(column, height, width)
            for h in range(height):
                pixel = top + h * width
                for d in range(depths):
                    index, point = uint64(h * depth_stride + d), uint64(pixel * depths + d)
                    cell, weight = cell_indices[point], widen(depth[point], dtype_index)
                    row_offsets[index] = cell * channels if cell >= 0 else zero_row
                    weights[index] = weight if cell >= 0 else float32(0)
                for c in range(channels):
                    value = context[uint64(pixel * channels + c)]
                    column_context[uint64(h * channel_stride + c)] = widen(value, dtype_index)
            fill_bytes(context_sums, 0, len(context_sums), 0)

            # At one depth, a column's pixels share a few cells, whose rows stay in the L1 cache.
            prefetch_column = min(column + 2, columns - 1)
            prefetch_index = int64(ray_starts[prefetch_column])
            prefetch_end = int64(ray_starts[prefetch_column + 1])
            for d in range(0, depths, LANES):
                for h in range(height):
                    pixel, index, c = top + h * width, h * depth_stride + d, min(d, channels)
                    prefetch_far(depth, (pixel + 1) * depths + d + LANES)
                    prefetch_far(cell_indices, (pixel + 1) * depths + d + LANES)
                    prefetch_far(context, (pixel + 1) * channels + c)
                    prefetch_far(depth_gradient, pixel * depths + d + LANES)
                    prefetch_far(context_gradient, pixel * channels + c)
                    if prefetch_index < prefetch_end:
                        prefetch_far_row(gradient, cells[uint64(prefetch_index), 0], channels)
                        prefetch(cells, 3 * (prefetch_index + CELLS_AHEAD))
                        prefetch_index += 1
                    points = row_offsets, weights, depth_sums, index
                    row = column_context, context_sums, h * channel_stride
                    accumulate_gradients(gradient, points, row, channels, dtype_index)

            for index in range(len(depth_sums)):
                # Adding to zero keeps the padding from deciding a zero's sign.
                total = depth_sums[index] + float32(0)
                depth_sums[index] = total if row_offsets[index] != zero_row else float32(0)
            for h in range(height):
                pixel = top + h * width
                depth_target = depth_gradient[pixel * depths :]
                context_target = context_gradient[pixel * channels :]
                convert(depth_sums[h * depth_stride :], depth_target, depths, mode, UNQUANTIZED)
                convert(
                    context_sums[h * channel_stride :], context_target, channels, mode, UNQUANTIZED
                )

    return compute_column_gradients
