"""Augmentation as a stream compaction in two kernels, with a thread block per tile of points.

The first kernel evaluates the box test and the crop, and stores each kept point's rank in its tile,
and the tile's count. The second sums the counts of the earlier tiles, which gives each
point's rank in its sample. The shuffle is a bijection of that rank, so nothing is sorted. It then
transforms the points and scatters their rows.

If any sample has points to paste, every sample is two clouds: the pasted points, then its own.
One int32 buffer holds the specs, the box table, the tiles' counts and the ranks, in that order.
"""

import itertools

import torch
import triton
import triton.language as tl

from gpu_prep.core.sample_specs import SHUFFLE_FACTORS, SHUFFLE_ROUNDS, AugmentationBatch
from gpu_prep.triton_kernels.bev_plan import transform_points
from gpu_prep.triton_kernels.boxes import (
    CROP,
    SHUFFLE,
    SPEC_WORDS,
    TRANSFORM,
    find_first_box,
    write_box_table,
)
from gpu_prep.triton_kernels.convert import convert
from gpu_prep.triton_kernels.launch import kernel, next_power_of_two
from gpu_prep.triton_kernels.workspace import WorkspaceLayout, get_chunk_range, get_cloud_extent
from gpu_prep.triton_kernels.xyz import (
    TILE_POINTS,
    TILES_PER_CHUNK,
    load_xyz,
    locate_tile,
    partition_clouds,
    rotate_component,
    scan_flags,
)

_FACTOR_0, _FACTOR_1, _KEY_STEP = map(tl.constexpr, SHUFFLE_FACTORS)
_ROUNDS = tl.constexpr(SHUFFLE_ROUNDS)
_SCAN = tl.constexpr(1024)  # tile counts per iteration of their reduction


@triton.jit
def _locate_scratch(specs_ptr: tl.tensor, scratch_offset: tl.tensor) -> tuple:
    """Return the addresses of the tiles' counts and of the points' ranks."""
    counts_ptr = specs_ptr + scratch_offset
    return counts_ptr, counts_ptr + tl.num_programs(0)


