"""Calls that between them run the kernels of centre targets and anchor matching."""

import functools
from collections.abc import Iterator
from typing import Any

import gpu_prep as gp
from testkit import target_workloads
from testkit.check import Check, OpWithInputs


def _prepare_center_targets(full_size: bool, _point_count: int) -> OpWithInputs:
    config, stride = gp.load_config("centerpoint-nuscenes"), 2 if full_size else 32
    (boxes,), (labels,) = target_workloads.create_nuscenes_batch(1, 300 if full_size else 6)
    class_count = 10 if full_size else 2

    def op(backend: str, boxes: Any, labels: Any) -> Any:
        batch = [boxes, boxes[:0], boxes[1:4]], [labels, labels[:0], labels[1:4]]
        return gp.build_center_targets(
            *batch, config, class_count, stride, "clamp", check=False, backend=backend
        )

    return op, [boxes, labels % class_count]


def _prepare_anchor_matching(full_size: bool, _point_count: int) -> OpWithInputs:
    anchors = target_workloads.generate_kitti_anchors(2 if full_size else 48)
    (boxes,), (labels,) = target_workloads.create_kitti_batch((200 if full_size else 6,))
    if not full_size:
        boxes[:, 3:5] *= 8
    thresholds = target_workloads.KITTI_THRESHOLDS

    def op(backend: str, anchors: Any, anchor_labels: Any, boxes: Any, labels: Any) -> Any:
        batch = boxes.reshape(2, -1, 7), labels.reshape(2, -1)
        return [
            gp.match_anchors(anchors, anchor_labels, *batch, *thresholds, rule, backend=backend)
            for rule in ("openpcdet", "mmdet")
        ]

    return op, [*anchors, boxes, labels]


def list_checks(full_size: bool) -> Iterator[Check]:
    """As `kernel_checks.checks`."""
    yield Check("centre targets", functools.partial(_prepare_center_targets, full_size))
    yield Check("anchor matching", functools.partial(_prepare_anchor_matching, full_size))
