"""The pillars' encoded points as float32 rows with no padding, from clouds or from voxels."""

import functools
import sys
from typing import Any, NamedTuple

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core.arrays import Array, ArraySpec, to_numpy
from gpu_prep.core.pillar_specs import PillarIndex
from gpu_prep.core.specs import Conversion, Encoding, VoxelSpec
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.clouds import MAX_CLOUD_POINTS, validate_clouds
from gpu_prep.ops.operator import create_dynamic_size, define_operator
from gpu_prep.ops.voxelize import check_size, infer_count_outputs, make_graph_capture_error

CELL_BITS = 21  # on each axis of a pregrouped voxel's coordinates
MAX_VOXELS = 2**25  # that are pregrouped
MAX_PADDED_PILLARS = 2**28
CAPACITY_STEP = 2**14  # rows; batches of similar size then share their recorded launches
_NO_ROUNDING = Conversion("float32"), 1.0


class RowOptions(NamedTuple):
    triton: bool  # whether that backend is in use, which the shapes depend on
    dynamic: bool = False
    canvas: bool = False  # for Triton: pack the pillars without synchronizing, and index the cells


class PillarRows(NamedTuple):
    """The rows, the arrays of a `PillarIndex`, and from points the other arrays of `Voxels`."""

    rows: Array
    starts: Array
    sizes: Array
    totals: Array
    row_pillars: Array
    coordinates: Array = None
    count: Array = None  # type: ignore[assignment]
    dropped: Array = None
    cell_pillars: Array = None  # [B,H,W]: each cell's pillar, or -1


@functools.lru_cache(maxsize=64)
def _get_row_spec(spec: VoxelSpec, options: RowOptions) -> VoxelSpec:
    spec = spec._replace(flat=True, conversion=Conversion("float32"))
    if options.canvas:
        spec = spec._replace(packed=True, coordinate_width=4)
    if options.dynamic:
        return spec._replace(max_voxels=MAX_CLOUD_POINTS, slots=MAX_CLOUD_POINTS, overflow="drop")
    return spec


@functools.lru_cache(maxsize=64)
def _get_voxel_spec(spec: VoxelSpec, encoded: bool) -> VoxelSpec:
    spec = _get_row_spec(spec, RowOptions(False))._replace(grid=(2**CELL_BITS,) * 3)
    if not encoded:
        return spec
    origin, span = (0.0,) * spec.channels, (1.0,) * spec.channels
    return spec._replace(columns=spec.channels, encoding=Encoding(), origin=origin, span=span)


def _get_rounding(config: VoxelConfig) -> tuple[Conversion, float]:
    return config.spec.conversion, config.quantization.step if config.quantization else 1.0


