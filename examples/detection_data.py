"""Labelled scans for `train_centerpoint.py`: simulated streets or KITTI, and their augmentation."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

import gpu_prep as gp
from gpu_prep import simulate

CLASSES = "Car", "Pedestrian", "Cyclist"
SIMULATED_SIZES = np.array([(4.3, 1.8, 1.6), (0.8, 0.7, 1.75), (1.8, 0.6, 1.7)])
KITTI_IMAGE_SIZE = 1242, 375
MIN_POINTS = 5  # an object with fewer is neither trained on nor evaluated
MAX_DATABASE_FRAMES = 500


class Frame(NamedTuple):
    points: np.ndarray  # float32 [N,4]: x, y, z, intensity from 0 to 1
    boxes: np.ndarray  # float32 [K,7]
    labels: np.ndarray  # int64 [K]: indices into CLASSES


FrameLoader = Callable[[], Frame]


class Splits(NamedTuple):
    config: gp.VoxelConfig
    training: list[FrameLoader]
    validation: list[FrameLoader]


def create_config(point_cloud_range: Sequence[float], pillar_size: float) -> gp.VoxelConfig:
    return gp.load_config(
        "pointpillars-kitti",
        point_cloud_range=point_cloud_range,
        voxel_size=(pillar_size, pillar_size, 4),
        max_points_per_voxel=16,
        encoding="decorate",
    )


def find_collision_free(existing_boxes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the indices of candidates that overlap no existing box and no accepted candidate."""
    is_free = ~gp.compute_box_iou(candidates, existing_boxes).any(1)
    free = np.flatnonzero(is_free)
    return free[gp.apply_nms(candidates[free], np.zeros(len(free), np.float32), threshold=0.0)]


