"""CSV, XYZ, ASC and PTS text, as programs and spreadsheets write it.

The first lines determine the separator and the header. The rest is streamed in blocks through
`np.loadtxt`, or through `csv` where a block has decimal commas, short rows or invalid cells.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from gpu_prep.io.headerless import XYZI, name_table
from gpu_prep.io.layout_validation import are_integers
from gpu_prep.io.names import ALIASES, are_numbered, get_canonical_name, has_xyz
from gpu_prep.io.request import ColumnRequest
from gpu_prep.io.table import Table, check_point_count
from gpu_prep.ops.clouds import MAX_CLOUD_POINTS

MAX_TEXT_BYTES = 2**31
_SEPARATORS = ";\t,| "
_BLANK = _SEPARATORS + '"\n'
_MAX_TITLE_LINES = 50
_BLOCK_CELLS = 2**15
_COMMENT = re.compile(r"\s*(//|#(?![A-Z]))")  # but not a spreadsheet's #N/A or #REF!
_AXIS = re.compile(r"(^|[^a-z])p?[xyz]($|[^a-z])|^(east|north)", re.IGNORECASE)
_HEADER_NOTE = (
    " Line {} was taken for its header; to give the columns other names, use --columns "
    "(in Python, file_columns=...)."
)
_RGB = ("red", "green", "blue")
_PTS_LAYOUTS = {3: XYZI[:3], 4: XYZI, 6: (*XYZI[:3], *_RGB), 7: (*XYZI, *_RGB)}

Line = tuple[int, str]  # a line's number and its text


class _Dialect(NamedTuple):
    data_start: int  # index of the first data line
    separator: str
    header: list[str] | None


def read_text(path: Path, request: ColumnRequest) -> Table:
    size, suffix = path.stat().st_size, path.suffix.lower()
    if size > MAX_TEXT_BYTES:
        raise ValueError(f"it has {size:,} bytes; a text file is limited to {MAX_TEXT_BYTES:,}")
    try:
        with path.open(encoding="utf-8-sig") as file:
            has_commas = _prescan(file, size)
            lines = _iter_lines(file)
            if suffix in (".pts", ".asc"):
                lines = _strip_point_counts(lines)
            head = list(itertools.islice(lines, _MAX_TITLE_LINES))
            start, separator, header = _detect_dialect(head)
            names = header or [""] * len(_split_header(head[start][1], separator))
            parser = _Parser(len(names), separator, bool(header), has_commas and separator != ",")
            parser.parse(itertools.chain(head[start:], lines))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None

    table, width = Table(names, parser.get_column), len(names)
    if header and not header[0].strip() and are_numbered(header[1:]):  # after pandas' index
        return name_table(Table(header[1:], lambda index: table.column(index + 1)), request)
    if header and not are_numbered(header):
        if has_xyz(header):
            return table
        if len(request.file_columns or ()) != width:
            return table._replace(note=_HEADER_NOTE.format(head[start - 1][0]))
    elif not request.file_columns and len(table.column(0)):
        # Among integers, 0,1,2,3 may be a point; and a spreadsheet may write it 0.0,1.0,2.0,3.0.
        if header:
            is_ambiguous = all(table.column(i).dtype.kind == "i" for i in range(width))
            is_ambiguous &= not any("." in text for _, text in head[start:])
        else:
            is_ambiguous = all(table.column(i)[0] == i for i in range(width))
            is_ambiguous &= not are_integers(table.column(0))
        if is_ambiguous:
            raise ValueError(
                f"line {head[start - bool(header)][0]} could be a header of column numbers or a "
                "point. Replace it with a line of names, or put one above it"
            )
        if suffix == ".pts" and width in _PTS_LAYOUTS:
            return table._replace(names=_PTS_LAYOUTS[width])
    return name_table(table, request)


class _Parser:
    """Parses every column. An invalid cell is an error only if its column is requested."""

    def __init__(self, width: int, separator: str, has_header: bool, decimal_commas: bool) -> None:
        self.width, self.separator, self.decimal_commas = width, separator, decimal_commas
        self.allow_short_rows = has_header and separator != " "
        self.blocks: list[list[np.ndarray]] = [[np.empty(0, np.int8)] for _ in range(width)]
        self.errors: dict[int, str] = {}  # the first of each column
        # The first occurrence of "." and of "," in each column, and in those requested so far.
        self.decimal_marks: list[dict[str, str]] = [{} for _ in range(width)]
        self.requested_marks: dict[str, str] = {}

    def parse(self, lines: Iterable[Line]) -> None:
        data = (line for line in lines if not _COMMENT.match(line[1]))
        while block := list(itertools.islice(data, _BLOCK_CELLS // self.width + 1)):
            line_numbers, texts = zip(*block, strict=True)
            if self.decimal_commas or not self._parse_numeric_block(texts):
                self._parse_mixed_block(line_numbers, texts)

    def get_column(self, index: int) -> np.ndarray:
        self.requested_marks = self.decimal_marks[index] | self.requested_marks
        if len(self.requested_marks) == 2:  # one of them may separate thousands
            examples = " and ".join(self.requested_marks.values())
            raise ValueError(f"it mixes points and decimal commas: {examples}")
        if index in self.errors:
            raise ValueError(self.errors[index])
        if len(self.blocks[index]) > 1:
            self.blocks[index] = [np.concatenate(self.blocks[index])]
        return self.blocks[index][0]

    def _parse_numeric_block(self, texts: tuple[str, ...]) -> bool:
        """Return False, with nothing stored, unless every line has `width` numbers."""
        delimiter = None if self.separator == " " else self.separator
        try:
            matrix = np.loadtxt(texts, delimiter=delimiter, comments=None, ndmin=2)
        except ValueError:
            return False
        if matrix.shape != (len(texts), self.width):
            return False
        for index, values in enumerate(matrix.T):
            self._append(index, values, (text.split(delimiter)[index] for text in texts))
        return True

    def _parse_mixed_block(self, line_numbers: tuple[int, ...], texts: tuple[str, ...]) -> None:
        rows = _split_cells(texts, self.separator)
        for number, row in zip(line_numbers, rows, strict=True):
            if len(row) > self.width or (len(row) < self.width and not self.allow_short_rows):
                raise ValueError(
                    f"line {number} has {len(row)} values, but the file has {self.width} columns"
                )
            row += [""] * (self.width - len(row))
        for index, cells in enumerate(zip(*rows, strict=True)):
            if index in self.errors:
                continue
            if self.decimal_commas:
                for mark in {".", ","}.intersection("".join(cells)):
                    first = next(i for i, cell in enumerate(cells) if mark in cell)
                    example = f"line {line_numbers[first]} has {cells[first]!r}"
                    self.decimal_marks[index].setdefault(mark, example)
                cells = tuple(cell.replace(",", ".") for cell in cells)
            try:
                self._append(index, np.fromiter(map(float, cells), float, len(cells)), cells)
            except ValueError:
                first = next(
                    i for i, cell in enumerate(cells) if "," in cell or not _is_number(cell)
                )
                self.errors[index] = (
                    f"line {line_numbers[first]}, column {index + 1}: "
                    f"{cells[first]!r} is not a number"
                )

    def _append(self, index: int, values: np.ndarray, cells: Iterable[str]) -> None:
        """Store float64 `values` in the narrowest lossless type, or `cells` as exact int64."""
        largest, dtype = np.abs(values).max() if values[0].is_integer() else np.inf, values.dtype
        if 2**53 <= largest < 2**63:
            with contextlib.suppress(ValueError):
                values = np.fromiter(map(int, cells), np.int64, len(values))
            dtype = values.dtype
        elif largest < 2**53 and are_integers(values) and not np.signbit(values[values == 0]).any():
            dtype = np.min_scalar_type(-1 - int(largest))
        self.blocks[index].append(values.astype(dtype))


def _prescan(file: TextIO, size: int) -> bool:
    """Check the number of lines before any is stored, and return whether there is a comma."""
    has_commas = any("," in text for text in iter(lambda: file.read(2**18), ""))
    file.seek(0)
    if size > MAX_CLOUD_POINTS:
        check_point_count(sum(1 for _ in _iter_lines(file)) - _MAX_TITLE_LINES)
        file.seek(0)
    return has_commas


def _iter_lines(file: TextIO) -> Iterator[Line]:
    """Yield the non-empty lines."""
    return (
        (number, text.rstrip("\n")) for number, text in enumerate(file, 1) if text.strip(_BLANK)
    )


def _strip_point_counts(lines: Iterable[Line]) -> Iterator[Line]:
    """Check and remove the line with the point count that starts each scan of a PTS file."""
    count_line = expected = actual = 0
    for line in itertools.chain(lines, [(0, "0")]):  # the sentinel ends the last scan
        text = line[1].strip(_BLANK)
        if not text.isdecimal():
            actual += text[0] in "+-.0123456789nN"
            yield line
        elif count_line and actual != expected:
            raise ValueError(
                f"line {count_line} promises {expected:,} points, but {actual:,} follow"
            )
        else:
            count_line, expected, actual = line[0], int(text), 0


def _split_cells(texts: Iterable[str], separator: str) -> list[list[str]]:
    """Return each line's cells, without trailing empty ones."""
    if separator == " ":
        texts = (" ".join(text.split()) for text in texts)
    trimmed = [text.rstrip(separator + " ") for text in texts]
    rows = list(csv.reader(trimmed, delimiter=separator, skipinitialspace=True))
    if len(rows) != len(trimmed):
        text = max(trimmed, key=lambda text: text.count('"') % 2)
        raise ValueError(f"a quotation mark is not closed on the line {text!r}")
    return rows


