"""A drop-in replacement for `spconv.pytorch.utils.PointToVoxel`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpu_prep.compat.grids import make_raw_config
from gpu_prep.ops.dynamic import dynamic_voxelize
from gpu_prep.ops.voxelize import voxelize


class PointToVoxel:
    """Returns spconv's CPU results on any device. It supports 3-D grids only.

    Empty slots are always cleared, so `clear_voxels` has no effect. `empty_mean` fills them with
    the voxel's own mean; spconv's CPU code includes earlier voxels in that mean.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.config = make_raw_config(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )
        self.ndim, self.device = 3, torch.device(device)
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        spec = self.config.spec  # spconv keeps these in z, y, x order
        self.vsize, self.grid_size = list(spec.size[::-1]), list(spec.grid[::-1])
        self.grid_stride = [spec.grid[0] * spec.grid[1], spec.grid[0], 1]
        self.coors_range = [*spec.lo[::-1], *spec.hi[::-1]]

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Voxels [P,T,F], (z, y, x) indices [P,3] and points per voxel [P]."""
        config = self.config
        out = voxelize(pc, config)
        voxels = out.features
        if empty_mean:
            grid = config.voxel_size, config.point_cloud_range, len(config.columns)
            limits = config.max_voxels, config.max_points_per_voxel
            means = voxelize(pc, make_raw_config(*grid, *limits, "mean")).features
            slots = torch.arange(voxels.shape[1], device=voxels.device)
            is_empty = slots >= out.num_points[:, None]
            voxels = torch.where(is_empty[..., None], means[:, None], voxels)
        return voxels, out.coordinates[:, 1:].contiguous(), out.num_points

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The results of `__call__`, and each point's voxel index as int64, or -1."""
        voxel_indices = dynamic_voxelize(
            pc, self.config, max_voxels=self.max_num_voxels
        ).point_voxel
        return *self(pc, clear_voxels, empty_mean), voxel_indices.long()