def find_object_points(points: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    """Return the points in each box. The margin takes in range noise at its sides."""
    box_indices = gp.points_in_boxes(points, boxes, margin=0.05)
    return [points[box_indices == index] for index in range(len(boxes))]


def drop_hidden_objects(frame: Frame) -> Frame:
    counts = np.array(list(map(len, find_object_points(frame.points, frame.boxes))))
    is_visible = counts >= MIN_POINTS
    return Frame(frame.points, frame.boxes[is_visible], frame.labels[is_visible])


@functools.lru_cache(maxsize=256)
def simulate_street(seed: int) -> Frame:
    """Scan a street with cars, pedestrians and cyclists, among unlabelled walls and bushes."""
    rng = np.random.default_rng([seed, 1])
    labels = rng.choice(len(CLASSES), 30, p=(0.4, 0.3, 0.3))
    sizes = SIMULATED_SIZES[labels] * rng.uniform(0.85, 1.15, (30, 3))
    x, y = rng.uniform(-23, 23, 30), rng.choice([-1, 1], 30) * rng.uniform(3.5, 12, 30)
    z, headings = sizes[:, 2] / 2 - simulate.SENSOR_HEIGHT, rng.normal(0, 0.5, 30)
    boxes = np.column_stack([x, y, z, sizes, headings]).astype(np.float32)
    kept = find_collision_free(boxes[:0], boxes + np.float32([0, 0, 0, 0.5, 0.5, 0, 0]))
    scene = simulate.make_scene(seed, cars=0, extent=30)
    points = simulate.scan(scene._replace(cars=np.delete(boxes[kept], 2, 1)), 1, seed=seed)
    points = points[:, :4] / np.float32([1, 1, 1, 255])
    return drop_hidden_objects(Frame(points, boxes[kept], labels[kept]))


def list_simulated_frames(count: int) -> Splits:
    frames: list[FrameLoader] = [functools.partial(simulate_street, seed) for seed in range(count)]
    config = create_config((-25.6, -25.6, -3, 25.6, 25.6, 1), 0.4)
    return Splits(config, frames[count // 5 :], frames[: count // 5])


def read_kitti_calibration(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the [4,4] transform from LiDAR to rectified camera, and the [3,4] projection."""
    entries = dict(line.partition(":")[::2] for line in path.read_text("utf-8-sig").splitlines())
    rectification, lidar_to_camera = np.eye(4), np.eye(4)
    try:
        projection = np.array(entries["P2"].split(), float).reshape(3, 4)
        rectification[:3, :3] = np.array(entries["R0_rect"].split(), float).reshape(3, 3)
        lidar_to_camera[:3] = np.array(entries["Tr_velo_to_cam"].split(), float).reshape(3, 4)
    except (KeyError, ValueError) as error:
        message = f"{path} needs P2, R0_rect and Tr_velo_to_cam of 12, 9 and 12 numbers: {error!r}"
        raise ValueError(message) from None
    return rectification @ lidar_to_camera, projection


def read_kitti_frame(directory: Path, name: str) -> Frame:
    """Read the points in the camera's field of view, since KITTI labels no others."""
    lidar_to_camera, projection = read_kitti_calibration(directory / "calib" / f"{name}.txt")
    points = gp.read_points(directory / "velodyne" / f"{name}.bin")
    pixels = np.insert(points[:, :3], 3, 1, axis=1) @ (projection @ lidar_to_camera).T
    is_in_image = (pixels[:, :2] >= 0) & (pixels[:, :2] < pixels[:, 2:] * KITTI_IMAGE_SIZE)

    path = directory / "label_2" / f"{name}.txt"
    rows = [line.split() for line in path.read_text("utf-8-sig").splitlines()]
    rows = [row for row in rows if row and row[0] in CLASSES]
    try:
        table = np.array([row[8:15] for row in rows], float).reshape(len(rows), 7)
    except ValueError as error:
        raise ValueError(f"{path} needs a class and 14 numbers on each line: {error}") from None
    height, width, length, *bottom, rotation = table.T
    x, y, z, _ = np.linalg.solve(lidar_to_camera, [*bottom, np.ones(len(rows))])
    boxes = np.column_stack([x, y, z + height / 2, length, width, height, -rotation - np.pi / 2])
    labels = np.array([CLASSES.index(row[0]) for row in rows], np.int64)
    return drop_hidden_objects(Frame(points[is_in_image.all(1)], boxes.astype(np.float32), labels))


def list_kitti_frames(root: Path) -> Splits:
    """Split as `ImageSets` says. Without it, the last fifth of the frames is for validation."""
    directory = (root / "training" if (root / "training").is_dir() else root).absolute()
    image_sets = (directory.parent if directory.name == "training" else directory) / "ImageSets"
    if image_sets.is_dir():
        source, paths = image_sets, (image_sets / "train.txt", image_sets / "val.txt")
        splits = [path.read_text("utf-8-sig").split() for path in paths]
    else:
        source = directory / "label_2"
        names = sorted(path.stem for path in source.glob("[!.]*.txt"))
        splits = [names[: len(names) * 4 // 5], names[len(names) * 4 // 5 :]]
    if not all(splits):
        raise ValueError(
            f"{source} must give training and validation frames, "
            f"got {len(splits[0])} and {len(splits[1])}"
        )
    training, validation = (
        [functools.partial(read_kitti_frame, directory, name) for name in split] for split in splits
    )
    return Splits(create_config((0, -39.68, -3, 69.12, 39.68, 1), 0.32), training, validation)


class TrainingSamples(Dataset):
    """Random frames, each with objects of other frames pasted in and a random transform.

    A sample depends only on `seed` and its index. It only describes what happens to its points:
    the encoder applies that, on the model's device.
    """

    def __init__(self, frames: list[FrameLoader], sample_count: int, seed: int) -> None:
        self.frames, self.sample_count, self.seed = frames, sample_count, seed
        self.object_points, boxes, labels = [], [], []
        for load_frame in frames[:: -(-len(frames) // MAX_DATABASE_FRAMES)]:
            frame = load_frame()
            self.object_points += find_object_points(frame.points, frame.boxes)
            boxes.append(frame.boxes)
            labels.append(frame.labels)
        self.object_boxes, self.object_labels = np.concatenate(boxes), np.concatenate(labels)

    def __len__(self) -> int:
        return self.sample_count

    def __getitem__(self, index: int) -> dict[str, Any]:
        rng = np.random.default_rng([self.seed, index])
        frame = self.frames[rng.integers(len(self.frames))]()
        candidates = np.concatenate(
            [
                rng.permutation(np.flatnonzero(self.object_labels == label))[:10]
                for label in range(len(CLASSES))
            ]
        )
        pasted = candidates[find_collision_free(frame.boxes, self.object_boxes[candidates])]
        pasted_boxes = self.object_boxes[pasted]
        pasted_points = np.concatenate([frame.points[:0], *(self.object_points[i] for i in pasted)])
        matrix = gp.random_matrix(rng)
        return {
            "points": frame.points,
            "augmentation": gp.Augmentation(matrix, pasted_boxes, pasted_points, seed=index),
            "boxes": gp.augment_boxes(np.concatenate([frame.boxes, pasted_boxes]), matrix),
            "labels": np.concatenate([frame.labels, self.object_labels[pasted]]),
        }
