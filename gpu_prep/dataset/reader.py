"""Reading a prepared dataset."""

import contextlib
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.dataset import shards
from gpu_prep.dataset.frames import restore_voxels
from gpu_prep.dataset.manifest import CorruptManifestError, Entry, read_manifest
from gpu_prep.dataset.search import make_absolute
from gpu_prep.ops.voxels import Voxels

_REMEDY = "repeat the gpu-prep run command that made it"


class PreparedDataset:
    """The output of `gpu-prep run`: `frames[i]` is what `voxelize` returned for the i-th input.

    A frame is a `Voxels` of NumPy arrays, in the config's layout with a batch of one. A
    DataLoader's default collate joins frames into one `Voxels` of torch tensors. No file is held
    open, so the dataset can be forked or pickled. Its frames and their indices stay the same
    during a later run. Reading a frame that is damaged, or that a later run replaced or deleted,
    raises `ValueError`.

    Args:
        folder: the `--out` directory of the run.

    Attributes:
        config: the config that it was prepared with.
        failures: the inputs that could not be read, each as a dict of its `source` and `error`.
        set_aside: the `source` of each earlier frame that is on disk but is not among the frames.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(make_absolute(folder))
        try:
            manifest = read_manifest(self.folder)
        except CorruptManifestError as error:
            is_repairable = bool(shards.list_shards(self.folder))
            raise ValueError(f"{error}{f'; to repair it, {_REMEDY}' * is_repairable}") from None
        if not manifest.complete:
            raise ValueError(f"{folder} is unfinished; to finish it, {_REMEDY}")
        self.config = VoxelConfig.from_dict(manifest.config)
        self.failures: list[dict[str, Any]] = manifest.failures
        self.set_aside = [entry.key for entry in manifest.set_aside]
        self._frames = manifest.frames

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "set_aside" not in state:  # the first release pickled frames as plain tuples
            frames = [Entry(*frame[2:], *frame[:2]) for frame in state["_frames"]]
            state = state | {"set_aside": [], "_frames": frames}
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self._frames)

    def __iter__(self) -> Iterator[Voxels]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Voxels:
        entry = self._frames[operator.index(index)]
        try:
            return restore_voxels(shards.read_frame(self.folder, entry), self.config)
        except shards.READ_ERRORS as error:
            cause = error
        is_outdated = False
        with contextlib.suppress(ValueError, OSError):
            is_outdated = not self._relocate_frames(index)
        if self._frames[index] != entry:
            return self[index]
        if is_outdated:
            raise ValueError(
                f"a later run replaced or deleted the frame of {entry.source}; "
                f"open {self.folder} again"
            )
        raise ValueError(
            f"{self.folder / shards.DIRECTORY / entry.shard}, which holds the frame of "
            f"{entry.source}, is missing or damaged ({cause}); to repair it, {_REMEDY}"
        )

    def _relocate_frames(self, index: int) -> bool:
        """Follow the frames that a later run moved to other shards.

        Returns:
            Whether the dataset still has frame `index`.
        """
        manifest = read_manifest(self.folder)
        if VoxelConfig.from_dict(manifest.config) != self.config:
            return False
        current = {(e.key, e.checksum): e for e in manifest.set_aside + manifest.frames}
        current |= {(e.key, None): e for e in manifest.frames}  # version 1 has no checksums
        self._frames = [current.get((e.key, e.checksum), e) for e in self._frames]
        return (self._frames[index].key, self._frames[index].checksum) in current

    def source(self, index: int) -> tuple[str, int | None]:
        """The file that frame `index` came from, and its message number if that is a bag."""
        return self._frames[index].key
