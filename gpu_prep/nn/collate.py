"""Collate functions: voxelize in the workers, or pack the points there for the GPU."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import memory
from gpu_prep.core.arrays import to_numpy, to_torch
from gpu_prep.core.sample_specs import AugmentationBatch
from gpu_prep.nn import transfer
from gpu_prep.nn.packed import PackedPoints, map_tensors
from gpu_prep.nn.shared_memory import is_worker
from gpu_prep.ops import batches, samples
from gpu_prep.ops.augment import Augmentation, apply_augmentations, pack_augmentations
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.clouds import check_config
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.ops.voxels import Voxels, join_voxels

transfer.register_reducers()

Keys = Collection[str | int]

_BOX_KEY = re.compile("box", re.IGNORECASE)
_LABEL_KEY = re.compile("label|class|name", re.IGNORECASE)
_BOX_COLUMNS = range(7, 13)
_IDENTITY = np.eye(4, dtype=np.float32)


class _Collate:
    """Finds the cloud in each sample, and collates the other entries."""

    stacked: frozenset[str | int] = frozenset()  # a pickle of release 0.1 has none

    def __init__(self, key: str = "points", ragged: Keys = (), stacked: Keys = ()) -> None:
        self.key = key
        self.ragged, self.stacked = (
            frozenset([keys] if isinstance(keys, str | int) else keys) for keys in (ragged, stacked)
        )
        if both := self.ragged & self.stacked:
            raise ValueError(f"ragged and stacked must not share keys, got {set(both)} in both")

    def collate_clouds(self, clouds: list[np.ndarray]) -> Any:
        raise NotImplementedError

    def collate_augmented(
        self,
        ctx: BackendContext,
        clouds: list[np.ndarray],
        pastes: list[np.ndarray] | None,
        batch: AugmentationBatch,
    ) -> Any:
        outputs = apply_augmentations(ctx, clouds, pastes, batch, padded=False, return_index=False)
        return self.collate_clouds(outputs[:-1])

    def collate_frames(self, frames: Sequence[Voxels]) -> Any:
        raise TypeError(f"{type(self).__name__} takes points, got Voxels; use VoxelCollate")

    def __call__(self, samples: Sequence[Any]) -> Any:
        first = samples[0] if len(samples) else None
        if isinstance(first, Mapping):
            if self.key not in first:
                raise ValueError(f"samples have no {self.key!r}; their keys are {list(first)}")
            return self._collate_entries(_transpose_mappings("samples", samples), self.key)
        if isinstance(first, list | tuple):
            entries = dict(enumerate(zip(*samples, strict=True)))
            return list(self._collate_entries(entries, 0).values())
        return self._collate_entries({0: samples}, 0)[0]

    def _collate_entries(self, entries: dict[Any, Any], cloud_key: Any) -> dict[Any, Any]:
        """`entries` has the samples' values for each top-level key."""
        clouds = list(entries[cloud_key])
        keys = [k for k, row in entries.items() if any(isinstance(v, Augmentation) for v in row)]
        if len(keys) > 1:
            raise ValueError(f"a sample may carry one Augmentation, got one at each of {keys}")
        labels = {key: row for key, row in entries.items() if key not in (cloud_key, *keys)}
        if clouds and all(isinstance(cloud, Voxels) for cloud in clouds):
            if keys:
                raise TypeError(f"the Augmentation at {keys[0]!r} needs points, got Voxels")
            collated = {cloud_key: self.collate_frames(clouds)}
        else:
            samples.validate_clouds("points", batches.split_batch("points", clouds))
            clouds = list(map(to_numpy, clouds))
            with BackendContext("cpu", clouds) as ctx:
                if keys:
                    augmentations, vectors = _validate_augmentations(entries[keys[0]])
                    packed = pack_augmentations(ctx, clouds, augmentations, vectors, check=True)
                    _refuse_point_labels(labels, *packed)
                    collated = {cloud_key: self.collate_augmented(ctx, *packed)}
                    batch = packed[2]
                    transformed = np.reshape([spec.transform for spec in batch.specs], (-1, 1, 1))
                    matrices = np.where(transformed, batch.matrices.reshape(-1, 4, 4), _IDENTITY)
                    collated[keys[0]] = to_torch(matrices)
                else:
                    clouds = [samples.to_float32(ctx, "points", cloud, True) for cloud in clouds]
                    collated = {cloud_key: self.collate_clouds(clouds)}
        collated |= {key: self._collate_labels(key, list(row)) for key, row in labels.items()}
        if is_worker():  # only for its effect on the tensors, so that containers keep their types
            map_tensors(transfer.share_tensor, collated)
        return {key: collated[key] for key in entries}

    def _collate_labels(self, key: Any, values: list[Any]) -> Any:
        """The result's type never depends on whether the samples' shapes agree."""
        if any(isinstance(value, Augmentation) for value in values):
            raise ValueError(f"an Augmentation must be at the top level of its sample, got {key!r}")
        if key in self.ragged or (
            key not in self.stacked and any(_is_per_object(key, value) for value in values)
        ):
            return default_convert(values)
        remedy = f"; pass ragged=[{key!r}] to keep it a list"
        if all(isinstance(value, Mapping) for value in values):
            entries = _transpose_mappings(f"values of {key!r}", values, remedy)
            return {inner: self._collate_labels(inner, row) for inner, row in entries.items()}
        if all(isinstance(value, np.ndarray) and value.dtype.kind in "OSU" for value in values):
            return values
        shapes = {
            tuple(v.shape) if hasattr(v, "shape") else None if v is None else () for v in values
        }
        if len(shapes) > 1:
            raise ValueError(f"the samples' {key!r} have different shapes, {shapes}{remedy}")
        try:
            return default_collate(values)
        except TypeError:  # objects that torch cannot collate
            return default_convert(values)
        except RuntimeError as error:
            if not isinstance(values[0], Sequence) or "shared memory" in str(error):
                raise
            raise ValueError(f"the samples' {key!r} cannot be stacked ({error}){remedy}") from None


