"""The pool's first kernel: it orders the cells, and copies the context into aligned rows.

One thread block sorts a patch of 32 x 32 cells into long, ordinary and empty cells. Ordinary cells
are ordered by the image column of their first point, in groups of 2**RAY_BITS columns, so that
cells that are summed concurrently share their context in the L1 cache. Within a group they are
ordered by length, which limits warp divergence. Prefix sums of the cells' costs let the second
kernel balance its blocks. The context's copy is [B, 1 + pixels, ROW], ordered by image column, and
its row 0 holds zeros.
"""

import triton
import triton.language as tl

from gpu_prep.triton_kernels.bitonic import sort
from gpu_prep.triton_kernels.launch import kernel
from gpu_prep.triton_kernels.pixels import (
    Strides,
    compute_pixel_offset,
    load_cell_span,
    split_pixel,
    to_output_cell,
)
from gpu_prep.triton_kernels.workspace import sum_range

PATCH = tl.constexpr(1024)
ROUND = tl.constexpr(8)  # points that an ordinary cell takes at once
LONG_ROUND = tl.constexpr(32)
# A plan's schedule has four words for each slot of each patch, and then four rows with a word for
# each patch: its cost, and where its long, ordinary and empty cells end.
CELL, BEGIN, LENGTH, COST = (tl.constexpr(word) for word in range(4))
PATCH_WORDS = tl.constexpr(4 * PATCH.value + 4)


@triton.jit
def get_patch_row(schedule_ptr: tl.tensor, patches: tl.tensor, row: tl.constexpr) -> tl.tensor:
    return schedule_ptr + patches.to(tl.int64) * (4 * PATCH) + patches * row


@triton.jit
def _get_patch_cell(patch: tl.tensor, position: tl.tensor, extent: tl.tuple) -> tuple:
    """The cell at a position in a patch, and whether the grid has it."""
    columns = extent[1] * extent[2]
    across = tl.cdiv(columns, 32)
    row, column = patch // across * 32 + (position >> 5), patch % across * 32 + (position & 31)
    return row * columns + column, (row < extent[0]) & (column < columns)


