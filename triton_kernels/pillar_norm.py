"""Fold a batch norm into the linear layer before it, and differentiate that fold, in float64.

A program takes one output channel. The channel's batch mean and variance follow from its weights
and the *moments* of the layer's D inputs: a [D, D + 1] matrix with the sums of their products and,
in the last column, their sums, followed by one more element with the row count.

*Statistics* is [4, C]: the mean without the linear layer's bias, the variance, the row count, and
the mean with that bias. The *gradient products* are [C, D + 1]: the gradient of the folded weight
and, in the last column, of the folded bias.
"""

import struct
from typing import Any

import torch
import triton
import triton.language as tl

from gpu_prep.core.pillar_specs import BatchSums, LayerParameters
from gpu_prep.triton_kernels.launch import cdiv, kernel

BLOCK = tl.constexpr(64)
MOMENT_ROWS = tl.constexpr(32)


def _to_bits(value: float) -> int:
    """Triton passes a float argument as float32, so a float64 travels as its bits."""
    return struct.unpack("q", struct.pack("d", value))[0]


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _load_double(values_ptr: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    value = tl.load(values_ptr) if mask is None else tl.load(values_ptr, mask, other=0.0)
    if values_ptr.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    return value.to(tl.float64)


@triton.jit
def _multiply_moments(
    weights_ptr: tl.tensor, moments_ptr: tl.tensor, column: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    """The given columns of one channel's weights times the moment matrix."""
    total = tl.zeros([MOMENT_ROWS, BLOCK], tl.float64)
    for first in range(0, INPUTS, MOMENT_ROWS):
        row = first + tl.arange(0, MOMENT_ROWS)[:, None]
        mask = (row < INPUTS) & (column[None, :] <= INPUTS)
        moments = tl.load(moments_ptr + row * (INPUTS + 1) + column[None, :], mask, other=0.0)
        total += _load_double(weights_ptr + row, row < INPUTS) * moments
    return tl.sum(total, 0)


@triton.jit
def _multiply_weights(
    weights_ptr: tl.tensor, values_ptr: tl.tensor, STRIDE: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """The dot product of one channel's weights and a strided float64 vector."""
    total = tl.zeros([BLOCK], tl.float64)
    for first in range(0, INPUTS, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(values_ptr + column * STRIDE, column < INPUTS, other=0.0)
        total += _load_double(weights_ptr + column, column < INPUTS) * values
    return tl.sum(total, 0)


@kernel("weight_ptr", "bias_ptr", "gamma_ptr", "beta_ptr", "mean_ptr", "variance_ptr")
def fold_norm_kernel(
    folded_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    eps_bits: tl.int64,
    INPUTS: tl.constexpr,
) -> None:
    channel, channels = tl.program_id(0), tl.num_programs(0)
    weight_ptr += channel * INPUTS
    zero = tl.zeros([], tl.float64)
    bias = zero if bias_ptr is None else _load_double(bias_ptr + channel)
    scale, shift = zero + 1, bias
    if moments_ptr is not None:
        count = tl.load(moments_ptr + INPUTS * (INPUTS + 1))
        squares = tl.zeros([BLOCK], tl.float64)
        for start in range(0, INPUTS, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            products = _multiply_moments(weight_ptr, moments_ptr, columns, INPUTS)
            squares += products * _load_double(weight_ptr + columns, columns < INPUTS)
        divisor = tl.maximum(count, 1.0)
        mean = _multiply_weights(weight_ptr, moments_ptr + INPUTS, INPUTS + 1, INPUTS) / divisor
        variance = tl.sum(squares, 0) / divisor - mean * mean
        variance = tl.where(variance < 0, zero, variance)
    elif mean_ptr is not None:
        count, mean = zero, _load_double(mean_ptr + channel) - bias
        variance = _load_double(variance_ptr + channel)
    if moments_ptr is not None or mean_ptr is not None:
        gamma = scale if gamma_ptr is None else _load_double(gamma_ptr + channel)
        beta = zero if beta_ptr is None else _load_double(beta_ptr + channel)
        scale = gamma / tl.sqrt(variance + _from_bits(eps_bits))
        shift = beta - mean * scale
    if statistics_ptr is not None:
        tl.store(statistics_ptr + channel, mean)
        tl.store(statistics_ptr + channels + channel, variance)
        tl.store(statistics_ptr + 2 * channels + channel, count)
        tl.store(statistics_ptr + 3 * channels + channel, mean + bias)
    for first in range(0, INPUTS, BLOCK):
        column = first + tl.arange(0, BLOCK)
        weight = _load_double(weight_ptr + column, column < INPUTS) * scale
        tl.store(folded_ptr + column * channels + channel, weight.to(tl.float32), column < INPUTS)
    tl.store(folded_ptr + INPUTS * channels + channel, shift.to(tl.float32))


def fold_norm(
    parameters: LayerParameters,
    running: tuple[Any, Any],
    moments: torch.Tensor | None,
    eps: float,
    folded: torch.Tensor,
    statistics: torch.Tensor | None,
) -> None:
    """Fill `folded` [D + 1, C] and `statistics`, from `moments` or a `running` mean and variance.

    With neither of those, there is no norm.
    """
    channels, inputs = parameters.weight.shape
    fold_norm_kernel(
        (channels,),
        1 if moments is None else 4,
        folded_ptr=folded,
        statistics_ptr=statistics,
        weight_ptr=parameters.weight,
        bias_ptr=parameters.bias,
        gamma_ptr=parameters.gamma,
        beta_ptr=parameters.beta,
        mean_ptr=running[0],
        variance_ptr=running[1],
        moments_ptr=moments,
        eps_bits=_to_bits(eps),
        INPUTS=inputs,
    )


@triton.jit
def _update_average(
    running_ptr: tl.tensor, value: tl.tensor, rate: tl.tensor, mask: tl.tensor
) -> None:
    running = _load_double(running_ptr, mask)
    updated = running + rate * (value - running)
    if running_ptr.dtype.element_ty != tl.float64:
        updated = updated.to(tl.float32)
    tl.debug_barrier()
    tl.store(running_ptr, updated, mask)


@kernel("mean_ptr", "variance_ptr", "batch_count_ptr", "statistics_ptr")
def update_running_statistics_kernel(
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    batch_count_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    momentum_bits: tl.int64,
    CHANNELS: tl.constexpr,
    CUMULATIVE: tl.constexpr,
    BIASED: tl.constexpr,
) -> None:
    count, rate = tl.load(statistics_ptr + 2 * CHANNELS), _from_bits(momentum_bits)
    if batch_count_ptr is not None:
        batch_count = tl.load(batch_count_ptr) + 1
        tl.debug_barrier()
        tl.store(batch_count_ptr, batch_count)
        if CUMULATIVE:
            rate = 1.0 / batch_count.to(tl.float64)
    for first in range(0, CHANNELS, BLOCK):
        channel = first + tl.arange(0, BLOCK)
        mask = channel < tl.where(count > (0 if BIASED else 1), CHANNELS, 0)
        mean = tl.load(statistics_ptr + 3 * CHANNELS + channel, mask, other=0.0)
        variance = tl.load(statistics_ptr + CHANNELS + channel, mask, other=0.0)
        if not BIASED:
            variance = variance * count / (count - 1)
        _update_average(mean_ptr + channel, mean, rate, mask)
        _update_average(variance_ptr + channel, variance, rate, mask)


def update_running_statistics(
    mean: torch.Tensor,
    variance: torch.Tensor,
    batch_count: torch.Tensor | None,
    statistics: torch.Tensor,
    momentum: float | None,
    biased: bool,
) -> None:
    """As a batch norm does. A batch too small to have a variance only increments `batch_count`."""
    update_running_statistics_kernel(
        (1,),
        2,
        mean_ptr=mean,
        variance_ptr=variance,
        batch_count_ptr=batch_count,
        statistics_ptr=statistics,
        momentum_bits=_to_bits(momentum or 0.0),
        CHANNELS=mean.shape[0],
        CUMULATIVE=momentum is None,
        BIASED=biased,
    )


@triton.jit
def _compute_scale_gradient(
    weight_ptr: tl.tensor, products_ptr: tl.tensor, mean: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    return _multiply_weights(weight_ptr, products_ptr, 1, INPUTS) - mean * tl.load(
        products_ptr + INPUTS
    )


@kernel("weight_ptr", "gamma_ptr", "grad_bias_ptr", "grad_gamma_ptr", "grad_beta_ptr")
def differentiate_fold_kernel(
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    grad_gamma_ptr: tl.tensor,
    grad_beta_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    input_weight_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    products_ptr: tl.tensor,
    shared_products_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    eps_bits: tl.int64,
    INPUTS: tl.constexpr,
    AVERAGED: tl.constexpr,
) -> None:
    """Batch statistics add `offset + slope * u` to the gradient of every pre-activation u."""
    channel, channels = tl.program_id(0), tl.num_programs(0)
    weight_ptr += channel * INPUTS
    products_ptr += channel * (INPUTS + 1)
    grad_shift, scale = tl.load(products_ptr + INPUTS), tl.full([], 1, tl.float64)
    if statistics_ptr is not None:
        mean = tl.load(statistics_ptr + channel)
        variance = tl.load(statistics_ptr + channels + channel) + _from_bits(eps_bits)
        if gamma_ptr is not None:
            scale = _load_double(gamma_ptr + channel)
            grad_scale = _compute_scale_gradient(weight_ptr, products_ptr, mean, INPUTS)
            tl.store(grad_gamma_ptr + channel, (grad_scale / tl.sqrt(variance)).to(tl.float32))
        scale /= tl.sqrt(variance)
    if grad_beta_ptr is not None:
        tl.store(grad_beta_ptr + channel, grad_shift.to(tl.float32))
    grad_bias = grad_shift * scale
    if moments_ptr is not None:
        shared_products_ptr += channel * (INPUTS + 1)
        count = tl.load(moments_ptr + INPUTS * (INPUTS + 1))
        divisor = tl.maximum(tl.load(statistics_ptr + 2 * channels + channel), 1.0)
        if AVERAGED:
            divisor *= tl.maximum(count, 1.0)
        factor = -scale / divisor
        slope = _compute_scale_gradient(weight_ptr, shared_products_ptr, mean, INPUTS)
        slope *= factor / variance
        offset = factor * tl.load(shared_products_ptr + INPUTS) - mean * slope
        if grad_bias_ptr is not None:
            total = _multiply_weights(weight_ptr, moments_ptr + INPUTS, INPUTS + 1, INPUTS)
            grad_bias += offset * count + slope * total
        if coefficients_ptr is not None:
            tl.store(coefficients_ptr + 2 * channel, offset)
            tl.store(coefficients_ptr + 2 * channel + 1, slope)
    if grad_bias_ptr is not None:
        tl.store(grad_bias_ptr + channel, grad_bias.to(tl.float32))
    for first in range(0, INPUTS, BLOCK):
        column = first + tl.arange(0, BLOCK)
        mask = column < INPUTS
        gradient = tl.load(products_ptr + column, mask, other=0.0) * scale
        if moments_ptr is not None:
            gradient += offset * tl.load(moments_ptr + column * (INPUTS + 1) + INPUTS, mask, 0.0)
            gradient += slope * _multiply_moments(weight_ptr, moments_ptr, column, INPUTS)
        tl.store(grad_weight_ptr + channel * INPUTS + column, gradient.to(tl.float32), mask)
        if input_weight_ptr is not None:
            weight = _load_double(weight_ptr + column, mask) * scale
            tl.store(input_weight_ptr + channel * INPUTS + column, weight.to(tl.float32), mask)


@kernel("weight_ptr")
def project_coefficients_kernel(
    correction_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([MOMENT_ROWS, BLOCK], tl.float64)
    for first in range(0, CHANNELS, MOMENT_ROWS):
        channel = first + tl.arange(0, MOMENT_ROWS)[:, None]
        mask, channel_ptr = channel < CHANNELS, weight_ptr + channel * INPUTS
        factor = tl.load(coefficients_ptr + 2 * channel + tl.where(row < INPUTS, 1, 0), mask, 0.0)
        if row < INPUTS:
            factor *= _load_double(channel_ptr + row, mask)
        weights = _load_double(channel_ptr + column[None, :], mask & (column[None, :] < INPUTS))
        total += factor * weights
    sums = tl.sum(total, 0).to(tl.float32)
    tl.store(correction_ptr + row * INPUTS + column, sums, column < INPUTS)


def differentiate_fold(
    parameters: LayerParameters,
    statistics: torch.Tensor | None,
    eps: float,
    products: torch.Tensor,
    batch: BatchSums | None,
    gradients: LayerParameters,
    input_weight: torch.Tensor | None,
    correction: torch.Tensor | None,
) -> None:
    """Fill `gradients`, the folded `input_weight` [C,D], and `correction` [D + 1, D].

    Through the batch statistics, an input vector x gets the gradient `(x, 1) @ correction` for each
    slot that it stands for.
    """
    channels, inputs = parameters.weight.shape
    coefficients = None if correction is None else products.new_empty(2 * channels)
    differentiate_fold_kernel(
        (channels,),
        4,
        grad_weight_ptr=gradients.weight,
        grad_bias_ptr=gradients.bias,
        grad_gamma_ptr=gradients.gamma,
        grad_beta_ptr=gradients.beta,
        coefficients_ptr=coefficients,
        input_weight_ptr=input_weight,
        weight_ptr=parameters.weight,
        gamma_ptr=parameters.gamma,
        statistics_ptr=statistics,
        products_ptr=products,
        shared_products_ptr=None if batch is None else batch.products,
        moments_ptr=None if batch is None else batch.moments,
        eps_bits=_to_bits(eps),
        INPUTS=inputs,
        AVERAGED=batch is not None and batch.averaged,
    )
    if correction is not None:
        project_coefficients_kernel(
            (inputs + 1, cdiv(inputs, BLOCK.value)),
            4,
            correction_ptr=correction,
            coefficients_ptr=coefficients,
            weight_ptr=parameters.weight,
            INPUTS=inputs,
            CHANNELS=channels,
        )
