"""The contents of the output directory when a run starts, and whether the run may write there."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.dataset import manifest, shards, writing
from gpu_prep.dataset.manifest import Entry, FrameKey


class Inventory(NamedTuple):
    frames: dict[FrameKey, list[Entry]]
    shard_names: set[str]  # the shards that the manifest or their own labels describe
    complete: bool  # whether the manifest is valid and describes a finished run


def check_dataset_directory(directory: Path) -> None:
    """Raise `ValueError` if a directory that the run writes to holds files of the user's."""
    writing.check_output_directory(directory)
    temporary_directory = directory / shards.TEMPORARY_DIRECTORY
    paths = [
        p for p in temporary_directory.glob("*") if not shards.TEMPORARY_NAME.fullmatch(p.name)
    ]
    if not (directory / manifest.NAME).exists():
        paths += [
            path
            for path in (directory / shards.DIRECTORY).glob("*")
            if path != temporary_directory and not manifest.SHARD_NAME.fullmatch(path.name)
        ]
    if path := next((path for path in paths if not path.name.startswith(".")), None):
        raise ValueError(
            f"{path} was not written by gpu-prep, which needs {path.parent} for itself; "
            "move it, or choose another output directory"
        )


def take_inventory(
    directory: Path, config: VoxelConfig, input_paths: Collection[str], prune: bool
) -> Inventory:
    """List the stored frames, from the manifest and from the labels of shards that it omits."""
    shard_paths = shards.list_shards(directory)
    try:
        previous = manifest.read_manifest(directory)
    except manifest.CorruptManifestError as error:
        if (directory / manifest.NAME).exists() and not shard_paths:  # may be another program's
            raise ValueError(
                f"{error}, and there are no shards; choose another output directory, "
                "or delete that file"
            ) from None
        previous = manifest.Manifest(config.to_dict(), {}, False, [], [], [])
    if previous.complete or shard_paths:
        _check_config(directory, previous.config, config)
    entries = previous.frames + previous.set_aside
    shard_names = {entry.shard for entry in entries}
    for path in shard_paths:
        if path.name not in shard_names and (label := shards.read_label(path)):
            _check_config(directory, label.config, config)
            entries += label.frames
            shard_names.add(path.name)
    if previous.frames and not prune and {e.source for e in entries}.isdisjoint(input_paths):
        raise ValueError(
            f"{directory} holds {len(previous.frames):,} frames, none from these inputs. Name the "
            "earlier inputs too, choose another output directory, or give --prune to delete them"
        )
    frames: dict[FrameKey, list[Entry]] = {}
    for entry in entries:
        frames.setdefault(entry.key, []).append(entry)
    return Inventory(frames, shard_names, previous.complete)


def _check_config(directory: Path, stored: dict[str, Any], config: VoxelConfig) -> None:
    requested = config.to_dict()
    stored = requested if stored == requested else VoxelConfig.from_dict(stored).to_dict()
    differences = [
        f"{key} ({stored[key]} stored, {value} requested)"
        for key, value in requested.items()
        if stored[key] != value
    ]
    if differences:
        raise ValueError(
            f"{directory} was prepared with another config, which differs in "
            f"{', '.join(differences)}; choose another output directory, or delete this one"
        )
