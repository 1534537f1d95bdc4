"""Anchor matching on the CPU.

Anchors are processed in blocks, as a structure of arrays on which loops vectorize. Consecutive
anchors of a grid are neighbours, so the bounding rectangle of a block culls nearly all boxes.

The first pass applies the thresholds. It also records each box's highest IoU, and the first and
last block that attain it. The second pass revisits only those blocks, and makes the anchors with
that IoU positive.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int32, int64, types

from gpu_prep.core.sample_specs import MAX_HEADING
from gpu_prep.core.target_specs import BACKGROUND, IGNORED, MIN_UNION, PI, QUARTER_PI, MatchSpec
from gpu_prep.core.threads import get_num_threads, run_tasks
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.labelled_boxes import is_valid_box
from gpu_prep.cpu.simd.intrinsics import allocate_local_array

BLOCK = 128  # anchors
BLOCK_WORDS = 4 * BLOCK  # a block's rectangles: planes of x_min, y_min, x_max and y_max
MIN_BLOCKS_PER_THREAD = 256
_VARIANT = BACKGROUND, IGNORED, MIN_UNION, MAX_HEADING


def match_anchors(
    anchors: np.ndarray,
    anchor_labels: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    spec: MatchSpec,
    matches: np.ndarray,
) -> None:
    """Fill `matches` for a padded batch."""
    block_count, (batch_size, box_count) = -(-len(anchors) // BLOCK), labels.shape
    span_count = max(min(get_num_threads(), block_count // MIN_BLOCKS_PER_THREAD), 1)
    rectangles = np.empty((batch_size, 4 * box_count), np.float32)
    labels = labels.astype(np.int64)  # a copy, in which an invalid box gets -1
    _compile_box_kernel()(boxes, spec.label_count, spec.mmdet_rule, labels, rectangles)
    thresholds = np.array([spec.positive_iou, spec.negative_iou, spec.min_positive_iou], np.float32)
    bounds = np.empty((block_count, 4), np.float32)
    highest_iou = np.zeros((span_count, batch_size, box_count), np.float32)
    block_ranges = np.empty((span_count, batch_size, box_count, 2), np.int32)
    inputs = (
        anchors,
        anchor_labels,
        rectangles,
        labels,
        thresholds,
        spec.label_count,
        spec.mmdet_rule,
    )
    apply_thresholds, force_matches = _compile_match_kernels(anchor_labels.dtype.name)

    def match_span(span: int) -> None:
        start, stop = block_count * span // span_count, block_count * (span + 1) // span_count
        outputs = bounds, highest_iou[span], block_ranges[span], matches
        apply_thresholds(*inputs, start, stop, *outputs)

    run_tasks(match_span, span_count)
    force_matches(*inputs, bounds, highest_iou, highest_iou.max(0), block_ranges, matches)


@helper
def _compute_rectangle(boxes: Any, index: int, mmdet_rule: bool) -> Any:
    """The box rotated to the nearest axis. The frameworks differ at exactly 45 degrees."""
    heading, half = boxes[index, 6], float32(0.5)
    angle = abs(heading - np.floor(heading / float32(PI) + half) * float32(PI))
    swap = (angle > float32(QUARTER_PI)) | ((angle == float32(QUARTER_PI)) & (not mmdet_rule))
    length, width = boxes[index, 3] * half, boxes[index, 4] * half
    half_x, half_y = width if swap else length, length if swap else width
    x, y = boxes[index, 0], boxes[index, 1]
    return x - half_x, y - half_y, x + half_x, y + half_y


@helper
def _read_rectangle(planes: Any, index: int, stride: int) -> Any:
    return (
        planes[index],
        planes[index + stride],
        planes[index + 2 * stride],
        planes[index + 3 * stride],
    )


@helper
def _minimum(a: Any, b: Any) -> Any:
    return a if a < b else b


@helper
def _maximum(a: Any, b: Any) -> Any:
    return a if a > b else b


@helper
def _intersects(a: Any, b: Any) -> bool:
    return (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])


@helper
def _compute_iou(a: Any, b: Any) -> Any:
    """In the frameworks' order of operations. It is 0, and not NaN, if an area overflows."""
    x_overlap = _minimum(a[2], b[2]) - _maximum(a[0], b[0])
    y_overlap = _minimum(a[3], b[3]) - _maximum(a[1], b[1])
    intersection = x_overlap * y_overlap
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    iou = intersection / _maximum(float32(MIN_UNION), union)
    return iou if (x_overlap > 0) & (iou > 0) else float32(0)


