"""Hard voxelization."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core.arrays import (
    Array,
    ArrayLike,
    ArraySpec,
    ArrayT,
    get_array_kind,
    get_byte_range,
    get_device,
    get_dtype_name,
    mark_written,
    to_numpy,
)
from gpu_prep.ops.backend import BackendContext, to_backend_device
from gpu_prep.ops.clouds import as_cloud_list, check_config, prepare_point_count, validate_clouds
from gpu_prep.ops.operator import create_dynamic_size, define_operator
from gpu_prep.ops.voxels import Voxels

MAX_CLOUD_FEATURES = 2**31 - 2**20
MAX_BATCH_FEATURES = 2**34


class VoxelArrays(NamedTuple):
    """The arrays of `Voxels`."""

    features: Array
    coordinates: Array
    num_points: Array
    count: Array  # type: ignore[assignment]
    dropped: Array


def voxelize(
    points: ArrayT | Sequence[ArrayT],
    config: VoxelConfig,
    point_count: int | Sequence[int] | ArrayLike | None = None,
    backend: str | None = None,
    *,
    out: Voxels[ArrayT] | None = None,
) -> Voxels[ArrayT]:
    """Group points into voxels, in order of first appearance, and encode them.

    Args:
        points: one [N,F] cloud, a list of them, or a [B,N,F] array, with the config's columns.
        config: from `load_config`.
        point_count: how many leading points to read, one number per cloud. Counts held on a GPU
            are not read back to be checked; they are clamped to 0..N there.
        backend: "cpu" or "triton". By default, the one for the data's device.
        out: for a fixed layout, an earlier result to overwrite and return.

    Returns:
        The batch's voxels, in the config's layout. On a GPU, `packed` synchronizes once,
        and the fixed layouts never do.
    """
    check_config(config)
    clouds = as_cloud_list(points)
    counts = prepare_point_count(clouds, point_count)
    if out is None:
        return Voxels(*_voxelize(backend, clouds=clouds, point_count=counts, config=config), config)
    if not isinstance(out, Voxels):
        raise TypeError(f"out must be a result of voxelize, got {type(out).__name__}")
    if config.spec.packed:
        raise ValueError(
            f"out= requires layout 'padded', 'ctm' or 'cmt', got layout={config.layout!r}"
        )
    if out.config.json != config.json:
        actual, expected = out.config.to_dict(), config.to_dict()
        key = next(key for key in {**actual, **expected} if actual.get(key) != expected.get(key))
        raise ValueError(
            f"out.config has {key}={actual.get(key)!r}, expected {expected.get(key)!r}"
        )
    arrays = [out.features, out.coordinates, out.num_points, out.count, out.dropped]
    _voxelize_into(backend, clouds=clouds, point_count=counts, config=config, out=arrays)
    return out


def voxelize_from_host(clouds: Sequence[Array], config: VoxelConfig, backend: str) -> Voxels:
    """NumPy in and out through either backend, with the copies to and from the GPU."""
    out = voxelize([to_backend_device(cloud, backend) for cloud in clouds], config, None, backend)
    return out.with_arrays([to_numpy(array) for array in out.arrays().values()])


@functools.lru_cache(maxsize=64)
def infer_count_outputs(cloud_count: int) -> tuple[ArraySpec, ArraySpec]:
    """`count` and `dropped`."""
    return ArraySpec((cloud_count,), "int32"), ArraySpec((cloud_count, 4), "int32")


def _infer_voxel_outputs(
    config: VoxelConfig, cloud_count: int, voxel_count: int, kept_count: int
) -> tuple[ArraySpec, ArraySpec, ArraySpec]:
    features, coordinates, num_points = config.shapes(cloud_count, voxel_count, kept_count)
    return (
        ArraySpec(features, config.dtype),
        ArraySpec(coordinates, "int32"),
        ArraySpec(num_points, "int32"),
    )


def _infer_outputs(clouds: list[Array], config: VoxelConfig) -> tuple[ArraySpec, ...]:
    spec, cloud_count = config.spec, len(clouds)
    voxel_count = create_dynamic_size() if spec.packed else 0
    kept_count = create_dynamic_size() if spec.flat else 0
    voxel_outputs = _infer_voxel_outputs(config, cloud_count, voxel_count, kept_count)
    return *voxel_outputs, *infer_count_outputs(cloud_count)


@define_operator(_infer_outputs, inputs=["clouds"])
def _voxelize(
    ctx: BackendContext, clouds: list[Array], point_count: Array | None, config: VoxelConfig
) -> VoxelArrays:
    if not config.spec.packed:
        return VoxelArrays(*_run(ctx, _launch_voxelize, clouds, point_count, config))
    if ctx.is_capturing():
        raise make_graph_capture_error(config)
    return _launch_voxelize(ctx, clouds, point_count, config)


def _run(
    ctx: BackendContext, launch: Callable[..., Any], clouds: list[Array], count: Any, *rest: Any
) -> Sequence[Array]:
    if count is not None and not getattr(count, "is_cuda", False):  # it slices the clouds
        return launch(ctx, clouds, count, *rest)
    return ctx.run_cached(launch, clouds, count, *rest, row_parameters=("size", "cloud_size"))


def _launch_voxelize(
    ctx: BackendContext, clouds: list[Array], point_count: Array | None, config: VoxelConfig
) -> VoxelArrays:
    clouds, device_count = validate_clouds(ctx, clouds, config, point_count)
    spec, cloud_count, kernels = config.spec, len(clouds), ctx.get_kernels("voxelize")
    if not spec.packed:
        check_size([spec.feature_rows] * cloud_count, spec.rows * spec.channels)
    count, dropped = ctx.allocate_all(infer_count_outputs(cloud_count))
    assignment = kernels.assign_voxels(clouds, device_count, spec, count, dropped)

    voxel_counts, kept_counts = [spec.max_voxels] * cloud_count, []
    if spec.packed:
        voxel_counts, kept_counts = kernels.get_cloud_totals(assignment)  # the one synchronization
        if spec.flat:
            check_size(kept_counts, spec.channels)
        else:
            check_size(voxel_counts, spec.rows * spec.channels)
    specs = _infer_voxel_outputs(config, cloud_count, sum(voxel_counts), sum(kept_counts))
    # The CPU backend may have written the features while it assigned the voxels.
    finished = getattr(assignment, "finished_features", None)
    features = ctx.allocate(*specs[0]) if finished is None else None
    coordinates, num_points = ctx.allocate_all(specs[1:])
    kernels.emit_voxels(assignment, spec, voxel_counts, features, coordinates, num_points)
    features = finished if features is None else features
    return VoxelArrays(features, coordinates, num_points, count, dropped)


@define_operator(None, inputs=["clouds"], mutates=["out"])
def _voxelize_into(
    ctx: BackendContext,
    clouds: list[Array],
    point_count: Array | None,
    config: VoxelConfig,
    out: list[Array],
) -> None:
    arrays = [_to_writable_array(ctx, *pair) for pair in zip(VoxelArrays._fields, out, strict=True)]
    on_device = hasattr(point_count, "__dlpack__") and get_device(point_count) != "cpu"
    _check_no_overlap(arrays, [*clouds, ctx.to_backend_array(point_count)] if on_device else clouds)
    _run(ctx, _launch_into, clouds, point_count, config, *arrays)
    mark_written(out)


def _to_writable_array(ctx: BackendContext, name: str, array: Array) -> Array:
    """A backend array that is a view of the caller's, and never a copy."""
    kind = get_array_kind(array)
    if kind == "torch":
        is_valid = array.is_contiguous() and not array.requires_grad
        if is_valid and ctx.backend == "triton":
            return array
        is_valid = is_valid and array.is_cpu
    elif kind == "numpy":
        is_valid = array.flags.c_contiguous and array.flags.behaved and array.dtype.isnative
    else:  # unless CuPy's stream is current, the conversion would copy
        is_valid = ctx.kind == kind and array.flags.c_contiguous
        is_valid = is_valid and array.data.ptr % array.itemsize == 0
        is_valid = is_valid and get_device(array) == ctx.device
    if not is_valid:
        raise ValueError(
            f"out.{name} must be contiguous, writable, without requires_grad, and of the points' "
            f"kind and device; got a {kind} array {list(array.shape)} on {get_device(array)}"
        )
    return ctx.to_backend_array(array)


