"""Each point's cell: as a key of bit fields z, y, x, and as an id in order of first appearance."""

import bisect
import functools
from typing import Any

import numpy as np
from numba import int32, int64, uint64

from gpu_prep.core.specs import BOUNDS, Axis
from gpu_prep.cpu.jit import helper
from gpu_prep.cpu.simd.intrinsics import LANES, do_not_unroll, fill_line, prefetch

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_INFINITY_BITS = 0x7F800000


@functools.lru_cache(maxsize=64)
def make_geometry_table(axes: tuple[Axis, ...], bounds: int) -> np.ndarray:
    """The float32 [3,5] table for `list_cells`, flattened.

    An axis has the least and the greatest coordinate in range, `lo`, `size`, and the shift of its
    cell in a key. The z size is 0 if the z cell is always 0.
    """
    table, shift = [], 0
    for name, axis in zip("xyz", axes, strict=True):
        minimum, maximum = _find_range(axis, BOUNDS[bounds], name == "z")
        size = 0 if name == "z" and axis.cells == 1 else axis.size
        table.append((minimum, maximum, axis.lo, size, shift))
        shift += (int(axis.cells) - 1).bit_length()
    return np.array(table, np.float32).ravel()


def _find_range(axis: Axis, bounds: str, is_z: bool) -> tuple[np.float32, np.float32]:
    """The cell is monotonic in the coordinate, so bisection finds the exact interval in range."""
    ordinals = range(1 - _INFINITY_BITS, _INFINITY_BITS)  # of the finite float32, ascending
    lo, hi, size, cells = map(np.float32, axis)

    def decode_ordinal(ordinal: int) -> np.float32:
        return np.uint32(abs(ordinal) | (ordinal < 0) << 31).view(np.float32)

    def compare_with_range(ordinal: int) -> int:
        value = decode_ordinal(ordinal)
        if bounds == "open" and not lo < value < hi:
            return -1 if value <= lo else 1
        quotient = 0 if is_z and bounds != "cell" else (value - lo) / size
        return -1 if quotient < 0 else int(quotient >= cells)

    with np.errstate(all="ignore"):
        first = bisect.bisect_left(ordinals, 0, key=compare_with_range)
        end = bisect.bisect_right(ordinals, 0, key=compare_with_range)
    return decode_ordinal(ordinals.start + first), decode_ordinal(ordinals.start + end - 1)


@helper
def _get_bit_length(value: int) -> int:
    bits = 0
    while value >> bits:
        bits += 1
    return bits


@helper
def get_key_shifts(grid: Any) -> Any:
    """The shifts of y and z in a key."""
    y_shift = _get_bit_length(grid[0] - 1)
    return uint64(y_shift), uint64(y_shift + _get_bit_length(grid[1] - 1))


@helper
def decode_key(key: Any, shifts: Any) -> Any:
    """The cell's x, y and z."""
    y_shift, z_shift = shifts
    one = uint64(1)
    x, y = key & ((one << y_shift) - one), (key & ((one << z_shift) - one)) >> y_shift
    return int32(x), int32(y), int32(key >> z_shift)


@helper
def look_up_direct(keys: Any, count: int, ids: Any, state: Any, insert: bool, fill: Any) -> int:
    """Write the ids of `keys[:count]`, and return the new number of ids in use.

    `state` is a table of ids by key, with all bits set for none, and the number of ids in use.
    Without `insert`, all new cells share the next id. Whether a cell is new is unpredictable, so
    nothing branches on it. Iteration i also runs `fill_line(fill, i)`.
    """
    table, id_count, shift = state[0], uint64(state[1]), uint64(32 - insert)
    for i in range(count):
        do_not_unroll()
        fill_line(fill, i)
        prefetch(table, keys[i + 2 * LANES])
        key = keys[i]
        entry = uint64(table[key])
        ids[i] = table[key] = entry if entry < id_count else id_count
        id_count += entry >> shift
    return int64(id_count)


@helper
def look_up_hashed(keys: Any, count: int, ids: Any, state: Any, insert: bool, fill: Any) -> int:
    """`look_up_direct` with linear probing. The third item of `state` holds each id's key.

    Only a collision branches: a new cell finds its own key as a sentinel at `id_keys[id_count]`.
    """
    table, id_count, id_keys = state[0], uint64(state[1]), state[2]
    shift = uint64(64 - _get_bit_length(len(table) - 1))
    for i in range(count):
        mixed = keys[i] * GOLDEN_RATIO
        ids[i] = ((mixed ^ (mixed >> uint64(32))) * GOLDEN_RATIO) >> shift
    for i in range(count):
        do_not_unroll()
        fill_line(fill, i)
        prefetch(table, ids[i + LANES])
        key, bucket = keys[i], uint64(ids[i])
        id_keys[id_count] = key
        entry = uint64(table[bucket])
        while id_keys[min(entry, id_count)] != key:
            bucket = (bucket + uint64(1)) & uint64(len(table) - 1)
            entry = uint64(table[bucket])
        ids[i] = cell_id = min(entry, id_count)
        if insert:
            table[bucket] = cell_id
            id_count += entry >> uint64(31)
    return int64(id_count)
