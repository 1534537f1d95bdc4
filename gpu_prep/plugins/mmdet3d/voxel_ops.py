"""The voxelization and dynamic scatter entries of `mmcv._ext`, with its argument names."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpu_prep.compat.grids import make_raw_config
from gpu_prep.compat.mmcv import group_coordinates, voxelize_cloud
from gpu_prep.ops.dynamic import reduce_segments
from gpu_prep.plugins.model_steps import get_constant


def fill_voxels(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    """Write the voxels to the first rows of the three outputs, and their count to `voxel_num`."""
    _validate_dimensions(NDim)
    grid = voxel_size.tolist(), coors_range.tolist()
    results = voxelize_cloud(points.detach(), *grid, max_voxels, max_points)
    for output, result in zip((voxels, coors, num_points_per_voxel), results, strict=True):
        output[: len(result)].copy_(result)
    voxel_num.fill_(len(results[0]))


def fill_point_cells(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    coors: Tensor,
    NDim: int = 3,
) -> None:
    """Write each point's (z, y, x), or -1 for a point outside the grid."""
    _validate_dimensions(NDim)
    size, limits = tuple(voxel_size.tolist()), tuple(coors_range.tolist())
    rows = limits[:3], size, tuple(make_raw_config(size, limits, 3).grid)
    lower, steps, grid = get_constant(rows, torch.float32, points.device)
    cells = ((points.detach()[:, :3] - lower) / steps).floor()
    is_inside = (cells >= 0) & (cells < grid)
    outside_cells: Tensor | int = -1
    if points.is_cuda:  # mmcv's kernel stops at the first axis that is outside, and leaves zeros
        outside_cells = -pad(is_inside[:, :2].cumprod(1), (1, 0), value=1)
    coors.copy_(torch.where(is_inside.all(1, keepdim=True), cells.flip(1), outside_cells))


def _validate_dimensions(dimension_count: int) -> None:
    if dimension_count != 3:
        raise ValueError(f"NDim must be 3, got {dimension_count}")


def reduce_points(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    """Each voxel's features and sorted coordinates, each point's voxel, and each voxel's size."""
    if reduce_type not in ("max", "mean", "sum"):
        raise ValueError(f"reduce_type must be 'max', 'mean' or 'sum', got {reduce_type!r}")
    point_voxel, order, spans, coordinates = group_coordinates(None, coors)
    reduction = reduce_segments(None, feats.detach(), point_voxel, order, spans, reduce_type)
    return [reduction.reduced, coordinates, point_voxel, spans[:, 1].contiguous()]


def fill_point_gradients(
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: str,
) -> None:
    """The gradient of `reduce_points`. That of a maximum goes to the first point to attain it."""
    rows = coors_idx.long() + 1  # dropped points read a first row of zeros
    if reduce_type == "mean":
        grad_reduced_feats = grad_reduced_feats / reduce_count[:, None]
    gradients = pad(grad_reduced_feats, (0, 0, 1, 0))[rows]
    if reduce_type == "max":
        maxima, point_count = pad(reduced_feats, (0, 0, 1, 0)), len(feats)
        indices = torch.arange(point_count, dtype=torch.int32, device=feats.device)[:, None]
        candidates = torch.where(feats == maxima[rows], indices, point_count)
        argmax_indices = candidates.new_full(maxima.shape, point_count)
        argmax_indices.scatter_reduce_(0, rows[:, None].expand_as(feats), candidates, "amin")
        gradients = torch.where(argmax_indices[rows] == indices, gradients, 0)
    grad_feats.copy_(gradients)


MEMBERS: dict[str, object] = {
    "dynamic_point_to_voxel_backward": fill_point_gradients,
    "dynamic_point_to_voxel_forward": reduce_points,
    "dynamic_voxelize_forward": fill_point_cells,
    "hard_voxelize_forward": fill_voxels,
}
