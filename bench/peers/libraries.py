"""Voxelizers from PyPI."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpu_prep import VoxelConfig


def make_spconv_voxelizer(config: VoxelConfig, device: str = "cpu") -> Callable[..., Any]:
    """Raw features, (z, y, x) and sizes. A batch is looped over and joined, as its users do."""
    from spconv.pytorch.utils import PointToVoxel
    from spconv.utils import CPU_ONLY_BUILD

    if device != "cpu" and CPU_ONLY_BUILD:
        raise ImportError("this is spconv's CPU build")
    generator = PointToVoxel(
        list(config.voxel_size),
        list(config.point_cloud_range),
        len(config.columns),
        config.max_voxels,
        config.max_points_per_voxel,
        torch.empty(0, device=device).device,
    )

    def voxelize(*clouds: Tensor) -> Any:
        results = [generator(cloud) for cloud in clouds]
        return results[0] if len(clouds) == 1 else list(map(torch.cat, zip(*results, strict=True)))

    return voxelize


def make_conch_voxelizer(config: VoxelConfig) -> Callable[[Tensor], Any]:
    """Unordered, for four columns only, and with no cap on voxels."""
    from conch.ops.vision.voxelization import VoxelizationParameter, generate_voxels

    extent = config.point_cloud_range
    settings = VoxelizationParameter(
        extent[:3], extent[3:], config.voxel_size, config.max_points_per_voxel
    )

    def voxelize(points: Tensor) -> Any:
        count, features, xyz, sizes = generate_voxels(points, settings)
        return features[: int(count)], xyz[: int(count), :3], sizes[: int(count)]

    return voxelize
