"""Validate a batch of point clouds and convert it for a backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArraySpec, get_array_kind, get_device, get_dtype_name
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import define_operator, is_tracing

MAX_CLOUD_POINTS = 2**25
MAX_BATCH_POINTS = 2**28
MAX_BATCH_CLOUDS = 2**15


def as_cloud_list(points: Any) -> list[Array]:
    """One [N,F] cloud, a list of them or a [B,N,F] array, as a list."""
    if not isinstance(points, (list, tuple)):
        if not hasattr(points, "shape"):
            get_array_kind(points)  # raises
        if len(points.shape) != 3:
            return [points]
    checks.validate_int("the number of clouds in a batch", len(points), 1, MAX_BATCH_CLOUDS)
    return list(points)


def check_config(config: object) -> None:
    if not isinstance(config, VoxelConfig):
        raise TypeError(f"config must be a voxel config from load_config, got {config!r}")


def check_floating(cloud: Array) -> None:
    name = get_dtype_name(cloud)
    if "float" not in name and name != "longdouble":
        raise TypeError(f"points must be floating-point, got {name}")


def check_sizes(sizes: Sequence[int]) -> None:
    if max(sizes) > MAX_CLOUD_POINTS or sum(sizes) > MAX_BATCH_POINTS:
        raise ValueError(
            f"the limit is {MAX_CLOUD_POINTS:,} points a cloud and {MAX_BATCH_POINTS:,} a batch; "
            f"this batch has {sum(sizes):,}, and its largest cloud {max(sizes):,}"
        )


def validate_clouds(
    ctx: BackendContext, clouds: list[Array], config: VoxelConfig, point_count: Any
) -> tuple[list[Array], Array | None]:
    """Backend arrays as contiguous float32, and `point_count` if it is on the device.

    A `point_count` on the host is applied here, by slicing the clouds.
    """
    column_count, device_count = len(config.columns), None
    for cloud in clouds:
        if cloud.ndim != 2 or cloud.shape[1] != column_count:
            raise ValueError(
                f"a cloud must have shape [N, {column_count}] for the config's columns "
                f"({', '.join(config.columns)}), got {list(cloud.shape)}"
            )
        check_floating(cloud)
    if point_count is None:
        pass
    elif hasattr(point_count, "__dlpack__") and (device := get_device(point_count)) != "cpu":
        if device != ctx.device:
            raise ValueError(f"point_count is on {device}, but the points are on {ctx.device}")
        counts = _flatten_counts(ctx.to_backend_array(point_count), len(clouds))
        device_count = ctx.to_index_array(counts)
    else:
        counts = validate_host_counts(point_count, [cloud.shape[0] for cloud in clouds])
        clouds = [cloud[:count] for cloud, count in zip(clouds, counts, strict=True)]
    check_sizes([cloud.shape[0] for cloud in clouds])
    return [ctx.to_contiguous(cloud, "float32") for cloud in clouds], device_count


def validate_host_counts(point_count: Any, sizes: Sequence[int]) -> list[int]:
    counts = _flatten_counts(np.asarray(point_count), len(sizes)).tolist()
    pairs = zip(counts, sizes, strict=True)
    return [checks.validate_int("point_count", count, 0, size) for count, size in pairs]


def _flatten_counts(point_count: Array, cloud_count: int) -> Array:
    counts = point_count.reshape(-1)
    if len(counts) != cloud_count:
        raise ValueError(
            f"point_count needs one number per cloud: {cloud_count}, got {len(counts)}"
        )
    if "int" not in get_dtype_name(counts):
        raise TypeError(f"point_count must hold integers, got {get_dtype_name(counts)}")
    return counts


def prepare_point_count(clouds: list[Array], point_count: Any) -> Any:
    """The `point_count` to pass to an operator.

    A traced call on a GPU gets it on the device, since a CUDA graph would fix a host value.
    """
    if point_count is None or not is_tracing():
        return point_count
    import torch

    counts = torch.as_tensor(point_count)
    if counts.device.type != "cpu" or not getattr(clouds[0], "is_cuda", False):
        return counts
    sizes = [cloud.shape[0] for cloud in clouds]
    return _validate_point_count(None, point_count=counts, sizes=sizes).to(clouds[0].device)


def _infer_counts(sizes: Sequence[int]) -> ArraySpec:
    return ArraySpec((len(sizes),), "int64")


@define_operator(_infer_counts, inputs=["point_count"])
def _validate_point_count(ctx: BackendContext, point_count: Array, sizes: Sequence[int]) -> Array:
    return np.array(validate_host_counts(point_count, sizes), np.int64)
