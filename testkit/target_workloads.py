"""Labelled boxes and anchors at the sizes that detectors train with."""

import numpy as np

import gpu_prep as gp
from testkit.data import get_data_directory

KITTI_SIZES = [[3.9, 1.6, 1.56], [0.8, 0.6, 1.73], [1.76, 0.6, 1.73]]  # car, pedestrian, cyclist
KITTI_THRESHOLDS = [0.6, 0.5, 0.5], [0.45, 0.35, 0.35]
NUSCENES_CLASS_COUNT = 10

Batch = tuple[list[np.ndarray], list[np.ndarray]]


def generate_kitti_anchors(stride: int = 2) -> gp.Anchors:
    """PointPillars' anchors, of which there are 321,408 at a stride of 2."""
    config, bottoms = gp.load_config("pointpillars-kitti"), [-1.78, -0.6, -0.6]
    return gp.generate_anchors(
        config, stride, KITTI_SIZES, bottoms, [0, 1.57], placement="endpoints", z="bottom"
    )


def create_kitti_batch(box_counts: tuple[int, ...] = (15, 30, 45, 60)) -> Batch:
    """Random boxes of KITTI's three classes, in the camera's field of view."""
    rng, count = np.random.default_rng(0), sum(box_counts)
    labels, x = rng.integers(0, 3, count), rng.uniform(3, 60, count)
    y = np.minimum(0.8 * x, 20) * rng.uniform(-1, 1, count)
    sizes = np.array(KITTI_SIZES)[labels] * rng.uniform(0.8, 1.2, (count, 3))
    boxes = np.column_stack([x, y, np.full(count, -1), sizes, rng.uniform(-np.pi, np.pi, count)])
    boundaries = np.cumsum(box_counts)[:-1]
    return np.split(boxes.astype(np.float32), boundaries), np.split(labels, boundaries)


def create_nuscenes_batch(batch_size: int = 4, box_count: int = 68) -> Batch:
    """One scan's boxes, with a random transform per sample. They are real if there is data."""
    directory = get_data_directory()
    if directory is None:
        (boxes,), _ = create_kitti_batch((68,))
        boxes, labels = np.pad(boxes, [(0, 0), (0, 2)]), np.arange(68) % NUSCENES_CLASS_COUNT
    else:
        table = np.loadtxt(directory / "labels/sweep_ca9a282c.tsv", str, skiprows=1)
        boxes = np.nan_to_num(table[:, :9].astype(np.float32))
        labels = np.unique(table[:, 9], return_inverse=True)[1]
    samples = [
        np.concatenate(
            [
                gp.augment_boxes(boxes, gp.random_matrix((sample, copy), shift=1.0))
                for copy in range(-(-box_count // len(boxes)))
            ]
        )[:box_count]
        for sample in range(batch_size)
    ]
    return samples, [np.resize(labels, box_count) for _ in samples]
