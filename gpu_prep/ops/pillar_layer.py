"""One layer of a pillar network: a linear map, a norm, a ReLU, and each pillar's maximum.

The norm is folded into the linear map on every call. A linear map's batch mean and variance follow
from the moments of its inputs, so training needs none of its results before the fold.
"""

import sys
from typing import Any, NamedTuple

from gpu_prep.core.arrays import Array, ArraySpec, get_dtype_name, mark_written, to_torch
from gpu_prep.core.internals import get_private_api
from gpu_prep.core.pillar_specs import (
    BatchSums,
    LayerGradient,
    LayerInputs,
    LayerOutputs,
    LayerParameters,
    PillarIndex,
)
from gpu_prep.core.specs import Conversion
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.operator import define_operator
from gpu_prep.ops.voxelize import MAX_BATCH_FEATURES


class NormOptions(NamedTuple):
    # "none" or "running"; or from the batch: "local", "summed" over the processes, or "averaged"
    # over them, so that each counts alike
    statistics: str = "none"
    eps: float = 0.0
    process_group: str | None = None  # its name; None for the default group

    @property
    def uses_batch(self) -> bool:
        return self.statistics not in ("none", "running")


class LayerOptions(NamedTuple):
    slots: int  # of a pillar; 0 for dynamic pillars
    keep_rows: bool  # another layer follows
    differentiate: bool  # keep what the backward pass needs
    differentiate_inputs: bool
    layout: str | None  # of the canvas, if the layer writes one


class LayerResults(NamedTuple):
    features: Array  # each pillar's maxima, or the canvas
    activations: Array  # the rows for the next layer
    argmax: Array
    statistics: Array
    moments: Array


def check_result_size(row_count: int, channels: int) -> None:
    if row_count * channels > MAX_BATCH_FEATURES:
        raise ValueError(
            f"{row_count:,} pillars and rows of {channels:,} channels are past the limit of "
            f"{MAX_BATCH_FEATURES:,} elements for a layer's results"
        )


def _infer_outputs(
    rows: Array,
    weight: Array,
    index: PillarIndex,
    maxima: Array | None,
    cell_pillars: Array | None,
    norm: NormOptions,
    options: LayerOptions,
    conversion: Conversion,
) -> LayerResults:
    (channels, size), pillar_count = weight.shape, index.starts.shape[0]
    features = ArraySpec((pillar_count, channels), conversion.dtype)
    if cell_pillars is not None:
        batch, *plane = cell_pillars.shape
        if options.layout == "mla-tiled":
            features = ArraySpec((batch, *plane, 2 * channels), "uint8")
        else:
            axes = (channels, *plane) if options.layout == "nchw" else (*plane, channels)
            features = ArraySpec((batch, *axes), conversion.dtype)
    row_count = rows.shape[0] + (pillar_count if maxima is None and options.slots else 0)
    has_statistics = norm.uses_batch or (options.differentiate and norm.statistics == "running")
    return LayerResults(
        features,
        ArraySpec((row_count, channels), "float32") if options.keep_rows else None,
        ArraySpec((pillar_count, channels), "int32") if options.differentiate else None,
        ArraySpec((4, channels), "float64") if has_statistics else None,
        ArraySpec((size * (size + 1) + 1,), "float64") if norm.uses_batch else None,
    )


def _take_parameters(ctx: BackendContext, *arrays: Array | None) -> list[Any]:
    """On the device and contiguous, each in its own dtype."""
    taken = (a if a is None else ctx.copy_to_device("a layer's parameters", a) for a in arrays)
    return [a if a is None else ctx.to_contiguous(a, get_dtype_name(a)) for a in taken]


def _run_layer(
    ctx: BackendContext, launch: Any, norm: NormOptions, index: PillarIndex, *arguments: Any
) -> Any:
    """Call `launch`, which is replayed unless it communicates between processes."""
    if not ctx.shares_arrays_with_caller:
        index = PillarIndex(*(a if a is None else ctx.to_backend_array(a) for a in index))
    if norm.statistics in ("summed", "averaged"):
        return launch(ctx, norm, *index, *arguments)
    return ctx.run_cached(launch, norm, *index, *arguments)


def _sum_over_processes(values: Array, norm: NormOptions, divisor: Array = 1) -> Array:
    if norm.statistics == "local":
        return values
    name, total = norm.process_group, values / divisor
    group = None if name is None else get_private_api("process group")(name)
    sys.modules["torch"].distributed.all_reduce(to_torch(total), group=group)
    return total


