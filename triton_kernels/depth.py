"""Depth maps as a compaction, a sort by pixel and a segmented reduction, with no atomics.

A *hit* is a point that lands in one camera's image, stored as `pixel << 32 | depth bits`.

1. A thread block per camera composes its projection matrix.
2. A warp per tile of points projects them into every camera and compacts the hits.
3. A block per 1,024 hits sorts them by pixel and reduces each run. Further blocks zero the maps.
4. A block per bucket of pixels merges the runs, and stores one depth for each pixel.

The workspace has capacity for every (point, camera) pair. Its unused chunks are never accessed.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.sample_specs import DepthSpec
from gpu_prep.triton_kernels.bev_plan import invert_matrix, multiply_row, transform_points
from gpu_prep.triton_kernels.buckets import TILE, read_runs, sort_bucket
from gpu_prep.triton_kernels.chunks import sort_chunk
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.launch import cdiv, kernel
from gpu_prep.triton_kernels.rows import FILL_BYTES, fill_block
from gpu_prep.triton_kernels.tuning import TUNING
from gpu_prep.triton_kernels.workspace import (
    CHUNK,
    CHUNK_POINTS,
    GROUP_PLANES,
    RUN_LIST,
    SCAN,
    SORTED_POINT,
    WorkspaceLayout,
    allocate_workspace,
    get_chunk_cloud,
    get_chunk_range,
    get_int64_plane,
    get_plane,
    sum_range,
)
from gpu_prep.triton_kernels.xyz import (
    TILE_POINTS,
    TILES_PER_CHUNK,
    load_xyz,
    locate_tile,
    partition_clouds,
    scan_flags,
)

HITS = RUN_LIST  # two planes that are free until the chunks are sorted
RUN_DEPTH = tl.constexpr(GROUP_PLANES)  # in a chunk's sorted order; a run's is its last entry
# A camera's rig is four 4x4 matrices: the projection, the image transform, and two inverses.
RIG = tl.constexpr(64)
SORT_REGISTERS = 80  # the hits stay live across the sort, and would spill from fewer


@kernel("pose_ptr", "intrinsic_ptr", "image_transform_ptr", "lidar_ptr")
def compose_projections_kernel(
    rig_ptr: tl.tensor,
    pose_ptr: tl.tensor,
    intrinsic_ptr: tl.tensor,
    image_transform_ptr: tl.tensor,
    lidar_ptr: tl.tensor,
    batch_sizes: tl.tuple,  # of each of the four matrices
) -> None:
    """Compose a camera's matrix from augmented LiDAR to image coordinates."""
    camera, sample, cameras = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    pose_ptr += (sample % batch_sizes[0] * cameras + camera) * 16
    intrinsic_ptr += (sample % batch_sizes[1] * cameras + camera) * 16
    image_transform_ptr += (sample % batch_sizes[2] * cameras + camera) * 16
    lidar_ptr += sample % batch_sizes[3] * 16
    rig_ptr += (sample * cameras + camera) * RIG
    index = tl.arange(0, 16)
    i, j = index // 4, index % 4
    tl.store(rig_ptr + 16 + index, tl.load(image_transform_ptr + index))
    tl.store(rig_ptr + 32 + index, invert_matrix(lidar_ptr, i, j))
    tl.store(rig_ptr + 48 + index, invert_matrix(pose_ptr, i, j))
    tl.debug_barrier()
    x, y, z = tl.load(lidar_ptr + 3), tl.load(lidar_ptr + 7), tl.load(lidar_ptr + 11)
    column = ()
    for row in tl.static_range(3):
        shift = multiply_row(rig_ptr + 32 + 4 * row, x, y, z) + tl.load(pose_ptr + 4 * row + 3)
        column = column + (tl.where(j < 3, tl.load(rig_ptr + 32 + 4 * row + j), -shift),)
    x, y = multiply_row(rig_ptr + 48, *column), multiply_row(rig_ptr + 52, *column)
    entry = multiply_row(intrinsic_ptr + 4 * i, x, y, multiply_row(rig_ptr + 56, *column))
    tl.store(rig_ptr + index, tl.where(j < 3, entry, entry + tl.load(intrinsic_ptr + index)))


@triton.jit
def _compute_pixel_coordinate(value: tl.tensor, spec: DepthSpec, pixels: tl.tensor) -> tuple:
    """Adding 1.5 * 2**23 rounds to an integer, for every value that can be inside the image."""
    if spec.round_before_stride != 0:
        value = value + 12582912.0 - 12582912.0
    if spec.stride != 1:
        value = divide(value, spec.stride)
    if spec.round_after_stride != 0:
        value = value + 12582912.0 - 12582912.0
    inside = (value >= 0.0) & (value < pixels)
    return tl.where(inside, value, 0.0).to(tl.int32), inside