@helper
def _load_block(inputs: Any, block: int, planes: Any, block_labels: Any) -> int:
    """Return the block's anchor count. An invalid anchor gets an empty rectangle and label -1."""
    anchors, anchor_labels, label_count, mmdet_rule = inputs
    start = block * BLOCK
    count = min(BLOCK, len(anchors) - start)
    rows, row_labels = anchors[start : start + count], anchor_labels[start : start + count]
    infinity = float32(np.inf)
    for i in range(count):
        valid = is_valid_box(rows, i, row_labels[i], label_count)
        x_min, y_min, x_max, y_max = _compute_rectangle(rows, i, mmdet_rule)
        block_labels[i] = int32(row_labels[i]) if valid else int32(-1)
        planes[i] = x_min if valid else infinity
        planes[BLOCK + i] = y_min if valid else infinity
        planes[2 * BLOCK + i] = x_max if valid else -infinity
        planes[3 * BLOCK + i] = y_max if valid else -infinity
    for i in range(count, BLOCK):
        block_labels[i] = -1
        for plane in range(4):
            planes[plane * BLOCK + i] = planes[plane * BLOCK]
    return count


@helper
def _reduce_minimum(planes: Any, plane: int, sign: Any, lanes: Any) -> Any:
    """The minimum of `sign * plane`, times `sign`. LLVM vectorizes no float reduction itself."""
    for lane in range(16):
        lanes[lane] = sign * planes[plane * BLOCK + lane]
    for start in range(16, BLOCK, 16):
        for lane in range(16):
            lanes[lane] = _minimum(lanes[lane], sign * planes[plane * BLOCK + start + lane])
    result = lanes[0]
    for lane in range(1, 16):
        result = _minimum(result, lanes[lane])
    return sign * result


@helper
def _find_best_box(anchor: Any, label: int, rectangles: Any, labels: Any) -> int:
    best_box, best_iou = BACKGROUND, float32(0)
    for box in range(len(labels)):
        if labels[box] == label:
            iou = _compute_iou(anchor, _read_rectangle(rectangles, box, len(labels)))
            if iou > best_iou:
                best_box, best_iou = box, iou
    return best_box


@functools.cache
def _compile_box_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("float32", 3), int64, types.boolean),
        *(make_output_type("int64", 2), make_output_type("float32", 2)),
        variant=_VARIANT,
    )
    def compute_box_rectangles(
        boxes: Any, label_count: int, mmdet_rule: bool, labels: Any, rectangles: Any
    ) -> None:
        box_count = boxes.shape[1]
        for sample in range(len(boxes)):
            for box in range(box_count):
                if not is_valid_box(boxes[sample], box, labels[sample, box], label_count):
                    labels[sample, box] = -1
                rectangle = _compute_rectangle(boxes[sample], box, mmdet_rule)
                for plane in range(4):
                    rectangles[sample, plane * box_count + box] = rectangle[plane]

    return compute_box_rectangles


