"""A small data pipeline with the interfaces of OpenPCDet's."""

import functools
from types import SimpleNamespace

import numpy as np
from torch.utils.data import DataLoader

import gpu_prep as gp

RANGE = np.array([-8, -8, -2, 8, 8, 2], np.float32)


class Config(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class DataBaseSampler:
    img_aug_type, sampler_cfg = None, Config(REMOVE_EXTRA_WIDTH=[0.5, 0.2, 0])

    def __call__(self, data_dict):
        mask = data_dict.pop("gt_boxes_mask")
        if np.random.rand() < 0.3:
            return data_dict
        box = np.float32([[*np.random.uniform(-5, 5, 2), 0, 4, 2, 2, 0.4]])
        enlarged = box + np.float32([0, 0, 0, 0.5, 0.2, 0, 0])
        kept = data_dict["points"][gp.points_in_boxes(data_dict["points"], enlarged, 0.01) < 0]
        data_dict["points"] = np.vstack([box[:, :4], kept])
        data_dict["gt_boxes"] = np.vstack([data_dict["gt_boxes"][mask], box])
        return data_dict


class DataAugmentor:
    def __init__(self, names):
        self.data_augmentor_queue = [
            DataBaseSampler() if name == "gt_sampling" else functools.partial(getattr(self, name))
            for name in names
        ]

    def random_world_rotation(self, data_dict):
        angle = np.random.uniform(-1, 1)
        rotation = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        for key in ("points", "gt_boxes"):
            data_dict[key][:, :2] = data_dict[key][:, :2] @ rotation
        return data_dict

    def random_world_translation(self, data_dict):
        offset = np.random.normal(size=3)
        for key in ("points", "gt_boxes"):
            data_dict[key][:, :3] += offset
        return data_dict

    def drop_near_points(self, data_dict):
        data_dict["points"] = data_dict["points"][np.abs(data_dict["points"][:, 0]) > 1]
        return data_dict

    def forward(self, data_dict):
        for step in self.data_augmentor_queue:
            data_dict = step(data_dict=data_dict)
        data_dict.pop("gt_boxes_mask", None)
        return data_dict


class DataProcessor:
    point_cloud_range, num_point_features, mode, voxel_generator = RANGE, 4, "train", None

    def __init__(self, names):
        config = Config(
            SHUFFLE_ENABLED={"train": True},
            VOXEL_SIZE=[1, 1, 4],
            MAX_POINTS_PER_VOXEL=2,
            MAX_NUMBER_OF_VOXELS={"train": 50},
        )
        self.data_processor_queue = [
            functools.partial(getattr(self, name), config=config) for name in names
        ]

    def mask_points_and_boxes_outside_range(self, data_dict, config):
        if (points := data_dict["points"]) is not None:
            data_dict["points"] = points[(np.abs(points[:, :2]) <= 8).all(1)]
        return data_dict

    def shuffle_points(self, data_dict, config):
        data_dict["points"] = data_dict["points"][np.random.permutation(len(data_dict["points"]))]
        return data_dict

    def transform_points_to_voxels(self, data_dict, config):
        cells = {}
        for point in data_dict["points"]:
            cell = tuple(np.floor((point[:3] - RANGE[:3]) / config.VOXEL_SIZE)[::-1])
            if (
                cell[0] == 0
                and 0 <= min(cell) <= max(cell) < 16
                and (cell in cells or len(cells) < 50)
            ):
                cells.setdefault(cell, []).append(point)
        padding = np.zeros(4, np.float32)
        data_dict["voxels"] = np.array([[*points, padding][:2] for points in cells.values()])
        data_dict["voxel_coords"] = np.array(list(cells))
        data_dict["voxel_num_points"] = np.minimum(list(map(len, cells.values())), 2)
        return data_dict

    def forward(self, data_dict):
        for step in self.data_processor_queue:
            data_dict = step(data_dict=data_dict)
        return data_dict


class DatasetTemplate:
    @staticmethod
    def collate_batch(samples):
        batch = {}
        for key in samples[0].keys() - {"use_lead_xyz"}:
            values = [sample[key] for sample in samples]
            if key in ("points", "voxel_coords"):
                values = [np.insert(value, 0, index, 1) for index, value in enumerate(values)]
            batch[key] = np.concatenate(values)
        return batch


class CustomDataset(DatasetTemplate):
    def __init__(self, augmentor, processor):
        self.data_augmentor, self.data_processor = augmentor, processor

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        points = rng.uniform(-9, 9, (400, 4)).astype(np.float32) * np.float32([1, 1, 0.1, 1])
        sample = {"points": points, "gt_boxes": np.ones((2, 7), np.float32), "use_lead_xyz": True}
        sample["gt_boxes_mask"] = np.array([True, False])
        return self.data_processor.forward(self.data_augmentor.forward(sample))


def build_dataloader(dataset, **options):
    return DataLoader(dataset, 2, collate_fn=dataset.collate_batch, **options)


class KittiDataset:
    def __init__(self):
        self.dataset_cfg = Config(FOV_POINTS_ONLY=True)
        self.kitti_infos = [{"image": {"image_shape": np.array([375, 1242])}}]

    def get_calib(self, frame):
        to_camera = np.float32([[0, -1, 0, 0], [0, 0, -1, -0.1], [1, 0, 0, -0.3]])
        projection = np.float32([[720, 0, 610, 45], [0, 720, 170, 0], [0, 0, 1, 0]])
        calibration = SimpleNamespace(P2=projection, R0=np.eye(3, dtype=np.float32), V2C=to_camera)
        calibration.lidar_to_rect = lambda points: np.insert(points, 3, 1, 1) @ to_camera.T
        return calibration

    def get_lidar(self, frame):
        return np.random.default_rng(0).normal(0, 5, (50_000, 4)).astype(np.float32)

    def get_fov_flag(self, in_camera, image_shape, calibration):
        self.tested_count = len(in_camera)
        u, v, depth = calibration.P2 @ np.insert(in_camera, 3, 1, 1).T
        height, width = np.outer(image_shape, depth)
        return (depth > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)

    def __getitem__(self, index):
        calibration, points = self.get_calib(index), self.get_lidar(index)
        if self.dataset_cfg.FOV_POINTS_ONLY:
            in_camera = calibration.lidar_to_rect(points[:, :3])
            points = points[self.get_fov_flag(in_camera, (375, 1242), calibration)]
        return points


class NuScenesDataset:
    def __init__(self, root_path, infos):
        self.root_path, self.infos = root_path, infos

    def get_lidar_with_sweeps(self, index, max_sweeps=1):
        info = self.infos[index]
        chosen = np.random.choice(len(info["sweeps"]), max_sweeps - 1, replace=False)
        clouds = []
        for sweep in [info, *(info["sweeps"][number] for number in chosen)]:
            cloud = np.fromfile(self.root_path / sweep["lidar_path"], np.float32).reshape(-1, 5)
            if sweep is not info:
                cloud = cloud[np.abs(cloud[:, :2]).max(1) >= 1]
            if (pose := sweep.get("transform_matrix")) is not None:
                cloud[:, :3] = cloud[:, :3] @ pose[:3, :3].T + pose[:3, 3]
            cloud[:, 4] = sweep.get("time_lag", 0)
            clouds.append(cloud)
        return np.concatenate(clouds)
