"""The IoU of all pairs of two lists of boxes, or of corresponding rows, and its gradient.

A vectorized test of bounding circles rejects distant pairs, and the indices of the others are
compacted for the narrow phase. `triton_kernels/box_iou.py` derives the gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, float64, types, uint32, uint64

from gpu_prep.core.overlap_specs import MIN_SLOPE_DIVISOR
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.box_geometry import (
    GEOMETRY_VARIANT,
    compute_overlap,
    compute_radius,
    is_distant,
    load_box,
    read_box,
    write_box,
)
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.compaction import compact
from gpu_prep.cpu.simd.intrinsics import LANES, allocate_local_array, fill_bytes

BLOCK = 1024  # columns per broad phase
PADDED_BLOCK = BLOCK + LANES
# Smaller calls finish before a second thread has woken.
MIN_PARALLEL_PAIRS, MIN_PARALLEL_ROWS = 2**19, 2**12


def compute_iou(
    a: np.ndarray,
    b: np.ndarray,
    is_3d: bool,
    paired: bool,
    normalize: bool,
    check: bool,
    output: np.ndarray,
) -> np.ndarray | None:
    """Fill the non-empty `output`. With `check`, return flags that are set for invalid boxes."""
    if paired:
        a, b, flat = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]), output.reshape(-1)

        def compute_span(start: int, end: int) -> None:
            _compile_paired_kernel()(a[start:end], b[start:end], is_3d, normalize, flat[start:end])

        run_spans(compute_span, len(flat), parallel=len(flat) >= MIN_PARALLEL_ROWS)
    elif output.ndim == 2:
        _compute_matrix(a, b, is_3d, normalize, output)
    else:
        for sample, matrix in enumerate(output):
            _compute_matrix(a[sample], b[sample], is_3d, normalize, matrix)
    if not check:
        return None
    # An invalid box makes its whole row or column NaN.
    return np.isnan(output if paired else np.concatenate([output[..., 0], output[..., 0, :]], -1))


def _compute_matrix(
    a: np.ndarray, b: np.ndarray, is_3d: bool, normalize: bool, output: np.ndarray
) -> None:
    table, circles = _build_table(b)

    def compute_span(start: int, end: int) -> None:
        _compile_matrix_kernel()(a[start:end], table, circles, is_3d, normalize, output[start:end])

    run_spans(compute_span, len(a), parallel=output.size >= MIN_PARALLEL_PAIRS)


def compute_iou_gradient(
    a: np.ndarray,
    b: np.ndarray,
    grad_output: np.ndarray,
    is_3d: bool,
    paired: bool,
    normalize: bool,
    transposed: bool,
    grad_a: np.ndarray,
) -> None:
    """Fill `grad_a` [S,A,C]. `grad_output` is [S,A,B], [S,B,A] if `transposed`, or [S,A]."""
    strides = (1, 0) if paired else (1, a.shape[1]) if transposed else (b.shape[1], 1)
    for sample, weights in enumerate(grad_output):
        arrays = a[sample], *_build_table(b[sample]), weights.reshape(-1)
        _compile_gradient_kernel()(*arrays, *strides, paired, is_3d, normalize, grad_a[sample])


def _build_table(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes for `read_box`, and their bounding circles as rows of x, y and radius."""
    table, circles = np.empty((len(boxes), 8)), np.empty((3, len(boxes)), np.float32)
    _compile_table_kernel()(boxes, table, circles)
    return table, circles


_BOXES, _TABLE = make_input_type("float32", 2), make_input_type("float64", 2)


@functools.cache
def _compile_table_kernel() -> Callable[..., Any]:
    outputs = make_output_type("float64", 2), make_output_type("float32", 2)

    @kernel(_BOXES, *outputs, variant=GEOMETRY_VARIANT)
    def fill_table(boxes: Any, table: Any, circles: Any) -> None:
        for row in range(len(boxes)):
            box = load_box(boxes, row, True)
            write_box(table, row, box)
            circles[0, row], circles[1, row], circles[2, row] = box[0], box[1], compute_radius(box)

    return fill_table