@functools.cache
def _compile_match_kernels(label_dtype: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    input_types = (
        *(make_input_type("float32", 2), make_input_type(label_dtype)),
        *(make_input_type("float32", 2), make_input_type("int64", 2)),
        *(make_input_type("float32", 2), int64, types.boolean),
    )

    @kernel(
        *(*input_types, int64, int64, make_output_type("float32", 2)),
        *(make_output_type("float32", 2), make_output_type("int32", 3)),
        make_output_type("int32", 2),
        variant=(label_dtype, *_VARIANT),
    )
    def apply_thresholds(
        anchors: Any,
        anchor_labels: Any,
        rectangles: Any,
        labels: Any,
        thresholds: Any,
        label_count: int,
        mmdet_rule: bool,
        start_block: int,
        stop_block: int,
        bounds: Any,
        highest_iou: Any,
        block_ranges: Any,
        matches: Any,
    ) -> None:
        planes, lanes = (
            allocate_local_array(BLOCK_WORDS, float32),
            allocate_local_array(16, float32),
        )
        block_labels, results = (
            allocate_local_array(BLOCK, int32),
            allocate_local_array(BLOCK, int32),
        )
        ious, best_ious = allocate_local_array(BLOCK, float32), allocate_local_array(BLOCK, float32)
        iou_bits = ious.view(np.int32)  # non-negative floats are ordered as their bits are
        highest_bits = highest_iou.view(np.int32)
        box_count, last_threshold = labels.shape[1], thresholds.shape[1] - 1
        for block in range(start_block, stop_block):
            inputs = anchors, anchor_labels, label_count, mmdet_rule
            count = _load_block(inputs, block, planes, block_labels)
            for plane in range(4):
                sign = float32(1 if plane < 2 else -1)
                bounds[block, plane] = _reduce_minimum(planes, plane, sign, lanes)
            block_bounds = _read_rectangle(bounds[block], 0, 1)
            for sample in range(len(labels)):
                for i in range(BLOCK):
                    best_ious[i] = 0
                    results[i] = IGNORED if block_labels[i] < 0 else BACKGROUND
                for box in range(box_count):
                    rectangle = _read_rectangle(rectangles[sample], box, box_count)
                    label = int32(labels[sample, box])
                    if not _intersects(rectangle, block_bounds) or label < 0:
                        continue
                    positive_iou = thresholds[0, min(label, last_threshold)]
                    negative_iou = thresholds[1, min(label, last_threshold)]
                    for i in range(BLOCK):
                        iou = _compute_iou(_read_rectangle(planes, i, BLOCK), rectangle)
                        ious[i] = iou = iou if block_labels[i] == label else float32(0)
                        result = int32(box) if iou >= positive_iou else int32(IGNORED)
                        replaces = (iou > best_ious[i]) & (iou >= negative_iou)
                        results[i] = result if replaces else results[i]
                        best_ious[i] = _maximum(iou, best_ious[i])
                    maximum = int32(0)
                    for i in range(BLOCK):
                        maximum = max(maximum, iou_bits[i])
                    if maximum > highest_bits[sample, box]:
                        highest_bits[sample, box], block_ranges[sample, box, 0] = maximum, block
                    if maximum == highest_bits[sample, box]:
                        block_ranges[sample, box, 1] = block
                output = matches[sample, block * BLOCK :]
                for i in range(count):
                    output[i] = results[i]

    @kernel(
        *(*input_types, make_input_type("float32", 2), make_input_type("float32", 3)),
        *(make_input_type("float32", 2), make_input_type("int32", 4)),
        make_output_type("int32", 2),
        variant=(label_dtype, *_VARIANT),
    )
    def force_matches(
        anchors: Any,
        anchor_labels: Any,
        rectangles: Any,
        labels: Any,
        thresholds: Any,
        label_count: int,
        mmdet_rule: bool,
        bounds: Any,
        span_highest_iou: Any,
        highest_iou: Any,
        block_ranges: Any,
        matches: Any,
    ) -> None:
        planes, block_labels = (
            allocate_local_array(BLOCK_WORDS, float32),
            allocate_local_array(BLOCK, int32),
        )
        inputs, box_count = (anchors, anchor_labels, label_count, mmdet_rule), labels.shape[1]
        for sample, box, span in np.ndindex((len(labels), box_count, len(block_ranges))):
            highest, label = highest_iou[sample, box], labels[sample, box]
            if highest == 0 or span_highest_iou[span, sample, box] < highest:
                continue
            if highest < thresholds[2, min(label, thresholds.shape[1] - 1)]:
                continue
            rectangle = _read_rectangle(rectangles[sample], box, box_count)
            block_range = block_ranges[span, sample, box]
            for block in range(block_range[0], block_range[1] + 1):
                if not _intersects(rectangle, _read_rectangle(bounds[block], 0, 1)):
                    continue
                output = matches[sample, block * BLOCK :]
                for i in range(_load_block(inputs, block, planes, block_labels)):
                    anchor = _read_rectangle(planes, i, BLOCK)
                    if block_labels[i] != label or _compute_iou(anchor, rectangle) != highest:
                        continue
                    if mmdet_rule:
                        output[i] = box
                    elif output[i] < 0:
                        output[i] = _find_best_box(
                            anchor, label, rectangles[sample], labels[sample]
                        )

    return apply_thresholds, force_matches
