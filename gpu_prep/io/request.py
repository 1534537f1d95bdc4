"""The validated reading options."""

import numbers
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import ml_dtypes  # noqa: F401  (lets NumPy parse "bfloat16")
import numpy as np

from gpu_prep.core import checks
from gpu_prep.io.names import normalize_name

FileColumns = Sequence[str | tuple[str, Any]] | Mapping[str, Any] | np.dtype
ByColumn = Mapping[str, float | str]
Origin = ByColumn | Sequence[float] | np.ndarray


class ColumnRequest:
    """The arguments of `read_points` that say what to take from a file.

    Attributes:
        columns: the requested names, as the caller spelt them.
        file_columns: the stated names of a file's columns, or None.
        file_types: their types in a raw file.
        fill, origin, scale: by the `normalize_name` of a requested column.
    """

    def __init__(
        self,
        columns: Sequence[str],
        file_columns: FileColumns | None = None,
        fill: ByColumn | None = None,
        origin: Origin | None = None,
        scale: ByColumn | None = None,
    ) -> None:
        self.columns = _validate_names("columns", _split_entries("columns", columns))
        self.file_columns: tuple[str, ...] | None = None
        self.file_types: tuple[np.dtype, ...] = ()
        if file_columns is not None:
            fields = [_parse_field(entry) for entry in _split_entries("file_columns", file_columns)]
            names = _validate_names("file_columns", [name for name, _ in fields])
            self.file_columns = tuple(map(normalize_name, names))
            self.file_types = tuple(dtype for _, dtype in fields)
        if origin is not None and not isinstance(origin, Mapping):
            origin = dict(zip("xyz", checks.validate_sequence("origin", origin, 3), strict=True))
        self.fill = self._validate_mapping("fill", fill)
        self.origin = self._validate_mapping("origin", origin)
        self.scale = self._validate_mapping("scale", scale)

    def to_dict(self) -> dict[str, Any]:
        """In types that JSON holds. Shards are named after this, so defaults add nothing to it."""
        typed = zip(self.file_columns or (), self.file_types, strict=True)
        entries = [name if dtype == "<f4" else f"{name}:{dtype}" for name, dtype in typed]
        options = {"file_columns": entries or None, "fill": self.fill, "origin": self.origin}
        return {"columns": self.columns, **options, **({"scale": self.scale} if self.scale else {})}

    def _validate_mapping(self, parameter: str, table: ByColumn | None) -> dict[str, Any]:
        if table is None:
            return {}
        if not isinstance(table, Mapping) or not all(isinstance(name, str) for name in table):
            raise TypeError(f"{parameter} must map column names to values, not {table!r}")
        checked = {
            normalize_name(name): _validate_value(parameter, value) for name, value in table.items()
        }
        checks.validate_keys(parameter, checked, list(map(normalize_name, self.columns)))
        return checked


def _split_entries(parameter: str, value: object) -> Sequence[Any]:
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, np.dtype) and value.names:  # its gaps are listed without a name
        return [(name or "_", *rest) for name, *rest in value.descr]
    return (
        list(value.items())
        if isinstance(value, Mapping)
        else checks.validate_sequence(parameter, value)
    )


def _validate_names(parameter: str, names: Sequence[Any]) -> tuple[str, ...]:
    if not names or not all(isinstance(name, str) and normalize_name(name) for name in names):
        raise ValueError(f"{parameter} must be a list of names, not {names!r}")
    return tuple(name.strip() for name in names)


def _parse_field(entry: object) -> tuple[Any, np.dtype]:
    """From "name", "name:type" or (name, type)."""
    parts = [part.strip() for part in entry.split(":")] if isinstance(entry, str) else entry
    if not isinstance(parts, list | tuple) or len(parts) not in (1, 2):
        raise ValueError(f"an entry of file_columns must be NAME or NAME:TYPE, not {entry!r}")
    name, kind = (*parts, "<f4")[:2]
    # Without its size, "float" or "int" would be 8 bytes to NumPy and 4 to a C programmer.
    has_size = not isinstance(kind, str) or bool(re.fullmatch(r"[<>|=]?[A-Za-z]+\d+", kind))
    try:
        dtype = np.dtype(kind.lower() if isinstance(kind, str) and kind[1:3].isalpha() else kind)
    except TypeError:
        has_size = False
    if not has_size or not (dtype.kind == "V" or (dtype.kind in "fiub" and dtype.itemsize <= 8)):
        raise ValueError(
            f"the type of {name!r} in file_columns must give its size, as float64, float16, uint8 "
            f"and int32 do; not {kind!r}"
        )
    return name, dtype


def _validate_value(parameter: str, value: Any) -> float | str:
    if isinstance(value, str):
        if parameter == "fill":
            return value
        if parameter == "origin" and value.lower() == "min":
            return "min"
        if parameter == "scale" and re.fullmatch(r"-?\d+/0*[1-9]\d*", value):
            value = float(Fraction(value))
    if parameter == "scale" and value == 0:
        raise ValueError("scale must not be 0; to set a column to a number, use fill")
    if isinstance(value, numbers.Integral):
        return checks.validate_int(parameter, value, -(2**63), 2**63 - 1)
    return checks.validate_float(parameter, value)
