"""MIT BEVFusion: its depth-aware view transform, its voxelization, its pillars and its sweeps."""

import functools
import itertools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import gpu_prep as gp
from bench.frameworks import cameras, copies, networks, stand_ins, sweeps
from bench.frameworks.copies import Copy, print_agreement
from bench.peers import framework_steps
from gpu_prep.tools.timing.measure import make_byte_verifier
from testkit import agreement, workloads

IMAGE_SIZE, BOUNDS = (256, 704), ((-54, 54, 0.3), (-54, 54, 0.3), (-10, 10, 20), (1, 60, 0.5))
MAX_VOXELS = {"centerpoint-nuscenes": (30_000, 60_000), "voxelnet-nuscenes": (120_000, 160_000)}
# The base class passes an argument that `DepthLSSTransform` does not take.
REPAIR = """\
--- a/mmdet3d/models/vtransforms/depth_lss.py
+++ b/mmdet3d/models/vtransforms/depth_lss.py
@@ -81,3 +81,3 @@
     @force_fp32()
-    def get_cam_feats(self, x, d):
+    def get_cam_feats(self, x, d, _):
         B, N, C, fH, fW = x.shape
"""


def _pool_forward(
    rows: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *shape: Any
) -> Tensor:
    pooled, (x, y, z, b) = rows.new_zeros(*map(int, shape), rows.shape[1]), cells[starts].long().T
    pooled[b, z, x, y] = torch.segment_reduce(rows, "sum", lengths=lengths)
    return pooled


def _pool_backward(gradient: Tensor, cells: Tensor, *_: Any) -> Tensor:
    x, y, z, b = cells.long().T
    return gradient[b, z, x, y]


def install_stand_ins() -> None:
    def hard_voxelize(points: Tensor, *rest: Any) -> int:
        return stand_ins.fill_voxels(points, rest[:3], rest[3], rest[4])

    stand_ins.install_modules(r"mmcv\._ext|mmcv\.ops\.sparse_conv|flash_attn(\..*)?")
    members = {"bev_pool_forward": _pool_forward, "bev_pool_backward": _pool_backward}
    stand_ins.install_modules(r"mmdet3d\.ops\..*(_cuda|_ext)", **members)
    stand_ins.install_modules(r"mmdet3d\.ops\.voxel\.voxel_layer", hard_voxelize=hard_voxelize)


def _create_transform(in_channels: int, out_channels: int, downsample: int) -> Any:
    from mmdet3d.models.vtransforms import DepthLSSTransform

    transform = DepthLSSTransform(
        in_channels, out_channels, IMAGE_SIZE, (32, 88), *BOUNDS, downsample
    )
    transform.height_expand = transform.add_depth_features = False
    return transform


def _call_transform(transform: Any, images: Tensor, points: int | None = None) -> Tensor:
    clouds, (pose, intrinsics, image_augmentation, lidar) = cameras.create_samples(len(images), 0.5)
    lidar_to_image = framework_steps.compose_lidar_to_image(pose, intrinsics)
    clouds = [cloud[:points].clone() for cloud in clouds]  # the original writes to them
    unused = None, pose, lidar, None
    return transform(
        images, clouds, *unused, lidar_to_image, intrinsics, pose, image_augmentation, lidar, None
    )


def run_view_transform(state: Any) -> Any:
    """With few points, so that none rounds into the next pixel and changes the convolutions."""
    transform, images = _create_transform(8, 8, 2), cameras.create_features(2, 6, 8, 32, 88)
    return networks.run_network(transform, state, lambda: _call_transform(transform, images, 1000))


