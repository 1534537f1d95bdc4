"""Calls that together run the kernels of `convert_boxes`, `compute_box_iou` and `apply_nms`."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from testkit.check import Check, OpWithInputs
from testkit.detections import simulate_candidates, simulate_objects


def _simulate(count: int, seed: int = 0) -> tuple[np.ndarray, ...]:
    return simulate_candidates(simulate_objects(count // 20 + 1), count, seed)


def _prepare_conversion(points: int) -> OpWithInputs:
    boxes = np.random.default_rng(0).normal(0, 9, (points // 10 + 2, 10)).astype(np.float32)
    boxes[0], boxes[1, 2:7] = np.nan, 1e-40

    def op(backend: str, rows: torch.Tensor) -> Any:
        return gp.convert_boxes(rows, "mmdet3d", "centerpoint", backend)

    return op, [boxes]


def _prepare_iou(mode: str, paired: bool, points: int) -> OpWithInputs:
    a = _simulate(points // 200 + 9)[0]
    b = a + np.float32(0.25) if paired else _simulate(len(a), 1)[0][3:]

    def op(backend: str, *boxes: torch.Tensor) -> Any:
        leaves = [rows.detach().requires_grad_() for rows in boxes]
        iou = gp.compute_box_iou(leaves[0], leaves[1], mode, paired, backend=backend, check=False)
        return iou.detach(), torch.autograd.grad(iou, leaves, iou.detach())

    return op, [a, b]


def _prepare_nms(metric: str, labelled: bool, points: int) -> OpWithInputs:
    boxes, scores, labels = _simulate(points // 25 + 9)

    def op(backend: str, *arrays: torch.Tensor) -> Any:
        batches = [[array[:5], array[5:]] for array in arrays]
        labels = batches[2] if labelled else None
        limits = {"max_output": len(boxes) // 2, "backend": backend, "padded": True}
        return gp.apply_nms(batches[0], batches[1], 0.3, labels, metric, **limits)  # type: ignore[call-overload]

    return op, [boxes, scores, labels]


def list_checks(full_size: bool) -> Iterator[Check]:
    """As `kernel_checks.checks`. Their sizes follow from the number of points alone."""
    yield Check("convert_boxes", _prepare_conversion)
    yield Check("compute_box_iou bev", functools.partial(_prepare_iou, "bev", False))
    yield Check("compute_box_iou 3d paired", functools.partial(_prepare_iou, "3d", True))
    yield Check("apply_nms bev", functools.partial(_prepare_nms, "bev", True))
