"""Group items by cell, in input order, by sorting and prefix sums, with no atomics.

An op calls this from three kernels of its own:

1. One thread block per chunk computes the keys and calls `sort_chunk`. That packs hash bucket, key
   and position into one int32 per item, and sorts the 1,024 words in registers.
2. One block per bucket finds each run's index in the grouped order (see `buckets`).
3. One block per chunk calls `locate_points` and writes its results.

In the grouped order each cell's items are contiguous and ascending, and cells are in hash order.
"""

import triton
import triton.language as tl

from gpu_prep.triton_kernels.bitonic import sort
from gpu_prep.triton_kernels.workspace import (
    BUCKET_BITS,
    BUCKET_SPAN,
    CHUNK,
    POINT_KEY,
    RUN_INDEX,
    RUN_KEY,
    RUN_SPAN,
    SORTED_POINT,
    SORTED_WORD,
    WorkspaceLayout,
    get_int64_plane,
    get_key_plane,
    get_plane,
)

WORD_KEY_BITS = tl.constexpr(21)  # what fits in an int32 beside a position in a chunk


@triton.jit
def hash_high_bits(high: tl.tensor, layout: WorkspaceLayout) -> tl.tensor:
    """A key's bucket is its low bits plus this hash of the others, which identify a key in it."""
    if high.dtype == tl.int64:
        high = (high ^ (high >> 31) * 0x2545F491).to(tl.int32)
    return (high * -0x61C88647 >> (32 - BUCKET_BITS)) >> (-layout.bucket_bits + BUCKET_BITS)


@triton.jit
def count_flags(flags: tl.tensor) -> tl.tensor:
    """The inclusive prefix sum of a chunk's flags. A thread packs its eight into one int64."""
    shift = (8 * tl.arange(0, 8)[:, None]).to(tl.int64)
    packed = tl.sum(tl.reshape(flags, [8, 128]).to(tl.int64) << shift, 0)
    within = (tl.cumsum(packed, 0)[None, :] >> shift).to(tl.int32) & 255
    rows = (tl.sum(packed, 0) >> shift).to(tl.int32) & 255
    return tl.reshape(within + (tl.cumsum(rows, 0) - rows), [CHUNK])


@triton.jit
def sort_chunk(
    key: tl.tensor, valid: tl.tensor, scratch_ptr: tl.tensor, layout: WorkspaceLayout
) -> None:
    """Sort this program's chunk by cell, and record its runs and each bucket's range of them.

    Only as much of a key is sorted on as fits in an int32. Two cells that agree there split
    each other into more runs, which the second step merges again.
    """
    WIDE: tl.constexpr = key.dtype == tl.int64
    base, index = tl.program_id(0) * CHUNK, tl.arange(0, CHUNK)
    word_ptr = get_plane(scratch_ptr, layout, SORTED_WORD) + base
    point_ptr = get_plane(scratch_ptr, layout, SORTED_POINT) + base
    run_ptr = get_plane(scratch_ptr, layout, RUN_SPAN) + 2 * base
    key_ptr = get_key_plane(scratch_ptr, layout, POINT_KEY, WIDE) + base
    buckets, sorted_key_bits = 1 << layout.bucket_bits, -layout.bucket_bits + WORD_KEY_BITS

    high = key >> layout.bucket_bits
    bucket = (key.to(tl.int32) + hash_high_bits(high, layout)) & (buckets - 1)
    # The words of points with a cell are negative, so they come first.
    word = ((bucket - buckets) << sorted_key_bits) | (
        high.to(tl.int32) & ((1 << sorted_key_bits) - 1)
    )
    if layout.key_bits > sorted_key_bits:
        tl.store(key_ptr + index, high)
    tl.store(word_ptr + index, sort(tl.where(valid, word << 10, 0) | index, 10))
    tl.debug_barrier()

    bucket = tl.arange(0, 2**BUCKET_BITS)
    limit = tl.minimum(bucket + 1 - buckets, 0) << (sorted_key_bits + 10)
    points = tl.zeros(bucket.shape, tl.int32)  # a binary search for the points up to each bucket
    for step in tl.static_range(11):
        stride = (512 >> step) + step // 10
        points += tl.where(tl.load(word_ptr + points + (stride - 1)) < limit, stride, 0)

    word = tl.load(word_ptr + index)
    previous = tl.load(word_ptr + index - 1, index > 0, other=0)
    has_cell, is_run_start = word < 0, (word ^ previous) >> 10 != 0
    high = ((word >> 10) & ((1 << sorted_key_bits) - 1)).to(key.dtype)
    if layout.key_bits > sorted_key_bits:
        high = tl.load(key_ptr + (word & 1023), has_cell, other=0)
        is_run_start |= high != tl.load(
            key_ptr + (previous & 1023), has_cell & (is_run_start == 0), other=0
        )
    run = count_flags(is_run_start) - 1  # the first point with no cell ends the last run too
    tl.store(point_ptr + index, tl.where(has_cell, run << 10, -1024) | (word & 1023))
    tl.store(get_key_plane(scratch_ptr, layout, RUN_KEY, WIDE) + base + run, high, is_run_start)
    tl.store(run_ptr + 2 * run, (index << 10) | (word & 1023), is_run_start)
    tl.store(run_ptr + 2 * run - 1, index, is_run_start & (index > 0))
    tl.store(run_ptr + 2 * run + 1, CHUNK, has_cell & (index == CHUNK - 1))
    tl.debug_barrier()

    runs = (tl.load(point_ptr + points - 1, points > 0, other=-1) >> 10) + 1
    span_ptr = get_plane(scratch_ptr, layout, BUCKET_SPAN) + base
    totals = runs | (points << 16)
    tl.store(span_ptr + 2 * bucket + 1, totals, bucket < buckets)
    next_bucket = (bucket + 1) & (buckets - 1)
    tl.store(span_ptr + 2 * next_bucket, tl.where(next_bucket > 0, totals, 0), bucket < buckets)


@triton.jit
def locate_points(scratch_ptr: tl.tensor, layout: WorkspaceLayout) -> tuple:
    """This program's chunk in its sorted order: has a cell, position, grouped index, and cell."""
    base, index = tl.program_id(0) * CHUNK, tl.arange(0, CHUNK)
    entry = tl.load(get_plane(scratch_ptr, layout, SORTED_POINT) + base + index)
    valid = entry >= 0
    pair = tl.load(
        get_int64_plane(scratch_ptr, layout, RUN_INDEX) + base + (entry >> 10), valid, other=0
    )
    return valid, entry & 1023, pair.to(tl.int32) + index, (pair >> 32).to(tl.int32)
