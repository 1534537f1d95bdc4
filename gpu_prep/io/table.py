"""The result type of every format's reader, and the import of optional libraries."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gpu_prep.ops.clouds import MAX_CLOUD_POINTS


class Table(NamedTuple):
    """A file's columns. Each is decoded only if asked for."""

    names: Sequence[str]
    column: Callable[[int], np.ndarray]
    matrix: np.ndarray | None = None  # all columns as [N,F], if the file stores them so
    is_headerless: bool = (
        False  # whether the names were stated or inferred, and not read from the file
    )
    note: str = ""  # how the names were chosen, for the error about a missing column


def from_matrix(matrix: np.ndarray, names: Sequence[str]) -> Table:
    return Table(names, lambda index: matrix[:, index], matrix)


def from_records(records: np.ndarray) -> Table:
    names = records.dtype.names or ()
    return Table(names, lambda index: records.reshape(-1)[names[index]])


def check_point_count(points: int) -> None:
    """Call with the count in a file's header, before reading that many."""
    if points > MAX_CLOUD_POINTS:
        raise ValueError(f"it holds {points:,} points; the limit is {MAX_CLOUD_POINTS:,}")


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ValueError(
            f"this format needs {module.partition('.')[0]}, from the io extra: "
            "pip install 'gpu-prep[io]', or pip install '.[io]' in a clone"
        ) from None
