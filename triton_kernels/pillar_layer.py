"""One layer of a pillar network: a linear map of each row, a ReLU, and each pillar's maximum.

A warp takes consecutive rows, one row a step. Each thread holds the weights of one or two output
channels in registers. All threads load the same row, 16 bytes at a time, which the L1 cache
broadcasts. The running maximum stays in registers, so it needs no reduction between threads.

A program takes a few whole pillars. Dynamic pillars have no bound on their size, so there a program
takes a *segment* of a fixed number of rows. A pillar that crosses a segment's boundary gets a
partial maximum from each segment, and `merge_maxima_kernel` combines those.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.pillar_specs import LayerInputs, LayerOutputs
from gpu_prep.core.specs import Conversion
from gpu_prep.triton_kernels.convert import as_integers, convert, get_conversion_arguments
from gpu_prep.triton_kernels.launch import cdiv, kernel
from gpu_prep.triton_kernels.rows import copy_rows
from gpu_prep.triton_kernels.tuning import TUNING

MAX_HELD_INPUTS = tl.constexpr(32)  # the weights of more inputs do not fit the registers
SEGMENT_ROWS = 64
WARP = tl.constexpr(32)


@triton.jit
def _load_group(values_ptr: tl.tensor, STEP: tl.constexpr) -> tuple:
    """One value, or four that are aligned. Every thread gets all of them."""
    if STEP == 4:
        offsets = tl.zeros([WARP, 1], tl.int32) + tl.arange(0, 4)[None, :]
        group = tl.load(tl.multiple_of(values_ptr, 16) + offsets)
        even, odd = tl.split(tl.reshape(group, [WARP, 1, 2, 2]))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        values = (first, second, third, fourth)
    else:
        values = (tl.load(values_ptr),)
    return values


@triton.jit
def _add_terms(
    total: tl.tensor,
    vector: tl.tuple,
    next_ptr: tl.tensor,
    weights: tl.tuple,
    weights_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple:
    """`total` plus a vector's terms in order, and the vector at `next_ptr`.

    A short vector is a tuple of values. Each register is reloaded as soon as it has been used, so
    the loads have a whole row to arrive. A long vector is a tuple of its address alone. `weights`
    is empty if they are not in registers.
    """
    if INPUTS <= MAX_HELD_INPUTS:
        next_vector = ()
        for first in tl.static_range(0, INPUTS, STEP):
            for k in tl.static_range(first, min(first + STEP, INPUTS)):
                weight = weights[k] if len(weights) > 0 else tl.load(weights_ptr + k * CHANNELS)
                total += vector[k] * weight
            next_vector += _load_group(next_ptr + first, STEP)
    else:
        next_vector = (next_ptr,)
        for group in tl.range(INPUTS // STEP, loop_unroll_factor=4):
            values = _load_group(vector[0] + group * STEP, STEP)
            for lane in tl.static_range(STEP):
                total += values[lane] * tl.load(weights_ptr + (group * STEP + lane) * CHANNELS)
        for rest in tl.static_range(INPUTS // STEP * STEP, INPUTS):
            total += tl.load(vector[0] + rest) * tl.load(weights_ptr + rest * CHANNELS)
    return total, next_vector


@triton.jit
def _take_maximum(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _update_maximum(
    maximum: tl.tensor, argmax: tl.tensor, value: tl.tensor, row: tl.tensor
) -> tuple:
    argmax = tl.where((value > maximum) | (value != value), row, argmax)
    return _take_maximum(maximum, value), argmax


@triton.jit
def _get_channels(CHANNELS: tl.constexpr, THREAD_CHANNELS: tl.constexpr) -> tuple:
    channel = tl.arange(0, WARP)[:, None] * THREAD_CHANNELS + tl.arange(0, THREAD_CHANNELS)[None, :]
    channel += tl.program_id(1) * THREAD_CHANNELS * WARP
    mask = channel < CHANNELS
    if CHANNELS % (32 * THREAD_CHANNELS) != 0:
        channel = tl.minimum(channel, CHANNELS - 1)
    return channel, mask


@kernel("starts_ptr", "sizes_ptr", "totals_ptr", "row_pillars_ptr")
def apply_layer_kernel(
    output_maxima_ptr: tl.tensor,
    output_rows_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # [segments, its first or last pillar, maximum or argmax, channels]
    rows_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    row_pillars_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    slots: tl.tensor,
    quantizer: tl.tuple,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    THREAD_CHANNELS: tl.constexpr,
    TILE: tl.constexpr,  # a program's pillars, or its rows if there are partials
    DTYPE: tl.constexpr,
    DIVIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 4 if STRIDE % 4 == 0 else 1
    channel, mask = _get_channels(CHANNELS, THREAD_CHANNELS)
    first, row_count = tl.program_id(0) * TILE, tl.load(totals_ptr + 1)
    end = tl.minimum(first + TILE, tl.load(totals_ptr) if partials_ptr is None else row_count)
    if first < end:
        if partials_ptr is None:
            pillar, last, row = first, end - 1, tl.load(starts_ptr + first)
        else:
            pillar, last = tl.load(row_pillars_ptr + first), tl.load(row_pillars_ptr + end - 1)
            row, first_start = first, tl.load(starts_ptr + pillar)
        weights_ptr, weights = folded_ptr + channel, ()
        bias = tl.load(weights_ptr + (INPUTS if maxima_ptr is None else 2 * INPUTS) * CHANNELS)
        row_ptr = rows_ptr + row.to(tl.int64) * STRIDE
        vector_ptr = row_ptr if maxima_ptr is None else maxima_ptr + pillar.to(tl.int64) * STRIDE
        if INPUTS <= MAX_HELD_INPUTS:
            vector = ()
            for k in tl.static_range(0, INPUTS, STEP):
                vector += _load_group(vector_ptr + k, STEP)
            for k in tl.static_range(INPUTS):
                weights += (tl.load(weights_ptr + k * CHANNELS),)
        else:
            vector = (vector_ptr,)
        base, padding = bias, bias
        if maxima_ptr is None and partials_ptr is None:  # zero times an infinite weight is NaN
            if INPUTS <= MAX_HELD_INPUTS:
                for k in tl.static_range(INPUTS):
                    padding += 0.0 * weights[k]
            else:
                for column in tl.range(INPUTS):
                    padding += 0.0 * tl.load(weights_ptr + column * CHANNELS)
        size = tl.load(sizes_ptr + pillar)

        # A later layer reads a pillar's maxima, then its padding row, and then its rows.
        while pillar <= last:
            next_pillar, padding_row = tl.minimum(pillar + 1, last), row_count + pillar
            next_size = tl.load(sizes_ptr + next_pillar)
            maximum, argmax = tl.zeros_like(bias), tl.full(bias.shape, -1, tl.int32)
            stop = row + size
            if partials_ptr is not None:
                start = tl.where(row == first, first_start, row)
                stop = tl.minimum(start + size, end)
            if maxima_ptr is not None:
                next_maxima_ptr = maxima_ptr + next_pillar.to(tl.int64) * STRIDE
                padding_ptr = rows_ptr + padding_row.to(tl.int64) * STRIDE
                second_ptr = padding_ptr if partials_ptr is None else row_ptr
                later_ptr = weights_ptr + INPUTS * CHANNELS
                base, vector = _add_terms(
                    bias, vector, second_ptr, (), later_ptr, INPUTS, STEP, CHANNELS
                )
                if partials_ptr is None:
                    first_ptr = tl.where(size > 0, row_ptr, next_maxima_ptr)
                    padding, vector = _add_terms(
                        base, vector, first_ptr, weights, weights_ptr, INPUTS, STEP, CHANNELS
                    )
            if partials_ptr is None:
                if output_rows_ptr is not None:
                    padding_offset = padding_row.to(tl.int64) * CHANNELS + channel
                    tl.store(output_rows_ptr + padding_offset, _take_maximum(padding, 0.0), mask)
                counted = tl.where((size > 0) & (size < slots), padding, 0.0)
                maximum, argmax = _update_maximum(maximum, argmax, counted, padding_row)
            while row < stop:
                row_ptr += STRIDE
                next_ptr = row_ptr
                if maxima_ptr is not None:
                    next_ptr = tl.where(row + 1 < stop, row_ptr, next_maxima_ptr)
                value, vector = _add_terms(
                    base, vector, next_ptr, weights, weights_ptr, INPUTS, STEP, CHANNELS
                )
                if output_rows_ptr is not None:
                    row_offset = row.to(tl.int64) * CHANNELS + channel
                    tl.store(output_rows_ptr + row_offset, _take_maximum(value, 0.0), mask)
                maximum, argmax = _update_maximum(maximum, argmax, value, row)
                row += 1

            if False if partials_ptr is None else (start < first) | (start + size > end):
                entry = 2 * tl.program_id(0).to(tl.int64) + tl.where(start < first, 0, 1)
                entry_ptr = partials_ptr + entry * (2 * CHANNELS) + channel
                tl.store(entry_ptr, maximum.to(tl.int32, bitcast=True), mask)
                if argmax_ptr is not None:
                    tl.store(entry_ptr + CHANNELS, argmax, mask)
            else:
                offset = pillar.to(tl.int64) * CHANNELS + channel
                code = convert(tl.abs(maximum), DTYPE, quantizer, DIVIDE, ROUNDING)
                tl.store(output_maxima_ptr + offset, code, mask)
                if argmax_ptr is not None:
                    tl.store(argmax_ptr + offset, argmax, mask)
            pillar, size = pillar + 1, next_size


@kernel("starts_ptr", "sizes_ptr", "totals_ptr", "row_pillars_ptr")
def merge_maxima_kernel(
    output_maxima_ptr: tl.tensor,
    argmax_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    row_pillars_ptr: tl.tensor,
    quantizer: tl.tuple,
    CHANNELS: tl.constexpr,
    THREAD_CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
    DTYPE: tl.constexpr,
    DIVIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """A program finishes the pillar that starts in its segment and continues past it."""
    channel, mask = _get_channels(CHANNELS, THREAD_CHANNELS)
    segment = tl.program_id(0)
    end = (segment + 1) * TILE
    if end < tl.load(totals_ptr + 1):
        pillar = tl.load(row_pillars_ptr + end)
        start = tl.load(starts_ptr + pillar)
        last = (start + tl.load(sizes_ptr + pillar) - 1) // TILE
        if start // TILE == segment:
            maximum = tl.zeros(channel.shape, tl.float32)
            argmax = tl.full(channel.shape, -1, tl.int32)
            while segment <= last:
                for step in tl.static_range(8):
                    entry = 2 * (segment + step) + tl.where(segment + step == start // TILE, 1, 0)
                    entry_ptr = partials_ptr + entry.to(tl.int64) * (2 * CHANNELS) + channel
                    exists = mask & (channel * 0 + segment + step <= last)
                    value = tl.load(entry_ptr, exists, other=0).to(tl.float32, bitcast=True)
                    row = argmax
                    if argmax_ptr is not None:
                        row = tl.load(entry_ptr + CHANNELS, exists, other=0)
                    maximum, argmax = _update_maximum(maximum, argmax, value, row)
                segment += 8
            offset = pillar.to(tl.int64) * CHANNELS + channel
            code = convert(tl.abs(maximum), DTYPE, quantizer, DIVIDE, ROUNDING)
            tl.store(output_maxima_ptr + offset, code, mask)
            if argmax_ptr is not None:
                tl.store(argmax_ptr + offset, argmax, mask)


def apply_layer(
    inputs: LayerInputs, folded: torch.Tensor, conversion: Conversion, outputs: LayerOutputs
) -> None:
    """Fill `outputs`. `folded` is [D + 1, C]: the transposed weight, and then the bias."""
    index, channels = inputs.index, folded.shape[1]
    thread_channels = 1 if channels <= WARP.value else 2
    tile = TUNING.layer_pillars if inputs.slots else SEGMENT_ROWS
    programs = cdiv((index.starts if inputs.slots else inputs.rows).shape[0], tile)
    grid = programs, cdiv(channels, WARP.value * thread_channels)
    shared = {
        "output_maxima_ptr": as_integers(outputs.maxima),
        "argmax_ptr": outputs.argmax,
        "partials_ptr": None if inputs.slots else index.starts.new_empty(4 * programs * channels),
        "starts_ptr": index.starts,
        "sizes_ptr": index.sizes,
        "totals_ptr": index.totals,
        "row_pillars_ptr": index.row_pillars,
        "CHANNELS": channels,
        "THREAD_CHANNELS": thread_channels,
        "TILE": tile,
        **get_conversion_arguments(conversion),
    }
    apply_layer_kernel(
        grid,
        1,
        output_rows_ptr=outputs.rows,
        rows_ptr=inputs.rows,
        maxima_ptr=inputs.maxima,
        folded_ptr=folded,
        slots=inputs.slots,
        INPUTS=inputs.width,
        STRIDE=inputs.rows.shape[1],
        **shared,
    )
    if not inputs.slots:
        merge_maxima_kernel(grid, 1, **shared)


def write_canvas(
    features: torch.Tensor,
    cell_pillars: torch.Tensor,
    planar: bool,
    fill: int,
    canvas: torch.Tensor,
) -> None:
    """Each cell of `canvas` gets its pillar from `cell_pillars` [B,H,W], or `fill`."""
    plane = cell_pillars.shape[1] * cell_pillars.shape[2] if planar else 0
    table = cell_pillars.view(-1)
    copy_rows(features, canvas, features.shape[1], table, target_plane=plane, fill=fill)
