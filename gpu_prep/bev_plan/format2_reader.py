"""Reading format 2. The bytes are untrusted: every count is checked before it is used."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64, types

from gpu_prep.bev_plan.format2_writer import MAX_SLOTS, MAX_TILE_CELLS
from gpu_prep.bev_plan.header import HEADER_WORDS, CellLists, PlanError, read_header
from gpu_prep.core.specs import PlanShape
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type

_ERROR_MESSAGES = (
    "",
    "it is truncated",
    "a tile or cell lies outside the grid",
    "a load names a column that the frustum does not have",
    "a window uses an empty slot or depths that the frustum does not have",
    "a point lies outside its chunk's windows, or disagrees with its window",
    "its counts of points do not add up",
)
OK, TRUNCATED, OUTSIDE_GRID, BAD_LOAD, BAD_WINDOW, BAD_POINT, BAD_COUNT = range(
    len(_ERROR_MESSAGES)
)


def read(words: np.ndarray, shape: PlanShape, expected_count: int) -> tuple[CellLists, int]:
    """Return the plan, and the number of words that it uses."""
    return _read_workers(words, shape, expected_count)[:2]


def count_used_slots(data: bytes) -> int:
    """Return the number of cache slots that a plan's loads address."""
    words = np.frombuffer(data, "<u4")
    return _read_workers(words, *read_header(words)[1:])[2]


def _read_workers(
    words: np.ndarray, shape: PlanShape, expected_count: int
) -> tuple[CellLists, int, int]:
    workers, _, tile_h, tile_w = words[11:15].tolist()
    if not 1 <= workers <= 16:
        raise PlanError(f"a format-2 plan has 1 to 16 workers, not {workers}")
    if not 1 <= tile_h * tile_w * shape.nz <= MAX_TILE_CELLS:
        raise PlanError(f"a tile has 1 to 1024 cells, not {tile_h} x {tile_w} x {shape.nz}")
    used = HEADER_WORDS + 2 * workers
    if len(words) < used:
        raise PlanError("the plan is truncated within its list of workers")
    lists = CellLists(np.empty(expected_count, np.int32), np.empty(expected_count, np.int32))
    geometry = (*shape, shape.depth_bits, tile_h, tile_w)
    extents, point_count = [(0, used)], 0
    columns = np.full((workers, MAX_SLOTS), -1, np.int64)  # each slot's image column
    for worker, (start, tiles) in enumerate(words[HEADER_WORDS:used].reshape(-1, 2).tolist()):
        status, end, point_count = _get_stream_kernel()(
            words, start, tiles, geometry, columns[worker], *lists, point_count
        )
        if status or end > len(words):
            reason = _ERROR_MESSAGES[status or TRUNCATED]
            raise PlanError(f"worker {worker} of the plan is damaged near word {end}: {reason}")
        if any(max(start, low) < min(end, high) for low, high in extents):
            raise PlanError(f"worker {worker} of the plan overlaps the header or another worker")
        extents.append((start, end))
    if point_count != expected_count:
        raise PlanError(
            f"the plan holds {point_count:,} points, but its header says {expected_count:,}"
        )
    slot_count = int(np.nonzero(columns >= 0)[1].max(initial=-1)) + 1
    return lists, max(end for _, end in extents), slot_count


@helper
def _read_windows(windows: Any, geometry: Any, columns: Any, bases: Any) -> bool:
    """Fill `bases` with where each window starts, and the last one ends."""
    depths, height = geometry[1], geometry[2]
    bases[0] = 0
    for i in range(len(windows)):
        word = int64(windows[i])
        if columns[word & 255] < 0 or (word >> 8 & 4095) + (word >> 20) > depths:
            return False
        bases[i + 1] = bases[i] + height * (word >> 20)
    return True


