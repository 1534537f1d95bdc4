"""CenterPoint's targets on the CPU.

The heatmap is zeroed, and each box then raises the square around its cell. A Gaussian is the
product of one factor per axis, so a box of radius r takes r + 1 exponentials. libm and libdevice
differ in the last bit, so both backends evaluate the same series for exp and log, in float64.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, float64, int64, types

from gpu_prep.core.target_specs import EXP_TERMS, LOG_TERMS, MAX_RADIUS, CenterSpec
from gpu_prep.core.threads import run_tasks
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.labelled_boxes import is_valid_box
from gpu_prep.cpu.trigonometry import SERIES_VARIANT, compute_cos_sin

PARALLEL_HEATMAP_CELLS = 2**21  # a smaller batch finishes before a second thread has started


def build_targets(
    boxes: np.ndarray,
    labels: np.ndarray,
    spec: CenterSpec,
    heatmap: np.ndarray,
    cells: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill `heatmap`, `cells` and `values` for a padded batch."""
    labels = labels.astype(np.int64, copy=False)
    options = spec.grid[:5], spec.radius[:3], spec.radius.min_radius, spec.clamp, spec.z_is_bottom

    def build_sample(sample: int) -> None:
        heatmap[sample].fill(0)
        outputs = heatmap[sample], cells[sample], values[sample]
        _compile_kernel()(boxes[sample], labels[sample], *options, *outputs)

    run_tasks(build_sample, len(boxes), parallel=heatmap.size > PARALLEL_HEATMAP_CELLS)


@helper
def _compute_exp(exponent: float) -> float:
    """For a float64 in [-4.5, 0]: the Taylor series of a 16th of it, squared four times."""
    reduced, result = exponent * 0.0625, 1.0
    for n in range(EXP_TERMS, 0, -1):
        result = 1.0 + result * (reduced * (1 / n))
    for _ in range(4):
        result *= result
    return result


@helper
def _compute_log(value: float) -> float:
    """For a finite float64: the atanh series of its mantissa, which is scaled to [0.75, 1.5)."""
    if value <= 0:
        return -np.inf if value == 0 else np.nan
    mantissa, exponent = math.frexp(value)
    if mantissa < 0.75:
        mantissa, exponent = mantissa * 2, exponent - 1
    ratio, series = (mantissa - 1.0) / (mantissa + 1.0), 0.0
    for n in range(2 * LOG_TERMS - 1, 0, -2):
        series = series * (ratio * ratio) + 2 / n
    return exponent * math.log(2) + ratio * series


@helper
def _compute_center(
    position: Any, low: Any, size: Any, stride: Any, extent: int, clamp: bool
) -> Any:
    center = (position - low) / size / stride
    if clamp:
        center = float32(0) if center < 0 else center
        center = min(center, float32(extent) - float32(0.5))
    return center


@helper
def _compute_radius(length: Any, width: Any, coefficients: Any) -> int:
    b_factor, c_factor, four_a = coefficients
    b, c = b_factor * (length + width), c_factor * width * length
    radius = (b + np.sqrt(b * b - four_a * c)) * float32(0.5)
    return int64(radius) if abs(radius) < MAX_RADIUS else MAX_RADIUS


@helper
def _draw_gaussian(plane: Any, row: int, column: int, radius: int, factors: Any) -> None:
    diameter = float64(2 * radius + 1)
    coefficient = -18.0 / (diameter * diameter)  # -1 / (2 sigma^2), with sigma = diameter / 6
    for distance in range(min(radius + 1, len(factors))):
        factors[distance] = _compute_exp(float64(distance) * float64(distance) * coefficient)
    for y in range(max(row - radius, 0), min(row + radius + 1, plane.shape[0])):
        for x in range(max(column - radius, 0), min(column + radius + 1, plane.shape[1])):
            value = float32(factors[abs(y - row)] * factors[abs(x - column)])
            plane[y, x] = max(plane[y, x], value)


@functools.cache
def _compile_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("float32", 2), make_input_type("int64")),
        *(types.UniTuple(float32, 5), types.UniTuple(float32, 3), int64),
        *(types.boolean, types.boolean),
        *(make_output_type("float32", 3), make_output_type("int32")),
        make_output_type("float32", 2),
        variant=(*SERIES_VARIANT, EXP_TERMS, LOG_TERMS, MAX_RADIUS),
    )
    def build_sample_targets(
        boxes: Any,
        labels: Any,
        geometry: Any,
        coefficients: Any,
        min_radius: int,
        clamp: bool,
        z_is_bottom: bool,
        heatmap: Any,
        cells: Any,
        values: Any,
    ) -> None:
        x_min, y_min, x_size, y_size, stride = geometry
        class_count, rows, columns = heatmap.shape
        factors = np.empty(max(rows, columns), np.float64)
        for box in range(len(boxes)):
            x = _compute_center(boxes[box, 0], x_min, x_size, stride, columns, clamp)
            y = _compute_center(boxes[box, 1], y_min, y_size, stride, rows, clamp)
            is_inside = -1 < x < columns and -1 < y < rows
            if not (is_inside and is_valid_box(boxes, box, labels[box], class_count)):
                cells[box] = -1
                for channel in range(values.shape[1]):
                    values[box, channel] = 0
                continue
            row, column = int64(y), int64(x)
            cells[box] = row * columns + column
            values[box, 0], values[box, 1] = x - float32(column), y - float32(row)
            z = boxes[box, 2]
            values[box, 2] = z + boxes[box, 5] * float32(0.5) if z_is_bottom else z
            for channel in range(3, 6):
                values[box, channel] = _compute_log(float64(boxes[box, channel]))
            values[box, 7], values[box, 6] = compute_cos_sin(float64(boxes[box, 6]))
            for channel in range(8, values.shape[1]):
                values[box, channel] = boxes[box, channel - 1]
            length, width = boxes[box, 3] / x_size / stride, boxes[box, 4] / y_size / stride
            radius = max(_compute_radius(length, width, coefficients), min_radius)
            _draw_gaussian(heatmap[labels[box]], row, column, radius, factors)

    return build_sample_targets
