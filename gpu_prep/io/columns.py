"""Selecting columns by name, and converting them to float32 without losing needed precision."""

import numpy as np

from gpu_prep.core import memory
from gpu_prep.io.layout_validation import are_integers, sample_rows
from gpu_prep.io.names import find_matches, get_canonical_name, normalize_name
from gpu_prep.io.request import ColumnRequest
from gpu_prep.io.table import Table, check_point_count

# Typical magnitudes past which float32 is coarser than a millimetre, or a tenth of a millisecond.
_METRES_LIMIT, _SECONDS_LIMIT, _OTHER_LIMIT = 2.0**14, 2.0**10, 2.0**32
_MAX_INTEGER_SECONDS = 10  # after an origin is subtracted


def select_columns(table: Table, request: ColumnRequest) -> np.ndarray:
    """The requested columns, as float32 [N, len(request.columns)]."""
    sources = [_find_source_column(table, request, name) for name in request.columns]
    stored = {index: table.column(index) for index in sources if index is not None}
    lengths = {len(values) for values in stored.values()}
    if len(lengths) != 1:
        raise ValueError(f"the requested columns must have one length, not {sorted(lengths)}")
    check_point_count(max(lengths))
    with np.errstate(over="ignore", invalid="ignore"):
        columns = [
            request.fill[name]
            if i is None
            else _transform_column(name, stored[i], request, table.is_headerless)
            for name, i in zip(map(normalize_name, request.columns), sources, strict=True)
        ]
        matrix, is_transformed = table.matrix, request.origin or request.scale
        takes_all = matrix is not None and sources == list(range(matrix.shape[1]))
        if matrix is not None and takes_all and matrix.dtype == np.float32 and not is_transformed:
            return np.ascontiguousarray(matrix)
        points = memory.empty((lengths.pop(), len(sources)), np.float32)
        for index, values in enumerate(columns):
            points[:, index] = values
    return points


def _find_source_column(table: Table, request: ColumnRequest, requested: str) -> int | None:
    """The file's column for a requested name, or None if it is to be filled with a number."""
    name = normalize_name(requested)
    source = request.fill.get(name, requested)
    if not isinstance(source, str):
        return None
    indices = find_matches(source, table.names)
    if len(indices) > 1:
        options = " and ".join(table.names[i] for i in indices)
        raise ValueError(f"{options} could each be {name}; choose with --fill {name}=COLUMN")
    if not indices:
        raise ValueError(
            f"it has no column {source!r}; its columns are {', '.join(table.names)}.{table.note} "
            f"Give another column or a number with --fill {name}=COLUMN or --fill {name}=0 "
            f"(in Python, fill={{{name!r}: ...}})"
        )
    return indices[0]


def _transform_column(
    name: str, values: np.ndarray, request: ColumnRequest, is_headerless: bool
) -> np.ndarray:
    """`(values - origin) * scale`, not yet rounded to float32."""
    if values.dtype.kind in "mM":
        values = values.astype(np.int64)
    if values.ndim != 1 or not (values.dtype.kind in "fiub" or values.dtype.name == "bfloat16"):
        raise ValueError(f"column {name!r} must hold one number a point, not {values.dtype}")
    if not len(values):
        return values
    if name in request.origin:
        values = _subtract_origin(values, request.origin[name])
    scale = request.scale.get(name)
    if scale is not None:
        values = values.astype(np.float64) * scale
    if not np.can_cast(values.dtype, np.float32):
        _check_precision(name, values, scale or 1)
    if scale is not None:
        return values
    if get_canonical_name(name) == "time":
        max_integer = _MAX_INTEGER_SECONDS if name in request.origin else 0
        is_trusted = is_headerless and name not in request.fill
        _check_seconds(name, values, _SECONDS_LIMIT if is_trusted else max_integer)
    elif name not in ("x", "y", "z") and not np.can_cast(values.dtype, np.float32):
        _check_exact_integers(name, values)
    return values


def _subtract_origin(values: np.ndarray, origin: float | str) -> np.ndarray:
    """Subtract exactly for integers, which float64 would round past 2**53."""
    if isinstance(origin, str):
        finite = values[np.isfinite(values)]
        origin = finite.min().item() if len(finite) else 0
    if values.dtype.kind in "iu" and origin == int(origin) and abs(origin) < 2**63:
        return values.astype(np.int64) - int(origin)
    return values.astype(np.float64) - origin


def _check_precision(name: str, values: np.ndarray, scale: float) -> None:
    is_time = get_canonical_name(name) == "time"
    limit = _METRES_LIMIT if name in ("x", "y", "z") else _OTHER_LIMIT
    if is_time and values.dtype.kind == "f":
        limit = _SECONDS_LIMIT
    large = _select_large(values, limit)
    if 4 * len(large) > len(values) and len(_select_inexact(large)):
        raise ValueError(
            f"column {name!r} has values near {large[0]:.12g}, which float32 rounds to steps "
            f"of {np.spacing(np.float32(abs(large[0]))):.2g}. Subtract an origin with --origin "
            f"{name}={int(large[0] / scale)} or {name}=min (in Python, origin={{{name!r}: ...}})"
            + f", and if it is not in seconds, add --scale {name}=1e-9 or another unit"
            * is_time
        )


def _check_exact_integers(name: str, values: np.ndarray) -> None:
    """Labels, ids and packed colours change their meaning if even one is rounded."""
    inexact = _select_inexact(_select_large(values, 2**24))
    inexact = inexact[np.abs(inexact) <= 2.0**64]  # larger values are float sentinels
    if len(inexact) and are_integers(values[np.isfinite(values)]):
        raise ValueError(
            f"column {name!r} holds the integer {int(inexact[0])}, which float32 rounds to "
            f"{int(np.float32(inexact[0]))}. Leave the column out, subtract an origin with "
            f"--origin {name}=min, or accept the rounding with --scale {name}=1 (in Python, "
            f"scale={{{name!r}: 1}})"
        )


def _select_large(values: np.ndarray, limit: float) -> np.ndarray:
    large = values[(values > limit) | (values < -limit)]
    return large[np.isfinite(large)]


def _select_inexact(values: np.ndarray) -> np.ndarray:
    return values[values.astype(np.float32).astype(values.dtype) != values]


def _check_seconds(name: str, values: np.ndarray, max_integer: float) -> None:
    """Drivers count time in whole nanoseconds or microseconds, and models take seconds."""
    sample = sample_rows(values).astype(np.float64)
    sample = sample[np.isfinite(sample)]
    largest = np.abs(sample).max(initial=0)
    if largest > _SECONDS_LIMIT or (largest > max_integer and are_integers(sample)):
        raise ValueError(
            f"column {name!r} holds {'whole numbers' if are_integers(sample) else 'values'} up to "
            f"{largest:,.0f}, so it is no time in seconds within a scan. Give its unit with "
            f"--scale {name}=1e-9 for nanoseconds, or {name}=1 to keep it (in Python, "
            f"scale={{{name!r}: 1e-9}}); subtract its start with --origin {name}=min; or replace "
            f"it with --fill {name}=0"
        )
