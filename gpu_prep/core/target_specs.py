"""Validated requests for training targets, and the constants that both backends share.

As in `specs`, every float is already rounded to float32.
"""

import math
from typing import NamedTuple

from gpu_prep.core.checks import to_float32

# The values of `match_anchors` that are not box indices.
BACKGROUND, IGNORED = -1, -2

MAX_RADIUS = 2**24  # cells; a larger Gaussian radius is clamped to it
EXP_TERMS, LOG_TERMS = 11, 10  # of the series, which then have float64 accuracy
PI, QUARTER_PI = to_float32(math.pi), to_float32(math.pi / 4)
MIN_UNION = to_float32(1e-6)  # the frameworks' lower bound on the denominator of an IoU


class HeatmapGrid(NamedTuple):
    """The cells of a heatmap. A cell spans `stride` voxels along x and along y."""

    x_min: float
    y_min: float
    x_size: float  # of a voxel
    y_size: float
    stride: float
    rows: int
    columns: int


class RadiusCoefficients(NamedTuple):
    """CornerNet's radius for a box of l x w cells is `(b + sqrt(b * b - four_a * c)) / 2`.

    That is the third of its three roots, which is the smallest for any `min_overlap` in (0, 1).
    """

    b_factor: float  # b = b_factor * (l + w)
    c_factor: float  # c = c_factor * w * l
    four_a: float
    min_radius: int


class CenterSpec(NamedTuple):
    """A request for centre targets."""

    grid: HeatmapGrid
    radius: RadiusCoefficients
    class_count: int
    clamp: bool  # move a centre outside the grid to its border, instead of skipping the box
    z_is_bottom: bool


class MatchSpec(NamedTuple):
    """A request for anchor matching. The thresholds have one entry per label, or one for all."""

    positive_iou: tuple[float, ...]
    negative_iou: tuple[float, ...]
    min_positive_iou: tuple[float, ...]
    label_count: int
    mmdet_rule: bool
