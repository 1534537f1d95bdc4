"""Dynamic voxelization, which keeps every point, and reductions over its voxels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArraySpec, ArrayT, get_dtype_name
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.clouds import MAX_CLOUD_POINTS, as_cloud_list, check_config, validate_clouds
from gpu_prep.ops.operator import create_dynamic_size, define_operator
from gpu_prep.ops.voxelize import infer_count_outputs

REDUCTIONS = ("sum", "mean", "max")
MAX_CHANNELS = 2**16


@dataclass(frozen=True, eq=False)
class DynamicVoxels(Generic[ArrayT]):
    """The voxels of a batch, packed. Points are counted through the clouds one after another.

    `reduce_voxels` relies on these arrays as they were returned, so do not write to them.

    Attributes:
        point_voxel: int32 [N]: each point's row in the arrays below, or -1 if it was dropped.
        coordinates: int32 [P,4]: batch, z, y, x.
        num_points: int32 [P].
        count: int32 [B].
        dropped: int32 [B,4], as in `Voxels`.
    """

    point_voxel: ArrayT
    coordinates: ArrayT
    num_points: ArrayT
    count: ArrayT
    dropped: ArrayT
    _order: ArrayT = field(repr=False)  # int32 [N]: points, each voxel's adjacent and ascending
    _spans: ArrayT = field(repr=False)  # int32 [P,2]: each voxel's start and length in `_order`

    def arrays(self) -> dict[str, ArrayT]:
        """The five public arrays, by name."""
        return {name: array for name, array in vars(self).items() if not name.startswith("_")}


def dynamic_voxelize(
    points: ArrayT | Sequence[ArrayT],
    config: VoxelConfig,
    backend: str | None = None,
    *,
    max_voxels: int | None = None,
) -> DynamicVoxels[ArrayT]:
    """Number the voxels by first appearance, as `voxelize` does, with no cap on their points.

    Args:
        points: one [N,F] cloud, a list of them, or a [B,N,F] array.
        config: only its columns, grid, bounds and `max_points` apply.
        backend: "cpu" or "triton". By default, the one for the data's device.
        max_voxels: a cap on each cloud's voxels. By default there is none.

    Returns:
        Each point's voxel, and the voxels' coordinates and sizes.
    """
    check_config(config)
    limit = MAX_CLOUD_POINTS if max_voxels is None else max_voxels
    limit = checks.validate_int("max_voxels", limit, 1)
    clouds = as_cloud_list(points)
    return DynamicVoxels(
        *_dynamic_voxelize(backend, clouds=clouds, config=config, max_voxels=limit)
    )


def _infer_voxel_outputs(clouds: list[Array], voxel_count: int | None = None) -> list[ArraySpec]:
    """The fields of `DynamicVoxels`."""
    voxels = create_dynamic_size() if voxel_count is None else voxel_count
    points = sum(cloud.shape[0] for cloud in clouds)
    specs = [ArraySpec(shape, "int32") for shape in ((points,), (voxels, 4), (voxels,))]
    return [*specs, *infer_count_outputs(len(clouds)), specs[0], ArraySpec((voxels, 2), "int32")]


@define_operator(_infer_voxel_outputs, inputs=["clouds"])
def _dynamic_voxelize(
    ctx: BackendContext, clouds: list[Array], config: VoxelConfig, max_voxels: int
) -> list[Array]:
    clouds, _ = validate_clouds(ctx, clouds, config, None)
    spec = config.spec._replace(
        dynamic=True,
        max_voxels=max_voxels,
        slots=MAX_CLOUD_POINTS,
        overflow="drop",
        packed=True,
        flat=False,
        coordinate_width=4,
    )
    kernels = ctx.get_kernels("voxelize")
    count, dropped = ctx.allocate_all(infer_count_outputs(len(clouds)))
    assignment = kernels.assign_voxels(clouds, None, spec, count, dropped)
    voxel_counts = count.tolist()
    specs = _infer_voxel_outputs(clouds, sum(voxel_counts))
    point_voxel, coordinates, num_points, order, spans = ctx.allocate_all(specs[:3] + specs[5:])
    kernels.emit_voxels(assignment, spec, voxel_counts, None, coordinates, num_points)
    ctx.get_kernels("dynamic").index_points(assignment, point_voxel, order, spans)
    return [point_voxel, coordinates, num_points, count, dropped, order, spans]


def reduce_voxels(
    values: ArrayT,
    voxels: DynamicVoxels[ArrayT],
    reduction: str = "mean",
    backend: str | None = None,
) -> ArrayT:
    """Reduce a value for each point to one for each voxel, with gradients for torch.

    Args:
        values: floats of [N,C], a row for each point that `dynamic_voxelize` was given.
        voxels: from `dynamic_voxelize`.
        reduction: "sum", "mean" or "max". A sum is float32, from +0.0, in input order, and a mean
            divides it by the number of points. A maximum is NaN if any value is, and its gradient
            goes to the first point that attains it.
        backend: "cpu" or "triton". By default, the one for the data's device.

    Returns:
        [P,C], of the type of `values`.
    """
    reduction = checks.validate_choice("reduction", reduction, REDUCTIONS)
    if not isinstance(voxels, DynamicVoxels):
        raise TypeError(f"voxels must come from dynamic_voxelize, got {type(voxels).__name__}")
    tables = voxels.point_voxel, voxels._order, voxels._spans
    return reduce_segments(backend, values, *tables, reduction).reduced


class Reduction(NamedTuple):
    reduced: Array
    argmax_indices: Array  # for "max", the point that gave each element; otherwise it has no rows


def _infer_reduction(values: Array, order: Array, spans: Array, reduction: str) -> Reduction:
    dtype = checks.validate_choice("the dtype of values", get_dtype_name(values), checks.DTYPES[:3])
    if values.ndim != 2 or values.shape[0] != order.shape[0]:
        raise ValueError(f"values must have shape [{order.shape[0]}, C], got {list(values.shape)}")
    voxel_count, channels = spans.shape[0], values.shape[1]
    return Reduction(
        ArraySpec((voxel_count, channels), dtype),
        ArraySpec((voxel_count if reduction == "max" else 0, channels), "int32"),
    )


def _compute_value_gradient(
    grad_reduced: Array, point_voxel: Array, spans: Array, argmax_indices: Array, reduction: str
) -> tuple[Array]:
    """Each point gathers its voxel's gradient, so nothing is accumulated."""
    import torch

    if reduction == "mean":
        grad_reduced = (grad_reduced.float() / spans[:, 1:].float()).to(grad_reduced.dtype)
    pad = torch.nn.functional.pad  # dropped points read a first row of zeros
    grad_values = pad(grad_reduced, (0, 0, 1, 0))[point_voxel + 1]
    if reduction == "max":
        points = torch.arange(point_voxel.shape[0], device=grad_values.device)[:, None]
        is_argmax = pad(argmax_indices, (0, 0, 1, 0))[point_voxel + 1] == points
        grad_values = torch.where(is_argmax, grad_values, 0)
    return (grad_values,)


@define_operator(
    _infer_reduction,
    inputs=["values", "order", "spans"],
    differentiable=["values"],
    backward=_compute_value_gradient,
)
def reduce_segments(
    ctx: BackendContext,
    values: Array,
    point_voxel: Array,
    order: Array,
    spans: Array,
    reduction: str,
) -> Reduction:
    """Reduce each span of `values[order]`. Only the gradient reads `point_voxel`."""
    specs = _infer_reduction(values, order, spans, reduction)
    checks.validate_int("the number of channels", values.shape[1], 1, MAX_CHANNELS)
    reduced, argmax_indices = ctx.allocate_all(specs)
    values = ctx.to_contiguous(values, specs.reduced.dtype)
    ctx.get_kernels("dynamic").reduce(values, order, spans, reduction, reduced, argmax_indices)
    return Reduction(reduced, argmax_indices)
