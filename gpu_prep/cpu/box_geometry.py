"""The overlap of two rotated boxes. `triton_kernels/box_geometry.py` describes the algorithm.

A box is a tuple of float32 x, y, z, length, width and height, and the float64 cosine and sine of
its heading. Its x is NaN if it is invalid.
"""

from typing import Any

import numpy as np
from numba import float32, float64

from gpu_prep.core.overlap_specs import MIN_SLOPE_DIVISOR, RADIUS_TERMS, SEPARATION_FACTOR
from gpu_prep.core.sample_specs import MAX_HEADING
from gpu_prep.cpu.jit import helper
from gpu_prep.cpu.trigonometry import SERIES_VARIANT, compute_cos_sin

# The `variant` of a kernel that calls these functions: the constants are defined outside `cpu/`.
GEOMETRY_VARIANT = *SERIES_VARIANT, MIN_SLOPE_DIVISOR, RADIUS_TERMS, SEPARATION_FACTOR


@helper
def is_valid_box(boxes: Any, row: int) -> bool:
    """Whether the first 7 columns are finite, with |heading| <= MAX_HEADING."""
    is_valid = abs(boxes[row, 6]) <= MAX_HEADING
    for column in range(6):
        is_valid &= abs(boxes[row, column]) < float32(np.inf)
    return is_valid


@helper
def load_box(boxes: Any, row: int, rotated: bool) -> Any:
    """Return `boxes[row]` as a tuple. Unless `rotated`, its heading is taken as 0."""
    x = boxes[row, 0] if is_valid_box(boxes, row) else float32(np.nan)
    cos, sin = compute_cos_sin(float64(boxes[row, 6])) if rotated else (1.0, 0.0)
    return x, boxes[row, 1], boxes[row, 2], boxes[row, 3], boxes[row, 4], boxes[row, 5], cos, sin


@helper
def write_box(table: Any, row: int, box: Any) -> None:
    """Store a box in a float64 [N,8] table."""
    table[row, 0], table[row, 1], table[row, 2], table[row, 3] = box[0], box[1], box[2], box[3]
    table[row, 4], table[row, 5], table[row, 6], table[row, 7] = box[4], box[5], box[6], box[7]


@helper
def read_box(table: Any, row: int) -> Any:
    """The inverse of `write_box`."""
    x, y, z = float32(table[row, 0]), float32(table[row, 1]), float32(table[row, 2])
    length, width, height = float32(table[row, 3]), float32(table[row, 4]), float32(table[row, 5])
    return x, y, z, length, width, height, table[row, 6], table[row, 7]


@helper
def compute_radius(box: Any) -> Any:
    """Return an upper bound of half the diagonal, or -inf if a size is not positive."""
    long, short = max(box[3], box[4]), min(box[3], box[4])
    radius = long * float32(RADIUS_TERMS[0]) + short * float32(RADIUS_TERMS[1])
    return radius + float32(RADIUS_TERMS[2]) if min(short, box[5]) > 0 else float32(-np.inf)


@helper
def is_distant(dx: Any, dy: Any, radius_sum: Any) -> bool:
    """Whether two bounding circles are disjoint. False if a coordinate is NaN."""
    return dx * dx + dy * dy > radius_sum * abs(radius_sum)


@helper
def _split_exponent(size: Any) -> Any:
    """Return a normal power of two near the positive `size`, and its reciprocal."""
    bits = min(max(int(np.float32(size).view(np.int32)) & 0x7F800000, 0x00800000), 0x7E800000)
    return np.int32(bits).view(np.float32), np.int32(0x7F000000 - bits).view(np.float32)


@helper
def _clamp(value: Any, limit: Any) -> Any:
    value = value if value < limit else limit
    return value if value > -limit else -limit


@helper
def _integrate_edge(
    x: Any, y: Any, start_y: Any, end_y: Any, dx_dy: Any, dy_dx: Any, x_limit: Any
) -> Any:
    """Twice the integral of clamp(x) dy along the line through (x, y), from start_y to end_y."""
    start_x, end_x = x + dx_dy * (start_y - y), x + dx_dy * (end_y - y)
    start, end = _clamp(start_x, x_limit), _clamp(end_x, x_limit)
    excess = (start_x - start) + (end_x - end)
    return (end_y - start_y) * (start + end) + (end - start) * dy_dx * excess


