"""Split packed float32 instructions into scalar ones.

For sm_100 and later, LLVM pairs float32 operations into `f32x2` instructions. The ptxas of Triton
3.5 and 3.6 contracts `mul.rn.f32x2` and `add.rn.f32x2` into a fused multiply-add even with
`--fmad=false`, which changes the bytes. It leaves scalar `mul.rn.f32` alone.
"""

import re

_PACKED_INSTRUCTION = re.compile(
    r"\b(?P<name>mul|add|sub)\.rn\.f32x2\s+(?P<d>%\w+),\s*(?P<a>%\w+),\s*(?P<b>%\w+);"
)
_SCALAR_INSTRUCTIONS = (
    r"{ .reg .f32 a0, a1, b0, b1; mov.b64 {a0, a1}, \g<a>; mov.b64 {b0, b1}, \g<b>; "
    r"\g<name>.rn.f32 a0, a0, b0; \g<name>.rn.f32 a1, a1, b1; mov.b64 \g<d>, {a0, a1}; }"
)


def has_packed_multiply(ptx: str) -> bool:
    return "mul.rn.f32x2" in ptx


def split_packed_instructions(ptx: str) -> str:
    scalar = _PACKED_INSTRUCTION.sub(_SCALAR_INSTRUCTIONS, ptx)
    if has_packed_multiply(scalar):
        raise ValueError(
            "this Triton emits a form of mul.rn.f32x2 that gpu-prep cannot split, so the results "
            "could differ from the CPU's; use Triton 3.6 to 3.9"
        )
    return scalar