def _split_header(text: str, separator: str) -> list[str]:
    """Split a line that may be a header, even a commented one."""
    return _split_cells([re.sub(r"^ *(//|#(?!N/A))[#/ ]*", "", text)], separator)[0]


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _detect_dialect(lines: list[Line]) -> _Dialect:
    """Lines above the header, or above the data if there is no header, are a title."""
    for index, (_, text) in enumerate(lines):
        candidates = {separator: _split_header(text, separator) for separator in _SEPARATORS}
        for separator, cells in candidates.items():
            numbered = are_numbered(cells[1:] if cells[:1] == [""] else cells)
            if numbered and index and (above := _parse_header(lines[index - 1], cells, separator)):
                return _Dialect(index, separator, above)
            if numbered or has_xyz(cells):
                return _Dialect(index + 1, separator, cells)
        # "1,5 2,5 3,5" splits at its commas too, but not into numbers.
        for separator, cells in candidates.items():
            if len(cells) >= 3 and all(map(_is_number, cells)) and text.lstrip()[0] not in "#/":
                header = _parse_header(lines[index - 1], cells, separator) if index else None
                if not header:
                    _check_title(lines[:index])
                return _Dialect(index, separator, header)
    _check_title(lines)
    raise ValueError("it has neither a header with x, y and z nor a row of numbers")


