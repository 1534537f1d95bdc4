"""One layer of a pillar network: a linear map of each row, a ReLU, and each pillar's maximum.

A thread takes a range of pillars. The sums and maxima of a block of channels stay in registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int32, int64, types, uint64

from gpu_prep.core.pillar_specs import LayerInputs, LayerOutputs
from gpu_prep.core.specs import Conversion
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.convert import DTYPES, QUANTIZER, STORAGE, Mode, convert, get_mode, get_quantizer
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import allocate_local_array, do_not_unroll
from gpu_prep.cpu.simd.lanes import (
    FLOAT32,
    add_product,
    broadcast_lanes,
    make_zero_lanes,
    store_lanes,
)
from gpu_prep.cpu.simd.maxima import apply_relu, load_lanes, take_maximum, update_argmax

BLOCK = 64  # channels
MIN_PARALLEL_PRODUCTS = 2**22
FLOATS, INTEGERS = make_input_type("float32"), make_input_type("int32")


def flatten_array(array: np.ndarray | None, dtype: str = "float32") -> np.ndarray:
    """A flat view for a kernel. An absent array becomes an empty one."""
    return np.empty(0, dtype) if array is None else array.ravel()


def apply_layer(
    inputs: LayerInputs, folded: np.ndarray, conversion: Conversion, outputs: LayerOutputs
) -> None:
    """Fill `outputs`. `folded` is [D + 1, C]: the transposed weight, and then the bias."""
    index, channels = inputs.index, folded.shape[1]
    optional = inputs.maxima, outputs.rows, outputs.argmax
    variant = inputs.width, *(array is not None for array in optional), get_mode(conversion)
    arguments = (
        *map(flatten_array, (inputs.rows, inputs.maxima, folded[:-1], folded[-1], outputs.rows)),
        flatten_array(outputs.argmax, "int32"),
        outputs.maxima.view(STORAGE[conversion.dtype]).ravel(),
        *(index.starts, index.sizes, int(index.totals[1]), inputs.slots, get_quantizer(conversion)),
    )
    blocks = [
        (_get_layer_kernel(min(BLOCK, channels - channel), *variant), channel)
        for channel in range(0, channels, BLOCK)
    ]

    def apply_blocks(first: int, end: int) -> None:
        for apply_block, channel in blocks:
            apply_block(*arguments, channel, first, end)

    parallel = inputs.rows.size * channels > MIN_PARALLEL_PRODUCTS
    run_spans(apply_blocks, len(index.sizes), parallel=parallel, share=4)


@functools.cache
def _get_layer_kernel(
    width: int, inputs: int, has_maxima: bool, keeps_rows: bool, keeps_argmax: bool, mode: Mode
) -> Callable[..., Any]:
    @kernel(
        *[FLOATS] * 4,
        *map(make_output_type, ("float32", "int32", STORAGE[DTYPES[mode[0]]])),
        *(INTEGERS, INTEGERS, types.int64, types.int64, QUANTIZER),
        *[types.int64] * 3,
        variant=(width, inputs, has_maxima, keeps_rows, keeps_argmax, mode),
    )
    def apply_block(
        rows: Any,
        maxima: Any,
        weights: Any,
        bias: Any,
        output_rows: Any,
        output_argmax: Any,
        output_maxima: Any,
        starts: Any,
        sizes: Any,
        row_count: int,
        slots: int,
        quantizer: Any,
        channel: int,
        first: int,
        end: int,
    ) -> None:
        def add_terms(sums: Any, source: Any, row: int, first_input: int) -> Any:
            for k in range(inputs):
                value = source[uint64(row * inputs + k)]
                offset = (first_input + k) * len(bias) + channel
                sums = add_product(sums, value, weights, offset, FLOAT32)
            return sums

        line, zeros = allocate_local_array(width, float32), allocate_local_array(inputs, float32)
        zeros[:] = 0
        base = load_lanes(bias, channel, width)
        padding = apply_relu(add_terms(base, zeros, 0, 0))
        for pillar in range(first, end):
            start, size, padding_row = int64(starts[pillar]), sizes[pillar], row_count + pillar
            if has_maxima:
                base = add_terms(load_lanes(bias, channel, width), maxima, pillar, inputs)
                if slots:
                    padding = apply_relu(add_terms(base, rows, padding_row, 0))
            if keeps_rows and slots:
                store_lanes(output_rows, padding_row * len(bias) + channel, padding)
            maximum, argmax = make_zero_lanes(width, FLOAT32), broadcast_lanes(int32(-1), width)
            if 0 < size < slots:
                argmax = update_argmax(padding, maximum, int32(padding_row), argmax)
                maximum = padding
            for row in range(start, start + size):
                do_not_unroll()
                values = apply_relu(add_terms(base, rows, row, 0))
                if keeps_rows:
                    store_lanes(output_rows, row * len(bias) + channel, values)
                argmax = update_argmax(values, maximum, int32(row), argmax)
                maximum = take_maximum(values, maximum)
            offset = pillar * len(bias) + channel
            if keeps_argmax:
                store_lanes(output_argmax, offset, argmax)
            store_lanes(line, 0, maximum)
            convert(line, output_maxima[offset:], width, mode, quantizer)

    return apply_block
