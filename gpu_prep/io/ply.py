"""PLY files, through plyfile."""

import io
import re
from pathlib import Path

import numpy as np

from gpu_prep.io.request import ColumnRequest
from gpu_prep.io.table import Table, check_point_count, require

_MAX_HEADER_BYTES = 2**20
_END = re.compile(rb"[\r\n][ \t]*end_header[ \t]*", re.IGNORECASE)
# Types that writers use and plyfile lacks: one of the same size that it has, and NumPy's code.
_OTHER_TYPES = {
    "bool": ("uchar", "u1"),
    "half": ("ushort", "f2"),
    "float16": ("ushort", "f2"),
    "int64": ("double", "i8"),
    "uint64": ("double", "u8"),
}


class _PrefixedReader(io.BufferedReader):
    """A reader that returns `header` first, and then the file from its current position."""

    header = io.BytesIO()

    def read(self, size: int | None = -1) -> bytes:
        return self.header.read(size) or super().read(size)


def read_ply(path: Path, request: ColumnRequest) -> Table:
    """plyfile takes one strict dialect, so it is given a rewritten header."""
    plyfile = require("plyfile")
    with _PrefixedReader(io.FileIO(path)) as file:
        start = file.read(2**12)
        start += b"" if _END.search(start[:-2]) else file.read(_MAX_HEADER_BYTES)
        if not (end := _END.search(start)):
            raise ValueError("it has no PLY header")
        # A binary body may begin with a line feed, so the header's own line end decides.
        uses_crlf = start[end.start() - 1 : end.start() + 1] == b"\r\n"
        file.seek(end.end() + 1 + (uses_crlf and start.startswith(b"\r\n", end.end())))
        header, properties = _normalize_header(start[: end.start()])
        is_ascii = "format ascii" in header
        if is_ascii:
            stream = io.BytesIO()
            stream.write(header.encode())
            lines = io.TextIOWrapper(file, "latin-1")  # for its universal newlines
            stream.writelines(line.encode("latin-1") for line in lines if line.strip())
            stream.seek(0)
            ply = plyfile.PlyData.read(stream)
        else:
            file.header = io.BytesIO(header.encode())
            ply = plyfile.PlyData.read(file)
    records = ply["vertex"].data

    def get_column(index: int) -> np.ndarray:
        values, kind = records[f"p{index}"], properties[index][1]
        if is_ascii or kind not in _OTHER_TYPES:
            return values
        return values.view(values.dtype.byteorder + _OTHER_TYPES[kind][1])

    return Table([name for name, _ in properties], get_column)


def _normalize_header(header: bytes) -> tuple[str, list[tuple[str, str]]]:
    """Return a header that ends with the vertices, and their properties' names and types.

    Text is parsed as double whatever its declared type, so that nothing is rounded early.
    """
    lines, is_ascii, in_vertex = ["ply"], False, False
    properties: list[tuple[str, str]] = []
    for line in header.splitlines():
        keyword, *words = line.decode("utf-8-sig", "replace").split() or [""]
        keyword, lower = keyword.lower(), [word.lower() for word in words]
        if keyword == "format":
            is_ascii = lower[0] == "ascii"
            lines.append(f"format {lower[0]} 1.0")
        elif keyword == "element":
            if in_vertex:
                break
            in_vertex, properties = lower[0] == "vertex", []
            check_point_count(int(words[1]))
            lines.append(f"element {'vertex' if in_vertex else len(lines)} {words[1]}")
        elif keyword == "property":
            kinds = lower[:3] if lower[0] == "list" else lower[:1]
            known = [_OTHER_TYPES.get(kind, (kind,))[0] for kind in kinds]
            declared = "double" if is_ascii and len(kinds) == 1 else " ".join(known)
            lines.append(f"property {declared} p{len(properties)}")
            properties.append((" ".join(words[len(kinds) :]), kinds[0]))
    if not in_vertex:
        raise ValueError("it has no vertex element")
    return "\n".join([*lines, "end_header\n"]), properties
