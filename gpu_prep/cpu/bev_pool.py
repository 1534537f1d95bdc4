"""BEV pool on the CPU.

The context is widened once into aligned [pixels,C] rows. Threads take spans of the schedule in
`schedule`. A cell's points are accumulated in order, in vector registers, and its row of the
channels-last output is converted and stored once. A channels-first output is transposed afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int64, types, uint32, uint64

from gpu_prep.core import memory
from gpu_prep.core.specs import PoolSpec
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.convert import DTYPES, QUANTIZER, STORAGE, Mode, convert, get_mode, get_quantizer
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.pixels import get_stored_rows, widen_pixel_rows
from gpu_prep.cpu.rays import (
    CELLS_AHEAD,
    RAYS_AHEAD,
    get_schedules,
    get_top_pixel,
    prefetch_entries,
)
from gpu_prep.cpu.simd.intrinsics import (
    allocate_local_array,
    can_stream_rows,
    copy_items,
    do_not_unroll,
    finish_streaming,
    prefetch_far_row,
    prefetch_row,
    stream_row,
)
from gpu_prep.cpu.simd.lanes import (
    FLOAT32,
    INT8,
    LONG_INT8,
    add_product,
    make_zero_lanes,
    store_lanes,
    widen,
)
from gpu_prep.cpu.simd.transpose import transpose_to_planes

MAX_LANES = 96  # channels summed at once: twelve of AVX2's sixteen registers
MAX_INT32_POINTS = 2**15  # so many products of up to 255 * 255 cannot wrap an int32
PARALLEL_PRODUCTS = 2**21
TASKS_PER_THREAD = 4
MIN_STREAMED_BYTES = 2**23  # a smaller output is better left in the cache
SUM_DTYPE_INDICES = {"float32": FLOAT32, "int32": INT8, "int64": LONG_INT8}


def pool(
    depth: np.ndarray,
    context: np.ndarray,
    spans: np.ndarray,
    entries: np.ndarray,
    spec: PoolSpec,
    bev: np.ndarray,
) -> None:
    """Fill `bev`, which is contiguous in its storage order."""
    shape, channels = spec.shape, context.shape[4]
    schedules, sum_type = get_schedules(spans, entries, spec), "float32"
    if spec.dtype == "int8":
        max_length = max(schedule.max_length for schedule in schedules)
        sum_type = "int64" if max_length > MAX_INT32_POINTS else "int32"
    sum_cells = _get_pool_kernel(spec.dtype, sum_type, get_mode(spec.conversion), channels)
    stored = bev.view(STORAGE[spec.conversion.dtype]).reshape(len(bev), -1)
    workspace = None if spec.channels_last else memory.empty(stored[0].shape, stored.dtype)
    is_large = bev.nbytes > MIN_STREAMED_BYTES
    stream = is_large and spec.channels_last and can_stream_rows(bev, channels)
    settings = shape.height, shape.width, shape.depths, shape.depth_bits, spec.depth_zero_point
    parallel = shape.points * channels > PARALLEL_PRODUCTS

    def pool_sample(sample: int) -> None:
        plan_index = sample % len(spans)
        task = functools.partial(
            sum_cells,
            get_stored_rows(depth[sample]),
            widen_pixel_rows(context[sample], sum_type, spec.context_zero_point),
            *(*schedules[plan_index][:2], entries[plan_index], settings),
            *(
                get_quantizer(spec.conversion),
                stream,
                stored[sample] if workspace is None else workspace,
            ),
        )
        run_spans(task, shape.cells, parallel=parallel, share=TASKS_PER_THREAD)

    for sample in range(len(bev)):
        pool_sample(sample)
        if workspace is not None:
            transpose_to_planes(workspace.reshape(shape.nx * shape.ny, -1), stored[sample])


@functools.cache
def _get_pool_kernel(dtype: str, sum_type: str, mode: Mode, channels: int) -> Callable[..., Any]:
    dtype_index, sum_dtype_index = DTYPES.index(dtype), SUM_DTYPE_INDICES[sum_type]
    is_integer, lanes = dtype == "int8", -(-channels // -(-channels // MAX_LANES))

    @kernel(
        *(make_input_type(STORAGE[dtype]), make_input_type(sum_type), make_input_type("int32", 2)),
        *(make_input_type("int32"), make_input_type("int32"), types.UniTuple(types.int64, 5)),
        *(QUANTIZER, types.boolean, make_output_type(STORAGE[DTYPES[mode[0]]]), *[types.int64] * 2),
        variant=(dtype, sum_type, mode, channels),
    )
    def sum_cells(
        depth: Any,
        context: Any,
        cells: Any,
        ray_starts: Any,
        entries: Any,
        settings: Any,
        quantizer: Any,
        stream: bool,
        bev: Any,
        first: int,
        end: int,
    ) -> None:
        height, width, depths, depth_bits, depth_zero = settings
        shift, unused_depths = uint64(depth_bits), uint64((1 << depth_bits) - depths)
        sums, codes = (
            allocate_local_array(channels, float32),
            allocate_local_array(channels, bev.dtype),
        )
        columns = len(ray_starts) - 2
        for ray in range(columns + 1):
            start, stop = max(int64(ray_starts[ray]), first), min(int64(ray_starts[ray + 1]), end)
            # A later column is prefetched a few pixels at a time, spread over this ray's cells.
            prefetch_column, prefetch_credit = ray + RAYS_AHEAD, 0
            prefetch_pixel = get_top_pixel(prefetch_column, height, width)
            for i in range(start, stop):
                prefetch_credit += height if prefetch_column < columns else 0
                while prefetch_credit >= stop - start:
                    prefetch_far_row(depth, prefetch_pixel, depths)
                    prefetch_far_row(context, prefetch_pixel, channels)
                    prefetch_pixel += width
                    prefetch_credit -= stop - start
                prefetch_entries(cells, i, entries)
                if not stream:
                    upcoming = uint64(min(i + CELLS_AHEAD, len(cells) - 1))
                    prefetch_row(bev, cells[upcoming, 0], channels)

                cell = uint64(i)
                if ray < columns or i == start:  # the empty cells all get the codes of the first
                    for block in range(0, channels, lanes):
                        channel = min(block, channels - lanes)  # the last may overlap
                        total = make_zero_lanes(lanes, sum_dtype_index)
                        for k in range(int64(cells[cell, 1]), int64(cells[cell, 2])):
                            do_not_unroll()
                            entry = uint64(uint32(entries[uint64(k)]))
                            pixel = entry >> shift
                            weight = widen(depth[entry - pixel * unused_depths], dtype_index)
                            factor = weight - depth_zero if is_integer else weight
                            row = int64(pixel) * channels + channel
                            total = add_product(total, factor, context, row, sum_dtype_index)
                        store_lanes(sums, channel, total)
                    convert(sums, codes, channels, mode, quantizer)
                if stream:
                    stream_row(bev, cells[cell, 0] * channels, codes, channels)
                else:
                    copy_items(bev, cells[cell, 0] * channels, codes, 0, channels)
        finish_streaming()

    return sum_cells
