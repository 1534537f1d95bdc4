"""What `voxelize` returns."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic

from gpu_prep.config.quantization import Quantization
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core.arrays import Array, ArrayT, Device, is_torch_loaded, to_torch
from gpu_prep.core.internals import get_private_api

if TYPE_CHECKING:
    from torch import Tensor

DROP_REASONS = ("past max_points", "out of range", "past max_voxels", "past max_points_per_voxel")


def describe_drops(counts: Iterable[int]) -> str:
    """One row of `Voxels.dropped`, in words."""
    return ", ".join(f"{n:,} {why}" for n, why in zip(counts, DROP_REASONS, strict=True))


@dataclass(frozen=True, eq=False)
class Voxels(Generic[ArrayT]):
    """A batch of voxelized clouds, in the config's layout and the input's kind of array.

    Attributes:
        features: the encoded points, in the config's `dtype`; [P,T,C] when packed, [K,C] when flat.
        coordinates: each voxel's cell, as int32; [P,4] (batch, z, y, x) when packed.
        num_points: each voxel's kept points, as int32 [P] when packed, or else [B,M].
        count: each cloud's voxels, as int32 [B].
        dropped: each cloud's lost points, as int32 [B,4]: past `max_points`, out of range, past
            `max_voxels`, and past `max_points_per_voxel`.
        config: the config that made it.
    """

    features: ArrayT
    coordinates: ArrayT
    num_points: ArrayT
    count: ArrayT
    dropped: ArrayT
    config: VoxelConfig = field(repr=False)

    def __post_init__(self) -> None:
        register_collate_fn()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        register_collate_fn()

    @property
    def quantization(self) -> Quantization | None:
        """What INT8 features mean: `value = (code - zero_point) * scale`. None for floats."""
        quantization = self.config.quantization
        if quantization is None:
            return None
        return Quantization(
            scale=quantization.step,
            zero_point=quantization.zero_point,
            rounding=quantization.rounding,
        )

    def arrays(self) -> dict[str, ArrayT]:
        """The five arrays, by name."""
        return {name: array for name, array in vars(self).items() if name != "config"}

    def to(self, device: Device, non_blocking: bool = False) -> "Voxels[Tensor]":
        """As torch tensors on `device`."""
        import torch

        if isinstance(device, torch.dtype | torch.Tensor):  # would cast the indices too
            raise TypeError(
                f"Voxels.to takes only a device, got {device!r}; set dtype in the config"
            )
        tensors = map(to_torch, self.arrays().values())
        return self.with_arrays(
            [tensor.to(device, non_blocking=non_blocking) for tensor in tensors]
        )

    def pin_memory(self) -> "Voxels[Tensor]":
        """What a DataLoader calls for `pin_memory=True`."""
        return self.with_arrays([to_torch(array).pin_memory() for array in self.arrays().values()])

    def packed(self) -> "Voxels[Tensor]":
        """The same voxels in the `packed` layout, as torch tensors."""
        features, coordinates, num_points, count, dropped = map(to_torch, self.arrays().values())
        layout, m = self.config.layout, self.config.max_voxels
        if layout == "packed":
            return self.with_arrays([features, coordinates, num_points, count, dropped])
        config, t = self.config.replace(layout="packed"), self.config.max_points_per_voxel
        if layout == "flat":
            if self.config.spec.flat:
                shape = len(num_points), t, features.shape[1]
                rows, features = (
                    features,
                    features.new_full(shape, config.spec.conversion.zero_point),
                )
                features[num_points.new_tensor(range(t)) < num_points[:, None]] = rows
            return Voxels(features, coordinates, num_points, count, dropped, config)
        if layout != "padded":
            features = features.permute((0, 3, 2, 1) if layout == "ctm" else (0, 2, 3, 1))[:, :, :t]
        used = (num_points > 0).nonzero(as_tuple=True)
        cells = coordinates.reshape(len(count), m, -1)[used]
        rows = cells.new_zeros(len(cells), 4)
        rows[:, 4 - cells.shape[1] :] = cells
        rows[:, 0] = used[0]
        return Voxels(features[used], rows, num_points[used], count, dropped, config)

    def to_openpcdet(self) -> "dict[str, Tensor | int]":
        """The voxels' entries of OpenPCDet's `batch_dict`, on their device, to `update` it with."""
        packed = self.packed()
        return {
            "voxels": packed.features,
            "voxel_coords": packed.coordinates,
            "voxel_num_points": packed.num_points,
            "batch_size": len(packed.count),
        }

    def to_mmdet3d(self) -> "dict[str, Tensor]":
        """The voxel dict of mmdet3d's data preprocessor, with `voxel_centers` as x, y, z."""
        import torch

        packed, spec = self.packed(), self.config.spec
        cells = packed.coordinates.float() + 0.5
        # Python numbers are kernel arguments, whereas a tensor of them would need a copy.
        centres = [cells[:, 3 - axis] * spec.size[axis] + spec.lo[axis] for axis in range(3)]
        return {
            "voxels": packed.features,
            "coors": packed.coordinates,
            "num_points": packed.num_points,
            "voxel_centers": torch.stack(centres, 1),
        }

    def to_bevfusion(self) -> "tuple[Tensor, Tensor, Tensor]":
        """MIT BEVFusion's `feats, coords, sizes`, with coordinates (batch, x, y, z)."""
        packed = self.packed()
        return packed.features, packed.coordinates[:, [0, 3, 2, 1]], packed.num_points

    def with_arrays(self, arrays: Sequence[Array]) -> "Voxels[Array]":
        """The same config with five other arrays, in the order of `arrays()`."""
        features, coordinates, num_points, count, dropped = arrays
        return Voxels(features, coordinates, num_points, count, dropped, self.config)


def join_voxels(frames: Sequence[Voxels], **_: object) -> "Voxels[Tensor]":
    """Results of one config as one batch of tensors. torch's default collate calls this."""
    import torch

    config = frames[0].config
    if any(frame.config != config for frame in frames):
        raise ValueError("frames must all have the same config to be collated, got several")
    columns = zip(*(frame.arrays().values() for frame in frames), strict=True)
    joined = frames[0].with_arrays(
        [torch.cat([to_torch(part) for part in parts]) for parts in columns]
    )
    if config.spec.packed:
        joined.coordinates[:, 0] = torch.repeat_interleave(joined.count)
    return joined


_is_registered = False


def register_collate_fn() -> None:
    """Register `Voxels` with `default_collate` if torch is loaded. Importing it takes seconds."""
    global _is_registered
    if not _is_registered and is_torch_loaded() and hasattr(sys.modules["torch"], "compile"):
        get_private_api("collate table")[Voxels] = join_voxels
        _is_registered = True
