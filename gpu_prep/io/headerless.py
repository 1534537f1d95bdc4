"""Files that do not name their columns: raw `.bin`, plain `.npy`, and text with no header.

A layout comes from the caller or from a convention. The file's values can only rule it out.
"""

import io
import os
from collections.abc import Callable, Sequence

import numpy as np

from gpu_prep.core import memory
from gpu_prep.io import layout_validation as validation
from gpu_prep.io.names import get_canonical_name, normalize_name
from gpu_prep.io.request import ColumnRequest
from gpu_prep.io.table import Table, check_point_count, from_matrix, from_records

Layout = tuple[str, ...]

XYZI = ("x", "y", "z", "intensity")
NUSCENES = (*XYZI, "ring")
NO_NAME = "column5"
DEFAULT_LAYOUTS = (XYZI, (*XYZI, "time"), (*XYZI, NO_NAME))

_COLUMNS_ADVICE = "state its columns with --columns {} (in Python, file_columns=...)"
_MIN_TESTABLE_VALUES = 100
_COLUMN_TESTS: dict[str, Callable[[np.ndarray], bool]] = {
    "time": validation.is_time,
    "ring": lambda values: validation.are_integers(validation.sample_rows(values)),
    "elongation": lambda values: not validation.is_count(values),
}


def read_raw(file: io.BufferedReader, request: ColumnRequest) -> Table:
    """Read a file of fixed-size point records with no header."""
    size, file_columns, types = (
        os.fstat(file.fileno()).st_size,
        request.file_columns,
        request.file_types,
    )
    layouts = [NUSCENES] if str(file.name).lower().endswith(".pcd.bin") else _list_layouts(request)
    record = sum(dtype.itemsize for dtype in types) or 4 * max(map(len, layouts))
    check_point_count(size // record)
    data = memory.empty((size,), np.uint8)
    if file.readinto(data.data) != size:
        raise ValueError(f"it was truncated below {size:,} bytes while it was read")
    if not file_columns:
        if size % 4:
            raise ValueError(
                f"its {size:,} bytes are not a whole number of float32 values. If it is a point "
                f"cloud and is not cut short, {_COLUMNS_ADVICE.format('x:TYPE,y:TYPE,...')}"
            )
        return _infer_layout(data.view("<f4"), layouts, request)
    if size % record:
        raise ValueError(
            f"its {size:,} bytes are not a whole number of points of the {record} bytes that "
            "--columns (file_columns) states"
        )
    if len(set(types)) == 1:
        return name_columns(data.view(types[0]), request)
    records = data.view([(f"f{i}", dtype) for i, dtype in enumerate(types)])
    return from_records(records)._replace(names=file_columns, is_headerless=True)


def name_columns(array: np.ndarray, request: ColumnRequest) -> Table:
    """Name the columns of a [points, columns] array, or of a flattened one of floats."""
    file_columns = request.file_columns
    if array.ndim == 1 and file_columns and len(array) % len(file_columns) == 0:
        array = array.reshape(-1, len(file_columns))
    if array.ndim == 1 and array.dtype.kind == "f" and not file_columns:
        return _infer_layout(array, _list_layouts(request), request)
    if array.ndim != 2:
        raise ValueError(
            f"it must hold an array of [points, columns], not {array.dtype} {list(array.shape)}"
        )
    if len(array) in (3, 4, 5) and array.shape[1] > max(len(file_columns or request.columns), 16):
        raise ValueError(f"it is transposed: save its {list(array.shape)} as [points, columns]")
    return name_table(from_matrix(array, [""] * array.shape[1]), request)


@np.errstate(all="ignore")
def name_table(table: Table, request: ColumnRequest) -> Table:
    """Name the columns of a table of which only the width is known."""
    file_columns, width = request.file_columns, len(table.names)
    if file_columns:
        if len(file_columns) != width:
            raise ValueError(f"it has {width} columns, but file_columns has {len(file_columns)}")
        return table._replace(names=file_columns, is_headerless=True)
    for layout in _list_layouts(request):
        if len(layout) == width and _are_columns_allowed(layout, table, request):
            return _apply_layout(table, layout)
    filling = " If they are x, y, z, give each other column a number with --fill." * (width == 3)
    raise ValueError(
        f"it has {width} columns with no names, and they are not {', '.join(request.columns)}; "
        f"{_COLUMNS_ADVICE.format(_format_example(width))}.{filling}"
    )


def _list_layouts(request: ColumnRequest) -> Sequence[Layout]:
    """Return the candidate layouts in order of priority."""
    sources = (request.fill.get(name, name) for name in map(normalize_name, request.columns))
    requested = tuple(dict.fromkeys(name for name in sources if isinstance(name, str)))
    return (requested, *DEFAULT_LAYOUTS) if requested[:3] == XYZI[:3] else DEFAULT_LAYOUTS


@np.errstate(all="ignore")
def _infer_layout(flat: np.ndarray, layouts: Sequence[Layout], request: ColumnRequest) -> Table:
    """Reshape `flat` by the first layout that its size and values allow."""
    floats = flat.astype("<f4", copy=False)
    if _is_blank(floats):
        raise ValueError("all its bytes are the same, so it is damaged or is no point cloud")
    scorer = validation.WidthScorer(floats)
    is_float32 = validation.detect_dtype(floats) == "float32"
    for layout in dict.fromkeys(layouts):
        if is_float32 and _is_width_allowed(floats, layout, scorer):
            table = from_matrix(flat.reshape(-1, len(layout)), layout)
            if layout is NUSCENES or _are_columns_allowed(layout, table, request):
                return _apply_layout(table, layout)
    raise ValueError(_describe_mismatch(floats, layouts[0]))


def _is_width_allowed(flat: np.ndarray, layout: Layout, scorer: validation.WidthScorer) -> bool:
    if len(flat) % len(layout):
        return False
    # A fifth column that nobody asked for may be of any type.
    points = flat.reshape(-1, len(layout))[:, :4]
    # Few sensors report a negative intensity, and a misread coordinate often is one.
    intensities = validation.sample_rows(points[:, 3], 32).tolist() if layout[:4] == XYZI else []
    is_suspicious = min(intensities, default=0) < 0
    if len(flat) < _MIN_TESTABLE_VALUES:
        refused = is_suspicious
    else:
        refused = not scorer.is_significant(len(layout)) and validation.is_count(flat)  # labels
    refused = refused or scorer.is_ruled_out(len(layout), is_suspicious)
    return not refused and (scorer.are_ordinary or validation.are_measurements(points))


def _is_blank(flat: np.ndarray) -> bool:
    """Whether it is one repeated byte, as labels of one class are."""
    data = flat.view(np.uint8)
    return (
        len(flat) >= _MIN_TESTABLE_VALUES
        and len(set(data[:64].tobytes())) == 1
        and not np.ptp(data)
    )


def _are_columns_allowed(layout: Layout, table: Table, request: ColumnRequest) -> bool:
    for index, name in enumerate(layout):
        if test := _COLUMN_TESTS.get(get_canonical_name(name)):
            values, scale = table.column(index), request.scale.get(name)
            if not test(values * scale if scale else values):
                return False
    return True


def _apply_layout(table: Table, layout: Layout) -> Table:
    fifth = ", and its fifth may be a ring or an elongation" * (layout[-1] == NO_NAME)
    advice = _COLUMNS_ADVICE.format("x,y,z,...")
    note = f" Those are the usual names, as the file has none{fifth}; if they are wrong, {advice}."
    return table._replace(names=layout, is_headerless=True, note=note)


def _describe_mismatch(flat: np.ndarray, layout: Layout) -> str:
    """Describe why no layout fits, and the likely type and width of the file."""
    problem = f"its values are not {', '.join(layout)}"
    if len(flat) % len(layout):
        problem = (
            f"its {len(flat):,} values are not a whole number of points of {', '.join(layout)}"
        )
    # Only x, y and z are tested: other columns may hold integers, colours or padding.
    for kind in (validation.detect_dtype(flat), ">f4"):
        values = flat[: len(flat) // 2 * 2 if kind == "float64" else None].view(kind).astype("<f4")
        width = validation.WidthScorer(values).estimate_width()
        rows = values[: len(values) // (width or 3) * (width or 3)].reshape(-1, width or 3)
        if width is not None and validation.are_measurements(rows[:, :3]):
            break
    else:
        example = _COLUMNS_ADVICE.format("x,y,z,intensity:uint8,tag:uint8,ring:uint16 or the like")
        return f"{problem}. It may hold labels or packed records; if it is a point cloud, {example}"
    if kind != "float32":
        problem = "it does not hold little-endian float32"
    if width == validation.TRANSPOSED:
        return (
            f"{problem}. It looks transposed, with one whole column after another, or holds one "
            "value for each point; save a cloud as [points, columns]"
        )
    cut = ", cut short" * bool(len(values) % width)
    example = _format_example(width, "" if kind == "float32" else f":{kind}")
    advice = _COLUMNS_ADVICE.format(example)
    if not validation.are_measurements(rows):
        advice += ", and give the types of packed records, as in --columns x,y,z,intensity:uint8"
    return f"{problem}. It looks like {width} columns of {kind}{cut}; {advice}"


def _format_example(width: int, suffix: str = "") -> str:
    names = [*XYZI, *(f"column{i}" for i in range(5, min(width, 16) + 1))][:width]
    return ",".join(name + suffix for name in names) + ",..." * (width > 16)
