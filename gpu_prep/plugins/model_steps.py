"""Tensor operations that the models of several frameworks have in common."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gpu_prep as gp
from gpu_prep.compat.grids import make_raw_config


@functools.lru_cache(maxsize=64)
def get_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that is copied to `device` only once, since each copy synchronizes."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def sanitize_boxes(boxes: Tensor) -> Tensor:
    """Float32 [...,7] boxes, in which each non-finite box has negative sizes and so is empty.

    An untrained model predicts such boxes. The extensions accept them, and gpu-prep's ops do not.
    """
    boxes = boxes.detach()[..., :7].float()
    return torch.where(boxes.isfinite().all(-1, keepdim=True), boxes, -1)


def get_grid_config(
    voxel_size: Sequence[float], point_cloud_range: Sequence[float], width: int, height: int
) -> gp.VoxelConfig:
    """A grid of `width` by `height` cells from the range's lower corner, whatever its upper one."""
    size = [float(voxel_size[0]), float(voxel_size[1]), 1.0]
    lower = [float(point_cloud_range[0]), float(point_cloud_range[1]), 0.0]
    upper = lower[0] + width * size[0], lower[1] + height * size[1], 1.0
    return make_raw_config(size, [*lower, *upper], 3)


def scatter_pillars(
    features: Tensor, coordinates: Tensor, batch_size: int, rows: int, columns: int
) -> Tensor | None:
    """The [B,C,rows,columns] canvas, or None for inputs that only the framework's code accepts."""
    if features.ndim != 2 or features.dtype == torch.float64 or torch.jit.is_tracing():
        return None
    coordinates = coordinates.int()
    samples = torch.arange(batch_size, dtype=torch.int32, device=features.device)
    counts = (coordinates[:, 0] == samples[:, None]).sum(1, dtype=torch.int32)
    try:
        return gp.pillar_scatter(features, coordinates, counts, rows, columns, layout="nchw")
    except ValueError:  # another encoder's pillars need not be ordered by sample
        return None


def gather_peaks(logits: Tensor, maps: Sequence[Tensor], count: int) -> tuple[Tensor, ...]:
    """The `count` highest scores of each [C,H,W] heatmap, their channels and their values.

    The values are the channels of `maps`, [B,count,V]. The first two are x and y offsets, to which
    the peak's column and row are added.
    """
    height, width = logits.shape[2:]
    scores, indices = logits.sigmoid().flatten(1).topk(count)
    cells, channels = indices % (height * width), indices // (height * width)
    planes = torch.cat(list(maps), 1).flatten(2)
    values = planes.gather(2, cells[:, None].expand(-1, planes.shape[1], -1)).transpose(1, 2)
    centers = torch.stack([cells % width, cells // width], -1).float() + values[..., :2]
    return scores, channels, torch.cat([centers, values[..., 2:]], -1)