@helper
def _find_near_columns(box: Any, circles: Any, first: int, count: int, near: Any) -> int:
    """List in `near` the columns of `first:first + count` that pass the broad phase."""
    distant, radius = allocate_local_array(PADDED_BLOCK, uint32), compute_radius(box)
    for offset in range(count):
        column = uint64(first + offset)
        dx, dy = circles[0, column] - box[0], circles[1, column] - box[1]
        distant[offset], near[offset] = is_distant(dx, dy, circles[2, column] + radius), column
    return compact(distant, uint32(1), count, (near,), (near,), 0)


@functools.cache
def _compile_matrix_kernel() -> Callable[..., Any]:
    flags, output_type = (types.boolean,) * 2, make_output_type("float32", 2)

    @kernel(_BOXES, _TABLE, _BOXES, *flags, output_type, variant=GEOMETRY_VARIANT)
    def fill_matrix(
        a: Any, table: Any, circles: Any, is_3d: bool, normalize: bool, output: Any
    ) -> None:
        near = allocate_local_array(PADDED_BLOCK, uint32)
        for row in range(len(a)):
            box = load_box(a, row, True)
            for first in range(0, len(table), BLOCK):
                count = min(BLOCK, len(table) - first)
                fill_bytes(output, row * len(table) + first, count, 0)
                for index in range(_find_near_columns(box, circles, first, count, near)):
                    other = read_box(table, near[index])
                    output[row, near[index]] = compute_overlap(box, other, is_3d, normalize)

    return fill_matrix


@functools.cache
def _compile_paired_kernel() -> Callable[..., Any]:
    flags = (types.boolean,) * 2

    @kernel(_BOXES, _BOXES, *flags, make_output_type("float32"), variant=GEOMETRY_VARIANT)
    def fill_pairs(a: Any, b: Any, is_3d: bool, normalize: bool, output: Any) -> None:
        for row in range(len(a)):
            box, other = load_box(a, row, True), load_box(b, row, True)
            output[row] = compute_overlap(box, other, is_3d, normalize)

    return fill_pairs


@helper
def _compute_step(value: float) -> float:
    return 1.0 if value > 0 else (0.5 if value == 0 else 0.0)


@helper
def _clip_to_slab(position: float, direction: float, limit: float) -> Any:
    """Return the range of t with |position + t * direction| <= limit, and the range's weight."""
    if abs(direction) <= MIN_SLOPE_DIVISOR:
        return -np.inf, np.inf, _compute_step(limit - abs(position))
    first, second = (-limit - position) / direction, (limit - position) / direction
    return min(first, second), max(first, second), 1.0


@helper
def _clip_edge(centre: Any, normal: Any, offset: float, extent: float, limits: Any) -> Any:
    """Return the length of an edge within `limits`, and its first moment about its midpoint."""
    x_start, x_end, x_weight = _clip_to_slab(centre[0] + normal[0] * offset, -normal[1], limits[0])
    y_start, y_end, y_weight = _clip_to_slab(centre[1] + normal[1] * offset, normal[0], limits[1])
    start, end = max(x_start, y_start, -extent), min(x_end, y_end, extent)
    length = max(end - start, 0.0) * (x_weight * y_weight)
    return length, length * ((start + end) * 0.5)


