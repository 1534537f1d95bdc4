"""Cosine, sine and atan2 in float64, with the same bytes as `cpu/trigonometry.py`.

libm and libdevice differ in the last bit, so both backends evaluate the same Taylor series, after
a Cody-Waite reduction of the angle to [-pi/4, pi/4]. Each thread works in its own registers.
"""

import math

import triton
import triton.language as tl

from gpu_prep.core.sample_specs import HALF_PI_TERMS, MAX_HEADING, SERIES_TERMS

_HALF_PI_0, _HALF_PI_1, _HALF_PI_2 = map(tl.constexpr, HALF_PI_TERMS)
_TERMS, _MAX_HEADING, _PI = map(tl.constexpr, (SERIES_TERMS, MAX_HEADING, math.pi))


@triton.jit
def compute_cos_sin(angle: tl.tensor) -> tuple:
    """Return the cosine and sine of a float64 `angle`. Both are NaN if |angle| > MAX_HEADING."""
    angle = tl.where(tl.abs(angle) <= _MAX_HEADING, angle, float("nan"))
    shifted = angle * (2 / _PI) + 6755399441055744.0  # adding 1.5 * 2**52 rounds to an integer
    multiple, quadrant = shifted - 6755399441055744.0, shifted.to(tl.int64, bitcast=True)
    reduced = angle - multiple * _HALF_PI_0 - multiple * _HALF_PI_1 - multiple * _HALF_PI_2
    square = reduced * reduced
    cos = tl.full(angle.shape, 1.0, tl.float64)
    sin = cos
    for n in tl.static_range(2 * _TERMS, 0, -2):
        cos = 1.0 - cos * square * (1 / (n * (n - 1)))
        sin = 1.0 - sin * square * (1 / (n * (n + 1)))
    sin *= reduced
    swap, negate = (quadrant & 1) != 0, (quadrant & 2) != 0
    cos, sin = tl.where(swap, -sin, cos), tl.where(swap, cos, sin)
    return tl.where(negate, -cos, cos), tl.where(negate, -sin, sin)


@triton.jit
def compute_atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Return atan2(y, x) by Newton's method from the nearest axis. Convergence is cubic."""
    multiple = tl.where(tl.abs(y) > tl.abs(x), 1, tl.where(x > 0, 0, 2))
    angle = tl.where(y < 0, -multiple, multiple).to(tl.float64) * (_PI / 2)
    for _step in range(5):
        cos, sin = compute_cos_sin(angle)
        angle += (y * cos - x * sin) / (x * cos + y * sin)
    return angle
