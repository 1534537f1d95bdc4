"""A worker's task: grouping frames into shards, naming a shard, and building it."""

import hashlib
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.dataset import manifest, shards, writing
from gpu_prep.dataset.frames import (
    FrameTensors,
    count_float16_infinities,
    count_points,
    voxelize_frames,
)
from gpu_prep.dataset.manifest import Entry, FrameKey
from gpu_prep.dataset.sources import Frame, read_clouds
from gpu_prep.io.request import ColumnRequest

MEAN_FRAMES_PER_SHARD = 16
MAX_FRAMES_PER_SHARD = 32
MAX_INPUT_BYTES_PER_SHARD = 2**26


class RunSettings(NamedTuple):
    """The settings that all shards of a run share."""

    directory: Path
    config: VoxelConfig
    request: ColumnRequest
    topic: str | None
    backend: str
    batch_size: int
    commit: writing.Commit = writing.commit_durably

    @property
    def reading_options(self) -> dict[str, object]:
        return self.request.to_dict() | {"topic": self.topic}


@dataclass
class ShardResult:
    infinity_counts: np.ndarray  # int64 [C]
    # Voxels, kept points, and the four dropped counts.
    totals: np.ndarray = field(default_factory=lambda: np.zeros(6, np.int64))
    frames: list[Entry] = field(default_factory=list)
    set_aside: list[Entry] = field(default_factory=list)  # earlier frames that nothing replaces
    failures: dict[FrameKey, str] = field(default_factory=dict)
    reused_count: int = 0  # of `frames`, those that an earlier run had stored
    byte_count: int = 0

    def add_frame(self, entry: Entry, tensors: FrameTensors, is_reused: bool) -> None:
        self.frames.append(entry)
        self.reused_count += is_reused
        self.totals += len(tensors["cells"]), tensors["num_points"].sum(), *tensors["dropped"]
        if tensors["values"].dtype == np.float16:
            self.infinity_counts += count_float16_infinities(tensors["values"])


def group_frames(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    """Content-defined chunking by a hash of each name, so a new input changes few shards."""
    group: list[Frame] = []
    for frame in frames:
        group.append(frame)
        name = os.fsencode(f"{os.path.basename(frame.path)}{frame.message}")
        if (
            len(group) == MAX_FRAMES_PER_SHARD
            or sum(member.size for member in group) >= MAX_INPUT_BYTES_PER_SHARD
            or zlib.crc32(hashlib.md5(name, usedforsecurity=False).digest()) % MEAN_FRAMES_PER_SHARD
            == 0
        ):
            yield group
            group = []
    if group:
        yield group


def compute_shard_name(settings: RunSettings, frames: Sequence[Frame]) -> str:
    """A digest of everything that determines the shard's contents."""
    inputs = [(frame.path, frame.message, frame.version) for frame in frames]
    identity = json.dumps([settings.config.json, settings.reading_options, inputs], sort_keys=True)
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.safetensors"


def build_shard(settings: RunSettings, frames: list[Frame]) -> ShardResult:
    """Store one group of frames, omitting those that cannot be read.

    A stored frame is loaded if its input is unchanged and its checksum matches. Any other is
    voxelized, and counts as reused if the result is the same. An up-to-date shard is not rewritten.
    """
    reading = manifest.compute_digest(settings.reading_options)
    path = settings.directory / shards.DIRECTORY / compute_shard_name(settings, frames)
    exists, result = path.exists(), ShardResult(np.zeros(settings.config.channels, np.int64))
    identical_entries: set[Entry] = set()

    def generate_tensors() -> Iterator[FrameTensors]:
        loaded = {f.key: hit for f in frames if (hit := _load_unchanged(settings, f, reading))}
        voxelized = _voxelize(settings, [frame for frame in frames if frame.key not in loaded])
        for frame in frames:
            tensors: FrameTensors | str
            if frame.key in loaded:
                tensors, loaded_from = loaded.pop(frame.key)
            else:
                tensors, loaded_from = next(voxelized), None
            if isinstance(tensors, str):
                result.failures[frame.key] = tensors
                result.set_aside += frame.stored
                continue
            checksum = loaded_from.checksum if loaded_from else shards.compute_checksum(tensors)
            index, stamp = len(result.frames), _compute_stamp(frame)
            entry = Entry(*frame.key, path.name, index, reading, stamp, checksum)
            # `entry` itself is a candidate, for a version 1 shard that no manifest lists.
            identical = {
                e
                for e in {*frame.stored, *[entry] * exists}
                if e == loaded_from or _try_load(settings, e._replace(checksum=checksum))
            }
            identical_entries.update(identical)
            result.add_frame(entry, tensors, is_reused=bool(identical))
            # Other reading options give a different frame, which this one does not replace.
            result.set_aside += [
                e for e in frame.stored if e.reading != reading and e not in identical
            ]
            yield tensors

    def list_entries() -> list[Entry]:
        """With the final shard name, which depends on the frames that failed."""
        name = compute_shard_name(settings, [f for f in frames if f.key not in result.failures])
        return [entry._replace(shard=name) for entry in result.frames]

    # Frames are buffered while the shard may be up to date. From the first new one, they stream.
    buffered, stream = [], generate_tensors()
    for tensors in stream:
        buffered.append(tensors)
        if result.reused_count < len(buffered):
            break
    if result.reused_count < len(buffered) or not identical_entries.issuperset(list_entries()):
        sources, config = [frame.path for frame in frames], settings.config.to_dict()
        contents = itertools.chain(buffered, stream)
        result.byte_count = shards.write_shard(
            path, sources, contents, config, list_entries, settings.commit
        )
    elif buffered:
        result.byte_count = path.with_name(list_entries()[0].shard).stat().st_size
    result.frames = list_entries()
    return result


def _compute_stamp(frame: Frame) -> str:
    return xxhash.xxh3_64_hexdigest(f"{tuple(frame.message or ())}{frame.version}".encode())


def _try_load(settings: RunSettings, entry: Entry) -> FrameTensors | None:
    try:
        return shards.read_frame(settings.directory, entry)
    except shards.READ_ERRORS:
        return None


def _load_unchanged(
    settings: RunSettings, frame: Frame, reading: str
) -> tuple[FrameTensors, Entry] | None:
    for entry in frame.stored:
        is_unchanged = (entry.reading, entry.stamp) == (reading, _compute_stamp(frame))
        if is_unchanged and (tensors := _try_load(settings, entry)):
            return tensors, entry
    return None


def _find_truncation(settings: RunSettings, frame: Frame) -> str | None:
    """For an input with no points: an error message, if its stored frame was made from some."""
    for entry in frame.stored:
        if (tensors := _try_load(settings, entry)) and (point_count := count_points(tensors)):
            return f"{frame.path}: it has no points, but had {point_count:,}; it may be truncated"
    return None


def _voxelize(settings: RunSettings, frames: list[Frame]) -> Iterator[FrameTensors | str]:
    """Each frame's tensors, or the error message of a frame that cannot be read."""
    pending = (
        points if len(points) else _find_truncation(settings, frame) or points
        for frame, points in read_clouds(frames, settings.request)
    )
    while batch := list(itertools.islice(pending, settings.batch_size)):
        clouds = [points for points in batch if not isinstance(points, str)]
        outputs = voxelize_frames(clouds, settings.config, settings.backend)  # lazy
        yield from (points if isinstance(points, str) else next(outputs) for points in batch)
