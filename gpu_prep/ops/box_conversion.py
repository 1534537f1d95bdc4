"""`convert_boxes`: the frameworks' box conventions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArraySpec, ArrayT
from gpu_prep.core.overlap_specs import ColumnMap
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.box_arrays import require_array, validate_boxes
from gpu_prep.ops.operator import define_operator


class Convention(NamedTuple):
    """How a convention differs from that of the other functions."""

    z_is_bottom: bool
    width_first: bool  # width precedes length, and the heading is -heading - pi/2
    heading_last: bool  # vx and vy precede the heading


CONVENTIONS = {
    "openpcdet": Convention(False, False, False),
    "mmdet3d": Convention(True, False, False),
    "bevfusion": Convention(True, True, False),
    "centerpoint": Convention(False, True, True),
}
Z_COLUMN, HEIGHT_COLUMN = 2, 5


@overload
def convert_boxes(boxes: ArrayT, source: str, target: str, backend: str | None = ...) -> ArrayT: ...
@overload
def convert_boxes(
    boxes: Sequence[ArrayT], source: str, target: str, backend: str | None = ...
) -> list[ArrayT]: ...
def convert_boxes(
    boxes: ArrayT | Sequence[ArrayT], source: str, target: str, backend: str | None = None
) -> ArrayT | list[ArrayT]:
    """Convert boxes from one framework's convention to another's. This is differentiable.

    Args:
        boxes: [N,C] with C >= 7, one box [C], a batch [B,N,C], or a list of arrays. With 9 or more
            columns they have vx and vy. Further columns are copied.
        source: the convention of `boxes`: "openpcdet", "mmdet3d", "bevfusion" or "centerpoint".
            Every other function takes "openpcdet".
        target: the convention of the result.
        backend: "cpu" or "triton". By default, the one for the data's device.

    Returns:
        float32 boxes in the form of the input. Headings are not wrapped.
    """
    source = checks.validate_choice("source", source, CONVENTIONS)
    target = checks.validate_choice("target", target, CONVENTIONS)
    converted = []
    for sample in boxes if isinstance(boxes, (list, tuple)) else [boxes]:
        require_array("boxes", sample)
        converted.append(map_box_columns(backend, sample, source, target, False))
    return converted if isinstance(boxes, (list, tuple)) else converted[0]


def shift_to_centre(name: str, boxes: Any, backend: str | None) -> Any:
    """Convert the argument `name`, whose z is the bottom of each box, to centres."""
    for sample in boxes if isinstance(boxes, (list, tuple)) else [boxes]:
        require_array(name, sample)
        validate_boxes(name, sample)
    return convert_boxes(boxes, "mmdet3d", "openpcdet", backend)


def _list_columns(convention: Convention, has_velocity: bool) -> list[str]:
    """Return the names of columns 3 to 8."""
    sizes = ["width", "length"] if convention.width_first else ["length", "width"]
    heading_last = convention.heading_last and has_velocity
    return [
        *sizes,
        "height",
        *(("vx", "vy", "heading") if heading_last else ("heading", "vx", "vy")),
    ]


@functools.cache
def _build_column_map(source: str, target: str, has_velocity: bool, transposed: bool) -> ColumnMap:
    """The conversion is affine. Its gradient is the `transposed` linear part."""
    before, after = CONVENTIONS[source], CONVENTIONS[target]
    inputs, outputs = _list_columns(before, has_velocity), _list_columns(after, has_velocity)
    factor = (before.z_is_bottom - after.z_is_bottom) / 2
    sum_column, addend_column, offset = Z_COLUMN, HEIGHT_COLUMN, checks.to_float32(math.pi / 2)
    if transposed:
        inputs, outputs = outputs, inputs
        sum_column, addend_column, offset = HEIGHT_COLUMN, Z_COLUMN, 0.0
    sources = tuple(3 + inputs.index(name) for name in outputs)
    heading = 3 + outputs.index("heading") if before.width_first != after.width_first else -1
    return ColumnMap(sources, heading, offset, sum_column if factor else -1, addend_column, factor)


def _infer_output(boxes: Array) -> ArraySpec:
    return ArraySpec(boxes.shape, "float32")


def _compute_box_gradient(
    grad_output: Array, source: str, target: str, transposed: bool, backend: str | None
) -> tuple[Array]:
    return (map_box_columns(backend, grad_output, source, target, not transposed),)


@define_operator(
    _infer_output, inputs=["boxes"], differentiable=["boxes"], backward=_compute_box_gradient
)
def map_box_columns(
    ctx: BackendContext, boxes: Array, source: str, target: str, transposed: bool
) -> Array:
    return ctx.run_cached(_launch_conversion, boxes, source, target, transposed)[0]


def _launch_conversion(
    ctx: BackendContext, boxes: Array, source: str, target: str, transposed: bool
) -> tuple[Array]:
    validate_boxes("boxes", boxes, (1, 2, 3))
    column_map = _build_column_map(source, target, boxes.shape[-1] >= 9, transposed)
    output = ctx.allocate(*_infer_output(boxes))
    kernels = ctx.get_kernels("box_conversion")
    kernels.map_columns(ctx.to_contiguous(boxes, "float32"), column_map, output)
    return (output,)
