"""The fast paths from points to the BEV canvas: voxelization, the encoders and the scatters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import gpu_prep as gp
from gpu_prep import compat
from gpu_prep.compat.grids import make_raw_config
from gpu_prep.nn.norms import NaiveSyncBatchNorm1d
from gpu_prep.nn.pillar_net import has_hooks, read_layers
from gpu_prep.plugins import fast_paths, model_steps

_LAYER_TYPES = "PFNLayer", "VFELayer"
_NAIVE_SYNC_NORM = "mmdet3d.models.layers.norm", "NaiveSyncBatchNorm1d"


def select_voxelizer(preprocessor: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    fast_paths.require_settings(
        voxel=(bool(preprocessor.voxel), True), voxel_type=(preprocessor.voxel_type, "hard")
    )
    return _voxelize_batch


def _voxelize_batch(
    original: Callable[..., Any], preprocessor: Any, points: Sequence[Tensor], data_samples: Any
) -> dict[str, Tensor]:
    layer = preprocessor.voxel_layer
    limits = layer.max_voxels[0 if layer.training else 1], layer.max_num_points
    if min(limits) < 1 or any(cloud.dtype != torch.float32 for cloud in points):
        return original(preprocessor, points, data_samples)
    config = make_raw_config(layer.voxel_size, layer.point_cloud_range, points[0].shape[1], *limits)
    return gp.voxelize([cloud.detach() for cloud in points], config).to_mmdet3d()


class _Encoder:
    """Runs a drop-in on the framework module's own weights, so its state dict is unchanged."""

    def __init__(
        self, drop_in: type[nn.Module], layers_name: str, module: Any, arguments: Mapping[str, Any]
    ) -> None:
        for layer in getattr(module, layers_name):
            if _adapt_norm(layer.norm) is None:
                raise ValueError(f"the norm {type(layer.norm).__name__} has no fast path")
        named = {key: value for key, value in arguments.items() if key not in ("self", "norm_cfg")}
        with torch.device("meta"):  # its own layers must not consume random numbers
            self.drop_in, self.layers_name = drop_in(**named), layers_name

    def __call__(
        self,
        original: Callable[..., Tensor],
        module: Any,
        features: Tensor,
        num_points: Tensor,
        coors: Tensor,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        is_supported = features.dtype == torch.float32 and not features.requires_grad
        if not (is_supported and self._bind(module, features)):
            return original(module, features, num_points, coors, *args, **kwargs)
        return self.drop_in.forward(features, num_points, coors)

    def _bind(self, module: Any, features: Tensor) -> bool:
        """Share the module's current submodules, since MMEngine converts norms after building."""
        sources, targets = (getattr(owner, self.layers_name) for owner in (module, self.drop_in))
        norms = [_adapt_norm(source.norm) for source in sources]
        is_known = all(type(s).__name__ in _LAYER_TYPES and not has_hooks(s) for s in sources)
        if len(sources) != len(targets) or None in norms or not is_known:
            return False
        for source, target, norm in zip(sources, targets, norms, strict=True):
            target.linear, target.norm = source.linear, norm
        return read_layers(targets, features) is not None


def _adapt_norm(norm: nn.Module) -> nn.Module | None:
    """`norm` as a type that the drop-ins know, with the same state. None if there is none."""
    if (type(norm).__module__, type(norm).__name__) == _NAIVE_SYNC_NORM:
        adapter = object.__new__(NaiveSyncBatchNorm1d)
        object.__setattr__(adapter, "__dict__", vars(norm))
        return adapter
    return norm if type(norm) in (nn.BatchNorm1d, nn.SyncBatchNorm) else None


def create_pillar_feature_net(module: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    return _Encoder(compat.PillarFeatureNet, "pfn_layers", module, arguments)


def create_hard_vfe(module: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    return _Encoder(compat.HardVFE, "vfe_layers", module, arguments)


def reduce_points(
    original: Callable[..., Any], module: Any, points: Tensor, coors: Tensor
) -> tuple[Tensor, Tensor]:
    """`DynamicScatter.forward`, with one call for the whole batch."""
    drop_in: Any = compat.DynamicScatter
    return drop_in.forward(module, points, coors)


def scatter_pillars(
    original: Callable[..., Tensor],
    module: Any,
    voxel_features: Tensor,
    coors: Tensor,
    batch_size: int | Tensor | None = None,
) -> Tensor:
    """`PointPillarsScatter.forward`."""
    canvas = None
    if batch_size is not None and not torch.jit.is_tracing():
        shape = int(batch_size), int(module.ny), int(module.nx)
        canvas = model_steps.scatter_pillars(voxel_features, coors, *shape)
    return original(module, voxel_features, coors, batch_size) if canvas is None else canvas
