"""Batches of labelled boxes on the CPU: padding a ragged batch, and the test for a usable row."""

from typing import Any

import numpy as np

from gpu_prep.core.checks import FLOAT32_MAX
from gpu_prep.core.sample_specs import MAX_HEADING
from gpu_prep.cpu.jit import helper


def pad_batch(
    boxes: list[np.ndarray],
    labels: list[np.ndarray],
    padded_boxes: np.ndarray,
    padded_labels: np.ndarray,
) -> None:
    """Copy each sample's leading columns. The remaining rows get zeros and the label -1."""
    padded_boxes.fill(0)
    padded_labels.fill(-1)
    for sample, (sample_boxes, sample_labels) in enumerate(zip(boxes, labels, strict=True)):
        padded_boxes[sample, : len(sample_boxes)] = sample_boxes[:, : padded_boxes.shape[2]]
        padded_labels[sample, : len(sample_labels)] = sample_labels


@helper
def is_valid_box(boxes: Any, index: int, label: int, label_count: int) -> bool:
    """Whether the label is in range, the row is finite, and its length and width are positive."""
    valid = (label >= 0) & (label < label_count) & (abs(boxes[index, 6]) <= MAX_HEADING)
    for column in range(6):
        valid &= abs(boxes[index, column]) <= np.float32(FLOAT32_MAX)
    return valid & (boxes[index, 3] > 0) & (boxes[index, 4] > 0)
