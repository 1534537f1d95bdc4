"""Validated parameters of the box, augmentation and depth map ops, and their shared constants.

As in `specs`, every float is already rounded to float32.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpu_prep.core.arrays import Array

# pi / 2 as a sum of three terms. The first two have exact products with a small integer.
HALF_PI_TERMS = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21
SERIES_TERMS = 9  # of the Taylor series of the sine and the cosine
MAX_HEADING = 2.0**16  # radians

# The shuffle is a Feistel network on the low and high bits of an index, with odd multipliers.
SHUFFLE_ROUNDS = 3
SHUFFLE_FACTORS = 0x2C1B3C6D, 0x297A2D39, 0x61C88647

UNBOUNDED = (-math.inf,) * 3 + (math.inf,) * 3

Vectors = tuple[tuple[int, ...], ...]  # the two or three column indices of each vector


class AugmentationSpec(NamedTuple):
    """One sample's scalar parameters. Its boxes are the batch's rows [first_box, end_box)."""

    first_box: int
    end_box: int
    z_is_bottom: bool
    transform: bool
    crop: bool
    shuffle: bool
    margin: float
    keep_range: tuple[float, ...]


class AugmentationBatch(NamedTuple):
    """The augmentations of a batch. The entries of a step that a sample skips are undefined."""

    specs: tuple[AugmentationSpec, ...]
    boxes: Array  # float32 [M,7], concatenated over the samples
    matrices: Array  # float32 [4B,4]: the samples' 4x4 matrices, concatenated
    seeds: Array  # int64 [B]
    vectors: Vectors = ()

    def map_arrays(self, function: Callable[[Array], Array]) -> "AugmentationBatch":
        boxes, matrices, seeds = map(function, (self.boxes, self.matrices, self.seeds))
        return AugmentationBatch(self.specs, boxes, matrices, seeds, self.vectors)


Steps, Changes = AugmentationSpec, AugmentationBatch  # the names in a pickled PackedPoints of 0.1


class DepthSpec(NamedTuple):
    """The parameters of depth maps. Depths in [near, far) count. The flags are 0 or 1."""

    stride: float
    near: float
    far: float
    round_before_stride: int
    round_after_stride: int
    keep_minimum: int  # of a pixel's depths; otherwise that of its last point
