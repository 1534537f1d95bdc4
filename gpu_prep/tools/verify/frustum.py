"""A model of the plan's geometry with injectable faults."""

import dataclasses
import functools
from typing import Any

import numpy as np

from gpu_prep.bev_plan.format1 import decode_entries, encode_entries
from gpu_prep.bev_plan.header import CellLists
from gpu_prep.bev_plan.plan import BevPlan, create_plan, extract_cell_lists
from gpu_prep.core.specs import PlanShape
from gpu_prep.tools.verify import reference
from gpu_prep.tools.verify.settings import Setup

f32: Any = np.float32
CALIBRATION_FAULTS = ("first-img-aug", "no-lidar-aug", "no-baseline")
PLAN_FAULTS = ("floored-cells", "reciprocal-cells", "swapped-cells", *CALIBRATION_FAULTS)


class Frustum:
    """One calibration. Points are numbered `((n * D + d) * fH + h) * fW + w`; plans are "xy"."""

    def __init__(self, matrices: list[np.ndarray], setup: Setup, backend: str) -> None:
        self.matrices, self.backend = matrices, backend
        self.view = dataclasses.replace(setup.config, order="xy")
        self._plans: dict[Any, BevPlan] = {}
        self.shape: PlanShape = self.get_plan(Setup(self.view)).shape

    def get_plan(self, setup: Setup) -> BevPlan:
        faults = tuple(name for name in PLAN_FAULTS if name in setup.assumed)
        key = setup.options.plan_format or 1, faults
        if key not in self._plans and not faults:
            faultless = Setup(self.view).apply_changes({"plan_format": key[0]})
            self._plans[key] = reference.build_plan(self.matrices, faultless, self.backend)
        elif key not in self._plans:
            points = np.arange(self.shape.points, dtype=np.int32)
            if key[0] == 2:  # by column, depth and row
                points = points.reshape(self.shape[:4]).transpose(0, 3, 1, 2).ravel()
            cells = self.compute_cells(setup, None)[points]
            lists = CellLists(cells[cells >= 0], encode_entries(points[cells >= 0], self.shape))
            self._plans[key] = create_plan(lists, self.shape)
        return self._plans[key]

    def compute_cells(self, setup: Setup, points: np.ndarray | None) -> np.ndarray:
        """Return the cell of these points, or of all; -1 for one outside the grid."""
        if setup.assumed.keys().isdisjoint(PLAN_FAULTS):
            return self._reference_cells if points is None else self._reference_cells[points]
        position = self.compute_positions(setup, points)
        x, y, z = np.nan_to_num(position.clip(-2, 2**25)).astype(np.int32)
        inside = position >= 0 if "floored-cells" in setup.assumed else position > -1
        inside &= position < f32(self.view.nx)[:, None]
        nx, ny, nz = self.view.nx
        cells = (y * nx + x if "swapped-cells" in setup.assumed else x * ny + y) * nz + z
        return np.where(inside.all(axis=0), cells, -1)

    @np.errstate(all="ignore")
    def compute_positions(self, setup: Setup, points: np.ndarray | None) -> np.ndarray:
        """Return float32 [3, points], in cells from the grid's corner."""
        poses, intrinsics, warps, lidar = self._apply_faults(setup)
        if points is None:
            camera, d, h, w = np.ogrid[tuple(map(slice, self.shape[:4]))]
        else:
            camera, d, h, w = np.unravel_index(points, self.shape[:4])
        samples = f32(self.view.xs)[w], f32(self.view.ys)[h], f32(self.view.ds)[d]
        # Each matrix is [row, column, camera], so it broadcasts over cameras or points.
        combined = np.array(_multiply(poses, _invert(intrinsics)))
        ray = _multiply(_invert(warps)[..., camera], _translate(samples, -warps[:, 3][:, camera]))
        ray = _translate((ray[0] * ray[2], ray[1] * ray[2], ray[2]), -intrinsics[:, 3][:, camera])
        xyz = _translate(_multiply(combined[..., camera], ray), poses[:, 3][:, camera])
        xyz = _translate(_multiply(lidar[..., 0], xyz), lidar[:, 3, 0])
        offsets = np.reshape(xyz, (3, -1)) - f32(self.view.numbers[:3])[:, None]
        size = f32(self.view.dx)[:, None]
        return offsets * (f32(1) / size) if "reciprocal-cells" in setup.assumed else offsets / size

    @functools.cached_property
    def _reference_cells(self) -> np.ndarray:
        return map_points_to_cells(self.get_plan(Setup(self.view)))

    def _apply_faults(self, setup: Setup) -> list[np.ndarray]:
        """Return each as [3, 4, cameras]."""
        padded = []
        for matrix in self.matrices:
            rows = matrix.reshape(-1, *matrix.shape[-2:])[:, :3].transpose(1, 2, 0)
            padded.append(np.pad(rows, [(0, 0), (0, 4 - rows.shape[1]), (0, 0)]))
        if "no-baseline" in setup.assumed:
            padded[1][:, 3] = 0
        if "first-img-aug" in setup.assumed:
            padded[2][:] = padded[2][..., :1]
        if "no-lidar-aug" in setup.assumed:
            padded[3][..., 0] = np.eye(3, 4)
        return padded


def map_points_to_cells(plan: BevPlan) -> np.ndarray:
    """Return each frustum point's cell in the plan, or -1."""
    lists, cells = extract_cell_lists(plan, 0), np.full(plan.shape.points, -1, np.int32)
    cells[decode_entries(lists.entries, plan.shape)] = lists.cells
    return cells


def _multiply(matrix: np.ndarray, vector: Any) -> list[np.ndarray]:
    return [row[0] * vector[0] + row[1] * vector[1] + row[2] * vector[2] for row in matrix]


def _translate(vector: Any, offset: np.ndarray) -> list[np.ndarray]:
    return [axis + shift for axis, shift in zip(vector, offset, strict=True)]


def _invert(matrix: np.ndarray) -> np.ndarray:
    """Return the float64 adjugate over the determinant, rounded once."""
    rows = matrix[:, :3].astype(float)
    columns = [np.cross(rows[(i + 1) % 3], rows[(i + 2) % 3], axis=0) for i in range(3)]
    (determinant,) = _multiply(rows[:1], columns[0])
    return (np.stack(columns, axis=1) / determinant).astype(f32)
