"""The pool's gradients, pixel-major, so that each thread block owns what it writes: no atomics.

`find_targets_kernel` inverts the plan into each frustum point's cell. In `pool_gradients_kernel` a
group of threads then takes one pixel and holds its context in registers. For each depth it loads
the cell's row of the output gradient, accumulates the context's gradient, and reduces the depth's
gradient over the channels by warp shuffles. The order of each sum is that of the CPU backend.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.specs import PoolSpec
from gpu_prep.triton_kernels.convert import as_integers, convert, widen
from gpu_prep.triton_kernels.launch import cdiv, kernel, next_power_of_two
from gpu_prep.triton_kernels.pixels import (
    Strides,
    compute_pixel_offset,
    get_strides,
    load_cell_span,
    split_pixel,
    to_output_cell,
)
from gpu_prep.triton_kernels.rows import copy_rows, fill
from gpu_prep.triton_kernels.thread_groups import broadcast_lane, get_group_and_lane, reduce_group
from gpu_prep.triton_kernels.tuning import TUNING

_TARGET_CELLS = 16
_THREAD_CHANNELS = 16


@kernel("targets_ptr", "spans_ptr", "entries_ptr")
def find_targets_kernel(
    targets_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    plan_points: tl.tensor,
    pixels: tl.tensor,
    extent: tl.tuple,
    DEPTHS: tl.constexpr,
    DEPTH_BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SWAP_XY: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """Each listed point's cell as the output stores it, by image column, depth and row."""
    plan, cells = tl.program_id(1).to(tl.int64), extent[0] * extent[1] * extent[2]
    # Long cells are adjacent, so a block takes cells that are far apart to balance the load.
    group, lane = get_group_and_lane(16 * CELLS, 16)
    cell = tl.program_id(0) + group * tl.num_programs(0)
    begin, length = load_cell_span(spans_ptr + plan * cells * 2, cell, cell < cells)
    target = to_output_cell(cell, extent, SWAP_XY)
    entry_ptr, remaining = entries_ptr + plan * plan_points + begin + lane, length - lane
    targets_ptr += plan * pixels * DEPTHS
    longest = tl.max(tl.max(length, 1), 0)
    while longest > 0:
        entries = ()
        for step in tl.static_range(2):
            entries = entries + (tl.load(entry_ptr + 16 * step, remaining > 16 * step, other=0),)
        for step in tl.static_range(2):
            camera, row, column = split_pixel(entries[step] >> DEPTH_BITS, HEIGHT, WIDTH)
            depth = entries[step] & ((1 << DEPTH_BITS) - 1)
            point = ((camera * WIDTH + column) * DEPTHS + depth) * HEIGHT + row
            tl.store(targets_ptr + point, target, remaining > 16 * step)
        entry_ptr, remaining, longest = entry_ptr + 32, remaining - 32, longest - 32


@triton.jit
def _sum_pairs(values: tl.tensor) -> tl.tensor:
    """Sum each row by adding neighbours until one is left. `tl.sum` promises no order."""
    for _ in tl.static_range(3):
        if values.shape[1] > 1:
            values = tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]), 2)
    return values


@triton.jit
def _sum_channels(parts: tl.tuple, GROUP_SIZE: tl.constexpr) -> tl.tensor:
    """The tree sum of 1, 2 or 4 tiles that hold each thread's channels in turn."""
    total = _sum_pairs(parts[0])
    if len(parts) > 1:
        total += _sum_pairs(parts[1])
    if len(parts) > 2:
        total += _sum_pairs(parts[2]) + _sum_pairs(parts[3])
    return reduce_group(total, GROUP_SIZE)


@triton.jit
def _get_channel_tiles(
    lane: tl.tensor, FIRST: tl.constexpr, SHARE: tl.constexpr, VECTOR: tl.constexpr
) -> tuple:
    """Each thread's SHARE of adjacent channels, as tiles that take one load each."""
    tiles = ()
    for first in tl.static_range(0, SHARE, VECTOR):
        context_tiles = tl.arange(0, VECTOR if VECTOR < SHARE else SHARE)[None, :]
        tiles = tiles + (lane * SHARE + context_tiles + (FIRST + first),)
    return tiles


