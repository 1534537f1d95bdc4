"""Ten nuScenes sweeps, made by splitting a real merged cloud."""

from typing import NamedTuple

import numpy as np

import gpu_prep as gp
from testkit import workloads

_EGO_POINT_COUNT = 8000


class Sweep(NamedTuple):
    points: np.ndarray  # float32 x, y, z, intensity, ring
    pose: np.ndarray  # [4,4], to the key frame
    lag: float  # seconds


def create_sweeps() -> list[Sweep]:
    """The key frame comes first. Each sweep gets a ring column and returns from the vehicle."""
    rng, sweeps = np.random.default_rng(0), []
    for index, part in enumerate(np.array_split(workloads.load_cloud("centerpoint-nuscenes"), 10)):
        rotation = np.cos(index / 400), 0, 0, np.sin(index / 400)
        pose = gp.pose_matrix(rotation, (0.02 * index, -0.3 * index, 0))
        ego_points = rng.uniform(-1, 1, (_EGO_POINT_COUNT, 5))
        points = np.vstack([gp.augment(part, np.linalg.inv(pose)), ego_points]).astype(np.float32)
        points[:, 4] = np.arange(len(points)) % 32
        sweeps.append(Sweep(points, pose, 0.05 * index))
    return sweeps
