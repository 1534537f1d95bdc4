"""Pillar scatter: find each cell's pillar, and write the canvas once."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, ArraySpec, get_dtype_name, to_numpy
from gpu_prep.core.quantized import Quantized, unwrap_quantized
from gpu_prep.core.specs import ScatterSpec
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import define_operator, is_exporting_onnx, is_tracing

FeaturesT = TypeVar("FeaturesT", bound=ArrayLike | Quantized)

LAYOUTS = ("nhwc", "nchw", "mla-tiled")
UNUSED_ROW = 0, -1, -1, -1  # in Horizon's coordinates
MAX_ROWS = 2**25
MAX_CANVAS_CELLS = 2**30
MAX_CANVAS_ELEMENTS = 2**34
MAX_CHANNELS = 2**16


class CanvasOptions(NamedTuple):
    rows: int
    columns: int
    fill: int
    layout: str
    check: bool
    distinct: bool = False  # no two rows have the same cell


class ScatterOutputs(NamedTuple):
    canvas: Array
    cell_of_row: Array  # the flat cell that each feature row was written to, or -1


def pillar_scatter(
    features: FeaturesT,
    coordinates: ArrayLike,
    count: int | Sequence[int] | ArrayLike | None,
    rows: int,
    columns: int,
    zero_point: int | None = None,
    layout: str = "nhwc",
    backend: str | None = None,
    *,
    check: bool = True,
) -> FeaturesT:
    """Copy each pillar's features to its cell of a dense canvas. Of two for one cell, the later.

    Args:
        features: [P,C] or [B,M,C], plain or `Quantized`; further axes of length 1 are ignored.
        coordinates: any form that `voxelize` gives.
        count: the rows to read from each cloud, as in `out.count`. Its length is the batch size.
            With Horizon's [B,1,M,4] coordinates it may be None, which skips their unused rows.
        rows: the canvas's height H, the first of `config.canvas_size`.
        columns: its width W.
        zero_point: what empty cells hold. By default that of `Quantized` features, or 0.
        layout: "nhwc", "nchw" or "mla-tiled".
        backend: "cpu" or "triton". By default, the one for the data's device.
        check: raise on a bad coordinate or count. On a GPU that synchronizes, so it is
            skipped under graph capture. Unchecked, a bad row is left out.

    Returns:
        [B,H,W,C] or [B,C,H,W], of the features' type and with their quantization parameters;
        or for "mla-tiled", uint8 [B,H,W,2C].
    """
    array, fill = unwrap_quantized("features", features, zero_point, per_channel=True)
    layout = checks.validate_choice("layout", layout, LAYOUTS)
    rows, columns = checks.validate_int("rows", rows, 1), checks.validate_int("columns", columns, 1)
    packed = len(getattr(coordinates, "shape", ())) == 2 and coordinates.shape[1] == 4
    if packed and type(count) is int and count != coordinates.shape[0]:
        raise ValueError(
            "count is each cloud's number of pillars, as in `out.count`, and not the batch "
            f"size; for one cloud it must be {coordinates.shape[0]}, got {count}"
        )
    options = CanvasOptions(rows, columns, fill, layout, bool(check))
    if is_exporting_onnx():
        import torch

        from gpu_prep.ops import onnx_forms

        count = None if count is None else torch.as_tensor(count).to(array.device)
        spec = _validate_inputs(array, coordinates, count, options)
        canvas = onnx_forms.scatter_pillars(array, coordinates, count, spec, layout)
    else:
        if count is not None and is_tracing():  # a CUDA graph would fix a value on the host
            import torch

            count = torch.as_tensor(count).to(array.device)
        canvas = scatter_pillars(backend, array, coordinates, count, options).canvas
    if isinstance(features, Quantized):
        axis = None if features.axis is None else 1 if layout == "nchw" else 3
        canvas = Quantized(canvas, features.scale, features.zero_point, axis)
    return canvas


def _infer_outputs(
    features: Array, coordinates: Array, count: Array | None, options: CanvasOptions
) -> ScatterOutputs:
    batch, channels = _get_batch_size(coordinates, count), features.shape[-1]
    rows, columns, dtype = options.rows, options.columns, get_dtype_name(features)
    if options.layout == "nchw":
        canvas = ArraySpec((batch, channels, rows, columns), dtype)
    elif options.layout == "nhwc":
        canvas = ArraySpec((batch, rows, columns, channels), dtype)
    else:
        canvas = ArraySpec((batch, rows, columns, 2 * channels), "uint8")
    return ScatterOutputs(canvas, ArraySpec((math.prod(features.shape[:-1]),), "int32"))


def _compute_feature_gradient(
    grad_canvas: Array,
    cell_of_row: Array,
    features_shape: Sequence[int],
    options: CanvasOptions,
    backend: str | None,
) -> tuple[Array]:
    rows = gather_cells(backend, grad_canvas, cell_of_row, options.layout)
    return (rows.view(features_shape),)


@define_operator(
    _infer_outputs,
    inputs=["features", "coordinates"],
    differentiable=["features"],
    backward=_compute_feature_gradient,
)
def scatter_pillars(
    ctx: BackendContext,
    features: Array,
    coordinates: Array,
    count: Array | None,
    options: CanvasOptions,
) -> ScatterOutputs:
    if count is not None:
        count = count if hasattr(count, "__dlpack__") else np.asarray(count)
        count = ctx.copy_to_device("count", count)
    arguments = features, coordinates, count, options
    canvas, cell_of_row, faults = ctx.run_cached(_launch_scatter, *arguments)
    if options.check and not ctx.is_capturing() and any(faults.tolist()):
        rows = to_numpy(_flatten_rows(ctx.to_index_array(coordinates)))
        count = None if count is None else count.reshape(-1)
        raise ValueError(_describe_fault(rows, count, _validate_inputs(*arguments)))
    return ScatterOutputs(canvas, cell_of_row)


def _launch_scatter(
    ctx: BackendContext,
    features: Array,
    coordinates: Array,
    count: Array | None,
    options: CanvasOptions,
) -> tuple[Array, Array, Array]:
    spec = _validate_inputs(features, coordinates, count, options)
    canvas, cell_of_row = ctx.allocate_all(_infer_outputs(features, coordinates, count, options))
    features = _flatten_rows(ctx.to_contiguous(features, get_dtype_name(features)))
    coordinates = _flatten_rows(ctx.to_index_array(coordinates))
    if count is not None:
        count = ctx.to_index_array(count if count.ndim == 1 else count.reshape(-1))
    kernels = ctx.get_kernels("scatter")
    faults = kernels.scatter(features, coordinates, count, spec, canvas, cell_of_row)
    return canvas, cell_of_row, faults


def _flatten_rows(array: Array) -> Array:
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def _infer_gathered(canvas: Array, cell_of_row: Array, layout: str) -> ArraySpec:
    channels = canvas.shape[1 if layout == "nchw" else 3]
    return ArraySpec((cell_of_row.shape[0], channels), get_dtype_name(canvas))


@define_operator(_infer_gathered, inputs=["canvas", "cell_of_row"])
def gather_cells(ctx: BackendContext, canvas: Array, cell_of_row: Array, layout: str) -> Array:
    """[rows, C]: each row's cell of `canvas`, or zeros for a cell of -1."""
    spec = _infer_gathered(canvas, cell_of_row, layout)
    plane_size = canvas.shape[2] * canvas.shape[3] if layout == "nchw" else 0
    canvas, rows = ctx.to_contiguous(canvas, spec.dtype), ctx.allocate(*spec)
    ctx.get_kernels("scatter").gather(canvas, cell_of_row, plane_size, rows)
    return rows


