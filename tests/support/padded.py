"""The ordinary pillar network, in float64, as the reference for training."""

import copy

import numpy as np
import torch

import gpu_prep as gp
from tests.support.clouds import make_unit_grid

CONFIG = make_unit_grid(encoding="decorate", max_voxels=14)


def make_clouds(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [torch.from_numpy(np.float32(rng.random((n, 4)) * [4.2, 4, 1, 9])) for n in sizes]


def randomize_parameters(module, seed=0):
    """With every parameter and statistic away from its starting value."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            low = 0.5 if name.endswith("running_var") else -1
            tensor.copy_(torch.empty(tensor.shape).uniform_(low, 1, generator=generator))
    return module


class Padded(torch.nn.Module):
    def __init__(self, layers, config, dynamic=False, dtype=torch.float64):
        super().__init__()
        self.pfn_layers = copy.deepcopy(layers).to("cpu", dtype)
        self.config, self.dynamic, self.dtype = config.replace(layout="packed"), dynamic, dtype
        if dynamic:
            self.config = self.config.replace(max_voxels=999, max_points_per_voxel=200)

    def forward(self, points):
        voxels = gp.voxelize(points, self.config)
        rows = voxels.features.to(self.dtype)
        counted = (torch.arange(rows.shape[1]) < voxels.num_points[:, None]) | (not self.dynamic)
        for layer in self.pfn_layers:
            sums = layer.linear(rows[counted])
            rows = rows.new_zeros(*counted.shape, sums.shape[1])
            rows[counted] = torch.relu(layer.norm(sums) if layer.norm else sums)
            maxima = rows.max(1, keepdim=True).values
            rows = torch.cat([rows, maxima.expand_as(rows)], 2)
        return maxima[:, 0]


def run_step(module, features):
    """The features, then each gradient and buffer, after a backward pass."""
    if features.requires_grad:
        module.zero_grad()
        pattern = torch.arange(features.numel(), device=features.device).view(features.shape) % 7
        (features * (pattern - 2)).sum().backward()
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    return [t.detach().cpu().clone() for t in (features, *gradients, *module.buffers())]


def assert_close(actual, expected, tolerance=2e-5):
    for tensor, reference in zip(actual, expected, strict=True):
        scale = max(1, float(reference.detach().abs().max())) if reference.numel() else 1
        torch.testing.assert_close(
            tensor.double(), reference.double(), atol=tolerance * scale, rtol=0
        )
