"""3-D boxes: the point-in-box test, and transforming boxes with their points."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArraySpec, ArrayT
from gpu_prep.core.sample_specs import UNBOUNDED, AugmentationSpec
from gpu_prep.ops import batches, samples
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.matrices import pack_matrices
from gpu_prep.ops.operator import define_operator, is_tracing
from gpu_prep.ops.samples import PerSample

Margin = float | Sequence[float]

MAX_MASK_ELEMENTS = 2**31  # points times boxes, in a batch


@overload
def points_in_boxes(
    points: ArrayT,
    boxes: PerSample,
    margin: Margin = ...,
    z: str = ...,
    backend: str | None = ...,
    *,
    all_boxes: bool = ...,
    check: bool = ...,
) -> ArrayT: ...
@overload
def points_in_boxes(
    points: Sequence[ArrayT],
    boxes: PerSample,
    margin: Margin = ...,
    z: str = ...,
    backend: str | None = ...,
    *,
    all_boxes: bool = ...,
    check: bool = ...,
) -> list[ArrayT]: ...
def points_in_boxes(
    points: ArrayT | Sequence[ArrayT],
    boxes: PerSample,
    margin: Margin = 0.0,
    z: str = "centre",
    backend: str | None = None,
    *,
    all_boxes: bool = False,
    check: bool = True,
) -> ArrayT | list[ArrayT]:
    """Find the first box that contains each point, or every box that does.

    In a batch, `boxes` and `margin` are given once for all clouds, or once for each.

    Args:
        points: one [N,F] cloud with x, y, z first, a list of them, or a [B,N,F] array.
        boxes: [M,7] or wider: x, y, z, length, width, height, heading. They may be on the host.
            A row of zeros is padding, and contains no point.
        margin: metres added at each of a box's four sides, but not above or below it.
        z: "centre" or "bottom": the point that a box's z refers to.
        backend: "cpu" or "triton". By default, the one for the points' device.
        all_boxes: return a mask of each box's points, whatever other boxes overlap it.
        check: validate the values of arrays that are on a GPU too. That synchronizes, so it is
            skipped under graph capture.

    Returns:
        int32 [N]: the box's row, or -1. A list of clouds gives a list, and [B,N,F] gives [B,N].
        With `all_boxes`, bool [M,N], or a list of those for a batch.
    """
    clouds = batches.split_batch("points", points)
    sample_boxes = batches.broadcast_to_samples("boxes", boxes, len(clouds), 2)
    margins = batches.broadcast_to_samples("margin", margin, len(clouds), 0)
    results = _points_in_boxes(
        backend,
        clouds=clouds,
        boxes=sample_boxes,
        margins=[float(value) for value in margins] if is_tracing() else margins,
        z=z,
        all_boxes=bool(all_boxes),
        check=bool(check),
    )
    if not batches.is_batch(points):
        return results[0]
    return results if all_boxes else batches.split_like(results[0], points)


def _infer_membership(
    clouds: list[Array], boxes: Sequence[Any], all_boxes: bool
) -> list[ArraySpec]:
    if not all_boxes:
        return [ArraySpec((sum([cloud.shape[0] for cloud in clouds]),), "int32")]
    counts = [0 if rows is None else np.shape(rows)[0] for rows in boxes]
    pairs = zip(counts, clouds, strict=True)
    return [ArraySpec((count, cloud.shape[0]), "bool") for count, cloud in pairs]


@define_operator(_infer_membership, inputs=["clouds"])
def _points_in_boxes(
    ctx: BackendContext,
    clouds: list[Array],
    boxes: list[Array | None],
    margins: Sequence[float],
    z: str,
    all_boxes: bool,
    check: bool,
) -> list[Array]:
    """Return one array for the concatenated clouds, or with `all_boxes` one mask per cloud."""
    options = z, all_boxes, *margins
    return list(samples.run_unchecked_cached(ctx, _classify_points, clouds, options, check, boxes))


def _classify_points(
    ctx: BackendContext, clouds: list[Array], options: tuple[Any, ...], check: bool, *boxes: Any
) -> list[Array]:
    z, all_boxes, *margins = options
    z_is_bottom = samples.is_z_bottom(z)
    sizes = samples.validate_clouds("points", clouds)
    packed_boxes, offsets = samples.pack_boxes(ctx, "boxes", boxes, check)
    specs = [
        AugmentationSpec(
            offsets[b], offsets[b + 1], z_is_bottom, False, False, False, margin, UNBOUNDED
        )
        for b, margin in enumerate(map(samples.validate_margin, margins))
    ]
    if all_boxes:
        size = sum((s.end_box - s.first_box) * n for s, n in zip(specs, sizes, strict=True))
        checks.validate_int("points times boxes with all_boxes=True", size, 0, MAX_MASK_ELEMENTS)
    clouds = [samples.to_float32(ctx, "points", cloud, check) for cloud in clouds]
    results = ctx.allocate_all(_infer_membership(clouds, boxes, all_boxes))
    kernels = ctx.get_kernels("boxes")
    if all_boxes:
        for cloud, spec, mask in zip(clouds, specs, results, strict=True):
            kernels.classify_points(cloud, packed_boxes, spec, mask)
    else:
        kernels.find_boxes(clouds, packed_boxes, specs, results[0])
    return results


@overload
def augment_boxes(
    boxes: ArrayT,
    matrix: PerSample,
    z: str = ...,
    backend: str | None = ...,
    *,
    velocity: bool | None = ...,
    check: bool = ...,
) -> ArrayT: ...
@overload
def augment_boxes(
    boxes: Sequence[ArrayT],
    matrix: PerSample,
    z: str = ...,
    backend: str | None = ...,
    *,
    velocity: bool | None = ...,
    check: bool = ...,
) -> list[ArrayT]: ...
def augment_boxes(
    boxes: ArrayT | Sequence[ArrayT],
    matrix: PerSample,
    z: str = "centre",
    backend: str | None = None,
    *,
    velocity: bool | None = None,
    check: bool = True,
) -> ArrayT | list[ArrayT]:
    """Transform boxes as `augment` transforms points: centres, sizes, headings and velocities.

    Args:
        boxes: one sample's [M,7] or wider, a list of them, or a [B,M,7] array. A row of zeros is
            padding, and stays zero.
        matrix: [4,4], for all samples or for each, made of flips, a rotation about z, one scale
            and a translation. It may be on the host.
        z: "centre" or "bottom": the point that a box's z refers to.
        backend: "cpu" or "triton". By default, the one for the boxes' device.
        velocity: whether columns 7 and 8 are vx and vy. Other columns are copied. By default they
            are if both exist, and values that look like a class or a track id are refused.
        check: validate the values of arrays that are on a GPU too. That synchronizes, so it is
            skipped under graph capture.

    Returns:
        float32 boxes, in the structure of `boxes`. Headings are not wrapped.
    """
    if velocity is not None and not isinstance(velocity, bool):
        raise TypeError(f"velocity must be True, False or None, got {velocity!r}")
    rows: Any = boxes
    if isinstance(rows, (list, tuple)):
        rows = _reshape_empty_samples(rows)
    elif getattr(rows, "shape", None) == (0,):
        rows = rows.reshape(0, 7)
    arrays = batches.split_batch("boxes", rows)
    matrices = batches.broadcast_to_samples("matrix", matrix, len(arrays), 2)
    result = _augment_boxes(
        backend, boxes=arrays, matrices=matrices, z=z, velocity=velocity, check=bool(check)
    )
    return batches.split_like(result, rows) if batches.is_batch(rows) else result


def _reshape_empty_samples(boxes: Sequence[Any]) -> list[Any]:
    """Give a sample with no boxes, such as `[]` or an array of shape [0], the others' columns."""
    arrays = [rows for rows in boxes if hasattr(rows, "shape")]
    tables = [rows for rows in arrays if len(rows.shape) == 2]
    tables = [rows for rows in tables if rows.shape[0] > 0] or tables
    if tables:
        empty = tables[0][:0]
    else:
        empty = (arrays or [np.empty(0, np.float32)])[0].reshape(-1)[:0].reshape(0, 7)
    return [empty if batches.is_empty(rows) else rows for rows in boxes]


