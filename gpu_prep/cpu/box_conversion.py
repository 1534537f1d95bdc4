"""Conversion between box conventions. Columns other than the heading and z keep their bits."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, types

from gpu_prep.core.overlap_specs import ColumnMap
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import copy_items


def map_columns(boxes: np.ndarray, column_map: ColumnMap, output: np.ndarray) -> None:
    """Fill `output`, which has the shape of `boxes`."""
    shape = -1, boxes.shape[-1]
    _compile_map_kernel()(boxes.reshape(shape), *column_map, output.reshape(shape))


@functools.cache
def _compile_map_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("float32", 2), types.UniTuple(types.int64, 6)),
        *(types.int64, types.float32, types.int64, types.int64, types.float32),
        make_output_type("float32", 2),
    )
    def map_rows(
        boxes: Any,
        sources: Any,
        heading: int,
        heading_offset: Any,
        sum_column: int,
        addend_column: int,
        addend_factor: Any,
        output: Any,
    ) -> None:
        copy_items(output, 0, boxes, 0, boxes.size)
        for row in range(len(boxes)):
            output[row, 3], output[row, 4] = boxes[row, sources[0]], boxes[row, sources[1]]
            if sources[3] != 6:  # the heading and the velocity change order
                output[row, 6], output[row, 7] = boxes[row, sources[3]], boxes[row, sources[4]]
                output[row, 8] = boxes[row, sources[5]]
            if heading >= 0:
                value = -output[row, heading] - heading_offset
                output[row, heading] = value if value == value else float32(np.nan)
            if sum_column >= 0:
                value = output[row, sum_column] + boxes[row, addend_column] * addend_factor
                output[row, sum_column] = value if value == value else float32(np.nan)

    return map_rows
