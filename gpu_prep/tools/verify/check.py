"""The interface of the four ops' checks, and the comparison of values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from gpu_prep.tools.verify.settings import ASSUMPTIONS, Changes, Setup

OTHER_LAYOUT = "the dump has another layout"
RowSubset = np.ndarray | None  # the voxels, cells or points to compare, ascending; None for all


class Comparison(NamedTuple):
    """One comparison. A *row* is a voxel, a cell of a grid, or a frustum point."""

    score: tuple[int, int]  # the mismatches in which rows exist, and in their values
    mismatched_rows: np.ndarray
    used_rows: np.ndarray
    describe: Callable[[], str]  # where the two first differ, or what they agree on
    make_maps: Callable[[], Sequence[np.ndarray]]  # [y, x]: occupied and mismatched cells

    @property
    def same(self) -> bool:
        return not any(self.score)


class Hypothesis(NamedTuple):
    cause: str
    changes: Changes


Hypotheses = Iterator[Hypothesis]


class Check(ABC):
    """One op's part of a dump. The three kinds of hypothesis are tried in this order."""

    @abstractmethod
    def compare(self, setup: Setup, subset: RowSubset = None) -> Comparison:
        """Raises Misfit if the dump cannot be read with these settings."""

    @abstractmethod
    def list_faults(self, setup: Setup) -> Hypotheses:
        """Yield the common faults, each a fixed change of settings."""

    def fit_parameters(self, setup: Setup) -> Hypotheses:
        """Yield parameters and orders that are estimated from the dump."""
        return iter(())

    @abstractmethod
    def list_relaxations(self, setup: Setup) -> Hypotheses:
        """Yield less strict comparisons."""


def list_alternatives(cause: str, key: str, choices: Iterable[str], current: str) -> Hypotheses:
    """Yield a hypothesis for each other choice. `key` is as in `Changes`."""
    return (Hypothesis(cause, {key: choice}) for choice in choices if choice != current)


def assume(name: str, value: str = "") -> Hypothesis:
    return Hypothesis(ASSUMPTIONS[name][1], {f"assume {name}": value})


def override(cause: str, **keys: object) -> Hypothesis:
    return Hypothesis(cause, {f"set {key}": value for key, value in keys.items()})


def find_mismatches(expected: np.ndarray, actual: np.ndarray, setup: Setup) -> np.ndarray:
    """Return a mask of where the bits differ, or floats differ by more than the tolerance."""
    bits = f"u{expected.itemsize}"
    mismatches = expected.view(bits) != actual.view(bits)
    if expected.dtype != np.int8 and (setup.atol or setup.rtol):
        indices = np.unravel_index(np.flatnonzero(mismatches), mismatches.shape)
        with np.errstate(all="ignore"):
            pair = actual[indices].astype(float), expected[indices].astype(float)
            mismatches[indices] = ~np.isclose(*pair, setup.rtol, setup.atol, equal_nan=True)
    return mismatches


def list_tolerances(dtype: str, atols: tuple[float, ...]) -> Hypotheses:
    """Yield tolerances that cover a different order of operations, and no more."""
    if dtype != "int8":
        rtol = float(f"{max(1.5 * float(ml_dtypes.finfo(np.dtype(dtype)).eps), 1e-6):.1g}")
        cause = "floats differ in their last bits, as when a device sums or fuses in its own way"
        for atol in (0, *atols):
            yield Hypothesis(cause, {"rtol": rtol} | ({"atol": atol} if atol else {}))


def describe_tolerance(setup: Setup, dtype: str) -> str:
    if dtype == "int8" or not (setup.atol or setup.rtol):
        return "byte for byte"
    return f"to within {setup.atol:g} + {setup.rtol:g} of each value"


def describe_values(*pair: np.generic) -> str:
    """Format an expected and an actual INT8 code, or float with its bits."""
    texts = list(map(str, pair))
    for index, value in enumerate(pair if pair[0].dtype != np.int8 else ()):
        bits = int(np.array(value).view(f"u{value.itemsize}"))
        texts[index] += f" ({bits:#0{2 + 2 * value.itemsize}x})"
    return f"expected {texts[0]}, found {texts[1]}"


def sample_evenly(rows: np.ndarray, max_count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(int)]
