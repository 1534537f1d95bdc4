"""Drop-in replacements for `mmcv.ops.Voxelization` and `mmcv.ops.DynamicScatter`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpu_prep.compat.grids import make_raw_config
from gpu_prep.core.arrays import Array, ArraySpec, get_dtype_name, to_torch
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.dynamic import dynamic_voxelize, reduce_segments
from gpu_prep.ops.operator import create_dynamic_size, define_operator
from gpu_prep.ops.voxelize import voxelize


class Voxelization(nn.Module):
    """Deterministic voxelization. If a limit is -1, it returns each point's (z, y, x), or -1."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.max_num_points, self.deterministic = max_num_points, deterministic
        self.max_voxels = (
            tuple(max_voxels) if isinstance(max_voxels, Sequence) else (max_voxels,) * 2
        )
        self.grid_size = torch.tensor(make_raw_config(voxel_size, point_cloud_range, 3).grid)
        self.pcd_shape = [1, self.grid_size[1], self.grid_size[0]]

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        grid = self.voxel_size, self.point_cloud_range
        limits = self.max_voxels[0 if self.training else 1], self.max_num_points
        if -1 not in limits:
            return voxelize_cloud(input, *grid, *limits)
        voxels = dynamic_voxelize(input, make_raw_config(*grid, int(input.shape[-1])))
        cells = nn.functional.pad(voxels.coordinates[:, 1:], (0, 0, 1, 0), value=-1)
        return cells[voxels.point_voxel + 1]


def voxelize_cloud(
    points: Tensor,
    voxel_size: Sequence[float],
    point_cloud_range: Sequence[float],
    max_voxels: int,
    max_points: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Voxels [P,T,F] in the dtype of `points`, their (z, y, x) cells and their point counts."""
    grid, limits = (voxel_size, point_cloud_range), (max_voxels, max_points)
    if points.dtype != torch.float64:
        voxels = voxelize(points, make_raw_config(*grid, int(points.shape[-1]), *limits))
        features = voxels.features.to(points.dtype)
    else:  # voxelize the row indices, from 1, split into two columns that float32 holds exactly
        indices = torch.arange(1, points.shape[0] + 1, device=points.device)[:, None]
        columns = points[:, :3].float(), (indices >> 16).float(), (indices & 65535).float()
        voxels = voxelize(torch.cat(columns, 1), make_raw_config(*grid, 5, *limits))
        rows = voxels.features[..., 3].long() * 65536 + voxels.features[..., 4].long()
        features = nn.functional.pad(points.detach(), (0, 0, 1, 0))[rows]
    return features, voxels.coordinates[:, 1:].contiguous(), voxels.num_points


class DynamicScatter(nn.Module):
    """The mean or maximum of the points that share a coordinate, sorted by coordinate."""

    def __init__(
        self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """`coors` is [N,3], or [N,4] with the batch first. Rows with a negative are dropped."""
        if coors.ndim != 2 or coors.shape[1] not in (3, 4) or coors.is_floating_point():
            raise ValueError(
                "coors must be integers of shape [N,3] or [N,4], "
                f"got {coors.dtype} of shape {list(coors.shape)}"
            )
        point_voxel, order, spans, coordinates = group_coordinates(None, coors)
        reduction = "mean" if self.average_points else "max"
        reduced, _ = reduce_segments(None, points, point_voxel, order, spans, reduction)
        return reduced, coordinates

    def forward_single(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(points, coors)


def _infer_groups(coors: Array) -> list[ArraySpec]:
    point_shape, voxel_count = coors.shape[:1], create_dynamic_size()
    tables = [ArraySpec(shape, "int32") for shape in (point_shape, point_shape, (voxel_count, 2))]
    return [*tables, ArraySpec((voxel_count, coors.shape[1]), get_dtype_name(coors))]


@define_operator(_infer_groups, inputs=["coors"])
def group_coordinates(ctx: BackendContext, coors: Array) -> list[Array]:
    """The index tables of `DynamicVoxels` and the coordinates, sorted by coordinate."""
    if ctx.backend == "cpu":
        coors_int32 = ctx.to_contiguous(coors, "int32")
        if coors_int32 is coors or (coors_int32 == coors).all():
            tables = ctx.get_kernels("coordinates").group(coors_int32)
            if tables is not None:
                return [*tables[:3], tables[3].astype(coors.dtype, copy=False)]
    return list(map(ctx.to_backend_array, _group_as_points(to_torch(coors))))


def _group_as_points(coors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    column_count = coors.shape[1]
    rows = torch.cat([coors.new_zeros(len(coors), 4 - column_count), coors], 1).long()
    # The coordinates become points on a unit grid, with the batch folded into z.
    maxima = nn.functional.pad(rows, (0, 0, 0, 1)).amax(0).tolist()
    batch_size, depth, height, width = (n + 1 for n in maxima)
    layer = torch.where((rows < 0).any(1), -1, rows[:, 0] * depth + rows[:, 1])
    config = make_raw_config((1, 1, 1), (0, 0, 0, width, height, batch_size * depth), 3)
    voxels = dynamic_voxelize(torch.stack([rows[:, 3], rows[:, 2], layer], 1).float(), config)
    _, layer, y, x = voxels.coordinates.long().unbind(1)
    order = ((layer * height + y) * width + x).argsort()
    coordinates = torch.stack([layer // depth, layer % depth, y, x][4 - column_count :], 1)
    rank = nn.functional.pad(order.argsort().int(), (0, 1), value=-1)
    return (
        rank[voxels.point_voxel],
        voxels._order,
        voxels._spans[order],
        coordinates[order].to(coors.dtype),
    )
