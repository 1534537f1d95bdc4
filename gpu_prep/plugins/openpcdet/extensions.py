"""The functions of OpenPCDet's compiled extensions, with their signatures and output arguments."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpu_prep as gp
from gpu_prep.plugins.model_steps import sanitize_boxes

# Added to each side of a box by OpenPCDet's point-in-box tests, in metres.
CPU_MARGIN, GPU_MARGIN = 1e-2, 1e-5


def compute_overlap(a: Tensor, b: Tensor, output: Tensor, paired: bool, normalize: bool) -> int:
    """Write the overlaps to `output`. A non-finite box overlaps nothing."""
    options: dict[str, Any] = {"paired": paired, "normalize": normalize, "check": False}
    if output.is_cpu:  # the database sampler makes many small calls, which cost less in NumPy
        array = gp.compute_box_iou(a.detach().numpy(), b.detach().numpy(), **options)
        np.fmax(array.reshape(output.shape), 0, out=output.numpy())
    else:
        overlap = gp.compute_box_iou(a.detach(), b.detach(), **options)
        torch.nan_to_num(overlap.view_as(output).to(output.dtype), out=output)
    return 1


def suppress_sorted_boxes(boxes: Tensor, keep: Tensor, threshold: float, metric: str) -> int:
    """Write the kept indices of boxes sorted by score to `keep`, and return their count."""
    tied_scores = boxes.new_zeros(len(boxes), dtype=torch.float32)  # ties go by ascending index
    indices = gp.apply_nms(sanitize_boxes(boxes), tied_scores, threshold, metric=metric)
    keep[: len(indices)].copy_(indices)
    return len(indices)


def find_first_boxes(boxes: Tensor, points: Tensor, box_indices: Tensor) -> int:
    """Write each point's first box, or -1, to the [B,N] `box_indices`."""
    for sample_boxes, cloud, output in zip(sanitize_boxes(boxes), points, box_indices, strict=True):
        output.copy_(gp.points_in_boxes(cloud.detach(), sample_boxes, GPU_MARGIN))
    return 1


def mask_points_per_box(boxes: Tensor, points: Tensor, masks: Tensor) -> int:
    """Write to the [M,N] `masks` whether each box contains each point. Boxes may overlap."""
    if masks.numel():
        cloud = points.detach()
        masks.copy_(gp.points_in_boxes(cloud, sanitize_boxes(boxes), CPU_MARGIN, all_boxes=True))
    return 1


def pool_intervals(
    features: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *shape: int
) -> Tensor:
    """[B,D,H,W,C] sums of the consecutive intervals of [N,C] `features`, each of one cell."""
    output = features.new_zeros(*map(int, shape), features.shape[1])
    sums = torch.segment_reduce(features, "sum", lengths=lengths, unsafe=True)
    output[_split_cells(cells[starts.long()])] = sums
    return output


def gather_pool_gradient(output_gradient: Tensor, cells: Tensor, *_: object) -> Tensor:
    return output_gradient[_split_cells(cells)]


def _split_cells(cells: Tensor) -> tuple[Tensor, ...]:
    x, y, z, sample = cells.long().unbind(1)
    return sample, z, x, y


def rank_within_groups(groups: Tensor, ranks: Tensor) -> int:
    """Number each group's members from 0, in input order. The extension's order is arbitrary."""
    sorted_groups, order = groups.sort(stable=True)
    group_starts = torch.searchsorted(sorted_groups, sorted_groups)
    ranks[order] = (torch.arange(len(groups), device=groups.device) - group_starts).to(ranks.dtype)
    return 1


def _bind_overlap(paired: bool, normalize: bool) -> Callable[..., int]:
    return functools.partial(compute_overlap, paired=paired, normalize=normalize)


# The members of each extension module, by its name under `pcdet.ops`.
EXTENSIONS: dict[str, dict[str, object]] = {
    "iou3d_nms.iou3d_nms_cuda": {
        "boxes_overlap_bev_gpu": _bind_overlap(paired=False, normalize=False),
        "boxes_aligned_overlap_bev_gpu": _bind_overlap(paired=True, normalize=False),
        "paired_boxes_overlap_bev_gpu": _bind_overlap(paired=True, normalize=False),
        "boxes_iou_bev_gpu": _bind_overlap(paired=False, normalize=True),
        "boxes_iou_bev_cpu": _bind_overlap(paired=False, normalize=True),
        "boxes_aligned_iou_bev_cpu": _bind_overlap(paired=True, normalize=True),
        "nms_gpu": functools.partial(suppress_sorted_boxes, metric="bev"),
        "nms_normal_gpu": functools.partial(suppress_sorted_boxes, metric="axis-aligned"),
    },
    "roiaware_pool3d.roiaware_pool3d_cuda": {
        "points_in_boxes_gpu": find_first_boxes,
        "points_in_boxes_cpu": mask_points_per_box,
    },
    "bev_pool.bev_pool_ext": {
        "bev_pool_forward": pool_intervals,
        "bev_pool_backward": gather_pool_gradient,
    },
    "ingroup_inds.ingroup_inds_cuda": {"forward": rank_within_groups},
    "roipoint_pool3d.roipoint_pool3d_cuda": {},
    "pointnet2.pointnet2_batch.pointnet2_batch_cuda": {},
    "pointnet2.pointnet2_stack.pointnet2_stack_cuda": {},
}
