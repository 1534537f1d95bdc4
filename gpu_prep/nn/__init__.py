"""gpu-prep inside PyTorch: modules, DataLoader pieces and a CUDA graph runner.

Importing it registers the ops under `torch.ops.gpu_prep`.
"""

from gpu_prep.core import pickles
from gpu_prep.nn.collate import PackedPoints, PointCollate, VoxelCollate
from gpu_prep.nn.encoder import PillarEncoder
from gpu_prep.nn.loader import VoxelLoader
from gpu_prep.nn.modules import BevPool, BevPoolPlan, FakeQuantize, PillarScatter, Voxelize
from gpu_prep.nn.runner import VoxelizeRunner
from gpu_prep.ops import torch_registry  # noqa: F401
from gpu_prep.ops.voxels import register_collate_fn

__all__ = [
    "BevPool",
    "BevPoolPlan",
    "FakeQuantize",
    "PackedPoints",
    "PillarEncoder",
    "PillarScatter",
    "PointCollate",
    "VoxelCollate",
    "VoxelLoader",
    "Voxelize",
    "VoxelizeRunner",
]

pickles.publish(__name__)
register_collate_fn()
