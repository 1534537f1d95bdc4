"""Formats that a library reads as they are: NumPy, LAS, Feather and Parquet."""

import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gpu_prep.io.headerless import name_columns, name_table
from gpu_prep.io.names import are_numbered, has_xyz, normalize_name
from gpu_prep.io.request import ColumnRequest
from gpu_prep.io.table import Table, check_point_count, from_records, require

_LAS_RECORD_HEADER_BYTES = 54
_LAZ_UNCHUNKED = b"\1\0"  # the compressor field of the LASzip record
_WKB_POINT = np.dtype([("order", "u1"), ("type", "<u4"), ("xyz", "<f8", 3)])
_WKB_POINT_Z = (1001, 0x80000001)  # ISO's code, and PostGIS's


def _convert_array(array: np.ndarray, request: ColumnRequest) -> Table:
    return from_records(array) if array.dtype.names else name_columns(array, request)


def read_npy(path: Path, request: ColumnRequest) -> Table:
    mapped = np.lib.format.open_memmap(path, mode="r")  # checks the size, and never unpickles
    flat = mapped.ndim == 1 and not mapped.dtype.names
    check_point_count(len(mapped) // (max(len(request.columns), 5) if flat else 1))
    return _convert_array(np.array(mapped), request)


def read_npz(path: Path, request: ColumnRequest) -> Table:
    """One array a column, or a single array, or the one named `points`."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        by_name = {normalize_name(name): name for name in archive.files}
        if {"x", "y", "z"} <= by_name.keys():
            arrays = [archive[name] for name in archive.files]
            return Table(archive.files, lambda index: arrays[index])
        if len(by_name) == 1 or "points" in by_name:
            return _convert_array(archive[by_name.get("points", archive.files[0])], request)
        raise ValueError(
            f"none of its arrays is named points, or x, y, z: {', '.join(archive.files)}"
        )


def read_las(path: Path, request: ColumnRequest) -> Table:
    if path.suffix.lower() == ".laz":
        require("lazrs")
    laspy = require("laspy")
    with path.open("rb") as file:
        # laspy builds as many records as the header claims, until memory runs out.
        start = file.read(104).ljust(104, b"\0")
        records = struct.unpack_from("<I", start, 100)[0] if start[:4] == b"LASF" else 0
        if records * _LAS_RECORD_HEADER_BYTES > path.stat().st_size:
            raise ValueError(
                f"its header is damaged: it claims {records:,} variable-length records"
            )
        file.seek(0)
        with laspy.open(file, read_evlrs=False) as reader:
            point_count = reader.header.point_count
            check_point_count(point_count)
            _fix_unchunked_laz(reader.header)
            points = reader.read_points(point_count)
    if len(points) != point_count:
        raise ValueError(f"it is cut short: {len(points):,} of {point_count:,} points")
    # X, Y and Z are the stored integers; x, y and z have the header's scale and offset applied.
    names = [n.lower() if n in ("X", "Y", "Z") else n for n in points.point_format.dimension_names]
    return Table(names, lambda index: np.asarray(points[names[index]]))


def _fix_unchunked_laz(header: Any) -> None:
    """LASzip 1.2 has no chunks and writes chunk size 0, which lazrs takes for a variable size."""
    for record in header.vlrs.get("LasZipVlr"):
        data = record.record_data
        if data[:2] == _LAZ_UNCHUNKED:
            record.record_data = data[:12] + struct.pack("<I", 2**32 - 2) + data[16:]


def read_feather(path: Path, request: ColumnRequest) -> Table:
    return _convert_arrow(require("pyarrow.feather").read_table(path), request)


def read_parquet(path: Path, request: ColumnRequest) -> Table:
    with require("pyarrow.parquet").ParquetFile(path) as file:
        check_point_count(file.metadata.num_rows)
        return _convert_arrow(file.read(), request)


def _convert_arrow(arrow: Any, request: ColumnRequest) -> Table:
    """Positions may also be in one column, as PDAL and GeoParquet store them."""
    indices = [
        i for i, name in enumerate(arrow.column_names) if not name.startswith("__index_level")
    ]
    names = [arrow.column_names[i] for i in indices]
    table = Table(names, lambda index: arrow.column(indices[index]).to_numpy())
    if are_numbered(names):
        return name_table(table, request)
    packed = [name for name in ("xyz", "geometry", "wkb") if name in names]
    if has_xyz(names) or not packed:
        return table
    xyz: Callable[[], np.ndarray] = functools.cache(
        lambda: _decode_positions(arrow.column(packed[0]))
    )
    return Table([*"xyz", *names], lambda i: xyz()[:, i] if i < 3 else table.column(i - 3))


def _decode_positions(column: Any) -> np.ndarray:
    """[N,3] from lists of three, from structs of x, y and z, or from well-known binary."""
    array, types = column.combine_chunks(), require("pyarrow.types")
    if types.is_struct(array.type):
        return np.column_stack([column.to_numpy(False) for column in array.flatten()][:3])
    if getattr(array.type, "list_size", None) == 3:
        return array.flatten().to_numpy(False).reshape(len(array), 3)
    cells = array.to_pylist()
    if all(isinstance(cell, bytes) and len(cell) == _WKB_POINT.itemsize for cell in cells):
        records = np.frombuffer(b"".join(cells), _WKB_POINT)
        if np.isin(records["type"], _WKB_POINT_Z).all():
            return records["xyz"]
    raise ValueError(f"its geometry, of type {array.type}, is not one 3-D point a row")
