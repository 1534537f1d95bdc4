"""BEV pool: sum depth times context over each cell of a plan."""

from typing import NamedTuple, overload

from gpu_prep.bev_plan.plan import BevPlan, get_device_tables, get_existing_tables
from gpu_prep.config.quantization import Quantization, as_quantization, make_conversion
from gpu_prep.core import checks
from gpu_prep.core.arrays import (
    Array,
    ArraySpec,
    ArrayT,
    get_device,
    get_dtype_name,
    get_element_strides,
    is_torch_loaded,
    permute,
)
from gpu_prep.core.checks import to_float32
from gpu_prep.core.quantized import Quantized, get_tensor_scale, unwrap_quantized
from gpu_prep.core.specs import Conversion, PoolSpec
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import define_operator, is_exporting_onnx, is_tracing

AXES = ("hwc", "chw")
MAX_CHANNELS = 2**13
MAX_BATCH = 2**15
MAX_SAMPLE_ELEMENTS = 2**31 - 1


@overload
def bev_pool(
    depth: ArrayT,
    context: ArrayT,
    plan: BevPlan,
    axes: str = ...,
    *,
    backend: str | None = ...,
    channels_last: bool = ...,
) -> ArrayT: ...
@overload
def bev_pool(
    depth: ArrayT | Quantized[ArrayT],
    context: ArrayT | Quantized[ArrayT],
    plan: BevPlan,
    axes: str = ...,
    depth_zero_point: int | None = ...,
    context_zero_point: int | None = ...,
    quantization: Quantization | None = ...,
    backend: str | None = ...,
    *,
    channels_last: bool = ...,
) -> ArrayT | Quantized[ArrayT]: ...
def bev_pool(
    depth: ArrayT | Quantized[ArrayT],
    context: ArrayT | Quantized[ArrayT],
    plan: BevPlan,
    axes: str = "hwc",
    depth_zero_point: int | None = None,
    context_zero_point: int | None = None,
    quantization: Quantization | None = None,
    backend: str | None = None,
    *,
    channels_last: bool = True,
) -> ArrayT | Quantized[ArrayT]:
    """Sum `depth * context` over each cell's points, in plan order, with gradients for torch.

    Both inputs may have a leading batch axis and any strides, and are of one type.

    Args:
        depth: [N,fH,fW,D] for `axes="hwc"`, or [N,D,fH,fW] for "chw".
        context: [N,fH,fW,C] or [N,C,fH,fW].
        plan: for one sample, which then serves all, or for each.
        axes: "hwc" or "chw".
        depth_zero_point: for int8 inputs. By default that of a `Quantized` input, or 0.
        context_zero_point: likewise.
        quantization: makes the result int8, and int8 inputs need it. For `Quantized` ones,
            give the output's `scale`; or for any,
            `multiplier = depth scale * context scale / that scale`.
        backend: "cpu" or "triton". By default, the one for the data's device.
        channels_last: how the result is stored; False makes it contiguous in the order of its axes.

    Returns:
        [B, nZ*C, nX, nY], or [B, nZ*C, nY, nX] for a plan of order "yx". An int8 result is
        `Quantized` if the inputs were floats or both `Quantized`.
    """
    depth_array, depth_zero = unwrap_quantized("depth", depth, depth_zero_point)
    context_array, context_zero = unwrap_quantized("context", context, context_zero_point)
    inputs = _promote_under_autocast(depth_array, context_array)
    axes, tracing = checks.validate_choice("axes", axes, AXES), is_tracing()
    dtype = check_pool_inputs(*inputs, plan, axes)
    if quantization is not None:
        applied, scale = _resolve_quantization(depth, context, dtype, as_quantization(quantization))
        output = make_conversion("int8", applied)
    elif dtype == "int8":
        raise ValueError(
            "int8 inputs need a quantization, with "
            "multiplier = depth scale * context scale / output scale"
        )
    else:
        output, scale = Conversion(dtype), None
    swap_xy = plan.order == "yx"
    spec = PoolSpec(
        plan.shape, swap_xy, dtype, depth_zero, context_zero, output, bool(channels_last)
    )
    if not tracing:
        bev = _bev_pool(
            backend, *inputs, *get_device_tables(plan, get_device(inputs[0])), spec, axes
        )
    elif is_exporting_onnx():
        from gpu_prep.ops import onnx_forms

        bev = onnx_forms.pool_features(*inputs, plan, spec, axes)
    else:
        import torch

        device = inputs[0].device
        get_tables = get_existing_tables if torch.compiler.is_compiling() else get_device_tables
        spans, entries = (torch.as_tensor(t, device=device) for t in get_tables(plan, str(device)))
        bev = _bev_pool(backend, *inputs, spans, entries, spec, axes)
    return bev if scale is None else Quantized(bev, scale, output.zero_point)


