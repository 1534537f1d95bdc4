"""Training targets by the frameworks' algorithms: a dense IoU matrix, and a loop over the boxes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import gpu_prep as gp


def _compute_rectangles(boxes: Tensor) -> tuple[Tensor, Tensor]:
    angle = boxes[:, 6:7] - (boxes[:, 6:7] / math.pi + 0.5).floor() * math.pi
    half = torch.where(angle.abs() < math.pi / 4, boxes[:, 3:5], boxes[:, 3:5].flip(1)) / 2
    return boxes[:, :2] - half, boxes[:, :2] + half


def match_anchors(
    anchors: Tensor,
    anchor_labels: Tensor,
    boxes: Sequence[Tensor],
    labels: Sequence[Tensor],
    positive_iou: Sequence[float],
    negative_iou: Sequence[float],
) -> Tensor:
    """OpenPCDet's rule, with one matrix for each class and sample."""
    matches = anchors.new_full((len(boxes), len(anchors)), -1, dtype=torch.int32)
    for label, (positive, negative) in enumerate(zip(positive_iou, negative_iou, strict=True)):
        rows = (anchor_labels == label).nonzero()[:, 0]
        low, high = _compute_rectangles(anchors[rows])
        for sample, sample_labels in enumerate(labels):
            indices = (sample_labels == label).nonzero()[:, 0]
            if not len(indices):
                continue
            box_low, box_high = _compute_rectangles(boxes[sample][indices])
            x_overlap, y_overlap = (
                high[:, axis, None].minimum(box_high[:, axis])
                - low[:, axis, None].maximum(box_low[:, axis])
                for axis in range(2)
            )
            intersection = x_overlap.clamp_min(0) * y_overlap.clamp_min(0)
            areas = (high - low).prod(1, keepdim=True) + (box_high - box_low).prod(1)
            iou = intersection / (areas - intersection)
            (best_iou, best_box), highest = iou.max(1), iou.amax(0)
            is_forced = (iou == torch.where(highest > 0, highest, -1)).any(1)
            unmatched = torch.where(best_iou < negative, -1, -2)
            is_positive = is_forced | (best_iou >= positive)
            matches[sample, rows] = torch.where(is_positive, indices[best_box], unmatched).int()
    return matches


def build_center_targets(
    boxes: Sequence[Tensor],
    labels: Sequence[Tensor],
    config: gp.VoxelConfig,
    class_count: int,
    stride: int,
) -> list[Tensor]:
    """For samples of equal length on a square grid. Like OpenPCDet, it works on the host."""
    batch, side = torch.stack(list(boxes)).cpu(), config.grid[0] // stride
    centers = (batch[..., :2] - config.point_cloud_range[0]) / config.voxel_size[0] / stride
    centers = centers.clamp(0, side - 0.5)
    cells, sizes = centers.int(), batch[..., 3:5] / config.voxel_size[0] / stride
    b = -0.2 * sizes.sum(2)
    radii = ((b + (b * b + 1.44 * sizes.prod(2)).sqrt()) / 2).int().clamp_min(2)
    heatmap = torch.zeros(len(batch), class_count, side, side)
    for sample, sample_labels in enumerate(labels):
        rows = zip(
            sample_labels.tolist(), cells[sample].tolist(), radii[sample].tolist(), strict=True
        )
        for label, (x, y), radius in rows:
            top, left = max(y - radius, 0), max(x - radius, 0)
            window = heatmap[sample, label, top : y + radius + 1, left : x + radius + 1]
            dy = torch.arange(top - y, top - y + window.shape[0])[:, None]
            dx = torch.arange(left - x, left - x + window.shape[1])
            window.clamp_min_(((dx * dx + dy * dy) * (-18 / (2 * radius + 1) ** 2)).exp())
    heading = batch[..., 6:7]
    values = centers - cells, batch[..., 2:3], batch[..., 3:6].log(), heading.sin(), heading.cos()
    targets = heatmap, cells[..., 1] * side + cells[..., 0], torch.cat([*values, batch[..., 7:]], 2)
    return [array.to(boxes[0].device) for array in targets]
