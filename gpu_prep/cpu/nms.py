"""Greedy non-maximum suppression on the CPU.

Candidates are sorted by an int64 key of score and index. Each is compared only with the kept boxes
near it: a kept box is linked into the cells of a hashed uniform grid that its bounding circle
touches. A box that spans too many cells is linked into one list that every candidate searches.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import float32, float64, int64, types, uint64

from gpu_prep.core.overlap_specs import INVALID_COUNT, RADIUS_TERMS, NmsSpec
from gpu_prep.core.threads import run_tasks
from gpu_prep.cpu.box_geometry import (
    GEOMETRY_VARIANT,
    compute_overlap,
    compute_radius,
    is_distant,
    is_valid_box,
    load_box,
    read_box,
    write_box,
)
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type

MAX_CELLS = 9  # that one box is linked into
RADIUS_SAMPLES = 64  # the cell size is estimated from this many candidates
MIN_PARALLEL_CANDIDATES = 2**11
_NO_LABELS = np.empty(0, np.int64)


def suppress_boxes(
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray | None,
    starts: Sequence[int],
    spec: NmsSpec,
    output_starts: Sequence[int],
    indices: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Fill each sample's range of `indices` with its kept rows and then -1, and fill `counts`.

    Sample b has rows `starts[b]:starts[b + 1]` of the inputs, whose leading axes are flattened.
    """
    boxes, scores = boxes.reshape(-1, boxes.shape[-1]), scores.reshape(-1)
    labels = _NO_LABELS if labels is None else labels.reshape(-1).astype(np.int64, copy=False)
    indices, counts = indices.reshape(-1), counts.reshape(-1)

    def suppress_sample(sample: int) -> None:
        rows = slice(starts[sample], starts[sample + 1])
        output = indices[output_starts[sample] : output_starts[sample + 1]]
        counts[sample] = count = _suppress(boxes[rows], scores[rows], labels[rows], spec, output)
        output[max(count, 0) :] = -1

    run_tasks(suppress_sample, len(counts), parallel=len(scores) >= MIN_PARALLEL_CANDIDATES)


def _suppress(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, spec: NmsSpec, output: np.ndarray
) -> int:
    keys = np.empty(len(scores), np.int64)
    key_count = _compile_key_kernel()(boxes, scores, spec.min_score, keys)
    if key_count < 0:
        return INVALID_COUNT
    keys = keys[:key_count]
    if key_count > spec.max_candidates:
        keys.partition(spec.max_candidates)
        keys = keys[: spec.max_candidates]
    keys.sort()
    capacity = min(len(keys), len(output))
    # Only the rows of kept boxes are touched, so most of these pages are never mapped.
    table, circles = np.empty((capacity, 8)), np.empty((capacity, 3), np.float32)
    links = np.empty((capacity * MAX_CELLS, 2), np.int32)
    heads = np.empty((4 << capacity.bit_length()) + 1, np.int32)
    heads.fill(-1)
    flags = spec.metric == "3d", spec.metric in ("bev", "3d"), spec.metric == "center-distance"
    return _compile_suppression_kernel()(
        boxes, labels, keys, spec.threshold, *flags, table, circles, heads, links, output
    )


