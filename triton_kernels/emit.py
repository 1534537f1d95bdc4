"""Write the voxels: gather the points, encode and convert them, and store each output byte once.

A voxel's *line* is its output elements: the channels of each slot in turn. A warp takes a tile of
voxels by line elements, and loops up to the last point of its largest voxel. It then fills the
remaining slots with the encoding's zero. The grid is voxel tiles by clouds by parts of a line.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from gpu_prep.core.specs import VoxelSpec
from gpu_prep.triton_kernels.assign import Assignment
from gpu_prep.triton_kernels.convert import as_integers, convert, get_conversion_arguments
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.launch import cdiv, kernel, next_power_of_two
from gpu_prep.triton_kernels.tuning import TUNING
from gpu_prep.triton_kernels.voxel_planes import (
    CLOUD_TOTALS,
    ORDER,
    VOXEL_BEGIN,
    VOXEL_ROW,
    VOXEL_SIZE,
    VOXEL_SOURCE,
    get_totals_row,
)
from gpu_prep.triton_kernels.workspace import (
    CHUNK,
    WorkspaceLayout,
    get_chunk_range,
    get_cloud_extent,
    get_plane,
    sum_range,
)


@triton.jit
def select_by_axis(axis: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.where(axis == 0, x, tl.where(axis == 1, y, z))


@triton.jit
def _extract_column(tile: tl.tensor, axis: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """One column of a [voxels, 4] tile, as [voxels, 1] and bit for bit."""
    bits = tl.where(axis == AXIS, tile.to(tl.int32, bitcast=True), 0)
    return tl.sum(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def load_point_index(order_ptr: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The point at `index` in the grouped order. Without `order_ptr`, the points are in order."""
    point = index if order_ptr is None else tl.load(order_ptr + index, mask, other=0)
    return point.to(tl.int64)


