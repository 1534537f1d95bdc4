"""Calls that between them run the kernels of boxes, augmentation, depth maps and BEVDet's ranks."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import gpu_prep as gp
from gpu_prep.compat.bevdet import tabulate_ranks
from testkit import scenes, workloads
from testkit.check import Check, OpWithInputs

PRESET = "centerpoint-nuscenes"


def _make_scene(points: int) -> tuple[np.ndarray, np.ndarray]:
    """A cloud with some special values, and boxes backend it."""
    columns = gp.load_config(PRESET).columns
    real = points > 100_000
    cloud = (
        workloads.load_cloud(PRESET) if real else workloads.simulate_cloud(points, columns)
    ).copy()
    boxes = scenes.simulate_boxes(cloud, 70 if real else 5)
    cloud[::97, 0], cloud[1::97, 1], cloud[2::97, 2] = np.nan, -1e-40, np.inf
    return cloud, boxes


def _prepare_boxes(points: int) -> OpWithInputs:
    def op(backend: str, cloud: Any, boxes: Any, matrix: Any) -> Any:
        transformed = gp.augment_boxes(boxes, matrix, "bottom", backend, check=False)
        arguments = cloud, boxes, 0.01, "bottom", backend
        masks = gp.points_in_boxes(*arguments, all_boxes=True, check=False)
        return transformed, masks, gp.points_in_boxes(*arguments, check=False)

    return op, [*_make_scene(points), gp.random_matrix(1, flip_x=1, shift=0.5)]


def _prepare_augment(points: int) -> OpWithInputs:
    """A ragged batch, whose samples take different steps."""
    cloud, boxes = _make_scene(points)
    limits = gp.load_config(PRESET).point_cloud_range

    def op(backend: str, cloud: Any, boxes: Any, paste: Any, matrix: Any) -> Any:
        clouds = [cloud, cloud[:0], cloud[: len(cloud) // 3]]
        steps = matrix, [boxes, boxes, None], [paste, paste, None], 0.01, limits, [2**62, 1, None]
        options: Any = {"backend": backend, "padded": True, "check": False}
        indexed = gp.augment(cloud, matrix, vectors=[(3, 4)], return_index=True, **options)
        return gp.augment(clouds, *steps, **options), indexed

    paste = scenes.simulate_objects(boxes, 5, points // 1000 + 2)
    return op, [cloud, boxes, paste, gp.random_matrix(2, shift=0.5)]


def _prepare_depth(cameras: int, size: tuple[int, int], points: int) -> OpWithInputs:
    pose, intrinsics, image_transform, _ = workloads.load_calibration()
    image_transform = image_transform * np.array(
        [[size[1] / 704], [size[0] / 256], [1], [1]], np.float32
    )

    def op(
        backend: str, cloud: Any, pose: Any, intrinsics: Any, image_transform: Any, lidar: Any
    ) -> Any:
        arguments = (
            cloud,
            pose[:cameras],
            intrinsics[:cameras],
            image_transform[:cameras],
            lidar,
            size,
        )
        last = gp.depth_maps(*arguments, backend=backend, check=False)
        return last, gp.depth_maps(*arguments, "block-min", 2, (1, 60), backend, check=False)

    return op, [
        _make_scene(points)[0],
        pose,
        intrinsics,
        image_transform,
        gp.random_matrix(3, shift=0.5),
    ]


def _prepare_ranks(view: gp.BevView, points: int) -> OpWithInputs:
    plan = scenes.make_batch_plan(view, 2)
    shape = plan.shape._replace(nx=view.nx[1], ny=view.nx[0])
    return lambda backend, *ranks: tabulate_ranks(
        backend, list(ranks), 2, shape
    ), scenes.compute_bevdet_ranks(plan)


def list_checks(full_size: bool) -> Iterator[Check]:
    """As `kernel_checks.checks`."""
    yield Check("boxes", _prepare_boxes)
    yield Check("augment", _prepare_augment)
    yield Check(
        "depth maps",
        functools.partial(_prepare_depth, *(6, (256, 704)) if full_size else (2, (8, 16))),
    )
    view = workloads.load_view(full_size, "bevdet-nuscenes")
    yield Check("BEVDet's ranks", functools.partial(_prepare_ranks, view), waits=True)