def _is_per_object(key: Any, value: Any) -> bool:
    """Whether `value` is boxes or their labels, whatever its length."""
    shape: Any = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    if len(shape) == 2 and shape[1] in _BOX_COLUMNS:
        return True
    pattern = _LABEL_KEY.search(str(key)) if len(shape) == 1 else None
    return len(shape) > 0 and bool(pattern or _BOX_KEY.search(str(key)))


def _transpose_mappings(
    name: str, mappings: Sequence[Mapping[Any, Any]], remedy: str = ""
) -> dict[Any, list[Any]]:
    for mapping in mappings:
        if different := mapping.keys() ^ mappings[0].keys():
            raise ValueError(f"the {name} must have the same keys; some lack {different}{remedy}")
    return {key: [mapping[key] for mapping in mappings] for key in mappings[0]}


def _validate_augmentations(values: Sequence[Any]) -> tuple[list[Augmentation], Sequence[int]]:
    """Return an augmentation for each sample, and their common flattened `vectors`."""
    for value in values:
        if not (value is None or isinstance(value, Augmentation)):
            raise TypeError(
                "where one sample has an Augmentation, the others need one too, or None; "
                f"got {type(value).__name__}"
            )
    transforms = [value for value in values if value is not None and value.matrix is not None]
    vectors = {tuple(samples.flatten_vectors(value.vectors)) for value in transforms}
    if len(vectors) > 1:
        actual = [value.vectors for value in transforms]
        raise ValueError(f"vectors must be the same in every sample of a batch, got {actual}")
    return [value or Augmentation() for value in values], vectors.pop() if vectors else ()