@kernel("targets_ptr", "depth_ptr", "context_ptr", "depth_gradient_ptr")
def pool_gradients_kernel(
    depth_gradient_ptr: tl.tensor,
    context_gradient_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    cells: tl.tensor,
    targets_ptr: tl.tensor,
    plans: tl.tensor,
    pixels: tl.tensor,
    depth_ptr: tl.tensor,
    depth_sample: tl.int64,
    depth_strides: Strides,
    context_ptr: tl.tensor,
    context_sample: tl.int64,
    context_strides: Strides,
    DEPTHS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    MAIN: tl.constexpr,  # two powers of two that cover the channels: 80 is 64 + 16
    REST: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # threads per pixel
    VECTOR: tl.constexpr,
    PIXELS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    sample = tl.program_id(1).to(tl.int64)
    # A block takes pixels of one image column: their rays cross the same cells.
    group, thread = get_group_and_lane(PIXELS * GROUP_SIZE, GROUP_SIZE)
    index = tl.program_id(0) * PIXELS + group
    in_image, ray, row = index < pixels, index // HEIGHT, index % HEIGHT
    camera, column = ray // WIDTH, ray % WIDTH
    pixel = sample * pixels + (camera * HEIGHT + row) * WIDTH + column
    depth_ptr += sample * depth_sample + compute_pixel_offset(camera, row, column, depth_strides)
    context_ptr += sample * context_sample + compute_pixel_offset(
        camera, row, column, context_strides
    )
    gradient_ptr += sample * cells * CHANNELS
    targets_ptr += sample % plans * pixels * DEPTHS + ray * (DEPTHS * HEIGHT) + row

    channels = _get_channel_tiles(thread, 0, MAIN // GROUP_SIZE, VECTOR)
    SPLIT: tl.constexpr = len(channels)
    if REST > 0:
        channels = channels + _get_channel_tiles(thread, MAIN, REST // GROUP_SIZE, VECTOR)
    context_tiles, totals = (), ()
    for tile in tl.static_range(len(channels)):
        exists = in_image & (channels[tile] < CHANNELS)
        bits = tl.load(context_ptr + channels[tile] * context_strides.step, exists, other=0)
        context_tiles, totals = (
            context_tiles + (widen(bits, DTYPE),),
            totals + (tl.zeros(bits.shape, tl.float32),),
        )
    depth_offset = tl.full([], 0, tl.int32)
    while depth_offset < DEPTHS:
        # Each thread loads and stores for one of the steps, so that the loads are issued together.
        depth = depth_offset + thread % UNROLL
        targets = tl.load(targets_ptr + depth * HEIGHT, in_image & (depth < DEPTHS), other=-1)
        weights = widen(
            tl.load(depth_ptr + depth * depth_strides.step, targets >= 0, other=0), DTYPE
        )
        sums = tl.zeros(index.shape, tl.float32)
        for step in tl.static_range(UNROLL):
            target, weight = (
                broadcast_lane(targets, step, GROUP_SIZE),
                broadcast_lane(weights, step, GROUP_SIZE),
            )
            main, rest, added = (), (), ()
            for tile in tl.static_range(len(channels)):
                mask = target >= 0
                if tile >= SPLIT and MAIN + REST > CHANNELS:
                    mask &= channels[tile] < CHANNELS
                grad_bev = tl.load(gradient_ptr + target * CHANNELS + channels[tile], mask, other=0)
                grad_bev = widen(grad_bev, DTYPE)
                added = added + (totals[tile] + weight * grad_bev,)
                if tile < SPLIT:
                    main = main + (context_tiles[tile] * grad_bev,)
                else:
                    rest = rest + (context_tiles[tile] * grad_bev,)
            totals, total = added, _sum_channels(main, GROUP_SIZE)
            if REST > 0:
                total += _sum_channels(rest, GROUP_SIZE)
            sums = tl.where(thread == step, total, sums)
        code = convert(tl.where(targets >= 0, sums + 0.0, 0.0), DTYPE)
        stored = in_image & (depth < DEPTHS) & (thread < UNROLL)
        tl.store(depth_gradient_ptr + pixel * DEPTHS + depth, code, stored)
        depth_offset += UNROLL
    for tile in tl.static_range(len(channels)):
        target_ptr = context_gradient_ptr + pixel * CHANNELS + channels[tile]
        tl.store(target_ptr, convert(totals[tile], DTYPE), in_image & (channels[tile] < CHANNELS))


def _to_channels_last(gradient: torch.Tensor) -> torch.Tensor:
    _, rows, columns, channels = gradient.shape
    if gradient.is_contiguous() or not gradient.permute(0, 3, 1, 2).is_contiguous():
        return gradient.contiguous()
    contiguous = gradient.new_empty(gradient.shape)
    copy_rows(gradient, contiguous, channels, source_plane=rows * columns)
    return contiguous


def backward(
    gradient: torch.Tensor,
    depth: torch.Tensor,
    context: torch.Tensor,
    spans: torch.Tensor,
    entries: torch.Tensor,
    spec: PoolSpec,
    depth_gradient: torch.Tensor,
    context_gradient: torch.Tensor,
) -> None:
    """`gradient` is [B, rows, columns, nZ * C] with any strides; the results are contiguous."""
    shape, channels, plans = spec.shape, context.shape[4], spans.shape[0]
    common_arguments = {
        "targets_ptr": fill(spans.new_empty((plans, shape.points)), -1),
        "pixels": shape.pixels,
        "DEPTHS": shape.depths,
        "HEIGHT": shape.height,
        "WIDTH": shape.width,
    }
    find_targets_kernel(
        (cdiv(shape.cells, _TARGET_CELLS), plans),
        2,
        spans_ptr=spans,
        entries_ptr=entries,
        plan_points=entries.shape[1],
        extent=shape[4:],
        DEPTH_BITS=shape.depth_bits,
        SWAP_XY=spec.swap_xy,
        CELLS=_TARGET_CELLS,
        **common_arguments,
    )
    main = 1 << (channels.bit_length() - 1)
    threads = max(main // _THREAD_CHANNELS, min(main, 4))
    warps = max(TUNING.pool_backward_warps, threads // 32)
    block = 32 * warps // threads
    pool_gradients_kernel(
        (cdiv(shape.pixels, block), gradient.shape[0]),
        warps,
        TUNING.pool_backward_registers,
        depth_gradient_ptr=as_integers(depth_gradient),
        context_gradient_ptr=as_integers(context_gradient),
        gradient_ptr=as_integers(_to_channels_last(gradient)),
        cells=shape.cells,
        plans=plans,
        depth_ptr=as_integers(depth),
        depth_sample=depth.stride(0),
        depth_strides=get_strides(depth),
        context_ptr=as_integers(context),
        context_sample=context.stride(0),
        context_strides=get_strides(context),
        DTYPE=spec.dtype,
        CHANNELS=channels,
        MAIN=main,
        REST=max(next_power_of_two(channels - main), threads) if channels > main else 0,
        GROUP_SIZE=threads,
        VECTOR=16 // context.itemsize,
        PIXELS=block,
        UNROLL=min(threads, 4),
        **common_arguments,
    )