@helper
def _decode_entry(word: int, windows: Any, bases: Any, columns: Any, geometry: Any) -> int:
    """Return the entry for a point word, or -1."""
    height, width, depth_bits = geometry[2], geometry[3], geometry[7]
    offset = word & 16383
    if offset >= bases[len(windows)]:
        return -1
    low, high = 0, len(windows)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if bases[middle] <= offset else (low, middle)
    window = int64(windows[low])
    row, step = divmod(offset - bases[low], window >> 20)
    if word >> 14 != (window & 255) * height + row:
        return -1
    camera, column = divmod(columns[window & 255], width)
    return ((camera * height + row) * width + column) << depth_bits | (window >> 8 & 4095) + step


@helper
def _decode_cell(tile: int, local: int, geometry: Any) -> int:
    """Return the grid cell for a tile word and a cell within the tile, or -1."""
    nx, ny, nz, _, tile_h, tile_w = geometry[4:]
    x = (tile & 65535) * tile_h + local // nz // tile_w
    y = (tile >> 16) * tile_w + local // nz % tile_w
    inside = local < tile_h * tile_w * nz and x < nx and y < ny
    return (x * ny + y) * nz + local % nz if inside else -1


@helper
def _read_chunk(
    words: Any, position: int, tile: int, geometry: Any, state: Any, point_count: int
) -> Any:
    """Return a status, the position of the next word, and the number of points read so far."""
    columns, bases, cells, entries = state
    if position + 3 > len(words):
        return TRUNCATED, position, point_count
    load_count, window_count = int64(words[position]) & 65535, int64(words[position]) >> 16
    runs, last = int64(words[position + 1]), point_count + int64(words[position + 2])
    position += 3
    if position + load_count + window_count + runs + last - point_count > len(words):
        return TRUNCATED, position, point_count
    if last > len(cells):
        return BAD_COUNT, position, point_count
    for load in words[position : position + load_count]:
        if int64(load) >> 8 >= geometry[0] * geometry[3]:
            return BAD_LOAD, position, point_count
        columns[int64(load) & 255] = int64(load) >> 8
    windows = words[position + load_count : position + load_count + window_count]
    position += load_count + window_count
    if not _read_windows(windows, geometry, columns, bases):
        return BAD_WINDOW, position, point_count
    for _ in range(runs):
        cell, count = (
            _decode_cell(tile, int64(words[position]) & 1023, geometry),
            int64(words[position]) >> 10,
        )
        if cell < 0 or point_count + count > last:
            return OUTSIDE_GRID if cell < 0 else BAD_COUNT, position, point_count
        for word in words[position + 1 : position + 1 + count]:
            entry = _decode_entry(int64(word), windows, bases, columns, geometry)
            if entry < 0:
                return BAD_POINT, position, point_count
            cells[point_count], entries[point_count] = cell, entry
            point_count += 1
        position += 1 + count
    return OK if point_count == last else BAD_COUNT, position, point_count


@functools.cache
def _get_stream_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("uint32"), types.int64, types.int64, types.UniTuple(types.int64, 10)),
        *(
            make_output_type("int64"),
            make_output_type("int32"),
            make_output_type("int32"),
            types.int64,
        ),
    )
    def read_stream(
        words: Any,
        position: int,
        tiles: int,
        geometry: Any,
        columns: Any,
        cells: Any,
        entries: Any,
        point_count: int,
    ) -> Any:
        state = columns, np.empty(min(len(words), 65535) + 1, int64), cells, entries
        for _ in range(tiles):
            if position + 2 > len(words):
                return TRUNCATED, position, point_count
            tile, chunks = int64(words[position]), int64(words[position + 1])
            if _decode_cell(tile, 0, geometry) < 0:
                return OUTSIDE_GRID, position, point_count
            position += 2
            for _ in range(chunks):
                status, position, point_count = _read_chunk(
                    words, position, tile, geometry, state, point_count
                )
                if status:
                    return status, position, point_count
        return OK, position, point_count

    return read_stream
