"""Matching a voxel's rows to its points in any order, as a runtime with atomics writes them.

Each point allows an interval in each channel: one value, unless there is a tolerance or the channel
depends on a mean, whose last bits depend on the order of summation. Rows and points then form a
bipartite graph, which is matched by augmenting paths. Voxels are processed in cache-sized blocks.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64

from gpu_prep.core.checks import FLOAT32_MAX
from gpu_prep.cpu.jit import helper, kernel, make_input_type
from gpu_prep.tools.verify.conversion import convert
from gpu_prep.tools.verify.settings import Setup
from gpu_prep.tools.verify.voxel_model import Groups, Model, encode, expand_runs, unravel_cells

BLOCK_POINTS = 2**14
ROUNDOFF = 2.0**-24
Z = 2  # the channel that differs most within a pillar
NAN = 1e300  # replaces NaN on both sides, and is no float32


@np.errstate(all="ignore")
def find_unmatched_slots(
    model: Model, setup: Setup, groups: Groups, voxels: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Return bool [voxels, slots]: the occupied slots for which the voxel has no point left.

    `groups` holds all of each voxel's points, of which a full voxel may have kept any.
    """
    mask = np.zeros(features.shape[:2], bool)
    blocks = np.cumsum(groups.sizes[voxels]) // BLOCK_POINTS
    for start, end in itertools.pairwise(np.flatnonzero(np.diff(blocks, prepend=-1, append=-1))):
        _match_block(model, setup, groups, voxels[start:end], features[start:end], mask[start:end])
    return mask


def _match_block(
    model: Model, setup: Setup, groups: Groups, voxels: Any, features: Any, mask: np.ndarray
) -> None:
    spec, (indices, voxel_indices, _) = setup.config.spec, groups.gather_points(voxels)
    points, totals = model.read_columns(setup, indices), groups.sizes[voxels]
    sizes, starts = np.minimum(totals, spec.slots), np.cumsum(totals) - totals
    summed = points if spec.encoding.averaged else points[:, : spec.encoding.from_mean]
    mean = np.add.reduceat(summed, starts, dtype=float) / totals[:, None]
    extremes = np.array([bound.reduceat(summed, starts) for bound in (np.fmin, np.fmax)])
    slack = (sizes[:, None] + 1) * (sizes[:, None] > 1) * ROUNDOFF * np.abs(extremes).max(axis=0)
    slack = np.where(np.isfinite(slack), [-slack, slack], 0)

    def get_mean_bounds(bounds_if_full: np.ndarray) -> np.ndarray:
        return (np.where((totals > sizes)[:, None], bounds_if_full, mean) + slack).astype("f4")

    if spec.encoding.averaged:
        low, high = get_mean_bounds(extremes)
        low, high = _compute_intervals(low, high, setup)
        actual = _replace_nan(features[:, 0])
        mask[:, 0] = ((actual < low) | (actual > high)).any(axis=1)
        return

    slots, cells = expand_runs(sizes), unravel_cells(groups.keys[voxels], setup.config)
    rows = _replace_nan(features[slots])

    def match(rows: np.ndarray, low: np.ndarray, high: np.ndarray, xyz: np.ndarray) -> Any:
        offsets = np.searchsorted(voxel_indices, np.arange(len(voxels) + 1))
        return _get_kernel()(rows, slots[0], *_compute_intervals(low, high, setup), offsets, xyz)

    if spec.encoding.from_mean:
        # The other channels show which points a full voxel may have kept, which bounds their mean.
        values = encode(points, None, cells, voxel_indices, setup)
        mean_channels = np.arange(spec.encoding.from_mean) + points.shape[1]
        other_channels = np.ascontiguousarray(np.delete(rows, mean_channels, axis=1))
        _, is_candidate, row_bounds = match(other_channels, values, values, summed.copy())
        bounds = np.add.reduceat(row_bounds, np.cumsum(sizes) - sizes, axis=1) / sizes[:, None]
        extremes = np.where(bounds[0] <= bounds[1], bounds, extremes)
        points, voxel_indices = points[is_candidate], voxel_indices[is_candidate]
        means = get_mean_bounds(extremes)
        high, low = (encode(points, end, cells, voxel_indices, setup) for end in means)
    else:
        high = low = encode(points, None, cells, voxel_indices, setup)
    mask[slots] = match(rows, low, high, np.empty((0, 0), np.float32))[0] < 0


def _compute_intervals(low: np.ndarray, high: np.ndarray, setup: Setup) -> list[np.ndarray]:
    """Return the float64 ends of each interval after the conversion and the tolerance."""
    config, ends = setup.config, []
    for values in [low] if low is high else [low, high]:
        ends.append(_replace_nan(convert(values, config.dtype, config.quantization, setup.assumed)))
    if config.dtype == "int8" or not (setup.atol or setup.rtol):
        return [ends[0], ends[-1]]
    margins = [setup.atol + setup.rtol * np.abs(end).clip(max=FLOAT32_MAX) for end in ends]
    return [ends[0] - margins[0], ends[-1] + margins[-1]]


def _replace_nan(values: np.ndarray) -> np.ndarray:
    values = np.ascontiguousarray(values, float)
    values[np.isnan(values)] = NAN
    return values


@helper
def _contains(low: Any, high: Any, point: int, rows: Any, row: int) -> bool:
    if not (low[point, Z] <= rows[row, Z]) & (rows[row, Z] <= high[point, Z]):
        return False
    inside = True
    for channel in range(rows.shape[1]):
        inside &= low[point, channel] <= rows[row, channel] <= high[point, channel]
    return inside


@functools.cache
def _get_kernel() -> Callable[..., Any]:
    matrix, vector = make_input_type("float64", 2), make_input_type("int64")

    @kernel(matrix, vector, matrix, matrix, vector, make_input_type("float32", 2))
    def match_rows(rows: Any, row_voxels: Any, low: Any, high: Any, offsets: Any, xyz: Any) -> Any:
        """Return each row's point in a maximum matching, or -1.

        Given `xyz`, find instead the points that any row allows, and each row's least and
        greatest xyz among them.
        """
        point_rows, visited, parents = np.full((3, len(low)), -1, np.int64)
        row_points, queue = np.full((2, len(rows)), -1, np.int64)
        is_candidate = np.full(len(low), False)
        bounds = np.empty((2, len(rows), xyz.shape[1]))
        bounds[0], bounds[1] = np.inf, -np.inf
        for row in range(len(rows)):
            start, end = (
                np.uint32(offsets[row_voxels[row]]),
                np.uint32(offsets[row_voxels[row] + 1]),
            )
            if len(xyz):
                for point in range(start, end):
                    if _contains(low, high, point, rows, row):
                        is_candidate[point] = True
                        for axis in range(xyz.shape[1]):
                            bounds[0, row, axis] = min(bounds[0, row, axis], xyz[point, axis])
                            bounds[1, row, axis] = max(bounds[1, row, axis], xyz[point, axis])
                continue
            queue[0], head, tail, free = row, 0, 1, -1
            while head < tail and free < 0:
                current, head = queue[head], head + 1
                for point in range(start, end):
                    if _contains(low, high, point, rows, current) and visited[point] != row:
                        visited[point], parents[point] = row, current
                        if point_rows[point] < 0:
                            free = int64(point)
                            break
                        queue[tail], tail = point_rows[point], tail + 1
            while free >= 0:
                parent = point_rows[free] = parents[free]
                row_points[parent], free = free, row_points[parent]
        return row_points, is_candidate, bounds

    return match_rows
