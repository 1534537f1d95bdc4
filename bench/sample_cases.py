"""Boxes, augmentation and depth maps, against the frameworks' steps; and then the drop-ins."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from bench import compat_cases
from bench.implementations import ImplementationList, Target
from bench.peers import framework_steps
from bench.peers.framework_steps import OPENPCDET_MARGIN, Draw
from gpu_prep.core.arrays import to_numpy
from gpu_prep.tools.timing.measure import Case
from testkit import scenes, workloads

SIZE, DEPTHS = (256, 704), (1, 60)


def _load_cloud(target: Target, preset: str, points: int | None = None) -> np.ndarray:
    return workloads.load_cloud(preset)[: points if target.full_size else 100]


def make_fraction_verifier(
    expected: Any, tolerance: float = 0, fraction: float = 0.999
) -> Callable[[Any], None]:
    """Return a check for a peer that rounds differently, so a few points cross a boundary."""
    reference = to_numpy(expected)

    def verify(actual: Any) -> None:
        mismatches = np.count_nonzero(np.abs(to_numpy(actual) - reference) > tolerance)
        if mismatches > (1 - fraction) * np.count_nonzero(reference):
            raise AssertionError(f"{mismatches} of its values differ from the CPU reference")

    return verify


def build_boxes_case(target: Target, name: str, count: int, order: str) -> Case:
    cloud = workloads.reorder_points(_load_cloud(target, "centerpoint-nuscenes"), order)

    def op(backend: str, points: Any, boxes: Any) -> Any:
        return gp.points_in_boxes(points, boxes, OPENPCDET_MARGIN, backend=backend)

    implementations = ImplementationList(target, op, [cloud, scenes.simulate_boxes(cloud, count)])
    if target.backend == "cpu":
        verify = make_fraction_verifier((implementations.expected >= 0).int())
        implementations.add_peer(
            "every box",
            lambda: (
                lambda points, boxes: framework_steps.compute_box_masks(
                    points.numpy(), boxes.numpy()
                )
            ),
            lambda flags: verify(flags.amax(0)),
        )
    return implementations.build_case(name)


def build_masks_case(target: Target, name: str) -> Case:
    cloud = _load_cloud(target, "centerpoint-nuscenes")

    def op(backend: str, points: Any, boxes: Any) -> Any:
        return gp.points_in_boxes(points, boxes, OPENPCDET_MARGIN, backend=backend, all_boxes=True)

    implementations = ImplementationList(target, op, [cloud, scenes.simulate_boxes(cloud)])
    if target.backend == "cpu":
        implementations.add_peer(
            "every box",
            lambda: (
                lambda points, boxes: framework_steps.compute_box_masks(
                    points.numpy(), boxes.numpy()
                )
            ),
            make_fraction_verifier(implementations.expected.int()),
        )
    return implementations.build_case(name)


def build_labels_case(target: Target, name: str) -> Case:
    boxes, draw = scenes.simulate_boxes(_load_cloud(target, "centerpoint-nuscenes"), 80), Draw()
    implementations = ImplementationList(
        target,
        lambda backend, rows, matrix: gp.augment_boxes(rows, matrix, backend=backend),
        [boxes, draw.matrix()],
    )
    if target.backend == "cpu":
        implementations.add_peer(
            "OpenPCDet's steps",
            lambda: lambda rows, _: framework_steps.move_boxes(rows.numpy(), draw),
            make_fraction_verifier(implementations.expected, 1e-4, 1),
        )
    return implementations.build_case(name)


def build_augment_case(
    target: Target, name: str, preset: str, points: int | None, batch: int
) -> Case:
    """Empty 40 boxes, paste their objects, flip, rotate, scale, crop x and y, and shuffle."""
    cloud, draw = _load_cloud(target, preset, points), Draw()
    x, y, _, far_x, far_y, _ = gp.load_config(preset).point_cloud_range
    limits = x, y, -math.inf, far_x, far_y, math.inf
    boxes = scenes.simulate_boxes(cloud)
    paste = scenes.simulate_objects(boxes, cloud.shape[1], len(cloud) // 900 + 1)
    padded: Any = target.backend != "cpu"  # on a GPU, the form that does not synchronize

    def op(backend: str, matrix: Any, boxes: Any, paste: Any, seed: Any, *clouds: Any) -> Any:
        steps = matrix, boxes, paste, OPENPCDET_MARGIN, limits, seed
        return gp.augment(clouds, *steps, backend=backend, padded=padded, check=False)

    def peer(lean: bool, _: Any, boxes: Any, paste: Any, seed: Any, *clouds: Any) -> Any:
        steps = boxes.numpy(), paste.numpy(), draw, limits, lean
        return [framework_steps.augment(rows.numpy(), *steps) for rows in clouds]

    def verify(actual: Any) -> None:  # in another order
        make_fraction_verifier(np.sort(implementations.expected[0].numpy(), 0), 1e-4)(
            np.sort(actual[0], 0)
        )

    implementations = ImplementationList(
        target, op, [draw.matrix(), boxes, paste, np.arange(batch), *[cloud] * batch]
    )
    if target.backend == "cpu":
        for label, lean in (("OpenPCDet's steps", False), ("the same, lean box test", True)):
            implementations.add_peer(
                label, functools.partial(functools.partial, peer, lean), verify
            )
        if batch > 1:
            implementations.add_two_cores()
    return implementations.build_case(name)


def build_depth_case(target: Target, name: str, keep: str, points: int | None, order: str) -> Case:
    """Six cameras. BEVFusion's points are augmented and shuffled, and BEVDet's are not."""
    cloud = workloads.reorder_points(_load_cloud(target, "centerpoint-nuscenes", points), order)
    matrices = workloads.load_calibration()
    if keep == "last":
        matrices[3] = Draw().matrix()
        cloud = gp.augment(cloud, matrices[3])
    size = SIZE if target.full_size else (8, 8)
    stride = min(16, *size) if keep == "block-min" else 1
    settings = size, keep, stride, None if keep == "last" else DEPTHS

    def op(
        backend: str, points: Any, pose: Any, intrinsics: Any, image_transform: Any, lidar: Any
    ) -> Any:
        return gp.depth_maps(points, pose, intrinsics, image_transform, lidar, *settings, backend)

    implementations = ImplementationList(target, op, [cloud, *matrices])
    pose, intrinsics = (torch.from_numpy(matrix).to(target.device) for matrix in matrices[:2])
    to_image = framework_steps.compose_lidar_to_image(pose, intrinsics)

    def peer(points: Any, pose: Any, intrinsics: Any, image_transform: Any, lidar: Any) -> Any:
        if keep == "last":
            return framework_steps.compute_bevfusion_depth(
                points, to_image, image_transform, lidar, size
            )
        maps = framework_steps.compute_bevdet_depth(
            points, to_image, image_transform, size, 1, DEPTHS
        )
        if stride == 1:
            return maps
        blocks = torch.where(maps == 0, 1e5, maps).unflatten(2, (-1, stride))
        minima = blocks.unflatten(1, (-1, stride)).amin((2, 4))
        return torch.where(minima == 1e5, 0, minima)

    # BEVDet's sort key is coarse, and on a GPU BEVFusion keeps any one of a pixel's points.
    verify = make_fraction_verifier(
        implementations.expected, 1e-3, 0.999 if (keep, target.device) == ("last", "cpu") else 0.7
    )
    implementations.add_peer(
        "BEVFusion's steps" if keep == "last" else "BEVDet's steps", lambda: peer, verify
    )
    return implementations.build_case(name)


def list_cases(target: Target) -> Iterator[tuple[str, functools.partial[Case]]]:
    rows: list[tuple[Any, ...]] = [
        (build_augment_case, "augment 4 clouds, 40 boxes each", "centerpoint-nuscenes", None, 4),
        (build_augment_case, "augment a KITTI scan, 40 boxes", "pointpillars-kitti", None, 1),
        (build_augment_case, "augment one sweep, 40 boxes", "centerpoint-nuscenes", 34_000, 1),
        (build_augment_case, "augment ten sweeps, 40 boxes", "centerpoint-nuscenes", None, 1),
        (build_depth_case, "depth maps, last, ten sweeps", "last", None, "shuffled"),
        (build_depth_case, "depth maps, nearest, ten sweeps", "nearest", None, "scan"),
        (build_depth_case, "depth maps, nearest, one sweep", "nearest", 34_000, "scan"),
        (build_depth_case, "depth labels, block-min, one sweep", "block-min", 34_000, "scan"),
        (build_masks_case, "masks of 40 boxes"),
        (build_boxes_case, "points in 500 boxes, shuffled", 500, "shuffled"),
        (build_boxes_case, "points in 40 boxes", 40, "scan"),
        (build_labels_case, "move 80 boxes"),
    ]
    for build, name, *arguments in rows:
        yield name, functools.partial(build, target, name, *arguments)
    if target.full_size:  # a drop-in takes no `backend`, so a rehearsal would not run its kernels
        yield from compat_cases.list_cases(target)
