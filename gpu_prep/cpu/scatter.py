"""Pillar scatter on the CPU, as a gather.

A serial pass validates the coordinates and records each cell's last row. Threads then assemble the
canvas in blocks of cells that fit the cache. A channels-last block is filled and receives its rows.
For [B,C,H,W], each channel's part of the block is built in a buffer and streamed to its plane.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64, types, uint32, uint64

from gpu_prep.core import memory
from gpu_prep.core.specs import ScatterSpec
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.compaction import compact
from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    allocate_local_array,
    copy_items,
    do_not_unroll,
    fill_bytes,
    finish_streaming,
    prefetch_row,
    stream_items,
)

BLOCK = 2048  # cells
PADDED_BLOCK = BLOCK + LANES  # with the spare elements that `compact` needs
FILL_BYTES = 2**18
TILE_CHANNELS, TILE_ROWS = 16, 2**15  # the tile that is read from planes and then transposed
PREFETCH_DISTANCE = 16  # pillars
PARALLEL_BYTES = 2**22


def scatter(
    features: np.ndarray,
    coordinates: np.ndarray,
    count: np.ndarray | None,
    spec: ScatterSpec,
    canvas: np.ndarray,
    cell_of_row: np.ndarray,
) -> np.ndarray:
    """Fill `canvas`, and `cell_of_row` with -1 for an unused row. Returns the error flags."""
    plane = spec.height * spec.width
    row_of_cell = memory.empty((spec.clouds * plane,), np.int32)
    match_pillars = _get_match_kernel(coordinates.dtype.name)
    counts = np.full(spec.clouds, spec.coordinate_rows) if count is None else count
    has_error = match_pillars(
        coordinates, counts.astype(np.int64), count is None, *spec[:6], row_of_cell, cell_of_row
    )
    _copy_rows(features, row_of_cell, canvas, features.shape[1], plane * spec.planar, spec.fill)
    return np.array([has_error])


def gather(canvas: np.ndarray, cell_of_row: np.ndarray, plane: int, rows: np.ndarray) -> None:
    """Each row becomes its cell of the canvas, or zeros. `plane` is 0 for channels-last."""
    if not plane:
        _copy_rows(canvas, cell_of_row, rows, rows.shape[1], 0, 0)
        return
    storage = f"uint{8 * rows.itemsize}"
    arrays = canvas.ravel().view(storage), cell_of_row, rows.ravel().view(storage)
    task = functools.partial(_get_from_planes_kernel(storage), *arrays, rows.shape[1], plane)
    run_spans(task, len(rows), parallel=rows.nbytes > PARALLEL_BYTES)


@functools.cache
def _get_match_kernel(dtype: str) -> Callable[..., Any]:
    @kernel(
        *(make_input_type(dtype, 2), make_input_type("int64"), types.boolean, *[types.int64] * 6),
        *(make_output_type("int32"), make_output_type("int32")),
        variant=(dtype,),
    )
    def match_pillars(
        coordinates: Any,
        count: Any,
        skip_unused: bool,
        clouds: int,
        height: int,
        width: int,
        packed: int,
        feature_rows: int,
        coordinate_rows: int,
        row_of_cell: Any,
        cell_of_row: Any,
    ) -> bool:
        fill_bytes(row_of_cell, 0, len(row_of_cell), -1)
        fill_bytes(cell_of_row, 0, len(cell_of_row), -1)
        fields = coordinates.shape[1]
        has_error, start = False, 0
        for cloud in range(clouds):
            row_count = min(max(count[cloud], 0), coordinate_rows - start)
            has_error |= row_count != count[cloud]
            for index in range(start, start + row_count):
                entry = index if packed else cloud * coordinate_rows + index
                y, x = coordinates[entry, fields - 2], coordinates[entry, fields - 1]
                is_valid = 0 <= y < height and 0 <= x < width
                is_valid &= fields < 3 or coordinates[entry, fields - 3] == 0
                is_valid &= fields < 4 or coordinates[entry, 0] == (cloud if packed else 0)
                if not is_valid:
                    is_unused = skip_unused and coordinates[entry, 1] == y == x == -1
                    has_error |= not (is_unused and coordinates[entry, 0] == 0)
                    continue
                row = index if packed else cloud * feature_rows + index
                cell = (cloud * height + y) * width + x
                if row_of_cell[cell] >= 0:
                    cell_of_row[row_of_cell[cell]] = -1
                row_of_cell[cell], cell_of_row[row] = row, cell
            start += row_count if packed else 0
        return has_error

    return match_pillars


def _copy_rows(
    source: np.ndarray,
    index: np.ndarray,
    target: np.ndarray,
    channels: int,
    target_plane: int,
    fill: int,
) -> None:
    """Row i of `target` becomes row `index[i]` of `source`, or `fill` where that is -1.

    A `target_plane` of 0 means [rows, C]; any other means [rows / plane, C, plane]. A `target` of
    narrower elements than `source` takes each row's low bytes, then its high bytes.
    """
    storage = f"uint{8 * source.itemsize}"
    arrays = source.ravel().view(storage), index, target.ravel().view(f"uint{8 * target.itemsize}")
    if target_plane:
        task = functools.partial(_get_plane_kernel(storage), *arrays, channels, target_plane, fill)
    else:
        gather_rows = _get_row_kernel(storage, target.itemsize < source.itemsize)
        task = functools.partial(gather_rows, *arrays, channels, fill)
    run_spans(task, len(index), parallel=target.nbytes > PARALLEL_BYTES)


@helper
def _get_planar_offset(row: int, channels: int, plane: int) -> int:
    """The offset of a row's first channel in a planar array."""
    return row // plane * plane * channels + row % plane


