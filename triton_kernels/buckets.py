"""The second step of grouping: one thread block gathers one bucket's runs from every chunk.

`sort_bucket` sorts the runs by cell, stably, so a cell's runs stay in input order. Up to 1,024
runs are sorted in registers by a bitonic network, and more by a radix sort that alternates between
two planes of global memory. The op then loads them a tile at a time with `read_runs`, and
`store_run_indices` deduplicates the cells by a prefix sum of their boundaries.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpu_prep.triton_kernels.bitonic import sort
from gpu_prep.triton_kernels.chunks import WORD_KEY_BITS, hash_high_bits
from gpu_prep.triton_kernels.workspace import (
    BUCKET_SPAN,
    CHUNK,
    LISTED_KEY,
    RUN_INDEX,
    RUN_KEY,
    RUN_LIST,
    RUN_SPAN,
    SCAN,
    WorkspaceLayout,
    get_int64_plane,
    get_key_plane,
    get_plane,
)

TILE = tl.constexpr(256)


class Bucket(NamedTuple):
    runs_ptr: tl.tensor
    keys_ptr: tl.tensor
    runs: tl.tensor
    first_index: tl.tensor  # in the grouped order, which counts through the whole workspace


class Runs(NamedTuple):
    """A tile of a bucket's sorted runs."""

    mask: tl.tensor
    run: tl.tensor  # `chunk * CHUNK +` its number there
    key: tl.tensor
    opens: tl.tensor  # it is its cell's first run
    closes: tl.tensor
    start: tl.tensor  # in the sorted chunk
    length: tl.tensor
    first_point: tl.tensor  # `chunk * CHUNK +` its position there


