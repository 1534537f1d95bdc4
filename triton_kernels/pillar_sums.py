"""Sum outer products over all rows: the moments of a layer's inputs, and its gradient products.

Each sum has two levels. A fixed number of programs each sum a fixed share of the rows, in float32
tiles, and write float64 partial sums. `sum_partials_kernel` then adds those in a fixed order, so
the result is the same on every run. `pillar_norm` describes the layout of both results.

A variance is a difference of two moments, which float32 would lose for inputs far from zero. So a
program subtracts the mean of its first tile from its rows, and adds it back in float64.
"""

import torch
import triton.language as tl

from gpu_prep.core.pillar_specs import LayerGradient, LayerInputs
from gpu_prep.triton_kernels.launch import cdiv, get_sm_count, kernel, next_power_of_two
from gpu_prep.triton_kernels.pillar_tiles import (
    count_rows,
    get_gradient_arguments,
    get_index_arguments,
    load_gradient,
    load_inputs,
    load_tile,
    locate_rows,
)

GROUP_PILLARS = tl.constexpr(32)  # summed in order in float32, as on the CPU
MAX_PARTIAL_ELEMENTS = 2**21
DENSE_PROGRAMS_PER_SM, SPARSE_PROGRAMS_PER_SM = 8, 8
DENSE_ROWS = 32
PRECISION = "ieee"  # it fuses multiplies and adds, so the bytes are reproducible on one device only


