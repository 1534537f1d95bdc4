"""The steps around a LiDAR or BEV network, with the same bytes on CPU and GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from gpu_prep import a65, ev74
from gpu_prep.bev_plan.plan import BevPlan
from gpu_prep.config.bev_view import BevView
from gpu_prep.config.loading import load_config, presets
from gpu_prep.config.quantization import Quantization
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import pickles, process
from gpu_prep.core.memory import release_memory
from gpu_prep.core.quantized import Quantized
from gpu_prep.core.threads import get_num_threads, set_num_threads
from gpu_prep.ops.anchor_matching import match_anchors
from gpu_prep.ops.anchors import Anchors, generate_anchors
from gpu_prep.ops.augment import Augmentation, augment, random_matrix
from gpu_prep.ops.bev_plan import bev_pool_plan
from gpu_prep.ops.bev_pool import bev_pool
from gpu_prep.ops.box_coding import (
    Detections,
    decode_box_residuals,
    decode_center_boxes,
    encode_box_residuals,
)
from gpu_prep.ops.box_conversion import convert_boxes
from gpu_prep.ops.box_iou import compute_box_iou
from gpu_prep.ops.boxes import augment_boxes, points_in_boxes
from gpu_prep.ops.center_targets import CenterTargets, build_center_targets
from gpu_prep.ops.depth import depth_maps
from gpu_prep.ops.device_formats import device_bytes, tiled_canvas_format, untile_canvas
from gpu_prep.ops.dynamic import DynamicVoxels, dynamic_voxelize, reduce_voxels
from gpu_prep.ops.encode import encode_canvas, encode_pillars
from gpu_prep.ops.nms import apply_nms
from gpu_prep.ops.plan_cache import PlanCache
from gpu_prep.ops.quantize import dequantize, quantize
from gpu_prep.ops.scatter import pillar_scatter
from gpu_prep.ops.sweeps import merge_sweeps, pose_matrix
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.ops.voxels import Voxels

if TYPE_CHECKING:
    from gpu_prep import compat, nn
    from gpu_prep.dataset import PreparedDataset
    from gpu_prep.io import read_frames, read_points
    from gpu_prep.nn import PointCollate, VoxelCollate, VoxelLoader

# Imported on first use, to keep torch and the file libraries out of `import gpu_prep`.
_LAZY = {
    "PointCollate": "nn",
    "PreparedDataset": "dataset",
    "VoxelCollate": "nn",
    "VoxelLoader": "nn",
    "read_frames": "io",
    "read_points": "io",
}


def __getattr__(name: str) -> Any:
    if name not in (*_LAZY, "compat", "nn"):
        raise AttributeError(f"module 'gpu_prep' has no attribute {name!r}")
    with process.guard_initialization():
        module = importlib.import_module(f"gpu_prep.{_LAZY.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _LAZY else module
    return globals()[name]


__all__ = [
    "Anchors",
    "Augmentation",
    "BevPlan",
    "BevView",
    "CenterTargets",
    "Detections",
    "DynamicVoxels",
    "PlanCache",
    "PointCollate",
    "PreparedDataset",
    "Quantization",
    "Quantized",
    "VoxelCollate",
    "VoxelConfig",
    "VoxelLoader",
    "Voxels",
    "a65",
    "apply_nms",
    "augment",
    "augment_boxes",
    "bev_pool",
    "bev_pool_plan",
    "build_center_targets",
    "compat",
    "compute_box_iou",
    "convert_boxes",
    "decode_box_residuals",
    "decode_center_boxes",
    "depth_maps",
    "dequantize",
    "device_bytes",
    "dynamic_voxelize",
    "encode_box_residuals",
    "encode_canvas",
    "encode_pillars",
    "ev74",
    "generate_anchors",
    "get_num_threads",
    "load_config",
    "match_anchors",
    "merge_sweeps",
    "nn",
    "pillar_scatter",
    "points_in_boxes",
    "pose_matrix",
    "presets",
    "quantize",
    "random_matrix",
    "read_frames",
    "read_points",
    "reduce_voxels",
    "release_memory",
    "set_num_threads",
    "tiled_canvas_format",
    "untile_canvas",
    "voxelize",
]


pickles.publish(__name__)
pickles.alias_released_modules()
