"""`compute_box_iou`: the overlap of rotated boxes, and its gradient."""

import math
from collections.abc import Sequence
from typing import Any, overload

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArraySpec, ArrayT, to_numpy
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.batches import is_batch, split_batch
from gpu_prep.ops.box_arrays import require_array, validate_box_values, validate_boxes
from gpu_prep.ops.box_conversion import shift_to_centre
from gpu_prep.ops.operator import define_operator
from gpu_prep.ops.samples import is_z_bottom

MODES = ("bev", "3d")
MAX_PAIRS = 2**31


@overload
def compute_box_iou(
    a: ArrayT,
    b: ArrayT,
    mode: str = ...,
    paired: bool = ...,
    normalize: bool = ...,
    backend: str | None = ...,
    *,
    z: str = ...,
    check: bool = ...,
) -> ArrayT: ...
@overload
def compute_box_iou(
    a: Sequence[ArrayT],
    b: Sequence[ArrayT],
    mode: str = ...,
    paired: bool = ...,
    normalize: bool = ...,
    backend: str | None = ...,
    *,
    z: str = ...,
    check: bool = ...,
) -> list[ArrayT]: ...
def compute_box_iou(
    a: ArrayT | Sequence[ArrayT],
    b: ArrayT | Sequence[ArrayT],
    mode: str = "bev",
    paired: bool = False,
    normalize: bool = True,
    backend: str | None = None,
    *,
    z: str = "centre",
    check: bool = True,
) -> ArrayT | list[ArrayT]:
    """Compute the intersection over union of rotated boxes. It is differentiable in `a` and `b`.

    The result is within 1e-4 of exact polygon clipping. It is exactly 1 for a box with itself, and
    exactly 0 for disjoint boxes and for a box whose length, width or height is not positive.

    Args:
        a: [A,7] or wider: x, y, z, length, width, height, heading. A batch is a list of such
            arrays, or one array with a leading axis.
        b: [B,7] or wider, or a batch with as many samples as `a`.
        mode: "bev" for the rectangles in x and y, or "3d" for the volumes.
        paired: compare row i of `a` only with row i of `b`.
        normalize: if False, return the area or volume of the intersection.
        backend: "cpu" or "triton". By default, the one for the data's device.
        z: "centre" or "bottom": what a box's z is.
        check: raise on a box that is not finite. On a GPU that synchronizes, so it is skipped
            under graph capture. Unchecked, such a box gives NaN.

    Returns:
        float32 [A,B], or [A] if `paired`. A batch gives a list or a leading axis, like the input.
    """
    is_3d = checks.validate_choice("mode", mode, MODES) == "3d"
    if is_z_bottom(z) and is_3d:
        a, b = shift_to_centre("a", a, backend), shift_to_centre("b", b, backend)
    flags = is_3d, bool(paired), bool(normalize), bool(check)
    if not isinstance(a, (list, tuple)) and not isinstance(b, (list, tuple)):
        require_array("a", a)
        require_array("b", b)
        return overlap_boxes(backend, a, b, *flags)
    a_samples, b_samples = split_batch("a", a), split_batch("b", b)
    sizes = len(a_samples) if is_batch(a) else "no", len(b_samples) if is_batch(b) else "no"
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"a and b must be batches of equal size, got {sizes[0]} and {sizes[1]} samples"
        )
    return [overlap_boxes(backend, rows, b_samples[i], *flags) for i, rows in enumerate(a_samples)]


def _infer_output(a: Array, b: Array, paired: bool) -> ArraySpec:
    return ArraySpec(a.shape[:-1] if paired else (*a.shape[:-1], *b.shape[-2:-1]), "float32")


def _compute_box_gradients(
    grad_output: Array,
    a: Array,
    b: Array,
    is_3d: bool,
    paired: bool,
    normalize: bool,
    backend: str | None,
) -> tuple[Any, Any]:
    """The overlap is symmetric, so the gradient of `b` is that of `a` with the roles exchanged."""
    flags = is_3d, paired, normalize
    return (
        differentiate_overlap(backend, a, b, grad_output, *flags, False)
        if a.requires_grad
        else None,
        differentiate_overlap(backend, b, a, grad_output, *flags, True)
        if b.requires_grad
        else None,
    )


@define_operator(
    _infer_output, inputs=["a", "b"], differentiable=["a", "b"], backward=_compute_box_gradients
)
def overlap_boxes(
    ctx: BackendContext, a: Array, b: Array, is_3d: bool, paired: bool, normalize: bool, check: bool
) -> Array:
    check = check and not ctx.is_capturing()
    output, invalid = ctx.run_cached(_launch_overlap, a, b, is_3d, paired, normalize, check)
    if check and (invalid is None or to_numpy(invalid).any()):
        validate_box_values("a", ctx.to_contiguous(a, "float32"))
        validate_box_values("b", ctx.to_contiguous(b, "float32"))
    return output


def _launch_overlap(
    ctx: BackendContext, a: Array, b: Array, is_3d: bool, paired: bool, normalize: bool, check: bool
) -> tuple[Array, Array | None]:
    """Return the result, and flags for invalid boxes if a kernel has checked them."""
    validate_boxes("a", a)
    validate_boxes("b", b)
    end = -1 if paired else -2
    if a.shape[:end] != b.shape[:end]:
        raise ValueError(
            f"a and b must have the same {'rows with paired=True' if paired else 'batch size'}, "
            f"got shapes {list(a.shape)} and {list(b.shape)}"
        )
    spec = _infer_output(a, b, paired)
    if (pair_count := math.prod(spec.shape)) > MAX_PAIRS:
        raise ValueError(f"a and b must make at most {MAX_PAIRS:,} pairs, got {pair_count:,}")
    a, b = ctx.to_contiguous(a, "float32"), ctx.to_contiguous(b, "float32")
    output = ctx.allocate(*spec)
    if not pair_count:
        return output, None
    return output, ctx.get_kernels("box_iou").compute_iou(
        a, b, is_3d, paired, normalize, check, output
    )


def _infer_gradient(a: Array) -> ArraySpec:
    return ArraySpec(a.shape, "float32")


@define_operator(_infer_gradient, inputs=["a", "b", "grad_output"])
def differentiate_overlap(
    ctx: BackendContext,
    a: Array,
    b: Array,
    grad_output: Array,
    is_3d: bool,
    paired: bool,
    normalize: bool,
    transposed: bool,
) -> Array:
    """Return the gradient of `a`. If `transposed`, the forward call had `b` as its first input."""
    grad_a = ctx.allocate(*_infer_gradient(a))
    arrays = [ctx.to_contiguous(array, "float32") for array in (a, b, grad_output)] + [grad_a]
    *inputs, output = arrays if a.ndim == 3 else [array[None] for array in arrays]
    kernels = ctx.get_kernels("box_iou")
    kernels.compute_iou_gradient(*inputs, is_3d, paired, normalize, transposed, output)
    return grad_a
