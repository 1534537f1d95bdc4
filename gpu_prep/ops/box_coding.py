"""Between boxes and a head's outputs: residuals relative to anchors, and CenterPoint's maps.

These are plain torch operations, which autograd and `torch.compile` handle themselves. Other kinds
of array are converted around the call.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic

from typing_extensions import NamedTuple  # typing's cannot be generic before Python 3.11

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayT, to_torch
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.center_targets import compute_heatmap_size, validate_config
from gpu_prep.ops.samples import is_z_bottom

HEADING_CODES = ("difference", "cos-sin")
MIN_SIZE = 1e-5  # metres; OpenPCDet's lower bound, which keeps the residuals of padding finite


class Detections(NamedTuple, Generic[ArrayT]):
    """What `decode_center_boxes` returns, by descending score.

    Attributes:
        boxes: float32 [B,K,7], or [B,K,9] with velocities.
        scores: float32 [B,K].
        labels: int64 [B,K]: class indices from 0.
    """

    boxes: ArrayT
    scores: ArrayT
    labels: ArrayT


def encode_box_residuals(
    boxes: ArrayT, anchors: ArrayT, *, heading: str = "difference", z: str = "centre"
) -> ArrayT:
    """Encode boxes relative to anchors, as SECOND and PointPillars do.

    The x and y offsets are divided by the anchor's diagonal, and the z offset by its height. Each
    size becomes the logarithm of its ratio to the anchor's. Further columns become differences.

    Args:
        boxes: [...,7] or wider.
        anchors: the same columns. Their leading axes broadcast with those of `boxes`.
        heading: "difference" subtracts the headings. "cos-sin" subtracts their cosines and their
            sines, which takes one more column.
        z: "centre" or "bottom": what the z of both is.

    Returns:
        The residuals, in float32 or a wider input type.
    """
    cos_sin = checks.validate_choice("heading", heading, HEADING_CODES) == "cos-sin"
    encode = functools.partial(_encode_residuals, cos_sin=cos_sin, z_is_bottom=is_z_bottom(z))
    return _call_with_tensors(encode, boxes=boxes, anchors=anchors)[0]


def decode_box_residuals(
    residuals: ArrayT, anchors: ArrayT, *, heading: str = "difference", z: str = "centre"
) -> ArrayT:
    """Decode residuals to boxes. This is the inverse of `encode_box_residuals`.

    Args:
        residuals: [...,7] or wider, with one more column than `anchors` for "cos-sin".
        anchors: [...,7] or wider. Their leading axes broadcast with those of `residuals`.
        heading: "difference" or "cos-sin", as in `encode_box_residuals`.
        z: "centre" or "bottom": what the z of the anchors and of the result is.

    Returns:
        The boxes, in float32 or a wider input type.
    """
    cos_sin = checks.validate_choice("heading", heading, HEADING_CODES) == "cos-sin"
    decode = functools.partial(_decode_residuals, cos_sin=cos_sin, z_is_bottom=is_z_bottom(z))
    return _call_with_tensors(decode, residuals=residuals, anchors=anchors)[0]


def decode_center_boxes(
    heatmap: ArrayT,
    values: ArrayT,
    config: VoxelConfig,
    stride: int,
    max_boxes: int = 500,
    *,
    z: str = "centre",
) -> Detections[ArrayT]:
    """Decode the highest-scoring cells of a centre head to boxes, without synchronizing.

    Equal scores are taken in the order of class, row and column. A NaN score comes first.

    Args:
        heatmap: [B, classes, H, W]: scores or logits, which are returned as they are.
        values: [B,8,H,W], or [B,10,H,W] with velocities, in the order of `CenterTargets.values`.
        config: its range and voxel size define the grid.
        stride: voxels per heatmap cell.
        max_boxes: K, the boxes per sample, unless the heatmap has fewer elements.
        z: "centre" or "bottom": what the z of the result is.

    Returns:
        The candidates for `apply_nms`.
    """
    validate_config(config)
    decode = functools.partial(
        _decode_centers,
        config=config,
        stride=checks.validate_int("stride", stride, 1),
        max_boxes=checks.validate_int("max_boxes", max_boxes, 1),
        z_is_bottom=is_z_bottom(z),
    )
    return Detections(*_call_with_tensors(decode, heatmap=heatmap, values=values))


def _call_with_tensors(function: Callable[..., list[Any]], **arrays: Array) -> list[Any]:
    """Call `function` on the arrays as tensors, and return its results in the arrays' kind."""
    import torch

    for name, array in arrays.items():
        if not hasattr(array, "shape"):
            raise TypeError(f"{name} must be an array, got {type(array).__name__}")
    if all(isinstance(array, torch.Tensor) for array in arrays.values()):
        if len({array.device for array in arrays.values()}) > 1:
            devices = {name: str(array.device) for name, array in arrays.items()}
            raise TypeError(f"the arrays must be on one device, got {devices}")
        return function(*arrays.values())
    with BackendContext(None, list(arrays.values())) as ctx:
        results = function(*map(to_torch, arrays.values()))
        return [ctx.to_caller_array(ctx.to_backend_array(result)) for result in results]


