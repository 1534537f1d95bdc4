"""A batch of clouds in one buffer, with their pending augmentations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core.arrays import Device
from gpu_prep.core.sample_specs import AugmentationBatch
from gpu_prep.ops.augment import apply_augmentations
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.ops.voxels import Voxels


@dataclass(frozen=True, eq=False)
class PackedPoints:
    """A ragged batch in one float32 [N,F] buffer, which takes one copy to reach the GPU.

    `points` and `sizes` are the clouds as they were loaded. If their samples carried an
    `Augmentation`, it is stored with them, and the methods apply it on the batch's device.
    """

    points: Tensor
    sizes: tuple[int, ...]
    _pastes: "PackedPoints | None" = field(default=None, repr=False)
    _changes: AugmentationBatch | None = field(default=None, repr=False)

    def clouds(self, backend: str | None = None) -> list[Tensor]:
        """Each cloud, for `voxelize` or `depth_maps`. Augmenting them synchronizes once."""
        return self._augment_clouds(False, backend)[0]

    def voxelize(self, config: VoxelConfig, backend: str | None = None) -> Voxels[Tensor]:
        """The voxels of `clouds()`, with no synchronization beyond that of a packed layout."""
        clouds, count = self._augment_clouds(not self.points.is_cpu, backend)
        return voxelize(clouds, config, count, backend)

    def to(self, device: Device, non_blocking: bool = False) -> "PackedPoints":
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "PackedPoints":
        return self._map_tensors(Tensor.pin_memory)

    def _augment_clouds(
        self, padded: bool, backend: str | None
    ) -> tuple[list[Tensor], Tensor | None]:
        clouds = list(self.points.split(list(self.sizes)))
        if self._changes is None:
            return clouds, None
        with BackendContext(backend, [self.points]) as ctx:

            def convert(arrays: list[Tensor]) -> list[Any]:
                return [ctx.to_contiguous(ctx.to_backend_array(a), "float32") for a in arrays]

            pastes = convert(self._pastes.clouds()) if self._pastes else None
            batch = self._changes.map_arrays(ctx.to_backend_array)
            outputs = apply_augmentations(ctx, convert(clouds), pastes, batch, padded, False)
            *clouds, count = map(ctx.to_caller_array, outputs)
            return clouds, count

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "PackedPoints":
        pastes = self._pastes and self._pastes._map_tensors(function)
        batch = self._changes and self._changes.map_arrays(function)
        return PackedPoints(function(self.points), self.sizes, pastes, batch)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each tensor, `PackedPoints` and `Voxels` in nested containers."""
    if isinstance(value, Tensor | PackedPoints | Voxels):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
