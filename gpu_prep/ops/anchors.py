"""The anchor grid of PointPillars and SECOND."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import ArrayLike
from gpu_prep.ops.anchor_matching import MAX_ANCHORS
from gpu_prep.ops.center_targets import compute_heatmap_size, validate_config
from gpu_prep.ops.samples import is_z_bottom


class Anchors(NamedTuple):
    """What `generate_anchors` returns: the first two arguments of `match_anchors`.

    Attributes:
        boxes: float32 [A,7], with z at the centre, ordered by row, column, size and heading.
        labels: int32 [A].
    """

    boxes: np.ndarray
    labels: np.ndarray


def generate_anchors(
    config: VoxelConfig,
    stride: int,
    sizes: Sequence[Sequence[float]] | ArrayLike,
    z_positions: Sequence[float] | ArrayLike,
    headings: Sequence[float] | ArrayLike = (0.0, math.pi / 2),
    *,
    labels: Sequence[int] | ArrayLike | None = None,
    placement: str = "cell-center",
    z: str = "centre",
) -> Anchors:
    """Generate one anchor for each cell of a feature map, each size and each heading.

    Args:
        config: its range and voxel size define the grid.
        stride: voxels per cell of the feature map.
        sizes: [S,3]: each anchor's length, width and height.
        z_positions: [S]: the z of the anchors of each size.
        headings: the anchors' headings, in radians.
        labels: [S]: the class index of each size. By default it is the size's index.
        placement: "cell-center" puts anchors at the centres of the cells. "endpoints" spaces them
            evenly from the lowest to the highest coordinate of the range, both included.
        z: "centre" or "bottom": what `z_positions` gives. The result always has the centre.

    Returns:
        NumPy arrays. Upload them once, and use them for every batch.
    """
    validate_config(config)
    rows, columns = compute_heatmap_size(config, checks.validate_int("stride", stride, 1))
    size_rows = [
        checks.validate_floats("each row of sizes", size, 3, positive=True)
        for size in checks.validate_sequence("sizes", sizes)
    ]
    z_values = np.array(checks.validate_floats("z_positions", z_positions, len(size_rows)))
    angles = checks.validate_floats("headings", headings, None)
    classes = [
        checks.validate_int("labels", label, 0)
        for label in checks.validate_sequence(
            "labels", list(range(len(size_rows))) if labels is None else labels, len(size_rows)
        )
    ]
    placement = checks.validate_choice("placement", placement, ("cell-center", "endpoints"))
    shape = rows, columns, len(size_rows), len(angles)
    name = "the anchor count ({} rows x {} columns x {} sizes x {} headings)".format(*shape)
    checks.validate_int(name, math.prod(shape), 1, MAX_ANCHORS)

    def compute_positions(axis: int, count: int) -> np.ndarray:
        low, high = config.point_cloud_range[axis], config.point_cloud_range[axis + 3]
        if placement == "endpoints":
            return np.linspace(low, high, count)
        return low + (np.arange(count) + 0.5) * config.voxel_size[axis] * stride

    boxes = np.empty((*shape, 7), np.float32)
    boxes[..., 0] = compute_positions(0, columns)[:, None, None]
    boxes[..., 1] = compute_positions(1, rows)[:, None, None, None]
    boxes[..., 2] = z_values[:, None]
    boxes[..., 3:6] = np.array(size_rows)[:, None]
    boxes[..., 6] = angles
    if is_z_bottom(z):
        boxes[..., 2] += boxes[..., 5] / 2
    cell_labels = np.repeat(np.array(classes, np.int32), len(angles))
    return Anchors(boxes.reshape(-1, 7), np.tile(cell_labels, rows * columns))
