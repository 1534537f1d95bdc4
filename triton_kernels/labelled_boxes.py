"""Batches of labelled boxes: padding a ragged batch, and loading rows.

One launch pads up to 16 samples, with one thread block per sample and range of rows. The samples'
addresses and lengths are kernel parameters, so no table is copied to global memory and a CUDA graph
can capture the launch.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.checks import FLOAT32_MAX
from gpu_prep.core.sample_specs import MAX_HEADING
from gpu_prep.triton_kernels.launch import INTERPRETED, cdiv, kernel

_SAMPLES_PER_LAUNCH = 16
_ROWS = tl.constexpr(32)  # per thread block
_FLOAT32_MAX, _MAX_HEADING = tl.constexpr(FLOAT32_MAX), tl.constexpr(MAX_HEADING)


@triton.jit
def load_boxes(
    rows_ptr: tl.tensor, labels_ptr: tl.tensor, mask: tl.tensor, label_count: tl.tensor
) -> tuple:
    """Return the first seven columns and the int32 label, which is -1 for an invalid box."""
    label = tl.load(labels_ptr, mask, other=-1)
    valid = (label >= 0) & (label < label_count)
    box = ()  # type: tuple
    for column in tl.static_range(7):
        box = box + (tl.load(rows_ptr + column, mask, other=0.0),)
        valid &= tl.abs(box[column]) <= _FLOAT32_MAX
    valid &= (box[3] > 0) & (box[4] > 0) & (tl.abs(box[6]) <= _MAX_HEADING)
    return box, tl.where(valid, label, -1).to(tl.int32)


@triton.jit
def broadcast_lane(values: tl.tensor, is_source: tl.tensor) -> tl.tensor:
    """Return the one 32-bit value where `is_source`. An integer sum is one warp instruction."""
    bits = tl.sum(tl.where(is_source, values.to(tl.int32, bitcast=True), 0), 0)
    return bits.to(values.dtype, bitcast=True)


@kernel("boxes_ptr", "labels_ptr")
def pad_batch_kernel(
    padded_boxes_ptr: tl.tensor,
    padded_labels_ptr: tl.tensor,
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    first_sample: tl.tensor,
    samples: tl.tuple,
    box_count: tl.tensor,
    columns: tl.tensor,
    padded_columns: tl.tensor,
) -> None:
    boxes_high, boxes_low, labels_high, labels_low, length = samples[0]
    for index in tl.static_range(1, len(samples)):
        if tl.program_id(1) == index:
            boxes_high, boxes_low, labels_high, labels_low, length = samples[index]
    boxes_ptr += (boxes_high.to(tl.int64) << 31) + boxes_low
    labels_ptr += (labels_high.to(tl.int64) << 31) + labels_low
    row, column = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, 16)[None, :]
    output_row = (first_sample + tl.program_id(1)) * box_count + row
    labels = tl.load(labels_ptr + row, row < length, other=-1)
    tl.store(padded_labels_ptr + output_row, labels, row < box_count)
    mask = (row[:, None] < box_count) & (column < padded_columns)
    source_ptr = boxes_ptr + row[:, None] * columns + column
    boxes = tl.load(source_ptr, mask & (row[:, None] < length), other=0.0)
    tl.store(padded_boxes_ptr + output_row[:, None] * padded_columns + column, boxes, mask)


def pad_batch(
    boxes: list[torch.Tensor],
    labels: list[torch.Tensor],
    padded_boxes: torch.Tensor,
    padded_labels: torch.Tensor,
) -> None:
    """Copy each sample's leading columns. The remaining rows get zeros and the label -1."""
    boxes_base, box_offsets = _compute_offsets(boxes)
    labels_base, label_offsets = _compute_offsets(labels)
    samples = [
        (*box_offset, *label_offset, sample.shape[0])
        for box_offset, label_offset, sample in zip(box_offsets, label_offsets, boxes, strict=True)
    ]
    for first in range(0, len(samples), _SAMPLES_PER_LAUNCH):
        group = samples[first : first + _SAMPLES_PER_LAUNCH]
        pad_batch_kernel(
            (cdiv(padded_boxes.shape[1], _ROWS.value), len(group)),
            4,
            padded_boxes_ptr=padded_boxes,
            padded_labels_ptr=padded_labels,
            boxes_ptr=boxes_base,
            labels_ptr=labels_base,
            first_sample=first,
            samples=(*group, *group[:1] * (_SAMPLES_PER_LAUNCH - len(group))),
            box_count=padded_boxes.shape[1],
            columns=boxes[0].shape[1],
            padded_columns=padded_boxes.shape[2],
        )


def _compute_offsets(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[tuple[int, int]]]:
    """Return a base tensor, and each tensor's offset from it in elements as two int32 halves."""
    base = tensors[0]
    if INTERPRETED:  # the interpreter can address only the tensors that are kernel arguments
        base = torch.cat(tensors)
        tensors = list(base.split([tensor.shape[0] for tensor in tensors]))
    address, itemsize = base.data_ptr(), base.itemsize
    return base, [divmod((tensor.data_ptr() - address) // itemsize, 2**31) for tensor in tensors]
