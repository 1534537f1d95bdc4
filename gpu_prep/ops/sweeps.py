"""Merge a key frame with other sweeps.

Poses are composed with elementwise operations in a fixed order. `@` and `np.linalg` would call
BLAS, whose last bits depend on the processor.
"""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import ml_dtypes
import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, ArraySpec, ArrayT, get_dtype_name, to_numpy
from gpu_prep.core.sample_specs import Vectors
from gpu_prep.ops import batches, samples
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import create_dynamic_size, define_operator, is_tracing

Numbers = Sequence[float] | ArrayLike
Poses = Sequence[ArrayLike | Sequence[object]] | ArrayLike

MAX_LAG_SECONDS = 600.0  # far above any real window, and far below one in the wrong unit
MAX_EPOCH_SECONDS = 1e11  # an epoch time in milliseconds is above it
MIN_PERIOD_SECONDS = 1e-3  # between sweeps; also the coarsest resolution of a timestamp
MAX_POSE_SPACING = 2.0**-9  # metres between adjacent values of a translation's type


class MergedSweeps(NamedTuple):
    points: Array
    point_count: Array


def pose_matrix(quaternion: Numbers, translation: Numbers) -> np.ndarray:
    """Convert a pose, as datasets such as nuScenes store it, to a matrix.

    Args:
        quaternion: the rotation, as w, x, y, z.
        translation: x, y, z.

    Returns:
        float64 [4,4].
    """
    w, x, y, z = map(float, checks.validate_sequence("quaternion", quaternion, 4))
    norm = math.sqrt(w * w + x * x + y * y + z * z)
    if not abs(norm - 1) < 1e-3:
        raise ValueError(f"quaternion must have length 1, got length {norm:g}")
    w, x, y, z = w / norm, x / norm, y / norm, z / norm
    offset = list(map(float, checks.validate_sequence("translation", translation, 3)))
    if not math.isfinite(sum(offset)):
        raise ValueError(f"translation must be finite, got {offset}")
    _validate_spacing("translation", translation, max(map(abs, offset)), MAX_POSE_SPACING)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y), offset[0]],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x), offset[1]],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y), offset[2]],
        [0, 0, 0, 1],
    ]
    return np.array(rows, np.float64) + 0.0  # with no negative zeros


