"""The pool's inner loop: a group of GROUP_SIZE threads sums one cell's points in plan order.

Each thread accumulates a few channels in registers. In one *round* every thread of the group loads
one point's entry and depth, and warp shuffles then broadcast them in order. A block's groups take
the schedule's slots round-robin. The loop is software-pipelined: entries are loaded two rounds
ahead and depths one round ahead, also across the ends of cells.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpu_prep.triton_kernels.convert import convert, widen
from gpu_prep.triton_kernels.pixels import Strides, compute_pixel_offset, split_pixel
from gpu_prep.triton_kernels.pool_schedule import BEGIN, CELL, LENGTH, LONG_ROUND, ROUND
from gpu_prep.triton_kernels.thread_groups import broadcast_lane, get_group_and_lane, reduce_group


class PoolKernelArgs(NamedTuple):
    """What one thread block reads and writes."""

    schedule_ptr: tl.tensor
    entries_ptr: tl.tensor
    depth_ptr: tl.tensor
    strides: Strides
    rows_ptr: tl.tensor
    depth_zero: tl.tensor
    context_zero: tl.tensor
    bev_ptr: tl.tensor
    first_channel: tl.tensor
    quantizer: tl.tuple


class Cursor(NamedTuple):
    """Each thread group's position, held by each of its threads."""

    cell: tl.tensor
    begin: tl.tensor  # of its next round, in the entries
    remaining: tl.tensor  # points


@triton.jit
def _get_channel_offsets(
    PROGRAM: tl.constexpr, GROUP_SIZE: tl.constexpr, SHARE: tl.constexpr
) -> tl.tensor:
    return get_group_and_lane(PROGRAM, GROUP_SIZE)[1] * SHARE + tl.arange(0, SHARE)[None, :]


@triton.jit
def load_slot_word(
    args: PoolKernelArgs,
    slot: tl.tensor,
    stop: tl.tensor,
    WORD: tl.constexpr,
    OTHER: tl.constexpr = 0,
) -> tl.tensor:
    return tl.load(args.schedule_ptr + WORD + 4 * slot.to(tl.int64), slot < stop, other=OTHER)


@triton.jit
def _load_cursor(args: PoolKernelArgs, slot: tl.tensor, stop: tl.tensor) -> Cursor:
    cell = load_slot_word(args, slot, stop, CELL, -1)
    return Cursor(
        cell, load_slot_word(args, slot, stop, BEGIN), load_slot_word(args, slot, stop, LENGTH)
    )


