"""Small datasets in OpenPCDet's layouts: real clouds with simulated labels and objects."""

import contextlib
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import gpu_prep as gp
from testkit import scenes, workloads

KITTI_FRAME_COUNT = 16
_LABEL_COUNT, _OBJECTS_PER_CLASS = 12, 60
_VELOCITY_KEYS = "TRAIN_WITH_SPEED", "USE_PREDBOX"
_KITTI_SIZES = {"Car": (3.9, 1.6, 1.56), "Pedestrian": (0.8, 0.6, 1.73), "Cyclist": (1.8, 0.6, 1.7)}
_KITTI_IMAGE_SIZE = 1242, 375
_KITTI_PROJECTION = "720 0 610 45 0 720 173 0.2 0 0 1 0.003"
_KITTI_CALIBRATION = {f"P{camera}": _KITTI_PROJECTION for camera in range(4)} | {
    "R0_rect": "1 0 0 0 1 0 0 0 1",
    "Tr_velo_to_cam": "0 -1 0 0 0 0 -1 -0.08 1 0 0 -0.27",
}


def write_dataset(config: Any, root: Path, name: str, point_stride: int = 1) -> Path:
    """Write the files that `config` reads under the checkout `root`, and return their directory."""
    data, class_names = config.DATA_CONFIG, config.CLASS_NAMES
    if data.DATASET == "KittiDataset":
        return root / "data/kitti"  # shared by all configs; see `write_kitti`
    directory = root / "data" / name
    base = directory / data.get("VERSION", "")
    column_count = len(data.POINT_FEATURE_ENCODING.src_feature_list)
    has_velocity = data.DATASET == "NuScenesDataset" or any(map(data.get, _VELOCITY_KEYS))
    cloud, box_width = workloads.load_cloud("centerpoint-nuscenes"), 9 if has_velocity else 7
    cloud = cloud[::point_stride].copy()
    boxes = scenes.simulate_boxes(cloud, _LABEL_COUNT)[:, :box_width]
    # Real scenes have few classes, so the others are pasted: for nuScenes these are its commonest.
    common_names = class_names[0], class_names[-2], "ignore", class_names[len(class_names) // 2]
    names = np.resize(common_names, _LABEL_COUNT)
    for split in data.DATA_SPLIT.values():
        _write_file(base / f"ImageSets/{split}.txt", b"000000\n")
    infos = _WRITERS[data.DATASET](base, data, cloud, boxes, names)
    for paths in data.get("INFO_PATH", {}).values():
        _write_file(base / paths[0], pickle.dumps(infos))
    for step in data.DATA_AUGMENTOR.AUG_CONFIG_LIST:
        if step.NAME == "gt_sampling":
            step.USE_SHARED_MEMORY = False
            width = step.get("NUM_POINT_FEATURES", column_count)
            database = _write_objects(base, cloud, class_names, box_width, width)
            _write_file(base / step.DB_INFO_PATH[0], pickle.dumps(database))
    data.BALANCED_RESAMPLING = data.USE_SHARED_MEMORY = False
    return directory


def write_kitti(root: Path) -> None:
    """Write raw KITTI files, and index them with OpenPCDet's own `create_kitti_infos`."""
    import yaml
    from easydict import EasyDict
    from pcdet.datasets.kitti import kitti_dataset

    directory, rng = root / "data/kitti", np.random.default_rng(0)
    frames = [f"{index:06}" for index in range(KITTI_FRAME_COUNT)]
    for split, split_frames in (("train", frames), ("val", frames), ("test", [])):
        _write_file(directory / f"ImageSets/{split}.txt", "\n".join(split_frames).encode())
    scan, names = workloads.load_cloud("pointpillars-kitti"), list(_KITTI_SIZES) * 3
    calibration = "".join(f"{key}: {values}\n" for key, values in _KITTI_CALIBRATION.items())
    image, depths = _encode_image(_KITTI_IMAGE_SIZE, "RGB"), _encode_image(_KITTI_IMAGE_SIZE, "L")
    for frame in frames:
        sizes = np.array([_KITTI_SIZES[name] for name in names])
        x = rng.permutation(len(names)) * 4.5 + 6
        y, z = x * rng.uniform(-0.6, 0.6, len(x)), sizes[:, 2] / 2 - 1.65
        boxes = np.column_stack([x, y, z, sizes, rng.uniform(-3, 3, len(x))])
        cloud = gp.augment(scan, remove=boxes, paste=scenes.simulate_objects(boxes, 4, 150))
        labels = "".join(map(_format_kitti_label, names, boxes))
        for path, content in {
            f"velodyne/{frame}.bin": cloud.tobytes(),
            f"calib/{frame}.txt": calibration.encode(),
            f"label_2/{frame}.txt": labels.encode(),
            f"planes/{frame}.txt": b"# Plane\nWidth 4\nHeight 1\n0 -1 0 1.6\n",
            f"image_2/{frame}.png": image,
            f"depth_2/{frame}.png": depths,
        }.items():
            _write_file(directory / "training" / path, content)
    settings = yaml.safe_load((root / "tools/cfgs/dataset_configs/kitti_dataset.yaml").read_text())
    kitti_dataset.Path = Path  # which it imports only when run as a script
    with contextlib.redirect_stdout(io.StringIO()):
        kitti_dataset.create_kitti_infos(
            EasyDict(settings), list(_KITTI_SIZES), directory, directory, workers=1
        )


def _format_kitti_label(name: str, box: np.ndarray) -> str:
    x, y, z, length, width, height, heading = box
    location = -y, height / 2 - z - 0.08, x - 0.27
    u, v = 610 + 720 * location[0] / location[2], 173 + 720 * location[1] / location[2]
    rectangle = u - 20, v - max(45, 720 * height / x), u + 20, v
    values = 0, *rectangle, height, width, length, *location, -heading - np.pi / 2
    return f"{name} 0 0 {' '.join(f'{value:.2f}' for value in values)}\n"


def _write_nuscenes(base: Path, data: Any, cloud: Any, boxes: Any, names: Any) -> list[Any]:
    """Also Lyft. The cloud is split into sweeps again, with a ring and the vehicle's returns."""
    rng, sweeps = np.random.default_rng(0), []
    for index, part in enumerate(np.array_split(cloud, 10)):
        rotation = np.cos(index / 400), 0, 0, np.sin(index / 400)
        pose = gp.pose_matrix(rotation, (0.02 * index, -0.3 * index, 0))
        points = np.vstack([gp.augment(part, np.linalg.inv(pose)), rng.uniform(-1, 1, (8000, 5))])
        points[:, 4] = np.arange(len(points)) % 32
        _write_file(base / f"{index}.pcd.bin", points.astype(np.float32).tobytes())
        sweep = {"lidar_path": f"{index}.pcd.bin", "transform_matrix": pose}
        sweeps.append(sweep | {"time_lag": 0.05 * index})
    boxes[0, 7:] = np.nan  # as nuScenes has for an object that is seen once
    info: dict[str, Any] = {"lidar_path": "0.pcd.bin", "token": "scene", "sweeps": sweeps[1:]}
    info |= {"gt_boxes": boxes, "gt_names": names, "num_lidar_pts": np.full(len(boxes), 9)}
    if "CAMERA_CONFIG" in data:
        _write_file(base / "camera.png", _encode_image((1600, 900), "RGB"))
        info["cams"] = {
            index: {
                "data_path": "camera.png",
                "sensor2lidar_rotation": pose[:3, :3],
                "sensor2lidar_translation": pose[:3, 3],
                "camera_intrinsics": intrinsics[:3, :3],
                "sensor2ego_rotation": [1, 0, 0, 0],
                "sensor2ego_translation": [0, 0, 0],
            }
            for index, (pose, intrinsics) in enumerate(
                zip(*workloads.load_calibration()[:2], strict=True)
            )
        }
    return [info]


def _write_waymo(base: Path, data: Any, cloud: Any, boxes: Any, names: Any) -> list[Any]:
    directory, infos, predictions = base / data.PROCESSED_DATA_TAG / "000000", [], []
    annotations = {"name": names, "gt_boxes_lidar": boxes, "num_points_in_gt": np.ones(len(boxes))}
    points = np.column_stack([cloud[::2], np.full(len(cloud[::2]), -1, np.float32)])
    for index in range(2):
        _write_array(directory / f"{index:04}.npy", points)
        info = {"point_cloud": {"lidar_sequence": "000000", "sample_idx": index}}
        frame = {"frame_id": f"000000_{index:03}"}
        pose = gp.pose_matrix((1, 0, 0, 0), (index, 0, 0))
        infos.append(info | frame | {"pose": pose, "annos": annotations})
        is_known = names != "ignore"
        prediction = {"name": names[is_known], "boxes_lidar": boxes[is_known]}
        predictions.append(frame | prediction | {"score": np.ones(is_known.sum())})
    _write_file(directory / "000000.pkl", pickle.dumps(infos))
    _write_file(base / "predictions.pkl", pickle.dumps(predictions))
    data.ROI_BOXES_PATH = dict.fromkeys(("train", "test"), str(base / "predictions.pkl"))
    return infos


def _write_once(base: Path, data: Any, cloud: Any, boxes: Any, names: Any) -> list[Any]:
    _write_file(base / "data/0/lidar_roof/0.bin", cloud[::4, :4].tobytes())
    return [{"frame_id": "0", "sequence_id": "0", "annos": {"name": names, "boxes_3d": boxes}}]


def _write_custom(base: Path, data: Any, cloud: Any, boxes: Any, names: Any) -> list[Any]:
    _write_array(base / "points/000000.npy", cloud[::4, :4])
    annotations = {"name": names, "gt_boxes_lidar": boxes}
    return [{"point_cloud": {"lidar_idx": "000000"}, "annos": annotations}]


def _write_argoverse(base: Path, data: Any, cloud: Any, boxes: Any, names: Any) -> list[Any]:
    _write_file(base / "training/velodyne/000000.bin", cloud[::3, :4].tobytes())
    annotations = {"location": boxes[:, :3], "dimensions": boxes[:, 3:6], "rotation_y": boxes[:, 6]}
    return [
        {"point_cloud": {"velodyne_path": "000000.bin"}, "annos": annotations | {"name": names}}
    ]


_WRITERS = {
    "NuScenesDataset": _write_nuscenes,
    "LyftDataset": _write_nuscenes,
    "WaymoDataset": _write_waymo,
    "ONCEDataset": _write_once,
    "CustomDataset": _write_custom,
    "Argo2Dataset": _write_argoverse,
}


def _write_objects(
    base: Path, cloud: np.ndarray, class_names: Sequence[str], box_width: int, column_count: int
) -> dict[str, list[dict[str, Any]]]:
    """The database of objects to paste."""
    database: dict[str, list[dict[str, Any]]] = {name: [] for name in class_names}
    for seed, name in enumerate(class_names, 1):
        for index, box in enumerate(scenes.simulate_boxes(cloud, _OBJECTS_PER_CLASS, seed)):
            points, path = (
                scenes.simulate_objects(box[None], column_count),
                f"objects/{name}{index}.bin",
            )
            points[:, :3] -= box[:3]
            _write_file(base / path, points.tobytes())
            entry = {"name": name, "path": path, "box3d_lidar": box[:box_width], "difficulty": 0}
            database[name].append(entry | {"num_points_in_gt": len(points)})
    return database


def _encode_image(size: tuple[int, int], mode: str) -> bytes:
    buffer = io.BytesIO()
    Image.linear_gradient("L").resize(size).convert(mode).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _write_array(path: Path, array: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
