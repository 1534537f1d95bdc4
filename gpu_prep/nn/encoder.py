"""The pillar network as a trainable module."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core.arrays import to_torch
from gpu_prep.nn import pillar_net, pillar_onnx
from gpu_prep.nn.collate import PackedPoints
from gpu_prep.ops import encode
from gpu_prep.ops.clouds import as_cloud_list, prepare_point_count
from gpu_prep.ops.operator import evaluate_constant, is_exporting_onnx
from gpu_prep.ops.pillar_rows import RowOptions, encode_point_rows
from gpu_prep.ops.voxels import Voxels

_SHARED_KEYS = "columns", "point_cloud_range", "voxel_size", "max_points_per_voxel"


class PillarEncoder(nn.Module):
    """From points to pillar features, with the parameters of OpenPCDet's `PillarVFE`.

    It computes what the padded network does, batch statistics included, without the padding.

    Args:
        config: its encoding gives the first layer's inputs; checkpoints need a `decorate` one.
        channels: of each layer. Every layer but the last gives half as many, and their maxima.
        dynamic: keep every pillar and every point of it, and count no empty slots.
        canvas: "nchw" or "nhwc", to return the canvas and not the pillars.
        backend: "cpu" or "triton". By default, the one for the data's device.
    """

    def __init__(
        self,
        config: VoxelConfig,
        channels: Sequence[int] = (64,),
        dynamic: bool = False,
        canvas: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.config, self.dynamic, self.backend = config, dynamic, backend
        result_config = encode.derive_result_config(config, dynamic)
        self.canvas = canvas and encode.validate_canvas_layout(result_config, canvas)
        self.pfn_layers = pillar_net.create_layers(
            config.channels, channels, pillar_net.create_default_norm
        )

    def forward(
        self,
        points: Tensor | Sequence[Tensor] | PackedPoints | Voxels,
        point_count: int | Sequence[int] | Tensor | None = None,
    ) -> Voxels[Tensor] | Tensor:
        """What `encode_pillars` returns, or the canvas.

        `points` may also be `Voxels` of the same grid, either raw or in the config's encoding.
        During ONNX export a tensor is the argument of `padded`, which is what gets exported.
        """
        if isinstance(points, Voxels):
            if point_count is not None:
                raise ValueError(f"point_count must be None for Voxels, got {point_count!r}")
            voxels = self._encode_voxels(points)
            if self.canvas:
                return encode.scatter_features(voxels, self.canvas, self.backend, distinct=False)
            return voxels
        if is_exporting_onnx():
            return self._export_features(points)
        return self._encode_points(points, point_count)

    def padded(self, features: Tensor) -> Tensor:
        """The ordinary padded network: from `voxelize`'s [...,T,C] features to [...,channels]."""
        config = self.config
        slots, channels = config.max_points_per_voxel, config.channels
        if self.dynamic:
            raise ValueError("an encoder with dynamic=True has no padded form, and no ONNX form")
        shape = tuple(getattr(features, "shape", ()))
        if shape[-2:] != (slots, channels):
            raise ValueError(
                f"the padded network takes encoded voxels of [..., {slots}, {channels}], got "
                f"{list(shape)}; voxelizing has no ONNX form"
            )
        rows = features.reshape(-1, slots, channels)
        if config.dtype != "float32":
            is_rounded = rows.dtype == getattr(torch, config.dtype)
            rows = pillar_onnx.widen_features(rows, config)
            rows = rows if is_rounded else pillar_onnx.round_features(rows, config)
            rows = rows.to(next(self.parameters(), rows).dtype)
        pillars = pillar_net.call_padded(self.pfn_layers, rows)
        return pillars.reshape(*features.shape[:-2], pillars.shape[1])

    def _export_features(self, features: Any) -> Tensor:
        """Features alone have no `num_points`, so a pillar of zeros is taken as unused."""
        config, advice = self.config, "export a module that passes it Voxels"
        if self.canvas and not self.dynamic:
            raise ValueError(
                f"canvas={self.canvas!r} needs coordinates, which a tensor of features lacks; "
                f"{advice}, or set canvas=None"
            )
        pillars = self.padded(features)
        if not config.spec.encoding.offsets:  # a point at the origin would look like no point
            if config.layout == "padded":
                raise ValueError(
                    f"with encoding {config.encoding!r} and layout 'padded', features alone do "
                    f"not show which pillars are unused; {advice}"
                )
            return pillars
        magnitudes = pillar_onnx.widen_features(features, config).abs().sum((-2, -1))
        return pillar_onnx.mask_features(pillars, (magnitudes > 0) | magnitudes.isnan())

    def _encode_points(self, points: Any, point_count: Any) -> Voxels | Tensor:
        if isinstance(points, PackedPoints):
            # An augmented batch keeps its counts on the GPU, so that nothing synchronizes.
            is_padded = point_count is None and not points.points.is_cpu
            points, counts = points._augment_clouds(is_padded, self.backend)
            point_count = counts if is_padded else point_count
        clouds = [torch.as_tensor(cloud) for cloud in as_cloud_list(points)]
        for cloud in clouds:
            pillar_net.check_no_tangent("points", cloud)
        config, dynamic, backend, layout = self.config, self.dynamic, self.backend, self.canvas
        layers = pillar_net.read_layers(self.pfn_layers, clouds[0])
        if layers is None:
            result_config = encode.derive_result_config(config, dynamic)
            options = RowOptions(encode.uses_triton(clouds[0], backend), bool(dynamic))
            counts = prepare_point_count(clouds, point_count)
            pillars = encode_point_rows(backend, clouds, counts, config, options)
            slots = 0 if dynamic else config.max_points_per_voxel
            features = pillar_net.encode_rows(
                self.pfn_layers, pillars, result_config, slots, backend
            )
            voxels = encode.wrap_features(features, pillars, result_config)
            return encode.scatter_features(voxels, layout, backend, True) if layout else voxels
        dtype, kernel_dtype = pillar_net.select_dtypes(layers, clouds[0])
        result_config = encode.derive_result_config(config, dynamic, kernel_dtype)
        result = encode.encode_clouds(
            clouds, point_count, config, result_config, layers, dynamic, backend, layout or None
        )
        if layout:
            return result.to(dtype)
        arrays = result.coordinates, result.num_points, result.count, result.dropped
        float_config = encode.derive_result_config(config, dynamic)
        return Voxels(result.features.to(dtype), *arrays, float_config)

    def _encode_voxels(self, voxels: Voxels) -> Voxels:
        config, source = self.config, voxels.config
        self._check_compatible(source)
        if source.layout in ("ctm", "cmt"):
            voxels = voxels.packed()
        if source.max_voxels > config.max_voxels:
            voxels = _truncate_voxels(voxels, config.max_voxels)
        arrays = voxels.features, voxels.coordinates, voxels.num_points, voxels.count
        features, coordinates, sizes, count, dropped = map(to_torch, (*arrays, voxels.dropped))
        if source.quantization is not None:
            features = pillar_onnx.widen_features(features, source)
        is_encoded, is_padded = source.encoding == config.encoding, source.layout == "padded"
        has_dtype = (source.dtype, source.quantization) == (config.dtype, config.quantization)
        pillars = pillar_net.encode_voxels(
            self.pfn_layers,
            features.flatten(0, 1) if is_padded else features,
            sizes.flatten(),
            coordinates.flatten(0, -2),
            encode.derive_result_config(config, False, config.dtype, config.quantization),
            self.backend,
            encoded=is_encoded,
            rounded=is_encoded and has_dtype,
            check=True,
        )
        if is_padded:
            pillars = pillars.reshape(*sizes.shape, pillars.shape[1])
        result_config = encode.derive_result_config(voxels.config, False)
        return Voxels(pillars, coordinates, sizes, count, dropped, result_config)

    def _check_compatible(self, source: VoxelConfig) -> None:
        if self.dynamic:
            raise ValueError("an encoder with dynamic=True needs the points, got Voxels")
        config = self.config
        keys = [key for key in _SHARED_KEYS if getattr(source, key) != getattr(config, key)]
        if source.encoding not in ("raw", config.encoding):
            keys.append("encoding")
        elif source.encoding == "normalize" and source.intensity_range != config.intensity_range:
            keys.append("intensity_range")
        if source.max_voxels > config.max_voxels and config.overflow != "drop":
            keys.append("max_voxels")  # the overflow's points cannot be merged afterwards
        if keys:
            raise ValueError(
                f"these voxels have {keys[0]} = {getattr(source, keys[0])}, "
                f"but the encoder's config has {getattr(config, keys[0])}"
            )

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        weight = state.get(f"{prefix}pfn_layers.0.linear.weight")
        if weight is not None:
            encode.check_width(weight.shape[-1], self.config)
        super()._load_from_state_dict(state, prefix, *rest)  # type: ignore[arg-type]