@triton.jit
def _advance_round(
    args: PoolKernelArgs,
    current: Cursor,
    upcoming: Cursor,
    slot: tl.tensor,
    stop: tl.tensor,
    GROUP_SIZE: tl.constexpr,
) -> tuple:
    """Each thread's entry or -1; the cell that this round ends or -1; and the new cursors."""
    lane = get_group_and_lane(slot.shape[0], GROUP_SIZE)[1]
    entry = tl.load(args.entries_ptr + current.begin + lane, lane < current.remaining, other=-1)
    ends = current.remaining <= GROUP_SIZE
    slot += tl.where(ends, slot.shape[0] // GROUP_SIZE, 0)
    advanced = Cursor(
        tl.where(ends, upcoming.cell, current.cell),
        tl.where(ends, upcoming.begin, current.begin + GROUP_SIZE),
        tl.where(ends, upcoming.remaining, current.remaining - GROUP_SIZE),
    )
    return entry, tl.where(ends, current.cell, -1), advanced, _load_cursor(args, slot, stop), slot


@triton.jit
def _count_rounds(
    args: PoolKernelArgs,
    slot: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """The largest number of rounds of any thread group."""
    own_index = slot + get_group_and_lane(slot.shape[0], GROUP_SIZE)[1] * (
        slot.shape[0] // GROUP_SIZE
    )
    rounds = tl.zeros(own_index.shape, tl.int32)
    while start < stop:
        rounds += (load_slot_word(args, own_index, stop, LENGTH) + GROUP_SIZE - 1) // GROUP_SIZE
        own_index, start = own_index + slot.shape[0], start + slot.shape[0]
    max_rounds = tl.max(tl.max(reduce_group(rounds, GROUP_SIZE), 1), 0)
    # After a reduction over one warp, ptxas knows that a loop of this length does not diverge.
    return tl.max(max_rounds - tl.arange(0, 32), 0)


@triton.jit
def _load_weight(
    args: PoolKernelArgs,
    entry: tl.tensor,
    DEPTH_BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple:
    """Each entry's stored weight and its row of context; for an entry of -1, the zeros of row 0."""
    camera, row, column = split_pixel(entry >> DEPTH_BITS, HEIGHT, WIDTH)
    offset = compute_pixel_offset(camera, row, column, args.strides)
    offset += (entry & ((1 << DEPTH_BITS) - 1)) * args.strides.step
    weight = tl.load(args.depth_ptr + offset, entry >= 0, other=0)
    return weight, tl.where(entry >= 0, (camera * WIDTH + column) * HEIGHT + row + 1, 0)


@triton.jit
def _load_piece(
    piece_ptr: tl.tensor,
    row: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    SHARE: tl.constexpr,
    INPUT: tl.constexpr,
    ROW: tl.constexpr,
) -> tl.tensor:
    wide = row.to(tl.uint32).to(tl.int64)
    if INPUT == "bfloat16" and SHARE > 1:  # from an int32, it widens in one instruction a channel
        word_ptr = piece_ptr.to(tl.pointer_type(tl.int32)) + _get_channel_offsets(
            row.shape[0], GROUP_SIZE, SHARE // 2
        )
        words = tl.load(word_ptr + wide * (ROW // 2))
        values = tl.interleave(words << 16, words & -65536).to(tl.float32, bitcast=True)
    elif INPUT == "float32" and GROUP_SIZE == ROUND:  # narrower rows are faster unmasked
        bits = tl.load(
            piece_ptr + _get_channel_offsets(row.shape[0], GROUP_SIZE, SHARE) + wide * ROW,
            row > 0,
            other=0,
        )
        values = widen(bits, INPUT)
    else:
        values = widen(
            tl.load(piece_ptr + _get_channel_offsets(row.shape[0], GROUP_SIZE, SHARE) + wide * ROW),
            INPUT,
        )
    return values


@triton.jit
def _add_round(
    args: PoolKernelArgs,
    sums: tl.tuple,
    weight: tl.tensor,
    row: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    INPUT: tl.constexpr,
    ROW: tl.constexpr,
) -> tuple:
    """Each thread of a group holds one point's weight and row, and all add them in order."""
    for step in tl.static_range(GROUP_SIZE):
        factor, own_index, added = (
            broadcast_lane(weight, step, GROUP_SIZE),
            broadcast_lane(row, step, GROUP_SIZE),
            (),
        )
        for piece in tl.static_range(len(sums)):
            piece_ptr = args.rows_ptr + piece * (GROUP_SIZE * sums[0].shape[1])
            values = _load_piece(piece_ptr, own_index, GROUP_SIZE, sums[piece].shape[1], INPUT, ROW)
            if INPUT == "float16":  # its products are exact, so fusing changes nothing
                total = tl.fma(tl.broadcast_to(factor, values.shape), values, sums[piece])
            else:
                total = sums[piece] + factor * values
            added = added + (total,)
        sums = added
    return sums


@triton.jit
def create_zero_tiles(
    PROGRAM: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
    LAST_PIECE: tl.constexpr,
    TYPE: tl.constexpr,
) -> tuple:
    """A tile for each piece of the channels, with at least one for each thread."""
    tiles = ()
    for _ in tl.static_range(PIECES - 1):
        tiles = tiles + (tl.zeros([PROGRAM, PIECE // GROUP_SIZE], TYPE),)
    return tiles + (tl.zeros([PROGRAM, (LAST_PIECE + GROUP_SIZE - 1) // GROUP_SIZE], TYPE),)


@triton.jit
def store_cells(
    args: PoolKernelArgs,
    cell: tl.tensor,
    sums: tl.tuple,
    offset: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    DTYPE: tl.constexpr,
    DIVIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """Store each cell that is not -1. Integer sums are less their `offset`."""
    for piece in tl.static_range(len(sums)):
        total = sums[piece] - offset if sums[piece].dtype.is_int() else sums[piece]
        code = convert(total, DTYPE, args.quantizer, DIVIDE, ROUNDING)
        channel = args.first_channel + piece * (GROUP_SIZE * sums[0].shape[1])
        channel += _get_channel_offsets(total.shape[0], GROUP_SIZE, total.shape[1])
        tl.store(args.bev_ptr + cell * CHANNELS + channel, code, (cell >= 0) & (channel < CHANNELS))


@triton.jit
def sum_cells(
    args: PoolKernelArgs,
    start: tl.tensor,
    stop: tl.tensor,
    PROGRAM: tl.constexpr,  # threads
    GROUP_SIZE: tl.constexpr,
    DEPTH_BITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUT: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
    LAST_PIECE: tl.constexpr,
    DTYPE: tl.constexpr,
    DIVIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """Sum and store the cells of the slots from `start` to `stop`."""
    WIDE: tl.constexpr = INPUT == "int8" and GROUP_SIZE == LONG_ROUND  # an int32 might wrap
    SUM: tl.constexpr = tl.int64 if WIDE else tl.int32 if INPUT == "int8" else tl.float32
    GROUP_COUNT: tl.constexpr = PROGRAM // GROUP_SIZE
    slot = start + get_group_and_lane(PROGRAM, GROUP_SIZE)[0]
    current, upcoming = _load_cursor(args, slot, stop), _load_cursor(args, slot + GROUP_COUNT, stop)
    rounds = _count_rounds(args, slot, start, stop, GROUP_SIZE)
    entry, ended, current, upcoming, slot = _advance_round(
        args, current, upcoming, slot + GROUP_COUNT, stop, GROUP_SIZE
    )
    next_weight, next_row = _load_weight(args, entry, DEPTH_BITS, HEIGHT, WIDTH)
    entry, next_ended, current, upcoming, slot = _advance_round(
        args, current, upcoming, slot, stop, GROUP_SIZE
    )
    sums, weights = (
        create_zero_tiles(PROGRAM, GROUP_SIZE, PIECE, PIECES, LAST_PIECE, SUM),
        tl.zeros(slot.shape, SUM),
    )
    while rounds > 0:
        weight, row, cell, ended = widen(next_weight, INPUT), next_row, ended, next_ended
        next_weight, next_row = _load_weight(args, entry, DEPTH_BITS, HEIGHT, WIDTH)
        entry, next_ended, current, upcoming, slot = _advance_round(
            args, current, upcoming, slot, stop, GROUP_SIZE
        )
        if INPUT == "int8":
            weight = tl.where(row > 0, weight - args.depth_zero, 0)
            weights += weight
        if WIDE:
            zeros = create_zero_tiles(PROGRAM, GROUP_SIZE, PIECE, PIECES, LAST_PIECE, tl.int32)
            parts, added = _add_round(args, zeros, weight, row, GROUP_SIZE, INPUT, ROW), ()
            for piece in tl.static_range(PIECES):
                added = added + (sums[piece] + parts[piece],)
            sums = added
        else:
            sums = _add_round(args, sums, weight, row, GROUP_SIZE, INPUT, ROW)
        offset = reduce_group(weights, GROUP_SIZE) * args.context_zero
        store_cells(args, cell, sums, offset, GROUP_SIZE, CHANNELS, DTYPE, DIVIDE, ROUNDING)
        cleared = ()
        for piece in tl.static_range(PIECES):
            cleared = cleared + (tl.where(cell >= 0, 0, sums[piece]),)
        sums, weights, rounds = cleared, tl.where(cell >= 0, 0, weights), rounds - 1
        tl.debug_barrier()  # synchronized warps share their context in the L1 cache
