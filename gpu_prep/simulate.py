"""Simulated inputs for demos, tests and benchmarks: a ray-cast street, and a camera rig."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

SENSOR_HEIGHT = 1.84
MAX_RANGE = 100.0
BEAM_ELEVATIONS = np.radians(np.linspace(-30.7, 10.7, 32))
AZIMUTH_STEPS = 1084
SWEEP_SECONDS = 0.05
EGO_SPEED = 6.0  # m/s along x


class Scene(NamedTuple):
    """Upright boxes on flat ground, as rows of centre x, centre y, length, width, height, yaw."""

    cars: np.ndarray
    obstacles: np.ndarray  # walls, poles and bushes


def make_scene(seed: int = 0, cars: int = 24, extent: float = 48.0) -> Scene:
    """A street along x with cars within `extent` metres, and walls and clutter beside it."""
    rng = np.random.default_rng(seed)

    def make_boxes(
        count: int, near: float, far: float, size: Sequence[float], yaw: float
    ) -> np.ndarray:
        x = rng.uniform(-extent, extent, count)
        y = rng.choice([-1, 1], count) * rng.uniform(near, far, count)
        sizes = np.multiply(size, rng.uniform(0.85, 1.15, (count, 3)))
        return np.column_stack([x, y, sizes, rng.normal(0, yaw, count)])

    walls = make_boxes(8, 24, 44, (18, 8, 7), 0.15)
    clutter = make_boxes(14, 13, 30, (1.5, 1.5, 3), 1.0)
    return Scene(make_boxes(cars, 3, 12, (4.5, 1.9, 1.6), 0.2), np.vstack([walls, clutter]))


def scan(
    scene: Scene, sweeps: int = 10, azimuth_steps: int = AZIMUTH_STEPS, seed: int = 0
) -> np.ndarray:
    """float32 [N,5] x, y, z, intensity 0..255, time lag; newest sweep first, in firing order."""
    rng = np.random.default_rng(seed)
    clouds = []
    for sweep in range(sweeps):
        lag = sweep * SWEEP_SECONDS
        origin = np.array([-EGO_SPEED * lag, 0, 0])
        azimuth = (np.arange(azimuth_steps) + rng.random()) * (2 * np.pi / azimuth_steps)
        azimuth, elevation = np.meshgrid(azimuth, BEAM_ELEVATIONS, indexing="ij")
        planar = np.cos(elevation)
        rays = np.stack([planar * np.cos(azimuth), planar * np.sin(azimuth), np.sin(elevation)])
        rays = rays.reshape(3, -1)
        distance, reflectivity = _cast_rays(scene, origin, rays)
        # Some low beams hit the sensor's own mount, which puts thousands of points in one cell.
        hits_mount = (elevation.ravel() < -0.35) & (np.cos(azimuth.ravel()) < -0.8)
        distance = np.where(hits_mount, 0.3, distance) + rng.normal(0, 0.02, len(hits_mount))
        hit = (distance < MAX_RANGE) & (rng.random(len(hits_mount)) > 0.03)
        xyz = origin + (rays[:, hit] * distance[hit]).T
        intensity = np.clip(np.rint(rng.gamma(4, reflectivity[hit] / 4)), 0, 255)
        clouds.append(np.column_stack([xyz, intensity, np.full(len(xyz), lag)]))
    return np.concatenate(clouds, dtype=np.float32)


def _cast_rays(scene: Scene, origin: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distance to the nearest surface along each ray, and its reflectivity."""
    distance = np.where(rays[2] < 0, -(SENSOR_HEIGHT + origin[2]) / rays[2], np.inf)
    reflectivity = np.full(len(distance), 12.0)
    for boxes, box_reflectivity in ((scene.cars, 70.0), (scene.obstacles, 35.0)):
        for x, y, length, width, height, yaw in boxes:
            offset = origin - (x, y, height / 2 - SENSOR_HEIGHT)
            # Only rays that pass near the box in plan view need the slab test.
            offset_2d = np.abs(offset[0] * rays[1] - offset[1] * rays[0])
            near = np.flatnonzero(offset_2d < math.hypot(length, width) / 2)
            to_box = _make_z_rotation(-yaw)
            start, direction = (to_box @ offset)[:, None], to_box @ rays[:, near]
            half = np.copysign(np.array([[length], [width], [height]]) / 2, direction)
            with np.errstate(divide="ignore"):
                enter = ((-half - start) / direction).max(0)
                leave = ((half - start) / direction).min(0)
            hit = (enter > 0) & (enter < leave) & (enter < distance[near])
            distance[near[hit]], reflectivity[near[hit]] = enter[hit], box_reflectivity
    return distance, reflectivity


