"""Assign each point to a voxel, with voxels numbered by first appearance. Four kernels, no atomics.

1. `sort_points_kernel`, one thread block per chunk, computes the cells and sorts the chunk.
2. `rank_runs_kernel`, one block per bucket, finds each cell's range in the grouped order and flags
   the cell's first point.
3. `order_points_kernel`, one block per chunk, writes the grouped order and compacts the flags.
4. `number_voxels_kernel`, one block per chunk, numbers the flagged cells by a prefix sum over the
   chunks, and applies `max_voxels` and the overflow rule.

`voxel_planes` has the layout of the scratch buffer, which `emit` then reads.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gpu_prep.core.specs import BOUNDS, VoxelSpec
from gpu_prep.triton_kernels.buckets import TILE, read_runs, sort_bucket, store_run_indices
from gpu_prep.triton_kernels.chunks import count_flags, locate_points, sort_chunk
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.launch import kernel
from gpu_prep.triton_kernels.overflow import find_merged_source, list_merged_points
from gpu_prep.triton_kernels.tuning import TUNING
from gpu_prep.triton_kernels.voxel_planes import (
    CELL_BEGIN,
    CELL_END,
    CELL_FIRST,
    CELL_VOXEL,
    CLOUD_TOTALS,
    NEW_BEGIN,
    NEW_SIZE,
    NEW_SOURCE,
    OPENED_CELL,
    ORDER,
    POINT_FIRST,
    TOTAL_CELLS,
    TOTAL_KEPT,
    TOTAL_LATEST,
    TOTAL_POINTS,
    TOTALS,
    VOXEL_BEGIN,
    VOXEL_ROW,
    VOXEL_SIZE,
    VOXEL_SOURCE,
    VOXELIZE_PLANES,
    get_totals_row,
)
from gpu_prep.triton_kernels.workspace import (
    CHUNK,
    SCAN,
    Workspace,
    WorkspaceLayout,
    allocate_workspace,
    compute_cloud_offsets,
    get_chunk_cloud,
    get_chunk_range,
    get_cloud_extent,
    get_plane,
)


class Assignment(NamedTuple):
    clouds: list[torch.Tensor]  # kernels get the first, and address the others by their offsets
    workspace: Workspace
    voxel_count: torch.Tensor


@triton.jit
def _compute_axis_cell(value: tl.tensor, axis: tl.tuple, OPEN: tl.constexpr) -> tuple:
    position = divide(value - axis.lo, axis.size)  # not negative in range, so truncating floors it
    if OPEN:
        inside = (value > axis.lo) & (value < axis.hi) & (position < axis.cells)
    else:
        inside = (position >= 0.0) & (position < axis.cells)
    return tl.where(inside, position, 0.0).to(tl.int32), inside


@triton.jit
def _get_point_count(cloud: tl.tensor, size: tl.tensor, point_count_ptr: tl.tensor) -> tl.tensor:
    if point_count_ptr is not None:
        size = tl.minimum(tl.maximum(tl.load(point_count_ptr + cloud), 0), size).to(tl.int32)
    return size


@kernel("points_ptr", "point_count_ptr", "scratch_ptr")
def sort_points_kernel(
    points_ptr: tl.tensor,
    size: tl.tensor,
    point_count_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    axes: tl.tuple,
    max_points: tl.tensor,
    COLUMNS: tl.constexpr,
    BOUNDS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    OPEN: tl.constexpr = BOUNDS == "open"
    chunk, position = tl.program_id(0), tl.arange(0, CHUNK)
    cloud = get_chunk_cloud(chunk, table_ptr, layout)
    first, _end = get_chunk_range(cloud, table_ptr, layout)
    offset, size, _points_before = get_cloud_extent(cloud, size, table_ptr, layout, COLUMNS)
    size = tl.minimum(_get_point_count(cloud, size, point_count_ptr), max_points)
    skipped = (chunk - first) * CHUNK
    mask = position < size - skipped
    x_ptr = points_ptr + offset + skipped.to(tl.int64) * COLUMNS + position * COLUMNS

    x, inside_x = _compute_axis_cell(tl.load(x_ptr, mask, other=0.0), axes[0], OPEN)
    y, inside_y = _compute_axis_cell(tl.load(x_ptr + 1, mask, other=0.0), axes[1], OPEN)
    height = tl.load(x_ptr + 2, mask, other=0.0)
    row = y.to(tl.int64 if WIDE else tl.int32)
    if OPEN:
        inside_z = (height > axes[2].lo) & (height < axes[2].hi)
    elif BOUNDS == "xy":
        inside_z = (height.to(tl.int32, bitcast=True) & 0x7FFFFFFF) < 0x7F800000
    else:
        z, inside_z = _compute_axis_cell(height, axes[2], OPEN)
        row += z * tl.cast(axes[1].cells, row.dtype)
    key = row * tl.cast(axes[0].cells, row.dtype) + x
    tl.store(get_plane(scratch_ptr, layout, OPENED_CELL) + chunk * CHUNK + position, -1)
    sort_chunk(key, mask & inside_x & inside_y & inside_z, scratch_ptr, layout)


@kernel("scratch_ptr")
def rank_runs_kernel(
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    MERGE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Find each cell's range in the grouped order, and flag its first point."""
    first, end = get_chunk_range(tl.program_id(1), table_ptr, layout)
    bucket = sort_bucket(scratch_ptr, layout, first, end, WIDE)
    next_index, next_cell, offset = bucket.first_index, bucket.first_index, tl.full([], 0, tl.int32)
    while offset < bucket.runs:
        runs = read_runs(bucket, offset, scratch_ptr, layout)
        grouped_index, cell, next_index, next_cell = store_run_indices(
            runs, next_index, next_cell, scratch_ptr, layout
        )
        tl.store(get_plane(scratch_ptr, layout, CELL_BEGIN) + cell, grouped_index, runs.opens)
        tl.store(
            get_plane(scratch_ptr, layout, CELL_END) + cell,
            grouped_index + runs.length,
            runs.closes,
        )
        tl.store(get_plane(scratch_ptr, layout, OPENED_CELL) + runs.first_point, cell, runs.opens)
        if MERGE:
            first_point = runs.first_point - first * CHUNK
            tl.store(get_plane(scratch_ptr, layout, CELL_FIRST) + cell, first_point, runs.opens)
        offset += TILE


