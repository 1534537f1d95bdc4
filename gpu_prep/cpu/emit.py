"""Writing one cloud's coordinates and encoded features.

A first pass sums each voxel's points into its row of `anchors`: the mean, followed by the cell's
centre. Kept points are then processed in blocks, in input order. A block is gathered and encoded
into a contiguous [BLOCK,C] buffer, converted as one flat vector, and scattered to its slots.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int64, types, uint32, uint64

from gpu_prep.core import memory
from gpu_prep.core.specs import Encoding, VoxelSpec
from gpu_prep.cpu.assign import Assignment
from gpu_prep.cpu.cells import decode_key, get_key_shifts
from gpu_prep.cpu.convert import DTYPES, QUANTIZER, STORAGE, Mode, convert, get_mode, get_quantizer
from gpu_prep.cpu.jit import FLOAT_TRIPLE, INTEGER_TRIPLE, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import (
    add_items,
    allocate_local_array,
    copy_items,
    divide_items,
    do_not_unroll,
    fill_bytes,
    prefetch,
    subtract_items,
)

BLOCK = 256
PREFETCH_DISTANCE = 64
PADDED_BLOCK = BLOCK + PREFETCH_DISTANCE
CLEAR_AHEAD_BYTES = 2**19
CENTRE_OFFSET = 4  # in a row of anchors
_NO_STARTS, _NO_ANCHORS = np.empty(0, np.uint32), np.empty(0, np.float32)


def emit_coordinates(
    voxels: Assignment, spec: VoxelSpec, cloud: int, coordinates: np.ndarray, num_points: np.ndarray
) -> None:
    """Fill one cloud's rows: `coordinates` [R,2..4] and `num_points` [R]."""
    settings = cloud if spec.packed else 0, spec.unused_coordinate
    _get_coordinate_kernel()(
        voxels.keys, voxels.sizes, spec.grid, *settings, coordinates, num_points
    )


def emit_features(voxels: Assignment, spec: VoxelSpec, features: np.ndarray) -> None:
    """Fill one cloud's `features`, given flat and in their storage type.

    The empty slots of a fixed layout must have been cleared by `assign`.
    """
    starts = np.cumsum(voxels.sizes, dtype=np.uint32) - voxels.sizes if spec.flat else _NO_STARTS
    width = _get_anchor_width(spec.columns, spec.encoding)
    anchors = memory.empty((len(voxels.keys) * width,), np.float32) if width else _NO_ANCHORS
    _get_feature_kernel(spec.columns, spec.encoding, get_mode(spec.conversion))(
        *(*voxels, starts, spec.lo, spec.size, spec.grid, spec.origin, spec.span, spec.strides),
        *(get_quantizer(spec.conversion), spec.packed and not spec.flat, anchors, features),
    )


def _get_anchor_width(columns: int, encoding: Encoding) -> int:
    return columns if encoding.averaged else 2 * CENTRE_OFFSET if encoding.offsets else 0


@functools.cache
def _get_coordinate_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("uint64"), make_input_type("uint32"), INTEGER_TRIPLE, types.int64),
        *(types.int64, make_output_type("int32", 2), make_output_type("int32")),
    )
    def write_coordinates(
        keys: Any, sizes: Any, grid: Any, cloud: int, unused: int, coordinates: Any, num_points: Any
    ) -> None:
        shifts, width = get_key_shifts(grid), coordinates.shape[1]
        unused_count = len(num_points) - len(keys)
        copy_items(num_points, 0, sizes, 0, len(keys))
        fill_bytes(num_points, len(keys), unused_count, 0)
        fill_bytes(coordinates, len(keys) * width, unused_count * width, unused)
        for voxel in range(len(keys)):
            do_not_unroll()
            x, y, z = decode_key(keys[voxel], shifts)
            coordinates[voxel, uint64(width - 2)], coordinates[voxel, uint64(width - 1)] = y, x
            if width > 2:
                coordinates[voxel, uint64(width - 3)] = z
            if width > 3:
                coordinates[voxel, 0] = cloud
        for voxel in range(len(keys), len(num_points) if width > 3 and unused else 0):
            coordinates[uint64(voxel), 0] = 0

    return write_coordinates


