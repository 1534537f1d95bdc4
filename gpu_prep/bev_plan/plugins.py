"""A plan as the arrays that other runtimes' pooling kernels take."""

import numpy as np

from gpu_prep.bev_plan.format1 import decode_entries
from gpu_prep.bev_plan.header import CellLists
from gpu_prep.core.specs import PlanShape


def to_bev_pool_v2(shape: PlanShape, order: str, lists: CellLists) -> dict[str, np.ndarray]:
    output_indices, entries, starts, lengths = _sort_by_output_index(shape, order, lists)
    arrays = {
        "ranks_depth": decode_entries(entries, shape),
        "ranks_feat": entries >> shape.depth_bits,
        "ranks_bev": output_indices,
        "interval_starts": starts,
        "interval_lengths": lengths,
    }
    return {name: array.astype(np.int32) for name, array in arrays.items()}


def to_cuda_bevfusion(shape: PlanShape, order: str, lists: CellLists) -> dict[str, np.ndarray]:
    if shape.nz != 1:
        raise ValueError(f"CUDA-BEVFusion's output has one z cell, but this plan has {shape.nz}")
    output_indices, entries, starts, lengths = _sort_by_output_index(shape, order, lists)
    points, unused = decode_entries(entries, shape), np.ones(shape.points, bool)
    unused[points] = False
    # Its buffer lists every frustum point, with those outside the grid first.
    indices = np.concatenate([np.flatnonzero(unused), points])
    begins = starts + (shape.points - len(points))
    intervals = np.column_stack([begins, begins + lengths, output_indices[starts]])
    return {"indices": indices.astype(np.uint32), "intervals": intervals.astype(np.int32)}


def _sort_by_output_index(shape: PlanShape, order: str, lists: CellLists) -> tuple[np.ndarray, ...]:
    """Sort by index in a [nZ, rows, columns] output. Return indices, entries, starts, lengths."""
    x, y, z = np.unravel_index(lists.cells, shape[4:])
    output_indices = z * (shape.nx * shape.ny) + (
        y * shape.nx + x if order == "yx" else x * shape.ny + y
    )
    permutation = np.argsort(output_indices, kind="stable")
    output_indices = output_indices[permutation]
    starts = np.flatnonzero(np.diff(output_indices, prepend=-1))
    return (
        output_indices,
        lists.entries[permutation],
        starts,
        np.diff(starts, append=len(output_indices)),
    )