def _refuse_point_labels(
    labels: dict[Any, Any],
    clouds: list[np.ndarray],
    pastes: list[np.ndarray] | None,
    batch: AugmentationBatch,
) -> None:
    """Refuse an entry with a row per point in every sample, if the points' order changes."""
    reordered = [
        len(cloud) > 1 and (s.shuffle or s.crop or s.end_box > s.first_box or bool(pastes))
        for cloud, s in zip(clouds, batch.specs, strict=True)
    ]
    if not any(reordered):
        return
    counts = [{len(c), len(c) + (len(pastes[b]) if pastes else 0)} for b, c in enumerate(clouds)]
    for key, values in labels.items():
        lengths = [set(_find_lengths(value)) for value in values]
        if all(actual & count for actual, count in zip(lengths, counts, strict=True)):
            raise ValueError(
                f"{key!r} has a row for each point, which the Augmentation reorders or drops. Call "
                "augment(..., return_index=True) in the dataset instead, and index it by the result"
            )


def _find_lengths(value: Any) -> Iterator[int]:
    """Yield the lengths of the arrays and lists in `value`."""
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _find_lengths(item)
    elif isinstance(value, list | tuple):
        yield len(value)
        for item in value[:16]:
            yield from _find_lengths(item)
    else:
        yield from getattr(value, "shape", ())[:1]


class VoxelCollate(_Collate):
    """Voxelize a batch on the CPU, into torch tensors.

    A sample is a cloud, a dict with the cloud under `key`, or a tuple that starts with it; the
    batch has the `Voxels` in that entry. A frame of a `PreparedDataset` may stand for the cloud. A
    sample that also holds an `Augmentation` is augmented first.

    Boxes and their labels are always lists: an entry whose key contains "box", a 1-D entry whose
    key contains "label", "class" or "name", and any array of 7 to 12 columns. Other entries are
    always collated as torch would, and need equal shapes.

    Args:
        config: from `load_config`.
        key: the cloud's key in a dict sample.
        ragged: the keys, or the indices in a tuple sample, of further entries to keep as lists.
        stacked: those of boxes or labels to stack, such as boxes padded to a fixed count.
    """

    def __init__(
        self, config: VoxelConfig, key: str = "points", ragged: Keys = (), stacked: Keys = ()
    ) -> None:
        super().__init__(key, ragged, stacked)
        check_config(config)
        self.config = config

    def collate_clouds(self, clouds: list[np.ndarray]) -> Voxels:
        tensors = list(map(to_torch, clouds))
        if is_worker() and self.config.layout == "packed" and self.config.spec.rows > 1:
            return transfer.voxelize_lazily(tensors, self.config)
        return voxelize(tensors, self.config, backend="cpu")

    def collate_frames(self, frames: Sequence[Voxels]) -> Voxels:
        if frames[0].config != self.config:
            raise ValueError(
                f"the frames were prepared with {frames[0].config}, but config is {self.config}; "
                "pass the PreparedDataset's config"
            )
        return join_voxels(frames)


class PointCollate(_Collate):
    """Like `VoxelCollate`, but only packs clouds and augmentations, for `VoxelLoader`."""

    def collate_clouds(self, clouds: list[np.ndarray]) -> PackedPoints:
        sizes = tuple(map(len, clouds))
        points = memory.empty((sum(sizes), clouds[0].shape[1]), "float32")
        return PackedPoints(torch.from_numpy(np.concatenate(clouds, out=points)), sizes)

    def collate_augmented(
        self,
        ctx: BackendContext,
        clouds: list[np.ndarray],
        pastes: list[np.ndarray] | None,
        batch: AugmentationBatch,
    ) -> PackedPoints:
        packed = self.collate_clouds(clouds)
        packed_pastes = self.collate_clouds(pastes) if pastes else None
        batch = batch.map_arrays(lambda array: torch.from_numpy(array.copy()))
        return PackedPoints(packed.points, packed.sizes, packed_pastes, batch)
