"""Transposes between channels-last rows and channel planes, in LANES x LANES register tiles."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types, uint64
from numba.extending import intrinsic

from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    LINE_BYTES,
    do_not_unroll,
    finish_streaming,
    get_row_offsets,
    interleave,
    load_vector,
    prefetch_far,
    store_vector,
    stream_items,
)

BLOCK = 256  # rows
PARALLEL_BYTES = 2**22


def transpose_to_planes(rows: np.ndarray, target: np.ndarray) -> None:
    """Fill the flat `target` with the transpose of a contiguous, tall matrix."""
    task = functools.partial(_get_plane_kernel(rows.dtype.name), rows.ravel(), *rows.shape, target)
    run_spans(task, len(rows), parallel=rows.nbytes > PARALLEL_BYTES)


def to_rows(planes: np.ndarray, target: np.ndarray) -> None:
    """Fill `target` [L,K] with the transpose of a contiguous, wide matrix."""
    task = functools.partial(
        _get_row_kernel(planes.dtype.name), planes.ravel(), *planes.shape, target.ravel()
    )
    run_spans(task, planes.shape[1], parallel=planes.nbytes > PARALLEL_BYTES // 8)


@intrinsic
def _transpose_tile(
    typing_context: Any, target: Any, to: Any, to_step: Any, source: Any, start: Any, step: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        offsets = get_row_offsets(builder, arguments[4], arguments[5])
        rows = [load_vector(context, builder, source, arguments[3], i, LANES) for i in offsets]
        for _ in range(LANES.bit_length() - 1):
            rows = [
                interleave(builder, rows[row // 2], rows[(row + LANES) // 2], upper=row % 2 == 1)
                for row in range(LANES)
            ]
        for offset, vector in zip(get_row_offsets(builder, *arguments[1:3]), rows, strict=True):
            store_vector(context, builder, target, arguments[0], offset, vector)

    return types.void(target, types.intp, types.intp, source, types.intp, types.intp), generate


@helper
def _transpose_block(
    target: Any, to: Any, source: Any, start: Any, rows: int, columns: int
) -> None:
    """`to`, `start`: an offset and a row stride each. The source block is [rows, columns]."""
    if min(rows, columns) < LANES:
        for row in range(rows):
            for column in range(columns):
                do_not_unroll()
                value = source[uint64(start[0] + row * start[1] + column)]
                target[uint64(to[0] + column * to[1] + row)] = value
        return
    for top in range(0, rows, LANES):
        for left in range(0, columns, LANES):
            row, column = min(top, rows - LANES), min(left, columns - LANES)  # the last may overlap
            first, corner = to[0] + column * to[1] + row, start[0] + row * start[1] + column
            _transpose_tile(target, first, to[1], source, corner, start[1])


def _make_signature(storage: str) -> tuple[Any, ...]:
    pair = types.int64, types.int64
    return make_input_type(storage), *pair, make_output_type(storage), *pair


@functools.cache
def _get_plane_kernel(storage: str) -> Callable[..., Any]:
    @kernel(*_make_signature(storage), variant=(storage,))
    def transpose_rows(
        source: Any, rows: int, columns: int, target: Any, first: int, end: int
    ) -> None:
        step = min(BLOCK + LANES, rows)  # a power of two stride would cause cache conflict misses
        planes = np.empty(columns * step, source.dtype)
        for top in range(first, end, BLOCK):
            length = min(BLOCK, end - top)
            _transpose_block(planes, (0, step), source, (top * columns, columns), length, columns)
            for column in range(columns):
                stream_items(target, column * rows + top, planes[column * step :], length)
        finish_streaming()

    return transpose_rows


@functools.cache
def _get_row_kernel(storage: str) -> Callable[..., Any]:
    line = LINE_BYTES // np.dtype(storage).itemsize

    @kernel(*_make_signature(storage), variant=(storage,))
    def transpose_planes(
        source: Any, planes: int, length: int, target: Any, first: int, end: int
    ) -> None:
        for left in range(first, end, line):
            for plane in range(planes):
                do_not_unroll()
                prefetch_far(source, plane * length + left + 2 * line)
            to, width = (left * planes, planes), min(line, end - left)
            _transpose_block(target, to, source, (left, length), planes, width)

    return transpose_planes