def cloud(
    points: int = 300_000,
    columns: Sequence[str] = ("x", "y", "z", "intensity", "time"),
    seed: int = 0,
) -> np.ndarray:
    """Exactly `points` points of up to ten merged sweeps. Unknown columns hold zeros."""
    returns_per_step = 21  # of 32 beams; the rest have no return. Excess points are cut off below.
    sweeps = min(10, 1 + points // 30_000)
    steps = points // (sweeps * returns_per_step) + 8
    scanned = scan(make_scene(seed), sweeps, steps, seed)[:points]
    by_name = dict(zip(("x", "y", "z", "intensity", "time"), scanned.T, strict=True))
    return np.column_stack([by_name.get(name, np.zeros_like(by_name["x"])) for name in columns])


def _make_z_rotation(angle: float) -> np.ndarray:
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def calibration(seed: int | None = None, cameras: int = 6) -> dict[str, np.ndarray]:
    """The four matrices of `bev_pool_plan`, for a ring of 1600x900 cameras cropped to 704x256.

    With a seed, images and LiDAR are rotated, flipped and scaled as in training.
    """
    rng = np.random.default_rng(seed or 0)
    camera2lidar, intrinsics, image_aug = np.tile(np.eye(4), (3, cameras, 1, 1))
    optical_axes = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # right, down, forward
    for n in range(cameras):
        heading = _make_z_rotation(2 * np.pi * n / cameras + 0.02)
        camera2lidar[n, :3, :3] = heading @ optical_axes @ _make_z_rotation(rng.normal(0, 0.005))
        camera2lidar[n, :3, 3] = heading @ (0.6, 0, -0.3)
        intrinsics[n, :2, :3] = [[1260, 0, 810], [0, 1260, 480]]
        image_aug[n, :2] = [[0.48, 0, 0, -32], [0, 0.48, 0, -176]]
        if seed is not None:
            image_aug[n, :3] = _draw_transform(rng, 0.09, (352, 128, 0), 1) @ image_aug[n]
    lidar_aug = np.eye(4)
    if seed is not None:
        lidar_aug[:3] = _draw_transform(rng, 0.78, rng.normal(0, 0.5, 3), rng.uniform(0.9, 1.1))
    return {
        "camera2lidar": camera2lidar.astype(np.float32),
        "camera_intrinsics": intrinsics.astype(np.float32),
        "img_aug_matrix": image_aug.astype(np.float32),
        "lidar_aug_matrix": lidar_aug.astype(np.float32),
    }


def render(scene: Scene, xs: Sequence[float], ys: Sequence[float]) -> np.ndarray:
    """Depth and reflectivity, each [6,fH,fW], as the cameras of `calibration()` see the scene."""
    poses, intrinsics, image_augs, _ = calibration().values()
    x, y = np.meshgrid(xs, ys)
    images = []
    for pose, intrinsic, image_aug in zip(poses, intrinsics, image_augs, strict=True):
        pixels = np.stack([x, y, np.ones_like(x)]).reshape(3, -1) - image_aug[:3, 3:]
        rays = pose[:3, :3] @ np.linalg.solve(image_aug[:3, :3] @ intrinsic[:3, :3], pixels)
        length = np.linalg.norm(rays, axis=0)
        distance, reflectivity = _cast_rays(scene, pose[:3, 3], rays / length)
        images.append(np.stack([distance / length, reflectivity]).reshape(2, *x.shape))
    return np.stack(images, axis=1)


def _draw_transform(
    rng: np.random.Generator, max_angle: float, centre: Any, z_scale: float
) -> np.ndarray:
    """A random 3x4 transform: a rotation, flip and scaling about `centre`."""
    scale = rng.uniform(0.9, 1.1)
    linear = _make_z_rotation(rng.uniform(-max_angle, max_angle))
    linear = linear @ np.diag([rng.choice([-1, 1]) * scale, scale, z_scale])
    return np.column_stack([linear, centre - linear @ centre])
