"""The overlap of two rotated boxes, one pair per thread, in registers and without branches.

Broad phase: a thread holds one box, and tests its bounding circle against a tile of up to 64 others
to get a bit mask. Its warp then iterates over the set bits, so the narrow phase runs as often as
the fullest mask needs and not once per row of the tile.

Narrow phase: the pair is transformed to the frame of the smaller box in float64, so the error
depends on neither the distance from the origin nor the aspect ratio. The rest is float32, scaled
by a power of two so that no area overflows. A separating axis test gives disjoint boxes exactly 0.
Clamping the other box's boundary to the frame box gives a closed curve around the intersection,
whose area is the integral of clamp(x) d clamp(y) by Green's theorem. That is continuous in the
inputs, so coincident and nearly parallel edges need no special case, and no vertices are sorted.
Ties for the frame box are broken by value, which makes the result symmetric byte for byte.

A box is a tuple of float32 x, y, z, length, width and height, and the float64 cosine and sine of
its heading. Its x is NaN if it is invalid.
"""

import triton
import triton.language as tl

from gpu_prep.core.overlap_specs import MIN_SLOPE_DIVISOR, RADIUS_TERMS, SEPARATION_FACTOR
from gpu_prep.core.sample_specs import MAX_HEADING
from gpu_prep.triton_kernels.divide import divide
from gpu_prep.triton_kernels.trigonometry import compute_cos_sin

WARP_SIZE = tl.constexpr(32)

_LONG_FACTOR, _SHORT_FACTOR, _MIN_RADIUS = map(tl.constexpr, RADIUS_TERMS)
_MIN_DIVISOR, _SEPARATION = tl.constexpr(MIN_SLOPE_DIVISOR), tl.constexpr(SEPARATION_FACTOR)
_MAX_HEADING = tl.constexpr(MAX_HEADING)


@triton.jit
def load_box(row_ptr: tl.tensor, mask: tl.tensor) -> tuple:
    """Load the box at each `row_ptr`. Masked lanes get zeros, and unused results cost nothing."""
    x, y = tl.load(row_ptr, mask, other=0.0), tl.load(row_ptr + 1, mask, other=0.0)
    z, length = tl.load(row_ptr + 2, mask, other=0.0), tl.load(row_ptr + 3, mask, other=0.0)
    width, height = tl.load(row_ptr + 4, mask, other=0.0), tl.load(row_ptr + 5, mask, other=0.0)
    heading = tl.load(row_ptr + 6, mask, other=0.0)
    zero = x * 0.0 + y * 0.0 + z * 0.0 + length * 0.0 + width * 0.0 + height * 0.0  # or NaN
    x = tl.where((zero == 0) & (tl.abs(heading) <= _MAX_HEADING), x, float("nan"))
    cos, sin = compute_cos_sin(heading.to(tl.float64))
    return x, y, z, length, width, height, cos, sin


@triton.jit
def compute_radius(box: tl.tuple) -> tl.tensor:
    """Return an upper bound of half the diagonal, or -inf if a size is not positive."""
    long, short = tl.maximum(box[3], box[4]), tl.minimum(box[3], box[4])
    radius = long * _LONG_FACTOR + short * _SHORT_FACTOR + _MIN_RADIUS
    return tl.where(tl.minimum(short, box[5]) > 0, radius, -float("inf"))


@triton.jit
def find_distant_pairs(rows: tl.tuple, columns: tl.tuple) -> tl.tensor:
    """Whether circles (x, y, radius) are disjoint, as [rows, columns]. False if an x is NaN."""
    dx, dy = rows[0][:, None] - columns[0][None, :], rows[1][:, None] - columns[1][None, :]
    radius_sum = rows[2][:, None] + columns[2][None, :]
    return dx * dx + dy * dy > radius_sum * tl.abs(radius_sum)


