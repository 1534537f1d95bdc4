"""How batches are pickled when they leave a DataLoader worker.

Each batch is sent as one block of shared memory. Most of a features tensor is empty slots, so only
the occupied slots of `Voxels` are sent, and the receiver pads them.
"""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from torch import Tensor

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import memory
from gpu_prep.core.arrays import get_dtype_name, to_numpy, to_torch
from gpu_prep.cpu import occupied
from gpu_prep.cpu.convert import STORAGE
from gpu_prep.nn import shared_memory
from gpu_prep.nn.packed import PackedPoints
from gpu_prep.nn.shared_memory import SharedArrays, is_worker
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.ops.voxels import Voxels

Reduction = tuple[Any, ...]  # as `__reduce__` returns


class LazyVoxels(Voxels):
    """`Voxels` whose occupied slots are in `rows`, and are padded if `features` is read."""

    __slots__ = "rows", "sizes"

    def __getattr__(self, name: str) -> Any:
        if name != "features":
            raise AttributeError(f"'Voxels' object has no attribute {name!r}")
        features = to_torch(occupied.expand(self.rows, self.sizes, self.config))
        return vars(self).setdefault(name, features)

    def arrays(self) -> dict[str, Tensor]:
        return {"features": self.features} | super().arrays()

    def __reduce__(self) -> Reduction:
        return Voxels, (*self.arrays().values(), self.config)


def voxelize_lazily(clouds: list[Tensor], config: VoxelConfig) -> Voxels:
    """`config` must have the packed layout."""
    flat = voxelize(clouds, _get_flat_config(config), backend="cpu")
    voxels = object.__new__(LazyVoxels)
    vars(voxels).update(vars(flat), config=config)
    rows = to_numpy(vars(voxels).pop("features")).view(STORAGE[config.dtype])
    object.__setattr__(voxels, "rows", rows)
    object.__setattr__(voxels, "sizes", to_numpy(flat.num_points).copy())
    return voxels


@functools.lru_cache(maxsize=16)
def _get_flat_config(config: VoxelConfig) -> VoxelConfig:
    return config.replace(layout="flat")


def share_tensor(value: Any) -> Any:
    """In a worker, move a tensor to shared memory now, where a failure can be reported."""
    return value.share_memory_() if isinstance(value, Tensor) and is_worker() else value


def register_reducers() -> None:
    for batch_type in (Voxels, LazyVoxels):
        ForkingPickler.register(batch_type, functools.partial(_forward_errors, _reduce_voxels))
    ForkingPickler.register(PackedPoints, functools.partial(_forward_errors, _reduce_points))


def _forward_errors(reducer: Callable[[Any], Reduction], batch: Any) -> Reduction:
    """A queue only prints an error from pickling, and its receiver would then wait forever."""
    try:
        return reducer(batch)
    except (RuntimeError, OSError, MemoryError) as error:
        if not is_worker():
            raise
        return _raise_error, (f"a DataLoader worker could not allocate shared memory: {error}",)


def _raise_error(message: str) -> None:
    raise RuntimeError(message)


def _reduce_voxels(voxels: Voxels) -> Reduction:
    config = voxels.config
    is_lazy = isinstance(voxels, LazyVoxels) and "features" not in vars(voxels)
    if is_lazy and voxels.num_points.equal(to_torch(voxels.sizes)):  # type: ignore[attr-defined]
        arrays = voxels.coordinates, voxels.num_points, voxels.count, voxels.dropped, voxels.rows  # type: ignore[attr-defined]
        return _rebuild_voxels, (shared_memory.copy_arrays(list(map(to_numpy, arrays))), config)
    tensors = list(voxels.arrays().values())
    if is_worker() and _matches_config(tensors, config):
        features, *integers = map(to_numpy, tensors)
        row_count = int(occupied.count_occupied_slots(integers[1], config).sum())
        layout = [(array.shape, "int32") for array in integers]
        layout.append(((row_count, config.channels), STORAGE[config.dtype]))
        shared = shared_memory.allocate_arrays(layout)
        *targets, rows = shared.get_arrays()
        for target, array in zip(targets, integers, strict=True):
            target[...] = array
        occupied.compact(features, integers[1], config, rows)
        # A user's own collate function may have written to the empty slots.
        if occupied.count_nonempty_bytes(features, config) == occupied.count_nonempty_bytes(
            rows, config
        ):
            return _rebuild_voxels, (shared, config)
        shared.release()
    return Voxels, (*map(share_tensor, tensors), config)


def _matches_config(tensors: list[Any], config: VoxelConfig) -> bool:
    if not all(isinstance(t, Tensor) and t.device.type == "cpu" for t in tensors):
        return False
    shapes = config.shapes(len(tensors[3]), len(tensors[2]), int(tensors[2].sum()))
    same_shapes = [tuple(t.shape) for t in tensors[:3]] == list(shapes)
    return same_shapes and list(map(get_dtype_name, tensors)) == [config.dtype, *["int32"] * 4]


def _rebuild_voxels(shared: SharedArrays, config: VoxelConfig) -> Voxels:
    *integers, rows = shared.get_arrays()
    features = to_torch(occupied.expand(rows, integers[1], config))
    coordinates, num_points, count, dropped = map(_copy_to_tensor, integers)
    shared.release()
    return Voxels(features, coordinates, num_points, count, dropped, config)


def _reduce_points(packed: PackedPoints) -> Reduction:
    tensors: list[Any] = []
    structure = packed._map_tensors(tensors.append)  # type: ignore[arg-type]
    if not (is_worker() and all(map(_is_plain_tensor, tensors))):
        return PackedPoints, tuple(vars(packed._map_tensors(share_tensor)).values())
    return _rebuild_points, (shared_memory.copy_arrays(list(map(to_numpy, tensors))), structure)


def _is_plain_tensor(tensor: Any) -> bool:
    on_host = isinstance(tensor, Tensor) and tensor.is_cpu and not tensor.requires_grad
    return on_host and get_dtype_name(tensor) in ("float32", "int64")


def _rebuild_points(shared: SharedArrays, structure: PackedPoints) -> PackedPoints:
    arrays = iter(shared.get_arrays())
    packed = structure._map_tensors(lambda _: _copy_to_tensor(next(arrays)))
    shared.release()
    return packed


def _copy_to_tensor(array: np.ndarray) -> Tensor:
    copy = memory.empty(array.shape, array.dtype)
    copy[...] = array
    return to_torch(copy)