def _check_no_overlap(outputs: list[Array], inputs: list[Array]) -> None:
    ranges = sorted(map(get_byte_range, outputs))
    is_overlapping = any(left[1] > right[0] for left, right in itertools.pairwise(ranges))
    for start, end in map(get_byte_range, inputs):
        is_overlapping |= start < end and any(start < high and low < end for low, high in ranges)
    if is_overlapping:
        raise ValueError("the arrays of out must share no memory with the inputs or each other")


def _launch_into(
    ctx: BackendContext,
    clouds: list[Array],
    point_count: Array | None,
    config: VoxelConfig,
    *out: Array,
) -> tuple[()]:
    clouds, device_count = validate_clouds(ctx, clouds, config, point_count)
    spec, kernels = config.spec, ctx.get_kernels("voxelize")
    outputs = zip(VoxelArrays._fields, out, _infer_outputs(clouds, config), strict=True)
    for name, array, (shape, dtype, _) in outputs:
        actual = get_dtype_name(array), array.shape, get_device(array)
        if actual != (dtype, shape, ctx.device):
            raise ValueError(
                f"out.{name} must be {dtype} {list(shape)} on {ctx.device}, "
                f"got {actual[0]} {list(actual[1])} on {actual[2]}"
            )
    assignment = kernels.assign_voxels(clouds, device_count, spec, *out[3:])
    kernels.emit_voxels(assignment, spec, [spec.max_voxels] * len(clouds), *out[:3])
    return ()


def make_graph_capture_error(config: VoxelConfig) -> ValueError:
    return ValueError(f"layout {config.layout!r} cannot be captured in a CUDA graph; use 'padded'")


def check_size(row_counts: list[int], width: int) -> None:
    """Check the limits on features in which each cloud has that many rows of `width` elements."""
    if max(row_counts) * width > MAX_CLOUD_FEATURES or sum(row_counts) * width > MAX_BATCH_FEATURES:
        raise ValueError(
            f"the features would have {sum(row_counts) * width:,} elements; the limit is "
            f"{MAX_CLOUD_FEATURES:,} a cloud and {MAX_BATCH_FEATURES:,} a batch. "
            "Lower max_voxels, max_points_per_voxel or the batch size"
        )
