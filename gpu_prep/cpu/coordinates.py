"""Grouping points by given integer coordinates, in ascending order.

A point's key is its coordinates as bit fields. Where the keys are few, as for pillars, each has a
bit in a bitmap, and a voxel's index is the rank of its bit. Otherwise the keys are radix-sorted.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int32, int64, types, uint32, uint64
from numba.extending import intrinsic

from gpu_prep.core import memory
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import allocate_local_array, do_not_unroll, fill_bytes

DIGIT_BITS = 11  # at most, so that the write cursors of all digits stay in the cache
WORD_BITS = 6  # a word of the bitmap holds 2**6 keys
MAX_BITMAP_BITS = 24  # a larger bitmap would not fit the cache

_TABLE_TYPES = *[make_output_type("int32")] * 2, *[make_output_type("int32", 2)] * 2


def group(coordinates: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """For int32 [N,K]: the tables of `DynamicVoxels`, and each voxel's row.

    Rows with a negative entry are skipped. None if a key and an index would take more than 63 bits.
    """
    (point_count, fields), rows = coordinates.shape, coordinates.ravel()
    used_bits = np.empty(fields, np.int32)
    _get_bits_kernel(fields)(rows, used_bits)
    widths = [bits.bit_length() for bits in used_bits.tolist()]
    key_bits, index_bits = sum(widths), point_count.bit_length()
    if key_bits + index_bits > 63:
        return None
    shifts = tuple(sum(widths[f + 1 :]) for f in range(fields))
    point_voxel = memory.empty((point_count,), np.int32)
    order = memory.empty((point_count,), np.int32)
    spans = memory.empty((point_count + 1, 2), np.int32)
    voxel_rows = memory.empty((point_count, fields), np.int32)
    tables = point_voxel, order, spans, voxel_rows
    if key_bits <= min(index_bits + WORD_BITS - 1, MAX_BITMAP_BITS):
        bitmap = memory.empty(((1 << key_bits >> WORD_BITS) + 1, 2), np.uint64)
        slots = memory.empty((point_count,), np.int32)
        voxel_count = _get_bitmap_kernel(fields)(rows, shifts, bitmap, slots, *tables)
    else:
        words = memory.empty((2, point_count + 1), np.uint64)
        voxel_count = _get_sort_kernel(fields)(rows, shifts, key_bits, index_bits, words, *tables)
    return point_voxel, order, spans[:voxel_count], voxel_rows[:voxel_count]


@intrinsic
def _count_bits(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.uint64(types.uint64), generate


@functools.cache
def _get_bits_kernel(fields: int) -> Callable[..., Any]:
    width = 16 * fields

    @kernel(make_input_type("int32"), make_output_type("int32"), variant=(fields,))
    def find_used_bits(rows: Any, used_bits: Any) -> None:
        lanes, vector_end = allocate_local_array(width, int32), len(rows) - len(rows) % width
        fill_bytes(lanes, 0, width, 0)
        fill_bytes(used_bits, 0, fields, 0)
        for start in range(0, vector_end, width):
            do_not_unroll()
            for i in range(width):
                lanes[i] |= max(rows[uint64(start + i)], int32(0))
        for i in range(vector_end, len(rows)):
            lanes[i - vector_end] |= max(rows[i], int32(0))
        for i in range(width):
            used_bits[i % fields] |= lanes[i]

    return find_used_bits


@functools.cache
def _get_bitmap_kernel(fields: int) -> Callable[..., Any]:
    @kernel(
        *(make_input_type("int32"), types.UniTuple(types.int64, fields)),
        *(make_output_type("uint64", 2), make_output_type("int32"), *_TABLE_TYPES),
        variant=(fields,),
    )
    def rank_rows(
        rows: Any,
        shifts: Any,
        bitmap: Any,
        slots: Any,
        point_voxel: Any,
        order: Any,
        spans: Any,
        voxel_rows: Any,
    ) -> int:
        """A row of `bitmap` is 64 keys' bits, and the number of voxels before them."""
        point_count, one = len(order), uint64(1)
        for i in range(point_count):
            packed, signs = uint32(0), int32(0)
            for f in range(fields):
                packed = uint32(packed | uint32(rows[i * fields + f]) << uint32(shifts[f]))
                signs = int32(signs | rows[i * fields + f])
            point_voxel[i] = packed if signs >= 0 else uint32(-1)
        fill_bytes(bitmap, 0, bitmap.size, 0)
        for i in range(point_count):
            key = point_voxel[i]
            if key >= 0:
                bitmap[uint64(key >> WORD_BITS), 0] |= one << uint64(key & 63)
        voxel_count = uint64(0)
        for w in range(len(bitmap)):
            bitmap[w, 1] = voxel_count
            word = bitmap[w, 0]
            while word:
                remainder = w << WORD_BITS | int64(_count_bits(~word & (word - one)))
                for f in range(fields):
                    voxel_rows[voxel_count, f] = remainder >> shifts[f]
                    remainder &= (1 << shifts[f]) - 1
                word &= word - one
                voxel_count += one
        fill_bytes(spans, 0, 2 * int64(voxel_count), 0)
        for i in range(point_count):
            key = point_voxel[i]
            if key >= 0:
                row, below = uint64(key >> WORD_BITS), (one << uint64(key & 63)) - one
                voxel = uint64(bitmap[row, 1] + _count_bits(bitmap[row, 0] & below))
                point_voxel[i], slots[i] = voxel, spans[voxel, 1]
                spans[voxel, 1] += 1
        kept_count = 0
        for v in range(int64(voxel_count)):
            spans[v, 0] = kept_count
            kept_count += spans[v, 1]
        fill_bytes(order, kept_count, point_count - kept_count, 0)
        for i in range(point_count):
            if point_voxel[i] >= 0:
                order[uint64(spans[uint64(point_voxel[i]), 0] + slots[i])] = i
        return int64(voxel_count)

    return rank_rows


