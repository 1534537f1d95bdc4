"""The point-in-box test, and transforming boxes.

The first kernel writes a row of eight floats for each box: centre, half sizes, cosine and sine. In
the second, a warp takes a tile of points and reduces their bounds in x and y. It compares these
with 64 boxes at a time, a box per lane, and then tests the points only against the boxes that
overlap. Consecutive points of a scan are close together, so few do. The bool [M,N] result is bound
by its stores, and tests every pair. `transform_boxes_kernel` has one thread per box.
"""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from gpu_prep.core.sample_specs import AugmentationSpec
from gpu_prep.triton_kernels.bev_plan import transform_points
from gpu_prep.triton_kernels.convert import convert
from gpu_prep.triton_kernels.launch import cdiv, kernel
from gpu_prep.triton_kernels.trigonometry import compute_atan2, compute_cos_sin
from gpu_prep.triton_kernels.workspace import WorkspaceLayout
from gpu_prep.triton_kernels.xyz import TILE_POINTS, load_xyz, locate_tile, partition_clouds

# A sample's spec as 32-bit words: first_box, end_box, flags, margin and keep_range.
SPEC_WORDS = tl.constexpr(10)
Z_IS_BOTTOM, TRANSFORM, CROP, SHUFFLE = (tl.constexpr(1 << bit) for bit in range(4))
_SPECS_PER_LAUNCH = 8
_BOXES_PER_BLOCK = tl.constexpr(128)
_FLOATS, _WORDS = struct.Struct("7f"), struct.Struct("7i")


@kernel("boxes_ptr", "specs_ptr")
def write_box_table_kernel(
    specs_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    table_offset: tl.tensor,
    first_sample: tl.tensor,
    specs: tl.tuple,
) -> None:
    """The specs are kernel parameters, which need no transfer and which a CUDA graph records."""
    spec = specs[0]
    for other in tl.static_range(1, len(specs)):
        if tl.program_id(0) == other:
            spec = specs[other]
    if tl.program_id(1) == 0:
        for word in tl.static_range(len(spec)):
            tl.store(specs_ptr + (first_sample + tl.program_id(0)) * SPEC_WORDS + word, spec[word])
    box = spec[0] + tl.program_id(1) * _BOXES_PER_BLOCK + tl.arange(0, _BOXES_PER_BLOCK)
    mask, margin = box < spec[1], tl.cast(spec[3], tl.int32).to(tl.float32, bitcast=True)
    x, y, z = load_xyz(boxes_ptr + 7 * box, mask)
    length, width, height = load_xyz(boxes_ptr + 7 * box + 3, mask)
    heading = tl.load(boxes_ptr + 7 * box + 6, mask, other=0.0)
    is_padding = (x == 0) & (y == 0) & (z == 0) & (heading == 0)
    is_padding &= (length == 0) & (width == 0) & (height == 0)
    cos, sin = compute_cos_sin(heading.to(tl.float64))
    z_is_bottom = tl.full([_BOXES_PER_BLOCK], spec[2], tl.int32) & Z_IS_BOTTOM != 0
    row = x, y, tl.where(z_is_bottom, z + height * 0.5, z)
    row = row + (tl.where(is_padding, 0.0, length * 0.5 + margin), width * 0.5 + margin)
    row = row + (height * 0.5, cos.to(tl.float32), sin.to(tl.float32))
    row_ptr = (specs_ptr + table_offset).to(tl.pointer_type(tl.float32)) + 8 * box
    for column in tl.static_range(8):
        tl.store(row_ptr + column, row[column], mask)


def write_box_table(
    boxes: torch.Tensor, specs: Sequence[AugmentationSpec], scratch_words: int = 0
) -> tuple[torch.Tensor, int]:
    """Return int32 memory that holds the specs and the box table, and the table's offset in it.

    The caller's `scratch_words` follow the table.
    """
    offset = cdiv(len(specs) * SPEC_WORDS.value, 8) * 8
    words = boxes.new_empty(offset + 8 * boxes.shape[0] + scratch_words, dtype=torch.int32)
    for first in range(0, len(specs), _SPECS_PER_LAUNCH):
        rows = tuple(map(_pack_spec, specs[first : first + _SPECS_PER_LAUNCH]))
        write_box_table_kernel(
            (len(rows), cdiv(max([row[1] - row[0] for row in rows]), _BOXES_PER_BLOCK.value) or 1),
            4,
            specs_ptr=words,
            boxes_ptr=boxes,
            table_offset=offset,
            first_sample=first,
            specs=rows + rows[:1] * (_SPECS_PER_LAUNCH - len(rows)),
        )
    return words, offset


