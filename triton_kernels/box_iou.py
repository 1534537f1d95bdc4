"""The IoU of all pairs of two lists of boxes, or of corresponding rows, and its gradient.

All pairs: a thread block is one warp, and computes a tile of TILE_ROWS x 32 results. A thread holds
one column's box. It stores zeros for the rows that the broad phase rejects, which is coalesced,
and then runs the narrow phase for the others. See `box_geometry.py`.

Gradient: a thread owns one box, and adds the terms of its pairs in ascending order in float64, so
it needs no atomics. When a box moves, the area of the intersection changes by the integral of the
normal velocity over the parts of its edges that are inside the other box.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.overlap_specs import MIN_SLOPE_DIVISOR
from gpu_prep.triton_kernels.box_geometry import (
    WARP_SIZE,
    compute_overlap,
    compute_radius,
    find_distant_pairs,
    find_lowest_bit,
    has_bits,
    load_box,
    pack_near_rows,
)
from gpu_prep.triton_kernels.launch import cdiv, kernel

TILE_ROWS = 32
PAIRED_BLOCK = tl.constexpr(128)
_MIN_DIVISOR = tl.constexpr(MIN_SLOPE_DIVISOR)


@triton.jit
def _count_invalid(box: tl.tuple) -> tl.tensor:
    return tl.sum((box[0] != box[0]).to(tl.int32), 0)


@kernel("a_ptr", "b_ptr", "output_ptr")
def compute_iou_matrix_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    output_ptr: tl.tensor,
    invalid_ptr: tl.tensor,
    a_count: tl.tensor,
    b_count: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    ROWS: tl.constexpr,
    IS_3D: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(a_count, ROWS), tl.cdiv(b_count, WARP_SIZE)
    row_tile = tl.program_id(0) // column_tiles
    sample, first_row = (row_tile // row_tiles).to(tl.int64), row_tile % row_tiles * ROWS
    rows = tl.arange(0, ROWS)
    columns = tl.program_id(0) % column_tiles * WARP_SIZE + tl.arange(0, WARP_SIZE)
    row_mask, column_mask = rows < a_count - first_row, columns < b_count
    a_ptr += (sample * a_count + first_row) * a_stride
    output_ptr += (sample * a_count + first_row) * b_count + columns
    a = load_box(a_ptr + rows * a_stride, row_mask)
    b = load_box(b_ptr + (sample * b_count + columns) * b_stride, column_mask)
    if invalid_ptr is not None:
        is_invalid = _count_invalid(a) + _count_invalid(b) > 0
        tl.store(invalid_ptr + tl.program_id(0), is_invalid.to(tl.int8))
    distant = find_distant_pairs((a[0], a[1], compute_radius(a)), (b[0], b[1], compute_radius(b)))
    tile_mask = distant & row_mask[:, None] & column_mask[None, :]
    tl.store(output_ptr[None, :] + rows[:, None] * b_count, 0.0, tile_mask)
    near = pack_near_rows(distant, tl.where(column_mask, a_count - first_row, 0))
    while has_bits(near):
        bit, row = find_lowest_bit(near)
        overlap = compute_overlap(load_box(a_ptr + row * a_stride, bit != 0), b, IS_3D, NORMALIZE)
        tl.store(output_ptr + row * b_count, overlap, bit != 0)
        near ^= bit


@kernel("a_ptr", "b_ptr", "output_ptr")
def compute_paired_iou_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    output_ptr: tl.tensor,
    invalid_ptr: tl.tensor,
    count: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    IS_3D: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * PAIRED_BLOCK + tl.arange(0, PAIRED_BLOCK)
    a = load_box(a_ptr + rows * a_stride, rows < count)
    b = load_box(b_ptr + rows * b_stride, rows < count)
    tl.store(output_ptr + rows, compute_overlap(a, b, IS_3D, NORMALIZE), rows < count)
    if invalid_ptr is not None:
        is_invalid = _count_invalid(a) + _count_invalid(b) > 0
        tl.store(invalid_ptr + tl.program_id(0), is_invalid.to(tl.int8))


def compute_iou(
    a: torch.Tensor,
    b: torch.Tensor,
    is_3d: bool,
    paired: bool,
    normalize: bool,
    check: bool,
    output: torch.Tensor,
) -> torch.Tensor | None:
    """Fill the non-empty `output`. With `check`, return flags that are set for invalid boxes."""
    count, a_shape, b_shape = output.numel(), a.shape, b.shape
    if paired:
        launch, warps, sizes = compute_paired_iou_kernel, 4, {"count": count}
        block_count = cdiv(count, PAIRED_BLOCK.value)
    else:
        a_count, b_count = a_shape[-2], b_shape[-2]
        launch, warps = compute_iou_matrix_kernel, 1
        sizes = {"a_count": a_count, "b_count": b_count, "ROWS": TILE_ROWS}
        tile_count = cdiv(a_count, TILE_ROWS) * cdiv(b_count, WARP_SIZE.value)
        block_count = count // (a_count * b_count) * tile_count
    invalid = a.new_empty(block_count, dtype=torch.int8) if check else None
    launch(
        (block_count,),
        warps,
        None,
        a_ptr=a,
        b_ptr=b,
        output_ptr=output,
        invalid_ptr=invalid,
        a_stride=a_shape[-1],
        b_stride=b_shape[-1],
        IS_3D=is_3d,
        NORMALIZE=normalize,
        **sizes,
    )
    return invalid


@triton.jit
def _clip_to_slab(position: tl.tensor, direction: tl.tensor, limit: tl.tensor) -> tuple:
    """Return the range of t with |position + t * direction| <= limit, and the range's weight.

    An edge on the slab's boundary has weight 0.5, the mean of the two one-sided derivatives.
    """
    is_parallel = tl.abs(direction) <= _MIN_DIVISOR
    divisor = tl.where(is_parallel, 1.0, direction)
    first, second = (-limit - position) / divisor, (limit - position) / divisor
    weight = tl.where(tl.abs(position) < limit, 1.0, tl.where(tl.abs(position) == limit, 0.5, 0.0))
    start = tl.where(is_parallel, -float("inf"), tl.minimum(first, second))
    end = tl.where(is_parallel, float("inf"), tl.maximum(first, second))
    return start, end, tl.where(is_parallel, weight, 1.0).to(tl.float64)


@triton.jit
def _clip_edge(
    centre: tl.tuple, normal: tl.tuple, offset: tl.tensor, extent: tl.tensor, limits: tl.tuple
) -> tuple:
    """Return the length of an edge within `limits`, and its first moment about its midpoint."""
    x_start, x_end, x_weight = _clip_to_slab(centre[0] + normal[0] * offset, -normal[1], limits[0])
    y_start, y_end, y_weight = _clip_to_slab(centre[1] + normal[1] * offset, normal[0], limits[1])
    start = tl.maximum(tl.maximum(x_start, y_start), -extent)
    end = tl.minimum(tl.minimum(x_end, y_end), extent)
    length = tl.maximum(end - start, 0.0) * (x_weight * y_weight)
    return length, length * ((start + end) * 0.5)


@triton.jit
def _compute_step(value: tl.tensor) -> tl.tensor:
    return tl.where(value > 0, 1.0, tl.where(value == 0, 0.5, 0.0)).to(tl.float64)


@triton.jit
def _differentiate_overlap(
    a: tl.tuple, b: tl.tuple, overlap: tl.tensor, IS_3D: tl.constexpr, NORMALIZE: tl.constexpr
) -> tuple:
    """Return the float64 derivatives of a positive `overlap` by the 7 columns of `a`."""
    length, width, height = a[3].to(tl.float64), a[4].to(tl.float64), a[5].to(tl.float64)
    b_length, b_width, b_height = b[3].to(tl.float64), b[4].to(tl.float64), b[5].to(tl.float64)
    dx, dy = a[0].to(tl.float64) - b[0].to(tl.float64), a[1].to(tl.float64) - b[1].to(tl.float64)
    centre, limits = (dx * b[6] + dy * b[7], dy * b[6] - dx * b[7]), (b_length * 0.5, b_width * 0.5)
    cos, sin = a[6] * b[6] + a[7] * b[7], a[7] * b[6] - a[6] * b[7]
    norm = tl.where(sin == 0, tl.abs(cos), 1.0)  # equal headings give a cosine of exactly 1
    cos = cos / norm
    front, front_moment = _clip_edge(centre, (cos, sin), length * 0.5, width * 0.5, limits)
    left, left_moment = _clip_edge(centre, (-sin, cos), width * 0.5, length * 0.5, limits)
    back, back_moment = _clip_edge(centre, (-cos, -sin), length * 0.5, width * 0.5, limits)
    right, right_moment = _clip_edge(centre, (sin, -cos), width * 0.5, length * 0.5, limits)
    if IS_3D:
        dz = a[2].to(tl.float64) - b[2].to(tl.float64)
        top_gap, bottom_gap = (b_height - height) * 0.5 - dz, (b_height - height) * 0.5 + dz
        common_height = height + tl.minimum(top_gap, 0.0) + tl.minimum(bottom_gap, 0.0)
        top, bottom = _compute_step(top_gap), _compute_step(bottom_gap)
    else:
        height = tl.full(length.shape, 1.0, tl.float64)
        b_height, common_height, top, bottom = height, height, height * 0.0, height * 0.0
    intersection = overlap.to(tl.float64)
    # d(overlap) = gain * d(intersection) - loss * d(the measure of a)
    gain, loss = tl.full(length.shape, 1.0, tl.float64), tl.zeros(length.shape, tl.float64)
    if NORMALIZE:
        union = (length * width * height + b_length * b_width * b_height) / (1.0 + intersection)
        gain, loss = (1.0 + intersection) / union, intersection / union
        intersection *= union
    area_gain = gain * common_height
    height_gain = tl.where(common_height > 0, gain * intersection / common_height, 0.0)
    height_loss = loss * (length * width) if IS_3D else loss * 0.0
    return (
        area_gain * ((front - back) * a[6] - (left - right) * a[7]),
        area_gain * ((front - back) * a[7] + (left - right) * a[6]),
        height_gain * (top - bottom),
        area_gain * ((front + back) * 0.5) - loss * (width * height),
        area_gain * ((left + right) * 0.5) - loss * (length * height),
        height_gain * ((top + bottom) * 0.5) - height_loss,
        -area_gain * ((front_moment + back_moment) + (left_moment + right_moment)),
    )


@triton.jit
def _accumulate_pair(
    sums: tl.tuple,
    a: tl.tuple,
    b_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    mask: tl.tensor,
    IS_3D: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> tuple:
    b = load_box(b_ptr, mask)
    overlap = compute_overlap(a, b, IS_3D, NORMALIZE)
    terms = _differentiate_overlap(a, b, overlap, IS_3D, NORMALIZE)
    weight = tl.load(grad_output_ptr, mask, other=0.0).to(tl.float64)
    weight = tl.where(overlap == overlap, weight, float("nan"))
    mask = mask & (overlap != 0)
    return (
        tl.where(mask, sums[0] + weight * terms[0], sums[0]),
        tl.where(mask, sums[1] + weight * terms[1], sums[1]),
        tl.where(mask, sums[2] + weight * terms[2], sums[2]),
        tl.where(mask, sums[3] + weight * terms[3], sums[3]),
        tl.where(mask, sums[4] + weight * terms[4], sums[4]),
        tl.where(mask, sums[5] + weight * terms[5], sums[5]),
        tl.where(mask, sums[6] + weight * terms[6], sums[6]),
    )


@kernel("a_ptr", "b_ptr", "grad_output_ptr", "grad_a_ptr")
def compute_iou_gradient_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    grad_a_ptr: tl.tensor,
    a_count: tl.tensor,
    b_count: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    grad_strides: tl.tuple,
    PAIRED: tl.constexpr,
    IS_3D: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    lanes, tile_count = tl.arange(0, WARP_SIZE), tl.cdiv(a_count, WARP_SIZE)
    sample = (tl.program_id(0) // tile_count).to(tl.int64)
    rows = (tl.program_id(0) % tile_count * WARP_SIZE + lanes).to(tl.int64)
    mask, a_offset = rows < a_count, (sample * a_count + rows) * a_stride
    a = load_box(a_ptr + a_offset, mask)
    b_ptr += sample * b_count * b_stride
    grad_output_ptr += sample * a_count * (1 if PAIRED else b_count) + rows * grad_strides[0]
    zero = tl.zeros([WARP_SIZE], tl.float64)
    sums = zero, zero, zero, zero, zero, zero, zero
    if PAIRED:
        b_ptr += rows * b_stride
        sums = _accumulate_pair(sums, a, b_ptr, grad_output_ptr, mask, IS_3D, NORMALIZE)
    else:
        first, circle = tl.full([], 0, tl.int64), (a[0], a[1], compute_radius(a))
        while first < b_count:
            b = load_box(b_ptr + (first + lanes) * b_stride, first + lanes < b_count)
            distant = find_distant_pairs((b[0], b[1], compute_radius(b)), circle)
            near = pack_near_rows(distant, tl.where(mask, b_count - first, 0))
            while has_bits(near):
                bit, index = find_lowest_bit(near)
                box_ptr = b_ptr + (first + index) * b_stride
                weight_ptr = grad_output_ptr + (first + index) * grad_strides[1]
                sums = _accumulate_pair(sums, a, box_ptr, weight_ptr, bit != 0, IS_3D, NORMALIZE)
                near ^= bit
            first += WARP_SIZE
    for column in tl.static_range(7):
        value = tl.where(sums[column] == sums[column], sums[column].to(tl.float32), float("nan"))
        tl.store(grad_a_ptr + a_offset + column, value, mask)
    extra_column = 7
    while extra_column < a_stride:
        tl.store(grad_a_ptr + a_offset + extra_column, 0.0, mask)
        extra_column += 1


def compute_iou_gradient(
    a: torch.Tensor,
    b: torch.Tensor,
    grad_output: torch.Tensor,
    is_3d: bool,
    paired: bool,
    normalize: bool,
    transposed: bool,
    grad_a: torch.Tensor,
) -> None:
    """Fill `grad_a` [S,A,C]. `grad_output` is [S,A,B], [S,B,A] if `transposed`, or [S,A]."""
    sample_count, a_count, a_stride = a.shape
    _, b_count, b_stride = b.shape
    compute_iou_gradient_kernel(
        (sample_count * cdiv(a_count, WARP_SIZE.value),),
        1,
        a_ptr=a,
        b_ptr=b,
        grad_output_ptr=grad_output,
        grad_a_ptr=grad_a,
        a_count=a_count,
        b_count=b_count,
        a_stride=a_stride,
        b_stride=b_stride,
        grad_strides=(1, a_count) if paired or transposed else (b_count, 1),
        PAIRED=paired,
        IS_3D=is_3d,
        NORMALIZE=normalize,
    )
