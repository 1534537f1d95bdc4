"""CenterPoint's targets in one launch, as a gather.

A thread block is one warp. Most own an 8 x 32 tile of one class's heatmap in registers. The warp
tests 128 boxes at a time against its tile, takes the maximum over the Gaussians that reach it, and
stores the tile once, so there is no fill and no atomic. The last thread blocks of each sample write
`cells` and `values`, one box per thread.

libm and libdevice differ in the last bit, so both backends evaluate the same series for exp and
log, in float64.
"""

import math

import torch
import triton
import triton.language as tl

from gpu_prep.core.target_specs import (
    EXP_TERMS,
    LOG_TERMS,
    MAX_RADIUS,
    CenterSpec,
    HeatmapGrid,
    RadiusCoefficients,
)
from gpu_prep.triton_kernels.convert import convert
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.labelled_boxes import broadcast_lane, load_boxes
from gpu_prep.triton_kernels.launch import cdiv, kernel
from gpu_prep.triton_kernels.trigonometry import compute_cos_sin

TILE_ROWS, TILE_COLUMNS = tl.constexpr(8), tl.constexpr(32)
BOXES_PER_STEP, BOXES_PER_BLOCK = tl.constexpr(128), tl.constexpr(32)
_EXP_TERMS, _LOG_TERMS = tl.constexpr(EXP_TERMS), tl.constexpr(LOG_TERMS)
_MAX_RADIUS, _LOG_2 = tl.constexpr(float(MAX_RADIUS)), tl.constexpr(math.log(2))


@triton.jit
def _compute_exp(exponent: tl.tensor) -> tl.tensor:
    """For a float64 in [-4.5, 0]: the Taylor series of a 16th of it, squared four times."""
    reduced, result = exponent * 0.0625, tl.full(exponent.shape, 1.0, tl.float64)
    for n in tl.static_range(_EXP_TERMS, 0, -1):
        result = 1.0 + result * (reduced * (1 / n))
    for _step in tl.static_range(4):
        result *= result
    return result


@triton.jit
def _compute_log(value: tl.tensor) -> tl.tensor:
    """For a finite float64: the atanh series of its mantissa, which is scaled to [0.75, 1.5)."""
    bits = value.to(tl.int64, bitcast=True)
    exponent = (bits - 0x3FE8000000000000) >> 52  # the constant is 0.75
    mantissa = (bits - (exponent << 52)).to(tl.float64, bitcast=True)
    ratio, series = (mantissa - 1.0) / (mantissa + 1.0), tl.zeros(value.shape, tl.float64)
    for n in tl.static_range(2 * _LOG_TERMS - 1, 0, -2):
        series = series * (ratio * ratio) + 2 / n
    result = exponent.to(tl.float64) * _LOG_2 + ratio * series
    return tl.where(value > 0, result, tl.where(value == 0, -float("inf"), float("nan")))


@triton.jit
def _compute_center(
    position: tl.tensor,
    low: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    extent: tl.tensor,
    CLAMP: tl.constexpr,
) -> tuple:
    """Return the centre in cells along one axis, and whether its cell is on the grid."""
    center, limit = divide(divide(position - low, size), stride), tl.cast(extent, tl.float32)
    if CLAMP:
        center = tl.where(center < 0, 0.0, tl.where(center > limit - 0.5, limit - 0.5, center))
    return center, (center > -1) & (center < limit)


@triton.jit
def _compute_centers(box: tl.tuple, geometry: HeatmapGrid, CLAMP: tl.constexpr) -> tuple:
    x, has_column = _compute_center(
        box[0], geometry.x_min, geometry.x_size, geometry.stride, geometry.columns, CLAMP
    )
    y, has_row = _compute_center(
        box[1], geometry.y_min, geometry.y_size, geometry.stride, geometry.rows, CLAMP
    )
    return x, y, has_column & has_row


@triton.jit
def _compute_radius(
    box: tl.tuple, geometry: HeatmapGrid, coefficients: RadiusCoefficients
) -> tl.tensor:
    length = divide(divide(box[3], geometry.x_size), geometry.stride)
    width = divide(divide(box[4], geometry.y_size), geometry.stride)
    b, c = coefficients.b_factor * (length + width), coefficients.c_factor * width * length
    # The float64 root rounds to the exact float32 one, and does not flush subnormals.
    root = tl.sqrt((b * b - coefficients.four_a * c).to(tl.float64)).to(tl.float32)
    radius = (b + root) * 0.5
    radius = tl.where(tl.abs(radius) < _MAX_RADIUS, radius, _MAX_RADIUS)
    return tl.maximum(radius.to(tl.int32), coefficients.min_radius)


@triton.jit
def _compute_factors(offset: tl.tensor, radius: tl.tensor, coefficient: tl.tensor) -> tl.tensor:
    distance = offset.to(tl.float64)
    return tl.where(tl.abs(offset) <= radius, _compute_exp(distance * distance * coefficient), 0.0)


