"""The comparison of two [y, x, C] grids, whose cells are numbered `y * columns + x`."""

from collections.abc import Callable

import numpy as np

from gpu_prep.tools.verify import check
from gpu_prep.tools.verify.dump import Tensor
from gpu_prep.tools.verify.settings import Setup


def compare_grids(
    expected: np.ndarray,
    grid: np.ndarray,
    occupied: np.ndarray,
    describe_source: Callable[[int, int], str],
    setup: Setup,
    subset: check.RowSubset,
) -> check.Comparison:
    """Compare `expected`, a result of `select_cells`, with the same cells of the dump's `grid`."""
    cells = np.arange(occupied.size) if subset is None else subset[subset < occupied.size]
    actual, used = select_cells(grid, subset), occupied.ravel()[cells]
    mismatches = check.find_mismatches(expected, actual, setup)
    if "stale-cells" in setup.assumed:
        mismatches &= used.reshape(*mismatches.shape[:2], 1)
    mask, count = np.asarray(mismatches.any(axis=2)), int(np.count_nonzero(mismatches))
    invalid = cells[mask.ravel()]

    def describe() -> str:
        if not count:
            tolerance = check.describe_tolerance(setup, expected.dtype.name)
            return f"all {occupied.shape[0]} x {occupied.shape[1]} cells, {tolerance}"
        y, x = divmod(int(invalid[0]), occupied.shape[1])
        index = y, x, int(mismatches[y, x].argmax())
        values = check.describe_values(expected[index], actual[index])
        source = describe_source(y, x) if occupied[y, x] else "That cell should be empty."
        return (
            f"cell (y, x) = ({y}, {x}), channel {index[2]}: {values}.\n{source}\n"
            f"In all, {count:,} values in {len(invalid):,} of {occupied.size:,} cells differ."
        )

    return check.Comparison((0, count), invalid, cells[used], describe, lambda: (occupied, mask))


def select_cells(grid: np.ndarray, subset: check.RowSubset) -> np.ndarray:
    """Return the whole grid, or the cells of `subset` as a grid of one row."""
    rows, columns = grid.shape[:2]
    return grid if subset is None else grid[divmod(subset[subset < rows * columns], columns)][None]


def read_grid(tensor: Tensor, dtype: str, shape: tuple[int, ...], layout: str) -> np.ndarray:
    """Read [rows, columns, C] from a file in the layout "nhwc" or "nchw"."""
    if layout == "nchw":
        return tensor.to_shape(dtype, (1, shape[2], *shape[:2]))[0].transpose(1, 2, 0)
    return tensor.to_shape(dtype, (1, *shape))[0]
