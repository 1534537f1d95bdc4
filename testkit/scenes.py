"""What a training framework brings beside the points: boxes, objects to paste, and ranks."""

import dataclasses

import numpy as np

import gpu_prep as gp
from gpu_prep.bev_plan.format1 import decode_entries
from gpu_prep.bev_plan.plan import extract_cell_lists
from testkit import workloads

SIZES = np.array([[4.6, 1.9, 1.7], [6.9, 2.5, 2.8], [11, 2.9, 3.5], [0.7, 0.7, 1.8], [2, 0.8, 1.5]])
GROUND = -1.8  # metres, below the sensor


def simulate_boxes(cloud: np.ndarray, count: int = 40, seed: int = 0) -> np.ndarray:
    """float32 [count,9] with velocities, standing on the ground at points of `cloud`."""
    rng = np.random.default_rng(seed)
    distance = np.hypot(cloud[:, 0], cloud[:, 1])
    weights = np.where((distance > 4) & (distance < 50), distance, 1e-9).astype(np.float64)
    centres = cloud[rng.choice(len(cloud), count, p=weights / weights.sum()), :2]
    sizes = rng.choice(SIZES, count) * rng.uniform(0.9, 1.1, (count, 3))
    motion = rng.uniform((-np.pi, -5, -5), (np.pi, 5, 5), (count, 3))
    return np.column_stack([centres, GROUND + sizes[:, 2] / 2, sizes, motion]).astype(np.float32)


def simulate_objects(boxes: np.ndarray, columns: int, each: int = 300, seed: int = 0) -> np.ndarray:
    """float32 [len(boxes) * each, columns]: points inside each box in turn."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(boxes, each, 0)
    along, across, up = (rng.uniform(-0.49, 0.49, (len(rows), 3)) * rows[:, 3:6]).T
    cos, sin = np.cos(rows[:, 6]), np.sin(rows[:, 6])
    points = rng.uniform(0, 0.45, (len(rows), columns)).astype(np.float32)
    offsets = np.column_stack([along * cos - across * sin, along * sin + across * cos, up])
    points[:, :3] = rows[:, :3] + offsets
    return points


def make_batch_plan(view: gp.BevView, samples: int) -> gp.BevPlan:
    """A plan in BEVDet's order, with another augmentation for each sample."""
    matrices = np.stack([gp.random_matrix(b, flip_x=0.5, turn=0.39) for b in range(samples)])
    view = dataclasses.replace(view, order="yx")
    return workloads.build_plan([*workloads.load_calibration()[:3], matrices], view)


def compute_bevdet_ranks(plan: gp.BevPlan) -> list[np.ndarray]:
    """A plan as BEVPoolv2's ranks of depth, feat and the BEV, and its intervals."""
    shape, parts = plan.shape, []
    for b in range(plan.samples):
        cells, entries = extract_cell_lists(plan, b)
        x, y, z = np.unravel_index(cells, shape[4:])
        of_depth = decode_entries(entries, shape) + b * shape.points
        of_bev = ((b * shape.nz + z) * shape.ny + y) * shape.nx + x
        parts.append([of_depth, (entries >> shape.depth_bits) + b * shape.pixels, of_bev])
    ranks = np.concatenate(parts, 1)
    ranks = ranks[:, np.argsort(ranks[2], kind="stable")]
    intervals = np.unique(ranks[2], return_index=True, return_counts=True)[1:]
    return [np.ascontiguousarray(rows, np.int32) for rows in (*ranks, *intervals)]