@kernel("sizes_ptr", "totals_ptr", "row_pillars_ptr")
def sum_products_kernel(
    partials_ptr: tl.tensor,
    partial_size: tl.tensor,
    rows_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    grad_maxima_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    grad_rows_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    row_pillars_ptr: tl.tensor,
    slots: tl.tensor,
    LEFT: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LEFT_BLOCK: tl.constexpr,
    RIGHT_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The right factor is the input vector. The left is the gradient, or else that vector too."""
    IS_DIAGONAL: tl.constexpr = INPUTS <= RIGHT_BLOCK and LEFT_BLOCK == RIGHT_BLOCK
    gradient = (grad_maxima_ptr, argmax_ptr, grad_rows_ptr, activations_ptr)
    left_index = tl.program_id(1) * LEFT_BLOCK + tl.arange(0, LEFT_BLOCK)
    right_index = tl.program_id(2) * RIGHT_BLOCK + tl.arange(0, RIGHT_BLOCK)
    left_column, right_column = left_index[None, :], right_index[None, :]
    row_count, total_rows = count_rows(totals_ptr, slots)
    share = tl.cdiv(total_rows, tl.num_programs(0) * ROWS) * ROWS
    begin = tl.program_id(0) * share
    end = tl.minimum(begin + share, total_rows)

    products = tl.zeros([LEFT_BLOCK, RIGHT_BLOCK], tl.float32)
    left_sums = tl.zeros([ROWS, LEFT_BLOCK], tl.float32)
    right_sums = tl.zeros([ROWS, RIGHT_BLOCK], tl.float32)
    left_pivot = tl.zeros([1, LEFT_BLOCK], tl.float32)
    right_pivot = tl.zeros([1, RIGHT_BLOCK], tl.float32)
    counts, first = tl.zeros([ROWS, 1], tl.int64), begin
    while first < end:
        row = first + tl.arange(0, ROWS)[:, None]
        mask = row < end
        pillar, weight = locate_rows(row, mask, row_count, row_pillars_ptr, sizes_ptr, slots)
        right = load_inputs(
            rows_ptr, maxima_ptr, row, pillar, right_column, mask, row_count, STRIDE
        )
        if argmax_ptr is not None:
            left = load_gradient(gradient, row, pillar, left_column, mask, LEFT)
        else:
            left = right
            if not IS_DIAGONAL:
                left = load_inputs(
                    rows_ptr, maxima_ptr, row, pillar, left_column, mask, row_count, STRIDE
                )
            if first == begin:
                divisor = tl.maximum(tl.sum(weight), 1.0).to(tl.float64)
                left_pivot = (tl.sum(left * weight, 0, True) / divisor).to(tl.float32)
                right_pivot = (tl.sum(right * weight, 0, True) / divisor).to(tl.float32)
            left, right = (left - left_pivot) * weight, right - right_pivot
            counts += weight.to(tl.int64)
            if not IS_DIAGONAL:
                right_sums += right * weight
        left_sums += left
        products = tl.dot(tl.trans(left), right, products, input_precision=PRECISION)
        first += ROWS

    partials_ptr += tl.program_id(0).to(tl.int64) * partial_size
    left_total, result = tl.sum(left_sums, 0).to(tl.float64), products.to(tl.float64)
    if argmax_ptr is None:
        count = tl.sum(counts).to(tl.float64)
        right_total = left_total if IS_DIAGONAL else tl.sum(right_sums, 0).to(tl.float64)
        left_shift = tl.reshape(left_pivot, [LEFT_BLOCK]).to(tl.float64)
        left_total += count * left_shift
        result += left_shift[:, None] * right_total[None, :]
        result += left_total[:, None] * right_pivot.to(tl.float64)
        if tl.program_id(1) + tl.program_id(2) == 0:
            tl.store(partials_ptr + LEFT * (INPUTS + 1), count)
    line_ptr = partials_ptr + left_index * (INPUTS + 1)
    in_matrix = (left_index[:, None] < LEFT) & (right_column < INPUTS)
    tl.store(line_ptr[:, None] + right_column, result, in_matrix)
    if tl.program_id(2) == 0:
        tl.store(line_ptr + INPUTS, left_total, left_index < LEFT)


@kernel("argmax_ptr", "grad_maxima_ptr", "totals_ptr")
def sum_argmax_products_kernel(
    partials_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    grad_maxima_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """In the last layer, each channel of a pillar has a gradient in its argmax row only."""
    INPUTS: tl.constexpr = WIDTH if maxima_ptr is None else 2 * WIDTH
    channel = tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)[:, None]
    column = tl.program_id(2) * COLUMN_BLOCK + tl.arange(0, COLUMN_BLOCK)[None, :]
    pillar_count, row_count = tl.load(totals_ptr), tl.load(totals_ptr + 1)
    row_total = tl.zeros([CHANNEL_BLOCK, COLUMN_BLOCK], tl.float64)
    maxima_total, bias_total = row_total, tl.zeros([CHANNEL_BLOCK, 1], tl.float64)
    first = tl.program_id(0) * GROUP_PILLARS
    while first < pillar_count:
        row_sums = tl.zeros([CHANNEL_BLOCK, COLUMN_BLOCK], tl.float32)
        maxima_sums, bias_sums = row_sums, tl.zeros([CHANNEL_BLOCK, 1], tl.float32)
        for step in tl.range(GROUP_PILLARS, loop_unroll_factor=8):
            pillar = tl.full([CHANNEL_BLOCK, 1], 0, tl.int32) + first + step
            offset = pillar.to(tl.int64) * CHANNELS + channel
            mask = (pillar < pillar_count) & (channel < CHANNELS)
            row = tl.load(argmax_ptr + offset, mask, other=-1)
            gradient = tl.where(row >= 0, tl.load(grad_maxima_ptr + offset, mask, other=0.0), 0.0)
            bias_sums += gradient
            is_stored = row >= 0
            if maxima_ptr is None:
                is_stored &= row < row_count
            else:
                maxima_sums += gradient * load_tile(maxima_ptr, pillar, column, mask, WIDTH)
            row_sums += gradient * load_tile(rows_ptr, row, column, is_stored, STRIDE)
        row_total += row_sums.to(tl.float64)
        maxima_total += maxima_sums.to(tl.float64)
        bias_total += bias_sums.to(tl.float64)
        first += tl.num_programs(0) * GROUP_PILLARS
    line_ptr = partials_ptr + (tl.program_id(0).to(tl.int64) * CHANNELS + channel) * (INPUTS + 1)
    in_matrix = (channel < CHANNELS) & (column < WIDTH)
    tl.store(line_ptr + column, row_total, in_matrix)
    if maxima_ptr is not None:
        tl.store(line_ptr + WIDTH + column, maxima_total, in_matrix)
    if tl.program_id(2) == 0:
        tl.store(line_ptr + INPUTS, bias_total, channel < CHANNELS)


@kernel("partials_ptr", "sums_ptr")
def sum_partials_kernel(
    sums_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    partial_count: tl.tensor,
    size: tl.tensor,
    PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total, first = tl.zeros([BLOCK, PARTIALS], tl.float64), tl.full([], 0, tl.int32)
    while first < partial_count:
        partial = first + tl.arange(0, PARTIALS)[None, :]
        mask = (partial < partial_count) & (element[:, None] < size)
        total += tl.load(partials_ptr + partial * size + element[:, None], mask, other=0.0)
        first += PARTIALS
    tl.store(sums_ptr + element, tl.sum(total, 1), element < size)


def _allocate_partials(sums: torch.Tensor, programs_per_sm: int) -> torch.Tensor:
    size, sm_count = sums.numel(), get_sm_count(sums.device)
    count = min(programs_per_sm * sm_count, max(MAX_PARTIAL_ELEMENTS // size, 1))
    return sums.new_empty(count - count % sm_count or count, size)


def _sum_partials(partials: torch.Tensor, sums: torch.Tensor) -> None:
    count, size = partials.shape
    block = 4 if size < 1024 else 16
    sum_partials_kernel(
        (cdiv(size, block),),
        8,
        sums_ptr=sums,
        partials_ptr=partials,
        partial_count=count,
        size=size,
        PARTIALS=2048 // block,
        BLOCK=block,
    )


def _get_block_size(size: int) -> int:
    return min(max(next_power_of_two(size), 16), 64)


def _sum_dense_products(
    inputs: LayerInputs, gradient: LayerGradient | None, sums: torch.Tensor
) -> None:
    size = inputs.size
    left = size if gradient is None else sums.shape[0]
    left_block, right_block = _get_block_size(left), _get_block_size(size)
    if gradient is not None or size > right_block:  # with two factors in registers
        left_block = min(left_block, 32)
    partials = _allocate_partials(sums, DENSE_PROGRAMS_PER_SM)
    sum_products_kernel(
        (partials.shape[0], cdiv(left, left_block), cdiv(size, right_block)),
        4 if left_block * right_block > 256 else 2,
        partials_ptr=partials,
        partial_size=partials.shape[1],
        rows_ptr=inputs.rows,
        maxima_ptr=inputs.maxima,
        LEFT=left,
        INPUTS=size,
        STRIDE=inputs.rows.shape[1],
        ROWS=DENSE_ROWS,
        LEFT_BLOCK=left_block,
        RIGHT_BLOCK=right_block,
        PRECISION=PRECISION,
        **get_gradient_arguments(gradient),
        **get_index_arguments(inputs),
    )
    _sum_partials(partials, sums)


def sum_moments(inputs: LayerInputs, moments: torch.Tensor) -> None:
    """Fill `moments`. Every empty slot of a pillar counts as a row."""
    _sum_dense_products(inputs, None, moments)


def sum_gradient_products(
    inputs: LayerInputs, gradient: LayerGradient, products: torch.Tensor
) -> None:
    """Fill `products` [C, D + 1]."""
    if gradient.rows is not None:
        return _sum_dense_products(inputs, gradient, products)
    channels, block = products.shape[0], min(_get_block_size(inputs.width), 32)
    partials = _allocate_partials(products, SPARSE_PROGRAMS_PER_SM)
    sum_argmax_products_kernel(
        (partials.shape[0], cdiv(channels, 32), cdiv(inputs.width, block)),
        block // 4,
        partials_ptr=partials,
        rows_ptr=inputs.rows,
        maxima_ptr=inputs.maxima,
        grad_maxima_ptr=gradient.maxima,
        argmax_ptr=gradient.argmax,
        totals_ptr=inputs.index.totals,
        CHANNELS=channels,
        WIDTH=inputs.width,
        STRIDE=inputs.rows.shape[1],
        CHANNEL_BLOCK=32,
        COLUMN_BLOCK=block,
    )
    _sum_partials(partials, products)