def _promote_under_autocast(first: Array, second: Array) -> tuple[Array, Array]:
    """Under autocast a softmax gives float32 and a convolution 16 bits: use the wider for both."""
    if first.dtype == second.dtype or not is_torch_loaded():
        return first, second
    import torch

    floats = all(isinstance(a, torch.Tensor) and a.is_floating_point() for a in (first, second))
    if not (floats and torch.is_autocast_enabled(first.device.type)):
        return first, second
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def _resolve_quantization(
    depth: Array | Quantized, context: Array | Quantized, dtype: str, requested: Quantization | None
) -> tuple[Quantization | None, float | None]:
    """What to apply to the sums, and the result's real scale where that is known."""
    if requested is None or dtype != "int8":
        return requested, None if requested is None else requested.step
    scales = [get_tensor_scale(value) for value in (depth, context) if isinstance(value, Quantized)]
    if len(scales) == 1 and requested.scale:
        raise ValueError(
            "an output scale needs both depth and context to be Quantized, or else a multiplier"
        )
    if len(scales) < 2:
        return requested, None
    if not requested.scale:
        return requested, to_float32(to_float32(scales[0] * scales[1]) / requested.factor)
    multiplier = to_float32(scales[0] * scales[1] / requested.factor)
    applied = Quantization(
        multiplier=multiplier, zero_point=requested.zero_point, rounding=requested.rounding
    )
    return applied, requested.factor


