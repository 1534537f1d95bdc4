"""One sample's [N,fH,fW,K] input as flat rows of K, in scratch if it does not lie that way."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types, uint64

from gpu_prep.core import memory
from gpu_prep.core.arrays import get_dtype_name
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.convert import DTYPES, STORAGE
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import LINE_BYTES
from gpu_prep.cpu.simd.lanes import widen
from gpu_prep.cpu.simd.transpose import PARALLEL_BYTES, to_rows


def get_stored_rows(images: np.ndarray) -> np.ndarray:
    """In the storage type."""
    images = images.view(STORAGE[get_dtype_name(images)])
    if images.flags.c_contiguous:
        return images.ravel()
    rows, planes = memory.empty(images.shape, images.dtype), images.transpose(0, 3, 1, 2)
    if planes[0].flags.c_contiguous and planes[0].size >= LINE_BYTES:
        for image, own in zip(planes, rows, strict=True):
            to_rows(image.reshape(len(image), -1), own)
    else:
        np.copyto(rows, images)
    return rows.ravel()


def widen_pixel_rows(images: np.ndarray, sum_type: str, zero_point: int) -> np.ndarray:
    """In the type of their sums, less the zero point, and starting on a cache line.

    The pool reads each row about a hundred times, and a load across two lines costs double.
    """
    dtype, stored = get_dtype_name(images), get_stored_rows(images)
    if dtype == "float32" and stored.ctypes.data % LINE_BYTES == 0:
        return stored.view(np.float32)
    rows = memory.empty(stored.shape, sum_type)
    if dtype == "float32":
        np.copyto(rows, stored.view(np.float32))
    else:
        task = functools.partial(_widen_kernel(dtype, sum_type), stored, zero_point, rows)
        run_spans(task, len(rows), parallel=rows.nbytes > PARALLEL_BYTES)
    return rows


@functools.cache
def _widen_kernel(dtype: str, sum_type: str) -> Callable[..., Any]:
    kind, integer = DTYPES.index(dtype), dtype == "int8"

    @kernel(
        *(
            make_input_type(STORAGE[dtype]),
            types.int64,
            make_output_type(sum_type),
            types.int64,
            types.int64,
        ),
        variant=(dtype, sum_type),
    )
    def widen_items(stored: Any, zero_point: int, wide: Any, first: int, end: int) -> None:
        for i in range(first, end):
            value = widen(stored[uint64(i)], kind)
            wide[uint64(i)] = value - zero_point if integer else value

    return widen_items
