"""The check of a canvas, and the common faults of a device's scatter."""

from typing import Any

import numpy as np

from gpu_prep.ops.device_formats import untile_canvas
from gpu_prep.ops.scatter import LAYOUTS
from gpu_prep.ops.voxelize import voxelize_from_host
from gpu_prep.tools.verify import check, reference
from gpu_prep.tools.verify.check import Hypotheses, Hypothesis, RowSubset
from gpu_prep.tools.verify.dump import Dump, DumpFormatError, wrap_arrays
from gpu_prep.tools.verify.grids import compare_grids, read_grid, select_cells
from gpu_prep.tools.verify.settings import Setup
from gpu_prep.tools.verify.voxel_model import ravel_cells
from gpu_prep.tools.verify.voxel_rows import read_rows


class ScatterCheck(check.Check):
    """The pillars follow the dump's own coordinates if it has them, and otherwise the frame's."""

    def __init__(self, points: np.ndarray, dump: Dump, initial_setup: Setup, backend: str) -> None:
        if "pillars" not in dump:
            raise ValueError("checking a canvas needs the scatter's input: give --pillars")
        self.canvas, self.backend, config = dump["canvas"], backend, initial_setup.config
        if "coordinates" in dump:
            rows = read_rows(dump, initial_setup)
        else:
            out = voxelize_from_host([points], config, backend)
            rows = read_rows(wrap_arrays(out.arrays()), Setup(config))
        self.pillars = reference.read_pillars(dump["pillars"], len(rows.coordinates), initial_setup)
        self.keys, self.used = ravel_cells(rows.coordinates, config), rows.find_used_rows(config)
        self._expected: dict[Any, np.ndarray] = {}

    def compare(self, setup: Setup, subset: RowSubset = None) -> check.Comparison:
        grid, rows = self._read_actual(setup), self._select_rows(setup)
        key = setup.options.zero_point, "all-rows" in setup.assumed
        if key not in self._expected:
            cells = np.column_stack(np.divmod(self.keys[rows], grid.shape[1]))
            dense = setup.apply_changes({"layout": "nhwc"})
            canvas = reference.scatter(self.pillars[rows], cells, len(rows), dense, self.backend)
            self._expected[key] = canvas[0]

        def describe_source(y: int, x: int) -> str:
            return f"Source: pillar {rows[self.keys[rows] == y * grid.shape[1] + x][-1]}."

        expected, occupied = select_cells(self._expected[key], subset), self._get_occupancy(setup)
        return compare_grids(expected, grid, occupied, describe_source, setup, subset)

    def _read_actual(self, setup: Setup) -> np.ndarray:
        (rows, columns), layout = setup.config.canvas_size, setup.options.layout
        dtype, channels = self.pillars.dtype.name, self.pillars.shape[1]
        transposed = "transposed-canvas" in setup.assumed
        plane = (columns, rows) if transposed else (rows, columns)
        if layout != "mla-tiled":
            grid = read_grid(self.canvas, dtype, (*plane, channels), layout)
        elif dtype == "bfloat16" and channels % 16 == 0:
            grid = untile_canvas(self.canvas.to_shape("uint8", (1, *plane, 2 * channels)))[0]
        else:
            raise DumpFormatError("layout 'mla-tiled' needs bfloat16 and a multiple of 16 channels")
        return grid.swapaxes(0, 1) if transposed else grid

    def _get_occupancy(self, setup: Setup) -> np.ndarray:
        occupied = np.zeros(setup.config.canvas_size, bool)
        occupied.flat[self.keys[self._select_rows(setup)]] = True
        return occupied

    def list_faults(self, setup: Setup) -> Hypotheses:
        yield from check.list_alternatives(
            check.OTHER_LAYOUT, "layout", LAYOUTS, setup.options.layout
        )
        yield from map(check.assume, ("transposed-canvas", "all-rows"))

    def fit_parameters(self, setup: Setup) -> Hypotheses:
        empty = check.sample_evenly(np.flatnonzero(~self._get_occupancy(setup)), 1000)
        if self.pillars.dtype == np.int8 and len(empty):
            fill = int(np.median(select_cells(self._read_actual(setup), empty)))
            yield Hypothesis("the empty cells hold another zero point", {"zero_point": fill})

    def list_relaxations(self, setup: Setup) -> Hypotheses:
        yield check.assume("stale-cells")

    def _select_rows(self, setup: Setup) -> np.ndarray:
        """Return the rows that the device reads and whose coordinates are valid."""
        rows = np.arange(len(self.keys)) if "all-rows" in setup.assumed else self.used
        return rows[self.keys[rows] >= 0]
