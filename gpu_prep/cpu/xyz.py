"""Blocks of points in structure-of-arrays form, on which loops vectorize, and affine transforms."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, types, uint64

from gpu_prep.core.sample_specs import Vectors
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import LANES, LINE_BYTES, copy_column, prefetch_far

BLOCK = 256
PADDED_BLOCK = BLOCK + LANES  # with the spare elements that `compact` needs
XYZ_BLOCK = 3 * BLOCK
PARALLEL_POINTS = 100_000  # a smaller batch is finished before a second thread has started


@helper
def load_block(xyz: Any, points: Any, first: int, count: int, columns: int, axes: int) -> None:
    """Transpose 2 or 3 `axes` of `count` points into `xyz` [3,BLOCK]. `columns` is a constant."""
    for i in range(0, count - LANES + 1, LANES):
        start = (first + i) * columns
        for offset in range(0, LANES * columns, LINE_BYTES // 4):
            prefetch_far(points, start + 2 * BLOCK * columns + offset)
        copy_column(xyz, i, points, start, columns, 0)
        copy_column(xyz, BLOCK + i, points, start, columns, 1)
        if axes == 3:
            copy_column(xyz, 2 * BLOCK + i, points, start, columns, 2)
    for i in range(count - count % LANES, count):
        for axis in range(axes):
            xyz[axis * BLOCK + i] = points[first + i, axis]


@helper
def load_matrix(m: Any) -> Any:
    """Return the first three rows of `m` as a tuple, which the compiler keeps in registers."""
    return (
        (m[0, 0], m[0, 1], m[0, 2], m[0, 3]),
        (m[1, 0], m[1, 1], m[1, 2], m[1, 3]),
        (m[2, 0], m[2, 1], m[2, 2], m[2, 3]),
    )


@helper
def dot(row: Any, x: Any, y: Any, z: Any) -> Any:
    return row[0] * x + row[1] * y + row[2] * z


@helper
def transform_point(m: Any, x: Any, y: Any, z: Any) -> Any:
    """`m` is a result of `load_matrix`."""
    return dot(m[0], x, y, z) + m[0][3], dot(m[1], x, y, z) + m[1][3], dot(m[2], x, y, z) + m[2][3]


@helper
def canonicalize_nan(value: Any) -> Any:
    """Processors differ in the NaN payload that their arithmetic produces."""
    return value if value == value else float32(np.nan)


def rotate_vectors(rows: np.ndarray, matrix: np.ndarray, vectors: Vectors) -> None:
    """Multiply the `vectors` of `rows` by the 3x3 block of `matrix`, in place and in its dtype."""
    for vector in vectors:
        _build_rotation_kernel(matrix.dtype.name, len(vector))(rows, matrix, vector)


@functools.cache
def _build_rotation_kernel(dtype: str, length: int) -> Callable[..., Any]:
    @kernel(
        make_output_type("float32", 2),
        make_input_type(dtype, 2),
        types.UniTuple(types.int64, length),
        variant=(dtype, length),
    )
    def rotate_vector(rows: Any, matrix: Any, vector: Any) -> None:
        m, columns = load_matrix(matrix), (uint64(vector[0]), uint64(vector[1]), uint64(vector[-1]))
        for i in range(len(rows)):
            x, y, z = rows[i, columns[0]], rows[i, columns[1]], rows[i, columns[2]]
            for axis in range(length):
                value = m[axis][0] * x + m[axis][1] * y
                value = value + m[axis][2] * z if length == 3 else value
                rows[i, columns[axis]] = canonicalize_nan(float32(value))

    return rotate_vector