@kernel("scratch_ptr")
def order_points_kernel(
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    slots: tl.tensor,
    MERGE: tl.constexpr,
) -> None:
    """Record the chunk's points in grouped order, and compact its first appearances."""
    chunk, index = tl.program_id(0), tl.arange(0, CHUNK)
    first, _end = get_chunk_range(get_chunk_cloud(chunk, table_ptr, layout), table_ptr, layout)
    base, skipped = chunk * CHUNK, (chunk - first) * CHUNK
    opened = tl.load(get_plane(scratch_ptr, layout, OPENED_CELL) + base + index)
    valid, position, grouped_index, cell = locate_points(scratch_ptr, layout)
    is_new = opened >= 0
    begin = tl.load(get_plane(scratch_ptr, layout, CELL_BEGIN) + opened, is_new, other=0)
    size = tl.load(get_plane(scratch_ptr, layout, CELL_END) + opened, is_new, other=0) - begin
    if MERGE:
        first_point = tl.load(get_plane(scratch_ptr, layout, CELL_FIRST) + cell, valid, other=-1)
        tl.store(get_plane(scratch_ptr, layout, POINT_FIRST) + base + index, first_point)
        tl.store(get_totals_row(scratch_ptr, layout, TOTAL_LATEST) + chunk, tl.max(first_point, 0))
    tl.store(get_plane(scratch_ptr, layout, ORDER) + grouped_index, skipped + position, valid)

    new_count = count_flags(is_new)
    tl.store(
        get_plane(scratch_ptr, layout, NEW_SOURCE) + base - 1 + new_count, skipped + index, is_new
    )
    tl.store(get_plane(scratch_ptr, layout, NEW_BEGIN) + base - 1 + new_count, begin, is_new)
    tl.store(get_plane(scratch_ptr, layout, NEW_SIZE) + base - 1 + new_count, size, is_new)
    tl.store(
        get_totals_row(scratch_ptr, layout, TOTAL_CELLS) + chunk + index * 0,
        new_count,
        index == CHUNK - 1,
    )
    tl.store(get_totals_row(scratch_ptr, layout, TOTAL_POINTS) + chunk, tl.sum(size, 0))
    tl.store(
        get_totals_row(scratch_ptr, layout, TOTAL_KEPT) + chunk, tl.sum(tl.minimum(size, slots), 0)
    )


