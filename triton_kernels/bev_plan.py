"""Build a BEV plan in four kernels, with the grouping of `chunks` and `buckets`.

1. `prepare_cameras_kernel`, one warp per camera, inverts the matrices in float64.
2. `sort_frustum_kernel`, one thread block per 1,024 frustum points, computes and sorts their cells.
   Additional blocks clear `spans`.
3. `span_cells_kernel`, one block per bucket, writes each cell's range to `spans`.
4. `list_points_kernel`, one block per chunk, writes the points to `entries`.

`PlanShape` describes the two tables. Format 2 differs only in the order of the frustum points.
"""

import torch
import triton
import triton.language as tl

from gpu_prep.core.specs import PlanShape
from gpu_prep.triton_kernels.buckets import TILE, read_runs, sort_bucket, store_run_indices
from gpu_prep.triton_kernels.chunks import locate_points, sort_chunk
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.launch import cdiv, kernel
from gpu_prep.triton_kernels.rows import FILL_BYTES, fill_block
from gpu_prep.triton_kernels.tuning import TUNING
from gpu_prep.triton_kernels.workspace import (
    CHUNK,
    CHUNK_POINTS,
    GROUP_PLANES,
    WorkspaceLayout,
    allocate_workspace,
    get_plane,
)

KEPT = tl.constexpr(GROUP_PLANES)  # by sample: its points that have a cell

# A camera's rig is four 4x4 matrices: inv(R_aug) | t_aug, R_cam inv(K) | t_cam, R_lidar | t_lidar,
# and the intrinsics.
RIG = tl.constexpr(64)


