"""Depth maps: project LiDAR points into cameras, by the inverse of the plan's geometry."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArraySpec, ArrayT
from gpu_prep.core.checks import FLOAT32_TINY
from gpu_prep.core.sample_specs import DepthSpec
from gpu_prep.ops import batches, samples
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.bev_plan import MATRICES, Matrix, validate_matrix_shapes
from gpu_prep.ops.matrices import pad_matrix, validate_matrices
from gpu_prep.ops.operator import define_operator, is_tracing

# The three flags of a DepthSpec, by `keep`.
KEEP_RULES = {"last": (0, 0, 0), "nearest": (0, 1, 1), "block-min": (1, 0, 1)}
MAX_SIDE = 2**15
MAX_SAMPLE_PIXELS = 2**28
MAX_BATCH_PIXELS = 2**32
MAX_PROJECTIONS = 2**28  # points times cameras, in a batch


def depth_maps(
    points: ArrayT | Sequence[ArrayT],
    camera2lidar: Matrix,
    camera_intrinsics: Matrix,
    img_aug_matrix: Matrix,
    lidar_aug_matrix: Matrix,
    size: Sequence[int] = (256, 704),
    keep: str = "last",
    stride: int = 1,
    depth_range: Sequence[float] | None = None,
    backend: str | None = None,
    *,
    check: bool = True,
) -> ArrayT:
    """Project augmented points into each camera's image: the inverse of the plan's geometry.

    The four matrices are those of `bev_pool_plan`, each for all clouds or with a batch axis. They
    may be on the host while the points are on a GPU.

    Args:
        points: one [K,F] cloud with x, y, z first, a list of them, or a [B,K,F] array.
        camera2lidar: [N,4,4], from each of N cameras to the LiDAR.
        camera_intrinsics: [N,4,4] or [N,3,3].
        img_aug_matrix: [N,4,4], from each original image to the network's input. [N,3,3] is a
            homogeneous 2-D transform, with the pixel offset in its third column.
        lidar_aug_matrix: [4,4], the transform that was applied to the points, or the identity.
        size: the height and width of the network's input, in pixels.
        keep: "last" floors a point's position, and a pixel keeps its latest point, as in BEVFusion.
            "nearest" rounds it, and a pixel keeps its least depth. "block-min" is the least depth
            in each block of the "nearest" map at stride 1, which is BEVDet's training label.
        stride: the input's pixels per pixel of the map, along each axis.
        depth_range: only depths in [low, high) count.
        backend: "cpu" or "triton". By default, the one for the points' device.
        check: validate the values of arrays that are on a GPU too. That synchronizes, so it is
            skipped under graph capture.

    Returns:
        float32 [N, height // stride, width // stride], after a batch axis for a batch: the depth
        along the camera's axis, or 0 where no point lands.
    """
    clouds = batches.split_batch("points", points)
    arguments = camera2lidar, camera_intrinsics, img_aug_matrix, lidar_aug_matrix
    if is_tracing() and depth_range is not None:
        depth_range = [float(limit) for limit in depth_range]
    return _depth_maps(
        backend,
        clouds=clouds,
        matrices=[m if hasattr(m, "shape") else np.asarray(m) for m in arguments],
        size=checks.validate_sequence("size", size, 2),
        keep=keep,
        stride=stride,
        depth_range=depth_range,
        is_batch=batches.is_batch(points),
        check=bool(check),
    )


def _infer_maps(
    clouds: list[Array], matrices: Sequence[Array], size: Sequence[int], stride: int, is_batch: bool
) -> ArraySpec:
    sample_count, plan_shape = validate_matrix_shapes([m.shape for m in matrices], (1,) * 6)
    if sample_count not in (1, len(clouds)):
        raise ValueError(
            f"the matrices have {sample_count} samples, but the points have {len(clouds)}"
        )
    shape = plan_shape.cameras, size[0] // stride, size[1] // stride
    return ArraySpec((len(clouds), *shape) if is_batch else shape, "float32")


@define_operator(_infer_maps, inputs=["clouds"])
def _depth_maps(
    ctx: BackendContext,
    clouds: list[Array],
    matrices: list[Array],
    size: Sequence[int],
    keep: str,
    stride: int,
    depth_range: Sequence[float] | None,
    is_batch: bool,
    check: bool,
) -> Array:
    limits = () if depth_range is None else checks.validate_sequence("depth_range", depth_range, 2)
    options = *size, keep, stride, is_batch, *limits
    return samples.run_unchecked_cached(ctx, _render_maps, clouds, options, check, matrices)[0]


def _render_maps(
    ctx: BackendContext, clouds: list[Array], options: tuple[Any, ...], check: bool, *matrices: Any
) -> list[Array]:
    height, width, keep, stride, is_batch, *depth_range = options
    size = [checks.validate_int("size", side, 1, MAX_SIDE) for side in (height, width)]
    stride = checks.validate_int("stride", stride, 1, min(size))
    output = _infer_maps(clouds, matrices, size, stride, is_batch)
    camera_count, pixel_count = output.shape[-3], math.prod(output.shape[-3:])
    if pixel_count > MAX_SAMPLE_PIXELS or len(clouds) * pixel_count > MAX_BATCH_PIXELS:
        raise ValueError(
            f"the limit is {MAX_SAMPLE_PIXELS:,} pixels a sample and {MAX_BATCH_PIXELS:,} a batch; "
            f"size={size} gives {pixel_count:,} a sample, for {len(clouds)} samples"
        )
    # A GPU rounds each cloud up to whole chunks of 1,024 points.
    point_count = sum(samples.validate_clouds("points", clouds)) + 1024 * len(clouds)
    if camera_count * point_count > MAX_PROJECTIONS:
        raise ValueError(
            f"the limit is {MAX_PROJECTIONS:,} points times cameras a batch, "
            f"got {point_count:,} points and {camera_count} cameras"
        )
    near, far = 0.0, math.inf
    if depth_range:
        near, far = samples.validate_range("depth_range", depth_range, 2)
    flags = KEEP_RULES[checks.validate_choice("keep", keep, KEEP_RULES)]
    spec = DepthSpec(float(stride), max(near, FLOAT32_TINY), far, *flags)
    calibration = _convert_calibration(ctx, matrices, camera_count, check)
    clouds = [samples.to_float32(ctx, "points", cloud, check) for cloud in clouds]
    maps = ctx.allocate(*output)
    ctx.get_kernels("depth").render_depth_maps(clouds, calibration, spec, maps)
    return [maps]


def _convert_calibration(
    ctx: BackendContext, matrices: Sequence[Array], camera_count: int, check: bool
) -> list[Array]:
    """Return each matrix as contiguous float32 [...,4,4] on the device."""
    parts = []
    for name, matrix in zip(MATRICES, matrices, strict=True):
        converted = samples.convert_parameter(ctx, samples.to_array(name, matrix), "float32")
        parts.append(pad_matrix(name, converted))
    if not (check or any(isinstance(part, np.ndarray) for part in parts) or ctx.device == "cpu"):
        return [ctx.copy_to_device("the calibration", part) for part in parts]
    parts = [part.reshape(-1, 4, 4) for part in parts]
    values = samples.read_values(ctx, samples.concatenate(ctx, "the calibration", parts), check)
    if values is not None:
        for name, matrix, part in zip(MATRICES, matrices, parts, strict=True):
            count, is_3x3 = camera_count * (name != MATRICES[3]), matrix.shape[-1] == 3
            validate_matrices(name, values[: len(part)], is_3x3, count, "invertible")
            values = values[len(part) :]
    return samples.copy_each_to_device(ctx, "the calibration", parts)
