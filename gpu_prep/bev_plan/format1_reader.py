"""Reading format 1, whose points are already in cell order and so need no sorting.

One kernel converts the frustum indices to entries, and finds repeats with a bitmap of the frustum.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types, uint32, uint64

from gpu_prep.bev_plan.header import HEADER_WORDS, MAX_FRUSTUM_POINTS, YX_TAG, PlanError
from gpu_prep.core import memory
from gpu_prep.core.specs import PlanShape
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type

_BLOCK_POINTS = 2048  # both passes over a block read it from the L1 cache


def read(
    words: np.ndarray, shape: PlanShape, point_count: int
) -> tuple[tuple[np.ndarray, np.ndarray], int]:
    """Return the plan's spans and entries, and the number of words that it uses."""
    first_point = HEADER_WORDS + shape.cells + 1
    used = first_point + point_count
    if len(words) < used:
        raise PlanError(f"the plan is truncated: it needs {4 * used:,} bytes")
    if words[11:15].any() or words[15:16].tobytes() not in (bytes(4), YX_TAG):
        raise PlanError("header words 11 to 15 of a format-1 plan must be zero, or the yx tag")
    starts, points = words[HEADER_WORDS:first_point], words[first_point:used]
    if starts[0] != 0 or starts[-1] != point_count or (starts[1:] < starts[:-1]).any():
        raise PlanError(f"the plan's cell starts do not rise from 0 to its {point_count:,} points")
    if (max_length := np.diff(starts).max()) != words[10]:
        raise PlanError(f"the plan's longest cell has {max_length} points, not {words[10]}")
    spans = memory.empty((1, shape.cells, 2), np.int32)
    spans[0, :, 0], spans[0, :, 1] = starts[:-1], starts[1:]
    entries, visited = (
        memory.empty((1, point_count), np.int32),
        np.zeros(-(-shape.points // 32), "u4"),
    )
    divisors = *_make_divisor(shape.height * shape.width), *_make_divisor(shape.depths)
    if not _get_kernel()(points, shape.points, divisors, shape.depth_bits, visited, entries[0]):
        if points.max() < shape.points:
            raise PlanError("the plan lists a frustum point twice")
        raise PlanError(f"the plan lists point {points.max():,} of a frustum of {shape.points:,}")
    return (spans, entries), used


def _make_divisor(divisor: int) -> tuple[int, int, int]:
    """Return it with the m and s for which `n * m >> s == n // divisor` for any frustum index."""
    shift = (MAX_FRUSTUM_POINTS * divisor - 1).bit_length()
    return divisor, -(-(1 << shift) // divisor), shift


@functools.cache
def _get_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("uint32"), uint32, types.UniTuple(uint32, 6), uint32),
        *(make_output_type("uint32"), make_output_type("int32")),
    )
    def convert_points(
        points: Any, frustum_size: int, divisors: Any, depth_bits: int, visited: Any, entries: Any
    ) -> bool:
        """Return False if a point is out of range or repeated."""
        image, image_multiplier, image_shift, depths, depth_multiplier, depth_shift = divisors
        for start in range(0, len(points), _BLOCK_POINTS):
            block, output = points[start : start + _BLOCK_POINTS], entries[start:]
            largest = repeats = uint32(0)
            for i in range(len(block)):
                layer = uint32(uint64(block[i]) * image_multiplier >> image_shift)
                camera = uint32(uint64(layer) * depth_multiplier >> depth_shift)
                pixel = uint32(block[i] - uint32(layer - camera) * image)
                output[i] = pixel << (depth_bits & uint32(31)) | uint32(layer - camera * depths)
                largest = max(largest, block[i])
            if largest >= frustum_size:
                return False
            for i in range(len(block)):
                word, bit = block[i] >> uint32(5), uint32(uint32(1) << (block[i] & uint32(31)))
                repeats |= visited[word] & bit
                visited[word] |= bit
            if repeats:
                return False
        return True

    return convert_points
