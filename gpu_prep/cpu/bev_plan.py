"""Building a BEV plan on the CPU, with one task per sample.

A vectorized loop writes each frustum point's cell into an [N, D, fH * fW] array, and counts the
points per cell. A prefix sum gives the spans, and a stable counting sort fills the entries.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, float64, int32, int64, types, uint32

from gpu_prep.core import memory
from gpu_prep.core.specs import PlanShape
from gpu_prep.core.threads import run_tasks
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import do_not_unroll, fill_bytes


def build(
    matrices: list[np.ndarray],
    view: np.ndarray,
    shape: PlanShape,
    by_column: bool,
    spans: np.ndarray,
    entries: np.ndarray,
) -> None:
    """Fill the tables. Each matrix is [B or 1, N or 1, 4, 4]."""

    image, sizes = shape.height * shape.width, (*shape, shape.depth_bits)
    xs, ys = np.split(view[9 : 9 + shape.width + shape.height], [shape.width])
    pixels = np.tile(xs, shape.height), np.repeat(ys, shape.width)

    def build_sample(sample: int) -> None:
        sample_matrices = [matrix[sample % len(matrix)] for matrix in matrices]
        cells = memory.empty((shape.cameras, shape.depths, image), np.uint32)
        cursor = memory.empty((shape.cells + 1,), np.uint32)
        workspace = np.empty((3, 3, 3), np.float32), cursor, cells
        outputs = spans[sample], entries[sample]
        _get_plan_kernel()(*sample_matrices, view, *pixels, sizes, by_column, *workspace, *outputs)

    run_tasks(build_sample, len(spans))


@helper
def _compute_cofactor(m: Any, i: int, j: int) -> Any:
    r, s, c, d = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
    return float64(m[r, c]) * float64(m[s, d]) - float64(m[r, d]) * float64(m[s, c])


@helper
def invert_matrix(m: Any, inverse: Any) -> None:
    """Invert the 3x3 block."""
    determinant = -0.0
    for j in range(3):
        do_not_unroll()
        determinant += m[0, j] * _compute_cofactor(m, int64(0), j)
    for k in range(9):
        do_not_unroll()
        i, j = k // 3, k % 3
        inverse[i, j] = _compute_cofactor(m, j, i) / determinant


@helper
def _load_transform(rotation: Any, pose: Any) -> Any:
    """The rotation's rows and the translation as tuples, which the compiler keeps in registers."""
    return (
        (rotation[0, 0], rotation[0, 1], rotation[0, 2]),
        (rotation[1, 0], rotation[1, 1], rotation[1, 2]),
        (rotation[2, 0], rotation[2, 1], rotation[2, 2]),
        (pose[0, 3], pose[1, 3], pose[2, 3]),
    )


@helper
def _rotate(m: Any, x: Any, y: Any, z: Any) -> Any:
    return (
        m[0][0] * x + m[0][1] * y + m[0][2] * z,
        m[1][0] * x + m[1][1] * y + m[1][2] * z,
        m[2][0] * x + m[2][1] * y + m[2][2] * z,
    )


@helper
def _compute_cells(
    xs: Any, ys: Any, depth: Any, rig: Any, view: Any, sentinel: int, cells: Any
) -> None:
    """Write the cells of one camera's pixels at one depth, or `sentinel` if out of the grid."""
    image, shift, camera, lidar = rig
    corner, size = (view[0], view[1], view[2]), (view[3], view[4], view[5])
    nx, ny, nz = view[6], view[7], view[8]
    for i in range(len(cells)):
        x, y, z = _rotate(image, xs[i] - image[3][0], ys[i] - image[3][1], depth - image[3][2])
        x, y, z = _rotate(camera, x * z - shift[0], y * z - shift[1], z - shift[2])
        x, y, z = _rotate(lidar, x + camera[3][0], y + camera[3][1], z + camera[3][2])
        x = (x + lidar[3][0] - corner[0]) / size[0]
        y = (y + lidar[3][1] - corner[1]) / size[1]
        z = (z + lidar[3][2] - corner[2]) / size[2]
        inside = (x > float32(-1)) & (y > float32(-1)) & (z > float32(-1))
        inside &= (x < nx) & (y < ny) & (z < nz)
        cell = (int32(x) * int32(ny) + int32(y)) * int32(nz) + int32(z)
        cells[i] = uint32(cell) if inside else uint32(sentinel)


@functools.cache
def _get_plan_kernel() -> Callable[..., Any]:
    @kernel(
        *(*[make_input_type("float32", 3)] * 4, *[make_input_type("float32")] * 3),
        *(types.UniTuple(types.int64, 8), types.boolean, make_output_type("float32", 3)),
        *(make_output_type("uint32"), make_output_type("uint32", 3), make_output_type("int32", 2)),
        make_output_type("int32"),
    )
    def build_plan(
        to_lidar: Any,
        intrinsics: Any,
        image_aug: Any,
        lidar_aug: Any,
        view: Any,
        xs: Any,
        ys: Any,
        shape: Any,
        by_column: bool,
        blocks: Any,
        cursor: Any,
        cells: Any,
        spans: Any,
        entries: Any,
    ) -> None:
        cameras, depths, height, width, _, _, _, depth_bits = shape
        image, sentinel = height * width, len(spans)
        fill_bytes(cursor, 0, len(cursor), 0)
        inverse_k, inverse_warp, combined = blocks[0], blocks[1], blocks[2]
        for n in range(cameras):
            pose, k, warp, lidar = to_lidar[n], intrinsics[n], image_aug[n], lidar_aug[0]
            invert_matrix(k, inverse_k)
            invert_matrix(warp, inverse_warp)
            for j in range(3):
                do_not_unroll()
                column = inverse_k[0, j], inverse_k[1, j], inverse_k[2, j]
                product = _rotate(_load_transform(pose, pose), *column)
                combined[0, j], combined[1, j], combined[2, j] = product
            shift = k[0, 3], k[1, 3], k[2, 3]
            rig = (
                _load_transform(inverse_warp, warp),
                shift,
                _load_transform(combined, pose),
                _load_transform(lidar, lidar),
            )
            for d in range(depths):
                _compute_cells(
                    xs, ys, view[9 + width + height + d], rig, view, sentinel, cells[n, d]
                )
                for cell in cells[n, d]:
                    cursor[cell] += uint32(1)

        kept_count = 0
        for cell in range(sentinel):
            do_not_unroll()
            length = cursor[cell]
            cursor[cell] = kept_count
            spans[cell, 0] = kept_count
            spans[cell, 1] = kept_count + length
            kept_count += length
        fill_bytes(entries, kept_count, len(entries) - kept_count, 0)
        # Each pass of the inner loop is a column of one depth's image, or else the whole image.
        passes, length, step = (width, height, width) if by_column else (1, image, 1)
        for n in range(cameras):
            for first in range(passes):
                for d in range(depths):
                    layer = cells[n, d]
                    for i in range(length):
                        pixel = uint32(first + i * step)
                        cell = layer[pixel]
                        if cell != sentinel:
                            entries[cursor[cell]] = (n * image + pixel) << depth_bits | d
                            cursor[cell] += uint32(1)

    return build_plan
