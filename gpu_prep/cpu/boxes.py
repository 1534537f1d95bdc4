"""Boxes on the CPU: the point-in-box test, and transforming boxes.

A periodic grid over x and y has, for each cell, a linked list of the boxes that overlap it, in
ascending order. The grid wraps around, so a distant box does not enlarge the cells. A block of
points is tested in rounds: each point tests its next candidate, and leaves the active list at a
hit or at the end of its list. No branch depends on the data, and the time for a point depends on
the boxes near it and not on their total number.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, float64, int32, int64, types, uint32, uint64
from numba.extending import intrinsic

from gpu_prep.core.sample_specs import AugmentationSpec
from gpu_prep.core.threads import run_tasks
from gpu_prep.cpu.jit import helper, kernel, make_input_type, make_output_type
from gpu_prep.cpu.simd.compaction import compact
from gpu_prep.cpu.simd.intrinsics import (
    allocate_local_array,
    call_llvm,
    cgutils,
    do_not_unroll,
    fill_bytes,
    load_vector,
    shuffle,
)
from gpu_prep.cpu.trigonometry import SERIES_VARIANT, compute_atan2, compute_cos_sin
from gpu_prep.cpu.xyz import (
    BLOCK,
    PADDED_BLOCK,
    PARALLEL_POINTS,
    XYZ_BLOCK,
    canonicalize_nan,
    load_block,
    load_matrix,
    transform_point,
)

MAX_GRID_SIDE = 512  # cells
MAX_CELL = 2.0**22  # cell coordinates saturate here
END_OF_LIST = 2**32 - 1
# A box's row of the table is four vectors: (x, y, z, z), (cos, cos, 1, 1), (sin, -sin, 0, 0), and
# the largest distances from the centre that are inside.
ROW_LENGTH = 16


def find_boxes(
    clouds: list[np.ndarray],
    boxes: np.ndarray,
    specs: Sequence[AugmentationSpec],
    indices: np.ndarray,
) -> None:
    """Fill `indices` with each point's first box, for the concatenated clouds."""
    starts = [0, *itertools.accumulate(map(len, clouds))]
    run_tasks(
        lambda b: classify_points(clouds[b], boxes, specs[b], indices[starts[b] : starts[b + 1]]),
        len(clouds),
        parallel=len(indices) > PARALLEL_POINTS,
    )


def classify_points(
    cloud: np.ndarray, boxes: np.ndarray, spec: AugmentationSpec, result: np.ndarray
) -> None:
    """Fill `result`: int32 [N] with each point's first box, or bool [M,N] with every test."""
    boxes = boxes[spec.first_box : spec.end_box]
    grid = _build_grid_kernel()(boxes, spec.margin, spec.z_is_bottom, len(cloud))
    all_boxes = result.ndim == 2
    flat = result.reshape(-1).view(np.uint8) if all_boxes else result
    _build_classify_kernel(cloud.shape[1], all_boxes)(cloud, *grid, flat)


def transform_boxes(
    boxes: list[np.ndarray],
    matrices: np.ndarray,
    z_is_bottom: bool,
    has_velocity: bool,
    result: np.ndarray,
) -> None:
    """Fill `result` with the samples' transformed boxes, concatenated."""
    start = 0
    for b, sample in enumerate(boxes):
        rows = result[start : start + len(sample)]
        rows[...] = sample
        _build_transform_kernel()(matrices[4 * b : 4 * b + 4], z_is_bottom, has_velocity, rows)
        start += len(sample)


@helper
def _compute_cell(value: Any, density: Any) -> Any:
    """Return the cell coordinate before wrapping. It is monotonic in `value`, and NaN is lowest."""
    cell = value * density
    cell = cell if cell > float32(-MAX_CELL) else float32(-MAX_CELL)
    return int32(np.floor(cell if cell < float32(MAX_CELL) else float32(MAX_CELL)))


@helper
def _compute_cell_range(centre: Any, radius: Any, density: Any, side: int) -> Any:
    """Return a box's first cell on one axis, and its number of cells."""
    first = _compute_cell(float32(centre - radius), density)
    return first, min(_compute_cell(float32(centre + radius), density) - first + 1, side)


@helper
def _is_zero(values: Any, row: int) -> bool:
    is_zero = True
    for column in range(values.shape[1]):
        is_zero &= values[row, column] == 0
    return is_zero