def _compute_gradients(
    grad_features: Array | None,
    grad_activations: Array | None,
    rows: Array,
    maxima: Array | None,
    weight: Array,
    bias: Array | None,
    gamma: Array | None,
    beta: Array | None,
    index: PillarIndex,
    coordinates: Array | None,
    activations: Array,
    argmax: Array,
    statistics: Array,
    moments: Array,
    norm: NormOptions,
    options: LayerOptions,
    backend: str | None,
) -> tuple[Array | None, ...]:
    gradients = differentiate_pillar_layer(
        backend,
        rows=rows,
        maxima=maxima,
        grad_features=grad_features,
        grad_activations=grad_activations if options.keep_rows else None,
        activations=activations if options.keep_rows else None,
        argmax=argmax,
        statistics=None if norm.statistics == "none" else statistics,
        moments=moments if norm.uses_batch else None,
        coordinates=coordinates,
        parameters=LayerParameters(weight, bias, gamma, beta),
        index=index,
        norm=norm,
        options=options,
    )
    inputs = (rows, maxima) if options.differentiate_inputs else (None, None)
    pairs = zip((*inputs, weight, bias, gamma, beta), gradients, strict=True)
    return tuple(None if value is None else gradient for value, gradient in pairs)


@define_operator(
    _infer_outputs,
    inputs=["rows", "maxima", "cell_pillars"],
    differentiable=["rows", "maxima", "weight", "bias", "gamma", "beta"],
    backward=_compute_gradients,
)
def apply_pillar_layer(
    ctx: BackendContext,
    rows: Array,
    maxima: Array | None,
    weight: Array,
    bias: Array | None,
    gamma: Array | None,
    beta: Array | None,
    running_mean: Array | None,
    running_variance: Array | None,
    index: PillarIndex,
    coordinates: Array | None,
    cell_pillars: Array | None,
    norm: NormOptions,
    options: LayerOptions,
    conversion: Conversion,
) -> LayerResults:
    """Only the Triton backend takes `coordinates` and `cell_pillars`, to write the canvas."""
    arrays = _take_parameters(ctx, running_mean, running_variance, weight, bias, gamma, beta)
    arguments = options, conversion, rows, maxima, cell_pillars, *arrays
    return LayerResults(*_run_layer(ctx, _launch_forward, norm, index, *arguments))


def _launch_forward(
    ctx: BackendContext,
    norm: NormOptions,
    starts: Array,
    sizes: Array,
    totals: Array,
    row_pillars: Array,
    options: LayerOptions,
    conversion: Conversion,
    rows: Array,
    maxima: Array | None,
    cell_pillars: Array | None,
    mean: Array | None,
    variance: Array | None,
    *parameters: Array,
) -> LayerResults:
    index, weight = PillarIndex(starts, sizes, totals, row_pillars), parameters[0]
    (channels, size), pillar_count = weight.shape, starts.shape[0]
    check_result_size(pillar_count + options.keep_rows * rows.shape[0], channels)
    inputs = LayerInputs(index, rows, maxima, size, options.slots)
    specs = _infer_outputs(rows, weight, index, maxima, cell_pillars, norm, options, conversion)
    results = LayerResults(*ctx.allocate_all(specs))
    moments, folded = results.moments, ctx.allocate((size + 1, channels), "float32")
    if moments is not None:
        ctx.get_kernels("pillar_sums").sum_moments(inputs, moments)
        divisor = moments[-1:].clip(1) if norm.statistics == "averaged" else 1
        moments = _sum_over_processes(moments, norm, divisor)
    ctx.get_kernels("pillar_norm").fold_norm(
        LayerParameters(*parameters),
        (mean, variance),
        moments,
        norm.eps,
        folded,
        results.statistics,
    )
    features, kernels = results.features, ctx.get_kernels("pillar_layer")
    if cell_pillars is not None:
        features = ctx.allocate((pillar_count, channels), conversion.dtype)
    outputs = LayerOutputs(features, results.activations, results.argmax)
    kernels.apply_layer(inputs, folded, conversion, outputs)
    if cell_pillars is not None:
        planar, fill = options.layout == "nchw", conversion.zero_point
        kernels.write_canvas(features, cell_pillars, planar, fill, results.features)
    return results


class _Gradients(NamedTuple):
    rows: Array
    maxima: Array
    weight: Array
    bias: Array
    gamma: Array
    beta: Array


