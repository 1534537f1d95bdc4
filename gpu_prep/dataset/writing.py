"""File output. Every command and option that writes a file does so through `write_file`."""

import contextlib
import errno
import io
import os
import shutil
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_prep.io.reading import SUFFIXES

LOCK_NAME = ".lock"
STAGING_NAME = ".gpu-prep-unfinished"
TEMPORARY_PREFIX = ".gpu-prep-"
WRITEBACK_BYTES = 2**22

Chunk = bytes | np.ndarray
Commit = Callable[[Path, Path], object]  # renames a complete temporary file to its final path
InputPaths = Iterable[str | os.PathLike[str]]

_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


class FileType(NamedTuple):
    """The type of an output file. An existing file is replaced only if it has that type."""

    description: str
    signature: bytes  # the first bytes of every such file


PNG = FileType("a PNG image", b"\x89PNG\r\n\x1a\n")
# For a file of a dataset. Taking the inventory has established that we own its name.
DATASET_FILE = FileType("a dataset file", b"")


def check_output(path: Path, file_type: FileType | None, inputs: InputPaths = ()) -> None:
    """Raise `ValueError` if writing `path` would destroy data. Call this before long work."""
    if not path.exists():
        return
    if any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise ValueError(f"output path {path} is also an input; choose another name")
    if file_type is None or path.is_dir():
        raise ValueError(f"output path {path} already exists; choose another name")
    if path.is_file() and file_type.signature:
        with path.open("rb") as file:
            start = file.read(len(file_type.signature))
        is_placeholder = not start and not path.name.lower().endswith(SUFFIXES)  # as from mktemp
        if start != file_type.signature and not is_placeholder:
            raise ValueError(
                f"output path {path} exists and is not {file_type.description}; choose another name"
            )
        if not os.access(path, os.W_OK):
            raise ValueError(f"output path {path} is read-only; choose another name")


def write_file(
    path: Path,
    chunks: Iterable[Chunk],
    file_type: FileType | None = None,
    inputs: InputPaths = (),
    *,
    temporary_directory: Path | None = None,
    commit: Commit = os.replace,
    writeback: bool = False,
) -> int:
    """Write a file atomically: under a temporary name, which is renamed once its size is checked.

    Args:
        path: in an existing directory. A link is followed; a pipe or device is written directly.
        chunks: its contents. Arrays are written in C order.
        file_type: the type of an existing file that may be replaced. With None, none may be.
        inputs: the command's input files, which are never replaced.
        temporary_directory: on the same file system; by default, the directory of `path`.
        commit: performs the rename.
        writeback: start the disk's writes along the way, so that a later `fsync` is short.

    Returns:
        The file's size in bytes.
    """
    target = path
    if os.path.lexists(path):
        check_output(path, file_type, inputs)
        if path.is_char_device() or path.is_fifo():
            return _write_chunks(path, chunks, False)
        target = path.resolve()
    temporary = target  # a path in a staging directory is already temporary
    if file_type or STAGING_NAME not in target.parts:
        temporary = (temporary_directory or target.parent) / (TEMPORARY_PREFIX + uuid.uuid4().hex)
    try:
        size = _write_chunks(temporary, chunks, writeback)
        if (stored_size := temporary.stat().st_size) != size:
            raise OSError(errno.EIO, f"only {stored_size:,} of {size:,} bytes were stored")
        if temporary is not target:
            commit(temporary, target)
    except BaseException as error:
        temporary.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
        raise
    return size


def _write_chunks(path: Path, chunks: Iterable[Chunk], writeback: bool) -> int:
    # Unlike `np.save` and `tofile`, a Python file reports every failed write.
    size = start = 0
    with open(path, "wb") as file:
        for chunk in chunks:
            size += file.write(chunk if isinstance(chunk, bytes) else view_bytes(chunk))
            if writeback and size - start > WRITEBACK_BYTES and sys.platform == "linux":
                # Linux starts writing the range's dirty pages, and does not wait for them.
                os.posix_fadvise(file.fileno(), start, size - start, os.POSIX_FADV_DONTNEED)
                start = size
    return size