@functools.cache
def _get_sort_kernel(fields: int) -> Callable[..., Any]:
    @kernel(
        *(make_input_type("int32"), types.UniTuple(types.int64, fields), types.int64, types.int64),
        *(make_output_type("uint64", 2), *_TABLE_TYPES),
        variant=(fields,),
    )
    def sort_rows(
        rows: Any,
        shifts: Any,
        key_bits: int,
        index_bits: int,
        words: Any,
        point_voxel: Any,
        order: Any,
        spans: Any,
        voxel_rows: Any,
    ) -> int:
        """A radix sort of words that each hold a point's key above its index."""
        point_count = len(order)
        source, target, kept_count = words[0], words[1], uint64(0)
        for i in range(point_count):
            word, signs = uint64(i), int32(0)
            for f in range(fields):
                word |= uint64(rows[i * fields + f]) << uint64(shifts[f] + index_bits)
                signs |= rows[i * fields + f]
            source[kept_count] = word
            kept_count += uint64(signs >= 0)
        passes = -(-key_bits // DIGIT_BITS)
        width = -(-key_bits // max(passes, 1))
        mask, cursors = uint64((1 << width) - 1), np.empty(1 << width, uint32)
        for pass_index in range(passes):
            shift, offset = uint64(index_bits + pass_index * width), uint32(0)
            cursors[:] = 0
            for i in range(kept_count):
                cursors[source[i] >> shift & mask] += uint32(1)
            for digit in range(len(cursors)):
                cursors[digit], offset = offset, uint32(offset + cursors[digit])
            for i in range(kept_count):
                digit = source[i] >> shift & mask
                target[cursors[digit]] = source[i]
                cursors[digit] += uint32(1)
            source, target = target, source

        fill_bytes(point_voxel, 0, point_count, -1)
        fill_bytes(order, kept_count, point_count - int64(kept_count), 0)
        voxel_count, previous, index_mask = uint64(0), uint64(-1), uint64((1 << index_bits) - 1)
        for i in range(kept_count):
            key, point = source[i] >> uint64(index_bits), source[i] & index_mask
            spans[voxel_count, 0] = i
            voxel_count += uint64(key != previous)
            order[i], point_voxel[point], previous = point, voxel_count - uint64(1), key
        spans[voxel_count, 0] = kept_count
        for voxel in range(int64(voxel_count)):
            spans[voxel, 1] = spans[voxel + 1, 0] - spans[voxel, 0]
            remainder = int64(source[uint64(spans[voxel, 0])]) >> index_bits
            for f in range(fields):
                voxel_rows[voxel, f] = remainder >> shifts[f]
                remainder &= (1 << shifts[f]) - 1
        return int64(voxel_count)

    return sort_rows