@helper
def _differentiate_overlap(a: Any, b: Any, overlap: Any, is_3d: bool, normalize: bool) -> Any:
    """Return the float64 derivatives of a positive `overlap` by the 7 columns of `a`."""
    length, width, height = float64(a[3]), float64(a[4]), float64(a[5]) if is_3d else 1.0
    b_length, b_width, b_height = float64(b[3]), float64(b[4]), float64(b[5]) if is_3d else 1.0
    dx, dy = float64(a[0]) - float64(b[0]), float64(a[1]) - float64(b[1])
    centre, limits = (dx * b[6] + dy * b[7], dy * b[6] - dx * b[7]), (b_length * 0.5, b_width * 0.5)
    cos, sin = a[6] * b[6] + a[7] * b[7], a[7] * b[6] - a[6] * b[7]
    cos = cos / abs(cos) if sin == 0 else cos
    front, front_moment = _clip_edge(centre, (cos, sin), length * 0.5, width * 0.5, limits)
    left, left_moment = _clip_edge(centre, (-sin, cos), width * 0.5, length * 0.5, limits)
    back, back_moment = _clip_edge(centre, (-cos, -sin), length * 0.5, width * 0.5, limits)
    right, right_moment = _clip_edge(centre, (sin, -cos), width * 0.5, length * 0.5, limits)
    common_height, top, bottom = 1.0, 0.0, 0.0
    if is_3d:
        dz = float64(a[2]) - float64(b[2])
        top_gap, bottom_gap = (b_height - height) * 0.5 - dz, (b_height - height) * 0.5 + dz
        common_height = height + min(top_gap, 0.0) + min(bottom_gap, 0.0)
        top, bottom = _compute_step(top_gap), _compute_step(bottom_gap)
    intersection, gain, loss = float64(overlap), 1.0, 0.0
    if normalize:
        union = (length * width * height + b_length * b_width * b_height) / (1.0 + intersection)
        gain, loss = (1.0 + intersection) / union, intersection / union
        intersection *= union
    area_gain = gain * common_height
    height_gain = gain * intersection / common_height if common_height > 0 else 0.0
    height_loss = loss * (length * width) if is_3d else 0.0
    return (
        area_gain * ((front - back) * a[6] - (left - right) * a[7]),
        area_gain * ((front - back) * a[7] + (left - right) * a[6]),
        height_gain * (top - bottom),
        area_gain * ((front + back) * 0.5) - loss * (width * height),
        area_gain * ((left + right) * 0.5) - loss * (length * height),
        height_gain * ((top + bottom) * 0.5) - height_loss,
        -area_gain * ((front_moment + back_moment) + (left_moment + right_moment)),
    )


@functools.cache
def _compile_gradient_kernel() -> Callable[..., Any]:
    inputs = _BOXES, _TABLE, _BOXES, make_input_type("float32")
    scalars = *(types.int64,) * 2, *(types.boolean,) * 3

    @kernel(*inputs, *scalars, make_output_type("float32", 2), variant=GEOMETRY_VARIANT)
    def fill_gradient(
        a: Any,
        table: Any,
        circles: Any,
        weights: Any,
        row_stride: int,
        column_stride: int,
        paired: bool,
        is_3d: bool,
        normalize: bool,
        grad_a: Any,
    ) -> None:
        near, sums = allocate_local_array(PADDED_BLOCK, uint32), allocate_local_array(7, float64)
        for row in range(len(a)):
            box = load_box(a, row, True)
            fill_bytes(sums, 0, 7, 0)
            start, end = (row, row + 1) if paired else (0, len(table))
            for first in range(start, end, BLOCK):
                count = min(BLOCK, end - first)
                for index in range(_find_near_columns(box, circles, first, count, near)):
                    other = read_box(table, near[index])
                    overlap = compute_overlap(box, other, is_3d, normalize)
                    if overlap != 0:
                        weight = float64(weights[row * row_stride + near[index] * column_stride])
                        weight = weight if overlap == overlap else np.nan
                        terms = _differentiate_overlap(box, other, overlap, is_3d, normalize)
                        for column in range(7):
                            sums[column] += weight * terms[column]
            for column in range(grad_a.shape[1]):
                value = float32(sums[column]) if column < 7 else float32(0)
                grad_a[row, column] = value if value == value else float32(np.nan)

    return fill_gradient