def _get_batch_size(coordinates: Array, count: Array | None) -> int:
    if count is not None:
        return math.prod(count.shape)
    if coordinates.ndim != 4 or coordinates.shape[-1] != 4:
        raise ValueError(
            "count=None needs Horizon's [B,1,M,4] coordinates, which mark their unused rows; "
            f"coordinates {list(coordinates.shape)} need a count"
        )
    return coordinates.shape[0]


def check_canvas(
    clouds: int, rows: int, columns: int, channels: int, dtype: str, layout: str
) -> None:
    if layout == "mla-tiled" and (dtype != "bfloat16" or channels % 16):
        raise ValueError(
            "layout 'mla-tiled' needs bfloat16 features and a multiple of 16 channels, "
            f"got {channels} of {dtype}"
        )
    cells = clouds * rows * columns
    if cells > MAX_CANVAS_CELLS or cells * channels > MAX_CANVAS_ELEMENTS:
        raise ValueError(
            f"{clouds} canvases of {rows} x {columns} x {channels} are past the limit of "
            f"{MAX_CANVAS_CELLS:,} cells and {MAX_CANVAS_ELEMENTS:,} elements"
        )


def _validate_inputs(
    features: Array, coordinates: Array, count: Array | None, options: CanvasOptions
) -> ScatterSpec:
    """Check the shapes and dtypes."""
    (rows, columns, fill, layout), clouds = options[:4], int(_get_batch_size(coordinates, count))
    for name, values in (("coordinates", coordinates), ("count", count)):
        if values is not None and "int" not in get_dtype_name(values):
            raise TypeError(f"{name} must hold integers, got {get_dtype_name(values)}")
    dtype = checks.validate_choice("the dtype of features", get_dtype_name(features), checks.DTYPES)
    if features.ndim < 2 or coordinates.ndim < 2 or coordinates.shape[-1] not in (2, 3, 4):
        raise _make_shape_error(features, coordinates, clouds)
    checks.validate_int("the length of count", clouds, 1)
    channels = checks.validate_int(
        "the number of channels", int(features.shape[-1]), 1, MAX_CHANNELS
    )
    check_canvas(clouds, rows, columns, channels, dtype, layout)
    packed = coordinates.ndim == 2 and coordinates.shape[1] == 4
    feature_rows = _count_rows_per_cloud(features, 1 if packed else clouds)
    coordinate_rows = _count_rows_per_cloud(coordinates, 1 if packed else clouds)
    if feature_rows is None or coordinate_rows is None:
        raise _make_shape_error(features, coordinates, clouds)
    # Horizon's features keep their alignment padding, which its coordinates do not have.
    horizon = coordinates.ndim == 4 and coordinates.shape[3] == 4
    if feature_rows < coordinate_rows if horizon else feature_rows != coordinate_rows:
        raise _make_shape_error(features, coordinates, clouds)
    if (1 if packed else clouds) * coordinate_rows > MAX_ROWS:
        raise ValueError(f"coordinates {list(coordinates.shape)} has more than {MAX_ROWS:,} rows")
    return ScatterSpec(
        clouds,
        rows,
        columns,
        int(packed),
        feature_rows,
        coordinate_rows,
        int(layout == "nchw"),
        fill,
        int(options.distinct),
    )


