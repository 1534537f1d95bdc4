"""Encode the pillars' points as float32 rows with no padding, in two launches.

1. `describe_pillars_kernel` is parallel over pillars. Four threads take one pillar, one thread for
   each axis, and sum its points in order. A pillar of more than CROWDED points would stall its
   warp, so the first programs of the grid each take such pillars with a whole warp. The kernel
   writes each row's pillar, and a *descriptor* of eight words for each pillar: the mean, the offset
   from a row's index to its point's, the centre, and whether the voxel is invalid.
2. `encode_rows_kernel` is parallel over the elements of the rows, so its stores are coalesced.

The points come from the workspace of `assign_voxels`, or from voxels that the caller has grouped.
Those need `scan_sizes_kernel` first, which takes the prefix sum of their sizes within each block.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from gpu_prep.core.pillar_specs import PillarIndex
from gpu_prep.core.specs import Conversion, VoxelSpec
from gpu_prep.triton_kernels.assign import Assignment
from gpu_prep.triton_kernels.convert import convert, get_conversion_arguments, widen
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.emit import (
    compute_cells,
    compute_means,
    get_normalization_ranges,
    load_point_index,
    locate_channel,
    normalize_values,
    select_by_axis,
)
from gpu_prep.triton_kernels.launch import cdiv, get_sm_count, kernel, next_power_of_two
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

CROWDED = tl.constexpr(32)
WARP_PILLARS = tl.constexpr(8)
PREFETCH_STEPS = tl.constexpr(16)  # of eight points each; summing them hides one load's latency
SCAN_BLOCK = tl.constexpr(1024)
FILL_BLOCK = tl.constexpr(128)
CROWDED_REGISTERS = 128
ENCODE_ELEMENTS = 512  # of one program's tile


@kernel("sizes_ptr", "coordinates_ptr")
def scan_sizes_kernel(
    scan_ptr: tl.tensor,
    valid_sizes_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    coordinates_ptr: tl.tensor,
    pillar_count: tl.tensor,
    slots: tl.tensor,
    cell_limit: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """`scan` gets `2 * first row + invalid` for each pillar, and then each block's row count."""
    pillar = tl.program_id(0) * SCAN_BLOCK + tl.arange(0, SCAN_BLOCK)
    mask = pillar < pillar_count
    size = tl.load(sizes_ptr + pillar, mask, other=0)
    valid = (size >= 0) & (size <= slots)
    for field in tl.static_range(1 if WIDTH == 4 else 0, WIDTH):
        cell = tl.load(coordinates_ptr + pillar * WIDTH + field, mask, other=0)
        valid &= (cell >= 0) & (cell < cell_limit)
    row_count = tl.where(valid, size.to(tl.int32), 1)
    tl.store(valid_sizes_ptr + pillar, row_count, mask)
    tl.store(scan_ptr + pillar, 2 * (tl.cumsum(row_count, 0) - row_count) + 1 - valid, mask)
    tl.store(scan_ptr + pillar_count + tl.program_id(0), tl.sum(row_count, 0))


@triton.jit
def _locate_cloud_rows(scratch_ptr: tl.tensor, layout: WorkspaceLayout, cloud: tl.tensor) -> tuple:
    """The cloud's first row, and the row after its last."""
    kept_ptr, first = get_totals_row(scratch_ptr, layout, CLOUD_TOTALS) + 1, cloud * 0
    if cloud > 0:
        first = sum_range(kept_ptr, first, cloud, 2)
    return first, first + tl.load(kept_ptr + 2 * cloud)


@triton.jit
def _load_spans(
    voxel: tl.tensor, count: tl.tensor, source: tl.tuple, sizes_ptr: tl.tensor, STRIDE: tl.constexpr
) -> tuple:
    """Each voxel's first point, size and first row, and 1 if it is invalid."""
    scratch_ptr, layout, first_entry, first_row, scan_ptr = source
    used = voxel < count
    if scratch_ptr is None:
        size = tl.load(sizes_ptr + voxel, used, other=0)
        scanned = tl.load(scan_ptr + voxel, used, other=0)
        row, invalid = first_row + (scanned >> 1), scanned & 1
        begin = voxel * STRIDE if STRIDE else row
    else:
        entry = first_entry + voxel
        begin = tl.load(get_plane(scratch_ptr, layout, VOXEL_BEGIN) + entry, used, other=0)
        size = tl.load(get_plane(scratch_ptr, layout, VOXEL_SIZE) + entry, used, other=0)
        row = first_row + tl.load(get_plane(scratch_ptr, layout, VOXEL_ROW) + entry, used, other=0)
        invalid = size * 0
    return begin, size, row, invalid


