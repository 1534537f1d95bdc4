"""Shard files, in the safetensors format: an 8-byte header length, a JSON header, and the tensors.

A shard gets its name only after `fsync`, and its label lists its frames. So a run needs no journal,
and a lost manifest can be rebuilt. The safetensors package is not used: its reader copies each
tensor while it holds the GIL, and its writer needs every tensor in memory at once.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from gpu_prep.core import memory
from gpu_prep.dataset import writing
from gpu_prep.dataset.frames import TENSOR_NAMES, FrameTensors
from gpu_prep.dataset.manifest import SHARD_NAME, Entry, compute_digest

DIRECTORY = "shards"
TEMPORARY_DIRECTORY = Path(DIRECTORY, "unfinished")
# Partial shards and manifests, decompressed bags, and what earlier releases called the former.
TEMPORARY_NAME = re.compile(
    r"(\.gpu-prep-)?[0-9a-f]{32}|gpu-prep-\w{8}\.(db3|mcap)|\.tmp[0-9A-Za-z]{6}"
)
READ_ERRORS = (OSError, ValueError, LookupError, TypeError)  # raised for a corrupt shard

_MAX_ENTRY_BYTES = 1024  # that a frame adds to the header, apart from its source path
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "U16": "<u2", "I32": "<i4", "I8": "|i1"}
_SAFETENSORS_TYPES = {numpy_type: name for name, numpy_type in _NUMPY_TYPES.items()}


class Label(NamedTuple):
    """The metadata in a shard's header."""

    config: dict[str, Any]
    frames: list[Entry]


def compute_checksum(tensors: FrameTensors) -> str:
    """The XXH3 digest of a frame's types, shapes and bytes."""
    arrays = [tensors[name] for name in TENSOR_NAMES]
    state = xxhash.xxh3_64("".join(f"{a.dtype.str}{list(a.shape)}" for a in arrays).encode())
    for array in arrays:
        state.update(writing.view_bytes(array))
    return state.hexdigest()


def read_frame(dataset_directory: Path, entry: Entry) -> FrameTensors:
    """Read and verify a frame. Raises one of READ_ERRORS if it is missing or corrupt."""
    tensors = {}
    with open(dataset_directory / DIRECTORY / entry.shard, "rb") as file:
        header, data_size = _read_header(file)
        data_start = file.tell()
        for name in TENSOR_NAMES:
            fields = header[f"{entry.index}.{name}"]
            dtype, (begin, end) = np.dtype(_NUMPY_TYPES[fields["dtype"]]), fields["data_offsets"]
            if math.prod(fields["shape"]) * dtype.itemsize != end - begin or end > data_size:
                raise ValueError(f"tensor {entry.index}.{name} does not fit the file")
            tensors[name] = memory.empty(fields["shape"], dtype)
            file.seek(data_start + begin)
            file.readinto(writing.view_bytes(tensors[name]))
    if entry.checksum and compute_checksum(tensors) != entry.checksum:
        raise ValueError(f"the checksum of frame {entry.index} does not match")
    return tensors


def read_label(path: Path) -> Label | None:
    """None if the file is corrupt, is a version 1 shard, or is not a shard."""
    try:
        with path.open("rb") as file:
            label = json.loads(_read_header(file)[0]["__metadata__"]["label"])
        if label.pop("checksum") != compute_digest(label):
            return None
        frames = [Entry.from_dict(entry | {"shard": path.name}) for entry in label["frames"]]
        return Label(label["config"], frames)
    except READ_ERRORS:
        return None


def _read_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """The JSON header, and the number of bytes after it."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if not 0 < length <= size - 8:
        raise ValueError(f"header length {length} does not fit the file's {size} bytes")
    return json.loads(file.read(length)), size - 8 - length


def list_shards(dataset_directory: Path) -> list[Path]:
    paths = (dataset_directory / DIRECTORY).glob("*")
    return sorted(path for path in paths if SHARD_NAME.fullmatch(path.name))


def write_shard(
    path: Path,
    sources: Sequence[str],
    frames: Iterable[FrameTensors],
    config: dict[str, Any],
    list_entries: Callable[[], list[Entry]],
    commit: writing.Commit,
) -> int:
    """Write each frame as it is produced, then the header. Returns the file's size in bytes.

    Args:
        path: the shard's path, unless its entries name another in the same directory.
        sources: the path of each frame that may be produced, which bounds the header's size.
        frames: the frames' tensors.
        config: for the label.
        list_entries: for the label; called once `frames` is exhausted.
        commit: renames the complete file.
    """
    header: dict[str, Any] = {}
    # The label is JSON inside a JSON string. The format allows a header to end in spaces.
    header_size = len(json.dumps(json.dumps([config, sources]))) + _MAX_ENTRY_BYTES * len(sources)
    header_size += -header_size % 8

    def generate_chunks() -> Iterator[writing.Chunk]:
        yield bytes(8 + header_size)
        offset = 0
        for index, tensors in enumerate(frames):
            for name in TENSOR_NAMES:
                yield (array := tensors[name])
                header[f"{index}.{name}"] = {
                    "dtype": _SAFETENSORS_TYPES[array.dtype.str],
                    "shape": array.shape,
                    "data_offsets": (offset, offset := offset + array.nbytes),
                }

    def add_header_and_commit(temporary: Path, _: Path) -> None:
        entries = list_entries()
        label = {"config": config, "frames": [entry.to_dict() for entry in entries]}
        metadata = {"label": json.dumps(label | {"checksum": compute_digest(label)})}
        text = json.dumps({"__metadata__": metadata} | header, separators=(",", ":")).encode()
        assert len(text) <= header_size
        with open(temporary, "r+b") as file:
            file.write(header_size.to_bytes(8, "little") + text.ljust(header_size))
        commit(temporary, path.with_name(entries[0].shard))

    return writing.write_file(
        path,
        generate_chunks(),
        writing.DATASET_FILE,
        temporary_directory=path.parents[1] / TEMPORARY_DIRECTORY,
        commit=add_header_and_commit,
        writeback=True,
    )


def delete_temporary_files(dataset_directory: Path) -> None:
    for path in (dataset_directory / TEMPORARY_DIRECTORY).glob("*"):
        if TEMPORARY_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)
