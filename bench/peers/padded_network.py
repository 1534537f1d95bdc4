"""The pillar network as the frameworks run it: on every slot of padded voxels.

`python -m bench.frameworks.encoders` checks it against OpenPCDet's own.
"""

import copy

import torch
from torch import Tensor, nn

from gpu_prep import VoxelConfig


class PaddedNetwork(nn.Module):
    """From raw voxels to pillar features, with a copy of an encoder's layers."""

    def __init__(self, layers: nn.ModuleList, config: VoxelConfig) -> None:
        super().__init__()
        self.pfn_layers = copy.deepcopy(layers)
        self.size, self.lo = config.voxel_size, config.point_cloud_range[:3]

    def forward(self, voxels: Tensor, cells: Tensor, sizes: Tensor) -> Tensor:
        """`cells` ends in z, y, x."""
        xyz, size = voxels[..., :3], voxels.new_tensor(self.size)
        mean = xyz.sum(1, keepdim=True) / sizes[:, None, None]
        centre = cells[:, None, -3:].flip(2) * size + (size / 2 + voxels.new_tensor(self.lo))
        rows = torch.cat([voxels, xyz - mean, xyz - centre], 2)
        rows *= (torch.arange(rows.shape[1], device=rows.device) < sizes[:, None])[..., None]
        for number, layer in enumerate(self.pfn_layers, 1):
            rows = layer(rows)
            maxima = rows.max(1, keepdim=True).values
            if number < len(self.pfn_layers):
                rows = torch.cat([rows, maxima.expand_as(rows)], 2)
        return maxima[:, 0]