@functools.cache
def _build_grid_kernel() -> Callable[..., Any]:
    @kernel(
        make_input_type("float32", 2),
        types.float32,
        types.boolean,
        types.int64,
        variant=SERIES_VARIANT,
    )
    def build_grid(boxes: Any, margin: float, z_is_bottom: bool, point_count: int) -> Any:
        """Return the table, each cell's first node, the nodes (box, next), and cells per metre."""
        table = np.empty((len(boxes), ROW_LENGTH), np.float32)
        radii = np.empty((len(boxes), 2), np.float64)  # of the axis-aligned bounds; -1 if empty
        half, log_sum, box_count = float32(0.5), 0.0, 0
        for b in range(len(boxes)):
            cos, sin = compute_cos_sin(float64(boxes[b, 6]))
            half_x, half_y = boxes[b, 3] * half + margin, boxes[b, 4] * half + margin
            half_z = boxes[b, 5] * half
            z = boxes[b, 2] + half_z if z_is_bottom else boxes[b, 2]
            table[b, 0], table[b, 1], table[b, 2], table[b, 3] = boxes[b, 0], boxes[b, 1], z, z
            table[b, 4], table[b, 5], table[b, 6], table[b, 7] = cos, cos, 1, 1
            table[b, 8], table[b, 9], table[b, 10], table[b, 11] = sin, -sin, 0, 0
            table[b, 12] = np.nextafter(half_x, float32(0))  # the sides are open
            table[b, 13] = np.nextafter(half_y, float32(0))
            table[b, 14] = table[b, 15] = half_z
            radii[b, 0] = radii[b, 1] = -1
            if half_x > 0 and half_y > 0 and not _is_zero(boxes, b):
                extent = min(float64(half_x) + half_y, 1e39)
                slack = 1e-5 * extent + 1e-37  # far above the rounding error of the test
                radii[b, 0] = min(abs(cos) * table[b, 12] + abs(sin) * table[b, 13], 1e39) + slack
                radii[b, 1] = min(abs(sin) * table[b, 12] + abs(cos) * table[b, 13], 1e39) + slack
                log_sum, box_count = log_sum + math.log(extent), box_count + 1

        # The period is so long that few points meet a box from another period.
        period = math.exp(log_sum / max(box_count, 1)) * max(48.0, 4 * math.sqrt(box_count))
        period, side = min(max(period, 1e-9), 1e9), MAX_GRID_SIDE
        while True:  # halve the resolution until the grid costs less than the points do
            density, node_count = float32(side / period), 0
            for b in range(len(boxes)):
                if radii[b, 0] > 0:
                    width = _compute_cell_range(table[b, 0], radii[b, 0], density, side)[1]
                    height = _compute_cell_range(table[b, 1], radii[b, 1], density, side)[1]
                    node_count += width * height
            if side == 1 or 4 * node_count + side * side // 2 <= point_count // 2 + 32 * box_count:
                break
            side //= 2

        heads, nodes = np.empty((side, side), np.uint32), np.empty((node_count, 2), np.uint32)
        fill_bytes(heads, 0, heads.size, -1)
        node, cell_size = 0, 1 / float64(density)
        for b in range(len(boxes) - 1, -1, -1):
            if radii[b, 0] < 0:
                continue
            x, y, cos, sin = table[b, 0], table[b, 1], table[b, 4], table[b, 8]
            first_x, width = _compute_cell_range(x, radii[b, 0], density, side)
            first_y, height = _compute_cell_range(y, radii[b, 1], density, side)
            # Skip the cells that are apart along the box's axes, unless cells wrap or saturate.
            reach = max(abs(x) + radii[b, 0], abs(y) + radii[b, 1]) + cell_size
            padding = 0.5 * cell_size * (abs(cos) + abs(sin)) + 1e-5 * reach
            if max(width, height) == side or reach * density > MAX_CELL / 2:
                padding = np.inf
            for row in range(first_y, first_y + height):
                dy = (row + 0.5) * cell_size - y
                for column in range(first_x, first_x + width):
                    dx = (column + 0.5) * cell_size - x
                    overlaps = abs(dx * cos + dy * sin) <= table[b, 12] + padding
                    overlaps &= abs(dy * cos - dx * sin) <= table[b, 13] + padding
                    cell = uint64(row & (side - 1)), uint64(column & (side - 1))
                    nodes[uint64(node), 0], nodes[uint64(node), 1] = b, heads[cell]
                    heads[cell] = node if overlaps else heads[cell]
                    node += overlaps
        return table, heads, nodes, density

    return build_grid


