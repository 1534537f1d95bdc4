"""Convert float32 to each output dtype, and stored values to float32, in registers.

Kernels load and store through integer pointers and round on the bits, so that NaN payloads and
bfloat16 rounding are the same on a GPU and in the interpreter.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from gpu_prep.core.specs import Conversion
from gpu_prep.triton_kernels.divide import divide

_STORAGE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes as integers, which keep NaN payloads in the interpreter too."""
    storage = _STORAGE[tensor.itemsize]
    return tensor if tensor.dtype is storage else tensor.view(storage)


def get_conversion_arguments(conversion: Conversion) -> dict[str, Any]:
    """A kernel's arguments for `convert`. A new scale or zero point needs no new compilation."""
    return {
        "quantizer": (conversion.factor, conversion.zero_point),
        "DTYPE": conversion.dtype,
        "DIVIDE": conversion.divide,
        "ROUNDING": conversion.rounding,
    }


@triton.jit
def _to_int8(
    value: tl.tensor, quantizer: tl.tuple, DIVIDE: tl.constexpr, ROUNDING: tl.constexpr
) -> tl.tensor:
    factor, zero_point = quantizer
    if DIVIDE:
        scaled = divide(value.to(tl.float32), factor)
    else:
        scaled = value.to(tl.float32) * factor
    if value.dtype == tl.float32:
        scaled = tl.where(scaled == scaled, scaled, 0.0)
    # Saturating before rounding gives the same codes, since the limits are integers.
    scaled = tl.minimum(tl.maximum(scaled, -128.0 - zero_point), 127.0 - zero_point)
    # At 1.5 * 2**23 the floats are the integers, so this sum rounds to nearest even.
    shifted = scaled + 12582912.0
    code = shifted.to(tl.int32, bitcast=True) + zero_point  # in the low byte
    if ROUNDING != 0:
        nearest = shifted - 12582912.0
        up = (nearest < scaled).to(tl.int32)
        down = (nearest > scaled).to(tl.int32)
        if ROUNDING == 1:
            code += tl.where(scaled < 0.0, up, 0 - down)
        elif ROUNDING == 2:
            code += up
        else:
            code -= down
    return code.to(tl.int8)


@triton.jit
def convert(
    value: tl.tensor,
    DTYPE: tl.constexpr,
    quantizer: tl.tuple = None,
    DIVIDE: tl.constexpr = False,
    ROUNDING: tl.constexpr = 0,
) -> tl.tensor:
    """The bits of `value` as DTYPE. Every NaN becomes the positive quiet NaN or the zero point."""
    if DTYPE == "int8":
        code = _to_int8(value, quantizer, DIVIDE, ROUNDING)
    elif DTYPE == "bfloat16":
        bits = value.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        code = tl.where(value == value, rounded, 0x7FC0).to(tl.int16)
    elif DTYPE == "float16":
        half = value.to(tl.float16).to(tl.int16, bitcast=True)
        code = tl.where(value == value, half, 0x7E00).to(tl.int16)
    else:
        code = tl.where(value == value, value.to(tl.int32, bitcast=True), 0x7FC00000)
    return code


@triton.jit
def widen(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Stored inputs as float32, or as int32 for int8."""
    if DTYPE == "int8":
        value = bits.to(tl.int32)
    elif DTYPE == "bfloat16":
        value = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = bits.to(tl.float32, bitcast=True)
    return value