def _pack_spec(spec: AugmentationSpec) -> tuple[int, ...]:
    flags = spec.z_is_bottom | spec.transform << 1 | spec.crop << 2 | spec.shuffle << 3
    floats = _WORDS.unpack(_FLOATS.pack(spec.margin, *spec.keep_range))
    return spec.first_box, spec.end_box, flags, *floats


@triton.jit
def _reduce_bounds(values: tl.tensor) -> tuple:
    is_number = values == values
    low = tl.min(tl.where(is_number, values, float("inf")), 0)
    return low, tl.max(tl.where(is_number, values, -float("inf")), 0)


@triton.jit
def _is_disjoint(bounds: tl.tuple, centre: tl.tensor, radius: tl.tensor) -> tl.tensor:
    return (bounds[0] - centre > radius) | (centre - bounds[1] > radius)


@triton.jit
def _contains_points(row_ptr: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    dx, dy = x - tl.load(row_ptr), y - tl.load(row_ptr + 1)
    cos, sin = tl.load(row_ptr + 6), tl.load(row_ptr + 7)
    inside = tl.abs(dx * cos + dy * sin) < tl.load(row_ptr + 3)
    inside &= tl.abs(dy * cos - dx * sin) < tl.load(row_ptr + 4)
    return inside & (tl.abs(z - tl.load(row_ptr + 2)) <= tl.load(row_ptr + 5))


@triton.jit
def find_first_box(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, boxes_ptr: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Return each point's box relative to `first`, or -1. The lowest index is tested last."""
    result, x_bounds, y_bounds = (
        tl.full(x.shape, -1, tl.int32),
        _reduce_bounds(x),
        _reduce_bounds(y),
    )
    boxes_ptr, end = boxes_ptr.to(tl.pointer_type(tl.float32)) + 8 * first, end - first
    while end > 0:
        candidates = end - 64 + tl.arange(0, 64)
        rows_ptr = boxes_ptr + 8 * tl.maximum(candidates, 0)
        half_x, half_y = tl.load(rows_ptr + 3), tl.load(rows_ptr + 4)
        cos, sin = tl.abs(tl.load(rows_ptr + 6)), tl.abs(tl.load(rows_ptr + 7))
        slack = 1e-5 * (half_x + half_y) + 1e-37  # far above the rounding error of the test
        skip = _is_disjoint(x_bounds, tl.load(rows_ptr), cos * half_x + sin * half_y + slack)
        skip |= _is_disjoint(y_bounds, tl.load(rows_ptr + 1), sin * half_x + cos * half_y + slack)
        candidates = tl.where(skip, -1, candidates)
        box = tl.max(candidates, 0)
        while box >= 0:
            result = tl.where(_contains_points(boxes_ptr + 8 * box, x, y, z), box, result)
            box = tl.max(tl.where(candidates < box, candidates, -1), 0)
        end -= 64
    return result


@kernel("points_ptr", "result_ptr")
def find_boxes_kernel(
    result_ptr: tl.tensor,
    points_ptr: tl.tensor,
    size: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    specs_ptr: tl.tensor,
    table_offset: tl.tensor,
    COLUMNS: tl.constexpr,
    ALL_BOXES: tl.constexpr,  # the result is [M,N], for one cloud
) -> None:
    cloud, points_ptr, row, remaining = locate_tile(points_ptr, size, table_ptr, layout, COLUMNS)
    point, boxes_ptr = tl.arange(0, TILE_POINTS), specs_ptr + table_offset
    x, y, z = load_xyz(points_ptr + point * COLUMNS, point < remaining)
    box, end = tl.load(specs_ptr + cloud * SPEC_WORDS), tl.load(specs_ptr + cloud * SPEC_WORDS + 1)
    result_ptr += row
    if ALL_BOXES:
        while box < end:
            inside = _contains_points(boxes_ptr.to(tl.pointer_type(tl.float32)) + 8 * box, x, y, z)
            tl.store(result_ptr + point, inside.to(tl.uint8), point < remaining)
            box, result_ptr = box + 1, result_ptr + size
    else:
        first_box = find_first_box(x, y, z, boxes_ptr, box, end)
        tl.store(result_ptr + point, first_box, point < remaining)


def find_boxes(
    clouds: list[torch.Tensor],
    boxes: torch.Tensor,
    specs: Sequence[AugmentationSpec],
    result: torch.Tensor,
) -> None:
    """Fill `result` with each point's first box, for the concatenated clouds."""
    tile_count, arguments = partition_clouds(clouds)
    words, table_offset = write_box_table(boxes, specs)
    all_boxes = result.dtype is torch.bool
    find_boxes_kernel(
        (tile_count,),
        4 if all_boxes else 1,
        result_ptr=result.view(torch.uint8) if all_boxes else result,
        specs_ptr=words,
        table_offset=table_offset,
        ALL_BOXES=all_boxes,
        **arguments,
    )


def classify_points(
    cloud: torch.Tensor, boxes: torch.Tensor, spec: AugmentationSpec, result: torch.Tensor
) -> None:
    """Fill `result`: int32 [N] with each point's first box, or bool [M,N] with every test."""
    find_boxes([cloud], boxes, [spec], result)


@kernel("result_ptr", "points_ptr", "matrices_ptr")
def transform_boxes_kernel(
    result_ptr: tl.tensor,
    points_ptr: tl.tensor,
    size: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    matrices_ptr: tl.tensor,
    z_is_bottom: tl.tensor,
    COLUMNS: tl.constexpr,
    HAS_VELOCITY: tl.constexpr,
) -> None:
    """A sample's boxes are addressed like a cloud's points."""
    sample, points_ptr, row, remaining = locate_tile(points_ptr, size, table_ptr, layout, COLUMNS)
    if remaining > 0:
        box, m_ptr = tl.arange(0, TILE_POINTS), matrices_ptr + 16 * sample
        mask, source_ptr = box < remaining, points_ptr + box * COLUMNS
        target_ptr = result_ptr.to(tl.pointer_type(tl.int32)) + (row + box) * COLUMNS
        xx, xy, yx, yy = tl.load(m_ptr), tl.load(m_ptr + 1), tl.load(m_ptr + 4), tl.load(m_ptr + 5)
        scale = tl.abs(tl.load(m_ptr + 10))
        x, y, z = load_xyz(source_ptr, mask)
        x, y, z = transform_points(m_ptr, x, y, z)
        length, width, height = load_xyz(source_ptr + 3, mask)
        if tl.load(m_ptr + 10) * z_is_bottom < 0:
            z -= height * scale
        heading = tl.load(source_ptr + 6, mask, other=0.0).to(tl.float64)
        if xx.to(tl.float64) * yy.to(tl.float64) < xy.to(tl.float64) * yx.to(tl.float64):
            heading *= -1.0
        heading += compute_atan2(yx.to(tl.float64), xx.to(tl.float64))
        values = x, y, z, length * scale, width * scale, height * scale, heading.to(tl.float32)
        if HAS_VELOCITY:
            vx = tl.load(source_ptr + 7, mask, other=0.0)
            vy = tl.load(source_ptr + 8, mask, other=0.0)
            values = values + (xx * vx + xy * vy, yx * vx + yy * vy)
        any_bits = tl.zeros([TILE_POINTS], tl.int32)
        for column in range(len(values), COLUMNS):
            bits = tl.load(source_ptr + column, mask, other=0.0).to(tl.int32, bitcast=True)
            tl.store(target_ptr + column, bits, mask)
            any_bits |= bits
        inputs = ()
        for column in tl.static_range(len(values)):
            bits = tl.load(source_ptr + column, mask, other=0.0).to(tl.int32, bitcast=True)
            inputs, any_bits = inputs + (bits,), any_bits | bits
        is_padding = any_bits & 0x7FFFFFFF == 0
        for column in tl.static_range(len(values)):
            bits = tl.where(is_padding, inputs[column], convert(values[column], "float32"))
            tl.store(target_ptr + column, bits, mask)


def transform_boxes(
    boxes: list[torch.Tensor],
    matrices: torch.Tensor,
    z_is_bottom: bool,
    has_velocity: bool,
    result: torch.Tensor,
) -> None:
    """Fill `result` with the samples' transformed boxes, concatenated."""
    tile_count, arguments = partition_clouds(boxes)
    transform_boxes_kernel(
        (tile_count,),
        4,
        result_ptr=result,
        matrices_ptr=matrices,
        z_is_bottom=int(z_is_bottom),
        HAS_VELOCITY=has_velocity,
        **arguments,
    )
