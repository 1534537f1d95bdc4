"""Augmentation on the CPU, one cloud per thread: filter and transform, then shuffle."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, types, uint32, uint64

from gpu_prep.core import memory
from gpu_prep.core.sample_specs import SHUFFLE_FACTORS, SHUFFLE_ROUNDS, AugmentationBatch
from gpu_prep.core.threads import run_tasks
from gpu_prep.cpu.boxes import classify_points
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.compaction import compact
from gpu_prep.cpu.simd.intrinsics import (
    allocate_local_array,
    copy_items,
    do_not_unroll,
    fill_bytes,
    prefetch,
)
from gpu_prep.cpu.xyz import (
    BLOCK,
    PADDED_BLOCK,
    PARALLEL_POINTS,
    XYZ_BLOCK,
    canonicalize_nan,
    load_block,
    load_matrix,
    rotate_vectors,
    transform_point,
)

SHUFFLE_BLOCK = 1024
PREFETCH_DISTANCE = 32  # points
_EMPTY = np.empty(0, np.int32)


def augment(
    clouds: list[np.ndarray],
    pastes: list[np.ndarray] | None,
    batch: AugmentationBatch,
    padded: bool,
    result: np.ndarray,
    count: np.ndarray,
    indices: np.ndarray | None,
) -> None:
    """Each sample owns one row of `result` and `indices` per input point, and fills the first."""
    pastes = pastes or [cloud[:0] for cloud in clouds]
    sizes = [len(paste) + len(cloud) for paste, cloud in zip(pastes, clouds, strict=True)]
    starts, columns = [0, *itertools.accumulate(sizes)], result.shape[1]

    def augment_cloud(b: int) -> None:
        spec, cloud, box_indices = batch.specs[b], clouds[b], _EMPTY
        matrix = batch.matrices.reshape(-1, 4, 4)[b]
        rows = result[starts[b] : starts[b + 1]]
        sources = _EMPTY if indices is None else indices[starts[b] : starts[b + 1]]
        if spec.end_box > spec.first_box:
            box_indices = memory.empty((len(cloud),), np.int32)
            classify_points(cloud, batch.boxes, spec, box_indices)
        ordered = memory.empty(rows.shape, np.float32) if spec.shuffle else rows
        append = functools.partial(
            _build_filter_kernel(columns),
            *(matrix, spec.transform, spec.keep_range, spec.crop, ordered, sources),
        )
        count[b] = end = append(cloud, box_indices, 0, append(pastes[b], _EMPTY, len(cloud), 0))
        if spec.transform:
            rotate_vectors(ordered[:end], matrix, batch.vectors)
        if spec.shuffle:
            _build_shuffle_kernel(columns)(ordered[:end], batch.seeds[b], rows)
            if len(sources):
                words = sources.view(np.float32).reshape(-1, 1)
                _build_shuffle_kernel(1)(words[:end].copy(), batch.seeds[b], words)
        if padded:
            rows[end:], sources[end:] = np.nan, -1

    run_tasks(augment_cloud, len(clouds), parallel=len(result) > PARALLEL_POINTS)


@functools.cache
def _build_filter_kernel(columns: int) -> Callable[..., Any]:
    @kernel(
        *(make_input_type("float32", 2), types.boolean),
        *(types.UniTuple(types.float64, 6), types.boolean),
        *(make_output_type("float32", 2), make_output_type("int32")),
        *(make_input_type("float32", 2), make_input_type("int32"), types.int64, types.int64),
        variant=(columns,),
    )
    def append_points(
        matrix: Any,
        transform: bool,
        keep_range: Any,
        crop: bool,
        result: Any,
        sources: Any,
        points: Any,
        box_indices: Any,
        first_source: int,
        end: int,
    ) -> int:
        """Append the kept points at row `end`. `sources` and `box_indices` may be empty."""
        xyz, dropped = (
            allocate_local_array(XYZ_BLOCK, float32),
            allocate_local_array(PADDED_BLOCK, uint32),
        )
        offsets, kept = (
            allocate_local_array(PADDED_BLOCK, uint32),
            allocate_local_array(PADDED_BLOCK, uint32),
        )
        m, flat = load_matrix(matrix), result.reshape(-1)
        lo = float32(keep_range[0]), float32(keep_range[1]), float32(keep_range[2])
        hi = float32(keep_range[3]), float32(keep_range[4]), float32(keep_range[5])
        for i in range(BLOCK):
            offsets[i] = i
        for first in range(0, len(points), BLOCK):
            count = min(BLOCK, len(points) - first)
            load_block(xyz, points, first, count, columns, 3)
            for i in range(count if transform else 0):
                x, y, z = transform_point(m, xyz[i], xyz[BLOCK + i], xyz[2 * BLOCK + i])
                xyz[i], xyz[BLOCK + i] = canonicalize_nan(x), canonicalize_nan(y)
                xyz[2 * BLOCK + i] = canonicalize_nan(z)
            for i in range(count):
                x, y, z = xyz[i], xyz[BLOCK + i], xyz[2 * BLOCK + i]
                inside = (x >= lo[0]) & (y >= lo[1]) & (z >= lo[2])
                dropped[i] = crop & (not inside & (x <= hi[0]) & (y <= hi[1]) & (z <= hi[2]))
            for i in range(count if len(box_indices) else 0):
                dropped[i] |= box_indices[uint64(first + i)] >= 0
            count = compact(dropped, 1, count, (offsets,), (kept,), 0)
            for k in range(count if len(sources) else 0):
                sources[uint64(end + k)] = first_source + first + kept[uint64(k)]
            for k in range(count):
                do_not_unroll()
                j, target = uint64(kept[uint64(k)]), uint64(end * columns)
                copy_items(flat, target + 3, points, (first + kept[k]) * columns + 3, columns - 3)
                for axis in range(3):
                    flat[target + uint64(axis)] = xyz[uint64(axis * BLOCK) + j]
                end += 1
        return end

    return append_points


@helper
def _hash_word(value: Any) -> Any:
    """Hash a uint32. The high bits of the result depend on every bit of `value`."""
    value = uint32(uint32(value) * uint32(SHUFFLE_FACTORS[0]))
    return uint32(uint32(value ^ (value >> uint32(15))) * uint32(SHUFFLE_FACTORS[1]))


@helper
def _permute_indices(
    targets: Any, count: int, keys: Any, bits: Any, high_count: Any, lows: Any
) -> None:
    """Apply a bijection on [0, high_count << bits). Separate loops keep the lanes 32 bits wide."""
    mask = uint32((uint32(1) << bits) - uint32(1))
    for i in range(count):
        targets[i], lows[i] = targets[i] >> bits, targets[i] & mask
    for round_index in range(SHUFFLE_ROUNDS):
        low_key, high_key = keys[2 * round_index], keys[2 * round_index + 1]
        for i in range(count):
            lows[i] = (lows[i] + (_hash_word(targets[i] + low_key) >> uint32(16))) & mask
        for i in range(count):
            step = uint32((_hash_word(lows[i] + high_key) >> uint32(14)) * high_count) >> uint32(18)
            high = uint32(targets[i] + step)
            targets[i] = min(high, uint32(high - high_count))
    for i in range(count):
        targets[i] = targets[i] * (mask + uint32(1)) + lows[i]


@functools.cache
def _build_shuffle_kernel(columns: int) -> Callable[..., Any]:
    key_count, capacity = 2 * SHUFFLE_ROUNDS, SHUFFLE_BLOCK + PREFETCH_DISTANCE

    @kernel(
        *(make_input_type("float32", 2), types.int64, make_output_type("float32", 2)),
        variant=(columns, SHUFFLE_FACTORS, SHUFFLE_ROUNDS),
    )
    def shuffle_points(points: Any, seed: int, result: Any) -> None:
        """Cycle walking: a target past the last row is permuted again until it is in range."""
        total, keys = len(points), allocate_local_array(key_count, uint32)
        for k in range(key_count):
            key = _hash_word(seed + (k + 1) * SHUFFLE_FACTORS[2])
            key = _hash_word((key ^ (key >> uint32(16))) + (seed >> 32))
            keys[k] = key ^ (key >> uint32(16))
        bits = 2
        while total > 1 << 2 * bits:
            bits += 1
        high_count = uint32(max((total + (1 << bits) - 1) >> bits, 4))
        rows, targets = (
            allocate_local_array(capacity, uint32),
            allocate_local_array(capacity, uint32),
        )
        lows = allocate_local_array(capacity, uint32)
        fill_bytes(targets, 0, capacity, 0)
        first = pending = 0
        while first < total or pending:
            new_count = min(SHUFFLE_BLOCK - pending, total - first)
            for i in range(new_count):
                rows[uint64(pending + i)] = targets[uint64(pending + i)] = first + i
            count, first, pending = pending + new_count, first + new_count, 0
            _permute_indices(targets, count, keys, uint32(bits), high_count, lows)
            for i in range(count):
                next_start = targets[uint64(i + PREFETCH_DISTANCE)] * columns
                prefetch(result, next_start)
                prefetch(result, next_start + columns - 1)
                row, target = rows[uint64(i)], targets[uint64(i)]
                if target < total:
                    copy_items(result, target * columns, points, row * columns, columns)
                else:
                    rows[uint64(pending)], targets[uint64(pending)] = row, target
                    pending += 1

    return shuffle_points
