"""Sum outer products over all rows: the moments of a layer's inputs, and its gradient products.

Small blocks of rows are summed in float32, and the blocks in float64. The rows are divided into
parts by their number alone, so the result does not depend on the number of threads.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, float64, int32, types, uint64

from gpu_prep.core import memory
from gpu_prep.core.pillar_specs import LayerGradient, LayerInputs
from gpu_prep.core.threads import run_spans, run_tasks
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.pillar_layer import FLOATS, INTEGERS, MIN_PARALLEL_PRODUCTS
from gpu_prep.cpu.simd.intrinsics import allocate_local_array
from gpu_prep.cpu.simd.lanes import FLOAT32, add_product, make_zero_lanes, store_lanes
from gpu_prep.cpu.simd.maxima import load_lanes

BLOCK_ROWS = 128
GROUP_PILLARS = 32  # summed in order in float32, as on a GPU
MAX_PARTS, MAX_PARTIAL_ELEMENTS = 16, 2**21
_NO_WEIGHTS = np.empty(0, np.float32)


def count_empty_slots(inputs: LayerInputs) -> np.ndarray:
    """float32 [P]: the number of slots that each pillar's padding row stands for."""
    sizes = inputs.index.sizes
    return (np.maximum(inputs.slots - sizes, 0) * (sizes > 0)).astype(np.float32)


def sum_moments(inputs: LayerInputs, moments: np.ndarray) -> None:
    """Fill `moments`. Every empty slot of a pillar counts as a row."""
    width, row_count = inputs.width, int(inputs.index.totals[1])
    matrix, empty_slots = moments[:-1].reshape(inputs.size, -1), count_empty_slots(inputs)
    moments[-1] = row_count + empty_slots.sum(dtype=np.float64)
    rows = inputs.rows[:row_count]
    products = _sum_outer_products(rows, rows)
    if inputs.maxima is None:
        matrix[:] = products
        return
    if inputs.slots:
        padding_rows = inputs.rows[row_count : row_count + len(empty_slots)]
        products += _sum_outer_products(padding_rows, padding_rows, empty_slots)
    slot_counts = inputs.index.sizes + empty_slots
    means = sum_pillar_rows(inputs, inputs.rows, empty_slots, 1 / np.maximum(slot_counts, 1))
    mixed = _sum_outer_products(means, inputs.maxima, slot_counts)[:, :-1]
    matrix[:width] = np.hstack([products[:, :-1], mixed, products[:, -1:]])
    maxima_products = _sum_outer_products(inputs.maxima, inputs.maxima, slot_counts)
    matrix[width:] = np.hstack([mixed.T, maxima_products])


def sum_gradient_products(
    inputs: LayerInputs, gradient: LayerGradient, products: np.ndarray
) -> None:
    """Fill `products` [C, D + 1], from the result of `prepare_gradient`."""
    pillar_count, row_count = inputs.index.totals.tolist()
    has_padding = inputs.maxima is not None and inputs.slots > 0
    rows = inputs.rows[: row_count + has_padding * pillar_count]
    if gradient.rows is None:
        arguments = rows.ravel(), gradient.argmax, gradient.maxima
        task = functools.partial(_get_argmax_kernel(inputs.width), *arguments)
        sums = _sum_parts(task, pillar_count, GROUP_PILLARS, (len(products), inputs.width + 1))
    else:
        sums = _sum_outer_products(gradient.rows[: len(rows)], rows, centre=False)
        if inputs.maxima is None:  # its padding rows are zero, and count for the bias alone
            sums[:, -1] = np.einsum("pc->c", gradient.maxima, dtype=np.float64)
    products[:, : inputs.width], products[:, -1] = sums[:, :-1], sums[:, -1]
    if inputs.maxima is not None:
        sums = _sum_outer_products(gradient.maxima, inputs.maxima, centre=False)
        products[:, inputs.width : -1] = sums[:, :-1]


