"""Convert BEVPoolv2's ranks to a plan's tables, and validate them, in two passes of one kernel.

A thread takes one rank and one interval. In the first pass it writes the tables, and its own index
to its point and its cell. In the second it reads that index back. Two threads write one address
only if the ranks repeat, which the second pass then reports.
"""

import torch
import triton.language as tl

from gpu_prep.core.specs import PlanShape
from gpu_prep.triton_kernels.launch import cdiv, kernel

BLOCK = tl.constexpr(512)


@kernel("depth_ptr", "feat_ptr", "bev_ptr", "starts_ptr", "lengths_ptr")
def tabulate_ranks_kernel(
    spans_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    faults_ptr: tl.tensor,
    writers_ptr: tl.tensor,
    depth_ptr: tl.tensor,
    feat_ptr: tl.tensor,
    bev_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    firsts_ptr: tl.tensor,  # each sample's first rank, and the end of the last
    sizes: tl.tuple,
    is_second_pass: tl.tensor,
    IMAGE: tl.constexpr,
    DEPTHS: tl.constexpr,
    DEPTH_BITS: tl.constexpr,
) -> None:
    samples, points, cells, ranks, intervals = sizes
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    point = tl.load(depth_ptr + index, index < ranks, other=-1)
    is_valid_point = (point >= 0) & (point < samples * points)
    sample = tl.where(is_valid_point, point, 0) // points
    entry_index, end = index - tl.load(firsts_ptr + sample), tl.load(firsts_ptr + sample + 1)
    is_valid_point &= (entry_index >= 0) & (entry_index < points) & (index < end)
    layer = point // IMAGE
    pixel = layer // DEPTHS * IMAGE + point % IMAGE

    start = tl.load(starts_ptr + index, index < intervals, other=-1)
    length = tl.load(lengths_ptr + index, index < intervals, other=0)
    is_valid_interval = (start >= 0) & (length > 0) & (length <= ranks - start)
    cell = tl.load(bev_ptr + start, is_valid_interval, other=-1)
    is_valid_cell = (cell >= 0) & (cell < samples * cells)
    first_ptr = firsts_ptr + tl.where(is_valid_cell, cell, 0) // cells
    begin = start - tl.load(first_ptr)
    is_valid_cell &= (
        (begin >= 0) & (begin + length <= points) & (start + length <= tl.load(first_ptr + 1))
    )

    cell_writer_ptr = writers_ptr + samples * points + cell
    if is_second_pass == 0:
        entry = (pixel - sample * (points // DEPTHS)) << DEPTH_BITS | layer % DEPTHS
        tl.store(entries_ptr + sample * points + entry_index, entry, is_valid_point)
        tl.store(writers_ptr + point, index, is_valid_point)
        span = ((begin + length).to(tl.int64) << 32) + begin
        tl.store(spans_ptr.to(tl.pointer_type(tl.int64)) + cell, span, is_valid_cell)
        tl.store(cell_writer_ptr, index, is_valid_cell)
    else:
        repeated = (index < ranks) & (
            tl.load(writers_ptr + point, is_valid_point, other=-1) != index
        )
        shared = is_valid_interval & (tl.load(cell_writer_ptr, is_valid_cell, other=-1) != index)
        is_mismatched = is_valid_point & (
            tl.load(feat_ptr + index, is_valid_point, other=0) != pixel
        )
        rule = tl.where(repeated, 2, tl.where(shared, 4, tl.where(is_mismatched, 8, 16)))
        rule = tl.where((index < intervals) & (is_valid_interval == 0), 1, rule)
        tl.store(faults_ptr + tl.program_id(0), tl.min(rule, 0) & 15)


def tabulate(
    ranks: list[torch.Tensor], shape: PlanShape, spans: torch.Tensor, entries: torch.Tensor
) -> torch.Tensor:
    """Fill the tables, and return words with a bit for each of `compat.bevdet.RULES` broken.

    `ranks` are those of depth, feat and the BEV, and the intervals' starts and lengths.
    """
    samples, (ranks_depth, ranks_feat, ranks_bev, starts, lengths) = spans.shape[0], ranks
    limits = torch.arange(
        0, entries.numel() + 1, shape.points, dtype=torch.int32, device=spans.device
    )
    faults = spans.new_empty(cdiv(max(len(ranks_depth), len(starts)), BLOCK.value))
    arguments = {
        "spans_ptr": spans.zero_(),
        "entries_ptr": entries.zero_(),
        "faults_ptr": faults,
        "writers_ptr": spans.new_empty(samples * (shape.points + shape.cells)),
        "depth_ptr": ranks_depth,
        "feat_ptr": ranks_feat,
        "bev_ptr": ranks_bev,
        "starts_ptr": starts,
        "lengths_ptr": lengths,
        "firsts_ptr": torch.searchsorted(ranks_depth, limits, out_int32=True),
        "sizes": (samples, shape.points, shape.cells, len(ranks_depth), len(starts)),
        "IMAGE": shape.height * shape.width,
        "DEPTHS": shape.depths,
        "DEPTH_BITS": shape.depth_bits,
    }
    for is_second_pass in (0, 1):
        tabulate_ranks_kernel((len(faults),), 4, is_second_pass=is_second_pass, **arguments)
    return faults
