"""Listing the frames of input files in path order, and reading their points."""

import contextlib
import itertools
import os
import stat
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_prep.dataset.manifest import Entry, FrameKey
from gpu_prep.io import ros
from gpu_prep.io.columns import select_columns
from gpu_prep.io.reading import ReadError, read_frame, translate_read_errors
from gpu_prep.io.request import ColumnRequest


class Frame(NamedTuple):
    """One cloud: a file, or a message in a bag."""

    path: str
    message: ros.MessagePosition | None
    size: int
    version: tuple[int, ...]  # the size, modification time and change time of each file
    storage: ros.Storage | None = None  # the storage file that holds the message
    error: str | None = None  # why the file could not be stack
    stored: Sequence[Entry] = ()  # its entries from earlier runs

    @property
    def key(self) -> FrameKey:
        return self.path, self.message and self.message.number


def list_frames(
    paths: Iterable[str], topic: str | None, scratch: Path | None = None
) -> Iterator[Frame]:
    """The frames of each path. A compressed bag is decompressed into `scratch`."""
    for name in paths:
        try:
            with translate_read_errors(name):
                yield from _list_file_frames(name, topic, scratch)
        except ReadError as error:
            yield Frame(name, None, 0, (), error=str(error))


def _list_file_frames(name: str, topic: str | None, scratch: Path | None) -> Iterator[Frame]:
    stats = [os.stat(name)]
    is_directory = stat.S_ISDIR(stats[0].st_mode)
    if is_directory:
        stats = [file.stat() for file in sorted(Path(name).iterdir()) if file.is_file()]
    version = tuple(n for s in stats for n in (s.st_size, s.st_mtime_ns, s.st_ctime_ns))
    if not (ros.is_bag(Path(name)) if is_directory else name.lower().endswith(ros.BAG_SUFFIXES)):
        yield Frame(name, None, sum(s.st_size for s in stats), version)
        return
    count = 0
    for storage in ros.iter_storages(Path(name), topic, scratch):
        messages = ros.list_messages(storage, count)
        size = Path(storage.file).stat().st_size // max(len(messages), 1)
        yield from (Frame(name, message, size, version, storage) for message in messages)
        count += len(messages)
    if not count:
        raise ValueError("its point cloud topic has no messages")


def read_clouds(
    frames: Iterable[Frame], request: ColumnRequest
) -> Iterator[tuple[Frame, np.ndarray | str]]:
    """Each frame with its points, or with the reason why it cannot be read."""
    for storage, group in itertools.groupby(frames, key=lambda frame: frame.storage):
        if storage:
            yield from _read_messages(storage, group, request)
            continue
        for frame in group:
            try:
                yield frame, frame.error or read_frame(Path(frame.path), request, None)
            except ReadError as error:
                yield frame, str(error)


def read_with_progress(
    frames: Iterable[Frame], request: ColumnRequest, failures: list[str], total: int | None = None
) -> Iterator[tuple[Frame, np.ndarray]]:
    """The readable frames, with a progress bar. Errors are printed and appended to `failures`."""
    from tqdm import tqdm

    any_readable = False
    clouds = read_clouds(frames, request)
    with tqdm(clouds, total=total, unit=" frames", disable=None, leave=False) as bar:
        for frame, points in bar:
            if isinstance(points, str):
                failures.append(points)
                bar.write(f"failed: {points}", sys.stderr)
            else:
                any_readable = True
                yield frame, points
    if not any_readable:
        raise ValueError("no input could be read")


def _read_messages(
    storage: ros.Storage, frames: Iterable[Frame], request: ColumnRequest
) -> Iterator[tuple[Frame, np.ndarray | str]]:
    messages: Generator[ros.RawMessage, None, None]
    next_number = None  # of the message that `messages` yields next
    with contextlib.ExitStack() as stack:
        for frame in frames:
            assert frame.message
            try:
                with translate_read_errors(f"{frame.path} (message {frame.message.number})"):
                    if frame.message.number != next_number:
                        stack.close()
                        messages = ros.read_messages(storage, frame.message)
                        stack.callback(messages.close)
                    raw = next(messages, None)
                    if raw is None or raw.time != frame.message.time:
                        raise ValueError("the bag changed while it was read")
                    next_number = frame.message.number + 1
                    points = select_columns(raw.decode(), request)
            except ReadError as error:
                yield frame, str(error)
            else:
                yield frame, points
