"""Validation of the box arrays of `convert_boxes`, `compute_box_iou` and `apply_nms`."""

import math
from typing import Any

import numpy as np

from gpu_prep.core.arrays import Array, get_dtype_name, to_numpy
from gpu_prep.core.sample_specs import MAX_HEADING

MAX_BOXES = 2**23  # in one array or batch
MAX_BOX_COLUMNS = 2**7


def require_array(name: str, value: Any) -> None:
    if not hasattr(value, "shape"):
        raise TypeError(f"{name} must be an array or a list of arrays, got {type(value).__name__}")


def validate_boxes(name: str, boxes: Array, ndims: tuple[int, ...] = (2, 3)) -> None:
    """Validate the shape and dtype. This reads no element."""
    shape = boxes.shape
    if len(shape) not in ndims or not 7 <= shape[-1] <= MAX_BOX_COLUMNS:
        raise ValueError(
            f"{name} must have {' or '.join(map(str, ndims))} dimensions and 7 to "
            f"{MAX_BOX_COLUMNS} columns, got shape {list(shape)}"
        )
    if (count := math.prod(shape[:-1])) > MAX_BOXES:
        raise ValueError(f"{name} must have at most {MAX_BOXES:,} boxes, got {count:,}")
    if not (dtype := get_dtype_name(boxes)).startswith(("float", "bfloat", "int", "uint")):
        raise TypeError(f"{name} must have a real dtype, got {dtype}")


def validate_box_values(name: str, boxes: Array) -> None:
    """Raise for the first invalid box of a float32 array. On a GPU this synchronizes."""
    values = to_numpy(boxes)[..., :7]
    invalid = ~np.isfinite(values).all(-1) | (np.abs(values[..., 6]) > MAX_HEADING)
    if invalid.any():
        index = np.argwhere(invalid)[0].tolist()
        raise ValueError(
            f"the first 7 columns of {name} must be finite in float32, with |heading| <= "
            f"{MAX_HEADING:g}, got {name}{index} = {values[tuple(index)].tolist()}"
        )
