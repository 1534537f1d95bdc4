"""The boxes and labels of a batch: validation, and conversion to one padded array of each."""

import sys
from typing import Any

import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, get_array_kind, get_device, get_dtype_name, to_numpy
from gpu_prep.core.sample_specs import MAX_HEADING
from gpu_prep.ops import batches
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.clouds import MAX_BATCH_CLOUDS
from gpu_prep.ops.samples import MAX_BOXES, MAX_COLUMNS


def list_samples(boxes: Any, labels: Any) -> tuple[list[Array], list[Any]]:
    """Return one entry per sample of a ragged batch, or a single entry for any one array."""
    if hasattr(boxes, "shape"):
        return [boxes], [labels]
    samples = batches.split_batch("boxes", boxes)
    for sample in samples:
        if len(sample.shape) > 2:
            raise ValueError(f"each sample of boxes must be [K, 7+], got {list(sample.shape)}")
    if not isinstance(labels, (list, tuple)):
        raise TypeError(f"labels must be a list when boxes is one, got {type(labels).__name__}")
    if len(labels) != len(samples):
        raise ValueError(f"labels has {len(labels)} samples, but boxes has {len(samples)}")
    return samples, list(labels)


def infer_padded_shape(boxes: list[Array], labels: list[Array]) -> tuple[int, int, int]:
    """Validate shapes and dtypes. Return the batch size, the boxes per sample and the columns."""
    columns = next((sample.shape[-1] for sample in boxes if len(sample.shape) > 1), 7)
    box_count = 0
    for sample, sample_labels in zip(boxes, labels, strict=True):
        shape = (0, columns) if tuple(sample.shape) == (0,) else tuple(sample.shape)
        if len(shape) not in (2, 3) or not 7 <= shape[-1] <= MAX_COLUMNS:
            raise ValueError(
                f"boxes must be [K, C] or [B, K, C] with C from 7 to {MAX_COLUMNS}, "
                f"got {list(shape)}"
            )
        if shape[-1] != columns:
            raise ValueError(f"boxes has samples of {columns} and of {shape[-1]} columns")
        validate_rows("boxes", sample, "labels", sample_labels, shape[:-1])
        box_count = _compute_maximum(box_count, shape[-2])
    batch_size = shape[0] if len(shape) == 3 else len(boxes)
    if not 1 <= batch_size <= MAX_BATCH_CLOUDS:
        raise ValueError(f"boxes must have 1 to {MAX_BATCH_CLOUDS} samples, got {batch_size}")
    if batch_size * box_count > MAX_BOXES:
        raise ValueError(
            f"boxes may have at most {MAX_BOXES} rows once padded, got {batch_size} x {box_count}"
        )
    return batch_size, box_count, columns


def _compute_maximum(a: Any, b: Any) -> Any:
    """On symbolic sizes, `max` would make torch.compile recompile for each order of the lengths."""
    return max(a, b) if type(a) is type(b) is int else sys.modules["torch"].sym_max(a, b)


def validate_rows(
    name: str, rows: Array, labels_name: str, labels: Array, expected_shape: tuple[int, ...]
) -> None:
    """Validate the dtypes of boxes or anchors and their labels, and the shape of the labels."""
    if tuple(labels.shape) != expected_shape:
        raise ValueError(
            f"{labels_name} must have shape {list(expected_shape)} to match {name}, "
            f"got {list(labels.shape)}"
        )
    if not get_dtype_name(rows).startswith(("float", "bfloat", "int", "uint")):
        raise TypeError(f"{name} must hold real numbers, got dtype {get_dtype_name(rows)}")
    if not get_dtype_name(labels).startswith(("int", "uint")) and 0 not in expected_shape:
        raise TypeError(f"{labels_name} must hold integers, got dtype {get_dtype_name(labels)}")


def to_array(value: Any) -> Array:
    return value if hasattr(value, "shape") else np.asarray(value)


def is_replayable(boxes: list[Array], *label_arrays: Array) -> bool:
    """Whether to use `run_cached`. The shapes and addresses of a ragged batch rarely repeat."""
    return len(boxes) == 1 and all(get_array_kind(a) == "torch" for a in (*boxes, *label_arrays))


def pad_batch(
    ctx: BackendContext, boxes: list[Array], labels: list[Array], shape: tuple[int, int, int]
) -> tuple[Array, Array]:
    """Return float32 [B, K, C] boxes and [B, K] labels, on the host if all inputs are there."""
    if ctx.device != "cpu" and all(get_device(array) == "cpu" for array in (*boxes, *labels)):
        boxes, labels = list(map(to_numpy, boxes)), list(map(to_numpy, labels))
        with BackendContext("cpu", boxes) as host_ctx:
            return pad_batch(host_ctx, boxes, labels, shape)
    dtype = "int32" if all(get_dtype_name(array) == "int32" for array in labels) else "int64"
    boxes = [to_dense(ctx, "boxes", array, "float32") for array in boxes]
    labels = [to_dense(ctx, "labels", array, dtype) for array in labels]
    if len(boxes) == 1:
        return boxes[0].reshape(shape), labels[0].reshape(shape[:2])
    boxes = [array if array.ndim == 2 else array.reshape(0, shape[2]) for array in boxes]
    padded_boxes = ctx.allocate((*shape[:2], 9 if shape[2] >= 9 else 7), "float32")
    padded_labels = ctx.allocate(shape[:2], dtype)
    ctx.get_kernels("labelled_boxes").pad_batch(boxes, labels, padded_boxes, padded_labels)
    return padded_boxes, padded_labels


def to_dense(ctx: BackendContext, name: str, array: Array, dtype: str) -> Array:
    """`array` on the call's device and contiguous. An upload does not synchronize."""
    if ctx.device != "cpu" and get_device(array) == "cpu":
        array = to_numpy(array)
    return ctx.to_contiguous(ctx.copy_to_device(name, array), dtype)


def validate_values(
    name: str, rows: Array, labels_name: str, labels: Array, label_count: int, bound_name: str
) -> None:
    """Refuse a label of `label_count` or more, and a non-finite row whose label is not negative.

    Arrays on a GPU are not validated, since that would synchronize.
    """
    if get_device(rows) != "cpu" or get_device(labels) != "cpu" or 0 in labels.shape:
        return
    rows, labels = to_numpy(rows), to_numpy(labels)
    if labels.max() >= label_count:
        index = [int(i) for i in np.unravel_index(labels.argmax(), labels.shape)]
        raise ValueError(
            f"{labels_name}{index} is {labels.max()}, but labels start at 0 and must be below "
            f"{bound_name}, which is {label_count}"
        )
    if rows.min() >= -MAX_HEADING and rows.max() <= MAX_HEADING:
        return
    is_valid = (np.abs(rows[..., :6]) <= checks.FLOAT32_MAX).all(-1)
    is_valid &= np.abs(rows[..., 6]) <= MAX_HEADING
    for index in np.argwhere(~is_valid & (labels >= 0))[:1].tolist():
        raise ValueError(
            f"{name}{index} must be finite, with a heading of at most {MAX_HEADING:g} radians, "
            f"got {rows[tuple(index)][:7].tolist()}"
        )
