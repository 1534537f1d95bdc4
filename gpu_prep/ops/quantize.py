"""Quantize, dequantize, and fake quantization with a straight-through gradient.

Elements are processed in storage order, and a result has the storage order of its input.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpu_prep.config.quantization import (
    Quantization,
    as_quantization,
    get_unsaturated_range,
    make_conversion,
)
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArraySpec, ArrayT, get_dtype_name, permute
from gpu_prep.core.quantized import Quantized, read_quantization_parameters
from gpu_prep.core.specs import Conversion
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import define_operator, is_exporting_onnx, is_tracing

FLOATS = checks.DTYPES[:3]
MAX_ELEMENTS = 2**34


def quantize(
    values: ArrayT, quantization: Quantization, backend: str | None = None
) -> Quantized[ArrayT]:
    """Convert floats to INT8 codes, by the same arithmetic as `voxelize` and `bev_pool`.

    Args:
        values: floats of any shape. float64 is first rounded to float32.
        quantization: a scale or a multiplier, a zero point and a rounding.
        backend: "cpu" or "triton". By default, the one for the data's device.

    Returns:
        The codes, with their scale and zero point. They have no gradient; to train with
        them, use `gp.nn.FakeQuantize`.
    """
    quantization = validate_quantization(quantization)
    int8_conversion = make_conversion("int8", quantization)
    if is_exporting_onnx():
        from gpu_prep.ops import onnx_forms

        codes = onnx_forms.convert_values(_cast_input(values).detach().float(), int8_conversion)
    else:
        codes = _quantize(backend, values, int8_conversion)
    return Quantized(codes, quantization.step, quantization.zero_point)


def dequantize(
    codes: Quantized[ArrayT] | ArrayT,
    quantization: Quantization | None = None,
    dtype: str = "float32",
    backend: str | None = None,
) -> ArrayT:
    """Compute `(code - zero_point) * scale` in float32.

    Args:
        codes: a `Quantized`, which may have a scale for each index of any axis; or plain INT8.
        quantization: what plain codes mean, such as `out.quantization`. The scale of a multiplier
            is its reciprocal, rounded to float32.
        dtype: "float32", "float16" or "bfloat16", to which the result is rounded.
        backend: "cpu" or "triton". By default, the one for the data's device.

    Returns:
        Floats of the codes' shape.
    """
    dtype, quantization = (
        checks.validate_choice("dtype", dtype, FLOATS),
        as_quantization(quantization),
    )
    if isinstance(codes, Quantized):
        quantized = codes
    elif quantization is None:
        raise ValueError("plain codes need a quantization, such as `out.quantization`")
    else:
        quantized = Quantized(codes, quantization.step, quantization.zero_point)
    scales, zero_points, axis = read_quantization_parameters("codes", quantized)
    if quantized is codes and quantization is not None:
        actual = {*zip(map(checks.to_float32, scales), zero_points, strict=True)}
        if actual != {(quantization.step, quantization.zero_point)}:
            raise ValueError(
                f"quantization={quantization} contradicts the codes' own scale and zero point; "
                "leave it out"
            )
    if is_exporting_onnx():
        from gpu_prep.ops import onnx_forms

        return onnx_forms.dequantize(quantized.codes, scales, zero_points, axis, dtype)
    return _dequantize(backend, quantized.codes, scales, zero_points, axis, dtype)


def fake_quantize(values: ArrayT, quantization: Quantization, backend: str | None = None) -> ArrayT:
    """What `gp.nn.FakeQuantize` computes."""
    int8_conversion, array = make_conversion("int8", quantization), _cast_input(values)
    if is_exporting_onnx():
        from gpu_prep.ops import onnx_forms

        return onnx_forms.fake_quantize(array, int8_conversion, quantization.step)
    with_mask = getattr(array, "requires_grad", False) or is_tracing()
    return _fake_quantize(backend, array, int8_conversion, quantization.step, with_mask).result


def validate_quantization(value: object) -> Quantization:
    quantization = as_quantization(value)
    if quantization is None:
        raise TypeError("quantization must be a Quantization, got None; a float config has none")
    checks.validate_float("1 / multiplier", quantization.step, positive=True)
    return quantization


def _get_float_dtype(values: Array) -> str:
    """The dtype in which a backend reads `values`."""
    if not hasattr(values, "dtype"):
        raise TypeError(f"values must be an array, got {type(values).__name__}")
    dtype = get_dtype_name(values)
    if dtype not in (*FLOATS, "float64"):
        raise TypeError(f"values must be {', '.join(FLOATS)} or float64, got {dtype}")
    return dtype if dtype in FLOATS else "float32"


def _cast_input(values: Array) -> Array:
    """Round a float64 tensor where autograd sees it, once its size is known to be allowed."""
    if _get_float_dtype(values) != get_dtype_name(values) and hasattr(values, "requires_grad"):
        _check_size(values)
        return values.float()
    return values


def _check_size(array: Array) -> None:
    if math.prod(array.shape) > MAX_ELEMENTS:
        raise ValueError(f"the limit is {MAX_ELEMENTS:,} elements, got shape {list(array.shape)}")


def _infer_like(array: Array, dtype: str) -> ArraySpec:
    """An array with the axes of `array` in their storage order. A broadcast array keeps its own."""
    _check_size(array)
    is_numpy = isinstance(array, np.ndarray)
    strides = array.strides if is_numpy else array.stride()
    if 0 in strides or (array.flags.c_contiguous if is_numpy else array.is_contiguous()):
        return ArraySpec(array.shape, dtype)
    order = sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))
    return ArraySpec([array.shape[axis] for axis in order], dtype, _invert_permutation(order))


def _invert_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(axes.index, range(len(axes))))


def _to_storage_order(array: Array, spec: ArraySpec) -> Array:
    return array if spec.axes is None else permute(array, _invert_permutation(spec.axes))


def _infer_codes(values: Array) -> ArraySpec:
    _get_float_dtype(values)
    return _infer_like(values, "int8")


@define_operator(_infer_codes, inputs=["values"])
def _quantize(ctx: BackendContext, values: Array, conversion: Conversion) -> Array:
    return ctx.run_cached(_launch_quantize, values, conversion)[0]


def _launch_quantize(ctx: BackendContext, values: Array, conversion: Conversion) -> tuple[Array]:
    spec = _infer_like(values, "int8")
    values = ctx.to_contiguous(_to_storage_order(values, spec), _get_float_dtype(values))
    codes = ctx.allocate(*spec)
    ctx.get_kernels("quantize").quantize(values, conversion, _to_storage_order(codes, spec))
    return (codes,)


@define_operator(lambda codes, dtype: _infer_like(codes, dtype), inputs=["codes"])
def _dequantize(
    ctx: BackendContext,
    codes: Array,
    scales: Sequence[float],
    zero_points: Sequence[int],
    axis: int,
    dtype: str,
) -> Array:
    """There is one scale, or one for each index of `axis`."""
    spec, kernels = _infer_like(codes, dtype), ctx.get_kernels("quantize")
    codes, values = ctx.to_contiguous(_to_storage_order(codes, spec), "int8"), ctx.allocate(*spec)
    stored = _to_storage_order(values, spec)
    if len(scales) == 1:
        kernels.dequantize(codes, scales[0], zero_points[0], stored)
    elif scales:
        table = np.array([scales, zero_points], np.float32)
        run_length = math.prod(codes.shape[(axis if spec.axes is None else spec.axes[axis]) + 1 :])
        table = ctx.get_constant(table.tobytes().hex(), table.copy)
        kernels.dequantize_channels(codes, table, run_length, stored)
    return values


class FakeQuantized(NamedTuple):
    result: Array
    mask: Array  # int8: 1 where the value did not saturate; None unless it was requested


def _infer_fake_quantized(values: Array, with_mask: bool) -> FakeQuantized:
    spec = _infer_like(values, _get_float_dtype(values))
    return FakeQuantized(spec, spec._replace(dtype="int8") if with_mask else None)


def _infer_masked(gradient: Array, mask: Array) -> ArraySpec:
    return _infer_like(mask, get_dtype_name(gradient))


@define_operator(_infer_masked, inputs=["gradient", "mask"])
def _mask_gradient(ctx: BackendContext, gradient: Array, mask: Array) -> Array:
    """`gradient` where `mask` is set, and +0.0 elsewhere."""
    spec = _infer_masked(gradient, mask)
    gradient = ctx.to_contiguous(_to_storage_order(gradient, spec), spec.dtype)
    mask, result = ctx.to_contiguous(_to_storage_order(mask, spec), "int8"), ctx.allocate(*spec)
    ctx.get_kernels("quantize").mask_gradient(gradient, mask, _to_storage_order(result, spec))
    return result


def _compute_value_gradient(grad_result: Array, mask: Array, backend: str | None) -> tuple[Array]:
    return (_mask_gradient(backend, grad_result, mask),)


@define_operator(
    _infer_fake_quantized,
    inputs=["values"],
    differentiable=["values"],
    backward=_compute_value_gradient,
)
def _fake_quantize(
    ctx: BackendContext, values: Array, conversion: Conversion, step: float, with_mask: bool
) -> FakeQuantized:
    return FakeQuantized(
        *ctx.run_cached(_launch_fake_quantize, values, conversion, step, with_mask)
    )


def _launch_fake_quantize(
    ctx: BackendContext, values: Array, conversion: Conversion, step: float, with_mask: bool
) -> list[Array]:
    specs = _infer_fake_quantized(values, with_mask)
    values = ctx.to_contiguous(_to_storage_order(values, specs.result), specs.result.dtype)
    outputs = ctx.allocate_all(specs)
    stored = [
        None if array is None else _to_storage_order(array, specs.result) for array in outputs
    ]
    limits = get_unsaturated_range(conversion)
    ctx.get_kernels("quantize").fake_quantize(values, conversion, step, limits, *stored)
    return outputs
