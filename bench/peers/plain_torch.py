"""Each op in plain torch, for the CPU or a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpu_prep import BevPlan, BevView, VoxelConfig
from gpu_prep.bev_plan.plan import extract_cell_lists


def make_sort_voxelizer(config: VoxelConfig, device: str) -> Callable[[Tensor], Any]:
    """The contract's order, from one stable sort: raw features, (z, y, x) and sizes."""
    spec = config.spec
    lo, size, grid = (torch.tensor(v, device=device) for v in (spec.lo, spec.size, spec.grid))
    nx, ny, nz = spec.grid
    outside = nx * ny * nz

    def voxelize(points: Tensor) -> Any:
        position = (points[:, :3] - lo) / size
        cell = position.int()
        key = (cell[:, 2] * ny + cell[:, 1]) * nx + cell[:, 0]
        key, order = key.where(((position >= 0) & (position < grid)).all(1), outside).sort(
            stable=True
        )
        keys, sizes = key.unique_consecutive(return_counts=True)
        starts = sizes.cumsum(0) - sizes
        cells = len(keys) - int(keys[-1] == outside)
        voxels = order[starts[:cells]].argsort()[: spec.max_voxels]
        starts, sizes = starts[voxels], sizes[voxels].clamp(max=spec.slots)
        slot = torch.arange(spec.slots, device=device)
        members = order[(starts[:, None] + slot).clamp(max=len(order) - 1)]
        features = points[members].where((slot < sizes[:, None])[..., None], 0)
        return features, cell[members[:, 0]].flip(1), sizes.int()

    return voxelize


def scatter(features: Tensor, coordinates: Tensor, size: tuple[int, int], layout: str) -> Tensor:
    """One cloud: zero-fill and index assignment."""
    cells = coordinates[:, 2].long() * size[1] + coordinates[:, 3]
    if layout == "nchw":
        canvas = features.new_zeros(features.shape[1], size[0] * size[1])
        canvas[:, cells] = features.t()
        return canvas.view(1, -1, *size)
    canvas = features.new_zeros(size[0] * size[1], features.shape[1])
    canvas[cells] = features
    return canvas.view(1, *size, -1)


def make_planner(view: BevView, device: str) -> Callable[..., Any]:
    """The same geometry as batched matrix products, then an argsort: points and cell lengths."""
    ds, ys, xs, bx, dx = (
        torch.tensor(v, device=device) for v in (view.ds, view.ys, view.xs, view.bx, view.dx)
    )
    frustum = torch.stack(torch.meshgrid(ds, ys, xs, indexing="ij")[::-1]).view(3, -1)
    corner, dx = (bx - dx / 2)[:, None], dx[:, None]
    counts = torch.tensor(view.nx, device=device)[:, None]
    nx, ny, nz = view.nx

    def plan(pose: Tensor, intrinsics: Tensor, warp: Tensor, lidar: Tensor) -> Any:
        rays = warp[:, :3, :3].inverse() @ (frustum - warp[:, :3, 3:])
        rays[:, :2] *= rays[:, 2:].clone()
        points = pose[:, :3, :3] @ intrinsics[:, :3, :3].inverse() @ rays + pose[:, :3, 3:]
        position = (lidar[:3, :3] @ points + lidar[:3, 3:] - corner) / dx
        kept = ((position > -1) & (position < counts)).all(1).flatten().nonzero()[:, 0]
        x, y, z = position.int().unbind(1)
        cells = ((x * ny + y) * nz + z).flatten()[kept]
        return kept[cells.argsort(stable=True)], cells.bincount(minlength=nx * ny * nz)

    return plan


def compute_ranks(plan: BevPlan, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """int32: each point's pixel and its index in depth [N,fH,fW,D], and each cell's length."""
    entries, shape = torch.from_numpy(extract_cell_lists(plan, 0).entries).to(device), plan.shape
    pixels = entries >> shape.depth_bits
    lengths = torch.from_numpy(plan.cell_lengths().ravel()).to(device)
    return pixels, pixels * shape.depths + entries % (1 << shape.depth_bits), lengths


def make_bag_pool(
    plan: BevPlan, device: str, multiplier: float
) -> Callable[[Tensor, Tensor], Tensor]:
    """`embedding_bag` with the depths as per-sample weights. It has no int8, so that is widened."""
    pixels, depth_index, lengths = compute_ranks(plan, device)
    offsets = (lengths.cumsum(0) - lengths).int()

    def pool(depth: Tensor, context: Tensor) -> Tensor:
        weights, table = depth.flatten().index_select(0, depth_index), context.flatten(0, 2)
        if depth.dtype == torch.int8:
            weights, table = weights.float(), table.float()
        sums = torch.nn.functional.embedding_bag(
            pixels, table, offsets, mode="sum", per_sample_weights=weights
        )
        if depth.dtype == torch.int8:
            sums = sums.mul_(multiplier).round_().clamp_(-128, 127).to(torch.int8)
        return sums.view(1, plan.shape.nx, plan.shape.ny, -1).permute(0, 3, 1, 2)

    return pool
