"""IEEE float32 division. Triton's `/` is approximate on a GPU."""

import triton
import triton.language as tl

from gpu_prep.triton_kernels.launch import INTERPRETED

# Older releases compile `tl.div_rn` to an instruction that flushes subnormals to zero.
_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
_NEEDS_PTX = tl.constexpr(_VERSION < (3, 6) and not INTERPRETED)


@triton.jit
def divide(value: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """`value / denominator`, where that is a number or broadcasts to the shape of `value`."""
    divisor = tl.full(value.shape, 1.0, tl.float32) * denominator
    if _NEEDS_PTX:
        quotient = tl.inline_asm_elementwise(
            "div.rn.f32 $0, $1, $2;", "=f,f,f", [value, divisor], tl.float32, is_pure=True, pack=1
        )
    else:
        quotient = tl.div_rn(value, divisor)
    return quotient
