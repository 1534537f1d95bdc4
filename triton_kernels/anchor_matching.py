"""Anchor matching in three launches, with no atomics and no anchors x boxes matrix.

A thread block is one warp, which holds a tile of anchors in registers for one sample. Consecutive
anchors of a grid are neighbours, so the tile's bounding rectangle culls nearly all boxes. Each
remaining box is broadcast to the warp.

1. Each thread block applies the thresholds, and writes each box's highest IoU within its tiles to
   `partial_maxima`, float32 [B, thread blocks, K].
2. A reduction over the thread blocks gives `maxima`, float32 [B, K].
3. The thread blocks in which some box attains its maximum match their tiles again, and make those
   anchors positive. The others exit after reading their row of `partial_maxima`.

The grid is capped, and a thread block then loops over several tiles, so that `partial_maxima` does
not grow with the number of anchors.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core import target_specs
from gpu_prep.core.target_specs import MatchSpec
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.labelled_boxes import broadcast_lane, load_boxes
from gpu_prep.triton_kernels.launch import cdiv, kernel

MAX_PARTIAL_MAXIMA = 2**22  # 16 MiB
TILE, BOXES_PER_STEP = tl.constexpr(256), tl.constexpr(64)
_REDUCED_ROWS, _REDUCED_COLUMNS = tl.constexpr(512), tl.constexpr(8)
_BACKGROUND, _IGNORED = tl.constexpr(target_specs.BACKGROUND), tl.constexpr(target_specs.IGNORED)
_PI, _QUARTER_PI = tl.constexpr(target_specs.PI), tl.constexpr(target_specs.QUARTER_PI)
_MIN_UNION = tl.constexpr(target_specs.MIN_UNION)


@triton.jit
def _compute_rectangle(box: tl.tuple, MMDET_RULE: tl.constexpr) -> tuple:
    """The box rotated to the nearest axis. The frameworks differ at exactly 45 degrees."""
    periods = divide(box[6], _PI) + 0.5
    truncated = periods.to(tl.int32).to(tl.float32)
    angle = tl.abs(box[6] - tl.where(truncated > periods, truncated - 1.0, truncated) * _PI)
    swap = angle > _QUARTER_PI if MMDET_RULE else angle >= _QUARTER_PI
    half_x, half_y = tl.where(swap, box[4], box[3]) * 0.5, tl.where(swap, box[3], box[4]) * 0.5
    return box[0] - half_x, box[1] - half_y, box[0] + half_x, box[1] + half_y


@triton.jit
def _compute_iou(a: tl.tuple, b: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """In the frameworks' order of operations. It is 0, and not NaN, if an area overflows."""
    x_overlap = tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0])
    y_overlap = tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1])
    intersection = x_overlap * y_overlap
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    mask &= (x_overlap > 0) & (y_overlap > 0)
    # A numerator of zero would take the slow path of the exact division.
    iou = divide(tl.where(mask, intersection, 1.0), tl.where(union < _MIN_UNION, _MIN_UNION, union))
    return tl.where(mask & (iou > 0), iou, 0.0)


@triton.jit
def _select_threshold(thresholds: tl.tuple, label: tl.tensor) -> tl.tensor:
    selected = tl.zeros(label.shape, tl.float32) + thresholds[0]
    for index in tl.static_range(1, len(thresholds)):
        selected = tl.where(label == index, thresholds[index], selected)
    return selected


@triton.jit
def _find_candidates(rectangle: tl.tuple, bounds: tl.tuple) -> tl.tensor:
    overlaps_x = (rectangle[0] < bounds[2]) & (bounds[0] < rectangle[2])
    return overlaps_x & (rectangle[1] < bounds[3]) & (bounds[1] < rectangle[3])


@triton.jit
def _attains_any_maximum(
    partial_ptr: tl.tensor, maxima_ptr: tl.tensor, box_count: tl.tensor
) -> tl.tensor:
    attains, start = tl.zeros([BOXES_PER_STEP], tl.int32), tl.zeros([], tl.int32)
    while start < box_count:
        index = start + tl.arange(0, BOXES_PER_STEP)
        partial = tl.load(partial_ptr + index, index < box_count, other=0.0)
        maximum = tl.load(maxima_ptr + index, index < box_count, other=0.0)
        attains |= ((partial == maximum) & (maximum > 0)).to(tl.int32)
        start += BOXES_PER_STEP
    return tl.max(attains, 0) > 0


