"""Greedy non-maximum suppression in four launches, with no atomics and no synchronization.

1. Sort: a thread block sorts a chunk of 1,024 int64 keys, each a score and a row index.
2. Rank: a key's rank is the sum of its lower bounds in every chunk, found by binary search. The
   candidate is written to a structure-of-arrays table at that rank.
3. Conflicts: a warp compares 32 candidates with 64 earlier ones, as in `box_geometry.py`, and
   writes their bits of a triangular conflict matrix, stored as int32 [row // 32, column].
4. Select: one thread block per sample takes the candidates in groups of GROUP_SIZE. It drops
   those that conflict with a kept box of an earlier group. Within the group it iterates
   `keep[j] = no kept i < j conflicts with j` to its only fixed point, which is the greedy result.

The matrix covers one stage of STAGE_SIZE candidates, so memory is linear. Each further stage
repeats launches 3 and 4, with extra warps that compare it with the boxes kept so far.

A sample's int32 workspace holds the table's planes, the keys, the kept bits and the matrix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gpu_prep.core.overlap_specs import INVALID_COUNT, RADIUS_TERMS, NmsSpec
from gpu_prep.triton_kernels import bitonic
from gpu_prep.triton_kernels.box_geometry import (
    WARP_SIZE,
    compute_overlap,
    compute_radius,
    find_distant_pairs,
    find_lowest_bit,
    has_bits,
    load_box,
    pack_near_rows,
)
from gpu_prep.triton_kernels.launch import cdiv, kernel

STAGE_SIZE = 4096
GROUP_SIZE = 512
CHUNK_BITS = 10
SORT_WARPS, SELECT_WARPS = 8, 8
SELECT_REGISTERS = 255  # one thread block runs alone, and ptxas would spill for occupancy
MAX_SAMPLES = 16  # per launch; their row ranges are kernel arguments, which a CUDA graph keeps

TILE_ROWS = tl.constexpr(64)
KEPT_PARTS = tl.constexpr(16)  # warps that share the boxes kept by earlier stages, per 32 columns
RANK_KEYS, RANK_CHUNKS = tl.constexpr(32), tl.constexpr(16)  # the tile of binary searches

# The table's planes, in units of its capacity. Planes 0 to 5 are x, y, z and the sizes.
RADIUS, ROW, KEPT_RANK = tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)
COS, SIN, LABEL = tl.constexpr(9), tl.constexpr(11), tl.constexpr(13)  # of 64-bit elements
PLANE_COUNT = 15

# Values of the ROW plane for entries that are not candidates, and their keys' upper halves.
NO_ROW, INVALID_ROW = tl.constexpr(-1), tl.constexpr(-2)
LAST_KEY, INVALID_KEY = tl.constexpr(2**31 - 1), tl.constexpr(1 - 2**31)

_INVALID_COUNT = tl.constexpr(INVALID_COUNT)
_RADIUS_FACTOR, _MIN_RADIUS = tl.constexpr(RADIUS_TERMS[0]), tl.constexpr(RADIUS_TERMS[2])


class WorkspaceLayout(NamedTuple):
    """Sizes, and offsets in int32 elements, of one sample's workspace."""

    capacity: int
    keys: int
    kept_bits: int
    matrix: int
    size: int


@triton.jit
def _get_range(starts: tl.tuple, sample: tl.tensor) -> tuple:
    """Return `starts[sample]` and the length of that sample's range."""
    start, end = starts[0], starts[1]
    for other in tl.static_range(1, len(starts) - 1):
        start = tl.where(sample == other, starts[other], start)
        end = tl.where(sample == other, starts[other + 1], end)
    return start, end - start