def _count_rows_per_cloud(array: Array, clouds: int) -> int | None:
    """M, if the axes before the last are [clouds, M] and any number of length 1."""
    axes = tuple(array.shape[:-1])
    if clouds > 1:
        if axes[0] != clouds or len(axes) < 2:
            return None
        axes = axes[1:]
    if len(axes) > 1 and sum(1 for length in axes if length != 1) > 1:
        return None
    return math.prod(axes)


def _make_shape_error(features: Array, coordinates: Array, clouds: int) -> ValueError:
    return ValueError(
        f"features {list(features.shape)} and coordinates {list(coordinates.shape)} do not fit "
        f"each other and a count of length {clouds}: expected [B,M,C] with [B,M,2..4] or "
        "[B,1,M,4], or packed [P,C] with [P,4]"
    )


def _describe_fault(coordinates: np.ndarray, count: Array | None, spec: ScatterSpec) -> str:
    capacity, start = spec.coordinate_rows, 0
    for cloud, used in enumerate([capacity] * spec.clouds if count is None else count.tolist()):
        available = capacity - start if spec.packed else capacity
        if not 0 <= used <= available:
            return f"count[{cloud}] is {used}, outside 0..{available}"
        rows = coordinates[start : start + used]
        width, batch = rows.shape[1], cloud if spec.packed else 0
        low, high = (batch, 0, 0, 0)[-width:], (batch + 1, 1, spec.height, spec.width)[-width:]
        outside = ((rows < low) | (rows >= high)).any(axis=1)
        bad = np.flatnonzero(outside & (count is not None or (rows != UNUSED_ROW).any(axis=1)))
        if len(bad):
            names = ", ".join(("batch", "z", "y", "x")[-width:])
            return (
                f"row {bad[0]} of cloud {cloud} has ({names}) = {tuple(rows[bad[0]].tolist())}, "
                f"outside the canvas, which runs from {low} to {tuple(n - 1 for n in high)}"
            )
        start += used if spec.packed else capacity
    return "coordinates or count changed during the call"
