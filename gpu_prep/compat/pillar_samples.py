"""Dynamic pillars from OpenPCDet's batch, whose first column is each point's sample."""

from typing import NamedTuple

import torch

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArraySpec, to_torch
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.clouds import MAX_BATCH_CLOUDS
from gpu_prep.ops.operator import create_dynamic_size, define_operator
from gpu_prep.ops.pillar_rows import RowOptions, encode_point_rows, infer_index_outputs


class SampleRows(NamedTuple):
    """The first arrays of `PillarRows`, and the pillars sorted by sample, then x, then y."""

    rows: Array
    starts: Array
    sizes: Array
    totals: Array
    row_pillars: Array
    sorted_coordinates: Array
    order: Array


def _infer_outputs(points: Array, config: VoxelConfig) -> tuple[ArraySpec | None, ...]:
    row_count, pillar_count = create_dynamic_size(), create_dynamic_size()
    index = infer_index_outputs(row_count, pillar_count, config.channels, not points.is_cpu)
    return *index, ArraySpec((pillar_count, 4), "int32"), ArraySpec((pillar_count,), "int64")


@define_operator(_infer_outputs, inputs=["points"])
def group_samples(ctx: BackendContext, points: Array, config: VoxelConfig) -> SampleRows:
    """The number of pillars is part of the result's shape, so this must synchronize."""
    if points.ndim != 2 or points.shape[1] != 1 + len(config.columns):
        raise ValueError(f"points must be [N, 1 + {len(config.columns)}], got {list(points.shape)}")
    points = to_torch(points)
    runs = torch.stack(points[:, 0].long().unique_consecutive(return_counts=True)).tolist()
    if runs[0] != sorted(runs[0]):
        points = points[points[:, 0].long().argsort(stable=True)]
    sizes = [0] * (1 + _validate_samples(runs[0]))
    for sample, size in zip(*runs, strict=True):
        sizes[sample] += size
    clouds = list(points[:, 1:].contiguous().split(sizes))
    options = RowOptions(ctx.backend == "triton", dynamic=True)
    pillars = encode_point_rows(ctx.backend, clouds, None, config, options)
    sample, _, y, x = pillars.coordinates.long().unbind(1)
    order = y.add(x.add(sample, alpha=config.grid[0]), alpha=config.grid[1]).argsort()
    arrays = *pillars[:5], pillars.coordinates.index_select(0, order), order
    return SampleRows(
        *(array if array is None else ctx.to_backend_array(array) for array in arrays)
    )


def _validate_samples(samples: list[int]) -> int:
    """The largest sample index."""
    checks.validate_int("a point's sample", min(samples, default=0), 0, MAX_BATCH_CLOUDS - 1)
    return checks.validate_int("a point's sample", max(samples, default=0), 0, MAX_BATCH_CLOUDS - 1)