def check_pool_inputs(depth: Array, context: Array, plan: BevPlan, axes: str) -> str:
    """Check shapes and types against the plan. Returns the inputs' type."""
    if not isinstance(plan, BevPlan):
        raise TypeError(f"plan must be a BevPlan, got {type(plan).__name__}")
    dtype = checks.validate_choice("the dtype of depth", get_dtype_name(depth), checks.DTYPES)
    if get_dtype_name(context) != dtype:
        raise TypeError(
            f"depth is {dtype} and context {get_dtype_name(context)}; they need one dtype"
        )
    shape, depth_shape, context_shape = plan.shape, tuple(depth.shape), tuple(context.shape)
    batch = depth_shape[:1] if len(depth_shape) == 5 else ()
    channels = context_shape[-1 if axes == "hwc" else -3] if len(context_shape) > 3 else "C"
    cameras, depths, height, width, *_ = shape
    for name, actual, size in (
        ("depth", depth_shape, depths),
        ("context", context_shape, channels),
    ):
        image = (height, width, size) if axes == "hwc" else (size, height, width)
        if actual != (expected := (*batch, cameras, *image)):
            raise ValueError(
                f"for this plan and axes={axes!r}, {name} must have shape {list(expected)}, "
                f"got {list(actual)}"
            )
    samples = batch[0] if batch else 1
    if plan.samples not in (1, samples):
        raise ValueError(f"the plan has {plan.samples} samples, but the inputs have {samples}")
    if not 1 <= samples <= MAX_BATCH:
        raise ValueError(f"the batch must have between 1 and {MAX_BATCH} samples, got {samples}")
    max_channels = min(MAX_CHANNELS, MAX_SAMPLE_ELEMENTS // max(shape.cells, shape.pixels))
    checks.validate_int("the number of context channels", int(channels), 1, max_channels)
    return dtype


def _infer_output(depth: Array, context: Array, spec: PoolSpec, axes: str) -> ArraySpec:
    batch = depth.shape[0] if depth.ndim == 5 else 1
    channels = spec.shape.nz * context.shape[-1 if axes == "hwc" else -3]
    if spec.channels_last:
        return ArraySpec((batch, *spec.output_size, channels), spec.conversion.dtype, (0, 3, 1, 2))
    return ArraySpec((batch, channels, *spec.output_size), spec.conversion.dtype)


def _compute_gradients(
    grad_output: Array,
    depth: Array,
    context: Array,
    spans: Array,
    entries: Array,
    spec: PoolSpec,
    axes: str,
    backend: str | None,
) -> tuple[Array, ...]:
    gradients = _bev_pool_backward(backend, grad_output, depth, context, spans, entries, spec, axes)
    gradients_as_inputs = (grad if axes == "hwc" else grad.movedim(4, 2) for grad in gradients)
    return tuple(grad if depth.ndim == 5 else grad[0] for grad in gradients_as_inputs)


@define_operator(
    _infer_output,
    inputs=["depth", "context"],
    differentiable=["depth", "context"],
    backward=_compute_gradients,
)
def _bev_pool(
    ctx: BackendContext,
    depth: Array,
    context: Array,
    spans: Array,
    entries: Array,
    spec: PoolSpec,
    axes: str,
) -> Array:
    spans, entries = ctx.record_stream_use(spans, entries)
    schedule = ctx.get_derived(spans, key := (spec.dtype, spec.swap_xy))
    inputs = depth, context, spans, entries
    bev, new_schedule = ctx.run_cached(_launch_pool, *inputs, schedule, spec, axes)
    if new_schedule is not None:
        ctx.keep_derived(spans, key, new_schedule)
    return bev


def _launch_pool(
    ctx: BackendContext,
    depth: Array,
    context: Array,
    spans: Array,
    entries: Array,
    schedule: Array | None,
    spec: PoolSpec,
    axes: str,
) -> tuple[Array, Array | None]:
    """The result, and the Triton backend's schedule unless it was passed."""
    shape, dtype, output_axes = _infer_output(depth, context, spec, axes)
    depth, context = _validate_view("depth", depth, axes), _validate_view("context", context, axes)
    bev, pool = ctx.allocate(shape, dtype), ctx.get_kernels("bev_pool").pool
    new_schedule = None
    if schedule is None:
        new_schedule = pool(depth, context, spans, entries, spec, bev)
    else:
        pool(depth, context, spans, entries, spec, bev, schedule)
    return bev if output_axes is None else permute(bev, output_axes), new_schedule


class PoolGradients(NamedTuple):
    """Both are contiguous [B,N,fH,fW,D or C]."""

    grad_depth: Array
    grad_context: Array


def _infer_gradients(depth: Array, context: Array, spec: PoolSpec, axes: str) -> PoolGradients:
    shapes = (_to_pixel_major(array, axes).shape for array in (depth, context))
    return PoolGradients(*(ArraySpec(shape, spec.dtype) for shape in shapes))


@define_operator(_infer_gradients, inputs=["grad_output", "depth", "context"])
def _bev_pool_backward(
    ctx: BackendContext,
    grad_output: Array,
    depth: Array,
    context: Array,
    spans: Array,
    entries: Array,
    spec: PoolSpec,
    axes: str,
) -> PoolGradients:
    tables = ctx.record_stream_use(spans, entries)
    return PoolGradients(
        *ctx.run_cached(_launch_backward, grad_output, depth, context, *tables, spec, axes)
    )


def _launch_backward(ctx: BackendContext, grad_output: Array, *arguments: Array) -> list[Array]:
    depth, context, spans, entries, spec, axes = arguments
    depth, context = _to_pixel_major(depth, axes), _to_pixel_major(context, axes)
    gradients = ctx.allocate_all(_infer_gradients(depth, context, spec, "hwc"))
    inputs = permute(grad_output, (0, 2, 3, 1)), depth, context, spans, entries
    ctx.get_kernels("bev_pool_backward").backward(*inputs, spec, *gradients)
    return gradients


def _to_pixel_major(array: Array, axes: str) -> Array:
    """A view as [B,N,fH,fW,D or C]."""
    array = array if array.ndim == 5 else array[None]
    return array if axes == "hwc" else array.swapaxes(2, 3).swapaxes(3, 4)


def _validate_view(name: str, array: Array, axes: str) -> Array:
    """`_to_pixel_major`, if the kernels can address a sample with int32 offsets."""
    strides = get_element_strides(array)
    extent = sum([(size - 1) * step for size, step in zip(array.shape[-4:], strides[-4:])])  # noqa: B905
    if min(strides) < 0 or extent > MAX_SAMPLE_ELEMENTS:
        raise ValueError(f"the pool cannot read {name} with strides {strides}; make it contiguous")
    return _to_pixel_major(array, axes)
