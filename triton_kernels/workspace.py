"""The global-memory layout of the grouping kernels.

A *cloud* is any list of keyed items: LiDAR points, frustum points or pillars. It is divided into
*chunks* of 1,024 items, and one thread block processes one chunk. A *run* is the items of one cell
within one chunk. A *bucket* is the cells that have one hash value.

The scratch buffer is a structure of arrays: int32 *planes*, each with one entry per item of every
chunk. No plane is cleared, since every entry is written before it is read. A ragged batch also has
an int64 table that maps chunks to clouds, so its clouds are read in place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gpu_prep.triton_kernels.launch import INTERPRETED, cdiv, kernel

CHUNK_POINTS = 1024
MAX_BUCKET_BITS = 9
_TABLE_ROWS_PER_LAUNCH = 8

CHUNK = tl.constexpr(CHUNK_POINTS)
BUCKET_BITS = tl.constexpr(MAX_BUCKET_BITS)
SCAN = tl.constexpr(512)  # chunks read at once when a block scans a cloud's chunks

# Planes that `sort_chunk` writes.
SORTED_WORD = tl.constexpr(0)  # by index in the sorted chunk: the sort word
SORTED_POINT = tl.constexpr(1)  # by index: `run << 10 | position`, with run -1 if it has no cell
RUN_SPAN = tl.constexpr(2)  # two words a run: its first `index << 10 | position`, and its end
BUCKET_SPAN = tl.constexpr(4)  # two words a bucket: `runs | points << 16` before it, and after it
# Planes that a bucket's program writes.
RUN_LIST = tl.constexpr(5)  # and the next: its runs, before and after each sorting pass
RUN_INDEX = tl.constexpr(7)  # two words a run: see `store_run_indices`
GROUP_PLANES = 9  # an op's own planes follow, and then the planes of keys

# Planes of keys, less the bits that their bucket implies. They are int64 for a wide grid.
POINT_KEY = tl.constexpr(0)
RUN_KEY = tl.constexpr(1)
LISTED_KEY = tl.constexpr(2)  # beside a bucket's sorted runs
_KEY_PLANES = 3


class WorkspaceLayout(NamedTuple):
    """A workspace's numbers, as one kernel argument."""

    chunks: int
    cloud_chunks: int  # of each cloud, where there is no table
    planes: int  # before the planes of keys
    bucket_bits: int
    key_bits: int  # beyond those of the bucket


class Workspace(NamedTuple):
    scratch: torch.Tensor
    table: torch.Tensor | None  # None when all clouds have `cloud_chunks` chunks
    layout: WorkspaceLayout
    clouds: int
    wide: bool  # keys do not fit an int32

    @property
    def buckets(self) -> tuple[int, int]:
        """The grid of a kernel that has a program for each bucket."""
        return 1 << self.layout.bucket_bits, self.clouds