def _truncate_voxels(voxels: Voxels, max_voxels: int) -> Voxels:
    """Each cloud's first `max_voxels` voxels. The others' points count as past `max_voxels`."""
    features, coordinates, sizes, count, dropped = map(to_torch, voxels.arrays().values())
    config = evaluate_constant(_limit_config, voxels.config.json, max_voxels)
    if config.layout == "padded":
        excess = sizes[:, max_voxels:].sum(1)
        arrays = [array[:, :max_voxels] for array in (features, coordinates, sizes)]
    else:
        cloud, first_voxels = coordinates[:, 0].long(), count.cumsum(0) - count
        rank = torch.arange(sizes.shape[0], device=sizes.device) - first_voxels[cloud]
        is_kept = rank < max_voxels
        excess = torch.zeros_like(count).scatter_add(0, cloud, (sizes * ~is_kept).to(count.dtype))
        is_row_kept = is_kept.repeat_interleave(sizes) if config.layout == "flat" else is_kept
        arrays = [features[is_row_kept], coordinates[is_kept], sizes[is_kept]]
    dropped = dropped + nn.functional.pad(excess[:, None], (2, 1)).to(dropped.dtype)
    return Voxels(arrays[0], arrays[1], arrays[2], count.clamp(max=max_voxels), dropped, config)


def _limit_config(text: str, max_voxels: int) -> VoxelConfig:
    return VoxelConfig.from_dict(json.loads(text) | {"max_voxels": max_voxels})
