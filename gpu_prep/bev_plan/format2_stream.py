"""The kernel that writes one worker's stream of format 2.

A *window* is a tile's points from one image column, within a *slab* of as many depths as one chunk
can address. Windows are numbered `column * slabs + slab`, and a cell's points rise in that number.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64, types

from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type

# The fields of a window. LAST is its greatest depth, or -1 if the tile has no point in it.
# ORIGIN is where depth 0 of its first row would lie in the chunk.
FIRST, LAST, ORIGIN, SLOT = range(4)


@helper
def _locate_entry(
    entry: int, pixels: Any, depth_slabs: Any, depth_bits: int
) -> tuple[int, int, int]:
    """Return an entry's window, depth and row."""
    pixel, depth = entry >> depth_bits, entry & ((1 << depth_bits) - 1)
    return pixels[pixel, 0] + depth_slabs[depth], depth, pixels[pixel, 1]


@helper
def _load_columns(
    chunk: Any, slabs: int, cache: Any, clock: int, windows: Any, words: Any, position: int
) -> int:
    """Give each window a slot, replacing the least recently used. Returns where the loads end.

    `cache` holds each slot's column and when it was last used; `clock` is later than all those.
    """
    for loading in range(2):
        for window in chunk:
            column, slot, clock = window // slabs, 0, clock + 1
            while slot < cache.shape[1] and cache[0, slot] != column:
                slot += 1
            if slot < cache.shape[1] and not loading:
                cache[1, slot] = clock
            elif slot == cache.shape[1] and loading:
                slot = 0
                for other in range(cache.shape[1]):
                    slot = other if cache[1, other] < cache[1, slot] else slot
                cache[0, slot], cache[1, slot] = column, clock
                words[position], position = slot | column << 8, position + 1
            windows[window, SLOT] = slot
    return position


@functools.cache
def get_stream_kernel() -> Callable[..., Any]:
    table, vector = make_input_type("int32", 2), make_input_type("int32")

    @kernel(
        *(table, vector, table, vector, types.UniTuple(int64, 10), int64, int64),
        *(make_output_type("int32", 2), make_output_type("uint32"), int64),
    )
    def write_stream(
        spans: Any,
        entries: Any,
        pixels: Any,
        depth_slabs: Any,
        sizes: Any,
        first_tile: int,
        end_tile: int,
        windows: Any,
        words: Any,
        position: int,
    ) -> int:
        """Write one worker's tiles from word `position`, and return the end position."""
        nx, ny, nz, height, depth_bits, slabs, tile_h, tile_w, slots, window_space = sizes
        tile_columns, cache = (ny + tile_w - 1) // tile_w, np.full((2, slots), -1, np.int64)
        pending = np.full((tile_h * tile_w * nz, 2), 0, np.int64)  # each cell's unwritten span
        used, clock = np.empty(len(windows), np.int64), 0
        for tile in range(first_tile, end_tile):
            lowest, highest = len(windows), -1
            for local in range(len(pending)):
                x = tile // tile_columns * tile_h + local // nz // tile_w
                y = tile % tile_columns * tile_w + local // nz % tile_w
                cell, inside = (x * ny + y) * nz + local % nz, x < nx and y < ny
                pending[local, 0] = spans[cell, 0] if inside else 0
                pending[local, 1] = spans[cell, 1] if inside else 0
                for point in range(pending[local, 0], pending[local, 1]):
                    window, depth, _ = _locate_entry(
                        entries[point], pixels, depth_slabs, depth_bits
                    )
                    if windows[window, LAST] < 0 or depth < windows[window, FIRST]:
                        windows[window, FIRST] = depth
                    windows[window, LAST] = max(windows[window, LAST], depth)
                    lowest, highest = min(lowest, window), max(highest, window)
            count = 0
            for window in range(lowest, highest + 1):
                used[count] = window
                count += windows[window, LAST] >= 0

            tile_start, position, begin = position, position + 2, 0
            words[tile_start], words[tile_start + 1] = (
                tile // tile_columns | tile % tile_columns << 16,
                0,
            )
            while begin < count:
                end, space = begin, 0
                while end < min(count, begin + slots):
                    first = windows[used[end], FIRST]
                    size = height * (windows[used[end], LAST] - first + 1)
                    if space + size > window_space:
                        break
                    windows[used[end], ORIGIN] = space - first
                    end, space = end + 1, space + size
                chunk, chunk_start, begin = used[begin:end], position, end
                position = _load_columns(chunk, slabs, cache, clock, windows, words, position + 3)
                words[chunk_start], clock = (
                    (position - chunk_start - 3) | len(chunk) << 16,
                    clock + 2 * slots,
                )
                for window in chunk:
                    first, last = windows[window, FIRST], windows[window, LAST]
                    words[position] = windows[window, SLOT] | first << 8 | (last - first + 1) << 20
                    position += 1

                runs, runs_start, final = 0, position, used[end - 1]
                for local in range(len(pending)):
                    point, length = pending[local, 0], 0
                    while point < pending[local, 1]:
                        window, depth, row = _locate_entry(
                            entries[point], pixels, depth_slabs, depth_bits
                        )
                        if window > final:
                            break
                        depths = windows[window, LAST] - windows[window, FIRST] + 1
                        offset = windows[window, ORIGIN] + row * depths + depth
                        point, length = point + 1, length + 1
                        words[position + length] = (
                            offset | (windows[window, SLOT] * height + row) << 14
                        )
                    if length:
                        words[position], pending[local, 0] = local | length << 10, point
                        position, runs = position + 1 + length, runs + 1
                words[chunk_start + 1], words[chunk_start + 2] = runs, position - runs_start - runs
                words[tile_start + 1] += 1
            for window in used[:count]:
                windows[window, LAST] = -1
        return position

    return write_stream