@kernel("points_ptr", "scratch_ptr")
def compact_hits_kernel(
    scratch_ptr: tl.tensor,
    workspace: WorkspaceLayout,
    hits_ptr: tl.tensor,
    points_ptr: tl.tensor,
    size: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    rig_ptr: tl.tensor,
    shape: tl.tuple,
    spec: DepthSpec,
    COLUMNS: tl.constexpr,
) -> None:
    """Compact this tile's hits, camera by camera, at the start of its workspace segment."""
    cameras, height, width = shape
    sample, points_ptr, _row, remaining = locate_tile(points_ptr, size, table_ptr, layout, COLUMNS)
    point = tl.arange(0, TILE_POINTS)
    x, y, z = load_xyz(points_ptr + point * COLUMNS, point < remaining)
    list_ptr = (
        get_int64_plane(scratch_ptr, workspace, HITS) + tl.program_id(0) * cameras * TILE_POINTS
    )
    rig_ptr += sample * cameras * RIG
    hits = tl.full([], 0, tl.int32)
    camera = hits
    while camera < cameras:
        u, v, camera_z = transform_points(rig_ptr, x, y, z)
        if tl.max((camera_z > 0.0).to(tl.int32), 0) > 0:
            u, v, depth = transform_points(
                rig_ptr + 16, divide(u, camera_z), divide(v, camera_z), camera_z
            )
            column, in_row = _compute_pixel_coordinate(u, spec, width)
            row, in_column = _compute_pixel_coordinate(v, spec, height)
            visible = (point < remaining) & in_row & in_column & (camera_z > 0.0)
            visible &= (depth >= spec.near) & (depth < spec.far)
            pixel = (camera * height + row) * width + column
            hit = (pixel.to(tl.int64) << 32) | depth.to(tl.uint32, bitcast=True).to(tl.int64)
            prefix, hit_count = scan_flags(visible)
            tl.store(list_ptr + (hits - 1 + prefix), hit, visible)
            hits += hit_count
        camera, rig_ptr = camera + 1, rig_ptr + RIG
    tl.store(hits_ptr + tl.program_id(0), hits)


