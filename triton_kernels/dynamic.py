"""Dynamic voxels: each point's voxel, and reductions over voxels in input order.

`index_points_kernel`, one thread block per chunk, converts the grouping's scratch into the tables
of `DynamicVoxels`. In `reduce_voxels_kernel` a block takes a tile of voxels and channels, and each
thread loops over its voxel's points in order, so a sum needs no atomics.
"""

import torch
import triton.language as tl

from gpu_prep.core.arrays import get_dtype_name
from gpu_prep.triton_kernels.assign import Assignment
from gpu_prep.triton_kernels.chunks import locate_points
from gpu_prep.triton_kernels.convert import as_integers, convert, widen
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.launch import cdiv, kernel, next_power_of_two
from gpu_prep.triton_kernels.tuning import TUNING
from gpu_prep.triton_kernels.voxel_planes import CELL_BEGIN, CELL_END, CELL_VOXEL
from gpu_prep.triton_kernels.workspace import (
    CHUNK,
    WorkspaceLayout,
    get_chunk_cloud,
    get_chunk_range,
    get_cloud_extent,
    get_plane,
    sum_range,
)


@kernel("point_voxel_ptr", "order_ptr", "spans_ptr", "scratch_ptr")
def index_points_kernel(
    point_voxel_ptr: tl.tensor,
    order_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    count_ptr: tl.tensor,
    size: tl.tensor,
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
) -> None:
    cloud = get_chunk_cloud(tl.program_id(0), table_ptr, layout)
    first, _end = get_chunk_range(cloud, table_ptr, layout)
    _offset, size, points_before = get_cloud_extent(cloud, size, table_ptr, layout, 1)
    valid, position, grouped_index, cell = locate_points(scratch_ptr, layout)
    point = (tl.program_id(0) - first) * CHUNK + position
    voxel = tl.load(get_plane(scratch_ptr, layout, CELL_VOXEL) + cell, valid, other=-1)
    kept = voxel >= 0
    row = sum_range(count_ptr, cloud * 0, cloud) + voxel
    shift = points_before - first * CHUNK
    tl.store(point_voxel_ptr + points_before + point, tl.where(kept, row, -1), point < size)
    tl.store(order_ptr + shift + grouped_index, points_before + point, kept)
    opens = kept & (
        grouped_index == tl.load(get_plane(scratch_ptr, layout, CELL_BEGIN) + cell, kept, other=0)
    )
    end = tl.load(get_plane(scratch_ptr, layout, CELL_END) + cell, opens, other=0)
    tl.store(spans_ptr + 2 * row, shift + grouped_index, opens)
    tl.store(spans_ptr + 2 * row + 1, end - grouped_index, opens)


def index_points(
    assignment: Assignment, point_voxel: torch.Tensor, order: torch.Tensor, spans: torch.Tensor
) -> None:
    """Fill the tables described at `DynamicVoxels`."""
    workspace = assignment.workspace
    order.zero_()
    index_points_kernel(
        (workspace.layout.chunks,),
        TUNING.group_place_warps,
        point_voxel_ptr=point_voxel,
        order_ptr=order,
        spans_ptr=spans,
        count_ptr=assignment.voxel_count,
        size=assignment.clouds[0].shape[0],
        scratch_ptr=workspace.scratch,
        table_ptr=workspace.table,
        layout=workspace.layout,
    )


@kernel()
def reduce_voxels_kernel(
    result_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    values_ptr: tl.tensor,
    order_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    voxels: tl.tensor,
    CHANNELS: tl.constexpr,
    REDUCTION: tl.constexpr,
    DTYPE: tl.constexpr,
    VOXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    voxel = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    order_ptr += tl.load(spans_ptr + 2 * voxel, voxel < voxels, other=0)
    length = tl.load(spans_ptr + 2 * voxel + 1, voxel < voxels, other=0)
    longest = tl.max(tl.max(length, 1), 0)
    total = tl.zeros([VOXELS, BLOCK], tl.float32)
    argmax_index = tl.full([VOXELS, BLOCK], -1, tl.int32)
    position = tl.full([], 0, tl.int32)
    while position < longest:
        for step in tl.static_range(8):
            point = tl.load(order_ptr + position + step, position + step < length, other=0)
            mask = (position + step < length) & (channel < CHANNELS)
            value = widen(
                tl.load(values_ptr + point.to(tl.int64) * CHANNELS + channel, mask, other=0), DTYPE
            )
            if REDUCTION == "max":
                is_greater = (value > total) | ((value != value) & (total == total))
                is_new_maximum = mask & ((argmax_index < 0) | is_greater)
                total = tl.where(is_new_maximum, value, total)
                argmax_index = tl.where(is_new_maximum, point, argmax_index)
            else:
                total += value
        position += 8
    if REDUCTION == "mean":
        total = divide(total, tl.maximum(length, 1).to(tl.float32))
    offset = voxel.to(tl.int64) * CHANNELS + channel
    stored = (voxel < voxels) & (channel < CHANNELS)
    tl.store(result_ptr + offset, convert(total, DTYPE), stored)
    if REDUCTION == "max":
        tl.store(argmax_ptr + offset, argmax_index, stored)


def reduce(
    values: torch.Tensor,
    order: torch.Tensor,
    spans: torch.Tensor,
    reduction: str,
    result: torch.Tensor,
    argmax_indices: torch.Tensor,
) -> None:
    channels = values.shape[1]
    block = min(next_power_of_two(channels), 64)
    voxels = min(TUNING.reduce_tile_elements // block, 64)
    reduce_voxels_kernel(
        (cdiv(spans.shape[0], voxels), cdiv(channels, block)),
        4,
        result_ptr=as_integers(result),
        argmax_ptr=argmax_indices,
        values_ptr=as_integers(values),
        order_ptr=order,
        spans_ptr=spans,
        voxels=spans.shape[0],
        CHANNELS=channels,
        REDUCTION=reduction,
        DTYPE=get_dtype_name(values),
        VOXELS=voxels,
        BLOCK=block,
    )
