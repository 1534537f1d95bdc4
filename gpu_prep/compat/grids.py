"""Configs for libraries that describe a grid by its voxel size and range alone."""

import functools
from collections.abc import Sequence
from typing import Any

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.ops.operator import evaluate_constant


def make_raw_config(
    voxel_size: Sequence[float],
    point_cloud_range: Sequence[float],
    columns: int,
    max_voxels: int = 1,
    max_points: int = 1,
    encoding: str = "raw",
) -> VoxelConfig:
    """A cached config for packed float32 voxels of clouds with `columns` unnamed columns."""
    settings = voxel_size, point_cloud_range, columns, max_voxels, max_points, encoding
    return evaluate_constant(_validate_and_get_config, *settings)


def _validate_and_get_config(size: object, extent: object, columns: int, *rest: Any) -> VoxelConfig:
    size = checks.validate_sequence("voxel_size", size, 3)
    extent = checks.validate_sequence("point_cloud_range", extent, 6)
    return _get_config(size, extent, checks.validate_int("columns", columns, 3), *rest)


@functools.lru_cache(maxsize=64)
def _get_config(
    size: Any, extent: Any, columns: int, max_voxels: int, max_points: int, encoding: str
) -> VoxelConfig:
    return VoxelConfig(
        columns=("x", "y", "z", *(f"column{i}" for i in range(3, columns))),
        point_cloud_range=extent,
        voxel_size=size,
        max_voxels=max_voxels,
        max_points_per_voxel=max_points,
        encoding=encoding,
    )
