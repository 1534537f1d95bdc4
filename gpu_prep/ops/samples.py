"""Validate and convert each sample's points, and its parameter arrays such as boxes and matrices.

A parameter array may be on the host while the points are on a GPU. It is then validated there and
uploaded asynchronously. Validating one that is already on the GPU synchronizes. Shapes and limits
are checked before any conversion, which may copy.
"""

import bisect
import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpu_prep.core import checks, memory
from gpu_prep.core.arrays import Array, ArrayLike, get_device, get_dtype_name, to_numpy
from gpu_prep.core.sample_specs import MAX_HEADING, Vectors
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.clouds import check_sizes

# An array or nested lists for all samples, or a list with one of those or None for each sample.
PerSample = ArrayLike | Sequence[object]

Z_ORIGINS = ("centre", "center", "bottom")
MAX_COLUMNS = 2**10
MAX_BOXES = 2**20  # in a batch
MAX_COORDINATE = 2.0**14  # metres; float32 has steps of 2 mm and more beyond it
MAX_EXACT_INTEGER = 2.0**24  # of float32

_round_to_float32 = functools.lru_cache(maxsize=256)(checks.to_float32)


def is_z_bottom(z: str) -> bool:
    return checks.validate_choice("z", z, Z_ORIGINS) == "bottom"


def validate_margin(margin: Any) -> float:
    margin = margin.tolist() if hasattr(margin, "tolist") else margin
    return _round_to_float32(checks.validate_float("margin", margin))


