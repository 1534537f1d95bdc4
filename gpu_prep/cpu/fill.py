"""A fill with non-temporal stores, for measuring the bandwidth that write-only kernels reach."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64

from gpu_prep.cpu.jit import kernel, make_output_type
from gpu_prep.cpu.simd.intrinsics import LINE_BYTES, fill_line, finish_streaming


def stream_zeros(data: np.ndarray) -> None:
    """Clear the whole cache lines of a uint8 array."""
    _get_fill_kernel()(data[-data.ctypes.data % LINE_BYTES :])


@functools.cache
def _get_fill_kernel() -> Callable[..., Any]:
    @kernel(make_output_type("uint8"))
    def clear_lines(data: Any) -> None:
        line_count = len(data) // LINE_BYTES
        for line in range(line_count):
            fill_line((int64(data.ctypes.data), line_count, int64(0)), line)
        finish_streaming()

    return clear_lines
