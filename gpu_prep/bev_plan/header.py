"""What both byte formats share: the header, the size limits, and a plan as plain lists."""

from typing import NamedTuple

import numpy as np

from gpu_prep.core.specs import PlanShape

MAGIC = 0x4C505642
HEADER_WORDS = 16
YX_TAG = (0x5859).to_bytes(4, "little")  # the last word of the header, in a plan of order "yx"
TAG_BYTES = slice(4 * HEADER_WORDS - 4, 4 * HEADER_WORDS)
MAX_CAMERAS = 2**12
MAX_FRUSTUM_POINTS = 2**25
MAX_CELLS = 2**24


class PlanError(ValueError):
    """Plan bytes that are truncated, inconsistent or not a plan."""


class CellLists(NamedTuple):
    """One sample's points in plan order, with the cell of each. Both are int32 [K]."""

    cells: np.ndarray
    entries: np.ndarray  # as described at PlanShape


def check_shape(shape: PlanShape, error: type[ValueError] = ValueError) -> None:
    if min(shape) < 1:
        raise error(f"a plan's dimensions must be positive: {shape}")
    if shape.cameras > MAX_CAMERAS or shape.points > MAX_FRUSTUM_POINTS or shape.cells > MAX_CELLS:
        raise error(
            f"a plan is limited to {MAX_CAMERAS:,} cameras, {MAX_FRUSTUM_POINTS:,} frustum points "
            f"and {MAX_CELLS:,} cells; this is {shape}"
        )


def write_header(version: int, shape: PlanShape, lengths: np.ndarray) -> np.ndarray:
    """Return the header words. `lengths` has each cell's point count."""
    header = np.zeros(HEADER_WORDS, "<u4")
    header[:11] = MAGIC, version, *shape, lengths.sum(), lengths.max()
    return header


def read_header(words: np.ndarray) -> tuple[int, PlanShape, int]:
    """Return the version, the shape and the number of points."""
    if len(words) < HEADER_WORDS:
        raise PlanError(f"the plan is truncated: its header alone takes {4 * HEADER_WORDS} bytes")
    magic, version, *dimensions, point_count = words[:10].tolist()
    if magic != MAGIC:
        raise PlanError(f"not a BEV plan: it starts with {magic:#010x}, not {MAGIC:#010x}")
    if version not in (1, 2):
        raise PlanError(f"the plan has format {version}; this release reads formats 1 and 2")
    shape = PlanShape(*dimensions)
    check_shape(shape, PlanError)
    if point_count > shape.points:
        raise PlanError(f"the plan claims {point_count:,} points of a frustum of {shape.points:,}")
    if point_count > len(words):
        raise PlanError(
            f"the plan is truncated: {point_count:,} points do not fit {len(words):,} words"
        )
    return version, shape, point_count


def check_no_repeats(entries: np.ndarray) -> None:
    ordered = np.sort(entries)
    if (ordered[1:] == ordered[:-1]).any():
        raise PlanError("the plan lists a frustum point twice")
