"""Real inputs, from the folder named by GPU_PREP_DATA."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpu_prep.ops.bev_plan import MATRICES

TEN_SWEEPS = "nuscenes/10sweeps_ff9eff43.f32.bin"
KITTI_SCAN = "kitti/full_000000.bin"
CALIBRATION = "calib/nuscenes_fd842039.json"


def get_data_directory() -> Path | None:
    name = os.environ.get("GPU_PREP_DATA")
    return Path(name) if name else None


def read_cloud(path: Path, columns: Sequence[str]) -> np.ndarray:
    """A KITTI or nuScenes file with as many columns as a preset wants."""
    points = np.fromfile(path, np.float32).reshape(-1, 4 if path.parent.name == "kitti" else 5)
    if points.shape[1] > len(columns):
        points = points[:, [0, 1, 2, 4 if "time" in columns else 3]]
    return np.ascontiguousarray(points)


def read_calibration(path: Path) -> dict[str, np.ndarray]:
    document = json.loads(path.read_text())
    return {name: np.array(document[name], np.float32) for name in MATRICES}