def _infer_boxes(boxes: list[Array]) -> ArraySpec:
    return ArraySpec((sum([rows.shape[0] for rows in boxes]), boxes[0].shape[-1]), "float32")


@define_operator(_infer_boxes, inputs=["boxes"])
def _augment_boxes(
    ctx: BackendContext,
    boxes: list[Array],
    matrices: list[Array | None],
    z: str,
    velocity: bool | None,
    check: bool,
) -> Array:
    options = z, velocity
    return samples.run_unchecked_cached(ctx, _transform_boxes, boxes, options, check, matrices)[0]


def _transform_boxes(
    ctx: BackendContext, boxes: list[Array], options: tuple[Any, ...], check: bool, *matrices: Any
) -> list[Array]:
    z_is_bottom, velocity = samples.is_z_bottom(options[0]), options[1]
    row_count, column_count = sum(samples.validate_rows("boxes", boxes, 7)), boxes[0].shape[-1]
    samples.validate_box_count(row_count)
    boxes = [samples.to_float32(ctx, "boxes", rows, check) for rows in boxes]
    if velocity and column_count < 9 and row_count:
        raise ValueError(f"velocity=True needs boxes of at least 9 columns, got {column_count}")
    has_velocity = column_count >= 9 and velocity is not False
    if has_velocity and velocity is None and (check or ctx.device == "cpu"):
        values = samples.read_values(ctx, samples.concatenate(ctx, "boxes", boxes), check)
        if values is not None:
            _validate_velocities(values[:, 7:9])
    packed_matrices = pack_matrices(ctx, matrices, check, "upright")
    result = ctx.allocate(*_infer_boxes(boxes))
    ctx.get_kernels("boxes").transform_boxes(
        boxes, packed_matrices, z_is_bottom, has_velocity, result
    )
    return [result]


def _validate_velocities(values: np.ndarray) -> None:
    """Refuse a column of integers from -1 up, which measured velocities [M,2] never are."""
    for axis, column in enumerate(values.T.tolist()):
        is_integer = all(value >= -1 and value.is_integer() for value in column)
        # One speed along x, as in a constructed example, is a velocity.
        if is_integer and max(column, default=0) > 0 and (values != (values[0, 0], 0)).any():
            raise ValueError(
                f"column {7 + axis} of boxes holds only integers, such as {max(column):g}, like a "
                "class or a track id. Pass velocity=False to copy columns 7 and 8, or "
                "velocity=True to rotate them as vx and vy"
            )