@triton.jit
def _scan_minima(values: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """An inclusive scan of minima within each run of equal `groups`."""
    index, distance = tl.arange(0, values.shape[0]), tl.full([], 1, tl.int32)
    while distance > 0:
        earlier = tl.maximum(index - distance, 0)
        same_group = (tl.gather(groups, earlier, 0) == groups) & (index >= distance) & (groups >= 0)
        values = tl.where(same_group, tl.minimum(values, tl.gather(values, earlier, 0)), values)
        distance *= 2 * tl.max(same_group.to(tl.int32), 0)
    return values


@triton.jit
def _find_tile(hits_ptr: tl.tensor, tile: tl.tensor, end: tl.tensor, first_hit: tl.tensor) -> tuple:
    """Return the tile with a sample's hit number `first_hit`, and the earlier tiles' hits."""
    before, stop = tile * 0, tile
    while tile == stop:
        tiles = tile + tl.arange(0, SCAN)
        hits = tl.load(hits_ptr + tiles, tiles < end, other=0)
        is_before = before + tl.cumsum(hits, 0) <= first_hit
        packed_sums = tl.sum(tl.where(is_before, (hits.to(tl.int64) << 32) + 1, 0), 0)
        before, tile, stop = (
            before + (packed_sums >> 32).to(tl.int32),
            tile + packed_sums.to(tl.int32),
            stop + SCAN,
        )
    return tile, before


@kernel("scratch_ptr", "chunk_counts_ptr")
def sort_hits_kernel(
    scratch_ptr: tl.tensor,
    workspace: WorkspaceLayout,
    hits_ptr: tl.tensor,
    chunk_counts_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    cameras: tl.tensor,
    keep_minimum: tl.tensor,
    maps_ptr: tl.tensor,
    maps_size: tl.int64,
) -> None:
    """Gather a chunk of a sample's hits, sort it, and find the depth of each run."""
    chunk, index = tl.program_id(0), tl.arange(0, CHUNK)
    if chunk >= workspace.chunks:
        fill_block(maps_ptr, chunk - workspace.chunks, maps_size, 0)
    else:
        sample = get_chunk_cloud(chunk // cameras, table_ptr, layout)
        first, end = get_chunk_range(sample, table_ptr, layout)
        first_hit = (chunk - first * cameras) * CHUNK
        total = sum_range(hits_ptr, first * TILES_PER_CHUNK, end * TILES_PER_CHUNK)
        tl.store(chunk_counts_ptr + sample, tl.cdiv(total, CHUNK), first_hit == 0)
        if first_hit < total:
            tile, before = _find_tile(
                hits_ptr, first * TILES_PER_CHUNK, end * TILES_PER_CHUNK, first_hit
            )
            number, source = first_hit + index, index
            while before < tl.minimum(first_hit + CHUNK, total):
                source = tl.where(
                    number >= before, tile * cameras * TILE_POINTS + number - before, source
                )
                before += tl.load(hits_ptr + tile)
                tile += 1
            hit = tl.load(
                get_int64_plane(scratch_ptr, workspace, HITS) + source, number < total, other=0
            )
            depth_ptr = get_plane(scratch_ptr, workspace, RUN_DEPTH) + chunk * CHUNK
            tl.store(depth_ptr + index, hit.to(tl.int32))  # the sort needs the registers
            sort_chunk((hit >> 32).to(tl.int32), number < total, scratch_ptr, workspace)
            entry = tl.load(get_plane(scratch_ptr, workspace, SORTED_POINT) + chunk * CHUNK + index)
            depth = tl.load(depth_ptr + (entry & 1023))
            if keep_minimum != 0:  # positive floats order as their bits
                depth = _scan_minima(depth, entry >> 10)
            tl.debug_barrier()
            tl.store(depth_ptr + index, depth)


@kernel("scratch_ptr", "chunk_counts_ptr", "maps_ptr")
def store_depths_kernel(
    maps_ptr: tl.tensor,
    pixels: tl.tensor,
    scratch_ptr: tl.tensor,
    workspace: WorkspaceLayout,
    chunk_counts_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    cameras: tl.tensor,
    keep_minimum: tl.tensor,
) -> None:
    sample = tl.program_id(1)
    first = get_chunk_range(sample, table_ptr, layout)[0] * cameras
    bucket = sort_bucket(
        scratch_ptr, workspace, first, first + tl.load(chunk_counts_ptr + sample), False
    )
    maps_ptr += sample.to(tl.int64) * pixels
    index, done = tl.arange(0, TILE), tl.full([], 0, tl.int32)
    carried = done  # the minimum of a pixel whose runs continue from the previous tile
    while done < bucket.runs:
        runs = read_runs(bucket, done, scratch_ptr, workspace)
        last = (runs.run & -1024) + runs.start + runs.length - 1
        depth = tl.load(get_plane(scratch_ptr, workspace, RUN_DEPTH) + last, runs.mask, other=0)
        if keep_minimum != 0:
            depth = tl.where((index == 0) & (runs.opens == 0), tl.minimum(depth, carried), depth)
            depth = _scan_minima(depth, tl.where(runs.mask, runs.key, -1))
            carried = tl.sum(tl.where(index == TILE - 1, depth, 0), 0)
        tl.store(maps_ptr + runs.key, depth, runs.closes)
        done += TILE


def render_depth_maps(
    clouds: list[torch.Tensor], matrices: list[torch.Tensor], spec: DepthSpec, maps: torch.Tensor
) -> None:
    """Fill `maps` [B,N,H,W] or [N,H,W]. Each matrix is contiguous, for one sample or for B."""
    samples, (cameras, height, width) = len(clouds), maps.shape[-3:]
    tile_count, arguments = partition_clouds(clouds)
    pixels, maps, layout = cameras * height * width, maps.view(torch.int32), arguments["layout"]
    # Each sample has its own buckets, sized for about one hit per point.
    capacity, largest = layout.chunks * cameras * CHUNK_POINTS, layout.cloud_chunks * CHUNK_POINTS
    bucket_points = capacity * TUNING.voxelize_bucket_points // largest
    workspace = allocate_workspace([capacity], pixels, bucket_points, maps.device, 1)
    pose, intrinsics, image_transform, lidar = matrices
    rigs, hits = pose.new_empty(samples * cameras * RIG.value), maps.new_empty(tile_count)
    compose_projections_kernel(
        (cameras, samples),
        1,
        rig_ptr=rigs,
        pose_ptr=pose,
        intrinsic_ptr=intrinsics,
        image_transform_ptr=image_transform,
        lidar_ptr=lidar,
        batch_sizes=(*[m.numel() // (16 * cameras) for m in matrices[:3]], lidar.numel() // 16),
    )
    compact_hits_kernel(
        (tile_count,),
        1,
        scratch_ptr=workspace.scratch,
        workspace=workspace.layout,
        hits_ptr=hits,
        rig_ptr=rigs,
        shape=(cameras, height, width),
        spec=spec,
        **arguments,
    )
    shared = {
        "scratch_ptr": workspace.scratch,
        "workspace": workspace.layout,
        "maps_ptr": maps,
        "chunk_counts_ptr": maps.new_empty(samples),
        "table_ptr": arguments["table_ptr"],
        "layout": layout,
        "cameras": cameras,
        "keep_minimum": spec.keep_minimum,
    }
    sort_hits_kernel(
        (workspace.layout.chunks + cdiv(4 * samples * pixels, FILL_BYTES),),
        TUNING.group_sort_warps,
        max(TUNING.group_registers, SORT_REGISTERS),
        hits_ptr=hits,
        maps_size=samples * pixels,
        **shared,
    )
    store_depths_kernel(
        (workspace.buckets[0], samples),
        TUNING.group_rank_warps,
        TUNING.group_registers,
        pixels=pixels,
        **shared,
    )
