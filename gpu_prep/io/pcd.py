"""PCL's PCD files, read as PCL reads them. The binary forms go through pypcd4."""

import io
import itertools
import logging
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from gpu_prep.io.request import ColumnRequest
from gpu_prep.io.table import Table, check_point_count, require

_MAX_HEADER_LINES = 1000
_MAX_POINT_BYTES = 2**16
_MAX_LZF_EXPANSION = 100
_PADDING = "_"


class _Field(NamedTuple):
    name: str
    size: int
    type: str  # F, I or U
    length: int


def read_pcd(path: Path, request: ColumnRequest) -> Table:
    with path.open("rb") as file:
        fields, points, encoding = _read_header(file)
        check_point_count(points)
        if not 0 < _count_point_bytes(fields) <= _MAX_POINT_BYTES:
            raise ValueError(f"its header gives a point {_count_point_bytes(fields)} bytes")
        if not points:
            return Table([field.name for field in fields], lambda _: np.empty(0, np.float32))
        if encoding == "ascii":
            return _read_ascii(path, file.tell(), fields, points)
        body = file.read()
    if encoding == "binary_compressed":
        compressed_bytes, uncompressed_bytes = struct.unpack("<II", body[:8].ljust(8, b"\0"))
        if uncompressed_bytes != points * _count_point_bytes(fields):  # PCL leaves the padding out
            fields = [field for field in fields if field.name != _PADDING]
        if (
            uncompressed_bytes != points * _count_point_bytes(fields)
            or uncompressed_bytes > _MAX_LZF_EXPANSION * compressed_bytes
        ):
            raise ValueError(f"its compressed data does not hold its {points:,} points")
        required_bytes = 8 + compressed_bytes
    elif encoding == "binary":
        required_bytes = points * _count_point_bytes(fields)
    else:
        raise ValueError(f"its DATA is {encoding}, not ascii, binary or binary_compressed")
    if len(body) < required_bytes:  # pypcd4 would return a short cloud
        raise ValueError(f"it is cut short: {len(body):,} of {required_bytes:,} bytes of data")
    return _read_binary(body[:required_bytes], fields, points, encoding)


def _count_point_bytes(fields: list[_Field]) -> int:
    return sum(field.size * field.length for field in fields)


def _find_scalar_fields(fields: list[_Field]) -> list[int]:
    return [i for i, field in enumerate(fields) if field.length == 1 and field.name != _PADDING]


def _read_header(file: BinaryIO) -> tuple[list[_Field], int, str]:
    header: dict[str, list[str]] = {}
    for _ in range(_MAX_HEADER_LINES):
        words = file.readline(2**16).decode("utf-8-sig", "replace").split()
        if len(words) > 1:
            header[words[0].lower().replace("columns", "fields")] = words[1:]
        if "data" in header:
            break
    missing = [key.upper() for key in ("fields", "data") if key not in header]
    if missing or not ("points" in header or "width" in header):
        raise ValueError(f"its PCD header lacks {', '.join(missing) or 'POINTS'}")
    names, defaults = header["fields"], {"size": "4", "type": "F", "count": "1"}
    lines = [header.get(key, [default] * len(names)) for key, default in defaults.items()]
    if any(len(line) != len(names) for line in lines):
        raise ValueError("its FIELDS, SIZE, TYPE and COUNT lines differ in length")
    fields = [
        _Field(name, int(size), kind.upper().replace("B", "U"), int(count))
        for name, size, kind, count in zip(names, *lines, strict=True)
        if int(count) > 0  # padding may have COUNT 0
    ]
    width, height = (int(header.get(key, ["1"])[0]) for key in ("width", "height"))
    points = int(header["points"][0]) if "points" in header else width * height
    if points < 0:
        raise ValueError(f"its header gives {points} points")
    return fields, points, header["data"][0].lower()


def _iter_ascii_rows(path: Path, offset: int) -> Iterator[str]:
    """Stream the non-empty lines from byte `offset`."""
    with path.open("rb") as file:
        file.seek(offset)
        with io.TextIOWrapper(file, "latin-1") as lines:
            yield from filter(None, map(str.rstrip, lines, itertools.repeat("\0 \t\n")))


def _read_ascii(path: Path, offset: int, fields: list[_Field], points: int) -> Table:
    """Parse as float64 whatever the declared size, so that no value is rounded early."""
    rows = _iter_ascii_rows(path, offset)
    if (first_row := next(rows, None)) is None:
        raise ValueError(f"its header promises {points:,} points, but it has none")
    numbers = np.loadtxt(itertools.chain([first_row], itertools.islice(rows, points - 1)), ndmin=2)
    row_count = len(numbers) + sum(1 for _ in rows)
    if row_count < points:
        raise ValueError(f"its header promises {points:,} points, but it has {row_count:,}")
    if row_count > points:
        logging.getLogger(__name__).warning(
            "%s: only the %d POINTS of its header are read, of %d lines", path, points, row_count
        )
    if numbers.shape[1] != sum(field.length for field in fields):
        fields = [field for field in fields if field.name != _PADDING]
    starts = np.cumsum([0] + [field.length for field in fields])
    if numbers.shape != (points, starts[-1]):
        raise ValueError(f"its lines have {numbers.shape[1]} values, and its fields {starts[-1]}")
    scalars = _find_scalar_fields(fields)

    def get_column(index: int) -> np.ndarray:
        position = starts[scalars[index]]
        values = numbers[:, position]
        if fields[scalars[index]].type == "F":
            return values
        values = np.where(np.isfinite(values), values, 0)
        if np.abs(values).max() < 2**53:
            return values.astype(np.int64)
        cells = (
            row.split()[position]
            for row in itertools.islice(_iter_ascii_rows(path, offset), points)
        )
        pairs = zip(cells, values.tolist(), strict=True)
        return np.array([int(cell if cell.isdigit() else value) for cell, value in pairs])

    return Table([fields[i].name for i in scalars], get_column)


def _read_binary(body: bytes, fields: list[_Field], points: int, encoding: str) -> Table:
    """pypcd4 takes one strict dialect, so it is given a rewritten header."""
    _, sizes, types, lengths = zip(*fields, strict=True)
    lines: dict[str, Sequence[object]] = {
        "FIELDS": [f"f{index}" for index in range(len(fields))],
        **{"SIZE": sizes, "TYPE": types, "COUNT": lengths},
        **{"WIDTH": [points], "HEIGHT": [1], "POINTS": [points], "DATA": [encoding]},
    }
    header = "".join(f"{key} {' '.join(map(str, values))}\n" for key, values in lines.items())
    cloud = require("pypcd4").PointCloud.from_fileobj(io.BytesIO(header.encode() + body))
    records, scalars = cloud.pc_data.reshape(-1), _find_scalar_fields(fields)
    return Table([fields[i].name for i in scalars], lambda index: records[f"f{scalars[index]}"])