def validate_range(name: str, limits: Any, length: int) -> tuple[float, ...]:
    """Return lower bounds followed by upper bounds, which may be infinite, rounded to float32."""
    values = checks.validate_sequence(name, limits, length)
    for value in values:
        is_real = type(value) is float or (
            isinstance(value, numbers.Real) and not isinstance(value, bool)
        )
        if not is_real or math.isnan(value):
            raise TypeError(f"{name} must hold numbers, got {value!r}")
    rounded = tuple(map(_round_to_float32, map(float, values)))
    if any(map(operator.gt, rounded, rounded[length // 2 :])):
        raise ValueError(f"{name} must list the lowest values and then the highest, got {values}")
    return rounded


def run_unchecked_cached(
    ctx: BackendContext,
    function: Callable[..., Sequence[Array]],
    rows: list[Array],
    options: tuple[Any, ...],
    check: bool,
    parameters: Sequence[Any],
) -> Sequence[Array]:
    """Call `function(ctx, rows, options, check, *parameters)`.

    With `check=False` and every parameter on the GPU it reads no values, so it can be replayed.
    """
    if not check and ctx.device != "cpu" and ctx.shares_arrays_with_caller:
        is_hashable = {int, float, bool, str, type(None)}.issuperset(map(type, options))
        if is_hashable and all(p is None or getattr(p, "is_cuda", False) for p in parameters):
            return ctx.run_cached(function, rows, options, check, *parameters)
    return function(ctx, rows, options, check, *parameters)


def flatten_vectors(vectors: Any) -> list[int]:
    """Return three column indices per vector for an operator. A pair ends in -1."""
    flat: list[int] = []
    for vector in () if vectors is None else checks.validate_sequence("vectors", vectors):
        if not isinstance(vector, (list, tuple)) or len(vector) not in (2, 3):
            raise ValueError(
                f"vectors must list pairs or triples of columns, such as [(3, 4)]; got {vectors}"
            )
        flat += [checks.validate_int("a column in vectors", column, 3) for column in vector]
        flat += [-1] * (3 - len(vector))
    return flat


def unflatten_vectors(flat: Sequence[int], column_count: int) -> Vectors:
    if not flat:
        return ()
    vectors = tuple(tuple(c for c in flat[i : i + 3] if c >= 0) for i in range(0, len(flat), 3))
    columns = sum(vectors, ())
    if max(columns) >= column_count or len(set(columns)) < len(columns):
        raise ValueError(
            f"vectors must name distinct columns below {column_count}, got {list(vectors)}"
        )
    return vectors


def validate_rows(name: str, arrays: Sequence[Array], min_columns: int) -> list[int]:
    """Return the row counts of floating-point 2-D arrays that have equal column counts."""
    shapes = [array.shape for array in arrays]
    for array, shape in zip(arrays, shapes, strict=True):
        if len(shape) != 2 or not min_columns <= shape[1] <= MAX_COLUMNS:
            raise ValueError(
                f"{name} must have shape [rows, columns], with {min_columns} to {MAX_COLUMNS} "
                f"columns; got {list(shape)}"
            )
        if shape[1] != shapes[0][1]:
            raise ValueError(f"{name} must all have {shapes[0][1]} columns, got {shape[1]}")
        if "float" not in (dtype := get_dtype_name(array)) and dtype != "longdouble":
            raise TypeError(f"{name} must be floating-point, got {dtype}")
    return [shape[0] for shape in shapes]


def validate_clouds(name: str, clouds: Sequence[Array]) -> list[int]:
    """Return the clouds' sizes."""
    sizes = validate_rows(name, clouds, 3)
    check_sizes(sizes)
    return sizes


def validate_box_count(count: int) -> None:
    checks.validate_int("the number of boxes in a batch", count, 0, MAX_BOXES)


def to_float32(ctx: BackendContext, name: str, rows: Array, check: bool) -> Array:
    """Return 2-D NumPy or backend `rows` as contiguous float32, unless that loses information."""
    if isinstance(rows, np.ndarray):
        rounded = _to_host_array(rows, "float32")
        if rounded is not rows and rows.dtype != np.float32:
            flat = rounded.reshape(-1)
            largest = max(np.fmax.reduce(flat, initial=0), -np.fmin.reduce(flat, initial=0))
            if largest > MAX_COORDINATE:
                _validate_precision(name, rows, rounded, largest)
        return rounded
    rounded = ctx.to_contiguous(rows, "float32")
    if rows.element_size() > 4 and check and not ctx.is_capturing() and rounded.numel():
        largest = rounded.nan_to_num(0, 0, 0).abs().max().item()
        if largest > MAX_COORDINATE:
            _validate_precision(name, to_numpy(rows), to_numpy(rounded), largest)
    return rounded


def _validate_precision(name: str, rows: np.ndarray, rounded: np.ndarray, largest: float) -> None:
    """Refuse map coordinates, but not a few outliers; and any rounded integer or epoch time."""
    step = len(rows) // 1024 + 1
    for column in range(rows.shape[1] if largest >= MAX_EXACT_INTEGER else 3):
        is_coordinate = column < 3
        index = slice(None, None, step if is_coordinate else 1), column
        values, limit = rounded[index], MAX_COORDINATE if is_coordinate else MAX_EXACT_INTEGER
        lost = np.flatnonzero((np.abs(values) >= limit) & np.isfinite(values))
        lost = lost[values[lost] != rows[index][lost]]
        if len(lost) > len(values) // 4 * is_coordinate:
            raise ValueError(
                f"column {column} of {name} has {rows.dtype} values such as "
                f"{rows[index][lost[0]]:.12g}, which float32 rounds to steps of "
                f"{np.spacing(abs(values[lost[0]])):.2g}; subtract an origin from it"
                + ", or keep it in an array of its own"
                * (not is_coordinate)
            )


def to_array(name: str, value: Any, is_integer: bool = False) -> Array:
    """Return an array as it is, and nested lists as a NumPy array. Check the element type."""
    if not hasattr(value, "__dlpack__"):
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"the rows of {name} must have one length: {error}") from None
    dtype = get_dtype_name(value)
    if not dtype.startswith(("int", "uint") if is_integer else ("float", "bfloat", "int", "uint")):
        expected = "whole" if is_integer else "real"
        raise TypeError(f"{name} must hold {expected} numbers, got {dtype}")
    return value


def to_local_array(ctx: BackendContext, array: Array) -> Array:
    """Return a tensor if both `array` and the call are on a GPU, and otherwise a NumPy array."""
    if ctx.device != "cpu" and get_device(array) != "cpu":
        return ctx.to_backend_array(array)
    return to_numpy(array)


def convert_parameter(ctx: BackendContext, array: Array, dtype: str) -> Array:
    """`to_local_array`, contiguous and of type `dtype`."""
    array = to_local_array(ctx, array)
    if isinstance(array, np.ndarray):
        return _to_host_array(array, dtype)
    return ctx.to_contiguous(array, dtype)


def _to_host_array(array: np.ndarray, dtype: str) -> np.ndarray:
    if array.dtype == dtype:
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else array.copy()
    converted = memory.empty(array.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        converted[...] = array
    return converted


def concatenate(ctx: BackendContext, name: str, parts: Sequence[Array]) -> Array:
    """Concatenate contiguous local arrays. The result is on the host if all of them are."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return sys.modules["torch"].cat([ctx.copy_to_device(name, part) for part in parts])


def copy_each_to_device(ctx: BackendContext, name: str, parts: Sequence[Array]) -> list[Array]:
    """Return float32 arrays of one row shape in the backend's form. Host arrays share a copy."""
    if ctx.device != "cpu" and all(isinstance(part, np.ndarray) for part in parts):
        joined = ctx.copy_to_device(name, concatenate(ctx, name, parts))
        return list(joined.split_with_sizes([len(part) for part in parts]))
    return [ctx.to_contiguous(ctx.copy_to_device(name, part), "float32") for part in parts]


def read_values(ctx: BackendContext, array: Array, check: bool) -> np.ndarray | None:
    """Return `array` on the host, or None if that needs a synchronization that is not allowed."""
    if isinstance(array, np.ndarray):
        return array
    return to_numpy(array) if ctx.device == "cpu" or (check and not ctx.is_capturing()) else None


def pack_boxes(
    ctx: BackendContext, name: str, values: Sequence[Any], check: bool
) -> tuple[Array, list[int]]:
    """Return the samples' boxes as one float32 [M,7] on the device, and its B + 1 offsets."""
    arrays, offsets = [], [0]
    for value in values:
        shape: Any = (0,) if value is None else (array := to_array(name, value)).shape
        if shape[:1] != (0,):
            if len(shape) != 2 or shape[1] < 7:
                raise ValueError(f"{name} must have shape [M, 7] or wider, got {list(shape)}")
            arrays.append(array)
        offsets.append(offsets[-1] + shape[0])
    validate_box_count(offsets[-1])
    if not arrays:
        return ctx.allocate((0, 7), "float32"), offsets
    arrays = [to_local_array(ctx, array) for array in arrays]
    parts = [to_float32(ctx, name, a if a.shape[1] == 7 else a[:, :7], check) for a in arrays]
    boxes = concatenate(ctx, name, parts)
    host_boxes = read_values(ctx, boxes, check)
    if host_boxes is not None and not np.abs(host_boxes).max() <= MAX_HEADING:
        invalid = ~np.isfinite(host_boxes).all(1) | (np.abs(host_boxes[:, 6]) > MAX_HEADING)
        if invalid.any():
            row = int(invalid.argmax())
            sample = bisect.bisect(offsets, row) - 1
            raise ValueError(
                f"box {row - offsets[sample]} of {name} must be finite, with a heading within "
                f"{MAX_HEADING:g} radians (sample {sample}); got {host_boxes[row].tolist()}"
            )
    return ctx.copy_to_device(name, boxes), offsets