@triton.jit
def _load_indices(
    order_ptr: tl.tensor, begin: tl.tensor, size: tl.tensor, first_slot: tl.tensor
) -> tuple:
    indices = ()
    for step in tl.static_range(PREFETCH_STEPS):
        slot = first_slot + step * 8 + tl.arange(0, 32) // 4
        indices += (load_point_index(order_ptr, begin + slot, slot < size).to(tl.int32),)
    return indices


@triton.jit
def _load_points(
    points_ptr: tl.tensor,
    indices: tl.tuple,
    size: tl.tensor,
    first_slot: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tuple:
    lane, values = tl.arange(0, 32), ()
    for step in tl.static_range(PREFETCH_STEPS):
        mask = (first_slot + step * 8 + lane // 4 < size) & (lane % 4 < 3)
        point_ptr = points_ptr + indices[step].to(tl.int64) * COLUMNS
        values += (tl.load(point_ptr + lane % 4, mask, other=0.0),)
    return values


@triton.jit
def _compute_crowded_mean(
    points_ptr: tl.tensor,
    order_ptr: tl.tensor,
    begin: tl.tensor,
    size: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Lane i gets the mean of axis i % 4. A point costs one shuffle and one dependent add."""
    TILE: tl.constexpr = 8 * PREFETCH_STEPS
    slot, total = size * 0, tl.zeros([32], tl.float32)
    indices = _load_indices(order_ptr, begin, size, slot)
    values = _load_points(points_ptr, indices, size, slot, COLUMNS)
    indices = _load_indices(order_ptr, begin, size, slot + TILE)
    while slot < size:
        slot += TILE
        next_values = _load_points(points_ptr, indices, size, slot, COLUMNS)
        indices = _load_indices(order_ptr, begin, size, slot + TILE)
        for step in tl.static_range(PREFETCH_STEPS):
            for point in tl.static_range(8):
                total += tl.gather(values[step], 4 * point + tl.arange(0, 32) % 4, 0)
        values = next_values
    return divide(total, size.to(tl.float32))


@kernel(
    *("descriptors_ptr", "starts_ptr", "sizes_ptr", "row_pillars_ptr", "coordinates_ptr"),
    *("points_ptr", "count_ptr", "scratch_ptr", "scan_ptr"),
)
def describe_pillars_kernel(
    descriptors_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    row_pillars_ptr: tl.tensor,
    coordinates_ptr: tl.tensor,
    cell_pillars_ptr: tl.tensor,
    cell_count: tl.tensor,
    points_ptr: tl.tensor,
    cloud_size: tl.tensor,  # or the number of pregrouped voxels
    count_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    scan_ptr: tl.tensor,
    padded_voxels: tl.tensor,  # of each cloud, or 0 if the pillars are packed
    crowded_programs: tl.tensor,
    axes: tl.tuple,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,  # of a coordinate row
    STRIDE: tl.constexpr,  # the slots of a pregrouped voxel, or 0 if the voxels are flat
    MEANS: tl.constexpr,
    SPLIT: tl.constexpr,  # whether a pillar can have more than CROWDED points
) -> None:
    """For pregrouped voxels there is no scratch, and the sizes and coordinates are only read."""
    cloud, program = tl.program_id(1), tl.program_id(0) - crowded_programs
    programs, zero = tl.num_programs(0) - crowded_programs, cloud * 0
    order_ptr = None if scratch_ptr is None else get_plane(scratch_ptr, layout, ORDER)
    if scratch_ptr is None:
        count, voxel_count, first_pillar, first_entry = cloud_size, cloud_size, zero, zero
        first_row, end_row = zero, zero
        if program == 0:
            end_row = sum_range(scan_ptr + count, zero, tl.cdiv(count, SCAN_BLOCK))
    else:
        first_entry = get_chunk_range(cloud, table_ptr, layout)[0] * CHUNK
        points_ptr += get_cloud_extent(cloud, cloud_size, table_ptr, layout, COLUMNS)[0]
        first_row, end_row = _locate_cloud_rows(scratch_ptr, layout, cloud)
        count = tl.load(count_ptr + cloud)
        voxel_count = tl.maximum(count, padded_voxels)
        first_pillar = cloud * padded_voxels
        if (cloud > 0) & (padded_voxels == 0):
            first_pillar = sum_range(count_ptr, zero, cloud)

    if program < 0:
        if SPLIT:
            # Crowded pillars are often neighbours, so a program's candidates are far apart.
            base, lane = tl.program_id(0), tl.arange(0, 32)
            while base < count:
                source = (scratch_ptr, layout, first_entry, first_row, scan_ptr)
                candidates = base + lane * crowded_programs
                sizes = _load_spans(candidates, count, source, sizes_ptr, STRIDE)[1]
                candidates = tl.where(sizes > CROWDED, candidates, count)
                crowded = tl.min(candidates, 0)
                while crowded < count:
                    block_row = first_row
                    if scratch_ptr is None:
                        block_row = sum_range(scan_ptr + count, zero, crowded // SCAN_BLOCK)
                    block = (scratch_ptr, layout, first_entry, block_row, scan_ptr)
                    point, length, start, _ = _load_spans(crowded, count, block, sizes_ptr, STRIDE)
                    owner = first_pillar + crowded
                    if MEANS:
                        mean = _compute_crowded_mean(points_ptr, order_ptr, point, length, COLUMNS)
                        words_ptr = descriptors_ptr + owner.to(tl.int64) * 8
                        tl.store(words_ptr + lane, mean.to(tl.int32, bitcast=True), lane < 3)
                    while length > 0:
                        slots = tl.arange(0, FILL_BLOCK)
                        tl.store(row_pillars_ptr + start + slots, owner, slots < length)
                        start, length = start + FILL_BLOCK, length - FILL_BLOCK
                    crowded = tl.min(tl.where(candidates > crowded, candidates, count), 0)
                base += 32 * crowded_programs
    else:
        if (program == 0) & (cloud == tl.num_programs(1) - 1):
            tl.store(totals_ptr, first_pillar + voxel_count)
            tl.store(totals_ptr + 1, end_row)
        if cell_pillars_ptr is not None:
            filled = program * FILL_BLOCK
            while filled < cell_count:
                cells = filled + tl.arange(0, FILL_BLOCK)
                tl.store(cell_pillars_ptr + cloud * cell_count + cells, -1, cells < cell_count)
                filled += programs * FILL_BLOCK
        axis = tl.arange(0, 4)[None, :]  # x, y, z, batch
        lo = select_by_axis(axis, axes[0].lo, axes[1].lo, axes[2].lo)
        cell_size = select_by_axis(axis, axes[0].size, axes[1].size, axes[2].size)
        first = program * WARP_PILLARS
        while first < voxel_count:
            voxel = first + tl.arange(0, WARP_PILLARS)[:, None] + axis * 0
            used, mask, pillar = voxel < count, voxel < voxel_count, first_pillar + voxel
            tile_row = first_row
            if scratch_ptr is None:
                tile_row = sum_range(scan_ptr + count, zero, first // SCAN_BLOCK)
            tile = (scratch_ptr, layout, first_entry, tile_row, scan_ptr)
            begin, size, row, invalid = _load_spans(voxel, count, tile, sizes_ptr, STRIDE)
            fields_ptr = coordinates_ptr + pillar.to(tl.int64) * WIDTH + (WIDTH - 1 - axis)
            if scratch_ptr is None:
                cell = tl.load(fields_ptr, used & (axis < WIDTH), other=0).to(tl.int32)
            else:
                source_ptr = get_plane(scratch_ptr, layout, VOXEL_SOURCE) + first_entry + voxel
                cell = compute_cells(points_ptr, source_ptr, used, axis, axes, COLUMNS)
                tl.store(fields_ptr, tl.where(axis == 3, cloud, cell), mask & (axis < WIDTH))
                tl.store(sizes_ptr + pillar, size, mask & (axis == 0))
                row = tl.where(used, row, end_row)
            tl.store(starts_ptr + pillar, row, mask & (axis == 0))

            short = tl.where(size > CROWDED, 0, size)
            longest = tl.max(tl.max(short, 1), 0)
            word = begin - row
            if MEANS:
                means = compute_means(
                    points_ptr, order_ptr, begin, short, longest, axis, axis < 3, COLUMNS
                )
                word = tl.where(axis == 3, word, means.to(tl.int32, bitcast=True))
            word_ptr = descriptors_ptr + pillar.to(tl.int64) * 8 + axis
            tl.store(word_ptr, word, used & ((size <= CROWDED) | (axis == 3)))
            centre = ((cell.to(tl.float32) + 0.5) * cell_size + lo).to(tl.int32, bitcast=True)
            tl.store(word_ptr + 4, tl.where(axis == 3, invalid, centre), used)
            slot = zero
            while slot < longest:
                tl.store(row_pillars_ptr + row + slot + axis, pillar, slot + axis < short)
                slot += 4
            first += programs * WARP_PILLARS


@kernel("rows_ptr", "descriptors_ptr", "row_pillars_ptr", "points_ptr", "scratch_ptr")
def encode_rows_kernel(
    rows_ptr: tl.tensor,
    cell_pillars_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    coordinates_ptr: tl.tensor,
    descriptors_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    row_pillars_ptr: tl.tensor,
    points_ptr: tl.tensor,
    cloud_size: tl.tensor,
    scratch_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    origins: tl.tuple,
    spans: tl.tuple,
    quantizer: tl.tuple,
    step: tl.tensor,
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    NORMALIZED: tl.constexpr,
    FROM_MEAN: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
    DIVIDE: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """Also enters each pillar in `cell_pillars`, which the previous launch has filled with -1."""
    cloud, first = tl.program_id(2), tl.program_id(0) * ROWS
    if scratch_ptr is None:
        end = tl.load(totals_ptr + 1)
    else:
        points_ptr += get_cloud_extent(cloud, cloud_size, table_ptr, layout, COLUMNS)[0]
        first_row, end = _locate_cloud_rows(scratch_ptr, layout, cloud)
        first += first_row
    order_ptr = None if scratch_ptr is None else get_plane(scratch_ptr, layout, ORDER)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    column, from_centre = locate_channel(channel, COLUMNS, FROM_MEAN, CENTRED)
    while first < end:
        row = first + tl.arange(0, ROWS)[:, None]
        mask = (row < end) & (channel < CHANNELS)
        pillar = tl.load(row_pillars_ptr + row, row < end, other=0)
        words_ptr = descriptors_ptr + pillar.to(tl.int64) * 8
        point = load_point_index(order_ptr, row + tl.load(words_ptr + 3), row < end)
        value = tl.load(points_ptr + point * COLUMNS + column, mask, other=0.0)
        if NORMALIZED:
            value = normalize_values(value, column, origins, spans)
        if CHANNELS > COLUMNS:
            is_offset = mask & (from_centre | (channel >= COLUMNS))
            anchor = tl.load(words_ptr + tl.where(from_centre, 4, 0) + column, is_offset, other=0)
            value -= anchor.to(tl.float32, bitcast=True)
        if DTYPE != "float32":
            rounded = widen(convert(value, DTYPE, quantizer, DIVIDE, ROUNDING), DTYPE)
            value = (rounded - quantizer[1]).to(tl.float32) * step if DTYPE == "int8" else rounded
        if scratch_ptr is None:
            value = tl.where(tl.load(words_ptr + 7) != 0, float("nan"), value)
        element_ptr = rows_ptr + row.to(tl.int64) * ROW_STRIDE + channel
        value = tl.where(channel < CHANNELS, value, 0.0)
        tl.store(element_ptr, value, (row < end) & (channel < ROW_STRIDE))
        first += tl.num_programs(0) * ROWS

    if cell_pillars_ptr is not None:
        pillar_count = tl.where(tl.program_id(1) + cloud == 0, tl.load(totals_ptr), 0)
        base = tl.program_id(0) * FILL_BLOCK
        while base < pillar_count:
            pillars = base + tl.arange(0, FILL_BLOCK)
            used, fields_ptr = pillars < pillar_count, coordinates_ptr + pillars * 4
            line = tl.load(fields_ptr, used, other=0) * height + tl.load(fields_ptr + 2, used, 0)
            cell = line * width + tl.load(fields_ptr + 3, used, other=0)
            tl.store(cell_pillars_ptr + cell, pillars, used)
            base += tl.num_programs(0) * FILL_BLOCK


@functools.lru_cache(maxsize=64)
def _get_encode_constants(spec: VoxelSpec, rounding: Conversion, stride: int) -> dict[str, Any]:
    block = min(next_power_of_two(stride), 32)
    return {
        "height": spec.grid[1],
        "width": spec.grid[0],
        "COLUMNS": spec.columns,
        "CHANNELS": spec.channels,
        "ROW_STRIDE": stride,
        "NORMALIZED": spec.encoding.normalized,
        "FROM_MEAN": spec.encoding.from_mean,
        "CENTRED": spec.encoding.centred * spec.encoding.from_centre,
        "ROWS": ENCODE_ELEMENTS // block,
        "BLOCK": block,
        **get_normalization_ranges(spec),
        **get_conversion_arguments(rounding),
    }


def _launch(
    spec: VoxelSpec,
    rounding: tuple[Conversion, float],
    rows: torch.Tensor,
    index: PillarIndex,
    cloud_count: int,
    shared: dict[str, Any],
    **source: Any,
) -> None:
    pillar_capacity, sm_count = index.starts.shape[0], get_sm_count(rows.device)
    cloud_pillars, is_split = cdiv(pillar_capacity, cloud_count), spec.slots > CROWDED.value
    crowded_programs = is_split * min(cdiv(cloud_pillars, 32), cdiv(8 * sm_count, cloud_count))
    programs = min(cdiv(cloud_pillars, WARP_PILLARS.value), cdiv(48 * sm_count, cloud_count))
    shared["descriptors_ptr"] = index.starts.new_empty(8 * pillar_capacity)
    shared["totals_ptr"], shared["row_pillars_ptr"] = index.totals, index.row_pillars
    describe_pillars_kernel(
        (crowded_programs + max(programs, 1), cloud_count),
        1,
        CROWDED_REGISTERS if is_split else None,
        starts_ptr=index.starts,
        sizes_ptr=index.sizes,
        crowded_programs=crowded_programs,
        axes=spec.axes,
        COLUMNS=spec.columns,
        WIDTH=shared["coordinates_ptr"].shape[-1],
        MEANS=spec.encoding.from_mean > 0,
        SPLIT=crowded_programs > 0,
        **shared,
        **source,
    )
    row_capacity, stride = rows.shape
    constants = _get_encode_constants(spec, rounding[0], stride)
    programs = cdiv(min(cdiv(row_capacity, constants["ROWS"]), 16 * sm_count), cloud_count)
    grid = programs, cdiv(stride, constants["BLOCK"]), cloud_count
    encode_rows_kernel(grid, 4, rows_ptr=rows, step=rounding[1], **shared, **constants)


def emit_point_rows(
    groups: Assignment,
    spec: VoxelSpec,
    rounding: tuple[Conversion, float],
    rows: torch.Tensor,
    index: PillarIndex,
    coordinates: torch.Tensor,
    cell_pillars: torch.Tensor | None,
) -> None:
    """Fill `rows`, `index`, `coordinates` and `cell_pillars` [B,H,W] from assigned points.

    `rounding` is the conversion that each value passes through, and the value of an INT8 step.
    """
    workspace = groups.workspace
    shared = {
        "coordinates_ptr": coordinates,
        "cell_pillars_ptr": cell_pillars,
        "points_ptr": groups.clouds[0],
        "cloud_size": groups.clouds[0].shape[0],
        "scratch_ptr": workspace.scratch,
        "table_ptr": workspace.table,
        "layout": workspace.layout,
    }
    _launch(
        *(spec, rounding, rows, index, workspace.clouds, shared),
        cell_count=0 if cell_pillars is None else spec.grid[0] * spec.grid[1],
        count_ptr=groups.voxel_count,
        scan_ptr=None,
        padded_voxels=0 if spec.packed else spec.max_voxels,
        STRIDE=0,
    )


def emit_voxel_rows(
    voxels: torch.Tensor,
    sizes: torch.Tensor,
    coordinates: torch.Tensor,
    spec: VoxelSpec,
    rounding: tuple[Conversion, float],
    rows: torch.Tensor,
    index: PillarIndex,
) -> None:
    """Fill `rows` and `index` from [P,T,F] or flat voxels. An invalid voxel gets one row of NaN."""
    pillar_count = sizes.shape[0]
    block_count = cdiv(pillar_count, SCAN_BLOCK.value)
    scan, coordinates = index.starts.new_empty(pillar_count + block_count), coordinates.contiguous()
    scan_sizes_kernel(
        (block_count,),
        4,
        scan_ptr=scan,
        valid_sizes_ptr=index.sizes,
        sizes_ptr=sizes.contiguous(),
        coordinates_ptr=coordinates,
        pillar_count=pillar_count,
        slots=spec.slots,
        cell_limit=spec.grid[0],
        WIDTH=coordinates.shape[1],
    )
    shared = {
        "coordinates_ptr": coordinates,
        "cell_pillars_ptr": None,
        "points_ptr": voxels,
        "cloud_size": pillar_count,
        "scratch_ptr": None,
        "table_ptr": None,
        "layout": 0,
    }
    _launch(
        *(spec, rounding, rows, index, 1, shared),
        cell_count=0,
        count_ptr=None,
        scan_ptr=scan,
        padded_voxels=0,
        STRIDE=spec.slots if voxels.ndim == 3 else 0,
    )
