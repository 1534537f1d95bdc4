"""Ragged batches, and arguments given once per batch or per sample. torch.compile traces this."""

from typing import Any

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array
from gpu_prep.ops.clouds import MAX_BATCH_CLOUDS


def is_batch(rows: Any) -> bool:
    """Whether `rows` is a list of 2-D arrays or one 3-D array, and not a single sample."""
    return isinstance(rows, (list, tuple)) or len(getattr(rows, "shape", ())) == 3


def split_batch(name: str, rows: Any) -> list[Array]:
    """Return one array per sample, from a 2-D array, a list of them or a 3-D array."""
    if hasattr(rows, "shape") and len(rows.shape) != 3:
        return [rows]
    for array in rows if isinstance(rows, (list, tuple)) else [rows]:
        if not hasattr(array, "shape"):
            raise TypeError(f"{name} must be an array or a list of arrays, got {type(array)}")
    batch_size = len(rows) if isinstance(rows, (list, tuple)) else int(rows.shape[0])
    checks.validate_int(f"the number of samples in {name}", batch_size, 1, MAX_BATCH_CLOUDS)
    return [rows[b] for b in range(batch_size)]


def split_like(concatenated: Array, rows: Any) -> Any:
    """Give a result with one entry per input row the list or array structure of `rows`."""
    if not isinstance(rows, (list, tuple)):
        return concatenated.reshape(*rows.shape[:-1], *concatenated.shape[1:])
    parts, start = [], 0
    for sample in rows:
        parts.append(concatenated[start : start + sample.shape[0]])
        start += sample.shape[0]
    return parts


def is_empty(rows: Any) -> bool:
    """Whether `rows` is a list or an array of length 0."""
    if isinstance(rows, (list, tuple)):
        return len(rows) == 0
    return len(getattr(rows, "shape", ())) > 0 and rows.shape[0] == 0


def broadcast_to_samples(name: str, value: Any, batch_size: int, ndim: int) -> list[Any]:
    """Return `value` for each sample. One sample's value has `ndim` dimensions, or is None.

    Rows of length 0, as in `[[], []]`, are samples with no rows.
    """
    if isinstance(value, (list, tuple)):
        length = len(value)
        if ndim == 1 and length and isinstance(value[0], float):  # the usual range
            return [value] * batch_size
        has_empty_sample = any(item is None or (ndim == 2 and is_empty(item)) for item in value)
        if not has_empty_sample and _count_dimensions(value) <= ndim:
            return [value] * batch_size
    else:
        shape: Any = (
            () if value is None or isinstance(value, (int, float)) else getattr(value, "shape", ())
        )
        if len(shape) <= ndim and not (len(shape) == 2 and shape[1] == 0):
            return [value] * batch_size
        length = shape[0]
    if length != batch_size:
        raise ValueError(f"{name} is given for {length} samples, but there are {batch_size}")
    return [value[b] for b in range(batch_size)]


def _count_dimensions(value: Any) -> int:
    if isinstance(value, (list, tuple)):
        return 1 + max([0, *map(_count_dimensions, value)])
    return (
        0 if value is None or isinstance(value, (int, float)) else len(getattr(value, "shape", ()))
    )