@triton.jit
def compute_cells(
    points_ptr: tl.tensor,
    source_ptr: tl.tensor,
    used: tl.tensor,
    axis: tl.tensor,
    axes: tl.tuple,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[voxels, 4]: the cell of the point that each `source_ptr` names, or 0 on an unused axis."""
    lo = select_by_axis(axis, axes[0].lo, axes[1].lo, axes[2].lo)
    cell_size = select_by_axis(axis, axes[0].size, axes[1].size, axes[2].size)
    source = tl.load(source_ptr, used, other=0)
    mask = used & (axis < tl.where(axes[2].cells > 1.0, 3, 2))
    position = tl.load(points_ptr + source.to(tl.int64) * COLUMNS + axis, mask, other=0.0)
    return tl.where(mask, divide(position - lo, cell_size), 0.0).to(tl.int32)


@triton.jit
def compute_means(
    points_ptr: tl.tensor,
    order_ptr: tl.tensor,
    begin: tl.tensor,
    size: tl.tensor,
    max_size: tl.tensor,
    column: tl.tensor,
    column_mask: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[voxels, columns] means, summed in order. Unrolling keeps eight loads in flight."""
    total = tl.zeros([size.shape[0], column.shape[1]], tl.float32)
    slot = tl.full([], 0, tl.int32)
    while slot < max_size:
        for step in tl.static_range(8):
            filled = (slot + step < size) & column_mask
            point = load_point_index(order_ptr, begin + slot + step + column * 0, filled)
            total += tl.load(points_ptr + point * COLUMNS + column, filled, other=0.0)
        slot += 8
    return divide(total, tl.maximum(size, 1).to(tl.float32))


@triton.jit
def locate_channel(
    channel: tl.tensor, COLUMNS: tl.constexpr, FROM_MEAN: tl.constexpr, CENTRED: tl.constexpr
) -> tuple:
    """The column that a channel reads, and whether it is an offset from the cell's centre."""
    column = tl.where(channel < COLUMNS, channel, (channel - COLUMNS) % 3)
    from_centre = channel >= COLUMNS + FROM_MEAN
    if CENTRED:
        from_centre |= channel < CENTRED
    return column, from_centre


@triton.jit
def normalize_values(
    value: tl.tensor, column: tl.tensor, origins: tl.tuple, spans: tl.tuple
) -> tl.tensor:
    origin = select_by_axis(column, origins[0], origins[1], origins[2])
    origin = tl.where(column < 3, origin, tl.where(column > 3, 0.0, origins[3]))
    span = select_by_axis(column, spans[0], spans[1], spans[2])
    span = tl.where(column < 3, span, tl.where(column > 3, 1.0, spans[3]))
    return divide(value - origin, span)


def get_normalization_ranges(spec: VoxelSpec) -> dict[str, Any]:
    """A kernel's arguments for `normalize_values`, which scales only the first four columns."""
    return {"origins": (*spec.origin, 0.0)[:4], "spans": (*spec.span, 1.0)[:4]}


@triton.jit
def _compute_offset(
    element: tl.tensor, CHANNELS: tl.constexpr, SLOT: tl.constexpr, CHANNEL: tl.constexpr
) -> tl.tensor:
    """The offset of an element of a voxel's line, from the strides of a slot and a channel."""
    if CHANNEL != 1:
        element = element // CHANNELS * SLOT + element % CHANNELS * CHANNEL
    return element


@kernel("points_ptr", "scratch_ptr", "count_ptr", "num_points_ptr")
def emit_voxels_kernel(
    features_ptr: tl.tensor,
    coordinates_ptr: tl.tensor,
    num_points_ptr: tl.tensor,
    points_ptr: tl.tensor,
    cloud_size: tl.tensor,
    count_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    axes: tl.tuple,
    origins: tl.tuple,  # of the first four columns, for `normalize`
    spans: tl.tuple,
    quantizer: tl.tuple,
    COLUMNS: tl.constexpr,
    AVERAGED: tl.constexpr,
    NORMALIZED: tl.constexpr,
    FROM_MEAN: tl.constexpr,
    CENTRED: tl.constexpr,  # how many of x, y and z are replaced by offsets from the centre
    PACKED: tl.constexpr,
    FLAT: tl.constexpr,
    MAX_VOXELS: tl.constexpr,
    FEATURE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,  # of a coordinate row
    UNUSED: tl.constexpr,
    CHANNELS: tl.constexpr,
    LINE: tl.constexpr,  # a voxel's elements: each slot's channels in turn
    VOXEL_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    VOXELS: tl.constexpr,
    PART: tl.constexpr,  # of each line, for one program
    ELEMENTS: tl.constexpr,
    EMPTY_ELEMENTS: tl.constexpr,
    DTYPE: tl.constexpr,
    DIVIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    cloud = tl.program_id(1)
    voxel = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)[:, None]
    field = tl.arange(0, 4)[None, :]  # batch, z, y, x
    axis = 3 - field
    order_ptr = get_plane(scratch_ptr, layout, ORDER)
    points_ptr += get_cloud_extent(cloud, cloud_size, table_ptr, layout, COLUMNS)[0]
    used = voxel < tl.load(count_ptr + cloud)
    entry = get_chunk_range(cloud, table_ptr, layout)[0] * CHUNK + voxel
    begin = tl.load(get_plane(scratch_ptr, layout, VOXEL_BEGIN) + entry, used, other=0)
    size = tl.load(get_plane(scratch_ptr, layout, VOXEL_SIZE) + entry, used, other=0)
    if PACKED:
        first_row = sum_range(count_ptr, cloud * 0, cloud).to(tl.int64)
        first_feature_row = first_row
        has_row = used
        has_features = used
    else:
        first_row = cloud.to(tl.int64) * MAX_VOXELS
        first_feature_row = cloud.to(tl.int64) * FEATURE_ROWS
        has_row = voxel < MAX_VOXELS
        has_features = voxel < FEATURE_ROWS
    if FLAT:
        row = tl.load(get_plane(scratch_ptr, layout, VOXEL_ROW) + entry, used, other=0)
        row += sum_range(get_totals_row(scratch_ptr, layout, CLOUD_TOTALS) + 1, cloud * 0, cloud, 2)

    cell = tl.zeros([VOXELS, 4], tl.int32)
    if tl.program_id(2) == 0:
        source_ptr = get_plane(scratch_ptr, layout, VOXEL_SOURCE) + entry
        cell = compute_cells(points_ptr, source_ptr, used, axis, axes, COLUMNS)
        coordinate = tl.where(field == 0, cloud * PACKED, tl.where(used, cell, UNUSED))
        row_ptr = coordinates_ptr + (first_row + voxel) * WIDTH + (WIDTH - 4)
        tl.store(row_ptr + field, coordinate, has_row & (field >= 4 - WIDTH))
        tl.store(num_points_ptr + first_row + voxel, size, has_row)

    if features_ptr is not None:
        if FLAT:
            line_ptr, length = features_ptr + row.to(tl.int64) * CHANNELS, size * CHANNELS
        else:
            line_ptr, length = features_ptr + first_feature_row * LINE + voxel * VOXEL_STRIDE, LINE
        zero = quantizer[1].to(features_ptr.dtype.element_ty)
        max_size = tl.max(tl.max(size, 1), 0)
        position = tl.program_id(2) * PART
        stop = max_size * CHANNELS if FLAT else tl.minimum(position + PART, LINE)
        if AVERAGED:
            while position < stop:
                column = position + tl.arange(0, ELEMENTS)[None, :]
                mask = column < COLUMNS
                mean = compute_means(
                    points_ptr, order_ptr, begin, size, max_size, column, mask, COLUMNS
                )
                code = convert(mean, DTYPE, quantizer, DIVIDE, ROUNDING)
                tl.store(line_ptr + column, code, has_features & mask)
                position += ELEMENTS
        else:
            if CHANNELS > COLUMNS:
                mean = compute_means(
                    points_ptr, order_ptr, begin, size, max_size, axis, axis < 3, COLUMNS
                )
                lo = select_by_axis(axis, axes[0].lo, axes[1].lo, axes[2].lo)
                cell_size = select_by_axis(axis, axes[0].size, axes[1].size, axes[2].size)
                centre = (cell.to(tl.float32) + 0.5) * cell_size + lo
                mean_x, centre_x = _extract_column(mean, axis, 0), _extract_column(centre, axis, 0)
                mean_y, centre_y = _extract_column(mean, axis, 1), _extract_column(centre, axis, 1)
                mean_z, centre_z = _extract_column(mean, axis, 2), _extract_column(centre, axis, 2)
            while position < tl.minimum(max_size * CHANNELS, stop):
                element = tl.multiple_of(position, ELEMENTS) + tl.arange(0, ELEMENTS)[None, :]
                slot, channel = element // CHANNELS, element % CHANNELS
                filled = slot < size
                point = load_point_index(order_ptr, begin + slot, filled)
                column, from_centre = locate_channel(channel, COLUMNS, FROM_MEAN, CENTRED)
                value = tl.load(points_ptr + column + point * COLUMNS, filled, other=0.0)
                if NORMALIZED:
                    value = normalize_values(value, column, origins, spans)
                if CHANNELS > COLUMNS:
                    anchor = select_by_axis(column, mean_x, mean_y, mean_z)
                    anchor = tl.where(channel >= COLUMNS, anchor, 0.0)
                    axis_centre = select_by_axis(column, centre_x, centre_y, centre_z)
                    value -= tl.where(from_centre, axis_centre, anchor)
                if (CHANNELS == COLUMNS and not NORMALIZED) and DTYPE == "float32":
                    code = value.to(tl.int32, bitcast=True)
                else:
                    value = tl.where(filled, value, 0.0)
                    code = convert(value, DTYPE, quantizer, DIVIDE, ROUNDING)
                element_ptr = line_ptr + _compute_offset(
                    element, CHANNELS, SLOT_STRIDE, CHANNEL_STRIDE
                )
                tl.store(element_ptr, code, has_features & (element < length))
                position += ELEMENTS
            while position < stop:  # slots that are empty in all of this program's voxels
                empty = tl.multiple_of(position, ELEMENTS) + tl.arange(0, EMPTY_ELEMENTS)[None, :]
                empty_ptr = line_ptr + _compute_offset(empty, CHANNELS, SLOT_STRIDE, CHANNEL_STRIDE)
                tl.store(empty_ptr, zero, has_features & (empty < LINE))
                position += EMPTY_ELEMENTS


@functools.lru_cache(maxsize=64)
def _get_constants(
    spec: VoxelSpec, tile: int, plane_elements: int, plane_steps: int
) -> dict[str, Any]:
    voxel_stride, slot_stride, channel_stride = spec.strides
    line = spec.channels * (1 if spec.dynamic else spec.rows)
    # A warp loops to its largest voxel's last point, so a tile of long lines has few voxels.
    # Planar layouts need many voxels in a tile, to write whole sectors.
    elements = min(max(next_power_of_two(line + 1) // 4, 16), 64, next_power_of_two(line))
    part, empty_elements = line, min(4 * elements, next_power_of_two(line))
    if voxel_stride == 1 and line > 1:
        elements = empty_elements = plane_elements
        if spec.channels == spec.columns:  # with no means to share, a line is split up
            part = max(plane_steps, cdiv(line, elements * 2**15)) * elements
    voxels = tile // max(elements, 8 if voxel_stride == 1 else 16)
    return {
        "axes": spec.axes,
        **get_normalization_ranges(spec),
        "COLUMNS": spec.columns,
        "AVERAGED": spec.encoding.averaged,
        "NORMALIZED": spec.encoding.normalized,
        "FROM_MEAN": spec.encoding.from_mean,
        "CENTRED": spec.encoding.centred * spec.encoding.from_centre,
        "PACKED": int(spec.packed),
        "FLAT": spec.flat,
        "MAX_VOXELS": 0 if spec.packed else spec.max_voxels,
        "FEATURE_ROWS": 0 if spec.packed else spec.feature_rows,
        "WIDTH": spec.coordinate_width,
        "UNUSED": spec.unused_coordinate,
        "LINE": line,
        "CHANNELS": spec.channels,
        "VOXEL_STRIDE": voxel_stride,
        "SLOT_STRIDE": slot_stride,
        "CHANNEL_STRIDE": channel_stride,
        "VOXELS": voxels,
        "PART": part,
        "ELEMENTS": elements,
        "EMPTY_ELEMENTS": empty_elements,
        **get_conversion_arguments(spec.conversion),
    }


def emit_voxels(
    groups: Assignment,
    spec: VoxelSpec,
    rows: list[int],
    features: torch.Tensor | None,
    coordinates: torch.Tensor,
    num_points: torch.Tensor,
) -> None:
    """Fill the outputs, in which cloud b has `rows[b]` coordinate rows. One launch."""
    tuning = TUNING.voxelize_emit_tile, TUNING.voxelize_plane_elements, TUNING.voxelize_plane_steps
    workspace, constants = groups.workspace, _get_constants(spec, *tuning)
    tiles = cdiv(max(rows) if spec.packed else spec.feature_rows, constants["VOXELS"])
    emit_voxels_kernel(
        (tiles, workspace.clouds, cdiv(constants["LINE"], constants["PART"])),
        1,
        features_ptr=None if features is None else as_integers(features),
        coordinates_ptr=coordinates,
        num_points_ptr=num_points,
        points_ptr=groups.clouds[0],
        cloud_size=groups.clouds[0].shape[0],
        count_ptr=groups.voxel_count,
        scratch_ptr=workspace.scratch,
        table_ptr=workspace.table,
        layout=workspace.layout,
        **constants,
    )
