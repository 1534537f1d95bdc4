"""The cell keys of LANES points at a time.

Rows are transposed into x, y and z vectors, compared with the range, and divided by the voxel size.
The keys and indices of the points in range are then compacted into two lists.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpu_prep.cpu.simd.compaction import append
from gpu_prep.cpu.simd.intrinsics import (
    LANES,
    build_loop,
    cgutils,
    emit_prefetch,
    get_element_pointer,
    has_feature,
    shuffle,
    splat,
)

FIELDS = 5  # per axis; see `cells.make_geometry_table`
PREFETCH_POINTS = 256
MAX_NARROW_COLUMNS = 8


def _concatenate(builder: Any, vectors: Any) -> Any:
    """Of one vector or two."""
    first, last = vectors[0], vectors[-1]
    return shuffle(builder, first, last, range(len(vectors) * first.type.count))


def _load_xyz(builder: Any, rows: Any, columns: int, first_row: int, lanes: int) -> list[Any]:
    """The first three columns of `lanes` rows behind the pointer `rows`, as vectors."""

    def load_floats(row: int, count: int) -> Any:
        pointer = builder.gep(rows, [cgutils.intp_t(4 * (first_row + row) * columns)])
        vector_type = ir.VectorType(ir.FloatType(), count)
        return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)

    def shuffle_groups(first: Any, second: Any, *pattern: int) -> Any:
        indices = [group + lane for group in (0, 4) for lane in pattern]
        return shuffle(builder, first, second, indices)

    if columns == 3 or lanes == LANES:
        block = load_floats(0, lanes * columns)
        return [
            shuffle(builder, block, block, range(a, lanes * columns, columns)) for a in range(3)
        ]
    # AVX2 has no two-source permutation, so transpose 4x4 tiles within 128-bit groups.
    a, b, c, d = (
        _concatenate(builder, [load_floats(row, 4), load_floats(row + 4, 4)]) for row in range(4)
    )
    xy = shuffle_groups(a, b, 0, 8, 1, 9), shuffle_groups(c, d, 0, 8, 1, 9)
    zw = shuffle_groups(a, b, 2, 10, 3, 11), shuffle_groups(c, d, 2, 10, 3, 11)
    x, z = (shuffle_groups(*pair, 0, 1, 8, 9) for pair in (xy, zw))
    return [x, shuffle_groups(*xy, 2, 3, 10, 11), z]


def _compute_keys(
    builder: Any, xyz: list[Any], geometry: list[Any], key_type: Any, axes: int
) -> tuple[Any, Any]:
    """The keys from the first `axes` coordinates, and a bit mask of the points in range."""
    tests: list[Any] = []
    key, lanes = key_type(None), key_type.count
    for axis, value in enumerate(xyz):
        minimum, maximum, lo, size, shift = (
            splat(builder, field, lanes) for field in geometry[axis * FIELDS :][:FIELDS]
        )
        tests += (
            builder.fcmp_ordered("<=", *pair) for pair in ((minimum, value), (value, maximum))
        )
        if axis < axes:
            quotient = builder.fdiv(builder.fsub(value, lo), size)
            cell = builder.fptosi(quotient, ir.VectorType(cgutils.int32_t, lanes))
            cell = builder.zext(cell, key_type)
            if axis:
                cell = builder.shl(cell, builder.fptosi(shift, key_type))
            key = builder.or_(key, cell)
    in_range = functools.reduce(builder.and_, tests)
    key = builder.select(in_range, key, key_type(None))  # `fptosi` may have given poison
    return key, builder.zext(builder.bitcast(in_range, ir.IntType(lanes)), cgutils.intp_t)


@intrinsic(prefer_literal=True)
def list_cells(
    typing_context: Any,
    points: Any,
    columns: Any,
    first: Any,
    count: Any,
    geometry: Any,
    keys: Any,
    indices: Any,
) -> Any:
    """List the key and the index of each point in range, of `count` from `first` on.

    Returns their number. `columns` is a constant, and both lists need LANES spare elements.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        intp, width = cgutils.intp_t, columns.literal_value
        cloud, _, start, length, table, key_list, index_list = arguments
        data = context.make_array(geometry)(context, builder, table).data
        fields = [builder.load(builder.gep(data, [intp(n)])) for n in range(3 * FIELDS)]
        is_narrow = width <= MAX_NARROW_COLUMNS
        lanes = LANES if is_narrow and has_feature(context, "avx512f") else LANES // 2
        key_type = ir.VectorType(context.get_data_type(keys.dtype), lanes)
        index_type = ir.VectorType(cgutils.int32_t, LANES)
        cursor, stop = cgutils.alloca_once_value(builder, intp(0)), builder.add(start, length)

        # The last rows are read from a copy that is padded with NaN, which is never in range.
        remainder = builder.and_(length, intp(LANES - 1))
        vector_end = builder.sub(stop, remainder)
        last_rows = cgutils.alloca_once(builder, cgutils.int8_t, 4 * LANES * width)
        cgutils.memset(builder, last_rows, intp(4 * LANES * width), 0xFF)
        tail = get_element_pointer(
            context, builder, points, cloud, builder.mul(vector_end, intp(width))
        )
        cgutils.raw_memcpy(builder, last_rows, tail, remainder, 4 * width)

        def emit_loop(axes: int) -> None:
            with build_loop(builder, start, stop, LANES, unroll=False) as row:
                rows = get_element_pointer(
                    context, builder, points, cloud, builder.mul(row, intp(width))
                )
                for line in range(width if is_narrow else 0):
                    offset = intp(4 * PREFETCH_POINTS * width + 64 * line)
                    emit_prefetch(builder, builder.gep(rows, [offset]))
                rows = builder.select(builder.icmp_signed("<", row, vector_end), rows, last_rows)
                parts, bits = [], intp(0)
                for lane in range(0, LANES, lanes):
                    xyz = _load_xyz(builder, rows, width, lane, lanes)
                    part, part_bits = _compute_keys(builder, xyz, fields, key_type, axes)
                    parts.append(part)
                    bits = builder.or_(bits, builder.shl(part_bits, intp(lane)))
                key, in_range = _concatenate(builder, parts), builder.trunc(bits, ir.IntType(LANES))
                first_index = splat(builder, builder.trunc(row, cgutils.int32_t), LANES)
                index = builder.add(first_index, index_type(list(range(LANES))))
                lists = (keys, key_list, key), (indices, index_list, index)
                append(context, builder, in_range, intp(LANES), lists, cursor)

        z_size = fields[2 * FIELDS + 3]
        with builder.if_else(builder.fcmp_ordered(">", z_size, z_size.type(0))) as branches:
            for branch, axes in zip(branches, (3, 2), strict=True):
                with branch:
                    emit_loop(axes)
        return builder.load(cursor)

    return types.intp(points, columns, types.intp, types.intp, geometry, keys, indices), generate