@functools.cache
def _get_feature_kernel(columns: int, encoding: Encoding, mode: Mode) -> Callable[..., Any]:
    dtype, channels = DTYPES[mode[0]], columns + encoding.offsets
    copies_bits = encoding.copies and dtype == "float32"
    mean, normalize, decorate = encoding.averaged, encoding.normalized, encoding.offsets > 0
    centred_columns = encoding.from_centre if encoding.centred else 0
    centre_channel = columns + encoding.from_mean
    lanes = columns if mean else min(columns, CENTRE_OFFSET)  # four lanes are faster than three
    anchor_width = _get_anchor_width(columns, encoding)
    has_anchors, block_items = anchor_width > 0, BLOCK * channels + CENTRE_OFFSET
    indices, per_column = make_input_type("uint32"), types.UniTuple(types.float64, columns)

    @kernel(
        *(make_input_type("float32", 2), *[indices] * 3, make_input_type("uint64"), *[indices] * 2),
        *(FLOAT_TRIPLE, FLOAT_TRIPLE, INTEGER_TRIPLE, per_column, per_column, INTEGER_TRIPLE),
        *(QUANTIZER, types.boolean, make_output_type("float32"), make_output_type(STORAGE[dtype])),
        variant=(columns, encoding, mode),
    )
    def write_features(
        points: Any,
        kept: Any,
        voxels: Any,
        slots: Any,
        keys: Any,
        sizes: Any,
        starts: Any,
        lo: Any,
        size: Any,
        grid: Any,
        origin: Any,
        span: Any,
        strides: Any,
        quantizer: Any,
        needs_clearing: bool,
        anchors: Any,
        features: Any,
    ) -> None:
        zero, channels_last = quantizer[1], strides[2] == 1
        if has_anchors:
            fill_bytes(anchors, 0, len(anchors), 0)
            for k in range(len(kept)):
                do_not_unroll()
                start, row = kept[k] * columns, voxels[k] * anchor_width
                prefetch(points, start + BLOCK * columns)
                add_items(anchors, row, anchors, row, points, start, lanes)
            shifts = get_key_shifts(grid)
            for voxel in range(len(keys)):
                do_not_unroll()
                row = voxel * anchor_width
                divide_items(anchors, row, float32(sizes[voxel]), lanes)
                if decorate:
                    cell = decode_key(keys[voxel], shifts)
                    for axis in range(3):
                        distance = (float32(cell[axis]) + float32(0.5)) * float32(size[axis])
                        anchors[uint64(row + CENTRE_OFFSET + axis)] = distance + float32(lo[axis])
        if mean:
            convert(anchors, features, len(anchors), mode, quantizer)
            fill_bytes(features, len(anchors), len(features) - len(anchors), zero)
            return

        cleared = 0 if needs_clearing else len(features)
        voxel_stride, slot_stride = uint32(strides[0]), uint32(strides[1])
        values, codes = (
            allocate_local_array(block_items, float32),
            allocate_local_array(block_items, features.dtype),
        )
        offsets = allocate_local_array(PADDED_BLOCK, uint32)
        if normalize:
            origins, spans = (
                allocate_local_array(block_items, float32),
                allocate_local_array(block_items, float32),
            )
            for k in range(min(int64(BLOCK), len(kept))):
                do_not_unroll()
                for column in range(columns):
                    origins[k * columns + column] = origin[column]
                    spans[k * columns + column] = span[column]

        for first in range(0, len(kept), BLOCK):
            length, last_voxel = min(int64(BLOCK), len(kept) - first), uint32(0)
            offset_count = min(int64(PADDED_BLOCK if copies_bits else BLOCK), len(kept) - first)
            if len(starts):
                for k in range(offset_count):
                    do_not_unroll()
                    row = starts[voxels[uint64(first + k)]] + slots[uint64(first + k)]
                    offsets[k] = row * slot_stride
            else:
                for k in range(offset_count):
                    owner, slot = voxels[uint64(first + k)], slots[uint64(first + k)]
                    offsets[k] = uint32(owner * voxel_stride) + uint32(slot * slot_stride)
                    last_voxel = owner if owner > last_voxel else last_voxel
            # Voxels appear in order, so each is cleared shortly before its first point arrives.
            needed = (int64(last_voxel) + 1) * strides[0]
            if needs_clearing and needed > cleared:
                end = min(needed + CLEAR_AHEAD_BYTES // features.itemsize, len(features))
                fill_bytes(features, cleared, end - cleared, zero)
                cleared = end
            if copies_bits and channels_last:
                for k in range(length):
                    start = kept[uint64(first + k)] * columns
                    prefetch(features, offsets[k + PREFETCH_DISTANCE] + channels - 1)
                    prefetch(points, start + BLOCK * columns)
                    copy_items(features, offsets[k], points, start, columns)
                continue

            for k in range(length):
                do_not_unroll()
                start, target = kept[uint64(first + k)] * columns, k * channels
                copy_items(values, target, points, start, columns)
                prefetch(points, start + BLOCK * columns)
                prefetch(features, offsets[k])
                if decorate:
                    prefetch(features, offsets[k] + channels - 1)
                    # A fourth lane, where there is one, is overwritten by the next store.
                    row = voxels[uint64(first + k)] * anchor_width
                    centre, centre_target = row + CENTRE_OFFSET, target + centre_channel
                    subtract_items(values, target + columns, points, start, anchors, row, lanes)
                    subtract_items(values, centre_target, points, start, anchors, centre, lanes)
                    if centred_columns:
                        subtract_items(
                            values, target, points, start, anchors, centre, centred_columns
                        )
            count = length * channels
            if normalize:
                for i in range(count):
                    values[i] = (values[i] - origins[i]) / spans[i]
            if copies_bits:
                copy_items(codes, 0, values, 0, count)
            else:
                convert(values, codes, count, mode, quantizer)
            if channels_last:
                for k in range(length):
                    do_not_unroll()
                    copy_items(features, offsets[k], codes, k * channels, channels)
                continue
            for channel in range(channels):
                do_not_unroll()
                plane, next_plane = channel * strides[2], (channel + 1) % channels * strides[2]
                for k in range(length):
                    do_not_unroll()
                    prefetch(features, offsets[k] + next_plane)
                    features[uint64(offsets[k] + plane)] = codes[k * channels + channel]
        fill_bytes(features, cleared, len(features) - cleared, zero)

    return write_features
