"""The gradients of a pillar layer's input rows and maxima, and of features on a canvas.

The gradient of an input vector x is `g @ W + w * (x, 1) @ correction`, where g is the gradient of
its pre-activations, W the folded weight, and w the number of slots that x stands for. A program
computes a tile of these matrix products. The maxima are shared by a pillar's rows, so their
gradient is the same product of the pillar's *sums* of g and of w * x. A warp takes those sums for
a few pillars. Every output element has one writer.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.pillar_specs import LayerGradient, LayerInputs
from gpu_prep.triton_kernels.launch import cdiv, get_sm_count, kernel
from gpu_prep.triton_kernels.pillar_tiles import (
    count_empty_slots,
    count_rows,
    get_gradient_arguments,
    get_index_arguments,
    load_gradient,
    load_inputs,
    load_tile,
    locate_rows,
)

BLOCK = tl.constexpr(32)
PRODUCT_ROWS, PRODUCT_WARPS, PRODUCT_REGISTERS = 32, 2, 200
# Three TF32 products on the tensor cores have float32's accuracy. Triton's plain float32 product
# has bank conflicts for a left operand in row-major order.
PRECISION = "tf32x3"
GATHER_PILLARS = 32


@kernel("features_ptr", "canvas_ptr", "coordinates_ptr", "totals_ptr")
def gather_canvas_kernel(
    features_ptr: tl.tensor,
    canvas_ptr: tl.tensor,
    coordinates_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    batch_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    channel_stride: tl.int64,
    CHANNELS: tl.constexpr,
    PILLARS: tl.constexpr,
    PLANAR: tl.constexpr,
) -> None:
    pillar_count, first = tl.load(totals_ptr), tl.program_id(0) * PILLARS
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    while first < pillar_count:
        pillar = first + tl.arange(0, PILLARS)[:, None]
        used, fields_ptr = pillar < pillar_count, coordinates_ptr + pillar * 4
        offset = tl.load(fields_ptr, used, other=0).to(tl.int64) * batch_stride
        offset += tl.load(fields_ptr + 2, used, other=0).to(tl.int64) * row_stride
        offset += tl.load(fields_ptr + 3, used, other=0).to(tl.int64) * column_stride
        mask = used & (channel < CHANNELS)
        # With a constant stride of 1, the compiler gives neighbouring channels to a warp's threads.
        offset += channel.to(tl.int64) * channel_stride if PLANAR else channel
        value = tl.load(canvas_ptr + offset, mask, other=0.0).to(tl.float32)
        tl.store(features_ptr + pillar.to(tl.int64) * CHANNELS + channel, value, mask)
        first += tl.num_programs(0) * PILLARS


def gather_canvas(
    canvas: torch.Tensor, coordinates: torch.Tensor, totals: torch.Tensor, features: torch.Tensor
) -> None:
    """Fill float32 `features` with their cells of a [B,H,W,C] `canvas` that has any strides."""
    (capacity, channels), strides = features.shape, canvas.stride()
    programs = min(cdiv(capacity, GATHER_PILLARS), 16 * get_sm_count(features.device))
    gather_canvas_kernel(
        (programs, cdiv(channels, BLOCK.value)),
        4,
        features_ptr=features,
        canvas_ptr=canvas,
        coordinates_ptr=coordinates,
        totals_ptr=totals,
        batch_stride=strides[0],
        row_stride=strides[1],
        column_stride=strides[2],
        channel_stride=strides[3],
        CHANNELS=channels,
        PILLARS=GATHER_PILLARS,
        PLANAR=strides[3] != 1,
    )


@triton.jit
def _load_summands(
    rows_ptr: tl.tensor,
    gradient: tl.tuple,
    row: tl.tensor,
    pillar: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if rows_ptr is None:
        values = load_gradient(gradient, row, pillar + row * 0, column, mask, WIDTH)
    else:
        values = load_tile(rows_ptr, row, column, mask, WIDTH)
    return values


@kernel("starts_ptr", "sizes_ptr", "totals_ptr")
def sum_pillar_rows_kernel(
    sums_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    grad_maxima_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    grad_rows_ptr: tl.tensor,
    activations_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Each pillar's weighted sum of its rows, or without `rows_ptr` its sum of their gradients."""
    gradient = (grad_maxima_ptr, argmax_ptr, grad_rows_ptr, activations_ptr)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    pillar_count, row_count = tl.load(totals_ptr), tl.load(totals_ptr + 1)
    pillar, step = tl.program_id(0), tl.arange(0, 4)[:, None]
    while pillar < pillar_count:
        start, size = tl.load(starts_ptr + pillar), tl.load(sizes_ptr + pillar)
        end, empty_slots = start + size, count_empty_slots(size, slots)
        padding = (row_count + pillar + step, step < tl.minimum(empty_slots, 1))
        total = _load_summands(rows_ptr, gradient, padding[0], pillar, column, padding[1], WIDTH)
        if rows_ptr is not None:
            total *= empty_slots.to(tl.float32)
        while start < end:
            for part in tl.static_range(6):
                row = start + 4 * part + step
                total += _load_summands(rows_ptr, gradient, row, pillar, column, row < end, WIDTH)
            start += 24
        sums = tl.sum(total, 0, keep_dims=True)
        tl.store(sums_ptr + pillar.to(tl.int64) * WIDTH + column, sums, column < WIDTH)
        pillar += tl.num_programs(0)


