"""Training targets on a GPU: no synchronization, replayed launches, and graph capture."""

from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from gpu_prep.tools.timing.measure import make_byte_verifier
from testkit import target_workloads
from testkit.gpu_paths import forbid_synchronization

CONFIG = gp.load_config("pointpillars-kitti")
ANCHORS = target_workloads.generate_kitti_anchors(16)


def _upload(arrays: Any) -> list[torch.Tensor]:
    return [torch.from_numpy(array).cuda() for array in arrays]


def _build_targets(anchors: Any, anchor_labels: Any, boxes: Any, labels: Any) -> Any:
    matches = gp.match_anchors(
        anchors, anchor_labels, boxes, labels, *target_workloads.KITTI_THRESHOLDS
    )
    return matches, gp.build_center_targets(boxes, labels, CONFIG, 3, 16)


def check_ragged_targets_do_not_synchronize() -> None:
    """The labels, and the boxes of `match_anchors`, may also be on the host."""
    boxes, labels = target_workloads.create_kitti_batch((0, 9, 40))
    anchors, device_boxes, device_labels = _upload(ANCHORS), _upload(boxes), _upload(labels)
    expected = _build_targets(ANCHORS.boxes, ANCHORS.labels, boxes, labels)
    _build_targets(anchors[0], anchors[1], device_boxes, device_labels)  # compiles the kernels
    with forbid_synchronization():
        on_device = _build_targets(anchors[0], anchors[1], device_boxes, device_labels)
        host_labels = _build_targets(anchors[0], ANCHORS.labels, device_boxes, labels)
        matches = gp.match_anchors(
            anchors[0], anchors[1], boxes, labels, *target_workloads.KITTI_THRESHOLDS
        )
    for actual in (on_device, host_labels, (matches, on_device[1])):
        make_byte_verifier(expected)(actual)


def check_padded_targets_follow_their_inputs() -> None:
    """From the third call the launches are replayed. A graph then reads changed boxes."""
    anchors = _upload(ANCHORS)
    boxes, labels = map(np.stack, target_workloads.create_kitti_batch((12,) * 10))
    batches = [(boxes[start : start + 2], labels[start : start + 2]) for start in range(0, 10, 2)]
    device_batches = list(map(_upload, batches))
    results = [_build_targets(*anchors, *batch) for batch in device_batches[:-1]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results.append(_build_targets(*anchors, *device_batches[0]))
    for captured, source in zip(device_batches[0], device_batches[-1], strict=True):
        captured.copy_(source)
    graph.replay()
    for batch, actual in zip(batches, results, strict=True):
        make_byte_verifier(_build_targets(*ANCHORS, *batch))(actual)
