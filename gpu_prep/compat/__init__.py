"""Drop-in replacements, with the originals' signatures and results."""

from gpu_prep.compat.bevdet import bev_pool_v2
from gpu_prep.compat.bevdet_view import BevDetPool
from gpu_prep.compat.mmcv import DynamicScatter, Voxelization
from gpu_prep.compat.openpcdet import DynamicPillarVFE, PillarVFE
from gpu_prep.compat.pillar_nets import CenterPointPillarFeatureNet, HardVFE, PillarFeatureNet
from gpu_prep.compat.spconv import PointToVoxel
from gpu_prep.core import pickles

__all__ = [
    "BevDetPool",
    "CenterPointPillarFeatureNet",
    "DynamicPillarVFE",
    "DynamicScatter",
    "HardVFE",
    "PillarFeatureNet",
    "PillarVFE",
    "PointToVoxel",
    "Voxelization",
    "bev_pool_v2",
]

pickles.publish(__name__)