@functools.cache
def _compile_key_kernel() -> Callable[..., Any]:
    inputs = make_input_type("float32", 2), make_input_type("float32"), types.float32

    @kernel(*inputs, make_output_type("int64"), variant=GEOMETRY_VARIANT)
    def fill_keys(boxes: Any, scores: Any, min_score: Any, keys: Any) -> int:
        """Return the number of keys, or -1 for an invalid row. A higher score has a lower key."""
        count, is_valid = 0, True
        for row in range(len(scores)):
            is_valid &= is_valid_box(boxes, row) & (scores[row] == scores[row])
            bits = int64(np.float32(scores[row] + float32(0)).view(np.int32))  # -0.0 becomes 0.0
            keys[count] = ~(bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32 | row
            count += scores[row] >= min_score
        return count if is_valid else -1

    return fill_keys


@helper
def _estimate_cell_size(boxes: Any, keys: Any) -> float:
    """Return the second largest diameter of a sample of candidates, so one outlier is ignored."""
    largest, second = 0.0, 0.0
    for index in range(0, len(keys), len(keys) // RADIUS_SAMPLES + 1):
        radius = float64(compute_radius(load_box(boxes, keys[index] & 0xFFFFFFFF, False)))
        if radius < np.inf:
            largest, second = max(largest, radius), max(second, min(largest, radius))
    return 2 * second


@helper
def _find_cell_range(centre: Any, radius: Any, cells_per_unit: float) -> Any:
    """Return the first cell and the cell count on one axis. Rounding is monotonic, so is safe."""
    low = min(max((float64(centre) - radius) * cells_per_unit, -(2.0**29)), 2.0**29) + 2.0**29
    high = min(max((float64(centre) + radius) * cells_per_unit, -(2.0**29)), 2.0**29) + 2.0**29
    return int64(low), int64(high) - int64(low) + 1


@helper
def _hash_cell(x: int, y: int, label: int, bucket_count: int) -> int:
    key = uint64(x * 0x2C1B3C6D297A2D39 + y * 0x61C8864680B583EB + label * 0x3C79AC492BA7B653)
    return int64(key >> uint64(32)) & (bucket_count - 1)


@functools.cache
def _compile_suppression_kernel() -> Callable[..., Any]:
    @kernel(
        *(make_input_type("float32", 2), make_input_type("int64"), make_input_type("int64")),
        *(types.float32, types.boolean, types.boolean, types.boolean),
        *(make_output_type("float64", 2), make_output_type("float32", 2)),
        *(make_output_type("int32"), make_output_type("int32", 2), make_output_type("int64")),
        variant=GEOMETRY_VARIANT,
    )
    def suppress_sorted(
        boxes: Any,
        labels: Any,
        keys: Any,
        threshold: Any,
        is_3d: bool,
        rotated: bool,
        by_distance: bool,
        table: Any,
        circles: Any,
        heads: Any,
        links: Any,
        output: Any,
    ) -> int:
        """A link holds a kept box's index and the next link. The last head lists large boxes."""
        distance_radius = threshold * float32(RADIUS_TERMS[0]) + float32(RADIUS_TERMS[2])
        cell_size = 4.0 * distance_radius if by_distance else _estimate_cell_size(boxes, keys)
        cells_per_unit = 1 / max(cell_size, 1e-4)
        count, link_count, bucket_count, has_labels = 0, 0, len(heads) - 1, len(labels) > 0
        buckets = np.empty(MAX_CELLS + 1, np.int64)
        for key in keys:
            if count == len(output):
                break
            row = key & 0xFFFFFFFF
            box, label = load_box(boxes, row, rotated), labels[row] if has_labels else 0
            radius = distance_radius if by_distance else compute_radius(box)
            cell_count, is_large = 0, False
            if radius > 0:
                first_x, x_count = _find_cell_range(box[0], radius, cells_per_unit)
                first_y, y_count = _find_cell_range(box[1], radius, cells_per_unit)
                is_large = x_count * y_count > MAX_CELLS
                for x in range(first_x, first_x + (0 if is_large else x_count)):
                    for y in range(first_y, first_y + y_count):
                        buckets[cell_count] = _hash_cell(x, y, label, bucket_count)
                        cell_count += 1
            buckets[cell_count] = bucket_count
            # A large candidate searches every link, and any other the lists of its buckets.
            conflicts, list_index = False, 0
            link = link_count - 1 if is_large else heads[buckets[0]]
            while not conflicts and (link >= 0 or list_index < cell_count):
                if link < 0:
                    list_index += 1
                    link = heads[buckets[list_index]]
                    continue
                kept, link = links[link, 0], link - 1 if is_large else links[link, 1]
                dx, dy = circles[kept, 0] - box[0], circles[kept, 1] - box[1]
                if is_distant(dx, dy, circles[kept, 2] + radius):
                    continue
                if has_labels and labels[output[kept]] != label:
                    continue
                if by_distance:
                    exact_dx, exact_dy = table[kept, 0] - box[0], table[kept, 1] - box[1]
                    limit = float64(threshold) * float64(threshold)
                    conflicts = exact_dx * exact_dx + exact_dy * exact_dy <= limit
                else:
                    conflicts = compute_overlap(read_box(table, kept), box, is_3d, True) > threshold
            if not conflicts:
                write_box(table, count, box)
                circles[count, 0], circles[count, 1], circles[count, 2] = box[0], box[1], radius
                for index in range(1 if is_large else cell_count):
                    links[link_count, 0], links[link_count, 1] = count, heads[buckets[index]]
                    heads[buckets[index]] = link_count
                    link_count += 1
                output[count] = row
                count += 1
        return count

    return suppress_sorted
