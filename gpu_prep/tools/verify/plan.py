"""The check of a plan's bytes, and the common faults of a device's geometry."""

import functools
from typing import Any

import numpy as np

from gpu_prep.bev_plan.format1 import decode_entries
from gpu_prep.bev_plan.header import PlanError
from gpu_prep.bev_plan.plan import BevPlan, extract_cell_lists
from gpu_prep.tools.verify import check
from gpu_prep.tools.verify.check import Comparison, Hypotheses, Hypothesis
from gpu_prep.tools.verify.dump import DumpFormatError, Tensor
from gpu_prep.tools.verify.frustum import PLAN_FAULTS, Frustum, map_points_to_cells
from gpu_prep.tools.verify.settings import Setup


class PlanCheck(check.Check):
    """Two plans agree if each point is in one cell. Format 1 also fixes the order in a cell.

    `plan` is None if the bytes are corrupt.
    """

    def __init__(self, frustum: Frustum, tensor: Tensor) -> None:
        self.frustum, self.source, self.error = frustum, tensor.source, ""
        self.plan: BevPlan | None = None
        try:
            self.plan = BevPlan.from_bytes(tensor.array.tobytes())
        except PlanError as error:
            self.error = str(error)

    def compare(self, setup: Setup, subset: check.RowSubset = None) -> Comparison:
        plan, shape, empty = self.plan, self.frustum.shape, np.empty(0, int)
        if plan is None:
            blank = np.zeros((shape.ny, shape.nx), bool)
            text = f"the plan's own structure: {self.error}."
            return Comparison((1, 0), empty, empty, lambda: text, lambda: (blank, blank))
        if plan.shape != shape:
            raise DumpFormatError(
                f"{self.source} is a plan for {plan.shape}, but the settings give {shape}"
            )
        headers = []
        if setup.options.plan_format not in (None, plan.format):
            headers.append(f"expected format {setup.options.plan_format}, found {plan.format}")
        if plan.order == "yx" != setup.config.order:  # bytes without the tag serve either order
            headers.append("expected order xy, found the tag of order yx")

        subset = None if subset is None else subset[subset < shape.points]
        points = np.arange(shape.points) if subset is None else subset
        expected = self.frustum.compute_cells(setup, subset)
        actual = self._cells if subset is None else self._cells[subset]
        moved = np.flatnonzero(expected != actual)
        if setup.atol:
            moved = moved[~self._is_within_tolerance(setup, points[moved], actual[moved])]
        is_ordered = plan.format == 1 and setup.match != "unordered"
        unsorted = self._unsorted_cells if is_ordered else empty

        def describe() -> str:
            if headers:
                return f"the header: {'; '.join(headers)}."
            if len(moved):
                return self._describe_point(setup, points[moved[0]], expected[moved[0]], len(moved))
            if len(unsorted):
                cell = self._format_cell(unsorted[0])
                return (
                    f"{cell}, whose points do not rise as format 1 has them.\n"
                    f"In all, {len(unsorted):,} cells are in another order."
                )
            slack = f", to within {setup.atol:g} m" if setup.atol else ""
            return f"the cells of all {shape.points:,} frustum points{slack} (format {plan.format})"

        def make_maps() -> list[np.ndarray]:
            mismatches = np.concatenate([expected[moved], actual[moved], unsorted])
            maps = np.zeros((2, shape.nx * shape.ny), bool)
            for plane, cells in zip(maps, (expected, mismatches), strict=True):
                plane[cells[cells >= 0] // shape.nz] = True
            return [plane.reshape(shape.nx, shape.ny).T for plane in maps]

        score = len(moved), len(headers) + len(unsorted)
        return Comparison(score, points[moved], points[expected >= 0], describe, make_maps)

    def list_faults(self, setup: Setup) -> Hypotheses:
        if self.plan is not None:
            yield Hypothesis("the plan has the other format", {"plan_format": self.plan.format})
            yield check.override("the plan has the other order of axes", order=self.plan.order)
            yield from map(check.assume, PLAN_FAULTS)

    def list_relaxations(self, setup: Setup) -> Hypotheses:
        yield Hypothesis("the device orders a cell's points in its own way", {"match": "unordered"})
        for metres in (1e-5, 1e-4):
            cause = "points on a cell's edge fall to its other side, as in other float32 arithmetic"
            yield Hypothesis(cause, {"atol": metres})

    @functools.cached_property
    def _cells(self) -> np.ndarray:
        assert self.plan
        return map_points_to_cells(self.plan)

    @functools.cached_property
    def _unsorted_cells(self) -> np.ndarray:
        assert self.plan
        cells, entries = extract_cell_lists(self.plan, 0)
        falls = (np.diff(decode_entries(entries, self.plan.shape)) < 0) & (np.diff(cells) == 0)
        return np.unique(cells[1:][falls])

    def _is_within_tolerance(self, setup: Setup, points: Any, cells: Any) -> np.ndarray:
        """Whether each point could be in its cell, or outside, if it moved by the tolerance."""
        position = self.frustum.compute_positions(setup, points)
        grid = np.array(setup.config.nx)[:, None]
        slack = setup.atol / np.array(setup.config.dx)[:, None]
        round_cell = np.floor if "floored-cells" in setup.assumed else np.trunc
        least, most = round_cell(position - slack), round_cell(position + slack)
        actual = np.array(np.unravel_index(cells.clip(0), setup.config.nx))
        inside = ((least <= actual) & (actual <= most)).all(axis=0)
        return np.where(cells < 0, ((least < 0) | (most >= grid)).any(axis=0), inside)

    def _describe_point(self, setup: Setup, point: int, cell: int, total: int) -> str:
        shape = self.frustum.shape
        index = tuple(map(int, np.unravel_index(point, shape[:4])))
        position = self.frustum.compute_positions(setup, np.array([point]))[:, 0]
        return (
            f"frustum point {point}, (camera, depth, row, column) = {index}: expected "
            f"{self._format_cell(cell)}, found {self._format_cell(self._cells[point])}.\n"
            f"It lies at ({', '.join(map(str, position))}) cells from the grid's corner.\n"
            f"In all, {total:,} of {shape.points:,} points differ."
        )

    def _format_cell(self, cell: int) -> str:
        if cell < 0:
            return "no cell"
        return f"cell (x, y, z) = {tuple(map(int, np.unravel_index(cell, self.frustum.shape[4:])))}"
