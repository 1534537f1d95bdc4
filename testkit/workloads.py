"""Inputs for the benchmarks: real where GPU_PREP_DATA is set, and otherwise simulated."""

import functools
from typing import Any

import numpy as np

import gpu_prep as gp
from gpu_prep import simulate
from gpu_prep.config.loading import ViewPreset
from gpu_prep.core.arrays import BFLOAT16
from testkit import data

SMALL_VIEW = {"feature_size": (2, 4), "depth_range": (1, 33, 4), "x_range": (-32, 32, 8)}


def load_cloud(preset: str) -> np.ndarray:
    """A KITTI scan for presets made for KITTI, and otherwise the 10-sweep nuScenes cloud."""
    columns, kitti = gp.load_config(preset).columns, preset.endswith(("kitti", "n-pointpillars"))
    if directory := data.get_data_directory():
        return data.read_cloud(directory / (data.KITTI_SCAN if kitti else data.TEN_SWEEPS), columns)
    return simulate_cloud(115_384 if kitti else 271_156, columns)


@functools.lru_cache(maxsize=4)
def simulate_cloud(points: int, columns: tuple[str, ...]) -> np.ndarray:
    return simulate.cloud(points, columns)


def reorder_points(points: np.ndarray, order: str) -> np.ndarray:
    if order == "shuffled":
        return np.random.default_rng(0).permutation(points)
    if order == "one cell":
        points = points.copy()
        points[:, :3] = 1.01, 1.01, -0.99
    return points


def make_pillar_cloud(pillars: int, points: int = 300_000) -> np.ndarray:
    """Exactly so many pillars of `horizon-centerpoint`, each visited in runs as a scan would."""
    rng = np.random.default_rng(pillars)
    cells = np.resize(np.repeat(rng.choice(512 * 512, pillars, replace=False), 3), points)
    xy = (np.column_stack(np.divmod(cells, 512)) + rng.uniform(0.1, 0.9, (points, 2))) * 0.2 - 51.2
    return np.column_stack([xy, rng.uniform((-3, 0, 0), (1, 255, 0.5), (points, 3))]).astype("f4")


def load_calibration() -> list[np.ndarray]:
    directory = data.get_data_directory()
    matrices = (
        data.read_calibration(directory / data.CALIBRATION) if directory else simulate.calibration()
    )
    return list(matrices.values())


def load_view(full_size: bool, preset: ViewPreset = "bevfusion-nuscenes") -> gp.BevView:
    return gp.load_config(preset, **({} if full_size else SMALL_VIEW | {"y_range": (-24, 24, 8)}))


def build_plan(matrices: Any, view: gp.BevView, format: int = 1, **options: Any) -> gp.BevPlan:
    pose, intrinsics, warp, lidar = matrices
    return gp.bev_pool_plan(pose, intrinsics, warp, lidar, view, format, 80, **options)


def make_values(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    rng = np.random.default_rng(len(shape) + shape[-1])
    if dtype == "int8":
        return rng.integers(-128, 128, shape, np.int8)
    return rng.random(shape, np.float32).astype(BFLOAT16 if dtype == "bfloat16" else dtype)


def make_layers(inputs: int, widths: tuple[int, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
    """A pillar network's weights and biases."""
    shapes = zip(widths, (inputs, *(2 * width for width in widths)), strict=False)
    return [
        (make_values(shape, "float32") - 0.5, make_values(shape[:1], "float32") - 0.5)
        for shape in shapes
    ]


def make_pool_inputs(plan: gp.BevPlan, dtype: str, channels: int = 80) -> list[np.ndarray]:
    pixels = plan.shape.cameras, plan.shape.height, plan.shape.width
    return [make_values((*pixels, size), dtype) for size in (plan.shape.depths, channels)]