@triton.jit
def _load_entry(matrix_ptr: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    return tl.load(matrix_ptr + i % 3 * 4 + j % 3).to(tl.float64)


@triton.jit
def _compute_cofactor(m_ptr: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    diagonal = _load_entry(m_ptr, i + 1, j + 1) * _load_entry(m_ptr, i + 2, j + 2)
    return diagonal - _load_entry(m_ptr, i + 1, j + 2) * _load_entry(m_ptr, i + 2, j + 1)


@triton.jit
def invert_matrix(m_ptr: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Entries (i, j) of the inverse of the 3x3 block. float64 division is exact on a GPU."""
    determinant = _load_entry(m_ptr, 0, 0) * _compute_cofactor(m_ptr, 0, 0)
    determinant += _load_entry(m_ptr, 0, 1) * _compute_cofactor(m_ptr, 0, 1)
    determinant += _load_entry(m_ptr, 0, 2) * _compute_cofactor(m_ptr, 0, 2)
    return (_compute_cofactor(m_ptr, j, i) / determinant).to(tl.float32)


@kernel("pose_ptr", "intrinsic_ptr", "warp_ptr", "lidar_ptr")
def prepare_cameras_kernel(
    rig_ptr: tl.tensor,
    pose_ptr: tl.tensor,
    intrinsic_ptr: tl.tensor,
    image_aug_ptr: tl.tensor,
    lidar_ptr: tl.tensor,
    poses: tl.tensor,  # how many samples each matrix is given for
    intrinsics: tl.tensor,
    images: tl.tensor,
    lidars: tl.tensor,
) -> None:
    camera, sample, cameras = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    pose_ptr += (sample % poses * cameras + camera) * 16
    intrinsic_ptr += (sample % intrinsics * cameras + camera) * 16
    image_aug_ptr += (sample % images * cameras + camera) * 16
    index = tl.arange(0, 16)
    i, j = index // 4, index % 4
    pose, image_aug = tl.load(pose_ptr + index), tl.load(image_aug_ptr + index)
    intrinsic = tl.load(intrinsic_ptr + index)
    lidar = tl.load(lidar_ptr + sample % lidars * 16 + index)

    inverse_image_aug = invert_matrix(image_aug_ptr, i, j)
    combined = tl.load(pose_ptr + i * 4) * invert_matrix(intrinsic_ptr, 0, j)
    combined += tl.load(pose_ptr + i * 4 + 1) * invert_matrix(intrinsic_ptr, 1, j)
    combined += tl.load(pose_ptr + i * 4 + 2) * invert_matrix(intrinsic_ptr, 2, j)
    rig_ptr += (sample * cameras + camera) * RIG + index
    tl.store(rig_ptr, tl.where(j < 3, inverse_image_aug, image_aug))
    tl.store(rig_ptr + 16, tl.where(j < 3, combined, pose))
    tl.store(rig_ptr + 32, lidar)
    tl.store(rig_ptr + 48, intrinsic)


@triton.jit
def _get_frustum_point(
    position: tl.tensor,
    DEPTHS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_COLUMN: tl.constexpr,
) -> tuple:
    """The points at positions of this chunk, and its camera counted through the batch.

    Each camera starts a chunk, so a chunk has one rig.
    """
    CHUNKS: tl.constexpr = (DEPTHS * HEIGHT * WIDTH + CHUNK - 1) // CHUNK
    index = (tl.program_id(0) % CHUNKS * CHUNK + position).to(tl.uint32)
    mask = index < DEPTHS * HEIGHT * WIDTH
    index = tl.where(mask, index, 0)
    if BY_COLUMN:
        w, d, h = index // (DEPTHS * HEIGHT), index // HEIGHT % DEPTHS, index % HEIGHT
    else:
        d, h, w = index // (HEIGHT * WIDTH), index // WIDTH % HEIGHT, index % WIDTH
    return mask, tl.program_id(0) // CHUNKS, d.to(tl.int32), h.to(tl.int32), w.to(tl.int32)


@triton.jit
def multiply_row(row_ptr: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.load(row_ptr) * x + tl.load(row_ptr + 1) * y + tl.load(row_ptr + 2) * z


@triton.jit
def transform_points(m_ptr: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tuple:
    return (
        multiply_row(m_ptr, x, y, z) + tl.load(m_ptr + 3),
        multiply_row(m_ptr + 4, x, y, z) + tl.load(m_ptr + 7),
        multiply_row(m_ptr + 8, x, y, z) + tl.load(m_ptr + 11),
    )


@triton.jit
def _append_axis(key: tl.tensor, valid: tl.tensor, value: tl.tensor, axis_ptr: tl.tensor) -> tuple:
    """Append one axis to the key. Truncating, not flooring, is what checkpoints were trained on."""
    position = divide(value - tl.load(axis_ptr), tl.load(axis_ptr + 3))
    cells = tl.load(axis_ptr + 6)
    inside = (position > -1.0) & (position < cells)
    return key * cells.to(tl.int32) + tl.where(inside, position, 0.0).to(tl.int32), valid & inside


@kernel("scratch_ptr")
def sort_frustum_kernel(
    rig_ptr: tl.tensor,
    view_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    spans_size: tl.int64,
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
    DEPTHS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_COLUMN: tl.constexpr,
) -> None:
    if tl.program_id(0) >= layout.chunks:
        fill_block(spans_ptr, tl.program_id(0) - layout.chunks, spans_size, 0)
    else:
        position = tl.arange(0, CHUNK)
        valid, camera, d, h, w = _get_frustum_point(position, DEPTHS, HEIGHT, WIDTH, BY_COLUMN)
        rig_ptr += camera.to(tl.int64) * RIG
        u = tl.load(view_ptr + 9 + w) - tl.load(rig_ptr + 3)
        v = tl.load(view_ptr + 9 + WIDTH + h) - tl.load(rig_ptr + 7)
        depth = tl.load(view_ptr + 9 + WIDTH + HEIGHT + d) - tl.load(rig_ptr + 11)
        z = multiply_row(rig_ptr + 8, u, v, depth)
        x, y = multiply_row(rig_ptr, u, v, depth) * z, multiply_row(rig_ptr + 4, u, v, depth) * z
        x, y, z = x - tl.load(rig_ptr + 51), y - tl.load(rig_ptr + 55), z - tl.load(rig_ptr + 59)
        x, y, z = transform_points(rig_ptr + 16, x, y, z)
        x, y, z = transform_points(rig_ptr + 32, x, y, z)
        key, valid = _append_axis(tl.zeros([CHUNK], tl.int32), valid, x, view_ptr)
        key, valid = _append_axis(key, valid, y, view_ptr + 1)
        key, valid = _append_axis(key, valid, z, view_ptr + 2)
        sort_chunk(key, valid, scratch_ptr, layout)


@kernel("scratch_ptr", "spans_ptr")
def span_cells_kernel(
    spans_ptr: tl.tensor, cells: tl.tensor, scratch_ptr: tl.tensor, layout: WorkspaceLayout
) -> None:
    sample = tl.program_id(1)
    first = sample * layout.cloud_chunks
    bucket = sort_bucket(scratch_ptr, layout, first, first + layout.cloud_chunks, False)
    next_index, offset = bucket.first_index - first * CHUNK, tl.full([], 0, tl.int32)
    while offset < bucket.runs:
        runs = read_runs(bucket, offset, scratch_ptr, layout)
        grouped_index, _cell, next_index, _next = store_run_indices(
            runs, next_index, offset, scratch_ptr, layout
        )
        span_ptr = spans_ptr + (sample * cells + runs.key) * 2
        tl.store(span_ptr, grouped_index, runs.opens)
        tl.store(span_ptr + 1, grouped_index + runs.length, runs.closes)
        offset += TILE
    is_last = tl.program_id(0) == tl.num_programs(0) - 1
    tl.store(get_plane(scratch_ptr, layout, KEPT) + sample, next_index, is_last)


@kernel("scratch_ptr", "entries_ptr")
def list_points_kernel(
    entries_ptr: tl.tensor,
    cameras: tl.tensor,
    scratch_ptr: tl.tensor,
    layout: WorkspaceLayout,
    DEPTH_BITS: tl.constexpr,
    DEPTHS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_COLUMN: tl.constexpr,
) -> None:
    sample, points = tl.program_id(0) // layout.cloud_chunks, cameras * (DEPTHS * HEIGHT * WIDTH)
    kept = tl.load(get_plane(scratch_ptr, layout, KEPT) + sample)
    valid, position, grouped_index, _cell = locate_points(scratch_ptr, layout)
    _mask, camera, d, h, w = _get_frustum_point(position, DEPTHS, HEIGHT, WIDTH, BY_COLUMN)
    pixel = (camera % cameras * HEIGHT + h) * WIDTH + w
    entries_ptr += sample * points
    tl.store(entries_ptr + grouped_index, (pixel << DEPTH_BITS) | d, valid)
    start = tl.program_id(0) % layout.cloud_chunks * CHUNK
    if start + CHUNK > kept:
        unused = start + tl.arange(0, CHUNK)
        tl.store(entries_ptr + unused, 0, (unused >= kept) & (unused < points))


def build(
    matrices: list[torch.Tensor],
    view: torch.Tensor,
    shape: PlanShape,
    by_column: bool,
    spans: torch.Tensor,
    entries: torch.Tensor,
) -> None:
    """Fill the tables. Each matrix is [B or 1, N or 1, 4, 4]."""
    samples, (pose, intrinsic, image_aug, lidar) = spans.shape[0], matrices
    size = shape.cameras * cdiv(shape.points // shape.cameras, CHUNK_POINTS) * CHUNK_POINTS
    # Large frustums have long runs, and so need fewer buckets for their size.
    bucket_points = min(max(size // 256, 512), TUNING.plan_bucket_points)
    workspace = allocate_workspace([size] * samples, shape.cells, bucket_points, spans.device, 1)
    rigs = view.new_empty(samples * shape.cameras * RIG.value)
    scratch_arguments = {"scratch_ptr": workspace.scratch, "layout": workspace.layout}
    frustum = {"DEPTHS": shape.depths, "HEIGHT": shape.height, "WIDTH": shape.width}
    prepare_cameras_kernel(
        (shape.cameras, samples),
        1,
        rig_ptr=rigs,
        pose_ptr=pose,
        intrinsic_ptr=intrinsic,
        image_aug_ptr=image_aug,
        lidar_ptr=lidar,
        poses=pose.shape[0],
        intrinsics=intrinsic.shape[0],
        images=image_aug.shape[0],
        lidars=lidar.shape[0],
    )
    sort_frustum_kernel(
        (workspace.layout.chunks + cdiv(spans.nbytes, FILL_BYTES),),
        TUNING.group_sort_warps,
        rig_ptr=rigs,
        view_ptr=view,
        spans_ptr=spans,
        spans_size=spans.numel(),
        BY_COLUMN=by_column,
        **scratch_arguments,
        **frustum,
    )
    span_cells_kernel(
        workspace.buckets,
        TUNING.group_rank_warps,
        TUNING.group_registers,
        spans_ptr=spans,
        cells=shape.cells,
        **scratch_arguments,
    )
    list_points_kernel(
        (workspace.layout.chunks,),
        TUNING.group_place_warps,
        entries_ptr=entries,
        cameras=shape.cameras,
        DEPTH_BITS=shape.depth_bits,
        BY_COLUMN=by_column,
        **scratch_arguments,
        **frustum,
    )