def _sum_parts(
    task: Callable[[np.ndarray, int, int], None], length: int, step: int, shape: tuple[int, int]
) -> np.ndarray:
    """The float64 total of `task(sums, first, end)` over `range(length)`, in whole steps."""
    steps, size = -(-length // step), shape[0] * shape[1]
    part_count = max(min(steps // 16, MAX_PARTS, MAX_PARTIAL_ELEMENTS // size), 1)
    partials = np.zeros((part_count, *shape))
    bounds = [min(steps * part // part_count * step, length) for part in range(part_count + 1)]
    run_tasks(
        lambda part: task(partials[part], bounds[part], bounds[part + 1]),
        part_count,
        parallel=length * size > MIN_PARALLEL_PRODUCTS,
    )
    return partials.sum(0)


def _sum_outer_products(
    left: np.ndarray, right: np.ndarray, weights: np.ndarray = _NO_WEIGHTS, centre: bool = True
) -> np.ndarray:
    """float64 [A, B + 1]: the weighted sum of each row of `left` times that of `right`, and 1."""
    left_width, right_width, is_symmetric = left.shape[1], right.shape[1], left is right
    arguments = left.ravel(), right.ravel(), weights.astype(np.float32, copy=False)
    task = functools.partial(
        _get_outer_kernel(left_width, right_width), *arguments, is_symmetric, centre
    )
    sums = _sum_parts(task, len(left), BLOCK_ROWS, (left_width, right_width + 1))
    if is_symmetric:
        sums[:, :-1] = np.triu(sums[:, :-1]) + np.triu(sums[:, :-1], 1).T
    return sums


@functools.cache
def _get_outer_kernel(left_width: int, right_width: int) -> Callable[..., Any]:
    left_stride, right_stride = -(-left_width // 4) * 4, -(-right_width // 16) * 16
    left_size, right_size = BLOCK_ROWS * left_stride, BLOCK_ROWS * right_stride

    @kernel(
        *(FLOATS, FLOATS, FLOATS, types.boolean, types.boolean),
        *(make_output_type("float64", 2), types.int64, types.int64),
        variant=(left_width, right_width),
    )
    def sum_blocks(
        left: Any,
        right: Any,
        weights: Any,
        is_symmetric: bool,
        centre: bool,
        sums: Any,
        first: int,
        end: int,
    ) -> None:
        # A variance is a difference of two moments, which float32 would lose for values far from
        # zero. So `centre` has a block's mean subtracted from its rows, and added back in float64.
        lefts, rights = np.zeros(left_size, float32), np.zeros(right_size, float32)
        left_pivot, right_pivot = np.zeros(left_stride, float32), np.zeros(right_stride, float32)
        left_sum, right_sum = np.zeros(left_stride, float32), np.zeros(right_stride, float32)
        tile = allocate_local_array(64, float32)
        for start in range(first, end, BLOCK_ROWS):
            length, count = min(BLOCK_ROWS, end - start), 0.0
            if centre:
                factor = float32(1 / length)
                if len(weights):
                    factor = float32(1 / max(weights[start : start + length].sum(), 1))
                left_mean = make_zero_lanes(left_width, FLOAT32)
                right_mean = make_zero_lanes(right_width, FLOAT32)
                for row in range(start, start + length):
                    share = factor * weights[uint64(row)] if len(weights) else factor
                    left_mean = add_product(left_mean, share, left, row * left_width, FLOAT32)
                    right_mean = add_product(right_mean, share, right, row * right_width, FLOAT32)
                store_lanes(left_pivot, 0, left_mean)
                store_lanes(right_pivot, 0, right_mean)
            left_total = make_zero_lanes(left_width, FLOAT32)
            right_total = make_zero_lanes(right_width, FLOAT32)
            for row in range(length):
                weight = weights[uint64(start + row)] if len(weights) else float32(1)
                count += weight
                values = load_lanes(right, (start + row) * right_width, right_width)
                values = add_product(values, float32(-1), right_pivot, 0, FLOAT32)
                store_lanes(rights, row * right_stride, values)
                right_total = add_product(right_total, weight, rights, row * right_stride, FLOAT32)
                factors = load_lanes(left, (start + row) * left_width, left_width)
                factors = add_product(factors, float32(-1), left_pivot, 0, FLOAT32)
                offset, zeros = row * left_stride, make_zero_lanes(left_width, FLOAT32)
                store_lanes(lefts, offset, factors)
                left_total = add_product(left_total, weight, lefts, offset, FLOAT32)
                if len(weights):
                    store_lanes(lefts, offset, add_product(zeros, weight, lefts, offset, FLOAT32))
            store_lanes(left_sum, 0, left_total)
            store_lanes(right_sum, 0, right_total)
            for i in range(0, left_width, 4):
                for j in range(i // 16 * 16 if is_symmetric else 0, right_width, 16):
                    a = b = c = d = make_zero_lanes(16, FLOAT32)
                    for row in range(length):
                        k, position = row * left_stride + i, row * right_stride + j
                        a = add_product(a, lefts[uint64(k)], rights, position, FLOAT32)
                        b = add_product(b, lefts[uint64(k + 1)], rights, position, FLOAT32)
                        c = add_product(c, lefts[uint64(k + 2)], rights, position, FLOAT32)
                        d = add_product(d, lefts[uint64(k + 3)], rights, position, FLOAT32)
                    store_lanes(tile, 0, a)
                    store_lanes(tile, 16, b)
                    store_lanes(tile, 32, c)
                    store_lanes(tile, 48, d)
                    for line in range(min(4, left_width - i)):
                        shift = float64(left_pivot[i + line])
                        total, target = left_sum[i + line] + count * shift, sums[i + line, j:]
                        for lane in range(min(16, right_width - j)):
                            column = uint64(j + lane)
                            correction = shift * right_sum[column] + total * right_pivot[column]
                            target[uint64(lane)] += tile[uint64(16 * line + lane)] + correction
            for i in range(left_width):
                sums[i, right_width] += left_sum[i] + count * left_pivot[i]

    return sum_blocks


@functools.cache
def _get_argmax_kernel(width: int) -> Callable[..., Any]:
    @kernel(
        *(FLOATS, make_input_type("int32", 2), make_input_type("float32", 2)),
        *(make_output_type("float64", 2), types.int64, types.int64),
        variant=(width,),
    )
    def sum_groups(rows: Any, argmax: Any, gradient: Any, sums: Any, first: int, end: int) -> None:
        channels, row_count = argmax.shape[1], len(rows) // width
        indices = np.empty((GROUP_PILLARS, channels), int32)
        factors = np.empty((GROUP_PILLARS, channels), float32)
        bias_sums, line = np.empty(channels, float32), allocate_local_array(width, float32)
        for start in range(first, end if row_count else first, GROUP_PILLARS):
            length = min(GROUP_PILLARS, end - start)
            bias_sums[:] = 0
            # A branch on the argmax would be unpredictable, so an absent row is row 0 times zero.
            for p in range(length):
                for c in range(channels):
                    row, value = argmax[uint64(start + p), c], gradient[uint64(start + p), c]
                    is_stored = (row >= 0) & (row < row_count)
                    bias_sums[c] += value if row >= 0 else float32(0)
                    factors[p, c] = value if is_stored else float32(0)
                    indices[p, c] = row if is_stored else 0
            for c in range(channels):
                total = make_zero_lanes(width, FLOAT32)
                for p in range(length):
                    total = add_product(total, factors[p, c], rows, indices[p, c] * width, FLOAT32)
                store_lanes(line, 0, total)
                for k in range(width):
                    sums[c, k] += line[k]
                sums[c, width] += bias_sums[c]

    return sum_groups


def sum_pillar_rows(
    inputs: LayerInputs, rows: np.ndarray, padding_weights: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """[P,C]: `scales` times each pillar's sum of `rows`, with its padding row weighted."""
    index, width = inputs.index, rows.shape[1]
    sums = memory.empty((len(index.sizes), width), np.float32)
    factors = (array.astype(np.float32, copy=False) for array in (padding_weights, scales))
    arguments = rows.ravel(), index.starts, index.sizes, *factors, int(index.totals[1])
    task = functools.partial(_get_pillar_sum_kernel(width), *arguments, sums.ravel())
    run_spans(task, len(sums), parallel=rows.size > MIN_PARALLEL_PRODUCTS // 4, share=4)
    return sums


@functools.cache
def _get_pillar_sum_kernel(width: int) -> Callable[..., Any]:
    @kernel(
        *(FLOATS, INTEGERS, INTEGERS, FLOATS, FLOATS, types.int64),
        *(make_output_type("float32"), types.int64, types.int64),
        variant=(width,),
    )
    def sum_rows(
        rows: Any,
        starts: Any,
        sizes: Any,
        padding_weights: Any,
        scales: Any,
        row_count: int,
        sums: Any,
        first: int,
        end: int,
    ) -> None:
        for pillar in range(first, end):
            total, scale = make_zero_lanes(width, FLOAT32), scales[pillar]
            if padding_weights[pillar]:
                weight = padding_weights[pillar] * scale
                total = add_product(total, weight, rows, (row_count + pillar) * width, FLOAT32)
            for row in range(starts[pillar], starts[pillar] + sizes[pillar]):
                total = add_product(total, scale, rows, row * width, FLOAT32)
            store_lanes(sums, pillar * width, total)

    return sum_rows
