"""Quantize and dequantize on the CPU, each in one pass over contiguous arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int32, types, uint64

from gpu_prep.core.arrays import get_dtype_name
from gpu_prep.core.specs import Conversion
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.convert import (
    DTYPES,
    QUANTIZER,
    STORAGE,
    Mode,
    convert,
    get_mode,
    get_quantizer,
    to_bfloat16_bits,
    to_float16_bits,
    to_int8,
)
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.lanes import BFLOAT16, FLOAT16, FLOAT32, widen

PARALLEL_ELEMENTS = 2**20
SPAN_TYPES = types.int64, types.int64

_NO_FLAGS = np.empty(0, np.int8)


def quantize(values: np.ndarray, conversion: Conversion, codes: np.ndarray) -> None:
    task = _get_quantize_kernel(get_dtype_name(values), get_mode(conversion))
    _run_elementwise(
        task, values.size, _view_storage(values), get_quantizer(conversion), _view_storage(codes)
    )


def dequantize(codes: np.ndarray, scale: float, zero_point: int, values: np.ndarray) -> None:
    dequantize_channels(codes, np.array([[scale], [zero_point]], np.float32), codes.size, values)


def dequantize_channels(
    codes: np.ndarray, table: np.ndarray, run_length: int, values: np.ndarray
) -> None:
    """`table` is [2,C] scales and zero points. The channel changes every `run_length` codes."""
    task = _get_dequantize_kernel(get_dtype_name(values))
    _run_elementwise(
        task, codes.size, _view_storage(codes), table, run_length, _view_storage(values)
    )


def fake_quantize(
    values: np.ndarray,
    conversion: Conversion,
    step: float,
    limits: tuple[float, float],
    result: np.ndarray,
    passed: np.ndarray | None,
) -> None:
    """`passed` flags the values that lie within `limits` once they are scaled."""
    task = _get_round_trip_kernel(get_dtype_name(values), get_mode(conversion))
    outputs = _view_storage(result), _NO_FLAGS if passed is None else _view_storage(passed)
    _run_elementwise(
        task, values.size, _view_storage(values), get_quantizer(conversion), step, *limits, *outputs
    )


def mask_gradient(upstream: np.ndarray, passed: np.ndarray, result: np.ndarray) -> None:
    task = _get_gradient_kernel(STORAGE[get_dtype_name(result)])
    _run_elementwise(
        task, result.size, _view_storage(upstream), _view_storage(passed), _view_storage(result)
    )


def _view_storage(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(STORAGE[get_dtype_name(array)])


def _run_elementwise(task: Callable[..., None], size: int, *arguments: Any) -> None:
    run_spans(functools.partial(task, *arguments), size, parallel=size > PARALLEL_ELEMENTS)


@helper
def _narrow(value: Any, dtype_index: int) -> Any:
    """The storage bits of a value that is never NaN."""
    if dtype_index == FLOAT16:
        return to_float16_bits(value)
    return to_bfloat16_bits(value) if dtype_index == BFLOAT16 else np.float32(value).view(np.uint32)


@functools.cache
def _get_quantize_kernel(dtype: str, mode: Mode) -> Callable[..., Any]:
    dtype_index = DTYPES.index(dtype)

    @kernel(
        *(make_input_type(STORAGE[dtype]), QUANTIZER, make_output_type("int8"), *SPAN_TYPES),
        variant=(dtype, mode),
    )
    def quantize_span(values: Any, quantizer: Any, codes: Any, begin: int, end: int) -> None:
        if dtype_index == FLOAT32:
            convert(values[begin:].view(np.float32), codes[begin:], end - begin, mode, quantizer)
            return
        for i in range(uint64(begin), uint64(end)):
            codes[i] = to_int8(widen(values[i], dtype_index), mode, quantizer)

    return quantize_span


@functools.cache
def _get_dequantize_kernel(dtype: str) -> Callable[..., Any]:
    dtype_index = DTYPES.index(dtype)

    @kernel(
        *(make_input_type("int8"), make_input_type("float32", 2), types.int64),
        *(make_output_type(STORAGE[dtype]), *SPAN_TYPES),
        variant=(dtype,),
    )
    def dequantize_span(
        codes: Any, table: Any, run_length: int, values: Any, begin: int, end: int
    ) -> None:
        channels = table.shape[1]
        while begin < end:
            channel = begin // run_length % channels
            if run_length == 1:
                length = min(channels - channel, end - begin)
                for i in range(uint64(length)):
                    index, entry = uint64(begin) + i, uint64(channel) + i
                    values[index] = _narrow(
                        (float32(codes[index]) - table[1, entry]) * table[0, entry], dtype_index
                    )
            else:
                length = min(run_length - begin % run_length, end - begin)
                scale, zero_point = table[0, channel], table[1, channel]
                for i in range(uint64(begin), uint64(begin + length)):
                    values[i] = _narrow((float32(codes[i]) - zero_point) * scale, dtype_index)
            begin += length

    return dequantize_span


@functools.cache
def _get_round_trip_kernel(dtype: str, mode: Mode) -> Callable[..., Any]:
    dtype_index, storage = DTYPES.index(dtype), STORAGE[dtype]

    @kernel(
        *(make_input_type(storage), QUANTIZER, *[types.float32] * 3, make_output_type(storage)),
        *(make_output_type("int8"), *SPAN_TYPES),
        variant=(dtype, mode),
    )
    def round_trip_span(
        values: Any,
        quantizer: Any,
        step: float,
        low: float,
        high: float,
        result: Any,
        passed: Any,
        begin: int,
        end: int,
    ) -> None:
        factor, zero_point = float32(quantizer[0]), int32(quantizer[1])
        for i in range(uint64(begin), uint64(end)):
            value = widen(values[i], dtype_index)
            steps = int32(to_int8(value, mode, quantizer) - zero_point)
            result[i] = _narrow(float32(steps) * step, dtype_index)
            if len(passed):
                scaled = value / factor if mode[1] else value * factor
                passed[i] = (scaled >= low) & (scaled <= high)

    return round_trip_span


@functools.cache
def _get_gradient_kernel(storage: str) -> Callable[..., Any]:
    @kernel(
        *(make_input_type(storage), make_input_type("int8"), make_output_type(storage)),
        *SPAN_TYPES,
        variant=(storage,),
    )
    def mask_span(upstream: Any, passed: Any, result: Any, begin: int, end: int) -> None:
        for i in range(uint64(begin), uint64(end)):
            result[i] = upstream[i] & -passed[i]

    return mask_span
