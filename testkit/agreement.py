"""Comparing our results with those of code that rounds and shuffles in its own way.

Such code puts a few points in a thousand across the edge of a cell. Each function raises, or
returns the share that agrees.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_prep.core.arrays import to_numpy


def _assert_fraction(share: float, min_fraction: float, what: str) -> float:
    if not share >= min_fraction:
        raise AssertionError(f"only {share:.3%} of the {what} agree")
    return float(share)


def assert_mostly_close(actual: Any, expected: Any, min_fraction: float = 0.99) -> float:
    """Of the values that are not zero in both, those within a thousandth."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    if actual.shape != expected.shape:
        raise AssertionError(f"the shapes {actual.shape} and {expected.shape} differ")
    used = (actual != 0) | (expected != 0)
    slack = 1e-4 * np.abs(expected[used]).mean()
    return _assert_fraction(
        np.isclose(actual[used], expected[used], 1e-3, slack).mean(), min_fraction, "values"
    )


def assert_same_boxes(actual: Any, expected: Any) -> None:
    """Headings may differ by whole turns."""
    difference = to_numpy(actual) - to_numpy(expected)
    difference[..., 6] = (difference[..., 6] + math.pi) % math.tau - math.pi
    np.testing.assert_allclose(difference, 0, atol=1e-4)


def assert_same_voxels(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """Packed features, coordinates and sizes, in any order, from below the cap on voxels.

    A full voxel keeps other points after another shuffle, so only its size is compared.
    """

    def by_cell(voxels: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        features, cells, sizes = map(to_numpy, voxels)
        sums = np.where(sizes[:, None] < features.shape[1], features.sum(1), 0)
        keys = cells.astype(np.int64) @ (1 << np.arange(48, -1, -16))
        return keys, np.column_stack([sizes, sums])

    (keys, rows), (other_keys, other_rows) = by_cell(actual), by_cell(expected)
    _, actual_rows, expected_rows = np.intersect1d(keys, other_keys, return_indices=True)
    agreeing = np.isclose(rows[actual_rows], other_rows[expected_rows], 1e-4, 1e-3).all(1).sum()
    return _assert_fraction(agreeing / max(len(keys), len(other_keys)), 0.998, "voxels")
