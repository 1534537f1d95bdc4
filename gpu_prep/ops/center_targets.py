"""CenterPoint's training targets: a heatmap, and each box's cell and regression values."""

import math
from collections.abc import Sequence
from typing import Generic

from typing_extensions import NamedTuple  # typing's cannot be generic before Python 3.11

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, ArraySpec, ArrayT
from gpu_prep.core.target_specs import MAX_RADIUS, CenterSpec, HeatmapGrid, RadiusCoefficients
from gpu_prep.ops import labelled_boxes
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import define_operator
from gpu_prep.ops.samples import is_z_bottom

MAX_CLASSES = 2**10
MAX_HEATMAP_SIDE = 2**22  # float32 holds every half cell up to here
MAX_HEATMAP_ELEMENTS = 2**31 - 1


class CenterTargets(NamedTuple, Generic[ArrayT]):
    """What `build_center_targets` returns. Row k of `cells` and `values` is box k of the sample.

    Attributes:
        heatmap: float32 [B, class_count, H, W], which is 1 at each box's cell.
        cells: int32 [B,K]: `row * W + column`, or -1 for padding and for a skipped box.
        values: float32 [B,K,8], or [B,K,10] with velocities: the centre's x and y offset in its
            cell, z, the logarithms of length, width and height, the heading's sine and cosine, vx
            and vy. They are zero where `cells` is -1.
    """

    heatmap: ArrayT
    cells: ArrayT
    values: ArrayT


class CenterOptions(NamedTuple):
    """The validated settings of `build_center_targets`."""

    class_count: int
    stride: int
    clamp: bool
    min_radius: int
    min_overlap: float
    z_is_bottom: bool
    check: bool


def build_center_targets(
    boxes: ArrayT | Sequence[ArrayT],
    labels: ArrayLike | Sequence[object],
    config: VoxelConfig,
    class_count: int,
    stride: int,
    outside: str = "skip",
    *,
    min_radius: int = 2,
    min_overlap: float = 0.1,
    z: str = "centre",
    check: bool = True,
    backend: str | None = None,
) -> CenterTargets[ArrayT]:
    """Build CenterPoint's training targets for a batch, without synchronizing.

    A box is skipped if its label is negative, or its length or width is not positive.

    Args:
        boxes: one sample's [K,7] or wider, a list of them, or a padded [B,K,7] array. Of nine or
            more columns, the eighth and ninth are vx and vy.
        labels: each box's class index from 0, in the structure of `boxes`. They may be on the host.
        config: its range and voxel size define the grid.
        class_count: the heatmap's channels.
        stride: voxels per heatmap cell. H and W are the grid's size divided by it, rounded down.
        outside: "skip" skips a box whose cell is off the grid, as mmdetection3d does. "clamp" moves
            its centre to the border, as OpenPCDet does.
        min_radius: the smallest half-width of a Gaussian, in cells.
        min_overlap: the IoU in CornerNet's radius formula, above 0 and below 1.
        z: "centre" or "bottom": what a box's z is. The target is always the centre.
        check: raise for a non-finite box, or a label of `class_count` or more, in host arrays.
            Without it, and on a GPU, such a box is skipped.
        backend: "cpu" or "triton". By default, the one for the boxes' device.

    Returns:
        The targets, which have a batch axis even for one sample. K is the most boxes in a sample.
    """
    boxes, labels = labelled_boxes.list_samples(boxes, labels)
    min_overlap = checks.validate_float("min_overlap", min_overlap)
    if not 0 < min_overlap < 1:
        raise ValueError(f"min_overlap must be above 0 and below 1, got {min_overlap}")
    validate_config(config)
    options = CenterOptions(
        class_count=checks.validate_int("class_count", class_count, 1, MAX_CLASSES),
        stride=checks.validate_int("stride", stride, 1),
        clamp=checks.validate_choice("outside", outside, ("skip", "clamp")) == "clamp",
        min_radius=checks.validate_int("min_radius", min_radius, 0, MAX_RADIUS),
        min_overlap=min_overlap,
        z_is_bottom=is_z_bottom(z),
        check=bool(check),
    )
    return _build_center_targets(
        backend, boxes=boxes, labels=labels, config=config, options=options
    )


