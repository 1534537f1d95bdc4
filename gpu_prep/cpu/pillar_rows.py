"""Encode the pillars' points as float32 rows with no padding, with the kernels of `voxelize`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from gpu_prep.core import memory
from gpu_prep.core.arrays import BFLOAT16
from gpu_prep.core.pillar_specs import PillarIndex
from gpu_prep.core.specs import Conversion, VoxelSpec
from gpu_prep.cpu import voxelize
from gpu_prep.cpu.convert import DTYPES, QUANTIZER, STORAGE, Mode, convert, get_mode, get_quantizer
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type


def emit_point_rows(
    groups: Any,
    spec: VoxelSpec,
    rounding: tuple[Conversion, float],
    rows: np.ndarray,
    index: PillarIndex,
    coordinates: np.ndarray,
    cell_pillars: None,
) -> None:
    """Fill `rows`, `index` and `coordinates` from assigned points.

    `rounding` is the conversion that each value passes through, and the value of an INT8 step.
    """
    counts, row_counts = voxelize.get_cloud_totals(groups)
    counts = counts if spec.packed else [spec.max_voxels] * len(counts)
    voxelize.emit_voxels(groups, spec, counts, rows, coordinates, index.sizes, index.starts)
    index.totals[:] = sum(counts), sum(row_counts)
    _round_rows(rows[: sum(row_counts)], *rounding)


def emit_voxel_rows(
    voxels: np.ndarray,
    sizes: np.ndarray,
    coordinates: np.ndarray,
    spec: VoxelSpec,
    rounding: tuple[Conversion, float],
    rows: np.ndarray,
    index: PillarIndex,
) -> None:
    """Fill `rows` and `index` from valid [P,T,F] or flat voxels."""
    index.sizes[:], index.totals[:] = sizes, (len(sizes), len(rows))
    np.subtract(np.cumsum(index.sizes, dtype=np.int32), index.sizes, out=index.starts)
    cells = np.zeros((len(sizes), 3), np.int32)
    for field in range(1, min(coordinates.shape[1], 3) + 1):
        cells[:, -field] = coordinates[:, -field]
    voxelize.emit_pregrouped(voxels, index.sizes, cells, index.starts, spec, rows)
    _round_rows(rows, *rounding)


def _round_rows(rows: np.ndarray, conversion: Conversion, step: float) -> None:
    if conversion.dtype == "float32":
        return
    values, codes = rows.ravel(), memory.empty((rows.size,), STORAGE[conversion.dtype])
    _get_convert_kernel(get_mode(conversion))(values, codes, get_quantizer(conversion))
    values[:] = codes.view(BFLOAT16 if conversion.dtype == "bfloat16" else conversion.dtype)
    if conversion.dtype == "int8":
        values -= np.float32(conversion.zero_point)
        with np.errstate(over="ignore"):
            values *= np.float32(step)


@functools.cache
def _get_convert_kernel(mode: Mode) -> Callable[..., Any]:
    storage = STORAGE[DTYPES[mode[0]]]

    @kernel(make_input_type("float32"), make_output_type(storage), QUANTIZER, variant=(mode,))
    def convert_values(values: Any, codes: Any, quantizer: Any) -> None:
        convert(values, codes, types.intp(len(values)), mode, quantizer)

    return convert_values