@triton.jit
def _list_runs(
    spans_ptr: tl.tensor, list_ptr: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tuple:
    """List this bucket's runs in chunk order. Returns their number, and its first index.

    A bucket has no more runs or cells than points, so its points' indices also serve for those.
    """
    chunk = first + tl.arange(0, SCAN)
    span = tl.load(spans_ptr + chunk * (CHUNK // 2), chunk < end, other=0)
    before = span.to(tl.int32) >> 16
    next_chunk = first + SCAN
    while next_chunk < end:
        far_chunk = next_chunk + tl.arange(0, SCAN)
        before += (
            tl.load(spans_ptr + far_chunk * (CHUNK // 2), far_chunk < end, other=0).to(tl.int32)
            >> 16
        )
        next_chunk += SCAN
    first_index = first * CHUNK + tl.sum(before, 0)

    runs = tl.full([], 0, tl.int32)
    while first < end:
        start = span.to(tl.int32) & 0xFFFF
        length = ((span >> 32).to(tl.int32) & 0xFFFF) - start
        run = (first + tl.arange(0, SCAN)) * CHUNK + start
        first += SCAN
        chunk = first + tl.arange(0, SCAN)
        span = tl.load(spans_ptr + chunk * (CHUNK // 2), chunk < end, other=0)
        target_ptr = list_ptr + (first_index + runs + tl.cumsum(length, 0) - length)
        runs += tl.sum(length, 0)
        longest = tl.max(length, 0)
        while longest > 0:
            for step in tl.static_range(4):
                tl.store(target_ptr + step, run + step, step < length)
            target_ptr, run, length, longest = target_ptr + 4, run + 4, length - 4, longest - 4
    return runs, first_index


@triton.jit
def _sort_in_registers(
    source_ptr: tl.tensor,
    target: Bucket,
    run_key_ptr: tl.tensor,
    bit: tl.tensor,
    layout: WorkspaceLayout,
    BITS: tl.constexpr,
) -> None:
    """A stable sort of up to 2**BITS runs by WORD_KEY_BITS of their keys."""
    index = tl.arange(0, 1 << BITS)
    mask = index < target.runs
    key = tl.load(run_key_ptr + tl.load(source_ptr + index, mask, other=0), mask, other=-1)
    word = sort((((key >> bit).to(tl.int32) & 0x1FFFFF) << 10) | index, BITS)
    run = tl.load(source_ptr + (word & 1023), mask, other=0)
    tl.store(target.runs_ptr + index, run, mask)
    is_whole_key = layout.key_bits <= WORD_KEY_BITS
    key = tl.load(run_key_ptr + run, index < tl.where(is_whole_key, 0, target.runs), other=0)
    tl.store(target.keys_ptr + index, tl.where(is_whole_key, word >> 10, key), mask)


@triton.jit
def _load_radix_tile(
    source_ptr: tl.tensor,
    offset: tl.tensor,
    runs: tl.tensor,
    run_key_ptr: tl.tensor,
    bit: tl.tensor,
) -> tuple:
    """A tile's runs, keys and 2-bit digits, with a 1 in each digit's 16-bit field of an int64."""
    index = offset + tl.arange(0, 2 * TILE)
    mask = index < runs
    run = tl.load(source_ptr + index, mask, other=0)
    key = tl.load(run_key_ptr + run, mask, other=0)
    digit = (key >> bit).to(tl.int32) & 3
    return mask, run, key, digit, mask.to(tl.int64) << (digit * 16).to(tl.int64)


@triton.jit
def _extract_counter(counters: tl.tensor, digit: tl.tensor) -> tl.tensor:
    return (counters >> (digit * 16)).to(tl.int32) & 0xFFFF


@triton.jit
def _sort_by_digit(
    source_ptr: tl.tensor, target: Bucket, run_key_ptr: tl.tensor, bit: tl.tensor
) -> None:
    """A stable sort by two bits, for a bucket that does not fit in registers."""
    next0 = tl.full([], 0, tl.int32)  # where the next run with each digit goes
    next1, next2, next3, offset = next0, next0, next0, next0
    while offset < target.runs:
        totals = tl.sum(_load_radix_tile(source_ptr, offset, target.runs, run_key_ptr, bit)[4], 0)
        next1 += _extract_counter(totals, 0)
        next2 += _extract_counter(totals, 0) + _extract_counter(totals, 1)
        next3 += (
            _extract_counter(totals, 0) + _extract_counter(totals, 1) + _extract_counter(totals, 2)
        )
        offset += 2 * TILE
    offset = next0
    while offset < target.runs:
        mask, run, key, digit, ones = _load_radix_tile(
            source_ptr, offset, target.runs, run_key_ptr, bit
        )
        index = _extract_counter(tl.cumsum(ones, 0) - ones, digit) + tl.where(
            digit < 2, tl.where(digit == 0, next0, next1), tl.where(digit == 2, next2, next3)
        )
        tl.store(target.runs_ptr + index, run, mask)
        tl.store(target.keys_ptr + index, key, mask)
        totals = tl.sum(ones, 0)
        next0 += _extract_counter(totals, 0)
        next1 += _extract_counter(totals, 1)
        next2 += _extract_counter(totals, 2)
        next3 += _extract_counter(totals, 3)
        offset += 2 * TILE


@triton.jit
def _sort_runs(
    bucket: Bucket, run_key_ptr: tl.tensor, layout: WorkspaceLayout, BITS: tl.constexpr
) -> tl.tensor:
    """Sort in registers, or by radix if BITS is 0. Returns the offset of the sorted list."""
    buffer_offset = tl.full([], 0, tl.int32)
    bit = buffer_offset
    while bit < layout.key_bits:
        source_ptr = bucket.runs_ptr + buffer_offset
        buffer_offset = layout.chunks * CHUNK - buffer_offset
        target = Bucket(
            bucket.runs_ptr + buffer_offset, bucket.keys_ptr, bucket.runs, bucket.first_index
        )
        if BITS == 0:
            _sort_by_digit(source_ptr, target, run_key_ptr, bit)
        else:
            _sort_in_registers(source_ptr, target, run_key_ptr, bit, layout, BITS)
        bit += 2 if BITS == 0 else WORD_KEY_BITS
        tl.debug_barrier()
    return buffer_offset


@triton.jit
def sort_bucket(
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
    first: tl.tensor,
    end: tl.tensor,
    WIDE: tl.constexpr,
) -> Bucket:
    """The bucket `program_id(0)` of the cloud that has the chunks from `first` to `end`."""
    spans_ptr = get_int64_plane(scratch_ptr, layout, BUCKET_SPAN) + tl.program_id(0)
    list_ptr = get_plane(scratch_ptr, layout, RUN_LIST)
    runs, first_index = _list_runs(spans_ptr, list_ptr, first, end)
    run_key_ptr = get_key_plane(scratch_ptr, layout, RUN_KEY, WIDE)
    keys_ptr = get_key_plane(scratch_ptr, layout, LISTED_KEY, WIDE) + first_index
    bucket = Bucket(list_ptr + first_index, keys_ptr, runs, first_index)
    buffer_offset = tl.full([], 0, tl.int32)
    tl.debug_barrier()
    if runs > 1024:
        buffer_offset = _sort_runs(bucket, run_key_ptr, layout, 0)
    elif runs > 512:
        buffer_offset = _sort_runs(bucket, run_key_ptr, layout, 10)
    elif runs > 256:
        buffer_offset = _sort_runs(bucket, run_key_ptr, layout, 9)
    elif runs > 0:
        buffer_offset = _sort_runs(bucket, run_key_ptr, layout, 8)
    return Bucket(bucket.runs_ptr + buffer_offset, keys_ptr, runs, first_index)


@triton.jit
def read_runs(
    bucket: Bucket, offset: tl.tensor, scratch_ptr: tl.tensor, layout: WorkspaceLayout
) -> Runs:
    """The TILE runs after the first `offset`."""
    index = offset + tl.arange(0, TILE)
    mask = index < bucket.runs
    run = tl.load(bucket.runs_ptr + index, mask, other=0)
    high = tl.load(bucket.keys_ptr + index, mask, other=-1)
    previous = tl.load(bucket.keys_ptr + index - 1, mask & (index > 0), other=-1)
    next_key = tl.load(bucket.keys_ptr + index + 1, index + 1 < bucket.runs, other=-1)
    low = (tl.program_id(0) - hash_high_bits(high, layout)) & ((1 << layout.bucket_bits) - 1)
    span = tl.load(get_int64_plane(scratch_ptr, layout, RUN_SPAN) + run, mask, other=0)
    run_start = span.to(tl.int32)
    length = (span >> 32).to(tl.int32) - (run_start >> 10)
    key, first_point = (high << layout.bucket_bits) | low, (run & -1024) | (run_start & 1023)
    return Runs(
        mask, run, key, high != previous, high != next_key, run_start >> 10, length, first_point
    )


@triton.jit
def store_run_indices(
    runs: Runs,
    next_index: tl.tensor,
    next_cell: tl.tensor,
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
) -> tuple:
    """Prefix sums of the lengths give each run its index, and of the cell boundaries its cell.

    Both are recorded for `locate_points`. Returns them, and the next tile's first ones.
    """
    packed = (runs.length << 9) | runs.opens.to(tl.int32)
    prefix_sums, total = tl.cumsum(packed, 0), tl.sum(packed, 0)
    grouped_index, cell = (
        next_index + (prefix_sums >> 9) - runs.length,
        next_cell + (prefix_sums & 511) - 1,
    )
    pair = (cell.to(tl.int64) << 32) | (grouped_index - runs.start).to(tl.uint32).to(tl.int64)
    tl.store(get_int64_plane(scratch_ptr, layout, RUN_INDEX) + runs.run, pair, runs.mask)
    return grouped_index, cell, next_index + (total >> 9), next_cell + (total & 511)
