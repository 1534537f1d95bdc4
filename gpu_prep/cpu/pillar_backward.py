"""The gradients of a pillar layer's input rows and maxima. A thread takes a range of pillars.

The Triton module of this name gives the formula.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int64, types, uint64

from gpu_prep.core import memory
from gpu_prep.core.pillar_specs import LayerGradient, LayerInputs
from gpu_prep.core.threads import run_spans
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.pillar_layer import BLOCK, FLOATS, INTEGERS, MIN_PARALLEL_PRODUCTS, flatten_array
from gpu_prep.cpu.pillar_sums import count_empty_slots, sum_pillar_rows
from gpu_prep.cpu.simd.intrinsics import allocate_local_array, do_not_unroll
from gpu_prep.cpu.simd.lanes import FLOAT32, add_product, make_zero_lanes, store_lanes
from gpu_prep.cpu.simd.maxima import load_lanes


def prepare_gradient(inputs: LayerInputs, gradient: LayerGradient) -> LayerGradient:
    """The gradient with respect to the values before the ReLU: by row, and summed by pillar.

    In the last layer, a pillar's sum belongs to its argmax rows, and there are no `rows`.
    """
    if gradient.rows is None and inputs.maxima is None:
        return gradient  # `sum_gradient_products` masks it by itself
    index, channels = inputs.index, gradient.maxima.shape[1]
    rows = None if gradient.rows is None else memory.empty(gradient.rows.shape, np.float32)
    sums = memory.empty(gradient.maxima.shape, np.float32)
    task = functools.partial(
        _get_combine_kernel(),
        *(gradient.maxima, gradient.argmax, *map(flatten_array, (*gradient[2:], rows)), sums),
        *(index.starts, index.sizes, int(index.totals[1]), inputs.slots),
    )
    parallel = len(inputs.rows) * channels > MIN_PARALLEL_PRODUCTS // 4
    run_spans(task, len(sums), parallel=parallel, share=4)
    return LayerGradient(sums, gradient.argmax, rows, None)


@functools.cache
def _get_combine_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("float32", 2), make_input_type("int32", 2), FLOATS, FLOATS),
        *(make_output_type("float32"), make_output_type("float32", 2), INTEGERS, INTEGERS),
        *[types.int64] * 4,
    )
    def combine_gradients(
        grad_maxima: Any,
        argmax: Any,
        grad_rows: Any,
        activations: Any,
        rows: Any,
        sums: Any,
        starts: Any,
        sizes: Any,
        row_count: int,
        slots: int,
        first: int,
        end: int,
    ) -> None:
        channels = sums.shape[1]
        for index in range(first, end):
            pillar = uint64(index)
            if len(rows) == 0:
                for c in range(channels):
                    value = grad_maxima[pillar, c]
                    sums[pillar, c] = value if argmax[pillar, c] >= 0 else float32(0)
                continue
            sums[pillar] = 0
            for slot in range(sizes[pillar] + (slots > 0)):
                row = starts[pillar] + slot if slot < sizes[pillar] else row_count + index
                for c in range(channels):
                    offset, value = uint64(row * channels + c), grad_maxima[pillar, c]
                    value = grad_rows[offset] + (value if argmax[pillar, c] == row else float32(0))
                    rows[offset] = value = float32(0) if activations[offset] <= 0 else value
                    sums[pillar, c] += value

    return combine_gradients


def compute_input_gradients(
    inputs: LayerInputs,
    gradient: LayerGradient,
    weight: np.ndarray,
    correction: np.ndarray | None,
    grad_rows: np.ndarray,
    grad_maxima: np.ndarray,
) -> None:
    """Fill `grad_rows` and `grad_maxima`, from the result of `prepare_gradient`."""
    index, width, empty_slots = inputs.index, inputs.width, count_empty_slots(inputs)
    row_sums = None
    if correction is not None:
        row_sums = sum_pillar_rows(inputs, inputs.rows, empty_slots, np.ones_like(empty_slots))
    sources = inputs.rows, inputs.maxima, row_sums, gradient.rows, gradient.maxima
    arguments = (
        *map(flatten_array, (*sources, weight, correction, empty_slots)),
        *(gradient.argmax.ravel(), index.starts, index.sizes),
        *(grad_rows.ravel(), grad_maxima.ravel(), int(index.totals[1]), inputs.slots),
    )
    blocks = [
        (_get_input_kernel(min(BLOCK, width - column), width), column)
        for column in range(0, width, BLOCK)
    ]

    def compute_blocks(first: int, end: int) -> None:
        for compute_block, column in blocks:
            compute_block(*arguments, column, first, end)

    parallel = inputs.rows.size * len(weight) > MIN_PARALLEL_PRODUCTS
    run_spans(compute_blocks, len(index.sizes), parallel=parallel, share=4)


@functools.cache
def _get_input_kernel(block: int, width: int) -> Callable[..., Any]:
    @kernel(
        *(*[FLOATS] * 8, *[INTEGERS] * 3, *[make_output_type("float32")] * 2, *[types.int64] * 5),
        variant=(block, width),
    )
    def compute_block(
        rows: Any,
        maxima: Any,
        row_sums: Any,
        row_gradients: Any,
        pillar_gradients: Any,
        weight: Any,
        correction: Any,
        empty_slots: Any,
        argmax: Any,
        starts: Any,
        sizes: Any,
        grad_rows: Any,
        grad_maxima: Any,
        row_count: int,
        slots: int,
        column: int,
        first: int,
        end: int,
    ) -> None:
        def add_terms(
            total: Any, source: Any, row: int, count: int, matrix: Any, origin: int
        ) -> Any:
            for k in range(count):
                value = source[uint64(row * count + k)]
                total = add_product(total, value, matrix, origin + 2 * width * k, FLOAT32)
            return total

        def scale_lanes(total: Any, factor: Any, line: Any) -> Any:
            store_lanes(line, 0, total)
            return add_product(make_zero_lanes(block, FLOAT32), factor, line, 0, FLOAT32)

        channels, has_correction = len(weight) // (2 * width), len(correction) > 0
        line, zeros = allocate_local_array(block, float32), make_zero_lanes(block, FLOAT32)
        from_maxima, constant = 2 * width * width + column, 4 * width * width + column
        for pillar in range(first, end):
            start, size, base, total = int64(starts[pillar]), sizes[pillar], zeros, zeros
            if has_correction:
                base = load_lanes(correction, constant, block)
                base = add_terms(base, maxima, pillar, width, correction, from_maxima)
                total = load_lanes(correction, constant + width, block)
                total = add_terms(total, maxima, pillar, width, correction, from_maxima + width)
                total = scale_lanes(total, float32(size) + empty_slots[pillar], line)
                total = add_terms(total, row_sums, pillar, width, correction, column + width)
            total = add_terms(total, pillar_gradients, pillar, channels, weight, column + width)
            store_lanes(grad_maxima, pillar * width + column, total)
            for slot in range(size + (slots > 0)):
                do_not_unroll()
                row, total = start + slot if slot < size else row_count + pillar, zeros
                if has_correction:
                    total = add_terms(base, rows, row, width, correction, column)
                    if slot == size:
                        total = scale_lanes(total, empty_slots[pillar], line)
                if len(row_gradients):
                    total = add_terms(total, row_gradients, row, channels, weight, column)
                store_lanes(grad_rows, row * width + column, total)
            if size and not len(row_gradients):
                for c in range(channels):  # a channel with no argmax adds zero to the first row
                    offset = uint64(pillar * channels + c)
                    target = max(argmax[offset], start) * width + column
                    total = load_lanes(grad_rows, target, block)
                    value, source = pillar_gradients[offset], 2 * width * c + column
                    store_lanes(
                        grad_rows, target, add_product(total, value, weight, source, FLOAT32)
                    )

    return compute_block