@kernel("points_ptr", "specs_ptr", "matrices_ptr")
def rank_kept_kernel(
    specs_ptr: tl.tensor,
    table_offset: tl.tensor,
    scratch_offset: tl.tensor,
    points_ptr: tl.tensor,
    size: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    has_paste: tl.tensor,  # 1 or 0
    matrices_ptr: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Store each point's rank among its tile's kept points, or -1, and the tile's count."""
    cloud, points_ptr, row, remaining = locate_tile(points_ptr, size, table_ptr, layout, COLUMNS)
    sample, point = cloud >> has_paste, tl.arange(0, TILE_POINTS)
    spec_ptr, mask = specs_ptr + sample * SPEC_WORDS, point < remaining
    x, y, z = load_xyz(points_ptr + point * COLUMNS, mask)
    flags = tl.load(spec_ptr + 2)
    end_box = tl.where((cloud & has_paste) == has_paste, tl.load(spec_ptr + 1), 0)
    box = find_first_box(x, y, z, specs_ptr + table_offset, tl.load(spec_ptr), end_box)
    kept = mask & (box < 0)
    if flags & CROP != 0:
        if flags & TRANSFORM != 0:
            x, y, z = transform_points(matrices_ptr + 16 * sample, x, y, z)
        xyz = x, y, z
        for axis in tl.static_range(3):
            kept &= xyz[axis] >= tl.load(spec_ptr + 4 + axis).to(tl.float32, bitcast=True)
            kept &= xyz[axis] <= tl.load(spec_ptr + 7 + axis).to(tl.float32, bitcast=True)
    prefix, total = scan_flags(kept)
    counts_ptr, ranks_ptr = _locate_scratch(specs_ptr, scratch_offset)
    tl.store(ranks_ptr + row + point, tl.where(kept, prefix - 1, -1), mask)
    tl.store(counts_ptr + tl.program_id(0), total)


@triton.jit
def _hash_word(value: tl.tensor) -> tl.tensor:
    """Hash a uint32. The high bits of the result depend on every bit of `value`."""
    value *= _FACTOR_0
    return (value ^ (value >> 15)) * _FACTOR_1


@triton.jit
def _shuffle_rows(row: tl.tensor, kept: tl.tensor, total: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """A Feistel network with cycle walking: a row past `total` is permuted again."""
    keys, key = (), seed.to(tl.uint32)
    for _k in tl.static_range(2 * _ROUNDS):
        key += _KEY_STEP
        mixed = _hash_word(key)
        mixed = _hash_word((mixed ^ (mixed >> 16)) + (seed >> 32).to(tl.uint32))
        keys = keys + (mixed ^ (mixed >> 16),)
    bits = tl.full([], 2, tl.int32)
    for power in tl.static_range(2, 13):
        bits += (total > 1 << 2 * power).to(tl.int32)
    high_count = tl.maximum((total + (1 << bits) - 1) >> bits, 4).to(tl.uint32)
    mask, bits = ((1 << bits) - 1).to(tl.uint32), bits.to(tl.uint32)
    walking, unfinished = kept, total
    while unfinished > 0:
        high, low = row.to(tl.uint32) >> bits, row.to(tl.uint32) & mask
        for round_index in tl.static_range(_ROUNDS):
            low = (low + (_hash_word(high + keys[2 * round_index]) >> 16)) & mask
            high += (_hash_word(low + keys[2 * round_index + 1]) >> 14) * high_count >> 18
            high = tl.minimum(high, high - high_count)
        row = tl.where(walking, ((high << bits) | low).to(tl.int32), row)
        walking &= row >= total
        unfinished = tl.max(walking.to(tl.int32), 0)
    return row


@triton.jit
def _sum_counts(counts_ptr: tl.tensor, start: tl.tensor, end: tl.tensor) -> tuple:
    """Sum the counts of the tiles from `start`: up to this block's tile, and up to `end`."""
    before = tl.zeros([_SCAN], tl.int32)
    total = before
    while start < end:
        tile = start + tl.arange(0, _SCAN)
        kept = tl.load(counts_ptr + tile, tile < end, other=0)
        before += tl.where(tile < tl.program_id(0), kept, 0)
        total += kept
        start += _SCAN
    return tl.sum(before, 0), tl.sum(total, 0)


@kernel(
    "result_ptr", "count_ptr", "indices_ptr", "specs_ptr", "points_ptr", "matrices_ptr", "seeds_ptr"
)
def write_kept_kernel(
    result_ptr: tl.tensor,
    count_ptr: tl.tensor,
    indices_ptr: tl.tensor,  # or None
    specs_ptr: tl.tensor,
    scratch_offset: tl.tensor,
    points_ptr: tl.tensor,
    size: tl.tensor,
    table_ptr: tl.tensor,
    layout: WorkspaceLayout,
    has_paste: tl.tensor,
    matrices_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    padded: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,  # or None
) -> None:
    cloud, points_ptr, tile_row, remaining = locate_tile(
        points_ptr, size, table_ptr, layout, COLUMNS
    )
    sample, point = cloud >> has_paste, tl.arange(0, TILE_POINTS)
    flags = tl.load(specs_ptr + sample * SPEC_WORDS + 2)
    counts_ptr, ranks_ptr = _locate_scratch(specs_ptr, scratch_offset)
    rank = tl.load(ranks_ptr + tile_row + point, point < remaining, other=-1)
    start = get_chunk_range(sample << has_paste, table_ptr, layout)[0] * TILES_PER_CHUNK
    end = get_chunk_range(cloud | has_paste, table_ptr, layout)[1] * TILES_PER_CHUNK
    first_row = get_cloud_extent(sample << has_paste, size, table_ptr, layout, COLUMNS)[2]
    before, total = _sum_counts(counts_ptr, start, end)
    tl.store(count_ptr + sample, total, tl.program_id(0) == start)
    row = before + rank
    if flags & SHUFFLE != 0:
        row = _shuffle_rows(row, rank >= 0, total, tl.load(seeds_ptr + sample))
    if indices_ptr is not None:
        # The pasted points are stored first, but are numbered after the cloud's.
        extent = get_cloud_extent(cloud | has_paste, size, table_ptr, layout, COLUMNS)
        first_index = tl.where(tile_row < extent[2], extent[1] - first_row, -extent[2])
        tl.store(indices_ptr + first_row + row, first_index + tile_row + point, rank >= 0)
        if padded != 0:
            is_unused = (tile_row - first_row + point >= total) & (point < remaining)
            tl.store(indices_ptr + tile_row + point, -1, is_unused)
    row = tl.where(rank >= 0, row, -1)[:, None]

    rows_ptr, matrix_ptr = points_ptr + point * COLUMNS, matrices_ptr + 16 * sample
    x, y, z = load_xyz(rows_ptr, point < remaining)
    x, y, z = transform_points(matrix_ptr, x, y, z)
    x, y, z = convert(x, "float32"), convert(y, "float32"), convert(z, "float32")

    # Adjacent lanes take a row's columns, so that a scattered row costs one or two sectors.
    result_ptr = result_ptr.to(tl.pointer_type(tl.int32)) + first_row.to(tl.int64) * COLUMNS
    for first in tl.static_range(0, COLUMNS, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        mask = (row >= 0) & (column < COLUMNS)
        bits = tl.load(points_ptr + (point[:, None] * COLUMNS + column), mask)
        bits = bits.to(tl.int32, bitcast=True)
        if first == 0:
            xyz = tl.where(column == 0, x[:, None], tl.where(column == 1, y[:, None], z[:, None]))
            bits = tl.where(column < tl.where(flags & TRANSFORM != 0, 3, 0), xyz, bits)
        if VECTORS is not None:
            for vector in tl.static_range(len(VECTORS)):
                for axis in tl.static_range(len(VECTORS[vector])):
                    value = rotate_component(rows_ptr, rank >= 0, matrix_ptr, VECTORS, vector, axis)
                    replace = (column == VECTORS[vector][axis]) & (flags & TRANSFORM != 0)
                    bits = tl.where(replace, value[:, None], bits)
        tl.store(result_ptr + row.to(tl.int64) * COLUMNS + column, bits, mask)
    if padded != 0:
        unused = tl.maximum(tile_row - first_row, total).to(tl.int64) * COLUMNS
        stop = (tile_row - first_row + tl.minimum(remaining, TILE_POINTS)).to(tl.int64) * COLUMNS
        while unused < stop:
            index = unused + tl.arange(0, TILE_POINTS)
            tl.store(result_ptr + index, 0x7FC00000, index < stop)
            unused += TILE_POINTS


def augment(
    clouds: list[torch.Tensor],
    pastes: list[torch.Tensor] | None,
    batch: AugmentationBatch,
    padded: bool,
    result: torch.Tensor,
    count: torch.Tensor,
    indices: torch.Tensor | None,
) -> None:
    """Each sample owns one row of `result` and `indices` per input point, and fills the first."""
    if pastes:
        clouds = list(itertools.chain(*zip(pastes, clouds, strict=True)))
    (tile_count, arguments), (row_count, columns) = partition_clouds(clouds), result.shape
    words, table_offset = write_box_table(batch.boxes, batch.specs, tile_count + row_count)
    arguments.update(
        specs_ptr=words,
        scratch_offset=table_offset + 8 * batch.boxes.shape[0],
        has_paste=int(bool(pastes)),
        matrices_ptr=batch.matrices,
    )
    rank_kept_kernel((tile_count,), 1, table_offset=table_offset, **arguments)
    write_kept_kernel(
        (tile_count,),
        4,
        result_ptr=result,
        count_ptr=count,
        indices_ptr=indices,
        seeds_ptr=batch.seeds,
        padded=int(padded),
        BLOCK=min(next_power_of_two(columns), 8),
        VECTORS=batch.vectors or None,
        **arguments,
    )
