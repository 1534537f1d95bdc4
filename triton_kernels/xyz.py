"""Device functions for kernels in which a thread block takes TILE_POINTS consecutive points.

Clouds are row-major [N,COLUMNS] and are read in place. `workspace` divides a ragged batch into
chunks of 1,024 points, each within one cloud. A block takes a quarter of a chunk, so that a single
cloud still occupies every multiprocessor.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.triton_kernels.convert import convert
from gpu_prep.triton_kernels.workspace import (
    CHUNK,
    WorkspaceLayout,
    compute_cloud_offsets,
    get_chunk_cloud,
    get_chunk_range,
    get_cloud_extent,
    split_into_chunks,
)

TILE_POINTS = tl.constexpr(256)
TILES_PER_CHUNK = tl.constexpr(CHUNK.value // TILE_POINTS.value)


def partition_clouds(clouds: list[torch.Tensor]) -> tuple[int, dict[str, object]]:
    """Return the number of tiles, and a kernel's arguments for `locate_tile`."""
    clouds, offsets = compute_cloud_offsets(clouds)
    sizes = [cloud.shape[0] for cloud in clouds]
    table, chunks, cloud_chunks = split_into_chunks(sizes, offsets, clouds[0].device)
    return chunks * TILES_PER_CHUNK.value, {
        "points_ptr": clouds[0],
        "size": sizes[0],
        "table_ptr": table,
        "layout": WorkspaceLayout(chunks, cloud_chunks, 0, 0, 0),
        "COLUMNS": clouds[0].shape[1],
    }


@triton.jit
def locate_tile(
    points_ptr: tl.tensor,
    size: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    COLUMNS: tl.constexpr,
) -> tuple:
    """Return this block's cloud, its first point's address and row in the batch, and a count.

    The count is of the cloud's points from that one on. It is not positive for an empty tile.
    """
    cloud = get_chunk_cloud(tl.program_id(0) // TILES_PER_CHUNK, table_ptr, layout)
    offset, size, first_row = get_cloud_extent(cloud, size, table_ptr, layout, COLUMNS)
    start = tl.program_id(0) * TILE_POINTS - get_chunk_range(cloud, table_ptr, layout)[0] * CHUNK
    points_ptr += offset + start.to(tl.int64) * COLUMNS
    return cloud, points_ptr, first_row + start, size - start


@triton.jit
def scan_flags(flags: tl.tensor) -> tuple:
    """Return a tile's inclusive prefix sum and total. One warp scans eight bytes per lane."""
    shift = (8 * tl.arange(0, 8)[:, None]).to(tl.int64)
    lanes = tl.sum(tl.reshape(flags, [8, TILE_POINTS // 8]).to(tl.int64) << shift, 0)
    totals = (tl.sum(lanes, 0) >> shift).to(tl.int32) & 255
    sums = (tl.cumsum(lanes, 0)[None, :] >> shift).to(tl.int32) & 255
    return tl.reshape(sums + tl.cumsum(totals, 0) - totals, [TILE_POINTS]), tl.sum(totals)


@triton.jit
def load_xyz(x_ptr: tl.tensor, mask: tl.tensor) -> tuple:
    x, y = tl.load(x_ptr, mask, other=0.0), tl.load(x_ptr + 1, mask, other=0.0)
    return x, y, tl.load(x_ptr + 2, mask, other=0.0)


@triton.jit
def rotate_component(
    row_ptr: tl.tensor,
    mask: tl.tensor,
    matrix_ptr: tl.tensor,
    VECTORS: tl.constexpr,
    VECTOR: tl.constexpr,
    AXIS: tl.constexpr,
) -> tl.tensor:
    """Return the float32 bits of one component of `R @ vector`, computed in the matrix's dtype."""
    total = tl.load(matrix_ptr + 4 * AXIS) * tl.load(row_ptr + VECTORS[VECTOR][0], mask, other=0.0)
    for term in tl.static_range(1, len(VECTORS[VECTOR])):
        value = tl.load(row_ptr + VECTORS[VECTOR][term], mask, other=0.0)
        total += tl.load(matrix_ptr + 4 * AXIS + term) * value
    return convert(total.to(tl.float32), "float32")
