"""Choosing a reader for a file, and prefixing every error with the file's path."""

import contextlib
import functools
import itertools
import os
import re
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

import numpy as np

from gpu_prep.core import checks
from gpu_prep.io import formats, headerless, pcd, ply, ros, ros_messages, text
from gpu_prep.io.columns import select_columns
from gpu_prep.io.request import ByColumn, ColumnRequest, FileColumns, Origin
from gpu_prep.io.table import Table

Reader = Callable[[Path, ColumnRequest], Table]

# How zstd, Arrow, Rayon, SQLite and the dynamic loader report a failed allocation or thread start.
_RESOURCE_ERROR = re.compile(
    "not enough memory|out of memory|bad_alloc|alloc.* failed|failed to map segment"
    "|temporarily unavailable|ThreadPoolBuildError|start new thread",
    re.IGNORECASE,
)
_SIGNATURES: dict[bytes, Reader] = {
    b"\x93NUMPY": formats.read_npy,
    b"PK\x03\x04": formats.read_npz,
    b"# .PCD": pcd.read_pcd,
    b"VERSION": pcd.read_pcd,
    b"ply\nformat": ply.read_ply,
}


def _read_bin(path: Path, request: ColumnRequest) -> Table:
    """Raw points, unless it is another format saved under this name."""
    with open(path, "rb") as file:
        start = file.peek(16)
        for signature, reader in _SIGNATURES.items():
            if start.startswith(signature):
                return reader(path, request)
        return headerless.read_raw(file, request)


READERS: dict[str, Reader] = {
    ".bin": _read_bin,
    ".npy": formats.read_npy,
    ".npz": formats.read_npz,
    ".pcd": pcd.read_pcd,
    ".ply": ply.read_ply,
    ".las": formats.read_las,
    ".laz": formats.read_las,
    ".feather": formats.read_feather,
    ".parquet": formats.read_parquet,
    ".cdr": ros_messages.read_cdr,
    **dict.fromkeys([".csv", ".tsv", ".xyz", ".asc", ".pts", ".txt"], text.read_text),
}
SUFFIXES = (*READERS, *ros.BAG_SUFFIXES)


class ReadError(ValueError):
    """A file that cannot be read as asked. The message starts with its path."""


def read_points(
    path: str | os.PathLike[str],
    columns: Sequence[str] = headerless.XYZI,
    *,
    file_columns: FileColumns | None = None,
    fill: ByColumn | None = None,
    origin: Origin | None = None,
    scale: ByColumn | None = None,
    topic: str | None = None,
    frame: int = 0,
) -> np.ndarray:
    """Read one point cloud. Each value is `(stored - origin) * scale`, rounded once.

    Args:
        path: a file, whose name gives its format, or the directory of a ROS 2 bag.
        columns: the F columns to read, matched by name in any order, letter case or numeric type.
        file_columns: the columns of a file that does not name them, such as a `.bin`. An entry is
            "name", which is float32, or "name:type" as in "intensity:uint8". A structured NumPy
            dtype, or a mapping from names to types, works too.
        fill: by requested column, a number to put in it, or the name of the file's column to use.
        origin: what to subtract: (x, y, z), or by column a number or "min".
        scale: by column, what to multiply by, such as `{"time": 1e-9, "intensity": 1 / 255}`.
        topic: in a bag with several point cloud topics, the one to read.
        frame: which message of a bag to read; `read_frames` gives them all.

    Returns:
        float32 [N,F], with the points in the file's order.

    Raises:
        ValueError: if the file cannot be read as asked. The message names the file and the cause.
    """
    request = ColumnRequest(columns, file_columns, fill, origin, scale)
    return read_frame(Path(path), request, topic, frame)


def read_frames(
    path: str | os.PathLike[str],
    columns: Sequence[str] = headerless.XYZI,
    *,
    file_columns: FileColumns | None = None,
    fill: ByColumn | None = None,
    origin: Origin | None = None,
    scale: ByColumn | None = None,
    topic: str | None = None,
) -> Iterator[np.ndarray]:
    """Read every message of a bag in turn, or the one cloud of another file.

    The arguments are those of `read_points`.

    Yields:
        float32 [N,F] for each message: file by file, and by time within a file.
    """
    request = ColumnRequest(columns, file_columns, fill, origin, scale)
    with translate_read_errors(path):
        yield from (
            select_columns(decode(), request)
            for decode in _iter_frame_decoders(Path(path), request, topic)
        )


def read_frame(path: Path, request: ColumnRequest, topic: str | None, frame: int = 0) -> np.ndarray:
    checks.validate_int("frame", frame, 0)
    with (
        translate_read_errors(path),
        contextlib.closing(_iter_frame_decoders(path, request, topic)) as frames,
    ):
        for decode in itertools.islice(frames, frame, None):
            return select_columns(decode(), request)
        raise ValueError(f"it has no frame {frame}")


def _iter_frame_decoders(
    path: Path, request: ColumnRequest, topic: str | None
) -> Generator[Callable[[], Table], None, None]:
    """Yield a decoder for each frame, so that a corrupt frame fails only if it is requested."""
    mode, reader = path.stat().st_mode, READERS.get(path.suffix.lower())
    if stat.S_ISREG(mode) and reader:
        yield functools.partial(reader, path, request)
    elif (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and ros.is_bag(path):
        for storage in ros.iter_storages(path, topic):
            yield from (raw.decode for raw in ros.read_messages(storage))
    elif stat.S_ISREG(mode):
        raise ValueError(f"its name does not end in one of {', '.join(SUFFIXES)}")
    else:
        os.listdir(path)  # names the cause if it is unreadable, a pipe or a device
        raise ValueError(f"it is a directory, and has no {ros.METADATA} to make it a ROS 2 bag")


@contextlib.contextmanager
def translate_read_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Translate each library's own exceptions into a ReadError that starts with `path`."""
    try:
        yield
    except OSError as error:
        raise ReadError(f"{path}: {error.strerror or error}") from error
    except BaseException as error:
        # The LAZ decoder is written in Rust, and its panics are no Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ReadError(f"{path}: {_describe_error(error)}") from error


def _describe_error(error: BaseException) -> str:
    if type(error) is ValueError:
        return str(error)
    if isinstance(error, MemoryError) or _RESOURCE_ERROR.search(str(error)):
        cause = "there is not enough memory to read it"
    elif isinstance(error, ImportError):
        cause = "the library for its format could not be loaded"
    elif isinstance(error, NotImplementedError):
        cause = "the library for its format does not support one of its features"
    else:
        cause = "it is damaged or not of its type"
    return f"{cause}: {type(error).__name__}: {error}".removesuffix(": ")