def _promote_rows(
    name: str, rows: Array, anchors: Array, extra_columns: int
) -> tuple[Array, Array]:
    """Validate the shapes, and return both tensors in a common type of at least float32."""
    import torch

    if anchors.ndim < 1 or anchors.shape[-1] < 7:
        raise ValueError(f"anchors must have 7 or more columns, got shape {list(anchors.shape)}")
    columns = anchors.shape[-1] + extra_columns
    pairs = zip(rows.shape[:-1][::-1], anchors.shape[:-1][::-1], strict=False)
    if rows.shape[-1:] != (columns,) or any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(
            f"{name} must have {columns} columns, and leading axes that broadcast with those of "
            f"anchors {list(anchors.shape)}; got shape {list(rows.shape)}"
        )
    dtype = torch.promote_types(torch.promote_types(rows.dtype, anchors.dtype), torch.float32)
    if dtype.is_complex:
        raise TypeError(f"{name} and anchors must be real, got {rows.dtype} and {anchors.dtype}")
    return rows.to(dtype), anchors.to(dtype)


def _split_box(box: Array, z_is_bottom: bool) -> tuple[Array, Array, Array]:
    """Return the centre, the sizes, and the scale of an offset from an anchor."""
    import torch

    sizes = box[..., 3:6].clamp_min(MIN_SIZE)
    length, width, height = sizes.split(1, -1)
    center = (
        torch.cat([box[..., :2], box[..., 2:3] + height / 2], -1) if z_is_bottom else box[..., :3]
    )
    diagonal = (length * length + width * width).sqrt()
    return center, sizes, torch.cat([diagonal, diagonal, height], -1)


def _encode_residuals(
    boxes: Array, anchors: Array, cos_sin: bool, z_is_bottom: bool
) -> list[Array]:
    import torch

    boxes, anchors = _promote_rows("boxes", boxes, anchors, 0)
    center, sizes, _ = _split_box(boxes, z_is_bottom)
    anchor_center, anchor_sizes, scale = _split_box(anchors, z_is_bottom)
    parts = [(center - anchor_center) / scale, (sizes / anchor_sizes).log()]
    if cos_sin:
        heading, anchor_heading = boxes[..., 6:7], anchors[..., 6:7]
        parts += [heading.cos() - anchor_heading.cos(), heading.sin() - anchor_heading.sin()]
    return [torch.cat([*parts, boxes[..., 6 + cos_sin :] - anchors[..., 6 + cos_sin :]], -1)]


def _decode_residuals(
    residuals: Array, anchors: Array, cos_sin: bool, z_is_bottom: bool
) -> list[Array]:
    import torch

    residuals, anchors = _promote_rows("residuals", residuals, anchors, int(cos_sin))
    anchor_center, anchor_sizes, scale = _split_box(anchors, z_is_bottom)
    center, sizes = (
        residuals[..., :3] * scale + anchor_center,
        residuals[..., 3:6].exp() * anchor_sizes,
    )
    parts = [center[..., :2], center[..., 2:] - sizes[..., 2:] / 2] if z_is_bottom else [center]
    if cos_sin:
        cos = residuals[..., 6:7] + anchors[..., 6:7].cos()
        sin = residuals[..., 7:8] + anchors[..., 6:7].sin()
        parts += [sizes, torch.atan2(sin, cos), residuals[..., 8:] + anchors[..., 7:]]
    else:
        parts += [sizes, residuals[..., 6:] + anchors[..., 6:]]
    return [torch.cat(parts, -1)]


def _select_top_scores(scores: Array, count: int) -> Array:
    """Return the indices of each row's highest float32 scores, with ties by ascending index.

    `topk` leaves the order of ties open, so each score's bits and index form a unique int64 key.
    """
    import torch

    bits = (scores.detach() + 0.0).view(torch.int32)  # the sum turns -0.0 into 0.0
    keys = torch.where(scores.isnan(), checks.INT32_MAX, bits ^ ((bits >> 31) & checks.INT32_MAX))
    keys = keys.long().mul_(2**32).sub_(torch.arange(scores.shape[1], device=scores.device))
    return keys.topk(count).indices


def _decode_centers(
    heatmap: Array,
    values: Array,
    config: VoxelConfig,
    stride: int,
    max_boxes: int,
    z_is_bottom: bool,
) -> list[Array]:
    import torch

    rows, columns = compute_heatmap_size(config, stride)
    if heatmap.ndim != 4 or heatmap.shape[2:] != (rows, columns):
        raise ValueError(
            f"heatmap must be [B, classes, {rows}, {columns}] for this config and stride={stride}, "
            f"got {list(heatmap.shape)}"
        )
    batch_size = heatmap.shape[0]
    if values.shape not in ((batch_size, 8, rows, columns), (batch_size, 10, rows, columns)):
        raise ValueError(
            f"values must be [{batch_size}, 8 or 10, {rows}, {columns}], got {list(values.shape)}"
        )
    if not (heatmap.is_floating_point() and values.is_floating_point()):
        raise TypeError(
            f"heatmap and values must be floating-point, got {heatmap.dtype} and {values.dtype}"
        )
    scores = heatmap.flatten(1).float()
    indices = _select_top_scores(scores, min(max_boxes, scores.shape[1]))
    cells = indices % (rows * columns)
    selected = values.flatten(2).gather(2, cells[:, None].expand(-1, values.shape[1], -1)).float()
    x_offset, y_offset, z, _, _, _, sin, cos, *velocity = selected.unbind(1)
    x = (cells % columns + x_offset) * stride * config.voxel_size[0] + config.point_cloud_range[0]
    y = (cells // columns + y_offset) * stride * config.voxel_size[1] + config.point_cloud_range[1]
    length, width, height = selected[:, 3:6].exp().unbind(1)
    z = z - height / 2 if z_is_bottom else z
    boxes = torch.stack([x, y, z, length, width, height, torch.atan2(sin, cos), *velocity], -1)
    return [boxes, scores.gather(1, indices), indices // (rows * columns)]
