"""Small datasets in mmdetection3d's layouts: real clouds with simulated labels and objects."""

import copy
import functools
import pickle
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import gpu_prep as gp
from bench.frameworks import sweeps
from testkit import scenes, workloads

_FRAME_COUNT, _LABEL_COUNT, _OBJECTS_PER_CLASS = 4, 12, 60
# Each dataset's file prefix, point columns and box columns.
_FORMATS = {
    "KittiDataset": ("kitti", 4, 7),
    "NuScenesDataset": ("nuscenes", 5, 9),
    "LyftDataset": ("lyft", 5, 7),
    "WaymoDataset": ("waymo", 6, 7),
}
_LIDAR_TO_CAMERA = np.array([[0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1]])
_PROJECTION = np.array([[720, 0, 610, 45], [0, 720, 173, 0.2], [0, 0, 1, 0.003], [0, 0, 0, 1]])


@functools.cache
def write_dataset(dataset_type: str, data_root: str) -> None:
    """Write the clouds, the info files and the object database under `data_root`."""
    if dataset_type not in _FORMATS:
        raise NotImplementedError(f"cannot imitate {dataset_type}")
    root, (prefix, column_count, box_width) = Path(data_root), _FORMATS[dataset_type]
    classes = getattr(import_module("mmdet3d.datasets"), dataset_type).METAINFO["classes"]
    cloud = workloads.load_cloud("pointpillars-kitti" if prefix == "kitti" else "voxelnet-nuscenes")
    info: dict[str, Any] = {"timestamp": 1.5e9, "token": "scene", "context_name": "scene"}
    if prefix == "kitti":
        cloud = cloud[np.abs(cloud[:, 1]) < 0.85 * cloud[:, 0]]  # the camera's field of view
        _write_file(root / "training/velodyne_reduced/0.bin", cloud.tobytes())
        camera = {"lidar2cam": _LIDAR_TO_CAMERA, "cam2img": _PROJECTION, "img_path": "0.png"}
        info |= {"images": {"CAM2": camera | {"height": 375, "width": 1242}}}
        info["plane"] = [0, -1, 0, 1.6]
    elif prefix == "waymo":
        _write_file(root / "training/velodyne/0.bin", np.pad(cloud, [(0, 0), (0, 1)]).tobytes())
    else:
        info["lidar_sweeps"] = _write_sweeps(root, prefix, info["timestamp"])
    info["lidar_points"] = {"lidar_path": "0.bin", "num_pts_feats": column_count}
    frames = [
        copy.deepcopy(info)  # the dataset rewrites the paths in place
        | {"sample_idx": index, "instances": _create_labels(prefix, cloud, classes, index)}
        for index in range(_FRAME_COUNT)
    ]
    metainfo = {"categories": {name: index for index, name in enumerate(classes)}}
    for split in ("train", "val"):
        content = pickle.dumps({"metainfo": metainfo, "data_list": frames})
        _write_file(root / f"{prefix}_infos_{split}.pkl", content)
    database = _write_objects(root, cloud, classes, column_count, box_width)
    _write_file(root / f"{prefix}_dbinfos_train.pkl", pickle.dumps(database))


def _write_sweeps(root: Path, prefix: str, timestamp: float) -> list[dict[str, Any]]:
    """The key frame and 11 sweeps, which is more than any config takes, so that they are drawn."""
    nuscenes_directories = "samples/LIDAR_TOP", "sweeps/LIDAR_TOP"
    directories = nuscenes_directories if prefix == "nuscenes" else ("v1.01-train/lidar",) * 2
    entries = []
    for index, sweep in enumerate(sweeps.create_sweeps()):
        _write_file(root / directories[index > 0] / f"{index}.bin", sweep.points.tobytes())
        file = {"lidar_path": f"{index}.bin", "lidar2sensor": np.linalg.inv(sweep.pose).tolist()}
        entries.append({"lidar_points": file, "timestamp": timestamp - sweep.lag})
    return entries[1:] + copy.deepcopy(entries[1:3])


def _create_labels(
    prefix: str, cloud: np.ndarray, classes: Sequence[str], seed: int
) -> list[dict[str, Any]]:
    boxes = scenes.simulate_boxes(cloud, _LABEL_COUNT, 100 + seed)
    rows = boxes[:, :7]
    if prefix in ("kitti", "waymo"):  # the others' labels have z at the centre
        rows = gp.convert_boxes(rows, "openpcdet", "mmdet3d")
    if prefix == "kitti":
        structures = import_module("mmdet3d.structures")
        lidar_boxes = structures.LiDARInstance3DBoxes(rows)
        rows = lidar_boxes.convert_to(structures.Box3DMode.CAM, _LIDAR_TO_CAMERA).numpy()
    attributes = {"bbox": [0, 0, 60, 60], "truncated": 0, "occluded": 0, "alpha": 0, "score": 0}
    attributes |= {"num_lidar_pts": 9, "bbox_3d_isvalid": True}
    labels = np.arange(_LABEL_COUNT) % (3 if prefix == "kitti" else len(classes))
    return [
        attributes
        | {"bbox_3d": row.tolist(), "velocity": box[7:9].tolist()}
        | {"bbox_label": label, "bbox_label_3d": label}
        for row, box, label in zip(rows, boxes, labels.tolist(), strict=True)
    ]


def _write_objects(
    root: Path, cloud: np.ndarray, classes: Sequence[str], column_count: int, box_width: int
) -> dict[str, list[dict[str, Any]]]:
    """The database of objects to paste. Their points are relative to the box's bottom centre."""
    database: dict[str, list[dict[str, Any]]] = {name: [] for name in classes}
    for seed, name in enumerate(classes, 1):
        for index, box in enumerate(scenes.simulate_boxes(cloud, _OBJECTS_PER_CLASS, seed)):
            points, path = (
                scenes.simulate_objects(box[None], column_count),
                f"objects/{name}{index}.bin",
            )
            box[2] -= box[5] / 2
            points[:, :3] -= box[:3]
            _write_file(root / path, points.tobytes())
            entry = {"name": name, "path": path, "box3d_lidar": box[:box_width], "difficulty": 0}
            database[name].append(entry | {"num_points_in_gt": len(points)})
    return database


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