@helper
def _integrate_boundary(
    x_limit: Any, y_limit: Any, x: Any, y: Any, cos: Any, sin: Any, length: Any, width: Any
) -> Any:
    """Twice the area of a rectangle with half sizes `length` and `width` within the limits."""
    tan = sin / cos if abs(cos) > float32(MIN_SLOPE_DIVISOR) else float32(0)
    cot = cos / sin if abs(sin) > float32(MIN_SLOPE_DIVISOR) else float32(0)
    right_x, right_y = cos * length + sin * width, sin * length - cos * width
    left_x, left_y = cos * length - sin * width, sin * length + cos * width
    y0, y1, y2, y3 = y + right_y, y + left_y, y - right_y, y - left_y
    c0, c1 = _clamp(y0, y_limit), _clamp(y1, y_limit)
    c2, c3 = _clamp(y2, y_limit), _clamp(y3, y_limit)
    front = _integrate_edge(x + right_x, y0, c0, c1, -tan, -cot, x_limit)
    left = _integrate_edge(x + left_x, y1, c1, c2, cot, tan, x_limit)
    back = _integrate_edge(x - right_x, y2, c2, c3, -tan, -cot, x_limit)
    right = _integrate_edge(x - left_x, y3, c3, c0, cot, tan, x_limit)
    return (front + back) + (left + right)


@helper
def compute_overlap(a: Any, b: Any, is_3d: bool, normalize: bool) -> Any:
    """Return the float32 IoU of two boxes, or their intersection unless `normalize`."""
    if a[0] != a[0] or b[0] != b[0]:
        return float32(np.nan)
    if not min(min(a[3], b[3]), min(a[4], b[4]), min(a[5], b[5])) > 0:
        return float32(0)
    unit, scale = _split_exponent(max(max(a[3], b[3]), max(a[4], b[4])))
    a_length, a_width, b_length, b_width = a[3] * scale, a[4] * scale, b[3] * scale, b[4] * scale
    dx = (float64(b[0]) - float64(a[0])) * (float64(scale) * 2)
    dy = (float64(b[1]) - float64(a[1])) * (float64(scale) * 2)
    b_x, b_y = float32(dx * a[6] + dy * a[7]), float32(dy * a[6] - dx * a[7])
    a_x, a_y = -float32(dx * b[6] + dy * b[7]), float32(dx * b[7] - dy * b[6])
    cos, sin = float32(a[6] * b[6] + a[7] * b[7]), float32(a[6] * b[7] - a[7] * b[6])
    abs_cos, abs_sin, factor = abs(cos), abs(sin), float32(SEPARATION_FACTOR)
    intersects = abs(b_x) < (a_length + (abs_cos * b_length + abs_sin * b_width)) * factor
    intersects &= abs(b_y) < (a_width + (abs_sin * b_length + abs_cos * b_width)) * factor
    intersects &= abs(a_x) < (b_length + (abs_cos * a_length + abs_sin * a_width)) * factor
    intersects &= abs(a_y) < (b_width + (abs_sin * a_length + abs_cos * a_width)) * factor
    if not intersects:
        return float32(0)
    a_measure, b_measure = a_length * a_width, b_length * b_width
    swap = (b_y > a_y) | ((b_y == a_y) & (sin < 0))
    swap = (b_x > a_x) | ((b_x == a_x) & swap)
    swap = (a_width > b_width) | ((a_width == b_width) & swap)
    swap = (a_length > b_length) | ((a_length == b_length) & swap)
    swap = (a_measure > b_measure) | ((a_measure == b_measure) & swap)
    x_limit, length = (b_length, a_length) if swap else (a_length, b_length)
    y_limit, width = (b_width, a_width) if swap else (a_width, b_width)
    x, y, sin = (a_x, a_y, -sin) if swap else (b_x, b_y, sin)
    overlap = _integrate_boundary(x_limit, y_limit, x, y, cos, sin, length, width) * float32(0.125)
    overlap, z_unit = min(overlap, min(a_measure, b_measure)), float32(1)
    if not overlap > 0:
        return float32(0)
    if is_3d:
        z_unit, z_scale = _split_exponent(max(a[5], b[5]))
        a_height, b_height = a[5] * z_scale, b[5] * z_scale
        height = (a_height + b_height) * float32(0.5) - abs(b[2] - a[2]) * z_scale
        overlap *= min(height, min(a_height, b_height))
        a_measure, b_measure = a_measure * a_height, b_measure * b_height
        if not overlap > 0:
            return float32(0)
    if normalize:
        return overlap / ((a_measure + b_measure) - overlap)
    return overlap * unit * z_unit * unit
