"""Two whole jobs against the frameworks' way: a training loader, and BEVFusion's view transform."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import gpu_prep as gp
from bench.implementations import ImplementationList, Target
from bench.peers import framework_steps, libraries, plain_torch
from bench.peers.framework_steps import OPENPCDET_MARGIN, Draw
from bench.sample_cases import SIZE, make_fraction_verifier
from gpu_prep.tools.timing.measure import (
    Case,
    Implementation,
    count_result_bytes,
    make_byte_verifier,
)
from testkit import agreement, scenes, workloads

PRESET, SAMPLES, BATCH = "centerpoint-nuscenes", 16, 4


class Scenes(Dataset):
    """Clouds in memory, each with 40 objects chosen to paste, and 80 boxes as its labels."""

    def __init__(self, target: Target) -> None:
        cloud = workloads.load_cloud(PRESET)[: None if target.full_size else 100]
        self.config = gp.load_config(PRESET, **{} if target.full_size else {"max_voxels": 200})
        x, y, _, far_x, far_y, _ = self.config.point_cloud_range
        self.limits = x, y, -math.inf, far_x, far_y, math.inf
        self.scenes = []
        for index in range(SAMPLES if target.full_size else 1):
            boxes = scenes.simulate_boxes(cloud, 80, index)
            paste = scenes.simulate_objects(boxes[40:], 5, len(cloud) // 900 + 1, index)
            draw = Draw(index % 2 == 1, index % 4 > 1, 0.04 * index - 0.3, 0.95 + index / 160)
            self.scenes.append((cloud.copy(), boxes, paste, draw))

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        cloud, boxes, paste, draw = self.scenes[index]
        matrix = draw.matrix()
        augmentation = gp.Augmentation(
            matrix, boxes[40:], paste, OPENPCDET_MARGIN, self.limits, index
        )
        return {
            "points": cloud,
            "augmentation": augmentation,
            "gt_boxes": gp.augment_boxes(boxes, matrix),
        }


class OpenPcdetScenes(Dataset):
    """The same samples, made as OpenPCDet makes them."""

    def __init__(self, source: Scenes, lean: bool, spconv: bool) -> None:
        self.source, self.lean, self.spconv = source, lean, spconv

    @functools.cached_property
    def voxelize(self) -> Callable[..., Any]:
        build = libraries.make_spconv_voxelizer if self.spconv else plain_torch.make_sort_voxelizer
        return build(self.source.config, "cpu")

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        cloud, boxes, paste, draw = self.source.scenes[index]
        points = framework_steps.augment(
            cloud, boxes[40:], paste, draw, self.source.limits, self.lean
        )
        voxels = (part.numpy() for part in self.voxelize(torch.from_numpy(points)))
        sample = dict(zip(("voxels", "voxel_coords", "voxel_num_points"), voxels, strict=True))
        return sample | {"points": points, "gt_boxes": framework_steps.move_boxes(boxes, draw)}


def build_loader_job(target: Target, name: str, workers: int) -> Case:
    """An epoch with persistent workers, up to voxels and labels on the target's device."""
    dataset, on_gpu = Scenes(target), target.device != "cpu"
    config, spconv = dataset.config, importlib.util.find_spec("spconv") is not None
    options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
    options |= {"batch_size": BATCH, "pin_memory": on_gpu}
    expected = gp.VoxelCollate(config, stacked=["gt_boxes"])(
        [dataset[i] for i in range(len(dataset))[-BATCH:]]
    )

    def make_epoch(loader: Any, finish: Callable[[Any], Any]) -> Callable[[int], Any]:
        return lambda _: functools.reduce(lambda _, batch: finish(batch), loader, None)

    def upload(batch: dict[str, Any]) -> dict[str, Any]:
        return {
            k: torch.as_tensor(v).to(target.device, non_blocking=True) for k, v in batch.items()
        }

    def verify(batch: dict[str, Any]) -> None:
        agreement.assert_same_boxes(batch["gt_boxes"], expected["gt_boxes"])
        actual = [batch[key] for key in ("voxels", "voxel_coords", "voxel_num_points")]
        agreement.assert_same_voxels(actual, list(expected["points"].arrays().values())[:3])

    loader: Any = DataLoader(
        dataset, collate_fn=gp.VoxelCollate(config, stacked=["gt_boxes"]), **options
    )
    if target.backend != "cpu":
        packed = DataLoader(dataset, collate_fn=gp.PointCollate(stacked=["gt_boxes"]), **options)
        loader = gp.VoxelLoader(packed, config, target.device, target.backend)
    contenders = [
        Implementation(
            "gpu-prep", make_epoch(loader, dict), make_byte_verifier(expected), target.device
        )
    ]
    for label, lean in (("OpenPCDet's way", False), ("the same, made lean", True)):
        collate = functools.partial(framework_steps.collate, lean=lean)
        peer_loader = DataLoader(
            OpenPcdetScenes(dataset, lean, spconv), collate_fn=collate, **options
        )
        label += "" if spconv else ", with torch's sort for spconv"
        contenders.append(
            Implementation(label, make_epoch(peer_loader, upload), verify, target.device)
        )
    byte_count = count_result_bytes([scene[:3] for scene in dataset.scenes]) + count_result_bytes(
        expected
    ) * len(loader)
    return Case(name, contenders, byte_count)


