"""Converting BEVPoolv2's ranks to a plan's tables, on the CPU.

A binary search finds each sample's range of ranks. One pass turns them into entries and checks them
against a byte map of the frustum, and a second turns the intervals into spans.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64, types, uint8, uint32, uint64

from gpu_prep.core import memory
from gpu_prep.core.specs import PlanShape
from gpu_prep.cpu.jit import kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.intrinsics import do_not_unroll, fill_bytes


def tabulate(
    ranks: list[np.ndarray], shape: PlanShape, spans: np.ndarray, entries: np.ndarray
) -> np.ndarray:
    """Fill the tables, and return flags with a bit for each violated `compat.bevdet.RULES`.

    `ranks` are those of depth, feat and the BEV, and the intervals' starts and lengths.
    """
    seen = memory.empty((shape.points,), np.uint8)
    tabulate_ranks = _get_rank_kernel(shape.height * shape.width, shape.depths)
    return np.array([tabulate_ranks(*ranks, shape.pixels, seen, spans, entries)])


@functools.cache
def _get_rank_kernel(image_pixels: int, depths: int) -> Callable[..., Any]:
    depth_bits = (depths - 1).bit_length()

    @kernel(
        *(*[make_input_type("int32")] * 5, types.int64, make_output_type("uint8")),
        *(make_output_type("int32", 3), make_output_type("int32", 2)),
        variant=(image_pixels, depths),
    )
    def tabulate_ranks(
        ranks_depth: Any,
        ranks_feat: Any,
        ranks_bev: Any,
        starts: Any,
        lengths: Any,
        pixels: int,
        seen: Any,
        spans: Any,
        entries: Any,
    ) -> int:
        samples, cells, points = len(spans), spans.shape[1], len(seen)
        sample_starts, faults = np.zeros(samples + 1, int64), 0
        for b in range(samples):
            first, end, limit = sample_starts[b], sample_starts[b], len(ranks_depth)
            while end < limit:
                middle = (end + limit) // 2
                below = ranks_depth[middle] < (b + 1) * points or b == samples - 1
                end, limit = (middle + 1, limit) if below else (end, middle)
            sample_starts[b + 1], count = end, end - first
            if count > points:
                return 2
            max_point, mismatch_bits = uint32(0), uint32(0)
            for i in range(count):
                point = uint32(ranks_depth[uint64(first + i)] - b * points)
                layer = uint32(point // uint32(image_pixels))
                camera = uint32(layer // uint32(depths))
                pixel = uint32(point - (layer - camera) * uint32(image_pixels))
                entries[b, i] = pixel << uint32(depth_bits) | (layer - camera * uint32(depths))
                max_point = max(max_point, point)
                mismatch_bits |= uint32(ranks_feat[uint64(first + i)] - b * pixels) ^ pixel
            if max_point >= points:
                return 2
            fill_bytes(entries, b * points + count, points - count, 0)
            fill_bytes(seen, 0, points, 0)
            for i in range(first, end):
                do_not_unroll()
                seen[uint64(ranks_depth[uint64(i)] - b * points)] = uint8(1)
            distinct_count = uint32(0)
            for i in range(points):
                distinct_count = uint32(distinct_count + seen[i])
            faults |= 2 * (distinct_count != count) | 8 * (mismatch_bits != 0)

        fill_bytes(spans, 0, spans.size, 0)
        for j in range(len(starts)):
            start, end = int64(starts[j]), int64(starts[j]) + lengths[j]
            if not 0 <= start < end <= len(ranks_bev):
                return faults | 1
            b, cell = divmod(uint32(ranks_bev[uint64(start)]), uint32(cells))
            if (
                b >= samples
                or spans[b, cell, 1]
                or start < sample_starts[b]
                or end > sample_starts[b + 1]
            ):
                faults |= 4
            else:
                spans[b, cell, 0] = start - sample_starts[b]
                spans[b, cell, 1] = end - sample_starts[b]
        return faults

    return tabulate_ranks