@kernel(
    "matches_ptr",
    "partial_maxima_ptr",
    "maxima_ptr",
    "anchors_ptr",
    "anchor_labels_ptr",
    "boxes_ptr",
    "labels_ptr",
)
def match_anchors_kernel(
    matches_ptr: tl.tensor,
    partial_maxima_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    anchors_ptr: tl.tensor,
    anchor_labels_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    anchor_count: tl.tensor,
    anchor_columns: tl.tensor,
    box_count: tl.tensor,
    box_columns: tl.tensor,
    label_count: tl.tensor,
    positive_iou: tl.tuple,
    negative_iou: tl.tuple,
    min_positive_iou: tl.tuple,
    THRESHOLD_COUNT: tl.constexpr,  # selects the compilation for the tuples' length
    MMDET_RULE: tl.constexpr,
) -> None:
    """The first launch, in which `maxima_ptr` is None, and the third."""
    # Thread blocks of the same anchors are adjacent, so that they share them in the L2 cache.
    sample, block, block_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    boxes_ptr += sample * box_count * box_columns
    labels_ptr += sample * box_count
    partial_maxima_ptr += (sample * block_count + block) * box_count
    first_anchor = block * TILE
    written_count = tl.zeros([], tl.int32)  # the partial maxima that earlier tiles have written
    if maxima_ptr is not None:
        maxima_ptr += sample * box_count
        if not _attains_any_maximum(partial_maxima_ptr, maxima_ptr, box_count):
            first_anchor += anchor_count
    while first_anchor < anchor_count:
        anchor_index = first_anchor + tl.arange(0, TILE)
        anchor_mask = anchor_index < anchor_count
        rows_ptr = anchors_ptr + anchor_index * anchor_columns
        anchor, anchor_label = load_boxes(
            rows_ptr, anchor_labels_ptr + anchor_index, anchor_mask, label_count
        )
        anchor_rectangle, is_valid = _compute_rectangle(anchor, MMDET_RULE), anchor_label >= 0
        bounds = (
            tl.min(tl.where(is_valid, anchor_rectangle[0], float("inf")), 0),
            tl.min(tl.where(is_valid, anchor_rectangle[1], float("inf")), 0),
            tl.max(tl.where(is_valid, anchor_rectangle[2], -float("inf")), 0),
            tl.max(tl.where(is_valid, anchor_rectangle[3], -float("inf")), 0),
        )
        best_iou, best_box = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
        forced_box, start = tl.full([TILE], -1, tl.int32), tl.zeros([], tl.int32)
        while start < box_count:
            index = start + tl.arange(0, BOXES_PER_STEP)
            mask = index < box_count
            box, label = load_boxes(
                boxes_ptr + index * box_columns, labels_ptr + index, mask, label_count
            )
            rectangle = _compute_rectangle(box, MMDET_RULE)
            if maxima_ptr is None:
                maxima = tl.load(partial_maxima_ptr + index, index < written_count, other=0.0)
            else:
                maxima = tl.load(maxima_ptr + index, mask, other=0.0)
                is_forcing = (maxima > 0) & (maxima >= _select_threshold(min_positive_iou, label))
                maxima = tl.where(is_forcing, maxima, -1.0)
            pending = tl.where((label >= 0) & _find_candidates(rectangle, bounds), index, box_count)
            current = tl.min(pending, 0)
            while current < box_count:
                is_current = index == current
                current_rectangle = (
                    broadcast_lane(rectangle[0], is_current),
                    broadcast_lane(rectangle[1], is_current),
                    broadcast_lane(rectangle[2], is_current),
                    broadcast_lane(rectangle[3], is_current),
                )
                has_label = anchor_label == broadcast_lane(label, is_current)
                iou = _compute_iou(anchor_rectangle, current_rectangle, has_label)
                best_box = tl.where(iou > best_iou, current, best_box)
                best_iou = tl.maximum(iou, best_iou)
                if maxima_ptr is None:
                    # Non-negative floats are ordered as their bits are.
                    highest = tl.max(iou.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)
                    maxima = tl.where(is_current, tl.maximum(maxima, highest), maxima)
                else:
                    forced_box = tl.where(
                        iou == broadcast_lane(maxima, is_current), current, forced_box
                    )
                current = tl.min(tl.where(pending > current, pending, box_count), 0)
            if maxima_ptr is None:
                tl.debug_barrier()
                tl.store(partial_maxima_ptr + index, maxima, mask)
                tl.debug_barrier()
            start += BOXES_PER_STEP
        is_background = is_valid & (best_iou < _select_threshold(negative_iou, anchor_label))
        matches = tl.where(is_background, _BACKGROUND, _IGNORED)
        matches = tl.where(
            best_iou >= _select_threshold(positive_iou, anchor_label), best_box, matches
        )
        matches = tl.where(forced_box >= 0, forced_box if MMDET_RULE else best_box, matches)
        tl.store(matches_ptr + sample * anchor_count + anchor_index, matches, anchor_mask)
        first_anchor += block_count * TILE
        written_count = box_count