@overload
def merge_sweeps(
    clouds: Sequence[ArrayT],
    poses: Poses,
    timestamps: Numbers,
    *,
    time_unit: float = ...,
    sensor_to_ego: Poses | None = ...,
    ego_radius: float = ...,
    keep_key_ego: bool = ...,
    allow_future: bool = ...,
    vectors: Sequence[Sequence[int]] | None = ...,
    padded: Literal[False] = ...,
    backend: str | None = ...,
    check: bool = ...,
) -> ArrayT: ...
@overload
def merge_sweeps(
    clouds: Sequence[ArrayT],
    poses: Poses,
    timestamps: Numbers,
    *,
    time_unit: float = ...,
    sensor_to_ego: Poses | None = ...,
    ego_radius: float = ...,
    keep_key_ego: bool = ...,
    allow_future: bool = ...,
    vectors: Sequence[Sequence[int]] | None = ...,
    padded: Literal[True],
    backend: str | None = ...,
    check: bool = ...,
) -> tuple[ArrayT, ArrayT]: ...
def merge_sweeps(
    clouds: Sequence[ArrayT],
    poses: Poses,
    timestamps: Numbers,
    *,
    time_unit: float = 1.0,
    sensor_to_ego: Poses | None = None,
    ego_radius: float = 1.0,
    keep_key_ego: bool = False,
    allow_future: bool = False,
    vectors: Sequence[Sequence[int]] | None = None,
    padded: bool = False,
    backend: str | None = None,
    check: bool = True,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """Transform sweeps into the key frame's coordinates, and append each point's time lag.

    Points keep their order. Transforms are composed on the host and applied in float64.

    Args:
        clouds: [N,F] each, x, y, z first: the key frame, then earlier sweeps.
        poses: a [4,4] or [3,4] to the world for each cloud, from its sensor, or from the vehicle
            if `sensor_to_ego` is given.
        timestamps: one per cloud. Integers are subtracted exactly.
        time_unit: the timestamps' unit in seconds: 1e-6 for nuScenes, 1e-9 for Argoverse 2.
        sensor_to_ego: one [4,4] or [3,4], or one per cloud.
        ego_radius: points with |x| and |y| below this in their own cloud are the vehicle itself,
            and are removed.
        keep_key_ego: leave those points in the key frame, as OpenPCDet and mmdet3d do.
        allow_future: accept sweeps that are later than the key frame. Their lags are negative.
        vectors: pairs or triples of columns, such as [(3, 4)] for a radar's velocity. They are
            rotated, and not translated.
        padded: end the cloud with a row of NaN for each removed point. Its size is then known
            beforehand, so the call does not synchronize; otherwise it does, once.
        backend: "cpu" or "triton". By default, the one for the data's device.
        check: refuse float64 map coordinates even on a GPU, which synchronizes.

    Returns:
        float32 [K,F+1]. With `padded`, that cloud and K as int32 [1], for `point_count`.
    """
    if not batches.is_batch(clouds):
        raise TypeError(f"clouds must be a list of [N, F] arrays, got {type(clouds).__name__}")
    arrays = batches.split_batch("clouds", clouds)
    options: Any = len(arrays), time_unit, ego_radius, bool(keep_key_ego), bool(allow_future)
    if is_tracing():
        # A separate operator keeps the host's work out of a CUDA graph.
        mounts = None if sensor_to_ego is None else _to_exact_tensor(sensor_to_ego)
        tensors = _to_exact_tensor(poses), _to_exact_tensor(timestamps), mounts
        table = _compose_sweep_table(None, *tensors, *options).to(arrays[0].device)
    else:
        table = _compose_sweep_table.function(None, poses, timestamps, sensor_to_ego, *options)
    merged = _merge_sweeps(
        backend,
        clouds=arrays,
        table=table,
        vectors=samples.flatten_vectors(vectors),
        padded=bool(padded),
        check=bool(check),
    )
    return (merged.points, merged.point_count) if padded else merged.points


def _infer_merged(clouds: list[Array], padded: bool) -> MergedSweeps:
    size = sum([cloud.shape[0] for cloud in clouds]) if padded else create_dynamic_size()
    points = ArraySpec((size, clouds[0].shape[-1] + 1), "float32")
    return MergedSweeps(points, ArraySpec((1,), "int32"))


@define_operator(_infer_merged, inputs=["clouds"])
def _merge_sweeps(
    ctx: BackendContext,
    clouds: list[Array],
    table: Array,
    vectors: Sequence[int],
    padded: bool,
    check: bool,
) -> MergedSweeps:
    samples.validate_clouds("clouds", clouds)
    columns = samples.unflatten_vectors(vectors, clouds[0].shape[1])
    clouds = [samples.to_float32(ctx, "clouds", cloud, check) for cloud in clouds]
    table = ctx.copy_to_device("the poses", table)
    merged, count = ctx.run_cached(_launch_merge, clouds, table, columns)
    return MergedSweeps(merged if padded else merged[: count.item()], count)


def _launch_merge(
    ctx: BackendContext, clouds: list[Array], table: Array, vectors: Vectors
) -> list[Array]:
    outputs = ctx.allocate_all(_infer_merged(clouds, padded=True))
    ctx.get_kernels("sweeps").merge_sweeps(clouds, table, vectors, *outputs)
    return outputs


def _to_exact_tensor(values: Any) -> Array:
    """Return a host tensor. torch would round Python floats to float32."""
    torch = sys.modules["torch"]
    if isinstance(values, (list, tuple)):
        return torch.stack([_to_exact_tensor(value) for value in values])
    dtype = torch.float64 if isinstance(values, float) else None
    return torch.as_tensor(values, dtype=dtype).detach().cpu()


def _infer_table(cloud_count: int) -> ArraySpec:
    return ArraySpec((cloud_count, 14), "float64")


@define_operator(_infer_table, inputs=["poses"])
def _compose_sweep_table(
    ctx: BackendContext,
    poses: Array,
    timestamps: Array,
    sensor_to_ego: Array | None,
    cloud_count: int,
    time_unit: float,
    ego_radius: float,
    keep_key_ego: bool,
    allow_future: bool,
) -> Array:
    """Return each cloud's [3,4] transform to the key frame, its time lag and its ego radius."""
    to_world = _convert_poses("poses", poses, cloud_count, may_be_shared=False)
    if sensor_to_ego is not None:
        to_ego = _convert_poses("sensor_to_ego", sensor_to_ego, cloud_count, may_be_shared=True)
        to_world = _multiply_matrices(to_world, to_ego)
    to_world[:, :3, 3] -= to_world[0, :3, 3].copy()
    table = np.empty(*_infer_table(cloud_count)[:2])
    to_key = _multiply_matrices(_invert_block(to_world[0]), to_world[:, :3])
    table[:, :12] = to_key.reshape(cloud_count, 12)
    time_unit = checks.validate_float("time_unit", time_unit, positive=True)
    table[:, 12] = _compute_lags(timestamps, cloud_count, time_unit, allow_future)
    table[:, 13] = checks.to_float32(checks.validate_float("ego_radius", ego_radius))
    table[0, 13] *= not keep_key_ego
    return table


def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    products = left[..., None] * right[..., None, :, :]
    return sum(products[..., k, :] for k in range(left.shape[-1]))  # type: ignore[return-value]


def _invert_block(pose: np.ndarray) -> np.ndarray:
    """Return the inverse of the 3x3 block, as its adjugate over its determinant."""
    (a, b, c), (d, e, f), (g, h, i) = block = pose[:3, :3].tolist()
    adjugate = [
        [e * i - f * h, c * h - b * i, b * f - c * e],
        [f * g - d * i, a * i - c * g, c * d - a * f],
        [d * h - e * g, b * g - a * h, a * e - b * d],
    ]
    determinant = a * adjugate[0][0] + b * adjugate[1][0] + c * adjugate[2][0]
    if not 1e-12 < abs(determinant) < math.inf:
        raise ValueError(f"the key frame's pose is singular: its rotation is {block}")
    return np.array(adjugate) / determinant


def _convert_poses(name: str, poses: Any, count: int, may_be_shared: bool) -> np.ndarray:
    """Return float64 [count,4,4], or [1,4,4] for a shared pose."""
    items = batches.broadcast_to_samples(name, poses, count, 2) if may_be_shared else poses
    if not (isinstance(items, (list, tuple)) or len(getattr(items, "shape", ())) == 3):
        raise ValueError(f"{name} must have shape [{count}, 4, 4], got {list(np.shape(poses))}")
    length = len(items) if isinstance(items, (list, tuple)) else items.shape[0]
    if length != count:
        raise ValueError(f"{name} must have shape [{count}, 4, 4], got {length} entries")
    if hasattr(items, "shape") and tuple(items.shape[1:]) in ((4, 4), (3, 4)):
        items = to_numpy(items)  # one transfer
    matrices = np.empty((1 if items[0] is poses else count, 4, 4))
    for b, matrix in enumerate(matrices):
        pose = samples.to_array(name, items[b])
        if pose.shape not in ((4, 4), (3, 4)):
            raise ValueError(f"each of {name} must be [4, 4] or [3, 4], got {list(pose.shape)}")
        if pose.shape[0] == 3:
            matrix[3] = 0, 0, 0, 1
        matrix[: pose.shape[0]] = pose = to_numpy(pose)
        if pose.itemsize < 8:
            _validate_spacing(name, pose, np.abs(matrix[:3, 3]).max(), MAX_POSE_SPACING)
    is_valid = np.isfinite(matrices).all((1, 2))
    is_valid &= (np.abs(matrices[:, 3] - (0, 0, 0, 1)) <= (1e-8, 1e-8, 1e-8, 1e-5)).all(1)
    if not is_valid.all():
        raise ValueError(
            f"{name} must be finite, with 0, 0, 0, 1 as the last row; "
            f"got {matrices[is_valid.argmin()].tolist()}"
        )
    return matrices


def _validate_spacing(name: str, values: Any, magnitude: float, max_spacing: float) -> None:
    """Refuse an array, or a list of scalars, whose type cannot resolve values of this magnitude."""
    items = values if isinstance(values, (list, tuple)) else [values]
    for dtype in {get_dtype_name(item) for item in items if hasattr(item, "dtype")}:
        if dtype in ("float32", "float16", "bfloat16") and math.isfinite(magnitude):
            spacing = 2.0 ** (math.frexp(magnitude)[1] - 1 - ml_dtypes.finfo(dtype).nmant)
            if magnitude and spacing > max_spacing:
                raise ValueError(
                    f"{name} is {dtype}, which has steps of {spacing:.2g} at {magnitude:.12g}; "
                    "load it as float64 or int64, or subtract an origin before rounding it"
                )


def _compute_lags(timestamps: Any, count: int, time_unit: float, allow_future: bool) -> list[float]:
    if hasattr(timestamps, "__dlpack__"):
        if timestamps.shape[:1] != (count,) or math.prod(timestamps.shape) != count:
            raise ValueError(f"timestamps must have {count} entries, got {list(timestamps.shape)}")
        timestamps = to_numpy(timestamps).reshape(-1)
    timestamps = checks.validate_sequence("timestamps", list(timestamps), count)
    stamps = [stamp.item() if hasattr(stamp, "item") else stamp for stamp in timestamps]
    for stamp in stamps:
        if not (isinstance(stamp, (int, float, numbers.Real)) and math.isfinite(stamp)):
            raise ValueError(f"timestamps must be finite numbers, got {stamp!r}")
    magnitude = max(map(abs, stamps))
    _validate_spacing("timestamps", timestamps, magnitude, MIN_PERIOD_SECONDS / time_unit)
    lags = [(stamps[0] - stamp) * time_unit for stamp in stamps]
    if min(lags) < 0 and not allow_future:
        raise ValueError(
            f"timestamps must start with the key frame's, but a sweep is {-min(lags):g} s later; "
            "pass allow_future=True to give it a negative lag"
        )
    largest, intervals = max(map(abs, lags)), len(set(stamps)) - 1
    is_too_long = largest > MAX_LAG_SECONDS or magnitude * time_unit > MAX_EPOCH_SECONDS
    is_too_short = time_unit != 1 and max(lags) - min(lags) < MIN_PERIOD_SECONDS * intervals
    if intervals and (is_too_long or is_too_short):
        raise ValueError(
            f"with time_unit={time_unit:g}, timestamps near {stamps[0]} lag by {largest:g} s; "
            "time_unit must be 1 for seconds, 1e-3 for milliseconds, 1e-6 for microseconds or 1e-9 "
            "for nanoseconds"
        )
    return lags