def _infer_gradients(
    rows: Array, maxima: Array | None, parameters: LayerParameters, options: LayerOptions
) -> _Gradients:
    inputs = (rows, maxima) if options.differentiate_inputs else (None, None)
    arrays = *inputs, *parameters
    return _Gradients(*(a if a is None else ArraySpec(a.shape, "float32") for a in arrays))


@define_operator(
    _infer_gradients,
    inputs=[
        *("rows", "maxima", "grad_features", "grad_activations", "activations", "argmax"),
        *("statistics", "moments", "coordinates"),
    ],
)
def differentiate_pillar_layer(
    ctx: BackendContext,
    rows: Array,
    maxima: Array | None,
    grad_features: Array,
    grad_activations: Array | None,
    activations: Array | None,
    argmax: Array,
    statistics: Array | None,
    moments: Array | None,
    coordinates: Array | None,
    parameters: LayerParameters,
    index: PillarIndex,
    norm: NormOptions,
    options: LayerOptions,
) -> _Gradients:
    if coordinates is None:
        grad_features = ctx.to_contiguous(grad_features, "float32")
    if grad_activations is not None:
        grad_activations = ctx.to_contiguous(grad_activations, "float32")
    arguments = (
        *(options, sys.modules["torch"].is_anomaly_enabled(), rows, maxima),
        *(grad_features, argmax, grad_activations, activations, statistics, moments, coordinates),
        *_take_parameters(ctx, *parameters),
    )
    return _Gradients(*_run_layer(ctx, _launch_backward, norm, index, *arguments))


def _launch_backward(
    ctx: BackendContext,
    norm: NormOptions,
    starts: Array,
    sizes: Array,
    totals: Array,
    row_pillars: Array,
    options: LayerOptions,
    clear_capacity: bool,  # anomaly detection would find NaN in uninitialised memory
    rows: Array,
    maxima: Array | None,
    grad_features: Array,
    argmax: Array,
    grad_activations: Array | None,
    activations: Array | None,
    statistics: Array | None,
    moments: Array | None,
    coordinates: Array | None,
    *arrays: Array,
) -> _Gradients:
    index, parameters = PillarIndex(starts, sizes, totals, row_pillars), LayerParameters(*arrays)
    (channels, size), kernels = parameters.weight.shape, ctx.get_kernels("pillar_backward")
    inputs = LayerInputs(index, rows, maxima, size, options.slots)
    gradients = _Gradients(*ctx.allocate_all(_infer_gradients(rows, maxima, parameters, options)))
    if coordinates is not None:
        canvas = grad_features.permute(0, 2, 3, 1) if options.layout == "nchw" else grad_features
        grad_features = ctx.allocate(argmax.shape, "float32")
        kernels.gather_canvas(canvas, coordinates, totals, grad_features)
    gradient = LayerGradient(grad_features, argmax, grad_activations, activations)
    gradient = kernels.prepare_gradient(inputs, gradient)

    products, batch = ctx.allocate((channels, size + 1), "float64"), None
    ctx.get_kernels("pillar_sums").sum_gradient_products(inputs, gradient, products)
    if moments is not None:
        averaged = norm.statistics == "averaged"
        batch = BatchSums(moments, _sum_over_processes(products, norm), averaged)
    weight = correction = None
    if options.differentiate_inputs:
        weight = ctx.allocate((channels, size), "float32")
        correction = None if batch is None else ctx.allocate((size + 1, size), "float32")
    ctx.get_kernels("pillar_norm").differentiate_fold(
        *(parameters, statistics, norm.eps, products, batch),
        *(LayerParameters(*gradients[2:]), weight, correction),
    )
    if options.differentiate_inputs:
        if clear_capacity:
            gradients.rows[...] = gradients.maxima[...] = 0
        kernels.compute_input_gradients(inputs, gradient, weight, correction, *gradients[:2])
    return gradients


@define_operator(None, inputs=["statistics"], mutates=["mean", "variance", "batch_count"])
def update_running_statistics(
    ctx: BackendContext,
    statistics: Array,
    mean: Array,
    variance: Array,
    batch_count: Array | None,
    momentum: float | None,
    biased: bool,
) -> None:
    """A `momentum` of None takes the cumulative average. `statistics` is a layer's result."""
    buffers = [mean, variance] if batch_count is None else [mean, variance, batch_count]
    mark_written(buffers)
    mean, variance, batch_count, *_ = *map(ctx.to_backend_array, buffers), None
    ctx.get_kernels("pillar_norm").update_running_statistics(
        mean, variance, batch_count, statistics, momentum, biased
    )