def build_view_job(target: Target, name: str) -> Case:
    """One sample: the depth image, the plan, the pool, and the gradients of its two inputs."""
    view, size = workloads.load_view(target.full_size), SIZE if target.full_size else (8, 8)
    cameras, channels = (6, 80) if target.full_size else (1, 2)
    matrices = [*(matrix[:cameras] for matrix in workloads.load_calibration()[:3]), Draw().matrix()]
    cloud = workloads.load_cloud(PRESET)[: None if target.full_size else 100]
    inputs = workloads.make_pool_inputs(workloads.build_plan(matrices, view), "float32", channels)
    inputs = [np.moveaxis(array, 3, 1).copy() for array in inputs]

    def compute_with_gradients(pool: Callable[..., Any], *tensors: Any) -> list[Any]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        bev = pool(*leaves)
        return [bev.detach(), *torch.autograd.grad(bev, leaves, bev.detach())]

    def op(backend: str, points: Any, depth: Any, context: Any, *arrays: Any) -> Any:
        pose, intrinsics, image_transform, lidar = arrays
        image = gp.depth_maps(
            points, pose, intrinsics, image_transform, lidar, size, backend=backend, check=False
        )
        plan = workloads.build_plan(arrays, view, backend=backend, check=False)
        pool = functools.partial(gp.bev_pool, plan=plan, axes="chw", backend=backend)
        return [image, *compute_with_gradients(pool, depth, context)]

    implementations = ImplementationList(
        target, op, [gp.augment(cloud, matrices[3], seed=0), *inputs, *matrices]
    )
    pose, intrinsics = (torch.from_numpy(matrix).to(target.device) for matrix in matrices[:2])
    to_image = framework_steps.compose_lidar_to_image(pose, intrinsics)
    peer_pool = framework_steps.pool_as_bevfusion(view, target.device)

    def peer(points: Any, depth: Any, context: Any, *arrays: Any) -> Any:
        image = framework_steps.compute_bevfusion_depth(
            points, to_image, arrays[2], arrays[3], size
        )
        return [
            image,
            *compute_with_gradients(lambda d, c: peer_pool(d, c, *arrays), depth, context),
        ]

    def verify(actual: Any) -> None:  # on a GPU, its image keeps any one of a pixel's points
        make_fraction_verifier(
            implementations.expected[0], 1e-3, 0.999 if target.device == "cpu" else 0.7
        )(actual[0])
        for array, expected in zip(actual[1:], implementations.expected[1:], strict=True):
            agreement.assert_mostly_close(array, expected)

    implementations.add_peer("BEVFusion's way", lambda: peer, verify)
    return implementations.build_case(name)


def list_jobs(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    name = "view transform job, forward and backward"
    yield name, functools.partial(build_view_job, target, name)
    for workers in (2, 0):
        name = f"loader job, {workers} workers, pasting and augmenting"
        yield name, functools.partial(build_loader_job, target, name, workers)
