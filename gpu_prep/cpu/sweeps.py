"""Merging sweeps on the CPU, in one pass."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.extending import intrinsic

from gpu_prep.core.sample_specs import Vectors
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import (
    cgutils,
    copy_items,
    do_not_unroll,
    load_vector,
    prefetch,
    shuffle,
    store_vector,
)
from gpu_prep.cpu.xyz import rotate_vectors

PREFETCH_DISTANCE = 1024  # elements


def merge_sweeps(
    clouds: list[np.ndarray],
    table: np.ndarray,
    vectors: Vectors,
    merged: np.ndarray,
    count: np.ndarray,
) -> None:
    """Fill `merged` with the kept points, then NaN. A row of `table` is [3,4], lag and radius."""
    append, end = _build_sweep_kernel(clouds[0].shape[1]), 0
    matrices, transposed = table[:, :12].reshape(-1, 3, 4), np.zeros((len(table), 4, 4))
    transposed[:, :, :3] = matrices.transpose(0, 2, 1)
    for b, (lag, radius) in enumerate(table[:, 12:].tolist()):
        start = end
        end += append(clouds[b].ravel(), b > 0, transposed[b], lag, radius, merged[end:].ravel())
        if vectors and b > 0:
            rotate_vectors(merged[start:end], matrices[b], vectors)
    merged[end:], count[0] = np.nan, end


@intrinsic
def _transform_point(
    typing_context: Any, target: Any, offset: Any, source: Any, start: Any, matrix: Any
) -> Any:
    """Transform one x, y, z in float64, as a vector. `matrix` [4,4] is transposed."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, b, c, translation = (
            load_vector(context, builder, matrix, arguments[4], cgutils.intp_t(4 * column), 4)
            for column in range(4)
        )
        point = load_vector(context, builder, source, arguments[2], arguments[3], 3)
        point = builder.fpext(point, ir.VectorType(ir.DoubleType(), 3))
        x, y, z = (shuffle(builder, point, point, [axis] * 4) for axis in range(3))
        terms = builder.fmul(a, x), builder.fmul(b, y), builder.fmul(c, z), translation
        result = builder.fptrunc(
            functools.reduce(builder.fadd, terms), ir.VectorType(ir.FloatType(), 4)
        )
        result = builder.select(
            builder.fcmp_ordered("ord", result, result), result, result.type(np.nan)
        )
        store_vector(
            context,
            builder,
            target,
            arguments[0],
            arguments[1],
            shuffle(builder, result, result, range(3)),
        )

    return types.void(target, types.intp, source, types.intp, matrix), generate


@functools.cache
def _build_sweep_kernel(columns: int) -> Callable[..., Any]:
    @kernel(
        *(make_input_type("float32"), types.boolean, make_input_type("float64", 2)),
        *(types.float32, types.float32, make_output_type("float32")),
        variant=(columns,),
    )
    def append_sweep(
        cloud: Any, transform: bool, matrix: Any, lag: float, radius: float, merged: Any
    ) -> int:
        """Return the number of kept points. The next point overwrites a removed one."""
        kept = 0
        for start in range(0, len(cloud), columns):
            do_not_unroll()
            prefetch(cloud, start + PREFETCH_DISTANCE)
            x, y = cloud[uint64(start)], cloud[uint64(start + 1)]
            offset = kept * (columns + 1)
            copy_items(merged, offset, cloud, start, columns)
            merged[uint64(offset + columns)] = lag
            if transform:
                _transform_point(merged, offset, cloud, start, matrix)
            kept += 1 - ((abs(x) < radius) & (abs(y) < radius))
        return kept

    return append_sweep
