"""The fast paths of the data pipeline. Each draws the same random numbers as its transform."""

import copy
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

import gpu_prep as gp
from gpu_prep.plugins import decisions, fast_paths

Sample = dict[str, Any]
Transform = Callable[[Any, Sample], Sample]

_POINT_LABEL_KEYS = "pts_instance_mask", "pts_semantic_mask"
_SWEEP_COLUMN_COUNT, _TIME_COLUMN = 5, 4
_COLLISION_TEST = "mmdet3d.datasets.transforms.data_augment_utils:box_collision_test"
_POINT_TEST = "mmdet3d.structures.ops.box_np_ops:points_in_rbbox"
_FACE_TOLERANCE = 1e-3  # metres; far above the rounding errors of float32 at LiDAR ranges
_UNIT_CORNERS = np.array([[-0.5, -0.5, 0.5, 0.5], [-0.5, 0.5, 0.5, -0.5]], np.float32)  # clockwise


def install_fallback_log(module: ModuleType) -> None:
    """Make each `Det3DDataset` log the transforms of its pipeline that have no fast path."""
    initialize = module.Det3DDataset.__init__

    def initialize_and_log(dataset: Any, *args: Any, **kwargs: Any) -> None:
        initialize(dataset, *args, **kwargs)
        _log_fallbacks(getattr(dataset.pipeline, "transforms", ()))

    fast_paths.wrap_function(module.Det3DDataset, "__init__", initialize_and_log)


def _log_fallbacks(steps: Iterable[Any]) -> None:
    for step in steps:
        if not fast_paths.get_fast_paths(step):  # the others have logged their own decision
            decisions.record(type(step).__name__, False, "it has no fast path")


def _replace_cloud(points: Any, cloud: np.ndarray) -> Any:
    """A `BasePoints` like `points` that wraps `cloud`. Its constructor would copy the cloud."""
    points = copy.copy(points)
    points.tensor, points.points_dim = torch.from_numpy(cloud), cloud.shape[1]
    return points


def _get_cloud(sample: Sample) -> np.ndarray | None:
    """The sample's points, if they are float32 and on the host."""
    tensor = getattr(sample.get("points"), "tensor", None)
    if tensor is None or not tensor.is_cpu or tensor.dtype != torch.float32:
        return None
    return tensor.numpy()