def compute_cloud_offsets(
    clouds: list[torch.Tensor],
) -> tuple[list[torch.Tensor], list[int] | None]:
    """The clouds, and their offsets from the first; None if they are one contiguous array.

    Addressing each cloud from the first saves copying them all into one buffer.
    """
    if len(clouds) == 1:
        return clouds, None
    if INTERPRETED and clouds[0].is_cuda:  # it copies only a kernel's arguments to the host
        clouds = list(torch.cat(clouds).split([len(cloud) for cloud in clouds]))
    start, step = clouds[0].data_ptr(), clouds[0].numel()
    offsets = [(cloud.data_ptr() - start) // 4 for cloud in clouds]
    is_regular = all(c.numel() == step and offsets[b] == step * b for b, c in enumerate(clouds))
    return clouds, None if is_regular else offsets


def split_into_chunks(
    sizes: list[int], offsets: list[int] | None, device: torch.device
) -> tuple[torch.Tensor | None, int, int]:
    """A `Workspace`'s table, and its `WorkspaceLayout`'s chunks and cloud_chunks."""
    cloud_chunks = cdiv(max(sizes), CHUNK_POINTS) or 1
    if offsets is None:
        return None, len(sizes) * cloud_chunks, cloud_chunks
    table = _write_table(offsets, sizes, device)
    return table, table.shape[0] - 5 * len(sizes), cloud_chunks


def allocate_workspace(
    sizes: list[int],
    cells: int,
    bucket_points: int,
    device: torch.device,
    extra_planes: int = 0,
    offsets: list[int] | None = None,
) -> Workspace:
    """A workspace for clouds of at most `sizes` points, with keys below `cells`.

    Without `offsets`, every cloud gets the size of the largest. With them, each gets its own size,
    and kernels can read its offset and size from the table.
    """
    largest, wide, planes = max(sizes) or 1, cells >= 2**31, GROUP_PLANES + extra_planes
    table, chunks, cloud_chunks = split_into_chunks(sizes, offsets, device)
    bucket_bits = min(((largest - 1) // bucket_points).bit_length(), MAX_BUCKET_BITS)
    key_bits = max((cells - 1).bit_length() - bucket_bits, 1)
    words = (planes + _KEY_PLANES * (1 + wide)) * chunks * CHUNK_POINTS
    scratch = torch.empty(words, dtype=torch.int32, device=device)
    layout = WorkspaceLayout(chunks, cloud_chunks, planes, bucket_bits, key_bits)
    return Workspace(scratch, table, layout, len(sizes), wide)


@kernel()
def write_table_kernel(
    table_ptr: tl.tensor, chunks: tl.tensor, first_cloud: tl.tensor, rows: tl.tuple
) -> None:
    """One block per cloud. Rows are kernel arguments, which need no copy and can be captured."""
    first, count, offset_high, offset_low, size, points_before = rows[0]
    for other in tl.static_range(1, len(rows)):
        if tl.program_id(0) == other:
            first, count, offset_high, offset_low, size, points_before = rows[other]
    cloud = first_cloud + tl.program_id(0)
    row_ptr = table_ptr + chunks + 5 * cloud
    tl.store(row_ptr, first)
    tl.store(row_ptr + 1, count)
    tl.store(row_ptr + 2, (offset_high.to(tl.int64) << 31) + offset_low)
    tl.store(row_ptr + 3, size)
    tl.store(row_ptr + 4, points_before)
    while count > 0:
        tl.store(table_ptr + first + tl.arange(0, SCAN), cloud, tl.arange(0, SCAN) < count)
        first, count = first + SCAN, count - SCAN


def _write_table(offsets: list[int], sizes: list[int], device: torch.device) -> torch.Tensor:
    """Each chunk's cloud; then per cloud: first chunk, chunks, offset, size and points before."""
    rows, chunks, points_before = [], 0, 0
    for offset, size in zip(offsets, sizes, strict=True):
        count = cdiv(size, CHUNK_POINTS) or 1
        rows.append((chunks, count, offset >> 31, offset & 0x7FFFFFFF, size, points_before))
        chunks, points_before = chunks + count, points_before + size
    table = torch.empty(chunks + 5 * len(rows), dtype=torch.int64, device=device)
    for first in range(0, len(rows), _TABLE_ROWS_PER_LAUNCH):
        launch_rows = rows[first : first + _TABLE_ROWS_PER_LAUNCH]
        padded = (*launch_rows, *launch_rows[:1] * (_TABLE_ROWS_PER_LAUNCH - len(launch_rows)))
        write_table_kernel(
            (len(launch_rows),), 1, table_ptr=table, chunks=chunks, first_cloud=first, rows=padded
        )
    return table


@triton.jit
def get_plane(base_ptr: tl.tensor, layout: WorkspaceLayout, index: tl.constexpr) -> tl.tensor:
    return base_ptr + layout.chunks.to(tl.int64) * CHUNK * index


@triton.jit
def get_int64_plane(
    scratch_ptr: tl.tensor, layout: WorkspaceLayout, index: tl.constexpr
) -> tl.tensor:
    """A plane as int64, so that two words take one scattered access."""
    return get_plane(scratch_ptr, layout, index).to(tl.pointer_type(tl.int64))


@triton.jit
def get_key_plane(
    scratch_ptr: tl.tensor, layout: WorkspaceLayout, index: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    keys_ptr = scratch_ptr + layout.chunks.to(tl.int64) * CHUNK * layout.planes
    return get_plane(keys_ptr.to(tl.pointer_type(tl.int64 if WIDE else tl.int32)), layout, index)


@triton.jit
def get_chunk_cloud(chunk: tl.tensor, table_ptr: tl.tensor, layout: WorkspaceLayout) -> tl.tensor:
    if table_ptr is None:
        cloud = chunk // layout.cloud_chunks
    else:
        cloud = tl.load(table_ptr + chunk).to(tl.int32)
    return cloud


@triton.jit
def get_chunk_range(cloud: tl.tensor, table_ptr: tl.tensor, layout: WorkspaceLayout) -> tuple:
    """A cloud's first chunk, and the one after its last."""
    if table_ptr is None:
        first = cloud * layout.cloud_chunks
        end = first + layout.cloud_chunks
    else:
        first = tl.load(table_ptr + layout.chunks + 5 * cloud).to(tl.int32)
        end = first + tl.load(table_ptr + layout.chunks + 5 * cloud + 1).to(tl.int32)
    return first, end


@triton.jit
def get_cloud_extent(
    cloud: tl.tensor,
    size: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    WIDTH: tl.constexpr,
) -> tuple:
    """A cloud's offset in elements, its size, and the points in the clouds before it.

    Without a table, clouds of `size` points of WIDTH elements are contiguous.
    """
    if table_ptr is None:
        points_before = cloud * size
        offset = points_before.to(tl.int64) * WIDTH
    else:
        offset = tl.load(table_ptr + layout.chunks + 5 * cloud + 2)
        size = tl.load(table_ptr + layout.chunks + 5 * cloud + 3).to(tl.int32)
        points_before = tl.load(table_ptr + layout.chunks + 5 * cloud + 4).to(tl.int32)
    return offset, size, points_before


@triton.jit
def sum_range(
    values_ptr: tl.tensor, start: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr = 1
) -> tl.tensor:
    total = tl.zeros([SCAN], tl.int32)
    while start < end:
        index = start + tl.arange(0, SCAN)
        total += tl.load(values_ptr + index * STRIDE, index < end, other=0)
        start += SCAN
    return tl.sum(total, 0)