@triton.jit
def _schedule_patch(
    schedule_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    patch: tl.tensor,
    patches: tl.tensor,
    extent: tl.tuple,
    long_cell: tl.tensor,
    DEPTH_BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SWAP_XY: tl.constexpr,
    RAY_BITS: tl.constexpr,
) -> None:
    position = tl.arange(0, PATCH)
    cell, in_grid = _get_patch_cell(patch, position, extent)
    begin, length = load_cell_span(spans_ptr, cell, in_grid)
    entry = tl.load(entries_ptr + begin, length > 0, other=0)
    camera, _row, column = split_pixel(entry >> DEPTH_BITS, HEIGHT, WIDTH)
    ray, rounds = (camera * WIDTH + column) & 4095, 31 - tl.minimum((length - 1) // ROUND, 31)
    key = ((ray >> RAY_BITS << 5) | rounds) << RAY_BITS | (ray & ((1 << RAY_BITS) - 1))
    key += 256
    key = tl.where(length > long_cell, 255 - tl.minimum(length >> 5, 255), key)
    key = tl.where(length > 0, key, tl.where(in_grid, 0x1FFFFE, 0x1FFFFF))
    patch_ptr = get_patch_row(schedule_ptr, patches, 0) + patch
    kinds = (length > long_cell).to(tl.int32) | ((length > 0).to(tl.int32) << 16)
    kinds = tl.sum(kinds, 0)
    tl.store(patch_ptr + patches, kinds & 0xFFFF)
    tl.store(patch_ptr + 2 * patches, kinds >> 16)
    tl.store(patch_ptr + 3 * patches, tl.sum(in_grid.to(tl.int32), 0))

    cell, in_grid = _get_patch_cell(patch, sort((key << 10) | position, 10) & 1023, extent)
    begin, length = load_cell_span(spans_ptr, cell, in_grid)
    cost = tl.where(
        length > long_cell, (length + LONG_ROUND // 2) * 7 // 4, (length + ROUND - 1) & -ROUND
    )
    cost = tl.where(in_grid, tl.maximum(cost, 2), 0)
    first = tl.join(to_output_cell(cell, extent, SWAP_XY), length)
    words = tl.reshape(tl.join(first, tl.join(begin, tl.cumsum(cost, 0))), [4 * PATCH])
    tl.store(schedule_ptr + patch.to(tl.int64) * (4 * PATCH) + tl.arange(0, 4 * PATCH), words)
    tl.store(patch_ptr, tl.sum(cost, 0))


@kernel("spans_ptr", "entries_ptr", "context_ptr")
def prepare_pool_kernel(
    schedule_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    plans: tl.tensor,
    plan_points: tl.tensor,
    patches: tl.tensor,
    extent: tl.tuple,
    long_cell: tl.tensor,
    rows_ptr: tl.tensor,
    context_ptr: tl.tensor,
    sample_stride: tl.int64,
    strides: Strides,
    pixels: tl.tensor,
    DEPTH_BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SWAP_XY: tl.constexpr,
    RAY_BITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,  # channels that the pool reads
    ROW: tl.constexpr,
    PLANAR: tl.constexpr,  # 1 if neighbouring lanes should read pixels, and not channels
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first blocks schedule a patch each. The others copy the context to aligned rows."""
    program = tl.program_id(0) - plans * patches
    if program < 0:
        plan = (tl.program_id(0) // patches).to(tl.int64)
        _schedule_patch(
            schedule_ptr + plan * patches * PATCH_WORDS,
            spans_ptr + plan * (2 * extent[0] * extent[1] * extent[2]),
            entries_ptr + plan * plan_points,
            tl.program_id(0) % patches,
            patches,
            extent,
            long_cell,
            DEPTH_BITS=DEPTH_BITS,
            HEIGHT=HEIGHT,
            WIDTH=WIDTH,
            SWAP_XY=SWAP_XY,
            RAY_BITS=RAY_BITS,
        )
    else:
        tiles = tl.cdiv(pixels + 1, PIXELS)
        sample = (program // tiles).to(tl.int64)
        pixel = program % tiles * PIXELS + tl.expand_dims(tl.arange(0, PIXELS), 1 - PLANAR)
        camera, row, column = split_pixel(pixel, HEIGHT, WIDTH)
        source_ptr = context_ptr + sample * sample_stride
        context_row = tl.where(pixel < pixels, (camera * WIDTH + column) * HEIGHT + row + 1, 0)
        target_ptr = rows_ptr + (sample * (pixels + 1) + context_row) * ROW
        for start in tl.range(0, PADDED, BLOCK):
            channel = start + tl.expand_dims(tl.arange(0, BLOCK), PLANAR)
            offset = compute_pixel_offset(camera, row, column, strides) + channel * strides.step
            value = tl.load(source_ptr + offset, (pixel < pixels) & (channel < CHANNELS), other=0)
            tl.store(target_ptr + channel, value, (pixel <= pixels) & (channel < PADDED))


@triton.jit
def _find_slot(schedule_ptr: tl.tensor, patches: tl.tensor, cost: tl.tensor) -> tl.tensor:
    """The number of slots, in multiples of four, whose cumulative cost is at most `cost`."""
    patch = tl.full([], 0, tl.int32)
    offset = patch
    while (offset < patches) & (offset == patch):
        index = offset + tl.arange(0, 256)
        totals = tl.load(get_patch_row(schedule_ptr, patches, 0) + index, index < patches, other=0)
        is_before = (tl.cumsum(totals, 0) <= cost) & (index < patches)
        patch += tl.sum(is_before.to(tl.int32), 0)
        cost -= tl.sum(tl.where(is_before, totals, 0), 0)
        offset += 256
    last = patch * PATCH + 4 * tl.arange(0, PATCH // 4) + 3
    ends = tl.load(
        schedule_ptr + 4 * last.to(tl.int64) + COST, last < patches * PATCH, other=2**31 - 1
    )
    return patch * PATCH + 4 * tl.sum((ends <= cost).to(tl.int32), 0)


@triton.jit
def find_program_slots(schedule_ptr: tl.tensor, patches: tl.tensor) -> tuple:
    """This block's range of the schedule: one of `num_programs(0)` of equal cost."""
    total = sum_range(get_patch_row(schedule_ptr, patches, 0), patches * 0, patches)
    share = tl.cdiv(total, tl.num_programs(0))
    start = tl.program_id(0) * share
    return _find_slot(schedule_ptr, patches, start), _find_slot(
        schedule_ptr, patches, start + share
    )