@triton.jit
def _draw_tile(
    plane_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    box_count: tl.tensor,
    box_columns: tl.tensor,
    label: tl.tensor,
    tile: tl.tensor,
    geometry: HeatmapGrid,
    coefficients: RadiusCoefficients,
    CLAMP: tl.constexpr,
) -> None:
    tiles_per_row = tl.cdiv(geometry.columns, TILE_COLUMNS)
    top, left = tile // tiles_per_row * TILE_ROWS, tile % tiles_per_row * TILE_COLUMNS
    rows, columns = (
        top + tl.arange(0, TILE_ROWS)[:, None],
        left + tl.arange(0, TILE_COLUMNS)[None, :],
    )
    heat, start = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32), tl.zeros([], tl.int32)
    while start < box_count:
        index = start + tl.arange(0, BOXES_PER_STEP)
        box, box_label = load_boxes(
            boxes_ptr + index * box_columns, labels_ptr + index, index < box_count, label + 1
        )
        if tl.max(box_label, 0) == label:
            x, y, is_inside = _compute_centers(box, geometry, CLAMP)
            row, column = y.to(tl.int32), x.to(tl.int32)
            radii = _compute_radius(box, geometry, coefficients)
            reaches = is_inside & (box_label == label)
            reaches &= (row + radii >= top) & (row - radii < top + TILE_ROWS)
            reaches &= (column + radii >= left) & (column - radii < left + TILE_COLUMNS)
            pending = tl.where(reaches, index, -1)
            current = tl.max(pending, 0)
            while current >= 0:
                is_current = index == current
                radius = broadcast_lane(radii, is_current)
                diameter = (2 * radius + 1).to(tl.float64)
                coefficient = -18.0 / (diameter * diameter)  # -1 / (2 sigma^2)
                y_factors = _compute_factors(
                    rows - broadcast_lane(row, is_current), radius, coefficient
                )
                x_factors = _compute_factors(
                    columns - broadcast_lane(column, is_current), radius, coefficient
                )
                heat = tl.maximum(heat, (y_factors * x_factors).to(tl.float32))
                current = tl.max(tl.where(pending < current, pending, -1), 0)
        start += BOXES_PER_STEP
    mask = (rows < geometry.rows) & (columns < geometry.columns)
    tl.store(plane_ptr + rows * geometry.columns + columns, heat, mask)


@kernel("boxes_ptr", "labels_ptr")
def build_center_targets_kernel(
    heatmap_ptr: tl.tensor,
    cells_ptr: tl.tensor,
    values_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    box_count: tl.tensor,
    box_columns: tl.tensor,
    class_count: tl.tensor,
    tile_count: tl.tensor,
    geometry: HeatmapGrid,
    coefficients: RadiusCoefficients,
    CHANNELS: tl.constexpr,
    CLAMP: tl.constexpr,
    Z_IS_BOTTOM: tl.constexpr,
) -> None:
    block, sample = tl.program_id(0), tl.program_id(1)
    boxes_ptr += sample * box_count * box_columns
    labels_ptr += sample * box_count
    if block < class_count * tile_count:
        label, tile = block // tile_count, block % tile_count
        plane_ptr = heatmap_ptr + (sample * class_count + label) * geometry.rows * geometry.columns
        _draw_tile(
            plane_ptr,
            boxes_ptr,
            labels_ptr,
            box_count,
            box_columns,
            label,
            tile,
            geometry,
            coefficients,
            CLAMP,
        )
    else:
        index = (block - class_count * tile_count) * BOXES_PER_BLOCK + tl.arange(0, BOXES_PER_BLOCK)
        mask, rows_ptr = index < box_count, boxes_ptr + index * box_columns
        box, box_label = load_boxes(rows_ptr, labels_ptr + index, mask, class_count)
        x, y, is_inside = _compute_centers(box, geometry, CLAMP)
        row, column, is_kept = y.to(tl.int32), x.to(tl.int32), is_inside & (box_label >= 0)
        index += sample * box_count
        tl.store(cells_ptr + index, tl.where(is_kept, row * geometry.columns + column, -1), mask)
        z = box[2] + box[5] * 0.5 if Z_IS_BOTTOM else box[2]
        values = x - column.to(tl.float32), y - row.to(tl.float32), z
        for size in tl.static_range(3, 6):
            values = values + (_compute_log(box[size].to(tl.float64)),)
        cos, sin = compute_cos_sin(box[6].to(tl.float64))
        values = values + (sin, cos)
        for channel in tl.static_range(CHANNELS):
            if channel < 8:
                bits = convert(values[channel].to(tl.float32), "float32")
            else:
                bits = tl.load(rows_ptr + channel - 1, mask).to(tl.int32, bitcast=True)
            value = tl.where(is_kept, bits, 0).to(tl.float32, bitcast=True)
            tl.store(values_ptr + index * CHANNELS + channel, value, mask)


def build_targets(
    boxes: torch.Tensor,
    labels: torch.Tensor,
    spec: CenterSpec,
    heatmap: torch.Tensor,
    cells: torch.Tensor,
    values: torch.Tensor,
) -> None:
    """Fill `heatmap`, `cells` and `values` for a padded batch."""
    batch_size, box_count, box_columns = boxes.shape
    tile_count = cdiv(spec.grid.rows, TILE_ROWS.value) * cdiv(spec.grid.columns, TILE_COLUMNS.value)
    build_center_targets_kernel(
        (spec.class_count * tile_count + cdiv(box_count, BOXES_PER_BLOCK.value), batch_size),
        1,
        heatmap_ptr=heatmap,
        cells_ptr=cells,
        values_ptr=values,
        boxes_ptr=boxes,
        labels_ptr=labels,
        box_count=box_count,
        box_columns=box_columns,
        class_count=spec.class_count,
        tile_count=tile_count,
        geometry=spec.grid,
        coefficients=spec.radius,
        CHANNELS=values.shape[2],
        CLAMP=spec.clamp,
        Z_IS_BOTTOM=spec.z_is_bottom,
    )