def select_point_loader(step: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    options = "shift_height", "use_color", "norm_intensity", "norm_elongation"
    fast_paths.require_settings(
        use_dim=(list(step.use_dim), list(range(len(step.use_dim)))),
        **{name: (bool(getattr(step, name)), False) for name in options},
    )
    return _load_points


def _load_points(original: Transform, step: Any, sample: Sample) -> Sample:
    """Keep the cloud row-major. The original's is column-major, so each later op would copy it."""
    rows = step._load_points(sample["lidar_points"]["lidar_path"]).reshape(-1, step.load_dim)
    cloud = np.array(rows[:, : len(step.use_dim)], np.float32, order="C")
    points_type = pkgutil.resolve_name("mmdet3d.structures.points:get_points_type")(step.coord_type)
    sample["points"] = points_type(cloud, points_dim=cloud.shape[1])
    return sample


def select_sweep_merger(step: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    fast_paths.require_settings(load_dim=(step.load_dim, _SWEEP_COLUMN_COUNT))
    if list(step.use_dim) not in ([0, 1, 2, _TIME_COLUMN], [0, 1, 2, 3, _TIME_COLUMN]):
        raise ValueError(f"use_dim={step.use_dim!r} has no fast path")
    return _merge_sweeps


def _merge_sweeps(original: Transform, step: Any, sample: Sample) -> Sample:
    cloud, sweeps = _get_cloud(sample), sample.get("lidar_sweeps", ())
    if cloud is None or cloud.shape[1] != _SWEEP_COLUMN_COUNT or not sweeps:
        return original(step, sample)
    if sample["points"].attribute_dims is not None:
        return original(step, sample)
    random_state, indices = np.random.get_state(legacy=False), np.arange(len(sweeps))
    if len(sweeps) > step.sweeps_num and not step.test_mode:
        indices = np.random.choice(len(sweeps), step.sweeps_num, replace=False)
    sweeps = [sweeps[index] for index in indices[: step.sweeps_num]]
    files = [sweep["lidar_points"] for sweep in sweeps]
    clouds = [cloud, *(step._load_points(file["lidar_path"]) for file in files)]
    try:
        merged = gp.merge_sweeps(
            [_select_columns(rows, len(step.use_dim) - 1) for rows in clouds],
            [np.eye(4), *(_invert_pose(file["lidar2sensor"]) for file in files)],
            [sample["timestamp"], *(sweep["timestamp"] for sweep in sweeps)],
            ego_radius=float(bool(step.remove_close)),
            keep_key_ego=True,
            allow_future=True,
        )
    except ValueError:  # mmdetection3d accepts any matrix and any timestamp
        np.random.set_state(random_state)
        return original(step, sample)
    sample["points"] = _replace_cloud(sample["points"], merged)
    return sample


def _select_columns(values: np.ndarray, column_count: int) -> np.ndarray:
    """The first columns of a sweep. NumPy copies one item per row faster than several."""
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, _SWEEP_COLUMN_COUNT)
    return rows[:, :column_count].view(f"V{4 * column_count}").copy().view(np.float32)


def _invert_pose(lidar_to_sensor: Any) -> np.ndarray:
    """mmdetection3d's inverse, which checkpoints depend on: it omits rotating the translation."""
    matrix, inverse = np.asarray(lidar_to_sensor), np.eye(4)
    inverse[:3, :3], inverse[:3, 3] = matrix[:3, :3].T, -matrix[:3, 3]
    return inverse


def paste_objects(original: Transform, step: Any, sample: Sample) -> Sample:
    """`ObjectSample`, with the removal of points replaced. Its own code samples and labels."""
    cloud, sampled_boxes = _get_cloud(sample), []
    if cloud is None:
        return original(step, sample)

    def record_boxes(points: Any, boxes: np.ndarray) -> Any:
        sampled_boxes.append(boxes[:, :7])
        return _replace_cloud(points, cloud[:0])

    sample = original(SimpleNamespace(**vars(step), remove_points_in_boxes=record_boxes), sample)
    if sampled_boxes:
        objects = sample["points"].tensor.numpy()
        kept = _find_outside_points(cloud, sampled_boxes[0])
        pasted = np.empty((len(objects) + len(kept), cloud.shape[1]), np.float32)
        pasted[: len(objects)] = objects
        cloud.take(kept, axis=0, out=pasted[len(objects) :], mode="clip")  # "raise" buffers `out`
        sample["points"] = _replace_cloud(sample["points"], pasted)
    return sample


def _find_outside_points(cloud: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The indices of the points in no box. mmdetection3d's own test decides near a face.

    Its rounding matters there, since ground points often lie exactly on a box's bottom.
    """
    padding = _FACE_TOLERANCE * np.array([0, 0, -1, 2, 2, 2, 0])
    is_outside = gp.points_in_boxes(cloud, boxes + padding, z="bottom") < 0
    candidates = np.flatnonzero(~is_outside)
    inner_indices = gp.points_in_boxes(cloud.take(candidates, 0), boxes - padding, z="bottom")
    if len(ambiguous := candidates[inner_indices < 0]):
        is_inside = pkgutil.resolve_name(_POINT_TEST)(cloud[ambiguous, :3], boxes)
        is_outside[ambiguous] = ~is_inside.any(1)
    return np.flatnonzero(is_outside)


def sample_objects(
    original: object, sampler: Any, name: str, num: int, gt_bboxes: np.ndarray
) -> list[Any]:
    """`DataBaseSampler.sample_class_v2`, whose corners cost more than its collision test."""
    candidates = sampler.sampler_dict[name].sample(num)
    boxes = np.vstack([gt_bboxes, *(candidate["box3d_lidar"] for candidate in candidates)])
    x, y = (boxes[:, 3:5, None] * _UNIT_CORNERS).transpose(1, 0, 2)
    cos, sin = np.cos(boxes[:, 6:7]), np.sin(boxes[:, 6:7])
    corners = np.stack([x * cos - y * sin, x * sin + y * cos], -1) + boxes[:, None, :2]
    collisions = pkgutil.resolve_name(_COLLISION_TEST)(corners, corners)
    np.fill_diagonal(collisions, False)
    accepted = []
    for index, candidate in enumerate(candidates, len(gt_bboxes)):
        if collisions[index].any():
            collisions[:, index] = False  # a rejected candidate does not block later ones
        else:
            accepted.append(candidate)
    return accepted


def select_affine_transform(step: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    fast_paths.require_settings(shift_height=(bool(step.shift_height), False))
    return _transform_points


def _transform_points(original: Transform, step: Any, sample: Sample) -> Sample:
    """Run the transform on the origin and the basis, whose images give its matrix."""
    if (cloud := _get_cloud(sample)) is None:
        return original(step, sample)
    points, basis = sample["points"], np.eye(4, cloud.shape[1], -1, np.float32)
    sample["points"] = _replace_cloud(points, basis)
    sample = original(step, sample)
    images = sample["points"].tensor.numpy()[:, :3].astype(np.float64)
    matrix = np.column_stack([(images[1:] - images[0]).T, images[0]])
    is_identity = np.array_equal(matrix, np.eye(3, 4))  # as in the test pipelines
    sample["points"] = points if is_identity else _replace_cloud(points, gp.augment(cloud, matrix))
    return sample


def crop_points(original: Transform, step: Any, sample: Sample) -> Sample:
    """`PointsRangeFilter`, whose limits are exclusive: each moves inward by one float."""
    cloud, (lower, upper) = _get_cloud(sample), step.pcd_range.reshape(2, 3)
    keep_range = np.nextafter([lower, upper], [upper, lower])
    if cloud is None or _has_point_labels(sample) or not (keep_range[0] < keep_range[1]).all():
        return original(step, sample)
    cropped = gp.augment(cloud, keep_range=keep_range.ravel())
    sample["points"] = _replace_cloud(sample["points"], cropped)
    return sample


def shuffle_points(original: Transform, step: Any, sample: Sample) -> Sample:
    """`PointShuffle`, with torch's permutation: it decides which points a full voxel keeps."""
    cloud = _get_cloud(sample)
    if cloud is None or _has_point_labels(sample):
        return original(step, sample)
    order = torch.randperm(len(cloud), dtype=torch.int32).numpy()
    sample["points"] = _replace_cloud(sample["points"], cloud.take(order, axis=0))
    return sample


def _has_point_labels(sample: Sample) -> bool:
    return any(sample.get(key) is not None for key in _POINT_LABEL_KEYS)
