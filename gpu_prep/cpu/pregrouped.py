"""Rebuild the `Assignment` of voxels that the caller has already grouped."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types, uint64

from gpu_prep.core import memory
from gpu_prep.core.specs import VoxelSpec
from gpu_prep.cpu.assign import Assignment
from gpu_prep.cpu.cells import get_key_shifts
from gpu_prep.cpu.jit import INTEGER_TRIPLE, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import LANES, do_not_unroll


def restore_assignment(
    points: np.ndarray, sizes: np.ndarray, cells: np.ndarray, stride: int, spec: VoxelSpec
) -> Assignment:
    """Each voxel has `stride` rows of `points`, or with a stride of 0 only its own."""
    total = int(sizes.sum())
    lists, keys = memory.empty((3, total + LANES), "u4"), memory.empty((len(sizes),), "u8")
    _get_list_kernel()(sizes, cells, stride, spec.grid, lists, keys)
    kept, voxels, slots = lists[:, :total]
    return Assignment(points, kept, voxels, slots, keys, sizes.view(np.uint32))


@functools.cache
def _get_list_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("int32"), make_input_type("int32", 2), types.int64, INTEGER_TRIPLE),
        *(make_output_type("uint32", 2), make_output_type("uint64")),
    )
    def list_points(sizes: Any, cells: Any, stride: int, grid: Any, lists: Any, keys: Any) -> None:
        y_shift, z_shift = get_key_shifts(grid)
        kept, voxels, slots = lists[0], lists[1], lists[2]
        position = 0
        for voxel in range(len(sizes)):
            z, y, x = uint64(cells[voxel, 0]), uint64(cells[voxel, 1]), uint64(cells[voxel, 2])
            keys[voxel] = z << z_shift | y << y_shift | x
            start = voxel * stride if stride else position
            # Whole vectors avoid a branch on each size. The next voxel overwrites the excess.
            for first in range(0, sizes[voxel], LANES):
                do_not_unroll()
                for lane in range(LANES):
                    kept[uint64(position + first + lane)] = start + first + lane
                for lane in range(LANES):
                    voxels[uint64(position + first + lane)] = voxel
                for lane in range(LANES):
                    slots[uint64(position + first + lane)] = first + lane
            position += sizes[voxel]

    return list_points
