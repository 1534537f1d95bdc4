"""The toy's points and transforms."""
# ruff: noqa: RUF012

import numpy as np
import torch


class Points:
    attribute_dims = None

    def __init__(self, cloud, points_dim=None):
        self.tensor = torch.tensor(np.asarray(cloud), dtype=torch.float32)


def get_points_type(coord_type):
    return Points


class Det3DDataset:
    def __init__(self, pipeline):
        self.pipeline = pipeline


class Transform:
    def __init__(self, **settings):
        vars(self).update(self.defaults, **settings)

    def _load_points(self, path):
        return np.fromfile(path, np.float32)


class LoadPointsFromFile(Transform):
    defaults = dict.fromkeys(("shift_height", "use_color", "norm_intensity", "norm_elongation"))
    defaults |= {"coord_type": "LIDAR", "load_dim": 5, "use_dim": range(5)}

    def transform(self, sample):
        rows = self._load_points(sample["lidar_points"]["lidar_path"]).reshape(-1, self.load_dim)
        return sample | {"points": Points(rows[:, self.use_dim])}


class LoadPointsFromMultiSweeps(Transform):
    defaults = {"load_dim": 5, "use_dim": range(5), "sweeps_num": 2}
    defaults |= {"test_mode": False, "remove_close": True}

    def transform(self, sample):
        sweeps, clouds = sample["lidar_sweeps"], [sample["points"].tensor.numpy() * (1, 1, 1, 1, 0)]
        indices = range(min(len(sweeps), self.sweeps_num))
        if len(sweeps) > self.sweeps_num and not self.test_mode:
            indices = np.random.choice(len(sweeps), self.sweeps_num, replace=False)
        for index in indices:
            file = sweeps[index]["lidar_points"]
            rows, matrix = (
                self._load_points(file["lidar_path"]).reshape(-1, 5),
                file["lidar2sensor"],
            )
            rows = rows[np.abs(rows[:, :2]).max(1) >= self.remove_close]
            rows[:, :3] = rows[:, :3] @ matrix[:3, :3] - matrix[:3, 3]
            rows[:, 4] = sample["timestamp"] - sweeps[index]["timestamp"]
            clouds.append(rows)
        return sample | {"points": Points(np.vstack(clouds)[:, self.use_dim])}


def points_in_rbbox(points, boxes):
    offsets = points[:, None, :3] - boxes[:, :3] - boxes[:, 3:6] * (0, 0, 0.5)
    return (np.abs(offsets) < boxes[:, 3:6] / 2).all(2)


class ObjectSample(Transform):
    defaults = {"probability": 1}

    @staticmethod
    def remove_points_in_boxes(points, boxes):
        return Points(points.tensor[~points_in_rbbox(points.tensor.numpy(), boxes).any(1)])

    def transform(self, sample):
        if np.random.random() >= self.probability:
            return sample
        boxes = np.column_stack([np.random.randint(-2, 2, (3, 3)), [[3, 2, 2, 0]] * 3])
        scene = self.remove_points_in_boxes(sample["points"], boxes).tensor.numpy()
        objects = np.random.uniform(-2, 2, (9, scene.shape[1]))
        return sample | {"points": Points(np.vstack([objects, scene])), "boxes": boxes}


class DataBaseSampler:
    def __init__(self, sampler):
        self.sampler_dict = {"car": sampler}

    def sample_class_v2(self, name, num, gt_bboxes):
        raise NotImplementedError


def box_collision_test(corners, other_corners):
    """Whether a corner of either rectangle is inside the other. Corners must be clockwise."""
    edges = np.roll(corners, -1, 1) - corners
    offsets = other_corners[None, :, :, None] - corners[:, None, None]
    crosses = edges[:, None, None, :, 0] * offsets[..., 1]
    crosses -= edges[:, None, None, :, 1] * offsets[..., 0]
    is_inside = (crosses <= 0).all(3).any(2)
    return is_inside | is_inside.T


class GlobalRotScaleTrans(Transform):
    defaults = {"shift_height": False, "deviation": 0.2}

    def transform(self, sample):
        matrix = np.eye(4, 3) + np.random.normal(0, self.deviation, (4, 3))
        cloud = sample["points"].tensor.numpy().copy()
        cloud[:, :3] = cloud[:, :3] @ matrix[:3] + matrix[3]
        return sample | {"points": Points(cloud), "matrix": matrix}


def select_points(sample, selection):
    labels = {key: sample[key][selection] for key in sample.keys() & {"pts_semantic_mask"}}
    return sample | labels | {"points": Points(sample["points"].tensor[selection])}


class PointsRangeFilter(Transform):
    defaults = {"pcd_range": np.float32([-4, -3, -2, 4, 3, 2])}

    def transform(self, sample):
        xyz = sample["points"].tensor.numpy()[:, :3]
        is_inside = (xyz > self.pcd_range[:3]) & (xyz < self.pcd_range[3:])
        return select_points(sample, is_inside.all(1))


class PointShuffle:
    def transform(self, sample):
        return select_points(sample, torch.randperm(len(sample["points"].tensor)).numpy())