@triton.jit
def _sum_chunks(
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
    start: tl.tensor,
    own_chunk: tl.tensor,
    end: tl.tensor,
) -> tuple:
    """Cells, their points and their kept points in the chunks before `own_chunk`; and all points.

    Each comes as SCAN partial sums, since most programs need only the first.
    """
    cells = tl.zeros([SCAN], tl.int32)
    points, kept, in_range = cells, cells, cells
    while start < end:
        chunk = start + tl.arange(0, SCAN)
        cells += tl.load(
            get_totals_row(scratch_ptr, layout, TOTAL_CELLS) + chunk, chunk < own_chunk, other=0
        )
        kept += tl.load(
            get_totals_row(scratch_ptr, layout, TOTAL_KEPT) + chunk, chunk < own_chunk, other=0
        )
        chunk_points = tl.load(
            get_totals_row(scratch_ptr, layout, TOTAL_POINTS) + chunk, chunk < end, other=0
        )
        points += tl.where(chunk < own_chunk, chunk_points, 0)
        in_range += chunk_points
        start += SCAN
    return cells, points, kept, in_range


@kernel("point_count_ptr", "scratch_ptr", "count_ptr", "dropped_ptr")
def number_voxels_kernel(
    count_ptr: tl.tensor,
    dropped_ptr: tl.tensor,
    size: tl.tensor,
    point_count_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    max_points: tl.tensor,
    max_voxels: tl.tensor,
    slots: tl.tensor,
    OVERFLOW: tl.constexpr,
    NUMBER_CELLS: tl.constexpr,
    FLAT: tl.constexpr,
) -> None:
    """Number each chunk's first appearances as voxels, by the prefix sum of their counts."""
    chunk, index = tl.program_id(0), tl.arange(0, CHUNK)
    opened = tl.load(get_totals_row(scratch_ptr, layout, TOTAL_CELLS) + chunk)
    cloud = get_chunk_cloud(chunk, table_ptr, layout)
    first, end = get_chunk_range(cloud, table_ptr, layout)
    entry, is_new = chunk * CHUNK + index, index < opened
    source = tl.load(get_plane(scratch_ptr, layout, NEW_SOURCE) + entry, is_new, other=0)
    begin = tl.load(get_plane(scratch_ptr, layout, NEW_BEGIN) + entry, is_new, other=0)
    points = tl.load(get_plane(scratch_ptr, layout, NEW_SIZE) + entry, is_new, other=0)
    cells_before, points_before, kept_before, in_range = _sum_chunks(
        scratch_ptr, layout, first, chunk, end
    )
    before = tl.sum(cells_before, 0)
    voxel = before + index
    mask = is_new & (voxel < max_voxels)
    if NUMBER_CELLS:
        cell = tl.load(
            get_plane(scratch_ptr, layout, OPENED_CELL) + first * CHUNK + source, is_new, other=0
        )
        tl.store(
            get_plane(scratch_ptr, layout, CELL_VOXEL) + cell, tl.where(mask, voxel, -1), is_new
        )
    points = tl.where(mask, points, 0)
    kept = tl.minimum(points, slots)

    # The block that fills a cloud's last voxel, or has its last chunk, writes its counts.
    if (before < max_voxels) & ((before + opened >= max_voxels) | (chunk == end - 1)):
        inside = tl.sum(in_range, 0)
        past_voxels = inside - tl.sum(points_before, 0) - tl.sum(points, 0)
        if OVERFLOW != "drop":
            if past_voxels > 0:
                last = voxel == max_voxels - 1
                threshold = tl.sum(tl.where(last, source, 0), 0)
                merged_count = tl.minimum(tl.sum(tl.where(last, points, 0), 0) + past_voxels, slots)
                list_merged_points(scratch_ptr, layout, first, end, threshold, merged_count)
                coordinate_source = find_merged_source(
                    scratch_ptr, layout, first, end, threshold, OVERFLOW
                )
                begin = tl.where(last, (layout.chunks + first) * CHUNK, begin)
                kept = tl.where(last, merged_count, kept)
                source = tl.where(last, coordinate_source, source)
            past_voxels *= 0
        all_kept = tl.sum(kept_before, 0) + tl.sum(kept, 0)
        _offset, point_count, _points_before = get_cloud_extent(cloud, size, table_ptr, layout, 1)
        point_count = _get_point_count(cloud, point_count, point_count_ptr)
        read = tl.minimum(point_count, max_points)
        count = tl.minimum(before + opened, max_voxels)
        tl.store(count_ptr + cloud, count)
        tl.store(get_totals_row(scratch_ptr, layout, CLOUD_TOTALS) + 2 * cloud, count)
        tl.store(get_totals_row(scratch_ptr, layout, CLOUD_TOTALS) + 2 * cloud + 1, all_kept)
        tl.store(dropped_ptr + 4 * cloud, point_count - read)
        tl.store(dropped_ptr + 4 * cloud + 1, read - inside)
        tl.store(dropped_ptr + 4 * cloud + 2, past_voxels)
        tl.store(dropped_ptr + 4 * cloud + 3, inside - past_voxels - all_kept)

    entry = first * CHUNK + voxel
    tl.store(get_plane(scratch_ptr, layout, VOXEL_BEGIN) + entry, begin, mask)
    tl.store(get_plane(scratch_ptr, layout, VOXEL_SIZE) + entry, kept, mask)
    tl.store(get_plane(scratch_ptr, layout, VOXEL_SOURCE) + entry, source, mask)
    if FLAT:
        row = tl.sum(kept_before, 0) + tl.cumsum(kept, 0) - kept
        tl.store(get_plane(scratch_ptr, layout, VOXEL_ROW) + entry, row, mask)