def validate_config(config: VoxelConfig) -> None:
    if not isinstance(config, VoxelConfig):
        raise TypeError(
            f"config must be a VoxelConfig, such as load_config returns; got {config!r}"
        )


def compute_heatmap_size(config: VoxelConfig, stride: int) -> tuple[int, int]:
    """Return the rows and columns of the config's grid at `stride`."""
    rows, columns = config.grid[1] // stride, config.grid[0] // stride
    if not (1 <= rows <= MAX_HEATMAP_SIDE and 1 <= columns <= MAX_HEATMAP_SIDE):
        raise ValueError(
            f"stride={stride} divides the config's grid of {config.grid[1]} x {config.grid[0]} "
            f"into {rows} x {columns} cells; each side must be from 1 to {MAX_HEATMAP_SIDE}"
        )
    return rows, columns


def _describe_outputs(
    padded_shape: tuple[int, int, int], config: VoxelConfig, options: CenterOptions
) -> CenterTargets:
    batch_size, box_count, box_columns = padded_shape
    heatmap_shape = batch_size, options.class_count, *compute_heatmap_size(config, options.stride)
    if math.prod(heatmap_shape) > MAX_HEATMAP_ELEMENTS:
        raise ValueError(
            f"the heatmap may have at most {MAX_HEATMAP_ELEMENTS} elements, got "
            f"{list(heatmap_shape)} from class_count and stride={options.stride}"
        )
    return CenterTargets(
        ArraySpec(heatmap_shape, "float32"),
        ArraySpec((batch_size, box_count), "int32"),
        ArraySpec((batch_size, box_count, 10 if box_columns >= 9 else 8), "float32"),
    )


def _infer_outputs(
    boxes: list[Array], labels: list[Array], config: VoxelConfig, options: CenterOptions
) -> CenterTargets:
    return _describe_outputs(labelled_boxes.infer_padded_shape(boxes, labels), config, options)


@define_operator(_infer_outputs, inputs=["boxes"])
def _build_center_targets(
    ctx: BackendContext,
    boxes: list[Array],
    labels: list[Array],
    config: VoxelConfig,
    options: CenterOptions,
) -> CenterTargets:
    labels = list(map(labelled_boxes.to_array, labels))
    if labelled_boxes.is_replayable(boxes, *labels):
        return CenterTargets(*ctx.run_cached(_launch_targets, boxes, labels, config, options))
    return CenterTargets(*_launch_targets(ctx, boxes, labels, config, options))


def _launch_targets(
    ctx: BackendContext,
    boxes: list[Array],
    labels: list[Array],
    config: VoxelConfig,
    options: CenterOptions,
) -> list[Array]:
    shape = labelled_boxes.infer_padded_shape(boxes, labels)
    outputs = _describe_outputs(shape, config, options)
    padded_boxes, padded_labels = labelled_boxes.pad_batch(ctx, boxes, labels, shape)
    if options.check:
        labelled_boxes.validate_values(
            "boxes", padded_boxes, "labels", padded_labels, options.class_count, "class_count"
        )
    (rows, columns), low, size = outputs.heatmap.shape[2:], config.spec.lo, config.spec.size
    grid = HeatmapGrid(low[0], low[1], size[0], size[1], float(options.stride), rows, columns)
    # The frameworks compute these three in float64, and torch then rounds them.
    overlap = options.min_overlap
    factors = map(checks.to_float32, (-2 * overlap, overlap - 1, 16 * overlap))
    radius = RadiusCoefficients._make((*factors, options.min_radius))
    spec = CenterSpec(grid, radius, options.class_count, options.clamp, options.z_is_bottom)
    targets = ctx.allocate_all(outputs)
    ctx.get_kernels("center_targets").build_targets(padded_boxes, padded_labels, spec, *targets)
    return targets
