"""Rotated IoU and NMS in plain torch, as a project without a CUDA extension computes them.

Bounding circles reject distant pairs. The vertices of an intersection are the corners of each box
inside the other and the crossings of their edges, which are sorted by angle for the shoelace sum.
"""

import torch
from torch import Tensor

TOLERANCE = 1e-5  # metres


def _compute_corners(boxes: Tensor, centres: Tensor) -> Tensor:
    signs = boxes.new_tensor([[1, -1], [1, 1], [-1, 1], [-1, -1]])
    along, across = (signs * boxes[:, None, 3:5] / 2).unbind(-1)
    cos, sin = boxes[:, 6:7].cos(), boxes[:, 6:7].sin()
    offsets = torch.stack([along * cos - across * sin, along * sin + across * cos], -1)
    return centres[:, None] + offsets


def _cross(u: Tensor, v: Tensor) -> Tensor:
    return u[..., 0] * v[..., 1] - u[..., 1] * v[..., 0]


def _compute_paired_iou(a: Tensor, b: Tensor) -> Tensor:
    p = _compute_corners(a, torch.zeros_like(a[:, :2]))[:, :, None]
    q = _compute_corners(b, b[:, :2] - a[:, :2])[:, None]
    p_edges, q_edges = p.roll(-1, 1) - p, q.roll(-1, 2) - q
    p_sides, q_sides = _cross(q_edges, p - q), _cross(p_edges, q - p)
    determinant = _cross(p_edges, q_edges)
    s, t = p_sides / determinant, -q_sides / determinant
    crosses = (s > 0) & (s < 1) & (t > 0) & (t < 1)
    vertices = torch.cat([p[:, :, 0], q[:, 0], (p + s[..., None] * p_edges).flatten(1, 2)], 1)
    inside = (p_sides > -TOLERANCE).all(2), (q_sides > -TOLERANCE).all(1)
    mask = torch.cat([*inside, crosses.flatten(1)], 1)[..., None]
    vertices = vertices.where(mask, 0)
    vertices = vertices - vertices.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    angles = torch.atan2(vertices[..., 1:], vertices[..., :1]).where(mask, 9)
    angles, order = angles.sort(1)
    vertices = vertices.take_along_dim(order, 1)
    vertices = vertices.where(angles < 9, vertices[:, :1])
    area = _cross(vertices, vertices.roll(-1, 1)).sum(1) / 2
    return area / (a[:, 3] * a[:, 4] + b[:, 3] * b[:, 4] - area)


def _find_near_pairs(a: Tensor, b: Tensor) -> Tensor:
    radii = a[:, None, 3:5].norm(dim=-1) / 2 + b[:, 3:5].norm(dim=-1) / 2
    return (a[:, :1] - b[:, 0]).square() + (a[:, 1:2] - b[:, 1]).square() < radii.square()


def compute_box_iou(a: Tensor, b: Tensor) -> Tensor:
    rows, columns = _find_near_pairs(a, b).nonzero(as_tuple=True)
    iou = a.new_zeros(len(a), len(b))
    iou[rows, columns] = _compute_paired_iou(a[rows], b[columns])
    return iou


def apply_nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Compute all conflicts on the device and select on the host, as the frameworks do."""
    order = scores.argsort(descending=True, stable=True)
    if boxes.is_cpu and len(boxes) > 1000:  # it is then faster to compare only the kept boxes
        kept = []
        while len(order):
            kept.append(order[0])
            order = order[1:][compute_box_iou(boxes[order[:1]], boxes[order[1:]])[0] <= threshold]
        return torch.stack(kept)
    boxes = boxes[order]
    conflicts = _find_near_pairs(boxes, boxes).triu(1)
    rows, columns = conflicts.nonzero(as_tuple=True)
    conflicts[rows, columns] = _compute_paired_iou(boxes[rows], boxes[columns]) > threshold
    matrix, keep = conflicts.cpu().numpy(), torch.ones(len(boxes), dtype=torch.bool).numpy()
    for row in range(len(boxes)):
        if keep[row]:
            keep &= ~matrix[row]
    return order[torch.from_numpy(keep).to(order.device)]
