"""Drop-in replacements for the pillar networks of mmdet3d and CenterPoint."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from gpu_prep.compat.grids import make_raw_config
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.nn import pillar_net
from gpu_prep.nn.norms import NaiveSyncBatchNorm1d
from gpu_prep.ops.encode import derive_result_config

_NORMS = {"BN1d": nn.BatchNorm1d, "SyncBN": nn.SyncBatchNorm, "naiveSyncBN1d": NaiveSyncBatchNorm1d}
_DEFAULT_NORM = {"type": "BN1d", "eps": 1e-3, "momentum": 0.01}
_KITTI_RANGE = 0, -40, -3, 70.4, 40, 1


def check_supported(**options: tuple[Any, Any]) -> None:
    """Each option is its value and the only supported value."""
    for name, (value, supported) in options.items():
        if value != supported:
            raise ValueError(f"{name}={value!r} is not supported; only {supported!r} is")


def _create_norm(settings: Mapping[str, Any] | None, channels: int) -> nn.Module:
    options = dict(_DEFAULT_NORM if settings is None else settings)
    norm_type, requires_grad = options.pop("type", None), options.pop("requires_grad", True)
    if norm_type not in _NORMS:
        raise ValueError(f"norm_cfg's type must be one of {', '.join(_NORMS)}, got {norm_type!r}")
    return _NORMS[norm_type](channels, **options).requires_grad_(requires_grad)


class VoxelNet(nn.Module):
    """A network on raw, padded voxels. Like the originals, it uses only the range's low corner."""

    def __init__(
        self, columns: int, voxel_size: Any, point_cloud_range: Any, encoding: str
    ) -> None:
        super().__init__()
        size = checks.validate_floats("voxel_size", voxel_size, 3, positive=True)
        lo = checks.validate_floats("point_cloud_range", point_cloud_range, 6)[:3]
        self._grid = size, (*lo, *(low + step for low, step in zip(lo, size, strict=True))), columns
        self._encoding = encoding

    def _get_config(self, slots: int = 1) -> VoxelConfig:
        return make_raw_config(*self._grid, 1, slots, self._encoding)

    def _encode(
        self,
        layers: nn.ModuleList,
        voxels: Tensor,
        sizes: Tensor,
        coordinates: Tensor,
        virtual_column: int | None = None,
    ) -> Tensor:
        if voxels.ndim != 3 or coordinates.ndim != 2 or coordinates.shape[1] != 4:
            raise ValueError(
                "voxels must be [P,T,F] and their coordinates [P,4] (batch, z, y, x), "
                f"got {list(voxels.shape)} and {list(coordinates.shape)}"
            )
        config = derive_result_config(self._get_config(int(voxels.shape[1])), False)
        return pillar_net.encode_voxels(
            layers, voxels, sizes, coordinates, config, virtual_column=virtual_column
        )


def _select_encoding(with_cluster_center: bool, with_voxel_center: bool, decorated: str) -> str:
    if with_cluster_center != with_voxel_center:
        raise ValueError(
            f"with_cluster_center={with_cluster_center} and with_voxel_center={with_voxel_center} "
            "are supported only if they are equal"
        )
    return decorated if with_voxel_center else "raw"


class PillarFeatureNet(VoxelNet):
    """mmdet3d's. Unlike the original with `legacy=True`, it does not write to its input."""

    def __init__(
        self,
        in_channels: int = 4,
        feat_channels: Sequence[int] = (64,),
        with_distance: bool = False,
        with_cluster_center: bool = True,
        with_voxel_center: bool = True,
        voxel_size: Sequence[float] = (0.2, 0.2, 4),
        point_cloud_range: Sequence[float] = _KITTI_RANGE,
        norm_cfg: Mapping[str, object] | None = None,
        mode: str = "max",
        legacy: bool = True,
    ) -> None:
        check_supported(with_distance=(with_distance, False), mode=(mode, "max"))
        decorated = "decorate-legacy" if legacy else "decorate"
        encoding = _select_encoding(with_cluster_center, with_voxel_center, decorated)
        super().__init__(in_channels, voxel_size, point_cloud_range, encoding)
        self.in_channels, self.point_cloud_range = self._get_config().channels, point_cloud_range
        norm = functools.partial(_create_norm, norm_cfg)
        self.pfn_layers = pillar_net.create_layers(
            self.in_channels, feat_channels, norm, norm_first=True
        )

    def forward(
        self, features: Tensor, num_points: Tensor, coors: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        """[P,C], from voxels [P,T,F], their numbers of points [P] and their coordinates [P,4]."""
        return self._encode(self.pfn_layers, features, num_points, coors)


class HardVFE(VoxelNet):
    """mmdet3d's, without a fusion layer."""

    def __init__(
        self,
        in_channels: int = 4,
        feat_channels: Sequence[int] = (),
        with_distance: bool = False,
        with_cluster_center: bool = False,
        with_voxel_center: bool = False,
        voxel_size: Sequence[float] = (0.2, 0.2, 4),
        point_cloud_range: Sequence[float] = _KITTI_RANGE,
        norm_cfg: Mapping[str, object] | None = None,
        mode: str = "max",
        fusion_layer: Mapping[str, object] | None = None,
        return_point_feats: bool = False,
    ) -> None:
        check_supported(with_distance=(with_distance, False), mode=(mode, "max"))
        check_supported(
            fusion_layer=(fusion_layer, None), return_point_feats=(return_point_feats, False)
        )
        encoding = _select_encoding(with_cluster_center, with_voxel_center, "decorate")
        super().__init__(in_channels, voxel_size, point_cloud_range, encoding)
        self.in_channels, self.point_cloud_range = self._get_config().channels, point_cloud_range
        norm = functools.partial(_create_norm, norm_cfg)
        self.vfe_layers = pillar_net.create_layers(
            self.in_channels, feat_channels, norm, norm_first=True, halve=False
        )

    def forward(
        self, features: Tensor, num_points: Tensor, coors: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        """As `PillarFeatureNet`'s. Image features are for a fusion layer, and so are not used."""
        return self._encode(self.vfe_layers, features, num_points, coors)


class CenterPointPillarFeatureNet(VoxelNet):
    """CenterPoint's `PillarFeatureNet`."""

    def __init__(
        self,
        num_input_features: int = 4,
        num_filters: Sequence[int] = (64,),
        with_distance: bool = False,
        voxel_size: Sequence[float] = (0.2, 0.2, 4),
        pc_range: Sequence[float] = _KITTI_RANGE,
        norm_cfg: Mapping[str, object] | None = None,
        virtual: bool = False,
    ) -> None:
        check_supported(with_distance=(with_distance, False))
        super().__init__(num_input_features, voxel_size, pc_range, "decorate-xy")
        if virtual:
            checks.validate_int("num_input_features with virtual=True", num_input_features, 5)
        self.name, self.num_input, self.virtual = "PillarFeatureNet", num_input_features, virtual
        norm = functools.partial(_create_norm, norm_cfg)
        self.pfn_layers = pillar_net.create_layers(self._get_config().channels, num_filters, norm)

    def forward(self, features: Tensor, num_voxels: Tensor, coors: Tensor) -> Tensor:
        """As mmdet3d's `PillarFeatureNet`'s."""
        virtual_column = self.num_input - 2 if self.virtual else None
        return self._encode(self.pfn_layers, features, num_voxels, coors, virtual_column)