@intrinsic
def _contains_point(typing_context: Any, table: Any, row: Any, points: Any, start: Any) -> Any:
    """Test the x, y, z at element `start` against the box at element `row`, with a lane an axis."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        centre, cos, sin, limits = (
            load_vector(context, builder, table, arguments[0], index, 4)
            for index in [builder.add(arguments[1], cgutils.intp_t(4 * i)) for i in range(4)]
        )
        point = load_vector(context, builder, points, arguments[2], arguments[3], 3)
        offset = builder.fsub(shuffle(builder, point, point, (0, 1, 2, 2)), centre)
        swapped = shuffle(builder, offset, offset, (1, 0, 2, 2))
        local = builder.fadd(builder.fmul(offset, cos), builder.fmul(swapped, sin))
        distance = call_llvm(builder, "llvm.fabs.v4f32", local.type, [local])
        inside = builder.bitcast(builder.fcmp_ordered("<=", distance, limits), ir.IntType(4))
        return builder.icmp_unsigned("==", inside, inside.type(15))

    return types.boolean(table, types.intp, points, types.intp), generate


@functools.cache
def _build_classify_kernel(columns: int, all_boxes: bool) -> Callable[..., Any]:
    @kernel(
        make_input_type("float32", 2),
        make_input_type("float32", 2),
        make_input_type("uint32", 2),
        make_input_type("uint32", 2),
        types.float32,
        make_output_type("uint8" if all_boxes else "int32"),
        variant=(columns, all_boxes),
    )
    def classify_blocks(
        points: Any, table: Any, heads: Any, nodes: Any, density: float, result: Any
    ) -> None:
        xyz, cells = allocate_local_array(XYZ_BLOCK, float32), allocate_local_array(BLOCK, uint32)
        offsets, active = (
            allocate_local_array(PADDED_BLOCK, uint32),
            allocate_local_array(PADDED_BLOCK, uint32),
        )
        cursors, flat_heads = allocate_local_array(PADDED_BLOCK, uint32), heads.reshape(-1)
        side, wrap = uint32(len(heads)), int32(len(heads) - 1)
        for i in range(BLOCK):
            offsets[i] = i
        if all_boxes:
            fill_bytes(result, 0, len(result), 0)
        for first in range(0, len(points), BLOCK):
            count = min(BLOCK, len(points) - first)
            load_block(xyz, points, first, count, columns, 2)
            if not all_boxes:
                fill_bytes(result, first, count, -1)
            for i in range(BLOCK):
                cells[i] = _compute_cell(xyz[BLOCK + i], density) & wrap
            for i in range(BLOCK):  # in two loops, which keeps the lanes 32 bits wide
                cells[i] = uint32(cells[i] * side) + uint32(_compute_cell(xyz[i], density) & wrap)
            for start in range(0, count, 8):
                do_not_unroll()  # also prevents gather instructions, which are slower
                for lane in range(8):
                    cursors[uint64(start + lane)] = flat_heads[cells[uint64(start + lane)]]
            sources, targets = (offsets, cursors), (active, cursors)
            count = compact(cursors, uint32(END_OF_LIST), count, sources, targets, 0)
            while count:
                for k in range(count):
                    do_not_unroll()
                    point, node = first + active[uint64(k)], cursors[uint64(k)]
                    box, following = nodes[node, 0], nodes[node, 1]
                    inside = _contains_point(table, box * ROW_LENGTH, points, point * columns)
                    if all_boxes:
                        result[uint64(box * len(points) + point)] = inside
                        cursors[uint64(k)] = following
                    else:
                        result[uint64(point)] = box | (int64(inside) - 1)
                        cursors[uint64(k)] = following | -int64(inside)
                count = compact(cursors, uint32(END_OF_LIST), count, targets, targets, 0)

    return classify_blocks


@functools.cache
def _build_transform_kernel() -> Callable[..., Any]:
    @kernel(
        make_input_type("float32", 2),
        types.boolean,
        types.boolean,
        make_output_type("float32", 2),
        variant=SERIES_VARIANT,
    )
    def transform_rows(matrix: Any, z_is_bottom: bool, has_velocity: bool, boxes: Any) -> None:
        m = load_matrix(matrix)
        angle, scale = compute_atan2(float64(m[1][0]), float64(m[0][0])), abs(m[2][2])
        is_reflection = float64(m[0][0]) * m[1][1] < float64(m[0][1]) * m[1][0]
        for b in range(len(boxes)):
            if _is_zero(boxes, b):  # padding
                continue
            x, y, z = transform_point(m, boxes[b, 0], boxes[b, 1], boxes[b, 2])
            if z_is_bottom and m[2][2] < 0:
                z -= boxes[b, 5] * scale
            boxes[b, 0], boxes[b, 1], boxes[b, 2] = x, y, z
            for column in range(3, 6):
                boxes[b, column] *= scale
            boxes[b, 6] = angle - boxes[b, 6] if is_reflection else angle + boxes[b, 6]
            if has_velocity:
                vx, vy = boxes[b, 7], boxes[b, 8]
                boxes[b, 7], boxes[b, 8] = m[0][0] * vx + m[0][1] * vy, m[1][0] * vx + m[1][1] * vy
            for column in range(9 if has_velocity else 7):
                boxes[b, column] = canonicalize_nan(boxes[b, column])

    return transform_rows
