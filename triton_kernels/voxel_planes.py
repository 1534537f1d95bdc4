"""The planes of scratch that voxelize adds to those of the grouping."""

import triton
import triton.language as tl

from gpu_prep.triton_kernels.workspace import (
    GROUP_PLANES,
    RUN_LIST,
    SORTED_WORD,
    WorkspaceLayout,
    get_plane,
)

ORDER = tl.constexpr(GROUP_PLANES)  # by index in the grouped order: the point
MERGED = tl.constexpr(GROUP_PLANES + 1)  # continues ORDER, for the voxel that takes the overflow
CELL_BEGIN = tl.constexpr(GROUP_PLANES + 2)  # by cell: its range in the grouped order
CELL_END = tl.constexpr(GROUP_PLANES + 3)
CELL_FIRST = tl.constexpr(GROUP_PLANES + 4)  # by cell, when overflow merges: its first point
CELL_VOXEL = CELL_FIRST  # by cell, for dynamic voxels: its voxel, or -1 past max_voxels
OPENED_CELL = tl.constexpr(GROUP_PLANES + 5)  # by point: the cell that it is first in, or -1
NEW_SOURCE = tl.constexpr(GROUP_PLANES + 6)  # by chunk: the points that open a cell, in order
VOXEL_BEGIN = tl.constexpr(GROUP_PLANES + 7)  # by voxel: its first index in ORDER
VOXEL_SIZE = tl.constexpr(GROUP_PLANES + 8)  # by voxel: its kept points
VOXEL_SOURCE = tl.constexpr(GROUP_PLANES + 9)  # by voxel: the point whose cell is its coordinate
VOXEL_ROW = CELL_BEGIN  # by voxel, in flat features: the kept points of the cloud's earlier voxels
TOTALS = tl.constexpr(GROUP_PLANES + 10)
VOXELIZE_PLANES = 11

# These reuse the planes that the first two steps of grouping no longer read.
POINT_FIRST = SORTED_WORD  # by sorted index, when overflow merges: its cell's first point, or -1
NEW_BEGIN = RUN_LIST  # beside NEW_SOURCE: the cell's first index in ORDER
NEW_SIZE = tl.constexpr(RUN_LIST.value + 1)

# Rows with an entry a chunk.
TOTAL_CELLS = tl.constexpr(0)  # the cells that first appear in it
TOTAL_POINTS = tl.constexpr(1)  # of those cells
TOTAL_KEPT = tl.constexpr(2)
TOTAL_LATEST = tl.constexpr(3)  # the latest first point of any cell that it touches
CLOUD_TOTALS = tl.constexpr(4)  # and the next, with two entries a cloud: voxels, and kept points


@triton.jit
def get_totals_row(scratch_ptr: tl.tensor, layout: WorkspaceLayout, row: tl.constexpr) -> tl.tensor:
    return get_plane(scratch_ptr, layout, TOTALS) + row * layout.chunks
