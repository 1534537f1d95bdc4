"""Voxelize on the CPU, with one task per cloud."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpu_prep.core import memory
from gpu_prep.core.specs import VoxelSpec
from gpu_prep.core.threads import get_num_threads, run_spans, run_tasks
from gpu_prep.cpu.assign import Assignment, assign, can_copy_points
from gpu_prep.cpu.convert import STORAGE
from gpu_prep.cpu.emit import emit_coordinates, emit_features
from gpu_prep.cpu.pregrouped import restore_assignment

PARALLEL_POINTS = 20_000  # a smaller batch is done before a second thread has started
# Packed features that `assign` writes need capacity for every voxel that there may be, and the
# result keeps that capacity. These limit it, the second so that the memory pool can recycle it.
MAX_SLOTS_PER_POINT = 12
MAX_CAPACITY_BYTES = memory.RETAINED_BYTES * 3 // 4


class BatchAssignment(NamedTuple):
    """Either each cloud's assignment, or a function of the cloud and its features that makes it."""

    clouds: list[Assignment]
    parallel: bool
    assign_cloud: Callable[[int, np.ndarray | None], Assignment] | None = None
    finished_features: np.ndarray | None = None  # if `assign` has written them already


def assign_voxels(
    clouds: list[np.ndarray],
    device_count: None,
    spec: VoxelSpec,
    count: np.ndarray,
    dropped: np.ndarray,
) -> BatchAssignment:
    """Group each cloud's points, and fill `count` [B] and `dropped` [B,4].

    A fixed layout needs neither before `emit_voxels`, so the work is deferred until then. Each
    cloud is then finished while it is still in the cache.
    """

    def assign_cloud(index: int, features: np.ndarray | None = None) -> Assignment:
        assignment = assign(clouds[index], spec, dropped[index], features)
        count[index] = len(assignment.keys)
        return assignment

    parallel = len(clouds) > 1 and sum(map(len, clouds)) > PARALLEL_POINTS and get_num_threads() > 1
    if not (spec.packed or spec.flat):
        return BatchAssignment([], parallel, assign_cloud)
    capacity = 0 if parallel else _get_voxel_capacity(clouds, spec)
    if not capacity:
        return BatchAssignment(run_tasks(assign_cloud, len(clouds), parallel=parallel), parallel)
    features = memory.empty((capacity, spec.slots, spec.columns), np.float32)
    assignments, voxel_count = [], 0
    for index in range(len(clouds)):
        assignments.append(assign_cloud(index, features[voxel_count:].ravel()))
        voxel_count += len(assignments[-1].keys)
    return BatchAssignment(assignments, parallel, None, features[:voxel_count])


def _get_voxel_capacity(clouds: list[np.ndarray], spec: VoxelSpec) -> int:
    """The most voxels that the batch can have, or 0 if `assign` should not write the features."""
    if not can_copy_points(spec):
        return 0
    point_counts = [min(len(cloud), spec.max_points) for cloud in clouds]
    capacity = sum(min(point_count, spec.max_voxels) for point_count in point_counts)
    limit = min(MAX_SLOTS_PER_POINT * sum(point_counts), MAX_CAPACITY_BYTES // (4 * spec.columns))
    return capacity if capacity * spec.slots <= limit else 0


def get_cloud_totals(groups: BatchAssignment) -> tuple[list[int], list[int]]:
    """Each cloud's numbers of voxels and of kept points, for a packed or flat layout."""
    clouds = groups.clouds
    return [len(cloud.keys) for cloud in clouds], [len(cloud.kept) for cloud in clouds]


def emit_voxels(
    groups: BatchAssignment,
    spec: VoxelSpec,
    rows: list[int],
    features: np.ndarray | None,
    coordinates: np.ndarray,
    num_points: np.ndarray,
    first_rows: np.ndarray | None = None,
) -> None:
    """Fill the outputs, in which cloud b has `rows[b]` coordinate rows.

    For flat features, `first_rows` can receive the index of each voxel's first row in them.
    """
    starts = [0, *itertools.accumulate(rows)]
    feature_starts = (
        [0, *itertools.accumulate(get_cloud_totals(groups)[1])] if spec.flat else starts
    )
    coordinates, num_points = coordinates.reshape(-1, spec.coordinate_width), num_points.ravel()

    def emit_cloud(index: int) -> None:
        stored = None
        if features is not None:
            part = index if groups.assign_cloud else slice(*feature_starts[index : index + 2])
            stored = features[part].view(STORAGE[spec.conversion.dtype]).ravel()
        if groups.assign_cloud:
            assignment = groups.assign_cloud(index, None if spec.encoding.averaged else stored)
            stored = None if can_copy_points(spec) else stored
        else:
            assignment = groups.clouds[index]
        span = slice(starts[index], starts[index + 1])
        emit_coordinates(assignment, spec, index, coordinates[span], num_points[span])
        if stored is not None:
            emit_features(assignment, spec, stored)

    run_tasks(emit_cloud, len(rows), parallel=groups.parallel or starts[-1] > PARALLEL_POINTS)
    if first_rows is not None:
        np.cumsum(num_points, dtype=np.int32, out=first_rows)
        first_rows -= num_points


def emit_pregrouped(
    voxels: np.ndarray,
    sizes: np.ndarray,
    cells: np.ndarray,
    first_rows: np.ndarray,
    spec: VoxelSpec,
    features: np.ndarray,
) -> None:
    """Fill flat `features` from voxels that are already grouped, [P,T,F] or flat themselves."""
    stride = spec.slots if voxels.ndim == 3 else 0

    def emit_span(first: int, end: int) -> None:
        if first < end:
            source = voxels[first:end] if stride else voxels[first_rows[first] :]
            points = source.reshape(-1, spec.columns)
            assignment = restore_assignment(
                points, sizes[first:end], cells[first:end], stride, spec
            )
            rows = features[first_rows[first] :][: len(assignment.kept)]
            emit_features(assignment, spec, rows.view(np.uint32).ravel())

    run_spans(emit_span, len(sizes), parallel=len(features) > PARALLEL_POINTS)
