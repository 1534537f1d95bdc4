"""Both pipelines on simulated inputs: LiDAR to a pillar canvas, and cameras to a pooled grid."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from gpu_prep import simulate
from gpu_prep.bev_plan.plan import get_device_tables
from gpu_prep.config.bev_view import BevView
from gpu_prep.config.loading import load_config
from gpu_prep.core.arrays import get_device, get_dtype_name, to_numpy
from gpu_prep.ops.backend import to_backend_device
from gpu_prep.ops.bev_plan import bev_pool_plan
from gpu_prep.ops.bev_pool import bev_pool
from gpu_prep.ops.encode import encode_canvas
from gpu_prep.ops.voxelize import voxelize
from gpu_prep.ops.voxels import describe_drops
from gpu_prep.tools import pictures


def run_demo(backend: str, interpreted: bool, log: Callable[[str], object]) -> Image.Image:
    """Interpreted kernels get smaller inputs, and are not timed."""

    def time_step(name: str, run: Callable[[], Any], get_array: Callable[[Any], Any]) -> Any:
        for _ in range(1 if interpreted else 8):  # the first calls compile and warm the caches
            start = time.perf_counter()
            value = run()
            array = get_array(value)
            to_numpy(array[(slice(0, 1),) * array.ndim])  # synchronizes
            duration = (
                "interpreted" if interpreted else f"{1e3 * (time.perf_counter() - start):.2f} ms"
            )
        log(f"  {name:<15}{get_dtype_name(array):<9}{list(array.shape)!s:<22}{duration:>11}")
        return value

    def to_device(array: np.ndarray) -> Any:
        return to_backend_device(array, backend)

    scene = simulate.make_scene()
    points = simulate.scan(scene, sweeps=1 if interpreted else 10)
    config = load_config("horizon-centerpoint")
    coarse: dict[str, Any] = {"voxel_size": (1.6, 1.6, 8)} if interpreted else {}
    log(f"LiDAR: {len(points):,} simulated points, backend {backend}")
    cloud = to_device(points)
    out = time_step(
        "voxelize", lambda: voxelize(cloud, config, backend=backend), lambda o: o.features
    )
    log(f"  {int(out.count[0]):,} pillars; dropped {describe_drops(to_numpy(out.dropped)[0])}")
    # In place of a trained pillar network, each of 64 channels is the height above z = -5 m.
    pillar_config = load_config("centerpoint-nuscenes", encoding="decorate", **coarse)
    weight = np.zeros((64, pillar_config.channels), np.float32)
    weight[:, 2] = 1
    layers = [(to_device(weight), to_device(np.full(64, 5, np.float32)))]
    canvas = time_step(
        "encode_canvas",
        lambda: encode_canvas(cloud, pillar_config, layers, True, backend=backend),
        lambda c: c,
    )

    view = load_config("bevfusion-nuscenes")
    if interpreted:
        view = load_config(
            "bevdet-nuscenes", feature_size=(4, 22), depth_range=(1, 60, 2), order="xy"
        )
    matrices = {name: to_device(matrix) for name, matrix in simulate.calibration().items()}
    depth, context = map(
        to_device, _simulate_camera_features(scene, view, channels=16 if interpreted else 80)
    )
    log(f"Cameras: 6 simulated, depth {list(depth.shape)}, context {list(context.shape)}")
    plan = time_step(
        "bev_pool_plan",
        lambda: bev_pool_plan(**matrices, view=view, backend=backend),
        lambda p: get_device_tables(p, get_device(depth))[1],
    )
    bev = time_step(
        "bev_pool", lambda: bev_pool(depth, context, plan, backend=backend), lambda b: b
    )

    height = to_numpy(canvas)[0, ::-1, :, 0].astype(float)
    panels = [
        pictures.draw_heat_map("LiDAR: points to canvas, highest z (x right, y up)", height**4),
        pictures.draw_heat_map(
            "Cameras: pooled context (x right, y up)", to_numpy(bev)[0, 0].T[::-1]
        ),
    ]
    return pictures.tile_images(panels, columns=2)


def _simulate_camera_features(
    scene: simulate.Scene, view: BevView, channels: int
) -> list[np.ndarray]:
    """An ideal camera network's outputs: a peak at each pixel's depth, and its reflectivity."""
    distance, reflectivity = simulate.render(scene, view.xs, view.ys)
    spacing = view.ds[1] - view.ds[0]
    depth = np.exp(-np.square((distance[..., None] - view.ds) / spacing))
    context = np.repeat(reflectivity[..., None], channels, axis=-1)
    return [np.where(depth > 1e-3, depth, 0).astype(np.float32), context.astype(np.float32)]
