"""`manifest.json`: the config, and each frame's source, shard, index and checksum."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from gpu_prep.dataset import writing

NAME = "manifest.json"
FORMAT = "gpu-prep dataset"
VERSION = 2
SHARD_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")

FrameKey = tuple[str, int | None]  # a frame's source path, and its message number in a bag

_VERSION_FIELD = re.compile(rb'"version":\s*(\d+)')
_CHECKSUM_KEY = b' "checksum": '  # its value covers all the bytes before it


class CorruptManifestError(ValueError):
    """The manifest is missing or corrupt. It can be rebuilt from the shards' labels."""


class Entry(NamedTuple):
    """A stored frame. Version 1 has no `stamp` or `checksum`. Pickles name this class."""

    source: str
    message: int | None
    shard: str
    index: int  # type: ignore[assignment]
    reading: str | None = None  # a digest of the reading options
    stamp: str | None = None  # a digest of the source's size and timestamps
    checksum: str | None = None

    @property
    def key(self) -> FrameKey:
        return self.source, self.message

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Entry":
        if not SHARD_NAME.fullmatch(fields["shard"]):
            raise ValueError(f"shard={fields['shard']!r} is not a valid shard name")
        interned = {k: sys.intern(fields[k]) for k in ("source", "shard", "reading") if k in fields}
        arguments: dict[str, Any] = {"message": None, **fields, **interned}
        return cls(**arguments)


class Manifest(NamedTuple):
    config: dict[str, Any]
    reading: dict[str, Any]
    complete: bool
    frames: list[Entry]
    set_aside: list[Entry]  # still on disk, but their inputs were not named or not readable
    failures: list[dict[str, Any]]


def compute_digest(value: object) -> str:
    """The XXH3 digest of a JSON-serializable value."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def read_manifest(directory: Path) -> Manifest:
    """Read a manifest of any released version."""
    path = directory / NAME
    if not path.is_file():
        raise CorruptManifestError(f"{directory} is not a prepared dataset: it has no {NAME}")
    data = path.read_bytes()
    # Checked before parsing, since a later version's entries may not parse as `Entry`.
    version = _VERSION_FIELD.search(data)
    if version and int(version[1]) > VERSION and FORMAT.encode() in data:
        raise ValueError(
            f"{path} has format version {int(version[1])}, but this release reads versions up to "
            f"{VERSION}; upgrade gpu-prep"
        )
    try:
        document = json.loads(data, object_hook=_parse_entry)
        if isinstance(document, dict) and document.get("format") == FORMAT:
            if document["version"] == 1 and "checksum" not in document:
                _upgrade_version1(document)
            elif document["checksum"] != xxhash.xxh3_64_hexdigest(
                data.rpartition(_CHECKSUM_KEY)[0]
            ):
                raise ValueError("its checksum does not match")
            return Manifest(*(document[key] for key in Manifest._fields))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CorruptManifestError(f"{path} is damaged ({reason})") from None
    raise ValueError(f"{path} was not written by gpu-prep: its format is not {FORMAT!r}")


def _parse_entry(fields: dict[str, Any]) -> object:
    return Entry.from_dict(fields) if "shard" in fields and "source" in fields else fields


def _upgrade_version1(document: dict[str, Any]) -> None:
    """Version 1 has one set of reading options, and lists set-aside frames under failures."""
    reading = compute_digest(document["reading"])
    document["frames"] = [entry._replace(reading=reading) for entry in document["frames"]]
    document["set_aside"] = [
        Entry(failure["source"], message, shard, index, reading)
        for failure in document["failures"]
        for message, shard, index in failure.get("earlier", ())
    ]


def write_manifest(directory: Path, manifest: Manifest, temporary_directory: Path) -> None:
    """Replace the manifest atomically and durably."""
    writing.write_file(
        directory / NAME,
        _encode_manifest(manifest),
        writing.DATASET_FILE,
        temporary_directory=temporary_directory,
        commit=writing.commit_durably,
    )
    writing.sync_path(directory)


def _encode_manifest(manifest: Manifest) -> Iterator[bytes]:
    """JSON with one line for each frame, which is never held in memory as a whole."""
    checksum = xxhash.xxh3_64()

    def encode(text: str) -> bytes:
        checksum.update(data := text.encode())
        return data

    yield encode("{\n")
    for key, value in {"format": FORMAT, "version": VERSION, **manifest._asdict()}.items():
        if key in ("frames", "set_aside"):
            yield encode(f' "{key}": [')
            for index, entry in enumerate(value):
                yield encode(f"{',' if index else ''}\n  {json.dumps(entry.to_dict())}")
            yield encode("\n ],\n")
        else:
            yield encode(f' "{key}": {json.dumps(value)},\n')
    yield _CHECKSUM_KEY + f'"{checksum.hexdigest()}"\n}}\n'.encode()
