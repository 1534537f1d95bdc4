"""Quantize and dequantize: elementwise kernels over contiguous arrays.

A thread block takes 2,048 elements. Only the last block masks its accesses, so that the loads and
stores of all the others are vectorized.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.arrays import get_dtype_name
from gpu_prep.core.specs import Conversion
from gpu_prep.triton_kernels.convert import as_integers, convert, widen
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.launch import cdiv, kernel

ELEMENTS = 2048  # per block: 16 per thread, which is one 128-bit access to INT8 codes
WARPS = 4
BLOCK = tl.constexpr(ELEMENTS)


@triton.jit
def _load(array_ptr: tl.tensor, size: tl.tensor) -> tl.tensor:
    """This thread block's elements."""
    start, offsets = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    if size - start >= BLOCK:
        block = tl.load(array_ptr + start + offsets)
    else:
        block = tl.load(array_ptr + start + offsets, offsets < (size - start).to(tl.int32), other=0)
    return block


@triton.jit
def _store(array_ptr: tl.tensor, size: tl.tensor, block: tl.tensor) -> None:
    start, offsets = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    if size - start >= BLOCK:
        tl.store(array_ptr + start + offsets, block)
    else:
        tl.store(array_ptr + start + offsets, block, offsets < (size - start).to(tl.int32))


@kernel()
def quantize_kernel(
    codes_ptr: tl.tensor,  # each of the three outputs may be None
    result_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    values_ptr: tl.tensor,
    size: tl.int64,
    quantizer: tl.tuple,
    step: tl.tensor,
    limits: tl.tuple,
    FLOAT: tl.constexpr,
    DIVIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    value = widen(_load(values_ptr, size), FLOAT)
    code = convert(value, "int8", quantizer, DIVIDE, ROUNDING)
    if codes_ptr is not None:
        _store(codes_ptr, size, code)
    if result_ptr is not None:
        steps = (code.to(tl.int32) - quantizer[1]).to(tl.float32)
        _store(result_ptr, size, convert(steps * step, FLOAT))
    if mask_ptr is not None:
        if DIVIDE:
            scaled = divide(value, quantizer[0])
        else:
            scaled = value * quantizer[0]
        _store(mask_ptr, size, ((scaled >= limits[0]) & (scaled <= limits[1])).to(tl.int8))


@kernel("table_ptr")
def dequantize_kernel(
    values_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    table_ptr: tl.tensor,  # None if `scale` and `zero_point` serve every code
    size: tl.int64,
    run_length: tl.int64,
    channels: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    FLOAT: tl.constexpr,
) -> None:
    code = _load(codes_ptr, size).to(tl.float32)
    if table_ptr is None:
        value = (code - zero_point) * scale
    else:
        # The 64-bit divisions are done once for the block, in which a longer run ends only once.
        start = tl.program_id(0).to(tl.int64) * BLOCK
        length = tl.minimum(run_length, BLOCK).to(tl.int32)
        remaining = tl.minimum(run_length - start % run_length, BLOCK).to(tl.int32)
        runs = (length - remaining + tl.arange(0, BLOCK)) // length
        channel = ((start // run_length % channels).to(tl.int32) + runs) % channels
        value = (code - tl.load(table_ptr + channels + channel)) * tl.load(table_ptr + channel)
    _store(values_ptr, size, convert(value, FLOAT))


@kernel()
def mask_gradient_kernel(
    result_ptr: tl.tensor, gradient_ptr: tl.tensor, mask_ptr: tl.tensor, size: tl.int64
) -> None:
    _store(result_ptr, size, tl.where(_load(mask_ptr, size) != 0, _load(gradient_ptr, size), 0))


def quantize(values: torch.Tensor, conversion: Conversion, codes: torch.Tensor) -> None:
    _quantize(values, conversion, 0.0, (0.0, 0.0), codes, None, None)


def dequantize(codes: torch.Tensor, scale: float, zero_point: int, values: torch.Tensor) -> None:
    _dequantize(codes, None, 1, scale, zero_point, values)


def dequantize_channels(
    codes: torch.Tensor, table: torch.Tensor, run_length: int, values: torch.Tensor
) -> None:
    """`table` is [2,C] scales and zero points. The channel changes every `run_length` codes."""
    _dequantize(codes, table, run_length, 0.0, 0, values)


def fake_quantize(
    values: torch.Tensor,
    conversion: Conversion,
    step: float,
    limits: tuple[float, float],
    result: torch.Tensor,
    mask: torch.Tensor | None,
) -> None:
    """`mask` flags the values that lie within `limits` once they are scaled."""
    _quantize(values, conversion, step, limits, None, as_integers(result), mask)


def mask_gradient(gradient: torch.Tensor, mask: torch.Tensor, result: torch.Tensor) -> None:
    mask_gradient_kernel(
        (cdiv(result.numel(), ELEMENTS),),
        WARPS,
        result_ptr=as_integers(result),
        gradient_ptr=as_integers(gradient),
        mask_ptr=mask,
        size=result.numel(),
    )


def _quantize(
    values: torch.Tensor,
    conversion: Conversion,
    step: float,
    limits: tuple[float, float],
    codes: torch.Tensor | None,
    result: torch.Tensor | None,
    mask: torch.Tensor | None,
) -> None:
    quantize_kernel(
        (cdiv(values.numel(), ELEMENTS),),
        WARPS,
        codes_ptr=codes,
        result_ptr=result,
        mask_ptr=mask,
        values_ptr=as_integers(values),
        size=values.numel(),
        quantizer=(conversion.factor, conversion.zero_point),
        step=step,
        limits=limits,
        FLOAT=get_dtype_name(values),
        DIVIDE=conversion.divide,
        ROUNDING=conversion.rounding,
    )


def _dequantize(
    codes: torch.Tensor,
    table: torch.Tensor | None,
    run_length: int,
    scale: float,
    zero_point: int,
    values: torch.Tensor,
) -> None:
    dequantize_kernel(
        (cdiv(codes.numel(), ELEMENTS),),
        WARPS,
        values_ptr=as_integers(values),
        codes_ptr=codes,
        table_ptr=table,
        size=codes.numel(),
        run_length=run_length,
        channels=1 if table is None else table.shape[1],
        scale=scale,
        zero_point=float(zero_point),
        FLOAT=get_dtype_name(values),
    )