def get_cloud_totals(assignment: Assignment) -> tuple[list[int], list[int]]:
    """Each cloud's voxels and kept points. This synchronizes."""
    start = assignment.workspace.layout.chunks * (TOTALS.value * CHUNK.value + CLOUD_TOTALS.value)
    totals_list = assignment.workspace.scratch[
        start : start + 2 * assignment.workspace.clouds
    ].tolist()
    return totals_list[::2], totals_list[1::2]


def assign_voxels(
    clouds: list[torch.Tensor],
    device_count: torch.Tensor | None,
    spec: VoxelSpec,
    count: torch.Tensor,
    dropped: torch.Tensor,
) -> Assignment:
    """Group each cloud's points, and fill `count` [B] and `dropped` [B,4]. Four launches."""
    sizes = [cloud.shape[0] for cloud in clouds]
    clouds, offsets = compute_cloud_offsets(clouds)
    cells, merge = math.prod(spec.grid), spec.overflow != "drop"
    workspace = allocate_workspace(
        sizes, cells, TUNING.voxelize_bucket_points, count.device, VOXELIZE_PLANES, offsets
    )
    scratch, table, layout = workspace[:3]
    sort_points_kernel(
        (layout.chunks,),
        TUNING.group_sort_warps,
        TUNING.group_registers,
        points_ptr=clouds[0],
        size=sizes[0],
        point_count_ptr=device_count,
        scratch_ptr=scratch,
        table_ptr=table,
        layout=layout,
        axes=spec.axes,
        max_points=spec.max_points,
        COLUMNS=spec.columns,
        BOUNDS=BOUNDS[spec.bounds],
        WIDE=workspace.wide,
    )
    rank_runs_kernel(
        workspace.buckets,
        TUNING.group_rank_warps,
        TUNING.group_registers,
        scratch_ptr=scratch,
        table_ptr=table,
        layout=layout,
        MERGE=merge,
        WIDE=workspace.wide,
    )
    order_points_kernel(
        (layout.chunks,),
        TUNING.group_place_warps,
        scratch_ptr=scratch,
        table_ptr=table,
        layout=layout,
        slots=spec.slots,
        MERGE=merge,
    )
    number_voxels_kernel(
        (layout.chunks,),
        TUNING.voxelize_number_warps,
        count_ptr=count,
        dropped_ptr=dropped,
        size=sizes[0],
        point_count_ptr=device_count,
        scratch_ptr=scratch,
        table_ptr=table,
        layout=layout,
        max_points=spec.max_points,
        max_voxels=spec.max_voxels,
        slots=spec.slots,
        OVERFLOW=spec.overflow,
        NUMBER_CELLS=spec.dynamic,
        FLAT=spec.flat,
    )
    return Assignment(clouds, workspace, count)
