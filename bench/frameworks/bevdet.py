"""BEVDet: its view transformer and its depth labels."""

import functools
import importlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpu_prep as gp
from bench.frameworks import cameras, copies, networks, stand_ins
from bench.frameworks.copies import Copy, print_agreement
from bench.peers import framework_steps
from testkit import agreement, workloads

IMAGE_SIZE = 256, 704
GRID = {"x": [-51.2, 51.2, 0.8], "y": [-40, 40, 0.8], "z": [-5, 3, 8], "depth": [1, 60, 1]}


def _pool_forward(depth: Tensor, feat: Tensor, out: Tensor, *ranks: Tensor) -> None:
    ranks_depth, ranks_feat, ranks_bev = ranks[:3]
    rows = feat.flatten(0, -2)[ranks_feat] * depth.flatten()[ranks_depth, None]
    out.flatten(0, -2).index_add_(0, ranks_bev, rows)


def _pool_backward(gradient: Tensor, grad_depth: Tensor, grad_feat: Tensor, *rest: Tensor) -> None:
    depth, feat, ranks_depth, ranks_feat, ranks_bev = rest[:5]
    rows = gradient.flatten(0, -2)[ranks_bev]
    grad_depth.flatten()[ranks_depth] = (rows * feat.flatten(0, -2)[ranks_feat]).sum(1)
    grad_feat.flatten(0, -2).index_add_(0, ranks_feat, rows * depth.flatten()[ranks_depth, None])


def install_stand_ins() -> None:
    stand_ins.install_modules(r"mmcv\._ext|IPython|mmdet3d\.ops\.locatt_ops")
    members = {"bev_pool_v2_forward": _pool_forward, "bev_pool_v2_backward": _pool_backward}
    stand_ins.install_modules(r"mmdet3d\..*(_cuda|_ext)", **members)
    import mmcv

    mmcv.__version__ = "1.7.0"  # it refuses later patch releases
    packages = "models", "models.necks", "datasets", "datasets.pipelines", "core"
    stand_ins.install_empty_packages(*(f"mmdet3d.{name}" for name in packages))
    importlib.import_module("mmdet3d.core.bbox")  # it and `points` import each other


def _get_transformer_class() -> Any:
    from mmdet3d.models.necks.view_transformer import LSSViewTransformer

    return LSSViewTransformer


def _create_inputs(batch_size: int) -> list[Tensor]:
    pose, intrinsics, image_augmentation, lidar = cameras.create_samples(batch_size, 0.5)[1]
    poses = pose, torch.zeros_like(pose)
    rest = (
        intrinsics[..., :3, :3],
        image_augmentation[..., :3, :3],
        image_augmentation[..., :3, 3],
        lidar,
    )
    return [
        cameras.create_features(batch_size, 6, 8, 16, 44),
        *(x.contiguous() for x in (*poses, *rest)),
    ]


def run_view_transform(
    state: Any, batch_size: int, grid: dict[str, Any], settings: dict[str, Any]
) -> Any:
    transformer = _get_transformer_class()(
        GRID | grid, IMAGE_SIZE, in_channels=8, out_channels=8, **settings
    )
    return networks.run_network(
        transformer, state, lambda: transformer(_create_inputs(batch_size))[0]
    )


@functools.cache
def _create_transformer() -> tuple[Any, list[Tensor]]:
    return _get_transformer_class()(
        GRID | {"y": GRID["x"]}, IMAGE_SIZE, in_channels=8, out_channels=80
    ), _create_inputs(1)


def run_step() -> None:
    transformer, arguments = _create_transformer()
    bev = transformer(arguments)[0]
    bev.backward(bev.detach())


def _encode_pose(name: str, matrix: np.ndarray) -> dict[str, Any]:
    from pyquaternion import Quaternion

    rotation = Quaternion(matrix=matrix[:3, :3], atol=1e-5).unit
    return {f"{name}_rotation": list(rotation), f"{name}_translation": list(matrix[:3, 3])}


@functools.cache
def _create_sample() -> dict[str, Any]:
    from mmdet3d.core.points import LiDARPoints

    pose, intrinsics, image_augmentation, _ = (
        matrices[1] for matrices in cameras.create_samples(2, 0)[1]
    )
    ego = gp.pose_matrix((0.8, 0, 0, 0.6), (4, -9, 0))
    lidar = gp.pose_matrix((0.6, 0, 0, -0.8), (0.9, 0, 1.8))
    camera_infos = [
        _encode_pose("sensor2ego", lidar @ matrices.numpy()) | _encode_pose("ego2global", ego)
        for matrices in pose
    ]
    images = torch.empty(6, 0, *IMAGE_SIZE), None, None, intrinsics[:, :3, :3]
    return {
        "points": LiDARPoints(workloads.load_cloud("centerpoint-nuscenes"), 5),
        "img_inputs": (*images, image_augmentation[:, :3, :3], image_augmentation[:, :3, 3], None),
        "cam_names": range(6),
        "curr": {"cams": camera_infos}
        | _encode_pose("lidar2ego", lidar)
        | _encode_pose("ego2global", ego),
    }


def compute_depth_labels(stride: int, use_peer: bool = False) -> np.ndarray:
    from mmdet3d.datasets.pipelines.loading import PointToMultiViewDepth

    if use_peer:
        pose, intrinsics, image_augmentation, _ = (
            matrices[1] for matrices in cameras.create_samples(2, 0)[1]
        )
        inputs = (
            _create_sample()["points"].tensor,
            framework_steps.compose_lidar_to_image(pose, intrinsics),
            image_augmentation,
        )
        return framework_steps.compute_bevdet_depth(*inputs, IMAGE_SIZE, stride, (1, 60)).numpy()
    return PointToMultiViewDepth(GRID, stride)(dict(_create_sample()))["gt_depth"].numpy()


def create_copies(path: Path) -> AbstractContextManager[list[Copy]]:
    return copies.create_copies("BEVDet", path, install_stand_ins)


def compare_changes(variants: list[Copy]) -> None:
    original, _, fastest = variants
    layered = {"z": [-5, 3, 2]}
    for batch_size, grid, settings in (
        (27, {}, {}),
        (2, layered, {}),
        (1, {}, {"accelerate": True}),
        (2, layered, {"collapse_z": False, "sid": True}),
    ):
        title = f"a batch of {batch_size} with {grid | settings}"
        networks.compare_networks(title, variants, run_view_transform, batch_size, grid, settings)
    for stride in (1, 16):
        expected, actual = (copy(compute_depth_labels, stride) for copy in (original, fastest))
        fraction = agreement.assert_mostly_close(
            original(compute_depth_labels, stride, True), expected, 0.9
        )
        print_agreement(f"depth labels, {stride=}, benchmark peer", fraction)
        # Where BEVDet's float32 sort key keeps a farther point, gpu-prep keeps the nearest.
        is_nearer = (actual > 0) & (actual < expected)
        fraction = agreement.assert_mostly_close(
            np.where(is_nearer, expected, actual), expected, 0.999
        )
        print_agreement(f"depth labels, {stride=}, {fastest.name}, equal or nearer", fraction)
        print_agreement("  of which equal", agreement.assert_mostly_close(actual, expected, 0.7))


def time_changes(variants: list[Copy], rounds: int) -> None:
    copies.print_timings(
        "the view transformer, forward and backward",
        copies.bind_entries(variants, run_step),
        rounds,
    )
    entries = copies.bind_entries(variants[::2], compute_depth_labels, 1)
    entries.insert(1, ("benchmark peer", variants[0], compute_depth_labels, (1, True)))
    copies.print_timings("depth labels", entries, rounds)
