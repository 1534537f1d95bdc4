"""Assigning each point its voxel and its slot.

Points are processed in blocks that stay in the L1 cache. Their cell keys are computed in vectors, a
table gives each key an id in order of first appearance, and a counter per id gives each point its
slot. The last two loops are bound by latency, so they also clear the features, one cache line per
iteration, with non-temporal stores.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import int64, types, uint32, uint64

from gpu_prep.core import memory
from gpu_prep.core.specs import VoxelSpec
from gpu_prep.cpu.cells import look_up_direct, look_up_hashed, make_geometry_table
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.compaction import compact
from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    LINE_BYTES,
    allocate_local_array,
    borrow,
    copy_items,
    do_not_unroll,
    fill_bytes,
    fill_line,
    finish_streaming,
    prefetch,
)
from gpu_prep.cpu.simd.keys import list_cells

BLOCK = 512  # points
PADDED_BLOCK = BLOCK + 2 * LANES  # with spare elements for `compact` and for prefetching
# A table indexed by key beats hashing while clearing it is cheap beside the work on the points.
DIRECT_CELLS_PER_POINT = 32
DIRECT_MAX_CELLS = 2**24
OVERFLOW_COUNT = 2**30  # the initial count of a cell past `max_voxels`, so that it keeps no point
MIN_STREAMED_BYTES = 2**22  # smaller features are cleared with ordinary stores, to stay in cache
MAX_CLEAR_AHEAD_LINES = 2**14
_NO_FEATURES = np.empty(0, np.uint8)


class Assignment(NamedTuple):
    """One cloud's voxels. The kept points are in input order."""

    points: np.ndarray  # float32 [N,F]
    kept: np.ndarray  # uint32 [K]: the index of each kept point
    voxels: np.ndarray  # uint32 [K]
    slots: np.ndarray  # uint32 [K]
    keys: np.ndarray  # uint64 [V]: each voxel's cell, as bit fields z, y, x
    sizes: np.ndarray  # uint32 [V]: each voxel's number of kept points


def can_copy_points(spec: VoxelSpec) -> bool:
    """Whether the features are plain copies of points, whose slots no later merge changes."""
    is_raw = spec.encoding.copies and spec.conversion.dtype == "float32" and spec.strides[2] == 1
    return is_raw and spec.overflow == "drop" and not (spec.flat or spec.dynamic)


