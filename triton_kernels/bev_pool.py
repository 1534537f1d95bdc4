"""BEV pool in two kernels: `pool_schedule` orders the cells, and `pool_kernel` sums them.

`pool_kernel` is persistent: its grid is the thread blocks that are resident at once, and each takes
a range of the schedule of equal cost. It writes a channels-last result, each element once. A third
kernel transposes that if the result must be NCHW.
"""

import functools

import torch
import triton.language as tl

from gpu_prep.core.specs import PoolSpec
from gpu_prep.triton_kernels.convert import as_integers, get_conversion_arguments
from gpu_prep.triton_kernels.launch import (
    cdiv,
    get_sm_count,
    kernel,
    next_power_of_two,
)
from gpu_prep.triton_kernels.pixels import Strides, get_strides
from gpu_prep.triton_kernels.pool_schedule import (
    CELL,
    LONG_ROUND,
    PATCH,
    PATCH_WORDS,
    ROUND,
    find_program_slots,
    get_patch_row,
    prepare_pool_kernel,
)
from gpu_prep.triton_kernels.pool_sums import (
    PoolKernelArgs,
    create_zero_tiles,
    load_slot_word,
    store_cells,
    sum_cells,
)
from gpu_prep.triton_kernels.rows import copy_rows
from gpu_prep.triton_kernels.thread_groups import get_group_and_lane
from gpu_prep.triton_kernels.tuning import TUNING

LINE_BYTES = 128
MAX_CACHE_LINES = 3  # of a context row, for one thread block


