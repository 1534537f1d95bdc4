"""CPU kernels that select and copy the rows of a float32 [N,F] cloud, each in one pass."""

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from gpu_prep.core import memory
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type

_POINTS = make_input_type("float32", 2)


def find_points_in_range(points: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Int32 indices of the points whose x and y are within the six inclusive `limits`."""
    indices = memory.empty((len(points),), "int32")
    count = _compile_range_search()(np.ascontiguousarray(points), np.array(limits, "f8"), indices)
    return indices[:count]


@functools.cache
def _compile_range_search() -> Any:
    @kernel(_POINTS, make_input_type("float64"), make_output_type("int32"))
    def search_range(points: Any, limits: Any, indices: Any) -> int:
        count, (min_x, min_y, _, max_x, max_y, _) = 0, limits
        for index in range(len(points)):
            x, y = points[index, 0], points[index, 1]
            indices[np.uint64(count)] = index
            count += (x >= min_x) & (x <= max_x) & (y >= min_y) & (y <= max_y)
        return count

    return search_range


def measure_plane_distances(points: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Each point's minimum of `planes @ (x, y, z, 1)`, for [4,4] planes and [N,4] points."""
    distances = memory.empty((len(points),), "float32")
    _compile_plane_distances()(np.ascontiguousarray(points), planes.astype(np.float32), distances)
    return distances


@functools.cache
def _compile_plane_distances() -> Any:
    @kernel(_POINTS, _POINTS, make_output_type("float32"))
    def measure_distances(points: Any, planes: Any, distances: Any) -> None:
        values, coefficients = points.reshape(-1), planes.copy()
        for index in range(len(distances)):
            x, y, z = values[4 * index], values[4 * index + 1], values[4 * index + 2]
            minimum = np.float32(np.inf)
            for plane in range(4):
                distance = coefficients[plane, 0] * x + coefficients[plane, 1] * y
                distance += coefficients[plane, 2] * z + coefficients[plane, 3]
                minimum = minimum if minimum < distance else distance
            distances[index] = minimum

    return measure_distances


def prepend_sample_indices(points: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """[N,1+F]: consecutive clouds of `sizes` rows, with each cloud's index as the first column."""
    output = memory.empty((len(points), points.shape[1] + 1), "float32")
    copy, start = _compile_indexed_copy(points.shape[1]), 0
    for sample_index, size in enumerate(sizes):
        copy(points[start : start + size], sample_index, output[start : start + size])
        start += size
    return output


@functools.lru_cache(maxsize=16)
def _compile_indexed_copy(column_count: int) -> Any:
    @kernel(_POINTS, numba.float32, make_output_type("float32", 2), variant=(column_count,))
    def copy_with_index(points: Any, sample_index: float, output: Any) -> None:
        source, target = points.reshape(-1), output.reshape(-1)
        for index in range(len(points)):
            start = index * (column_count + 1)
            target[start] = sample_index
            for column in range(column_count):
                target[start + 1 + column] = source[index * column_count + column]

    return copy_with_index
