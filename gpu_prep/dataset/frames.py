"""The stored form of a frame: its occupied voxels and slots, the same for every layout."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.cpu import occupied
from gpu_prep.cpu.convert import STORAGE
from gpu_prep.ops.voxelize import voxelize_from_host
from gpu_prep.ops.voxels import Voxels

TENSOR_NAMES = ("values", "cells", "num_points", "dropped")

FrameTensors = Mapping[str, np.ndarray]  # keyed by TENSOR_NAMES


@functools.lru_cache(maxsize=2)
def _to_flat_layout(config: VoxelConfig) -> VoxelConfig:
    return config.replace(layout="flat")


def voxelize_frames(
    clouds: Sequence[np.ndarray], config: VoxelConfig, backend: str
) -> Iterator[FrameTensors]:
    """Voxelize a batch into the `flat` layout, whose features are the stored `values`."""
    config = _to_flat_layout(config)
    voxels = voxelize_from_host(clouds, config, backend)
    # safetensors' NumPy reader has no bfloat16, so that type is stored as uint16.
    values = voxels.features.view(np.uint16) if config.dtype == "bfloat16" else voxels.features
    cells, first_voxel, first_row = _drop_batch_column(voxels.coordinates), 0, 0
    for voxel_count, dropped in zip(voxels.count.tolist(), voxels.dropped, strict=True):
        num_points = voxels.num_points[first_voxel : first_voxel + voxel_count]
        row_count = int(num_points.sum()) if config.spec.flat else voxel_count
        yield {
            "values": values[first_row : first_row + row_count],
            "cells": cells[first_voxel : first_voxel + voxel_count],
            "num_points": num_points,
            "dropped": dropped,
        }
        first_voxel, first_row = first_voxel + voxel_count, first_row + row_count


def _drop_batch_column(coordinates: np.ndarray) -> np.ndarray:
    """Contiguous `coordinates[:, 1:]`. A structured view copies each row as one element."""
    rows = coordinates.view([("batch", "V4"), ("cell", "V12")])
    return rows["cell"].copy().view(np.int32).reshape(-1, 3)


def count_points(tensors: FrameTensors) -> int:
    """The size of the input cloud: its kept and dropped points."""
    return int(tensors["num_points"].sum() + tensors["dropped"].sum())


def count_float16_infinities(values: np.ndarray) -> np.ndarray:
    """int64 [C]: the infinities in each channel of float16 [K,C] `values`."""
    magnitudes = values.view(np.uint16) & 0x7FFF
    if magnitudes.max(initial=0) < 0x7C00:
        return np.zeros(values.shape[1], np.int64)
    return (magnitudes == 0x7C00).sum(axis=0)


def restore_voxels(tensors: FrameTensors, config: VoxelConfig) -> Voxels:
    """What `voxelize` returned for the frame."""
    spec, count = config.spec, len(tensors["cells"])
    shapes = [tensors[name].shape for name in TENSOR_NAMES[1:]]
    if count > spec.max_voxels or shapes != [(count, 3), (count,), (4,)]:
        raise ValueError(
            f"cells, num_points and dropped have shapes {shapes}, which do not match each other "
            f"and max_voxels={spec.max_voxels}"
        )
    _, coordinate_shape, num_points_shape = config.shapes(1, count)
    rows = np.full((num_points_shape[-1], 4), spec.unused_coordinate, np.int32)
    rows[:, 0], rows[:count, 1:] = 0, tensors["cells"]
    coordinates = np.ascontiguousarray(rows[:, -spec.coordinate_width :]).reshape(coordinate_shape)
    num_points = np.zeros(num_points_shape, np.int32)
    num_points[..., :count] = tensors["num_points"]
    features = occupied.expand(tensors["values"].view(STORAGE[config.dtype]), num_points, config)
    counts = np.array([count], np.int32), tensors["dropped"][None]
    return Voxels(features, coordinates, num_points, *counts, config)