def _sum_pillar_rows(inputs: LayerInputs, gradient: LayerGradient | None) -> torch.Tensor:
    index = inputs.index
    width = inputs.width if gradient is None else gradient.maxima.shape[1]
    sums = inputs.rows.new_empty(index.starts.shape[0], width)
    sum_pillar_rows_kernel(
        (min(sums.shape[0], 64 * get_sm_count(sums.device)), cdiv(width, BLOCK.value)),
        1,
        sums_ptr=sums,
        rows_ptr=inputs.rows if gradient is None else None,
        starts_ptr=index.starts,
        sizes_ptr=index.sizes,
        totals_ptr=index.totals,
        slots=inputs.slots,
        WIDTH=width,
        **get_gradient_arguments(gradient),
    )
    return sums


@kernel("sizes_ptr", "totals_ptr", "row_pillars_ptr")
def multiply_gradients_kernel(
    result_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    correction_ptr: tl.tensor,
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
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BY_PILLAR: tl.constexpr,  # `rows_ptr` and `grad_maxima_ptr` then hold each pillar's sums
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    gradient = (grad_maxima_ptr, argmax_ptr, grad_rows_ptr, activations_ptr)
    row_count, end = count_rows(totals_ptr, slots)
    if BY_PILLAR:
        end = tl.load(totals_ptr)
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    input_column, in_width = output + (WIDTH if BY_PILLAR else 0), output < WIDTH
    first = tl.program_id(0) * ROWS
    while first < end:
        row = first + tl.arange(0, ROWS)[:, None]
        mask = row < end
        if BY_PILLAR:
            pillar, size = row, tl.load(sizes_ptr + row, mask, other=0)
            weight = (size + count_empty_slots(size, slots)).to(tl.float32)
        else:
            pillar, weight = locate_rows(row, mask, row_count, row_pillars_ptr, sizes_ptr, slots)
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for first_channel in tl.range(0, CHANNELS, BLOCK, num_stages=1):
            channel = first_channel + tl.arange(0, BLOCK)
            if BY_PILLAR:
                left = load_tile(grad_maxima_ptr, row, channel[None, :], mask, CHANNELS)
                if argmax_ptr is not None:
                    argmax = load_tile(argmax_ptr, row, channel[None, :], mask, CHANNELS)
                    left = tl.where(argmax >= 0, left, 0.0)
            else:
                left = load_gradient(gradient, row, pillar, channel[None, :], mask, CHANNELS)
            is_channel = (channel[:, None] < CHANNELS) & in_width
            right = load_tile(weight_ptr, channel[:, None], input_column, is_channel, 2 * WIDTH)
            total = tl.dot(left, right, total, input_precision=PRECISION)
        if correction_ptr is not None:
            for first_column in tl.range(0, 2 * WIDTH, BLOCK, num_stages=1):
                column = first_column + tl.arange(0, BLOCK)
                vectors = load_inputs(
                    rows_ptr, maxima_ptr, row, pillar, column[None, :], mask, row_count, WIDTH
                )
                vectors *= tl.where(column[None, :] < (WIDTH if BY_PILLAR else 0), 1.0, weight)
                in_matrix = (column[:, None] < 2 * WIDTH) & in_width
                matrix_ptr = correction_ptr + column[:, None] * (2 * WIDTH) + input_column
                matrix = tl.load(matrix_ptr, in_matrix, other=0.0)
                total = tl.dot(vectors, matrix, total, input_precision=PRECISION)
            constant_ptr = correction_ptr + 4 * WIDTH * WIDTH + input_column
            total += weight * tl.load(constant_ptr, in_width, other=0.0)
        tl.store(result_ptr + row.to(tl.int64) * WIDTH + output, total, mask & in_width)
        first += tl.num_programs(0) * ROWS


def prepare_gradient(inputs: LayerInputs, gradient: LayerGradient) -> LayerGradient:
    """The kernels combine the gradients of the rows and the maxima as they load them."""
    return gradient


def compute_input_gradients(
    inputs: LayerInputs,
    gradient: LayerGradient,
    weight: torch.Tensor,
    correction: torch.Tensor | None,
    grad_rows: torch.Tensor,
    grad_maxima: torch.Tensor,
) -> None:
    """Fill `grad_rows` and `grad_maxima`, which are shaped as the inputs."""
    pillar_gradient = gradient
    if gradient.rows is not None:
        pillar_gradient = LayerGradient(_sum_pillar_rows(inputs, gradient), None, None, None)
    pillar_rows = None if correction is None else _sum_pillar_rows(inputs, None)
    for result, rows, source in (
        (grad_rows, inputs.rows, gradient),
        (grad_maxima, pillar_rows, pillar_gradient),
    ):
        programs = min(cdiv(result.shape[0], PRODUCT_ROWS), 32 * get_sm_count(result.device))
        multiply_gradients_kernel(
            (programs, cdiv(inputs.width, BLOCK.value)),
            PRODUCT_WARPS,
            PRODUCT_REGISTERS,
            result_ptr=result,
            weight_ptr=weight,
            correction_ptr=correction,
            rows_ptr=rows,
            maxima_ptr=inputs.maxima,
            WIDTH=inputs.width,
            CHANNELS=weight.shape[0],
            BY_PILLAR=result is grad_maxima,
            ROWS=PRODUCT_ROWS,
            PRECISION=PRECISION,
            **get_gradient_arguments(source),
            **get_index_arguments(inputs),
        )
