"""Load tiles of a pillar layer's input vectors and output gradients, for the training kernels.

A tile is [rows, columns]. `row` and `pillar` are [rows, 1], and `column` is [1, columns].
"""

from typing import Any

import triton
import triton.language as tl

from gpu_prep.core.pillar_specs import LayerGradient, LayerInputs


def get_index_arguments(inputs: LayerInputs) -> dict[str, Any]:
    index = inputs.index
    return {
        "sizes_ptr": index.sizes,
        "totals_ptr": index.totals,
        "row_pillars_ptr": index.row_pillars,
        "slots": inputs.slots,
    }


def get_gradient_arguments(gradient: LayerGradient | None) -> dict[str, Any]:
    maxima, argmax, rows, activations = gradient or (None,) * 4
    return {
        "grad_maxima_ptr": maxima,
        "argmax_ptr": argmax,
        "grad_rows_ptr": rows,
        "activations_ptr": activations,
    }


@triton.jit
def count_rows(totals_ptr: tl.tensor, slots: tl.tensor) -> tuple:
    """K, and the number of rows with the padding rows."""
    row_count = tl.load(totals_ptr + 1)
    return row_count, row_count + tl.where(slots > 0, tl.load(totals_ptr), 0)


@triton.jit
def count_empty_slots(size: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return tl.where((size > 0) & (slots > 0), slots - size, 0)


@triton.jit
def locate_rows(
    row: tl.tensor,
    mask: tl.tensor,
    row_count: tl.tensor,
    row_pillars_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    slots: tl.tensor,
) -> tuple:
    """Each row's pillar, and the number of slots that the row stands for."""
    is_point, is_padding = mask & (row < row_count), mask & (row >= row_count)
    pillar = tl.where(is_padding, row - row_count, tl.load(row_pillars_ptr + row, is_point, 0))
    size = tl.load(sizes_ptr + (row - row_count), is_padding, other=0)
    return pillar, tl.where(is_point, 1, count_empty_slots(size, slots)).to(tl.float32)


@triton.jit
def load_tile(
    matrix_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Zero where the mask is false or the column is outside the matrix."""
    mask &= (column >= 0) & (column < STRIDE)
    return tl.load(matrix_ptr + row.to(tl.int64) * STRIDE + column, mask, other=0)


@triton.jit
def load_inputs(
    rows_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    row: tl.tensor,
    pillar: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    row_count: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Columns of the input vectors. The first layer does not store its padding rows."""
    if maxima_ptr is None:
        values = load_tile(rows_ptr, row, column, mask & (row < row_count), STRIDE)
    else:
        from_rows = rows_ptr + row.to(tl.int64) * STRIDE + column
        values = tl.load(from_rows, mask & (column < STRIDE), other=0.0)
        values += load_tile(maxima_ptr, pillar, column - STRIDE, mask, STRIDE)
    return values


@triton.jit
def load_gradient(
    gradient: tl.tuple,
    row: tl.tensor,
    pillar: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Channels of the gradient with respect to the rows' values before the ReLU."""
    grad_maxima_ptr, argmax_ptr, grad_rows_ptr, activations_ptr = gradient
    is_argmax = load_tile(argmax_ptr, pillar, channel, mask, CHANNELS) == row
    values = tl.where(is_argmax, load_tile(grad_maxima_ptr, pillar, channel, mask, CHANNELS), 0.0)
    if grad_rows_ptr is not None:
        values += load_tile(grad_rows_ptr, row, channel, mask, CHANNELS)
        is_clipped = load_tile(activations_ptr, row, channel, mask, CHANNELS) <= 0.0
        values = tl.where(is_clipped, 0.0, values)
    return values