@kernel()
def reduce_maxima_kernel(
    maxima_ptr: tl.tensor,
    partial_maxima_ptr: tl.tensor,
    block_count: tl.tensor,
    box_count: tl.tensor,
) -> None:
    sample, box = (
        tl.program_id(1),
        tl.program_id(0) * _REDUCED_COLUMNS + tl.arange(0, _REDUCED_COLUMNS),
    )
    partial_maxima_ptr += sample * block_count * box_count
    maxima, start = tl.zeros([_REDUCED_ROWS, _REDUCED_COLUMNS], tl.float32), tl.zeros([], tl.int32)
    while start < block_count:
        block = start + tl.arange(0, _REDUCED_ROWS)[:, None]
        mask = (block < block_count) & (box[None, :] < box_count)
        partial = tl.load(partial_maxima_ptr + block * box_count + box[None, :], mask, other=0.0)
        maxima = tl.maximum(maxima, partial)
        start += _REDUCED_ROWS
    tl.store(maxima_ptr + sample * box_count + box, tl.max(maxima, 0), box < box_count)


def match_anchors(
    anchors: torch.Tensor,
    anchor_labels: torch.Tensor,
    boxes: torch.Tensor,
    labels: torch.Tensor,
    spec: MatchSpec,
    matches: torch.Tensor,
) -> None:
    """Fill `matches` for a padded batch."""
    batch_size, box_count, box_columns = boxes.shape
    max_block_count = min(MAX_PARTIAL_MAXIMA // max(batch_size * box_count, 1), 2**15)
    block_count = min(cdiv(anchors.shape[0], TILE.value), max_block_count)
    partial_maxima = boxes.new_empty((batch_size, block_count, box_count))
    maxima = boxes.new_empty((batch_size, box_count))
    arguments = {
        "matches_ptr": matches,
        "partial_maxima_ptr": partial_maxima,
        "anchors_ptr": anchors,
        "anchor_labels_ptr": anchor_labels,
        "boxes_ptr": boxes,
        "labels_ptr": labels,
        "anchor_count": anchors.shape[0],
        "anchor_columns": anchors.shape[1],
        "box_count": box_count,
        "box_columns": box_columns,
        "label_count": spec.label_count,
        "positive_iou": spec.positive_iou,
        "negative_iou": spec.negative_iou,
        "min_positive_iou": spec.min_positive_iou,
        "THRESHOLD_COUNT": len(spec.positive_iou),
        "MMDET_RULE": spec.mmdet_rule,
    }
    match_anchors_kernel((batch_size, block_count), 1, maxima_ptr=None, **arguments)
    reduce_maxima_kernel(
        (cdiv(box_count, _REDUCED_COLUMNS.value), batch_size),
        8,
        maxima_ptr=maxima,
        partial_maxima_ptr=partial_maxima,
        block_count=block_count,
        box_count=box_count,
    )
    match_anchors_kernel((batch_size, block_count), 1, maxima_ptr=maxima, **arguments)
