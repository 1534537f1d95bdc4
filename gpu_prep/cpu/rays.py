"""The pool's schedule: the order in which it processes a plan's cells, ray by ray.

A cell's points come from a few neighbouring image columns. Cells whose first point is in one
column lie along a ray from its camera, so processing them together keeps those columns' depth and
context in the L1 cache. Within a ray they are sorted by length, so that the branch predictor
learns their trip counts. The order of cells does not change any sum.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import int32, int64, types, uint64

from gpu_prep.core import memory
from gpu_prep.core.specs import PoolSpec
from gpu_prep.core.threads import run_tasks
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import do_not_unroll, fill_bytes, prefetch

MAX_CACHED_CELLS = 2**21
PREFETCH_DISTANCE = 64  # in cells, while sorting them
CELLS_AHEAD = 12  # the prefetch distance along a ray, whose entries lie far apart
RAYS_AHEAD = 3
MAX_LENGTH_BINS = 64  # longer cells share the last bin


class RaySchedule(NamedTuple):
    """Ray r is `cells[starts[r]:starts[r + 1]]`. One past the last column holds the empty cells."""

    cells: np.ndarray  # int32 [cells,3]: its index in the output; its begin and end in entries
    starts: np.ndarray
    max_length: int  # the most points in one cell


def get_schedules(spans: np.ndarray, entries: np.ndarray, spec: PoolSpec) -> list[RaySchedule]:
    """Each sample's rays, which are valid for any plan with the same spans.

    The latest are cached by those spans' contents, since a plan's tables come as new arrays
    when they pass through torch.
    """
    layout, pairs = (spec.shape, spec.swap_xy, len(spans)), spans.view(np.int64).ravel()
    for cached_layout, source, cached_pairs, cached in memory.ray_schedules.copy():
        if cached_layout == layout and (source() is spans or np.array_equal(cached_pairs, pairs)):
            return cached
    schedules = run_tasks(
        lambda sample: _build_schedule(spans[sample], entries[sample], spec), len(spans)
    )
    if len(pairs) <= MAX_CACHED_CELLS:
        memory.ray_schedules.appendleft((layout, weakref.ref(spans), pairs.copy(), schedules))
    return schedules


def _build_schedule(spans: np.ndarray, entries: np.ndarray, spec: PoolSpec) -> RaySchedule:
    shape = spec.shape
    ray_count = shape.cameras * shape.width + 1
    bin_count = min(MAX_LENGTH_BINS, -(-len(spans) // ray_count))
    cells = memory.empty((len(spans), 3), np.int32)
    starts = np.empty(ray_count * bin_count + 2, np.int32)
    workspace = memory.empty((shape.pixels,), np.uint32), memory.empty((len(spans),), np.uint32)
    sizes = (*shape, shape.depth_bits, bin_count)
    max_length = _get_ray_kernel()(spans, entries, sizes, spec.swap_xy, *workspace, cells, starts)
    return RaySchedule(cells, starts[:-1:bin_count].copy(), max_length)


@helper
def get_top_pixel(column: int, height: int, width: int) -> int:
    """The index of a column's first pixel. Columns are numbered across all cameras."""
    return column // width * height * width + column % width


@helper
def prefetch_entries(cells: Any, current: int, entries: Any) -> None:
    """Prefetch the entries of the cell that comes CELLS_AHEAD after `current`."""
    upcoming = uint64(min(current + CELLS_AHEAD, len(cells) - 1))
    index, end = int64(cells[upcoming, 1]), int64(cells[upcoming, 2])
    prefetch(entries, index)
    prefetch(entries, end - 1)
    while index + 16 < end:
        do_not_unroll()
        index += 16
        prefetch(entries, index)


@functools.cache
def _get_ray_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("int32", 2), make_input_type("int32"), types.UniTuple(types.int64, 9)),
        *(types.boolean, make_output_type("uint32"), make_output_type("uint32")),
        *(make_output_type("int32", 2), make_output_type("int32")),
    )
    def sort_cells(
        spans: Any,
        entries: Any,
        sizes: Any,
        swap_xy: bool,
        ray_of_pixel: Any,
        keys: Any,
        cells: Any,
        starts: Any,
    ) -> int:
        """A counting sort by ray and length. Returns the greatest length."""
        cameras, _, height, width, nx, ny, nz, depth_bits, bin_count = sizes
        for row in range(cameras * height):
            for w in range(width):
                do_not_unroll()
                ray_of_pixel[uint64(row * width + w)] = row // height * width + w
        fill_bytes(starts, 0, len(starts), 0)
        max_length = 0
        for cell in range(len(spans)):
            prefetch(entries, spans[min(cell + PREFETCH_DISTANCE, len(spans) - 1), 0])
            begin, ray = spans[cell, 0], cameras * width
            length = spans[cell, 1] - begin
            if length:
                ray = ray_of_pixel[uint64(entries[uint64(begin)] >> depth_bits)]
            keys[cell] = key = ray * bin_count + min(length, bin_count - 1)
            starts[uint64(key + 2)] += int32(1)
            max_length = max(max_length, length)
        for key in range(2, len(starts)):
            do_not_unroll()
            starts[key] += starts[key - 1]
        # As a bin fills, its cursor advances from its own start to the next bin's.
        x_step, y_step = (nz, nx * nz) if swap_xy else (ny * nz, nz)
        for x in range(nx):
            y = z = 0
            for cell in range(x * ny * nz, (x + 1) * ny * nz):
                cursor = keys[uint64(cell)] + uint64(1)
                index = uint64(starts[cursor])
                starts[cursor] += int32(1)
                cells[index, 0] = x * x_step + y * y_step + z
                cells[index, 1], cells[index, 2] = spans[uint64(cell), 0], spans[uint64(cell), 1]
                y, z = (y + 1, 0) if z == nz - 1 else (y, z + 1)
        return max_length

    return sort_cells