@triton.jit
def _get_plane(
    table_ptr: tl.tensor, layout: WorkspaceLayout, PLANE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    return (table_ptr + layout.capacity * PLANE).to(tl.pointer_type(DTYPE))


@triton.jit
def _load_candidate(table_ptr: tl.tensor, layout: WorkspaceLayout, rank: tl.tensor) -> tuple:
    return (
        tl.load(_get_plane(table_ptr, layout, 0, tl.float32) + rank),
        tl.load(_get_plane(table_ptr, layout, 1, tl.float32) + rank),
        tl.load(_get_plane(table_ptr, layout, 2, tl.float32) + rank),
        tl.load(_get_plane(table_ptr, layout, 3, tl.float32) + rank),
        tl.load(_get_plane(table_ptr, layout, 4, tl.float32) + rank),
        tl.load(_get_plane(table_ptr, layout, 5, tl.float32) + rank),
        tl.load(_get_plane(table_ptr, layout, COS, tl.float64) + rank),
        tl.load(_get_plane(table_ptr, layout, SIN, tl.float64) + rank),
    )


@triton.jit
def _load_circle(table_ptr: tl.tensor, layout: WorkspaceLayout, rank: tl.tensor) -> tuple:
    box = _load_candidate(table_ptr, layout, rank)
    return box[0], box[1], tl.load(_get_plane(table_ptr, layout, RADIUS, tl.float32) + rank)


@kernel("boxes_ptr", "scores_ptr")
def sort_candidates_kernel(
    boxes_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    box_stride: tl.tensor,
    min_score: tl.tensor,
    starts: tl.tuple,
    layout: WorkspaceLayout,
    BITS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A higher score has a lower key. Invalid rows sort first, and excluded rows last."""
    start, size = _get_range(starts, tl.program_id(1))
    rows = (tl.program_id(0) << BITS) + tl.arange(0, 1 << BITS)
    scores = tl.load(scores_ptr + start + rows, rows < size, other=0.0)
    x = load_box(boxes_ptr + (start + rows).to(tl.int64) * box_stride, rows < size)[0]
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    order = -1 - (bits ^ ((bits >> 31) & 0x7FFFFFFF))
    is_included = (rows < size) & (scores >= tl.full([1], min_score, tl.float32))
    order = tl.where(is_included, order, LAST_KEY)
    order = tl.where((x == x) & (scores == scores), order, INVALID_KEY)
    keys = bitonic.sort((order.to(tl.int64) << 32) | rows.to(tl.int64), BITS, THREADS)
    workspace_ptr += tl.program_id(1).to(tl.int64) * layout.size
    tl.store((workspace_ptr + layout.keys).to(tl.pointer_type(tl.int64)) + rows, keys)


@kernel("boxes_ptr", "labels_ptr", "workspace_ptr")
def rank_candidates_kernel(
    boxes_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    box_stride: tl.tensor,
    chunk_count: tl.tensor,
    max_candidates: tl.tensor,
    threshold: tl.tensor,
    starts: tl.tuple,
    layout: WorkspaceLayout,
    BITS: tl.constexpr,
    METRIC: tl.constexpr,
) -> None:
    table_ptr = workspace_ptr + tl.program_id(1).to(tl.int64) * layout.size
    keys_ptr = (table_ptr + layout.keys).to(tl.pointer_type(tl.int64))
    keys = tl.load(keys_ptr + tl.program_id(0) * RANK_KEYS + tl.arange(0, RANK_KEYS))
    searches = tl.arange(0, RANK_CHUNKS * RANK_KEYS)
    search_keys = tl.load(keys_ptr + tl.program_id(0) * RANK_KEYS + searches % RANK_KEYS)
    rank, first_chunk = tl.zeros([RANK_KEYS], tl.int32), 0
    while first_chunk < chunk_count:
        chunks = first_chunk + searches // RANK_KEYS
        chunk_ptr = keys_ptr + (tl.minimum(chunks, chunk_count - 1) << BITS)
        bound = tl.zeros_like(searches)
        for step in tl.static_range(BITS + 1):
            probe = ((1 << BITS) - 1) >> (step + 1)
            bound += tl.where(tl.load(chunk_ptr + bound + probe) < search_keys, probe + 1, 0)
        bound = tl.where(chunks < chunk_count, bound, 0)
        rank += tl.sum(tl.reshape(bound, [RANK_CHUNKS, RANK_KEYS]), 0)
        is_needed = tl.min(rank, 0) < layout.capacity
        first_chunk = tl.where(is_needed, first_chunk + RANK_CHUNKS, chunk_count)
    order, rows, mask = (keys >> 32).to(tl.int32), keys.to(tl.int32), rank < layout.capacity
    is_candidate = (order != LAST_KEY) & (order != INVALID_KEY) & (rank < max_candidates)
    input_rows = (_get_range(starts, tl.program_id(1))[0] + rows).to(tl.int64)
    box = load_box(boxes_ptr + input_rows * box_stride, is_candidate)
    cos, sin, radius = box[6], box[7], compute_radius(box)
    if METRIC == "axis-aligned":
        cos, sin = tl.full([RANK_KEYS], 1.0, tl.float64), tl.zeros([RANK_KEYS], tl.float64)
    if METRIC == "center-distance":
        radius = tl.full([RANK_KEYS], threshold, tl.float32) * _RADIUS_FACTOR + _MIN_RADIUS
    radius = tl.where(is_candidate, radius, -float("inf"))
    rows = tl.where(is_candidate, rows, tl.where(order == INVALID_KEY, INVALID_ROW, NO_ROW))
    for plane in tl.static_range(6):
        tl.store(_get_plane(table_ptr, layout, plane, tl.float32) + rank, box[plane], mask)
    tl.store(_get_plane(table_ptr, layout, RADIUS, tl.float32) + rank, radius, mask)
    tl.store(_get_plane(table_ptr, layout, ROW, tl.int32) + rank, rows, mask)
    tl.store(_get_plane(table_ptr, layout, COS, tl.float64) + rank, cos, mask)
    tl.store(_get_plane(table_ptr, layout, SIN, tl.float64) + rank, sin, mask)
    if labels_ptr is not None:
        labels = tl.load(labels_ptr + input_rows, is_candidate, other=0).to(tl.int64)
        tl.store(_get_plane(table_ptr, layout, LABEL, tl.int64) + rank, labels, mask)


@triton.jit
def _test_conflict(
    a: tl.tuple, b: tl.tuple, threshold: tl.tensor, METRIC: tl.constexpr
) -> tl.tensor:
    limit = tl.full([WARP_SIZE], threshold, tl.float32)
    if METRIC == "center-distance":
        dx = a[0].to(tl.float64) - b[0].to(tl.float64)
        dy = a[1].to(tl.float64) - b[1].to(tl.float64)
        conflicts = dx * dx + dy * dy <= limit.to(tl.float64) * limit.to(tl.float64)
    else:
        conflicts = compute_overlap(a, b, METRIC == "3d", True) > limit
    return conflicts


@kernel("workspace_ptr", "counts_ptr")
def find_conflicts_kernel(
    workspace_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    stage_start: tl.tensor,
    first_sample: tl.tensor,
    threshold: tl.tensor,
    output_starts: tl.tuple,
    layout: WorkspaceLayout,
    STAGE: tl.constexpr,
    METRIC: tl.constexpr,
    HAS_LABELS: tl.constexpr,
) -> None:
    """The grid is (column tiles, row tiles and then KEPT_PARTS in a later stage, samples)."""
    table_ptr = workspace_ptr + tl.program_id(2).to(tl.int64) * layout.size
    first_column = stage_start + tl.program_id(0) * WARP_SIZE
    part = tl.program_id(1) - STAGE // TILE_ROWS
    first_row = tl.where(part >= 0, part * TILE_ROWS, stage_start + tl.program_id(1) * TILE_ROWS)
    if (part < 0) & (first_row >= first_column + WARP_SIZE):
        return
    count = tl.load(counts_ptr + first_sample + tl.program_id(2), stage_start > 0, other=0)
    has_candidates = tl.load(_get_plane(table_ptr, layout, ROW, tl.int32) + first_column) >= 0
    if has_candidates & (count >= 0) & (count < _get_range(output_starts, tl.program_id(2))[1]):
        # A row is a rank in this stage, or an index into the list of kept ranks.
        end_row = tl.where(part >= 0, count, first_row + TILE_ROWS)
        kept_end = tl.where(part >= 0, count, 0)
        columns = first_column + tl.arange(0, WARP_SIZE)
        box = _load_candidate(table_ptr, layout, columns)
        circle = _load_circle(table_ptr, layout, columns)
        conflicts = tl.zeros([WARP_SIZE], tl.int64)
        kept_ptr = _get_plane(table_ptr, layout, KEPT_RANK, tl.int32)
        labels_ptr = _get_plane(table_ptr, layout, LABEL, tl.int64)
        while first_row < end_row:
            rows = first_row + tl.arange(0, TILE_ROWS)
            ranks = tl.load(kept_ptr + rows, rows < kept_end, other=rows)
            distant = find_distant_pairs(_load_circle(table_ptr, layout, ranks), circle)
            if HAS_LABELS:
                row_labels, labels = tl.load(labels_ptr + ranks), tl.load(labels_ptr + columns)
                distant |= row_labels[:, None] != labels[None, :]
            near = pack_near_rows(distant, tl.minimum(columns, end_row) - first_row)
            while has_bits(near):
                bit, index = find_lowest_bit(near)
                row = first_row + index
                rank = tl.load(kept_ptr + row, row < kept_end, other=row)
                other = _load_candidate(table_ptr, layout, rank)
                conflicts |= tl.where(_test_conflict(other, box, threshold, METRIC), bit, 0)
                near ^= bit
            first_row += KEPT_PARTS * TILE_ROWS
        words_ptr = table_ptr + layout.matrix + 2 * tl.program_id(1) * STAGE
        words_ptr += columns - stage_start
        tl.store(words_ptr, conflicts.to(tl.int32))
        tl.store(words_ptr + STAGE, (conflicts >> 32).to(tl.int32))


@triton.jit
def _pack_flags(flags: tl.tensor) -> tl.tensor:
    words = tl.reshape(flags.to(tl.int32), [flags.shape[0] // WARP_SIZE, WARP_SIZE])
    return tl.sum(words << tl.arange(0, WARP_SIZE)[None, :], 1)


@kernel("indices_ptr", "counts_ptr")
def select_candidates_kernel(
    workspace_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    stage_start: tl.tensor,
    first_sample: tl.tensor,
    output_starts: tl.tuple,
    layout: WorkspaceLayout,
    STAGE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    table_ptr = workspace_ptr + tl.multiple_of(tl.program_id(0).to(tl.int64) * layout.size, 32)
    rows_ptr = _get_plane(table_ptr, layout, ROW, tl.int32)
    kept_ptr = _get_plane(table_ptr, layout, KEPT_RANK, tl.int32)
    bits_ptr = table_ptr + layout.kept_bits
    output_start, max_output = _get_range(output_starts, tl.program_id(0))
    indices_ptr += output_start
    counts_ptr += first_sample + tl.program_id(0)
    count = tl.load(counts_ptr, stage_start > 0, other=0)
    count = tl.where(tl.load(rows_ptr) == INVALID_ROW, _INVALID_COUNT, count)
    end = tl.minimum(STAGE, layout.capacity - stage_start)
    first = tl.where(count < 0, end, 0)
    while (first < end) & (count < max_output):
        columns = first + tl.arange(0, GROUP)
        rows = tl.load(rows_ptr + stage_start + columns, columns < end, other=-1)
        has_next = tl.load(rows_ptr + stage_start + first + GROUP, first + GROUP < end, other=-1)
        # All tensors are 1-D, and the kept bits pass through global memory. With a 2-D tile the
        # compiler assigns words to warps, and every reduction then crosses shared memory.
        matrix_ptr = table_ptr + tl.multiple_of(layout.matrix + first, 32) + tl.arange(0, GROUP)
        group_word, diagonal = first // WARP_SIZE, ()
        for word in tl.static_range(GROUP // WARP_SIZE):
            is_written = tl.arange(0, GROUP) >= word * WARP_SIZE
            diagonal += (tl.load(matrix_ptr + (group_word + word) * STAGE, is_written, other=0),)
        conflicts, first_word = tl.zeros([GROUP], tl.int32), 0
        if stage_start > 0:
            for part in tl.static_range(2 * KEPT_PARTS):
                conflicts |= tl.load(matrix_ptr + (STAGE // WARP_SIZE + part) * STAGE)
        while first_word < group_word:
            words_ptr = matrix_ptr + first_word * STAGE
            for word in tl.static_range(GROUP // WARP_SIZE):
                kept = tl.full([GROUP], tl.load(bits_ptr + first_word + word), tl.int32)
                conflicts |= tl.load(words_ptr + word * STAGE, kept != 0, other=0) & kept
            first_word += GROUP // WARP_SIZE
        is_eligible = (rows >= 0) & (conflicts == 0)
        keep, has_changed = is_eligible, tl.full([], True, tl.int1)
        while has_changed:
            tl.store(bits_ptr + group_word + tl.arange(0, GROUP // WARP_SIZE), _pack_flags(keep))
            tl.debug_barrier()
            blockers = tl.zeros([GROUP], tl.int32)
            for word in tl.static_range(GROUP // WARP_SIZE):
                blockers |= diagonal[word] & tl.load(bits_ptr + group_word + word)
            new_keep = is_eligible & (blockers == 0)
            has_changed, keep = has_bits(new_keep ^ keep), new_keep
            tl.debug_barrier()
        positions = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(indices_ptr + positions, rows.to(tl.int64), keep & (positions < max_output))
        tl.store(kept_ptr + positions, stage_start + columns, keep)
        count = tl.minimum(count + tl.sum(keep.to(tl.int32), 0), max_output)
        first = tl.where(has_next >= 0, first + GROUP, end)
    tl.debug_barrier()  # every warp has loaded the previous stage's count
    tl.store(counts_ptr, count)
    position = tl.where(stage_start + end == layout.capacity, tl.maximum(count, 0), max_output)
    while position < max_output:
        padding = position + tl.arange(0, GROUP)
        tl.store(indices_ptr + padding, -1, padding < max_output)
        position += GROUP


def suppress_boxes(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    labels: torch.Tensor | None,
    starts: Sequence[int],
    spec: NmsSpec,
    output_starts: Sequence[int],
    indices: torch.Tensor,
    counts: torch.Tensor,
) -> None:
    """Fill each sample's range of `indices` with its kept rows and then -1, and fill `counts`.

    Sample b has rows `starts[b]:starts[b + 1]` of the inputs, whose leading axes are flattened.
    """
    for first in range(0, len(starts) - 1, MAX_SAMPLES):
        group = slice(first, first + MAX_SAMPLES + 1)
        ranges = starts[group], output_starts[group]
        _suppress_samples(boxes, scores, labels, spec, first, *ranges, indices, counts)


def _plan_workspace(chunk_count: int, candidate_count: int) -> WorkspaceLayout:
    capacity = (cdiv(candidate_count, TILE_ROWS.value) or 1) * TILE_ROWS.value
    keys = PLANE_COUNT * capacity
    kept_bits = keys + (2 * chunk_count << CHUNK_BITS)
    matrix = kept_bits + STAGE_SIZE // WARP_SIZE.value
    word_count = cdiv(min(capacity, STAGE_SIZE), GROUP_SIZE) * GROUP_SIZE // WARP_SIZE.value
    word_count += 2 * KEPT_PARTS.value if capacity > STAGE_SIZE else 0
    return WorkspaceLayout(capacity, keys, kept_bits, matrix, matrix + word_count * STAGE_SIZE)


def _suppress_samples(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    labels: torch.Tensor | None,
    spec: NmsSpec,
    first_sample: int,
    starts: Sequence[int],
    output_starts: Sequence[int],
    indices: torch.Tensor,
    counts: torch.Tensor,
) -> None:
    sample_count, box_stride = len(starts) - 1, boxes.shape[-1]
    max_size = max([starts[sample + 1] - starts[sample] for sample in range(sample_count)])
    chunk_count, max_candidates = cdiv(max_size, 1 << CHUNK_BITS) or 1, spec.max_candidates
    layout = _plan_workspace(chunk_count, min(max_size, max_candidates))
    workspace = counts.new_empty(sample_count * layout.size)
    padding = (0,) * (MAX_SAMPLES - sample_count)
    starts, output_starts = (*starts, *padding), (*output_starts, *padding)
    sort_candidates_kernel(
        (chunk_count, sample_count),
        SORT_WARPS,
        boxes_ptr=boxes,
        scores_ptr=scores,
        workspace_ptr=workspace,
        box_stride=box_stride,
        min_score=spec.min_score,
        starts=starts,
        layout=layout,
        BITS=CHUNK_BITS,
        THREADS=32 * SORT_WARPS,
    )
    # With one chunk a key's rank is its index, so keys past the capacity need no thread block.
    key_count = layout.capacity if chunk_count == 1 else chunk_count << CHUNK_BITS
    rank_candidates_kernel(
        (key_count // RANK_KEYS.value, sample_count),
        4,
        boxes_ptr=boxes,
        labels_ptr=labels,
        workspace_ptr=workspace,
        box_stride=box_stride,
        chunk_count=chunk_count,
        max_candidates=min(max_candidates, layout.capacity),
        threshold=spec.threshold,
        starts=starts,
        layout=layout,
        BITS=CHUNK_BITS,
        METRIC=spec.metric,
    )
    for stage_start in range(0, layout.capacity, STAGE_SIZE):
        column_count = min(STAGE_SIZE, layout.capacity - stage_start)
        part_count = (STAGE_SIZE if stage_start else column_count) // TILE_ROWS.value
        part_count += KEPT_PARTS.value if stage_start else 0
        find_conflicts_kernel(
            (column_count // WARP_SIZE.value, part_count, sample_count),
            1,
            workspace_ptr=workspace,
            counts_ptr=counts,
            stage_start=stage_start,
            first_sample=first_sample,
            threshold=spec.threshold,
            output_starts=output_starts,
            layout=layout,
            STAGE=STAGE_SIZE,
            METRIC=spec.metric,
            HAS_LABELS=labels is not None,
        )
        select_candidates_kernel(
            (sample_count,),
            SELECT_WARPS,
            SELECT_REGISTERS,
            workspace_ptr=workspace,
            indices_ptr=indices,
            counts_ptr=counts,
            stage_start=stage_start,
            first_sample=first_sample,
            output_starts=output_starts,
            layout=layout,
            STAGE=STAGE_SIZE,
            GROUP=GROUP_SIZE,
        )
