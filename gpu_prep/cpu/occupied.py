"""Removing the empty slots from features and restoring them, for storage and for transfer."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types, uint64

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import memory
from gpu_prep.cpu.convert import STORAGE
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import copy_items, fill_bytes


def count_occupied_slots(num_points: np.ndarray, config: VoxelConfig) -> np.ndarray:
    """The number of occupied rows of channels in each voxel."""
    return num_points.clip(0, min(config.spec.rows, config.spec.slots))


def compact(
    features: np.ndarray, num_points: np.ndarray, config: VoxelConfig, out: np.ndarray | None = None
) -> np.ndarray:
    """The occupied slots as [K,C], voxel by voxel, in the storage type of the features.

    Takes a batch in the config's layout, or one cloud's part of it.
    """
    slots = count_occupied_slots(num_points, config)
    if out is None:
        out = memory.empty((int(slots.sum()), config.channels), STORAGE[config.dtype])
    _copy_slots(np.ascontiguousarray(features), slots, out, config, expanding=False)
    return out


def expand(values: np.ndarray, num_points: np.ndarray, config: VoxelConfig) -> np.ndarray:
    """The inverse of `compact`, for `num_points` [P] or [B,M]."""
    shape = config.shapes(len(num_points), len(num_points), len(values))[0]
    features = memory.empty(shape, config.dtype)
    _copy_slots(features, count_occupied_slots(num_points, config), values, config, expanding=True)
    return features


def count_nonempty_bytes(features: np.ndarray, config: VoxelConfig) -> int:
    """The number of bytes that differ from those of an empty slot."""
    data = np.ascontiguousarray(features).ravel().view(np.int8)
    return _get_count_kernel()(data, config.spec.conversion.zero_point)


@functools.cache
def _get_count_kernel() -> Callable[..., Any]:
    @kernel(make_input_type("int8"), types.int8)
    def count_differing_bytes(data: Any, zero: Any) -> int:
        total: Any = 0
        for start in range(0, len(data), 2**15):
            partial_count = np.uint16(0)  # narrow counters fill the widest vectors
            for byte in data[start : start + 2**15]:
                partial_count = np.uint16(partial_count + np.uint16(byte != zero))
            total += partial_count
        return total

    return count_differing_bytes


def _copy_slots(
    features: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    config: VoxelConfig,
    expanding: bool,
) -> None:
    spec, storage = config.spec, STORAGE[config.dtype]
    slots = slots.reshape(1 if spec.packed else -1, slots.shape[-1])
    rows = slots.shape[1] if spec.packed else spec.feature_rows
    size = values.size if spec.flat else len(slots) * rows * spec.channels * spec.rows
    is_valid = features.size == size and slots.shape[1] <= rows
    values_shape = int(slots.sum()), spec.channels
    if not is_valid or values.shape != values_shape or values.dtype != storage:
        raise ValueError(
            f"expected {size} feature elements and {storage} values {values_shape}, "
            f"got {features.size} and {values.dtype} {values.shape}"
        )
    dense = features.view(storage).reshape(len(slots), size // len(slots))
    arrays = (values.ravel(), dense.ravel()) if expanding else (dense.ravel(), values.ravel())
    if spec.flat:
        return np.copyto(arrays[1], arrays[0])
    _get_copy_kernel(storage, spec.channels, expanding)(
        *arrays, slots, dense.shape[1], spec.strides, spec.conversion.zero_point
    )


@functools.cache
def _get_copy_kernel(storage: str, channels: int, expanding: bool) -> Callable[..., Any]:
    @kernel(
        *(make_input_type(storage), make_output_type(storage), make_input_type("int32", 2)),
        *(types.int64, types.UniTuple(types.int64, 3), types.int64),
        variant=(storage, channels, expanding),
    )
    def copy_slots(
        source: Any, target: Any, slots: Any, cloud_stride: int, strides: Any, zero: int
    ) -> None:
        if expanding:
            fill_bytes(target, 0, len(target), zero)
        offset = 0
        for cloud in range(slots.shape[0]):
            for voxel in range(slots.shape[1]):
                start, slot_count = cloud * cloud_stride + voxel * strides[0], slots[cloud, voxel]
                if strides[2] == 1:
                    to, begin = (start, offset) if expanding else (offset, start)
                    copy_items(target, to, source, begin, slot_count * channels)
                else:
                    for slot in range(slot_count):
                        for c in range(channels):
                            padded_index = uint64(start + slot * strides[1] + c * strides[2])
                            compact_index = uint64(offset + slot * channels + c)
                            if expanding:
                                target[padded_index] = source[compact_index]
                            else:
                                target[compact_index] = source[padded_index]
                offset += slot_count * channels

    return copy_slots