@kernel("schedule_ptr", "entries_ptr", "depth_ptr")
def pool_kernel(
    bev_ptr: tl.tensor,
    cells: tl.tensor,
    schedule_ptr: tl.tensor,
    patches: tl.tensor,
    entries_ptr: tl.tensor,
    plans: tl.tensor,
    plan_points: tl.tensor,
    depth_ptr: tl.tensor,
    sample_stride: tl.int64,
    strides: Strides,
    rows_ptr: tl.tensor,
    pixels: tl.tensor,
    depth_zero: tl.tensor,
    context_zero: tl.tensor,
    quantizer: tl.tuple,
    DEPTH_BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUT: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW: tl.constexpr,
    # A program sums PIECES tiles of channels, each within one cache line.
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
    LAST_PIECE: tl.constexpr,
    WARPS: tl.constexpr,
    DTYPE: tl.constexpr,
    DIVIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    sample, first_channel = tl.program_id(2).to(tl.int64), tl.program_id(1) * (PIECES * PIECE)
    plan = sample % plans
    schedule_ptr += plan * patches * PATCH_WORDS
    args = PoolKernelArgs(
        schedule_ptr,
        entries_ptr + plan * plan_points,
        depth_ptr + sample * sample_stride,
        strides,
        rows_ptr + sample * (pixels + 1) * ROW + first_channel,
        depth_zero,
        context_zero,
        bev_ptr + sample * cells * CHANNELS,
        first_channel,
        quantizer,
    )
    start, end = find_program_slots(schedule_ptr, patches)
    while start < end:
        base = start & -PATCH
        ends_ptr = get_patch_row(schedule_ptr, patches, 1) + start // PATCH
        long_end, used_end = tl.load(ends_ptr), tl.load(ends_ptr + patches)
        grid_end = tl.minimum(base + tl.load(ends_ptr + 2 * patches), end)
        # A long cell gets a whole warp, which shortens the kernel's tail.
        for ordinary in tl.static_range(2):
            stop = tl.minimum(base + (used_end if ordinary else long_end), end)
            if start < stop:
                sum_cells(
                    args,
                    start,
                    stop,
                    PROGRAM=32 * WARPS,
                    GROUP_SIZE=ROUND if ordinary else LONG_ROUND,
                    DEPTH_BITS=DEPTH_BITS,
                    HEIGHT=HEIGHT,
                    WIDTH=WIDTH,
                    INPUT=INPUT,
                    CHANNELS=CHANNELS,
                    ROW=ROW,
                    PIECE=PIECE,
                    PIECES=PIECES,
                    LAST_PIECE=LAST_PIECE,
                    DTYPE=DTYPE,
                    DIVIDE=DIVIDE,
                    ROUNDING=ROUNDING,
                )
                start = stop
        while start < grid_end:
            cell = load_slot_word(
                args, start + get_group_and_lane(64 * ROUND, ROUND)[0], grid_end, CELL, -1
            )
            zeros = create_zero_tiles(64 * ROUND, ROUND, PIECE, PIECES, LAST_PIECE, tl.float32)
            store_cells(args, cell, zeros, 0, ROUND, CHANNELS, DTYPE, DIVIDE, ROUNDING)
            start += 64
        start = base + PATCH


@functools.cache
def _split_channels(channels: int, item_bytes: int) -> tuple[int, int, int, int]:
    """The kernel's PIECE, PIECES and LAST_PIECE, and how many programs share the channels."""
    piece = max(min(LINE_BYTES // item_bytes, 64, 1 << (channels.bit_length() - 1)), 32)
    count = cdiv(channels, piece)
    blocks = cdiv(count, MAX_CACHE_LINES if item_bytes == 4 else 2)
    last = piece if blocks > 1 else max(next_power_of_two(channels - (count - 1) * piece), 8)
    return piece, cdiv(count, blocks), last, blocks


def pool(
    depth: torch.Tensor,
    context: torch.Tensor,
    spans: torch.Tensor,
    entries: torch.Tensor,
    spec: PoolSpec,
    bev: torch.Tensor,
    schedule: torch.Tensor | None = None,
) -> torch.Tensor:
    """Fill `bev`, which is contiguous in its storage order, in two launches or three for NCHW.

    Returns the schedule, which a later call with the same plan and element size can pass back.
    """
    shape, batch, channels, item_bytes = (
        spec.shape,
        bev.shape[0],
        context.shape[4],
        context.itemsize,
    )
    piece, pieces, last_piece, blocks = _split_channels(channels, item_bytes)
    padded = (blocks * pieces - 1) * piece + last_piece
    line = min(LINE_BYTES // item_bytes, next_power_of_two(padded))
    row = cdiv(padded, line) * line
    plans, patches = spans.shape[0], cdiv(shape.nx, 32) * cdiv(shape.ny * shape.nz, 32)
    context, strides = as_integers(context), get_strides(context)
    summed = as_integers(bev if spec.channels_last else torch.empty_like(bev))
    # Narrow rows cost more instructions than bytes, so there the length sorts before the ray.
    ray_bits = 12 if item_bytes < 4 else TUNING.pool_ray_bits
    unscheduled_plans = plans if schedule is None else 0
    if schedule is None:
        schedule = spans.new_empty(plans * patches * PATCH_WORDS.value)
    common_arguments = {
        "schedule_ptr": schedule,
        "entries_ptr": entries,
        "plan_points": entries.shape[1],
        "patches": patches,
        # Row 0 holds zeros, and a warp may read 32 channels of the last, narrower row.
        "rows_ptr": context.new_empty(batch * (shape.pixels + 1) * row + 32),
        "pixels": shape.pixels,
        "DEPTH_BITS": shape.depth_bits,
        "HEIGHT": shape.height,
        "WIDTH": shape.width,
        "CHANNELS": channels,
        "ROW": row,
    }
    prepare_pool_kernel(
        (unscheduled_plans * patches + batch * cdiv(shape.pixels + 1, 32),),
        4,
        spans_ptr=spans,
        plans=unscheduled_plans,
        long_cell=TUNING.pool_long_cell,
        extent=shape[4:],
        context_ptr=context,
        sample_stride=context.stride(0),
        strides=strides,
        RAY_BITS=ray_bits,
        SWAP_XY=spec.swap_xy,
        PADDED=padded,
        PLANAR=int(strides.column < strides.step),
        PIXELS=32,
        BLOCK=min(next_power_of_two(padded), 128),
        **common_arguments,
    )
    resident = 2**16 // (32 * TUNING.pool_warps * TUNING.pool_registers) * get_sm_count(bev.device)
    programs = min(cdiv(entries.shape[1] + shape.cells, 512), resident * TUNING.pool_waves)
    pool_kernel(
        (programs, blocks, batch),
        TUNING.pool_warps,
        TUNING.pool_registers,
        bev_ptr=summed,
        cells=shape.cells,
        plans=plans,
        depth_ptr=as_integers(depth),
        sample_stride=depth.stride(0),
        strides=get_strides(depth),
        depth_zero=spec.depth_zero_point,
        context_zero=spec.context_zero_point,
        INPUT=spec.dtype,
        PIECE=piece,
        PIECES=pieces,
        LAST_PIECE=last_piece,
        WARPS=TUNING.pool_warps,
        **common_arguments,
        **get_conversion_arguments(spec.conversion),
    )
    if not spec.channels_last:
        copy_rows(summed, bev, channels * shape.nz, target_plane=shape.nx * shape.ny)
    return schedule
