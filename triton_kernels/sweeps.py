"""Merging sweeps as a stream compaction, with a thread block per chunk of 1,024 points.

The kernel is launched twice. The first launch counts each chunk's kept points. The second sums the
first_row chunks' counts, scans its own flags, and writes each point, transformed in float64, to a
row-major [K,COLUMNS+1] result. A cloud's 14 float64 parameters are a [3,4] matrix, its time lag
and its ego radius.
"""

import torch
import triton.language as tl

from gpu_prep.core.sample_specs import Vectors
from gpu_prep.triton_kernels.chunks import count_flags
from gpu_prep.triton_kernels.convert import convert
from gpu_prep.triton_kernels.launch import kernel
from gpu_prep.triton_kernels.workspace import (
    CHUNK,
    WorkspaceLayout,
    get_chunk_cloud,
    get_chunk_range,
    get_cloud_extent,
    sum_range,
)
from gpu_prep.triton_kernels.xyz import TILES_PER_CHUNK, partition_clouds, rotate_component


@kernel("points_ptr", "merged_ptr")
def merge_sweeps_kernel(
    merged_ptr: tl.tensor,  # None in the first launch, which only counts
    count_ptr: tl.tensor,
    total: tl.tensor,
    chunk_counts_ptr: tl.tensor,
    points_ptr: tl.tensor,
    size: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    parameters_ptr: tl.tensor,
    COLUMNS: tl.constexpr,
    VECTORS: tl.constexpr,  # or None
) -> None:
    chunk = tl.program_id(0)
    cloud = get_chunk_cloud(chunk, table_ptr, layout)
    offset, size, first_row = get_cloud_extent(cloud, size, table_ptr, layout, COLUMNS)
    point = (chunk - get_chunk_range(cloud, table_ptr, layout)[0]) * CHUNK + tl.arange(0, CHUNK)
    mask, matrix_ptr = point < size, parameters_ptr + 14 * cloud
    source_ptr = points_ptr + offset + point.to(tl.int64) * COLUMNS
    x, y = tl.load(source_ptr, mask, other=0.0), tl.load(source_ptr + 1, mask, other=0.0)
    radius = tl.load(matrix_ptr + 13).to(tl.float32)
    kept = mask & (((tl.abs(x) < radius) & (tl.abs(y) < radius)) == 0)
    if merged_ptr is None:
        tl.store(chunk_counts_ptr + chunk, tl.sum(kept.to(tl.int32), 0))
    else:
        before = sum_range(chunk_counts_ptr, chunk * 0, chunk)
        tl.store(count_ptr, before + tl.load(chunk_counts_ptr + chunk), chunk == layout.chunks - 1)
        prefix = before + count_flags(kept)
        # Each removed point leaves a row of NaN, from the end backward.
        row = tl.where(kept, prefix - 1, total - 1 - (first_row + point - prefix))
        target_ptr = merged_ptr.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * (COLUMNS + 1)
        z = tl.load(source_ptr + 2, mask, other=0.0)
        for column in tl.static_range(COLUMNS + 1):
            if column < COLUMNS:
                bits = tl.load(source_ptr + column, mask, other=0.0).to(tl.int32, bitcast=True)
            else:
                bits = tl.load(matrix_ptr + 12).to(tl.float32).to(tl.int32, bitcast=True)
            if column < 3:
                coordinate = tl.load(matrix_ptr + 4 * column) * x.to(tl.float64)
                coordinate += tl.load(matrix_ptr + 4 * column + 1) * y.to(tl.float64)
                coordinate += tl.load(matrix_ptr + 4 * column + 2) * z.to(tl.float64)
                coordinate += tl.load(matrix_ptr + 4 * column + 3)
                bits = tl.where(cloud > 0, convert(coordinate.to(tl.float32), "float32"), bits)
            if VECTORS is not None:
                for vector in tl.static_range(len(VECTORS)):
                    for axis in tl.static_range(len(VECTORS[vector])):
                        if VECTORS[vector][axis] == column:
                            value = rotate_component(
                                source_ptr, mask, matrix_ptr, VECTORS, vector, axis
                            )
                            bits = tl.where(cloud > 0, value, bits)
            tl.store(target_ptr + column, tl.where(kept, bits, 0x7FC00000), mask)


def merge_sweeps(
    clouds: list[torch.Tensor],
    table: torch.Tensor,
    vectors: Vectors,
    merged: torch.Tensor,
    count: torch.Tensor,
) -> None:
    """Fill `merged` with the kept points, then NaN. A row of `table` is [3,4], lag and radius."""
    tile_count, arguments = partition_clouds(clouds)
    chunk_count = tile_count // TILES_PER_CHUNK.value
    arguments.update(
        count_ptr=count,
        total=merged.shape[0],
        chunk_counts_ptr=count.new_empty(chunk_count),
        parameters_ptr=table,
    )
    merge_sweeps_kernel((chunk_count,), 4, merged_ptr=None, VECTORS=None, **arguments)
    merge_sweeps_kernel((chunk_count,), 4, merged_ptr=merged, VECTORS=vectors or None, **arguments)