@triton.jit
def pack_near_rows(distant: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Return an int64 per column, with bit i set if i < row_count and row i is not `distant`."""
    one = tl.full([1], 1, tl.int64)
    bits = one << tl.arange(0, distant.shape[0]).to(tl.int64)
    word = tl.sum(tl.where(distant, 0, bits[:, None]), 0)
    shift = tl.minimum(tl.maximum(row_count, 0), 63).to(tl.int64)
    return tl.where(row_count > 63, word, word & ((one << shift) - 1))


@triton.jit
def has_bits(word: tl.tensor) -> tl.tensor:
    """Whether any lane's `word` is not 0."""
    return tl.max((word != 0).to(tl.int32), 0) != 0


@triton.jit
def find_lowest_bit(word: tl.tensor) -> tuple:
    """Return the lowest set bit of each int64 and its index; 0 and 0 if no bit is set."""
    bit = word & (0 - word)
    exponent = (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255
    return bit, tl.maximum(exponent - 127, 0)


@triton.jit
def _split_exponent(size: tl.tensor) -> tuple:
    """Return a normal power of two near the positive `size`, and its reciprocal."""
    bits = size.to(tl.int32, bitcast=True) & 0x7F800000
    bits = tl.minimum(tl.maximum(bits, 0x00800000), 0x7E800000)
    return bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def _clamp(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(value, limit), -limit)


@triton.jit
def _divide_where(condition: tl.tensor, value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`value / divisor`, or 0. Other lanes divide 1 by 1, which avoids the division's slow path."""
    quotient = divide(tl.where(condition, value, 1.0), tl.where(condition, divisor, 1.0))
    return tl.where(condition, quotient, 0.0)


@triton.jit
def _integrate_edge(
    x: tl.tensor,
    y: tl.tensor,
    start_y: tl.tensor,
    end_y: tl.tensor,
    dx_dy: tl.tensor,
    dy_dx: tl.tensor,
    x_limit: tl.tensor,
) -> tl.tensor:
    """Twice the integral of clamp(x) dy along the line through (x, y), from start_y to end_y."""
    start_x, end_x = x + dx_dy * (start_y - y), x + dx_dy * (end_y - y)
    start, end = _clamp(start_x, x_limit), _clamp(end_x, x_limit)
    excess = (start_x - start) + (end_x - end)
    return (end_y - start_y) * (start + end) + (end - start) * dy_dx * excess


@triton.jit
def _integrate_boundary(
    x_limit: tl.tensor,
    y_limit: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Twice the area of a rectangle with half sizes `length` and `width` within the limits."""
    tan = _divide_where((tl.abs(cos) > _MIN_DIVISOR) & (sin != 0), sin, cos)
    cot = _divide_where((tl.abs(sin) > _MIN_DIVISOR) & (cos != 0), cos, sin)
    right_x, right_y = cos * length + sin * width, sin * length - cos * width
    left_x, left_y = cos * length - sin * width, sin * length + cos * width
    y0, y1, y2, y3 = y + right_y, y + left_y, y - right_y, y - left_y
    c0, c1 = _clamp(y0, y_limit), _clamp(y1, y_limit)
    c2, c3 = _clamp(y2, y_limit), _clamp(y3, y_limit)
    front = _integrate_edge(x + right_x, y0, c0, c1, -tan, -cot, x_limit)
    left = _integrate_edge(x + left_x, y1, c1, c2, cot, tan, x_limit)
    back = _integrate_edge(x - right_x, y2, c2, c3, -tan, -cot, x_limit)
    right = _integrate_edge(x - left_x, y3, c3, c0, cot, tan, x_limit)
    return (front + back) + (left + right)


@triton.jit
def compute_overlap(
    a: tl.tuple, b: tl.tuple, IS_3D: tl.constexpr, NORMALIZE: tl.constexpr
) -> tl.tensor:
    """Return the float32 IoU of two boxes, or their intersection unless NORMALIZE."""
    intersects = (tl.minimum(tl.minimum(a[3], a[4]), a[5]) > 0) & (
        tl.minimum(tl.minimum(b[3], b[4]), b[5]) > 0
    )
    unit, scale = _split_exponent(tl.maximum(tl.maximum(a[3], a[4]), tl.maximum(b[3], b[4])))
    # The offsets are doubled, so the sizes serve as half sizes.
    a_length, a_width, b_length, b_width = a[3] * scale, a[4] * scale, b[3] * scale, b[4] * scale
    dx = (b[0].to(tl.float64) - a[0].to(tl.float64)) * (scale.to(tl.float64) * 2)
    dy = (b[1].to(tl.float64) - a[1].to(tl.float64)) * (scale.to(tl.float64) * 2)
    # Each centre in the other box's frame, and the rotation of b relative to a.
    b_x, b_y = (dx * a[6] + dy * a[7]).to(tl.float32), (dy * a[6] - dx * a[7]).to(tl.float32)
    a_x, a_y = -(dx * b[6] + dy * b[7]).to(tl.float32), (dx * b[7] - dy * b[6]).to(tl.float32)
    cos = (a[6] * b[6] + a[7] * b[7]).to(tl.float32)
    sin = (a[6] * b[7] - a[7] * b[6]).to(tl.float32)
    abs_cos, abs_sin = tl.abs(cos), tl.abs(sin)
    intersects &= tl.abs(b_x) < (a_length + (abs_cos * b_length + abs_sin * b_width)) * _SEPARATION
    intersects &= tl.abs(b_y) < (a_width + (abs_sin * b_length + abs_cos * b_width)) * _SEPARATION
    intersects &= tl.abs(a_x) < (b_length + (abs_cos * a_length + abs_sin * a_width)) * _SEPARATION
    intersects &= tl.abs(a_y) < (b_width + (abs_sin * a_length + abs_cos * a_width)) * _SEPARATION
    a_measure, b_measure = a_length * a_width, b_length * b_width
    swap = (b_y > a_y) | ((b_y == a_y) & (sin < 0))
    swap = (b_x > a_x) | ((b_x == a_x) & swap)
    swap = (a_width > b_width) | ((a_width == b_width) & swap)
    swap = (a_length > b_length) | ((a_length == b_length) & swap)
    swap = (a_measure > b_measure) | ((a_measure == b_measure) & swap)
    x_limit, length = tl.where(swap, b_length, a_length), tl.where(swap, a_length, b_length)
    y_limit, width = tl.where(swap, b_width, a_width), tl.where(swap, a_width, b_width)
    x, y, sin = tl.where(swap, a_x, b_x), tl.where(swap, a_y, b_y), tl.where(swap, -sin, sin)
    overlap = _integrate_boundary(x_limit, y_limit, x, y, cos, sin, length, width) * 0.125
    overlap, z_unit = tl.minimum(overlap, tl.minimum(a_measure, b_measure)), 1.0
    intersects &= overlap > 0
    if IS_3D:
        z_unit, z_scale = _split_exponent(tl.maximum(a[5], b[5]))
        a_height, b_height = a[5] * z_scale, b[5] * z_scale
        height = (a_height + b_height) * 0.5 - tl.abs(b[2] - a[2]) * z_scale
        overlap *= tl.minimum(height, tl.minimum(a_height, b_height))
        a_measure, b_measure = a_measure * a_height, b_measure * b_height
        intersects &= overlap > 0
    if NORMALIZE:
        overlap = _divide_where(intersects, overlap, (a_measure + b_measure) - overlap)
    else:
        overlap = tl.where(intersects, overlap * unit * z_unit * unit, 0.0)
    return tl.where((a[0] == a[0]) & (b[0] == b[0]), overlap, float("nan"))
