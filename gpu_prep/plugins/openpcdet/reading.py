"""Fast paths of the dataset classes: nuScenes' sweeps and KITTI's camera view filter."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

import gpu_prep as gp
from gpu_prep.plugins import fast_paths
from gpu_prep.plugins.openpcdet import point_kernels

# A point this near a side of the view frustum, in pixels times metres of depth, goes through
# OpenPCDet's own test. Rounding errors are below 0.1.
_FRUSTUM_TOLERANCE = 2.0


def merge_sweeps(
    original: Callable[..., np.ndarray], dataset: Any, index: int, max_sweeps: int = 1
) -> np.ndarray:
    """`NuScenesDataset.get_lidar_with_sweeps`, with the same draw of sweeps."""
    info, random_state = dataset.infos[index], np.random.get_state(legacy=False)
    chosen = np.random.choice(len(info["sweeps"]), max_sweeps - 1, replace=False)
    key_frame = {"lidar_path": info["lidar_path"], "transform_matrix": None, "time_lag": 0.0}
    sweeps: list[Any] = [key_frame, *(info["sweeps"][number] for number in chosen)]
    clouds = [_read_sweep(dataset.root_path / sweep["lidar_path"]) for sweep in sweeps]
    poses = [np.eye(4) if (pose := s["transform_matrix"]) is None else pose for s in sweeps]
    timestamps = [-sweep["time_lag"] for sweep in sweeps]
    try:
        return gp.merge_sweeps(clouds, poses, timestamps, keep_key_ego=True)
    except ValueError:  # OpenPCDet also accepts sweeps later than the key frame, for example
        np.random.set_state(random_state)
        return original(dataset, index, max_sweeps)


def _read_sweep(path: Any) -> np.ndarray:
    """[N,4]: the file without its ring column. NumPy copies 16-byte items faster than rows."""
    rows = np.fromfile(path, np.float32).reshape(-1, 5)
    return np.ascontiguousarray(rows[:, :4].view(np.complex128)).view(np.float32)


def select_view_filter(dataset: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    fast_paths.require_settings(FOV_POINTS_ONLY=(dataset.dataset_cfg.get("FOV_POINTS_ONLY"), True))
    return _get_filtered_sample


def _get_filtered_sample(original: Callable[..., Any], dataset: Any, index: int) -> Any:
    if not dataset.dataset_cfg.FOV_POINTS_ONLY:
        return original(dataset, index)
    return original(_FilteredDataset(dataset, index), index)


class _FilteredDataset:
    """A `KittiDataset` for one `__getitem__` call, whose `get_lidar` applies the view filter."""

    def __init__(self, dataset: Any, index: int) -> None:
        self._dataset, self._index = dataset, index
        self.dataset_cfg = SimpleNamespace(FOV_POINTS_ONLY=False, get=dataset.dataset_cfg.get)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def get_calib(self, frame: str) -> Any:
        self._calibration = self._dataset.get_calib(frame)
        return self._calibration

    def get_lidar(self, frame: str) -> np.ndarray:
        points, calibration = self._dataset.get_lidar(frame), self._calibration
        image_shape = self.kitti_infos[self._index % len(self.kitti_infos)]["image"]["image_shape"]
        distances = np.zeros(len(points), np.float32)
        is_standard = points.shape[1] == 4 and points.dtype == np.float32
        if is_standard and calibration.P2[2, :3].tolist() == [0, 0, 1]:
            to_camera = np.vstack([calibration.R0 @ calibration.V2C, (0, 0, 0, 1)])
            (u, v), depth = calibration.P2[:2] @ to_camera, to_camera[2]
            planes = np.array([u, image_shape[1] * depth - u, v, image_shape[0] * depth - v])
            distances = point_kernels.measure_plane_distances(points, planes)
        is_visible = distances > -_FRUSTUM_TOLERANCE
        uncertain = np.flatnonzero(is_visible & (distances < _FRUSTUM_TOLERANCE))
        in_camera = calibration.lidar_to_rect(points[uncertain, :3])
        is_visible[uncertain] = self.get_fov_flag(in_camera, image_shape, calibration)
        return points.compress(is_visible, axis=0)
