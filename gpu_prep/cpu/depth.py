"""Depth maps on the CPU: project a block of points with SIMD, compact the hits, and store them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int32, types, uint32, uint64

from gpu_prep.core.sample_specs import DepthSpec
from gpu_prep.core.threads import run_tasks
from gpu_prep.cpu.bev_plan import invert_matrix
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.compaction import compact
from gpu_prep.cpu.simd.intrinsics import allocate_local_array, do_not_unroll, fill_bytes
from gpu_prep.cpu.xyz import (
    BLOCK,
    PADDED_BLOCK,
    PARALLEL_POINTS,
    XYZ_BLOCK,
    dot,
    load_block,
    load_matrix,
    transform_point,
)


def render_depth_maps(
    clouds: list[np.ndarray], matrices: list[np.ndarray], spec: DepthSpec, maps: np.ndarray
) -> None:
    """Fill `maps` [B,N,H,W] or [N,H,W]. Each matrix is contiguous, for one sample or for B."""
    maps = maps.reshape(len(clouds), *maps.shape[-3:])
    counts = (maps.shape[1],) * 3 + (1,)
    matrices = [m.reshape(-1, count, 4, 4) for m, count in zip(matrices, counts, strict=True)]

    def render_sample(b: int) -> None:
        pose, intrinsics, image_transform, lidar = (matrix[b % len(matrix)] for matrix in matrices)
        projections = np.empty_like(pose)
        _build_projection_kernel()(pose, intrinsics, lidar[0], projections)
        _build_render_kernel(clouds[b].shape[1])(
            clouds[b], projections, image_transform, tuple(spec), maps[b].view("u4")
        )

    run_tasks(render_sample, len(clouds), parallel=sum(map(len, clouds)) > PARALLEL_POINTS // 4)


@functools.cache
def _build_projection_kernel() -> Callable[..., Any]:
    @kernel(
        make_input_type("float32", 3),
        make_input_type("float32", 3),
        make_input_type("float32", 2),
        make_output_type("float32", 3),
    )
    def compose_projections(poses: Any, intrinsics: Any, lidar: Any, projections: Any) -> None:
        """Compose each camera's matrix from augmented LiDAR to image coordinates, by columns."""
        lidar_inverse, to_camera = np.empty((3, 3), float32), np.empty((3, 3), float32)
        invert_matrix(lidar, lidar_inverse)
        for n in range(len(poses)):
            invert_matrix(poses[n], to_camera)
            for j in range(4):
                if j < 3:
                    x, y, z = lidar_inverse[0, j], lidar_inverse[1, j], lidar_inverse[2, j]
                else:
                    x, y, z = _rotate_point(lidar_inverse, lidar[0, 3], lidar[1, 3], lidar[2, 3])
                    x, y, z = -(x + poses[n, 0, 3]), -(y + poses[n, 1, 3]), -(z + poses[n, 2, 3])
                x, y, z = _rotate_point(to_camera, x, y, z)
                column = _rotate_point(intrinsics[n], x, y, z)
                for i in range(3):
                    projections[n, i, j] = column[i] if j < 3 else column[i] + intrinsics[n, i, 3]

    return compose_projections


@helper
def _rotate_point(m: Any, x: Any, y: Any, z: Any) -> Any:
    return dot(m[0], x, y, z), dot(m[1], x, y, z), dot(m[2], x, y, z)


@helper
def _project_block(xyz: Any, count: int, camera: Any, spec: Any, pixels: Any, depths: Any) -> None:
    """Store each point's pixel index, or 2**32 - 1 if it is not visible, and its depth's bits."""
    projection, image_transform, height, width = camera
    stride, near, far = float32(spec[0]), float32(spec[1]), float32(spec[2])
    round_before_stride, round_after_stride = spec[3], spec[4]
    for i in range(count):
        u, v, camera_z = transform_point(projection, xyz[i], xyz[BLOCK + i], xyz[2 * BLOCK + i])
        u, v, depth = transform_point(image_transform, u / camera_z, v / camera_z, camera_z)
        u, v = (np.rint(u), np.rint(v)) if round_before_stride else (u, v)
        u, v = (u, v) if stride == 1 else (u / stride, v / stride)
        u, v = (np.rint(u), np.rint(v)) if round_after_stride else (u, v)
        visible = (camera_z > float32(0)) & (depth >= near) & (depth < far)
        visible &= (
            (u >= float32(0)) & (u < float32(width)) & (v >= float32(0)) & (v < float32(height))
        )
        pixels[i] = uint32(int32(v) * int32(width) + int32(u)) if visible else uint32(-1)
        depths[i] = np.float32(depth).view(np.uint32)


@functools.cache
def _build_render_kernel(columns: int) -> Callable[..., Any]:
    @kernel(
        *(
            make_input_type("float32", 2),
            make_input_type("float32", 3),
            make_input_type("float32", 3),
        ),
        *(types.Tuple([types.float64] * 3 + [types.int64] * 3), make_output_type("uint32", 3)),
        variant=(columns,),
    )
    def render_points(
        points: Any, projections: Any, image_transforms: Any, spec: Any, maps: Any
    ) -> None:
        keep_minimum = spec[5]
        cameras, height, width = maps.shape
        xyz, flat, one = allocate_local_array(XYZ_BLOCK, float32), maps.reshape(-1), uint32(1)
        pixels, depths = (
            allocate_local_array(PADDED_BLOCK, uint32),
            allocate_local_array(PADDED_BLOCK, uint32),
        )
        fill_bytes(maps, 0, maps.size, 0)
        for first in range(0, len(points), BLOCK):
            count = min(BLOCK, len(points) - first)
            load_block(xyz, points, first, count, columns, 3)
            for n in range(cameras):
                camera = (
                    load_matrix(projections[n]),
                    load_matrix(image_transforms[n]),
                    height,
                    width,
                )
                _project_block(xyz, count, camera, spec, pixels, depths)
                hits, start = (pixels, depths), uint64(n * height * width)
                for k in range(compact(pixels, uint32(-1), count, hits, hits, 0)):
                    do_not_unroll()
                    pixel, depth = start + pixels[uint64(k)], depths[uint64(k)]
                    if keep_minimum:  # positive floats order as their bits; 0 wraps to the maximum
                        depth = uint32(min(uint32(flat[pixel] - one), uint32(depth - one)) + one)
                    flat[pixel] = depth

    return render_points
