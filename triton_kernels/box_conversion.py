"""Conversion between box conventions: one thread per element, with coalesced stores.

A thread loads its column's source. Only the heading and z are computed; the other columns are
copied bit for bit.
"""

import torch
import triton.language as tl

from gpu_prep.core.overlap_specs import ColumnMap
from gpu_prep.triton_kernels.launch import cdiv, kernel

BLOCK = tl.constexpr(512)


@kernel("boxes_ptr", "output_ptr")
def map_columns_kernel(
    boxes_ptr: tl.tensor,
    output_ptr: tl.tensor,
    element_count: tl.tensor,
    column_count: tl.tensor,
    sources: tl.tuple,
    heading: tl.tensor,
    heading_offset: tl.tensor,
    sum_column: tl.tensor,
    addend_column: tl.tensor,
    addend_factor: tl.tensor,
) -> None:
    elements = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask, columns = elements < element_count, elements % column_count
    row_ptr, source = boxes_ptr + (elements - columns), columns
    for index in tl.static_range(len(sources)):
        source = tl.where(columns == 3 + index, sources[index], source)
    value = tl.load(row_ptr + source, mask)
    addend = tl.load(row_ptr + addend_column, mask & (columns == sum_column), other=0.0)
    computed = tl.where(
        columns == heading,
        value * -1.0 - tl.full([BLOCK], heading_offset, tl.float32),
        value + addend * tl.full([BLOCK], addend_factor, tl.float32),
    )
    computed = tl.where(computed == computed, computed, float("nan"))
    is_computed = (columns == heading) | (columns == sum_column)
    tl.store(output_ptr + elements, tl.where(is_computed, computed, value), mask)


def map_columns(boxes: torch.Tensor, column_map: ColumnMap, output: torch.Tensor) -> None:
    """Fill `output`, which has the shape of `boxes`."""
    map_columns_kernel(
        (cdiv(boxes.numel(), BLOCK.value),),
        4,
        boxes_ptr=boxes,
        output_ptr=output,
        element_count=boxes.numel(),
        column_count=boxes.shape[-1],
        **column_map._asdict(),
    )
