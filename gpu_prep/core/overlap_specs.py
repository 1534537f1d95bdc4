"""Validated requests for box conversion, overlap and NMS, and the constants of their arithmetic."""

from typing import NamedTuple

# A pair is disjoint unless it penetrates by this fraction of its extent along every box axis. The
# margin exceeds the float32 rounding error of the test, so disjoint boxes give exactly 0.
SEPARATION_FACTOR = 1 - 2.0**-21
MIN_SLOPE_DIVISOR = 2.0**-40  # an edge with a smaller direction component is parallel to the axis

# For sides `long >= short`, `long + (sqrt(2) - 1) * short` bounds the diagonal. The factors are
# halved and rounded up, and the last term keeps a squared radius from underflowing.
RADIUS_TERMS = 0.5001, 0.2072, 1e-18

INVALID_COUNT = -1  # the NMS count of a sample with a NaN score or a non-finite box


class ColumnMap(NamedTuple):
    """`output[:, j] = input[:, sources[j]]` for j in 3..8, then the heading and z are adjusted.

    Between conventions whose headings differ, `output[:, heading] = -input - heading_offset`.
    """

    sources: tuple[int, ...]  # of columns 3 to 8
    heading: int  # the output column to negate, or -1
    heading_offset: float
    sum_column: int  # this output column gets `addend_factor * input[:, addend_column]`; or -1
    addend_column: int
    addend_factor: float


class NmsSpec(NamedTuple):
    """The conflict test and the candidate limits of `apply_nms`. Floats are rounded to float32."""

    metric: str
    threshold: float
    min_score: float
    max_candidates: int
