"""The last voxel, when the points of overflow cells merge into it.

An overflow cell is one whose first point comes after `threshold`, the last voxel's first point.
The thread block that numbers the last voxel scans the per-chunk maxima to skip the chunks without
such points, and compacts the points of the others in input order into the MERGED plane.
"""

import triton
import triton.language as tl

from gpu_prep.triton_kernels.voxel_planes import (
    MERGED,
    OPENED_CELL,
    POINT_FIRST,
    TOTAL_LATEST,
    get_totals_row,
)
from gpu_prep.triton_kernels.workspace import CHUNK, SCAN, SORTED_POINT, WorkspaceLayout, get_plane


@triton.jit
def _load_first_points(scratch_ptr: tl.tensor, layout: WorkspaceLayout, chunk: tl.tensor) -> tuple:
    """A chunk's positions in its sorted order, and the first point of each one's cell."""
    entry = chunk * CHUNK + tl.arange(0, CHUNK)
    position = tl.load(get_plane(scratch_ptr, layout, SORTED_POINT) + entry) & 1023
    return position, tl.load(get_plane(scratch_ptr, layout, POINT_FIRST) + entry)


@triton.jit
def list_merged_points(
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
    first: tl.tensor,
    end: tl.tensor,
    threshold: tl.tensor,
    merged_count: tl.tensor,
) -> None:
    """List the first `merged_count` points of the last voxel and the overflow cells together.

    Chunks that hold none are skipped, so at most `merged_count` chunks are read.
    """
    listed = tl.full([], 0, tl.int32)
    chunk = first + threshold // CHUNK
    while listed < merged_count:
        next_chunks = chunk + tl.arange(0, SCAN)
        latest = tl.load(
            get_totals_row(scratch_ptr, layout, TOTAL_LATEST) + next_chunks,
            next_chunks < end,
            other=-1,
        )
        chunk = tl.min(
            tl.where(latest >= threshold, next_chunks, tl.minimum(chunk + SCAN, end - 1)), 0
        )
        position, first_point = _load_first_points(scratch_ptr, layout, chunk)
        unsorted_ptr = get_plane(scratch_ptr, layout, OPENED_CELL) + chunk * CHUNK
        tl.store(unsorted_ptr + position, first_point)  # back in input order
        tl.debug_barrier()
        is_merged = tl.load(unsorted_ptr + tl.arange(0, CHUNK)) >= threshold
        slot = listed + tl.cumsum(is_merged.to(tl.int32), 0) - 1
        point = (chunk - first) * CHUNK + tl.arange(0, CHUNK)
        merged_ptr = get_plane(scratch_ptr, layout, MERGED) + first * CHUNK
        tl.store(merged_ptr + slot, point, is_merged & (slot < merged_count))
        listed = tl.max(slot, 0) + 1
        chunk += 1


@triton.jit
def find_merged_source(
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
    first: tl.tensor,
    end: tl.tensor,
    threshold: tl.tensor,
    OVERFLOW: tl.constexpr,
) -> tl.tensor:
    """The last point to open an overflow cell; for merge-dsp, the last point in one."""
    latest_points = tl.zeros([SCAN], tl.int32)
    start = first
    while start < end:
        chunk = start + tl.arange(0, SCAN)
        latest = tl.load(
            get_totals_row(scratch_ptr, layout, TOTAL_LATEST) + chunk, chunk < end, other=-1
        )
        if OVERFLOW == "merge":
            latest_points = tl.maximum(latest_points, latest)
        else:
            latest_points = tl.where(latest > threshold, chunk - first, latest_points)
        start += SCAN
    source = tl.max(latest_points, 0)
    if OVERFLOW != "merge":
        position, first_point = _load_first_points(scratch_ptr, layout, first + source)
        source = source * CHUNK + tl.max(tl.where(first_point > threshold, position, 0), 0)
    return source
