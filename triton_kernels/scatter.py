"""Pillar scatter in three kernels: group the rows by cell, select each cell's last, and copy those.

The grouping uses few thread blocks and little bandwidth, so additional blocks of its two kernels
fill a channels-last canvas with the zero point. An NCHW canvas is instead written once, as a
gather through a table of each cell's row, and the additional blocks fill that table with -1. Rows
that are known to have distinct cells are not sorted.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.specs import ScatterSpec
from gpu_prep.triton_kernels.buckets import TILE, read_runs, sort_bucket
from gpu_prep.triton_kernels.chunks import sort_chunk
from gpu_prep.triton_kernels.convert import as_integers
from gpu_prep.triton_kernels.launch import cdiv, kernel
from gpu_prep.triton_kernels.rows import FILL_BYTES, copy_rows, fill_block
from gpu_prep.triton_kernels.tuning import TUNING
from gpu_prep.triton_kernels.workspace import (
    CHUNK,
    SORTED_POINT,
    WorkspaceLayout,
    allocate_workspace,
    get_plane,
)


@triton.jit
def _find_row_clouds(
    count_ptr: tl.tensor, row: tl.tensor, spec: ScatterSpec, PACKED: tl.constexpr
) -> tuple:
    """Each row's cloud, or -1 if it is past that cloud's count; and whether a count is bad."""
    row_cloud = tl.full([CHUNK], -1, tl.int32)
    start = tl.full([], 0, tl.int32)
    fault = start
    cloud = start
    while cloud < spec.clouds:
        count = spec.coordinate_rows if count_ptr is None else tl.load(count_ptr + cloud)
        available = spec.coordinate_rows - start if PACKED else spec.coordinate_rows
        in_use = tl.minimum(tl.maximum(count, 0), available).to(tl.int32)
        fault = tl.where(in_use == count, fault, 1)
        row_cloud = tl.where((row >= start) & (row < start + in_use), cloud, row_cloud)
        start += in_use if PACKED else spec.feature_rows
        cloud += 1
    return row_cloud, fault


@kernel("coordinates_ptr", "count_ptr", "cell_of_row_ptr", "scratch_ptr")
def sort_pillars_kernel(
    coordinates_ptr: tl.tensor,
    count_ptr: tl.tensor,
    faults_ptr: tl.tensor,
    cell_of_row_ptr: tl.tensor,
    rows: tl.tensor,
    spec: ScatterSpec,
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
    filled_ptr: tl.tensor,
    filled_size: tl.int64,
    fill: tl.tensor,
    PACKED: tl.constexpr,
    FIELDS: tl.constexpr,
    DISTINCT: tl.constexpr,
) -> None:
    if tl.program_id(0) >= layout.chunks:
        fill_block(filled_ptr, tl.program_id(0) - layout.chunks, filled_size, fill)
    else:
        feature_row = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
        row = feature_row
        cloud, fault = _find_row_clouds(count_ptr, row, spec, PACKED)
        in_use = cloud >= 0
        if not PACKED:
            row -= cloud * (spec.feature_rows - spec.coordinate_rows)
        x_ptr = coordinates_ptr + row * FIELDS + (FIELDS - 1)
        x = tl.load(x_ptr, in_use, other=0)
        y = tl.load(x_ptr - 1, in_use, other=0)
        valid = in_use & (x >= 0) & (x < spec.width) & (y >= 0) & (y < spec.height)
        if FIELDS > 2:
            z = tl.load(x_ptr - 2, in_use, other=0)
            valid &= z == 0
        if FIELDS > 3:
            batch = tl.load(x_ptr - 3, in_use, other=0)
            valid &= batch == (cloud if PACKED else 0)
            if count_ptr is None:
                in_use &= (batch != 0) | (z != -1) | (y != -1) | (x != -1)
        tl.store(faults_ptr + tl.program_id(0), fault | tl.max((in_use != valid).to(tl.int32), 0))
        key = (cloud * spec.height + y.to(tl.int32)) * spec.width + x.to(tl.int32)
        tl.store(
            cell_of_row_ptr + feature_row,
            tl.where(valid, key, -1) if DISTINCT else -1,
            feature_row < rows,
        )
        if not DISTINCT:
            sort_chunk(key, valid, scratch_ptr, layout)


@kernel("cell_of_row_ptr")
def invert_rows_kernel(
    cell_of_row_ptr: tl.tensor, row_of_cell_ptr: tl.tensor, rows: tl.tensor
) -> None:
    row = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    cell = tl.load(cell_of_row_ptr + row, row < rows, other=-1)
    tl.store(row_of_cell_ptr + cell, row, cell >= 0)


@kernel("cell_of_row_ptr", "scratch_ptr")
def pick_last_kernel(
    cell_of_row_ptr: tl.tensor,
    row_of_cell_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
    filled_ptr: tl.tensor,
    filled_size: tl.int64,
    filled_blocks: tl.tensor,
    fill: tl.tensor,
) -> None:
    fill_program = tl.program_id(0) - (1 << layout.bucket_bits)
    if fill_program >= 0:
        fill_block(filled_ptr, filled_blocks + fill_program, filled_size, fill)
    else:
        offset = tl.full([], 0, tl.int32)
        bucket = sort_bucket(scratch_ptr, layout, offset, layout.chunks, False)
        while offset < bucket.runs:
            runs = read_runs(bucket, offset, scratch_ptr, layout)
            base = runs.run & -1024
            last_ptr = (
                get_plane(scratch_ptr, layout, SORTED_POINT) + base + runs.start + runs.length - 1
            )
            row = base + (tl.load(last_ptr, runs.closes, other=0) & 1023)
            tl.store(cell_of_row_ptr + row, runs.key, runs.closes)
            if row_of_cell_ptr is not None:
                tl.store(row_of_cell_ptr + runs.key, row, runs.closes)
            offset += TILE


def scatter(
    features: torch.Tensor,
    coordinates: torch.Tensor,
    count: torch.Tensor | None,
    spec: ScatterSpec,
    canvas: torch.Tensor,
    cell_of_row: torch.Tensor,
) -> torch.Tensor:
    """Fill `canvas`, and `cell_of_row` with -1 for a row left out. Returns flags for faults."""
    rows, channels = features.shape
    plane, cells = spec.height * spec.width, spec.clouds * spec.height * spec.width
    workspace = allocate_workspace([rows], cells, TUNING.scatter_bucket_points, canvas.device)
    faults = workspace.scratch.new_empty(workspace.layout.chunks)
    row_of_cell = faults.new_empty(cells) if spec.planar else None
    filled = as_integers(canvas) if row_of_cell is None else row_of_cell
    blocks = cdiv(filled.nbytes, FILL_BYTES)
    first_fill_blocks = blocks if spec.planar or spec.distinct else cdiv(blocks, 2)
    common_arguments = {
        "cell_of_row_ptr": cell_of_row,
        "scratch_ptr": workspace.scratch,
        "layout": workspace.layout,
        "filled_ptr": filled,
        "filled_size": filled.numel(),
        "fill": -1 if spec.planar else spec.fill,
    }
    sort_pillars_kernel(
        (workspace.layout.chunks + first_fill_blocks,),
        TUNING.group_sort_warps,
        coordinates_ptr=coordinates,
        count_ptr=count,
        faults_ptr=faults,
        rows=rows,
        spec=spec,
        PACKED=spec.packed,
        FIELDS=coordinates.shape[1],
        DISTINCT=spec.distinct,
        **common_arguments,
    )
    if not spec.distinct:
        pick_last_kernel(
            (workspace.buckets[0] + blocks - first_fill_blocks,),
            TUNING.group_rank_warps,
            128,  # with so few buckets, more resident blocks would gain nothing
            row_of_cell_ptr=row_of_cell,
            filled_blocks=first_fill_blocks,
            **common_arguments,
        )
    elif spec.planar:
        tables = {"cell_of_row_ptr": cell_of_row, "row_of_cell_ptr": row_of_cell}
        invert_rows_kernel((workspace.layout.chunks,), 8, rows=rows, **tables)
    if spec.planar:
        copy_rows(features, canvas, channels, row_of_cell, target_plane=plane, fill=spec.fill)
    else:
        copy_rows(features, canvas, channels, cell_of_row, scatter=True)
    return faults


def gather(canvas: torch.Tensor, cell_of_row: torch.Tensor, plane: int, rows: torch.Tensor) -> None:
    """Each row becomes its cell of the canvas, or zeros. `plane` is 0 for channels-last."""
    copy_rows(canvas, rows, rows.shape[1], cell_of_row, source_plane=plane)