def _check_title(lines: list[Line]) -> None:
    """A line that is mostly numbers is a corrupt point, and must not be skipped as a title."""
    for (number, text), separator in itertools.product(lines, _SEPARATORS):
        cells = _split_header(text, separator)
        invalid = [cell for cell in cells if not _is_number(cell)]
        if len(cells) >= 3 and 0 < 2 * len(invalid) <= len(cells) and not _COMMENT.match(text):
            raise ValueError(
                f"line {number} is neither a header nor all numbers: it has {invalid[0]!r}. If it "
                "is a title, start it with '# '"
            )


def _parse_header(line: Line, first_row: list[str], separator: str) -> list[str] | None:
    """A line with a word for each column is a header, unless it is a comment that names none."""
    for header_separator in dict.fromkeys([separator, *_SEPARATORS]):
        cells = _split_header(line[1], header_separator)
        if len(cells) != len(first_row):
            continue
        named = any(_AXIS.search(cell) or get_canonical_name(cell) in ALIASES for cell in cells)
        if not named and (header_separator != separator or _COMMENT.match(line[1])):
            continue
        if not any(map(_is_number, cells)):
            return cells
        if separator != " " or named or any(map(_is_number, cells[:3])):
            invalid = next((cell for cell in cells if not _is_number(cell)), line[1])
            raise ValueError(
                f"line {line[0]} is neither a header nor all numbers: it has {invalid!r}"
            )
    return None