def assign(
    points: np.ndarray, spec: VoxelSpec, dropped: np.ndarray, features: np.ndarray | None = None
) -> Assignment:
    """Assign one cloud, and fill in its four `dropped` counts.

    Flat `features` are filled with the encoding's zero: completely in a fixed layout, and at least
    up to the last voxel in a packed one. If `can_copy_points`, the kept points are then copied to
    their slots instead of being listed.
    """
    copy_points = features is not None and can_copy_points(spec)
    feature_bytes = _NO_FEATURES if features is None else features.view(np.uint8)
    point_count, merge = min(len(points), spec.max_points), spec.overflow != "drop"
    key_count = spec.grid[2] << ((spec.grid[0] - 1).bit_length() + (spec.grid[1] - 1).bit_length())
    hashed = key_count > min(DIRECT_CELLS_PER_POINT * point_count, DIRECT_MAX_CELLS)
    max_ids = (point_count if merge else min(point_count, spec.max_voxels + BLOCK)) + 1
    # A sparse hash table has fewer collisions, until it outgrows the cache.
    bucket_count = 1 << (max_ids * 3 // 2 + min(4 * max_ids, 2**19)).bit_length()
    table = memory.empty((bucket_count if hashed else key_count,), "u4")
    # Each allocation is noticeable on a small cloud, so one workspace is split up.
    list_length = 0 if copy_points else point_count + LANES
    workspace = memory.empty((3 * max_ids + 3 * list_length,), "u4")
    keys, sizes = workspace[: 2 * max_ids].view("u8"), workspace[2 * max_ids : 3 * max_ids]
    lists = workspace[3 * max_ids :].reshape(3, list_length)
    kept_count, voxel_count, needs_merge = _get_assign_kernel(spec.columns, hashed)(
        points,
        make_geometry_table(spec.axes, spec.bounds),
        (point_count, spec.max_voxels, spec.slots, spec.conversion.zero_point),
        (merge, spec.overflow == "merge-dsp", copy_points, spec.packed),
        *(table, keys, sizes, lists, feature_bytes, dropped),
    )
    if needs_merge:
        merged_count = _get_merge_kernel()(*lists[:, :kept_count], voxel_count - 1, spec.slots)
        dropped[3], kept_count = dropped[3] + kept_count - merged_count, merged_count
    kept_lists = lists[0, :kept_count], lists[1, :kept_count], lists[2, :kept_count]
    return Assignment(points, *kept_lists, keys[:voxel_count], sizes[:voxel_count])


@functools.cache
def _get_merge_kernel() -> Callable[..., Any]:
    @kernel(*[make_output_type("uint32")] * 3, types.int64, types.int64)
    def merge_overflow(kept: Any, voxels: Any, slots: Any, last: int, max_slots: int) -> int:
        """Give voxel `last` the first `max_slots` points of its own and of all later voxels."""
        merged_count = uint32(0)
        for k in range(len(kept)):
            voxel, slot = voxels[k], slots[k]
            merges = voxel >= uint32(last)
            voxels[k] = uint32(last) if merges else voxel
            slots[k] = merged_count if merges else slot
            merged_count += uint32(merges)
        lists = kept, voxels, slots
        return compact(slots, max_slots, len(kept), lists, lists, 0)

    return merge_overflow


@helper
def _clear_lines(data: Any, first: int, end: int, zero: int, stream: bool) -> int:
    """Clear the cache lines `first:end` of aligned bytes, and return the new end of that part."""
    if stream:
        for line in range(first, end):
            do_not_unroll()
            fill_line((int64(data.ctypes.data), end, zero), line)
    elif first < end:
        fill_bytes(data, first * LINE_BYTES, (end - first) * LINE_BYTES, zero)
    return max(first, end)


@functools.cache
def _get_assign_kernel(columns: int, hashed: bool) -> Callable[..., Any]:
    key_type, row_bytes = uint64 if hashed else uint32, 4 * columns

    @kernel(
        *(make_input_type("float32", 2), make_input_type("float32")),
        *(types.UniTuple(types.int64, 4), types.UniTuple(types.boolean, 4)),
        *(make_output_type("uint32"), make_output_type("uint64"), make_output_type("uint32")),
        *(make_output_type("uint32", 2), make_output_type("uint8"), make_output_type("int32")),
        variant=(columns, hashed),
    )
    def assign_points(
        points: Any,
        geometry: Any,
        settings: Any,
        flags: Any,
        table: Any,
        keys: Any,
        counts: Any,
        lists: Any,
        features: Any,
        dropped: Any,
    ) -> Any:
        """Returns the numbers of kept points and voxels, and whether a merge is still needed."""
        point_count, max_voxels, max_slots, zero = settings
        merge, key_from_last_point, copy_points, packed = flags
        table, keys, lists = borrow(table), borrow(keys), borrow(lists)
        indices, ids = (
            allocate_local_array(PADDED_BLOCK, uint32),
            allocate_local_array(PADDED_BLOCK, uint32),
        )
        slots, block_keys = (
            allocate_local_array(PADDED_BLOCK, uint32),
            allocate_local_array(PADDED_BLOCK, key_type),
        )
        block, kept_lists = (indices, ids, slots), (lists[0], lists[1], lists[2])
        fill_bytes(table, 0, len(table), -1)
        fill_bytes(counts, 0, len(counts), 0)
        for cell_id in range(len(counts) if merge else max_voxels, len(counts)):
            do_not_unroll()
            counts[uint64(cell_id)] = OVERFLOW_COUNT

        # The partial cache lines at both ends are cleared first, and the whole ones in order.
        head = min(-int64(features.ctypes.data) % LINE_BYTES, len(features))
        base, line_count = int64(features.ctypes.data) + head, (len(features) - head) // LINE_BYTES
        tail = head + line_count * LINE_BYTES
        # About half of the capacity of packed features is used.
        stream = len(features) >> packed >= MIN_STREAMED_BYTES
        fill_bytes(features, 0, head, zero)
        fill_bytes(features, tail, len(features) - tail, zero)
        lines = borrow(features)[head:tail]
        ahead = min(point_count // 16, MAX_CLEAR_AHEAD_LINES) if packed else line_count
        id_count = kept_count = in_range_count = cleared = needed = last_overflow = int64(0)
        for first in range(0, point_count, BLOCK):
            count = min(int64(BLOCK), point_count - first)
            count = list_cells(points, columns, first, count, geometry, block_keys, indices)
            insert, first_new_id = merge or id_count < max_voxels, id_count
            limit = min(needed + ahead, line_count) if stream else cleared
            fill = base + cleared * LINE_BYTES, min(limit - cleared, count), zero
            if hashed:
                state = table, id_count, keys
                id_count = look_up_hashed(block_keys, count, ids, state, insert, fill)
            else:
                id_count = look_up_direct(block_keys, count, ids, (table, id_count), insert, fill)
            cleared += fill[1]
            fill = base + cleared * LINE_BYTES, min(limit - cleared, count), zero
            for i in range(count):
                fill_line(fill, i)
                cell_id = ids[i]
                slots[i] = slot = counts[cell_id]
                counts[cell_id] = slot + uint32(1)
            cleared += fill[1]
            if not hashed:
                for i in range(compact(slots, 1, count, (block_keys,), (block_keys,), 0)):
                    keys[uint64(first_new_id + i)] = block_keys[i]
            for i in range(count if key_from_last_point and id_count > max_voxels else 0):
                do_not_unroll()
                last_overflow = int64(ids[i]) if ids[i] >= max_voxels else last_overflow
            in_range_count += count
            if not copy_points:
                kept_count = compact(slots, max_slots, count, block, kept_lists, kept_count)
                for i in range(0, count, LANES):
                    do_not_unroll()
                    for row in range(3):
                        prefetch(lists, row * lists.shape[1] + kept_count + i)
                continue

            # Voxels appear in order, so the cleared part only needs to stay ahead of them.
            needed = min(id_count, max_voxels) * max_slots * row_bytes // LINE_BYTES + 1
            cleared = _clear_lines(lines, cleared, min(needed, line_count), zero, stream)
            count = compact(slots, max_slots, count, block, block, 0)
            for i in range(count):
                slots[i] = uint32(ids[i] * uint32(max_slots)) + slots[i]
            for i in range(count):
                do_not_unroll()
                upcoming = slots[i + 2 * LANES] * row_bytes
                prefetch(features, upcoming)
                prefetch(features, upcoming + row_bytes - 1)
                copy_items(features, slots[i] * row_bytes, points, indices[i] * columns, row_bytes)
            kept_count += count
        _clear_lines(lines, cleared, int64(0) if packed else line_count, zero, stream)
        finish_streaming()

        voxel_count, overflow_count = min(id_count, max_voxels), 0
        for cell_id in range(voxel_count, min(id_count + 1, len(counts))):
            do_not_unroll()
            overflow_count += counts[uint64(cell_id)] & uint32(OVERFLOW_COUNT - 1)
        needs_merge = merge and id_count > voxel_count
        if needs_merge:
            # The last voxel takes the key of the last cell, or of the last point, that overflowed.
            keys[voxel_count - 1] = keys[last_overflow if key_from_last_point else id_count - 1]
            counts[voxel_count - 1], overflow_count = counts[voxel_count - 1] + overflow_count, 0
        for voxel in range(voxel_count):
            counts[voxel] = min(counts[voxel], uint32(max_slots))
        dropped[0], dropped[1] = len(points) - point_count, point_count - in_range_count
        dropped[2], dropped[3] = overflow_count, in_range_count - overflow_count - kept_count
        return kept_count, voxel_count, needs_merge

    return assign_points
