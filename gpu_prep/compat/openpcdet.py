"""Drop-in replacements for OpenPCDet's pillar networks."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from gpu_prep.compat.grids import make_raw_config
from gpu_prep.compat.pillar_nets import VoxelNet, check_supported
from gpu_prep.compat.pillar_samples import group_samples
from gpu_prep.core import checks
from gpu_prep.nn import pillar_net
from gpu_prep.ops.encode import derive_result_config
from gpu_prep.ops.pillar_rows import PillarRows


def _create_layers(model_cfg: Any, inputs: int) -> nn.ModuleList:
    check_supported(
        WITH_DISTANCE=(model_cfg.WITH_DISTANCE, False),
        USE_ABSLOTE_XYZ=(model_cfg.USE_ABSLOTE_XYZ, True),
    )
    norm = pillar_net.create_default_norm if model_cfg.USE_NORM else None
    return pillar_net.create_layers(inputs, model_cfg.NUM_FILTERS, norm)


class PillarVFE(VoxelNet):
    """OpenPCDet's. It adds `pillar_features` to the `batch_dict`."""

    def __init__(
        self,
        model_cfg: object,
        num_point_features: int,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        **kwargs: object,
    ) -> None:
        super().__init__(num_point_features, voxel_size, point_cloud_range, "decorate")
        self.model_cfg, self.pfn_layers = (
            model_cfg,
            _create_layers(model_cfg, self._get_config().channels),
        )

    def get_output_feature_dim(self) -> int:
        """The channels of `pillar_features`."""
        return self.pfn_layers[-1].linear.out_features  # type: ignore[union-attr,return-value]

    def forward(self, batch_dict: dict[str, Any], **kwargs: object) -> dict[str, Any]:
        """Reads `voxels`, `voxel_num_points` and `voxel_coords`, which may all be floats."""
        voxels = (batch_dict[key] for key in ("voxels", "voxel_num_points", "voxel_coords"))
        batch_dict["pillar_features"] = self._encode(self.pfn_layers, *voxels)
        return batch_dict


class DynamicPillarVFE(nn.Module):
    """OpenPCDet's `DynPillarVFE`. Its pillars are sorted by sample, then x, then y."""

    def __init__(
        self,
        model_cfg: object,
        num_point_features: int,
        voxel_size: Sequence[float],
        grid_size: Sequence[int],
        point_cloud_range: Sequence[float],
        **kwargs: object,
    ) -> None:
        super().__init__()
        size = checks.validate_floats("voxel_size", voxel_size, 3, positive=True)
        extent = checks.validate_floats("point_cloud_range", point_cloud_range, 6)
        config = make_raw_config(size, (*extent[:5], extent[2] + size[2]), num_point_features)
        if checks.validate_sequence("grid_size", grid_size, 3)[:2] != config.grid[:2]:
            raise ValueError(
                f"grid_size must begin {config.grid[:2]}, from the range and voxel_size; "
                f"got {grid_size}"
            )
        self.config = config.replace(bounds="xy", encoding="decorate")
        self.model_cfg, self.pfn_layers = model_cfg, _create_layers(model_cfg, self.config.channels)

    get_output_feature_dim = PillarVFE.get_output_feature_dim

    def forward(self, batch_dict: dict[str, Any], **kwargs: object) -> dict[str, Any]:
        """Reads `points`, [N, 1+F] with the sample first. Adds the features and `voxel_coords`."""
        points = batch_dict["points"]
        pillar_net.check_no_gradient("points", points)
        *arrays, coordinates, order = group_samples(None, points=points, config=self.config)
        config = derive_result_config(self.config, True)
        features = pillar_net.encode_rows(self.pfn_layers, PillarRows(*arrays), config, 0, None)
        features = features.index_select(0, order)
        batch_dict["voxel_features"] = batch_dict["pillar_features"] = features
        batch_dict["voxel_coords"] = coordinates
        return batch_dict