def infer_index_outputs(
    row_count: Any, pillar_count: Any, channels: int, triton: bool
) -> tuple[ArraySpec | None, ...]:
    """The Triton kernels load 16 bytes at a time, and prefetch the row after the last."""
    row_count = row_count + 1 if triton else row_count
    pillar_array = ArraySpec((pillar_count,), "int32")
    return (
        ArraySpec((row_count, -(-channels // 4) * 4 if triton else channels), "float32"),
        *(pillar_array, pillar_array, ArraySpec((2,), "int32")),
        ArraySpec((row_count,), "int32") if triton else None,
    )


def _infer_point_outputs(
    clouds: list[Array], config: VoxelConfig, options: RowOptions, totals: Any = None
) -> PillarRows:
    """`totals` is P and K for packed pillars with no canvas. Other shapes are upper bounds."""
    spec, cloud_count = _get_row_spec(config.spec, options), len(clouds)
    point_count, table = sum(cloud.shape[0] for cloud in clouds), None
    row_count = (point_count + CAPACITY_STEP - 1) // CAPACITY_STEP * CAPACITY_STEP
    if options.canvas:
        bound = cloud_count * min(spec.max_voxels, spec.grid[0] * spec.grid[1])
        take_minimum = min if type(row_count) is int else sys.modules["torch"].sym_min
        pillar_count = take_minimum(bound, row_count)
        table = ArraySpec((cloud_count, *config.canvas_size), "int32")
    elif spec.packed:
        pillar_count, row_count = totals or (create_dynamic_size(), create_dynamic_size())
    else:
        pillar_count = cloud_count * spec.max_voxels
    leading_shape = (pillar_count,) if spec.packed else (cloud_count, spec.max_voxels)
    return PillarRows._make(
        (
            *infer_index_outputs(row_count, pillar_count, spec.channels, options.triton),
            ArraySpec((*leading_shape, spec.coordinate_width), "int32"),
            *(*infer_count_outputs(cloud_count), table),
        )
    )


@define_operator(_infer_point_outputs, inputs=["clouds"])
def encode_point_rows(
    ctx: BackendContext,
    clouds: list[Array],
    point_count: Array | None,
    config: VoxelConfig,
    options: RowOptions,
) -> PillarRows:
    """Packed pillars with no canvas synchronize once. Nothing else does."""
    arguments = clouds, point_count, config, options
    is_on_host = point_count is not None and not getattr(point_count, "is_cuda", False)
    if is_on_host or (config.spec.packed and not options.canvas):
        return _launch_points(ctx, *arguments)
    parameters = "size", "cloud_size"
    return PillarRows(*ctx.run_cached(_launch_points, *arguments, row_parameters=parameters))


def _launch_points(
    ctx: BackendContext,
    clouds: list[Array],
    point_count: Array | None,
    config: VoxelConfig,
    options: RowOptions,
) -> PillarRows:
    points, device_count = validate_clouds(ctx, clouds, config, point_count)
    spec, kernels = _get_row_spec(config.spec, options), ctx.get_kernels("voxelize")
    is_exact, totals = spec.packed and not options.canvas, None
    if is_exact and ctx.is_capturing():
        raise make_graph_capture_error(config)
    if not spec.packed and len(clouds) * spec.max_voxels > MAX_PADDED_PILLARS:
        raise ValueError(
            f"{len(clouds)} clouds with max_voxels={spec.max_voxels:,} are past the limit of "
            f"{MAX_PADDED_PILLARS:,} padded pillars"
        )
    if not is_exact:
        check_size([cloud.shape[0] for cloud in clouds], spec.channels)
    count, dropped = ctx.allocate_all(infer_count_outputs(len(clouds)))
    assignment = kernels.assign_voxels(points, device_count, spec, count, dropped)
    if is_exact:
        pillar_counts, row_counts = kernels.get_cloud_totals(assignment)
        check_size(row_counts, spec.channels)
        totals = sum(pillar_counts), sum(row_counts)
    specs = _infer_point_outputs(clouds, config, options, totals)
    rows, *index, coordinates, cell_pillars = ctx.allocate_all((*specs[:6], specs.cell_pillars))
    ctx.get_kernels("pillar_rows").emit_point_rows(
        assignment,
        spec,
        _get_rounding(config),
        rows,
        PillarIndex(*index),
        coordinates,
        cell_pillars,
    )
    return PillarRows._make((rows, *index, coordinates, count, dropped, cell_pillars))


class VoxelOptions(NamedTuple):
    triton: bool
    encoded: bool  # the voxels already have the config's encoding
    rounded: bool  # and its dtype, which has been widened
    check: bool  # synchronize to validate a GPU's sizes and coordinates


def _infer_voxel_outputs(
    voxels: Array, sizes: Array, config: VoxelConfig, options: VoxelOptions, row_count: Any = None
) -> PillarRows:
    if options.triton:
        row_count = voxels.shape[0] * (voxels.shape[1] if voxels.ndim == 3 else 1)
    elif row_count is None:
        row_count = create_dynamic_size()
    specs = infer_index_outputs(row_count, sizes.shape[0], config.channels, options.triton)
    return PillarRows(*specs)


@define_operator(_infer_voxel_outputs, inputs=["voxels", "sizes", "coordinates"])
def encode_voxel_rows(
    ctx: BackendContext,
    voxels: Array,
    sizes: Array,
    coordinates: Array,
    config: VoxelConfig,
    options: VoxelOptions,
) -> PillarRows:
    """From [P,T,F] or flat [K,F] voxels, whose `coordinates` end in y and x.

    Without validation, a voxel with an invalid size or coordinate gets a row of NaN.
    """
    spec, pillar_count = _get_voxel_spec(config.spec, options.encoded), sizes.shape[0]
    is_flat, row_count = voxels.shape[1:] == (spec.columns,), None
    if (
        not (is_flat or voxels.shape == (pillar_count, spec.slots, spec.columns))
        or sizes.ndim != 1
        or coordinates.shape not in [(pillar_count, width) for width in (2, 3, 4)]
    ):
        raise ValueError(
            f"voxels must be [P, {spec.slots}, {spec.columns}], with a number of points and a "
            f"coordinate for each; got {list(voxels.shape)} with num_points {list(sizes.shape)} "
            f"and coordinates {list(coordinates.shape)}"
        )
    if pillar_count > MAX_VOXELS:
        raise ValueError(f"the limit is {MAX_VOXELS:,} pillars a batch, got {pillar_count:,}")
    check_size([len(voxels) * (1 if is_flat else spec.slots)], spec.channels)
    if not ctx.is_capturing():
        if ctx.device == "cpu" or options.check or is_flat:
            row_count = _count_valid_rows(sizes, coordinates, spec.slots)
    elif is_flat:
        raise ValueError("voxels with layout 'flat' cannot be encoded in a CUDA graph")
    if is_flat and row_count != len(voxels):
        raise ValueError(f"num_points must match the voxels: {len(voxels)} rows, got {row_count}")
    arguments = voxels, sizes, coordinates, config, options, None if options.triton else row_count
    return PillarRows(*ctx.run_cached(_launch_voxels, *arguments))


def _launch_voxels(
    ctx: BackendContext,
    voxels: Array,
    sizes: Array,
    coordinates: Array,
    config: VoxelConfig,
    options: VoxelOptions,
    row_count: int | None,
) -> PillarRows:
    spec = _get_voxel_spec(config.spec, options.encoded)
    rows, *index = ctx.allocate_all(
        _infer_voxel_outputs(voxels, sizes, config, options, row_count)[:5]
    )
    voxels = ctx.to_contiguous(voxels, "float32")
    rounding = _NO_ROUNDING if options.rounded else _get_rounding(config)
    ctx.get_kernels("pillar_rows").emit_voxel_rows(
        voxels, sizes, coordinates, spec, rounding, rows, PillarIndex(*index)
    )
    return PillarRows(rows, *index)


def _count_valid_rows(sizes: Array, coordinates: Array, slots: int) -> int:
    """The sum of `sizes`. It raises for a size or a z, y or x that is out of range."""
    sizes, coordinates = to_numpy(sizes), to_numpy(coordinates)
    for name, values, limit in (
        ("num_points", sizes, slots),
        *(("coordinates", column, 2**CELL_BITS - 1) for column in coordinates.T[-3:]),
    ):
        for value in (float(values.min(initial=0)), float(values.max(initial=0))):
            if not 0 <= value <= limit:
                raise ValueError(f"{name} must be 0 to {limit:,}, got {value:g}")
    return int(sizes.astype("int64").sum())
