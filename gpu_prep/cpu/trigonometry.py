"""Cosine, sine and atan2 in float64, with the same bytes as `triton_kernels/trigonometry.py`.

libm and libdevice differ in the last bit, so both backends evaluate the same Taylor series, after
a Cody-Waite reduction of the angle to [-pi/4, pi/4].
"""

import math

import numpy as np
from numba import int64

from gpu_prep.core.sample_specs import HALF_PI_TERMS, MAX_HEADING, SERIES_TERMS
from gpu_prep.cpu.jit import helper

# The `variant` of a kernel that calls these functions: the constants are defined outside `cpu/`.
SERIES_VARIANT = HALF_PI_TERMS, SERIES_TERMS, MAX_HEADING


@helper
def compute_cos_sin(angle: float) -> tuple[float, float]:
    """Return the cosine and sine of a float64 `angle`. Both are NaN if |angle| > MAX_HEADING."""
    angle = angle if abs(angle) <= MAX_HEADING else np.nan
    multiple = np.rint(angle * (2 / math.pi))
    reduced = angle - multiple * HALF_PI_TERMS[0]
    reduced = reduced - multiple * HALF_PI_TERMS[1] - multiple * HALF_PI_TERMS[2]
    square, cos, sin = reduced * reduced, 1.0, 1.0
    for n in range(2 * SERIES_TERMS, 0, -2):
        cos = 1.0 - cos * square * (1 / (n * (n - 1)))
        sin = 1.0 - sin * square * (1 / (n * (n + 1)))
    sin, quadrant = sin * reduced, int64(multiple) if multiple == multiple else 0
    cos, sin = (-sin, cos) if quadrant & 1 else (cos, sin)
    return (-cos, -sin) if quadrant & 2 else (cos, sin)


@helper
def compute_atan2(y: float, x: float) -> float:
    """Return atan2(y, x) by Newton's method from the nearest axis. Convergence is cubic."""
    if abs(y) > abs(x):
        angle = math.pi / 2 if y > 0 else -math.pi / 2
    else:
        angle = 0.0 if x > 0 else (-math.pi if y < 0 else math.pi)
    for _ in range(5):
        cos, sin = compute_cos_sin(angle)
        angle += (y * cos - x * sin) / (x * cos + y * sin)
    return angle