def view_bytes(array: np.ndarray) -> memoryview:
    """The bytes of `array` in C order, without a copy if it is contiguous."""
    return array.ravel().view(np.uint8).data


def encode_npy(array: np.ndarray) -> list[Chunk]:
    """The chunks of a `.npy` file that holds `array` in C order."""
    array, header = np.ascontiguousarray(array), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    return [header.getvalue(), array]


def sync_path(path: Path) -> None:
    """Block until a file's contents, or a directory's entries, are on the disk."""
    is_directory = path.is_dir()
    if is_directory and sys.platform == "win32":  # Windows cannot open a directory
        return
    descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    finally:
        os.close(descriptor)


def commit_durably(temporary: Path, path: Path) -> None:
    """Rename after `fsync`, so that a power failure cannot leave `path` incomplete."""
    sync_path(temporary)
    temporary.replace(path)


@contextlib.contextmanager
def commit_in_background(max_pending: int) -> Iterator[Commit]:
    """Yield an asynchronous `commit_durably`. The block's exit waits for every commit.

    A commit that fails raises there, or in a later call.
    """
    pending: deque[Future[None]] = deque()
    lock = threading.Lock()

    def submit_commit(temporary: Path, path: Path) -> None:
        with lock:
            if len(pending) == max_pending:
                pending.popleft().result()
            pending.append(pool.submit(commit_durably, temporary, path))

    with ThreadPoolExecutor(max_pending, thread_name_prefix="gpu-prep-fsync") as pool:
        yield submit_commit
    for future in pending:
        future.result()


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and exclude other writers from it. The lock ends with its process.

    On a file system without locks, the existence of a marker file is the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    message = f"another run is writing to {directory}"
    with open(directory / LOCK_NAME, "ab") as file, contextlib.ExitStack() as cleanup:
        try:
            _lock_file(file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise ValueError(message) from None
            marker = directory / ".running"
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                raise ValueError(
                    f"{message}. If none is, a run was killed on this file system, which has no "
                    f"locks, and left a stale marker: delete {marker}"
                ) from None
            cleanup.callback(marker.unlink, missing_ok=True)
        yield


def _lock_file(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def check_output_directory(directory: Path, reserved_names: Iterable[str] = ()) -> None:
    """Raise `ValueError` if `directory` is a file, or holds data under one of `reserved_names`."""
    if os.path.lexists(directory) and not directory.is_dir():
        raise ValueError(f"output path {directory} exists and is not a directory")
    for path in (directory / name for name in reserved_names):
        if os.path.lexists(path) and (not path.is_dir() or path.is_symlink() or os.listdir(path)):
            raise ValueError(
                f"{path} already exists, and two sets must not mix; choose another output directory"
            )


@contextlib.contextmanager
def stage_directory(directory: Path, reserved_names: Sequence[str]) -> Iterator[Path]:
    """Yield a staging directory, whose entries move to `directory` if the block succeeds.

    `reserved_names` must be unused in `directory`, and are moved in their order. After a failure
    or a kill, none is left there, so the command can be repeated.
    """
    check_output_directory(directory, reserved_names)
    root = directory / STAGING_NAME
    staging, moved = root / "files", []
    with lock_directory(root):
        try:
            check_output_directory(directory, reserved_names)  # a concurrent run may have finished
            shutil.rmtree(staging, ignore_errors=True)  # left by a run that was killed
            staging.mkdir()
            yield staging
            check_output_directory(directory, reserved_names)
            for name in reserved_names:
                if (staging / name).exists():
                    (staging / name).replace(directory / name)
                    moved.append(name)
        except BaseException:
            for name in moved:
                (directory / name).replace(staging / name)
            raise
        finally:
            shutil.rmtree(root, ignore_errors=True)