@helper
def _find_pillars(index: Any, first: int, length: int, cells: Any, rows: Any) -> int:
    """List a block's occupied cells and their rows. -1, read as unsigned, is above every row."""
    copy_items(rows, 0, index, first, length)
    for i in range(length):
        cells[i] = i
    return compact(rows, 2**31, length, (cells, rows), (cells, rows), 0)


@functools.cache
def _get_plane_kernel(storage: str) -> Callable[..., Any]:
    @kernel(
        *(make_input_type(storage), make_input_type("int32"), make_output_type(storage)),
        *[types.int64] * 5,
        variant=(storage,),
    )
    def gather_planes(
        source: Any,
        index: Any,
        target: Any,
        channels: int,
        plane: int,
        fill: int,
        first: int,
        end: int,
    ) -> None:
        cells, rows = (
            allocate_local_array(PADDED_BLOCK, uint32),
            allocate_local_array(PADDED_BLOCK, uint32),
        )
        line = allocate_local_array(BLOCK, target.dtype)
        while first < end:
            length = min(min(int64(BLOCK), end - first), plane - first % plane)
            pillar_count = _find_pillars(index, first, length, cells, rows)
            for k in range(pillar_count):
                do_not_unroll()
                prefetch_row(source, rows[k], channels)
            fill_bytes(line, 0, length, fill)
            offset = _get_planar_offset(first, channels, plane)
            for channel in range(channels):
                for k in range(pillar_count):
                    do_not_unroll()
                    line[cells[k]] = source[uint64(rows[k] * channels + channel)]
                stream_items(target, offset + channel * plane, line, length)
            first += length
        finish_streaming()

    return gather_planes


@functools.cache
def _get_row_kernel(storage: str, split: bool) -> Callable[..., Any]:
    target_storage, parts = ("uint8", 2) if split else (storage, 1)
    block_items = FILL_BYTES // np.dtype(storage).itemsize

    @kernel(
        *(make_input_type(storage), make_input_type("int32"), make_output_type(target_storage)),
        *[types.int64] * 4,
        variant=(storage, split),
    )
    def gather_rows(
        source: Any, index: Any, target: Any, channels: int, fill: int, begin: int, end: int
    ) -> None:
        cells, rows = (
            allocate_local_array(PADDED_BLOCK, uint32),
            allocate_local_array(PADDED_BLOCK, uint32),
        )
        block, width = min(block_items // channels + 1, int64(BLOCK)), parts * channels
        for first in range(begin, end, block):
            length = min(block, end - first)
            pillar_count = _find_pillars(index, first, length, cells, rows)
            for k in range(min(int64(PREFETCH_DISTANCE), pillar_count)):
                do_not_unroll()
                prefetch_row(source, rows[k], channels)
            if pillar_count < length:
                fill_bytes(target, first * width, length * width, fill)
            for k in range(pillar_count):
                do_not_unroll()
                row, offset = int64(rows[k]), (first + cells[k]) * width
                prefetch_row(source, rows[min(k + PREFETCH_DISTANCE, pillar_count - 1)], channels)
                if split:
                    for c in range(channels):
                        value = source[uint64(row * channels + c)]
                        target[uint64(offset + c)] = value
                        target[uint64(offset + channels + c)] = value >> 8
                else:
                    copy_items(target, offset, source, row * channels, channels)

    return gather_rows


@functools.cache
def _get_from_planes_kernel(storage: str) -> Callable[..., Any]:
    @kernel(
        *(make_input_type(storage), make_input_type("int32"), make_output_type(storage)),
        *[types.int64] * 4,
        variant=(storage,),
    )
    def gather_from_planes(
        source: Any, index: Any, target: Any, channels: int, plane: int, begin: int, end: int
    ) -> None:
        """Read one plane at a time, so that neighbouring pillars hit the same cache lines."""
        tile_rows = min(int64(TILE_ROWS), end - begin)
        starts = np.empty(tile_rows, np.uint64)
        lines = np.empty((TILE_CHANNELS, tile_rows | 16), target.dtype)
        for first in range(begin, end, TILE_ROWS):
            length = min(tile_rows, end - first)
            for k in range(length):
                starts[k] = _get_planar_offset(max(index[uint64(first + k)], 0), channels, plane)
            for channel in range(0, channels, TILE_CHANNELS):
                count = min(int64(TILE_CHANNELS), channels - channel)
                for c in range(count):
                    for k in range(length):
                        do_not_unroll()
                        lines[c, k] = source[starts[k] + uint64((channel + c) * plane)]
                for k in range(length):
                    offset = (first + k) * channels + channel
                    is_used = index[uint64(first + k)] >= 0
                    for c in range(count):
                        do_not_unroll()
                        target[uint64(offset + c)] = lines[c, k] if is_used else 0

    return gather_from_planes


def untile(tiled: np.ndarray, canvas: np.ndarray) -> None:
    """Join each cell's low bytes to its high bytes. Both arrays are contiguous."""
    arrays = tiled.ravel(), canvas.view(np.uint16).ravel()
    task = functools.partial(_get_untile_kernel(), *arrays, canvas.shape[3])
    run_spans(task, math.prod(canvas.shape[:3]), parallel=canvas.nbytes > PARALLEL_BYTES)


@functools.cache
def _get_untile_kernel() -> Callable[..., Any]:
    @kernel(make_input_type("uint8"), make_output_type("uint16"), *[types.int64] * 3)
    def join_bytes(tiled: Any, canvas: Any, channels: int, first: int, end: int) -> None:
        for start in range(first * channels, end * channels, channels or 1):
            for c in range(channels):
                low, high = tiled[uint64(2 * start + c)], tiled[uint64(2 * start + channels + c)]
                canvas[uint64(start + c)] = low | high << 8

    return join_bytes