class _ConstantLayer(nn.Module):
    """Replaces a convolution: it records its input, and returns `output`."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output

    def forward(self, input: Tensor) -> Tensor:
        self.input = input
        return self.output


@functools.cache
def _create_stubbed_transform() -> tuple[Any, Tensor]:
    transform, empty_features = _create_transform(1, 80, 1), torch.empty(6, 0, 32, 88)
    transform.dtransform = _ConstantLayer(empty_features)
    transform.depthnet = _ConstantLayer(
        cameras.create_features(6, 118 + 80, 32, 88).requires_grad_()
    )
    return transform, empty_features[None]


def run_without_convolutions(use_peer: bool = False) -> list[np.ndarray]:
    """The depth image, the pooled grid and the gradient: the job that `bench.cpu` times."""
    transform, images = _create_stubbed_transform()
    logits = transform.depthnet.output
    if use_peer:
        (cloud,), batch = cameras.create_samples(1, 0.5)
        pose, intrinsics, image_augmentation, lidar = matrices = [matrices[0] for matrices in batch]
        lidar_to_image = framework_steps.compose_lidar_to_image(pose, intrinsics)
        image = framework_steps.compute_bevfusion_depth(
            cloud, lidar_to_image, image_augmentation, lidar, IMAGE_SIZE
        )
        pool = framework_steps.pool_as_bevfusion(workloads.load_view(True), "cpu")
        bev = pool(logits[:, :118].softmax(1), logits[:, 118:], *matrices)
    else:
        bev = _call_transform(transform, images)
        image = transform.dtransform.input[:, 0]
    return [x.detach().numpy() for x in (image, bev, *torch.autograd.grad(bev, logits, bev))]


def _create_model(preset: str) -> Any:
    from mmdet3d.models.fusion_models import BEVFusion

    config = gp.load_config(preset)
    grid = {"voxel_size": config.voxel_size, "point_cloud_range": config.point_cloud_range}
    norm = {"type": "BN1d", "eps": 1e-3, "momentum": 0.01}
    network = {"in_channels": 5, "feat_channels": [64, 64], "with_distance": False}
    lidar = {
        "voxelize": grid
        | {"max_num_points": config.max_points_per_voxel, "max_voxels": MAX_VOXELS[preset]},
        "voxelize_reduce": preset == "voxelnet-nuscenes",
        "backbone": {
            "type": "PointPillarsEncoder",
            "pts_voxel_encoder": {"type": "PillarFeatureNet", "norm_cfg": norm, **network, **grid},
            "pts_middle_encoder": {"type": "PointPillarsScatter"},
        },
    }
    decoder = {"backbone": {"type": "SECOND"}, "neck": {"type": "SECONDFPN"}}
    return BEVFusion({"lidar": lidar}, None, decoder, {})


def compute_voxels(preset: str, training: bool) -> list[np.ndarray]:
    actual = (
        _create_model(preset).train(training).voxelize(cameras.create_samples(2, 0.5)[0], "lidar")
    )
    return [tensor.numpy() for tensor in actual]


def compute_canvas(state: Any) -> Any:
    model, clouds = (
        _create_model("centerpoint-nuscenes"),
        [c[:9000] for c in cameras.create_samples(2, 0.5)[0]],
    )
    return networks.run_network(
        model.encoders, state, lambda: model.extract_features(clouds, "lidar")
    )


def merge_sweeps(remove_close: bool) -> tuple[np.ndarray, np.ndarray]:
    """BEVFusion's merged cloud, and gpu-prep's with the setting from the manual."""
    from mmdet3d.datasets.pipelines import LoadPointsFromFile, LoadPointsFromMultiSweeps

    written = sweeps.create_sweeps()
    for index, sweep in enumerate(written):
        sweep.points.tofile(f"{index}.bin")
    earlier = [
        {"data_path": f"{index}.bin", "timestamp": -1e6 * sweep.lag}
        | {"sensor2lidar_rotation": sweep.pose[:3, :3]}
        | {"sensor2lidar_translation": sweep.pose[:3, 3]}
        for index, sweep in enumerate(written[1:], 1)
    ]
    loaded = LoadPointsFromFile("LIDAR", 5, 5)({"lidar_path": "0.bin"})
    merge = LoadPointsFromMultiSweeps(9, 5, 5, remove_close=remove_close)
    expected = merge(loaded | {"sweeps": earlier, "timestamp": 0})["points"].tensor.numpy()
    clouds = [s.points[:, :4] for s in written]
    setting: dict[str, Any] = {"keep_key_ego": True} if remove_close else {"ego_radius": 0}
    poses, times = [s.pose for s in written], [-s.lag for s in written]
    return expected, gp.merge_sweeps(clouds, poses, times, **setting)


def create_copies(path: Path) -> AbstractContextManager[list[Copy]]:
    return copies.create_copies("MIT BEVFusion", path, install_stand_ins, [REPAIR])


def _bind_stubbed_entries(variants: list[Copy]) -> list[copies.Entry]:
    entries = copies.bind_entries(variants[::2], run_without_convolutions)
    entries.insert(1, ("benchmark peer", variants[0], run_without_convolutions, (True,)))
    return entries


def compare_changes(variants: list[Copy]) -> None:
    original, smallest, _ = variants
    for preset, training in itertools.product(MAX_VOXELS, (True, False)):
        expected, actual = (copy(compute_voxels, preset, training) for copy in variants[:2])
        make_byte_verifier(expected[1:])(actual[1:])
        fraction = agreement.assert_mostly_close(actual[0], expected[0], 0.9999)
        print_agreement(f"the voxels of {preset}, {training=}, {smallest.name}", fraction)
    for remove_close in (True, False):
        expected, actual = original(merge_sweeps, remove_close)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        print_agreement(f"merged sweeps, {remove_close=}")
    networks.compare_networks("the pillar canvas", variants, compute_canvas)
    networks.compare_networks("the view transform", variants[::2], run_view_transform)
    expected = original(run_without_convolutions)
    for name, copy, function, arguments in _bind_stubbed_entries(variants)[1:]:
        pairs = zip(copy(function, *arguments), expected, strict=True)
        fraction = min(agreement.assert_mostly_close(*pair) for pair in pairs)
        print_agreement(f"the depth image, the pool and its gradient, {name}", fraction)


def time_changes(variants: list[Copy], rounds: int) -> None:
    copies.print_timings(
        "the view transform without convolutions", _bind_stubbed_entries(variants), rounds
    )
