"""The box, IoU and NMS entries of `mmcv._ext`, with its argument names and output arguments."""

import functools
from typing import Any

import torch
from torch import Tensor

import gpu_prep as gp
from gpu_prep.plugins.model_steps import sanitize_boxes


def convert_rectangles(centers: Tensor, sizes: Tensor, headings: Tensor | None = None) -> Tensor:
    """[...,7] boxes of height 1, from [...,2] centres and sizes and [...,1] headings."""
    zeros = torch.zeros_like(centers[..., :1])
    columns = centers, zeros, sizes, zeros + 1, zeros if headings is None else headings
    return sanitize_boxes(torch.cat(columns, -1))


def convert_corners(corners: Tensor, headings: Tensor | None = None, offset: int = 0) -> Tensor:
    """As `convert_rectangles`, from x1, y1, x2, y2 before the rotation. `offset` pads the sizes."""
    lower, upper = corners[..., :2].float(), corners[..., 2:4].float()
    return convert_rectangles((lower + upper) / 2, upper - lower + offset, headings)


def _convert_rotated(rectangles: Tensor) -> Tensor:
    return convert_rectangles(rectangles[:, :2], rectangles[:, 2:4], rectangles[:, 4:5])


def _project_boxes(boxes: Tensor) -> Tensor:
    """mmcv's BEV ops read neither z nor the height."""
    return convert_rectangles(boxes[:, :2], boxes[:, 3:5], boxes[:, 6:7])


def compute_rotated_iou(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    """Write the intersection over the union or, for `mode_flag` 1, over the area of `boxes1`."""
    first, second = _convert_rotated(boxes1), _convert_rotated(boxes2)
    overlap = gp.compute_box_iou(
        first, second, paired=aligned, normalize=not mode_flag, check=False
    )
    if mode_flag:
        areas = first[:, 3] * first[:, 4]
        overlap = torch.where(overlap > 0, overlap / (areas if aligned else areas[:, None]), 0)
    ious.copy_(overlap.view_as(ious))


def compute_bev_overlap(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> None:
    first, second = _project_boxes(boxes_a), _project_boxes(boxes_b)
    ans_iou.copy_(gp.compute_box_iou(first, second, normalize=False, check=False))


def suppress_corner_boxes(
    boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int
) -> Tensor:
    """The kept indices of [N,4] corners, by descending score."""
    ranks = scores.detach().float().nan_to_num(torch.inf)  # as torch.sort ranks NaN
    rectangles = convert_corners(boxes, offset=offset)
    return gp.apply_nms(rectangles, ranks, iou_threshold, metric="axis-aligned")


def suppress_rotated_boxes(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    """The kept indices of [N,5] rectangles. Like mmcv's kernels, it ignores `labels`."""
    return order[_suppress_in_order(_convert_rotated(dets_sorted), iou_threshold, "bev")]


def suppress_sorted_boxes(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float, metric: str
) -> None:
    """Write the kept indices of [N,7] boxes sorted by score to `keep`, and their count."""
    indices = _suppress_in_order(_project_boxes(boxes), nms_overlap_thresh, metric)
    keep[: len(indices)].copy_(indices)
    num_out.fill_(len(indices))


def _suppress_in_order(boxes: Tensor, threshold: float, metric: str) -> Tensor:
    tied_scores = boxes.new_zeros(len(boxes))  # ties go by ascending index
    return gp.apply_nms(boxes, tied_scores, threshold, metric=metric)


def find_first_boxes(boxes: Tensor, points: Tensor, box_indices: Tensor) -> None:
    """Write each point's first box, or -1, to the [B,N] `box_indices`."""
    for sample_boxes, cloud, output in zip(boxes, points, box_indices, strict=True):
        output.copy_(_find_points(sample_boxes, cloud, all_boxes=False))


def mask_boxes_per_point(boxes: Tensor, points: Tensor, masks: Tensor) -> None:
    """Write to the [B,N,M] `masks` whether each point is in each box."""
    for sample_boxes, cloud, output in zip(boxes, points, masks, strict=True):
        mask_points_per_box(sample_boxes, cloud, output.T)


def mask_points_per_box(boxes: Tensor, points: Tensor, masks: Tensor) -> None:
    """Write to the [M,N] `masks` whether each box contains each point."""
    masks.copy_(_find_points(boxes, points, all_boxes=True))


def _find_points(boxes: Tensor, points: Tensor, all_boxes: bool) -> Any:
    boxes, points = sanitize_boxes(boxes), points.detach()
    return gp.points_in_boxes(points, boxes, z="bottom", all_boxes=all_boxes, check=False)


MEMBERS: dict[str, object] = {
    "box_iou_rotated": compute_rotated_iou,
    "iou3d_boxes_overlap_bev_forward": compute_bev_overlap,
    "iou3d_nms3d_forward": functools.partial(suppress_sorted_boxes, metric="bev"),
    "iou3d_nms3d_normal_forward": functools.partial(suppress_sorted_boxes, metric="axis-aligned"),
    "nms": suppress_corner_boxes,
    "nms_rotated": suppress_rotated_boxes,
    "points_in_boxes_all_forward": mask_boxes_per_point,
    "points_in_boxes_cpu_forward": mask_points_per_box,
    "points_in_boxes_part_forward": find_first_boxes,
}
