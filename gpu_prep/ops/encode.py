"""From points to pillar features, or on to the canvas."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_prep.config.encodings import ENCODINGS
from gpu_prep.config.quantization import Quantization, as_quantization
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, ArrayT, get_device, get_dtype_name
from gpu_prep.core.pillar_specs import PillarIndex
from gpu_prep.core.quantized import Quantized
from gpu_prep.core.specs import Conversion
from gpu_prep.ops import scatter
from gpu_prep.ops.clouds import as_cloud_list, check_config, prepare_point_count
from gpu_prep.ops.operator import evaluate_constant, is_exporting_onnx, is_tracing
from gpu_prep.ops.pillar_layer import (
    LayerOptions,
    NormOptions,
    apply_pillar_layer,
    check_result_size,
    update_running_statistics,
)
from gpu_prep.ops.pillar_rows import PillarRows, RowOptions, encode_point_rows
from gpu_prep.ops.voxels import Voxels

MAX_CHANNELS = 4096
FLOAT32 = Conversion("float32")

Layers = Sequence[tuple[ArrayLike, ArrayLike]]


class Layer(NamedTuple):
    """A linear map and its norm."""

    weight: Array
    bias: Array | None
    gamma: Array | None = None
    beta: Array | None = None
    running_mean: Array | None = None  # with batch statistics, these three are updated
    running_variance: Array | None = None
    batch_count: Array | None = None
    momentum: float | None = None
    norm: NormOptions = NormOptions()


def encode_pillars(
    points: ArrayT | Sequence[ArrayT],
    config: VoxelConfig,
    layers: Layers,
    dynamic: bool = False,
    *,
    dtype: str | None = None,
    quantization: Quantization | None = None,
    point_count: int | Sequence[int] | ArrayLike | None = None,
    backend: str | None = None,
) -> Voxels[ArrayT]:
    """Group points into pillars and run a pillar network on them, without its padding.

    Args:
        points: as for `voxelize`.
        config: its encoding gives the first layer's inputs, which are rounded to its `dtype`.
        layers: each layer's weight [out, in] and bias [out], with any norm folded in. A later
            layer's inputs are the previous one's results for the row, and then for the pillar.
        dynamic: keep every pillar and every point of it, and add no row of zeros.
        dtype: of the features. By default float32, or int8 with a `quantization`.
        quantization: for int8 features.
        point_count: as for `voxelize`.
        backend: "cpu" or "triton". By default, the one for the data's device.

    Returns:
        What `voxelize` does, with features of [P,C], or [B,M,C] in the `padded` layout, which
        never synchronizes. Gradients flow to the layers, and not to the points.
    """
    result_config = derive_result_config(config, dynamic, dtype, quantization)
    clouds = as_cloud_list(points)
    network = _prepare_layers(layers, clouds[0])
    return encode_clouds(clouds, point_count, config, result_config, network, dynamic, backend)


def encode_canvas(
    points: ArrayT | Sequence[ArrayT],
    config: VoxelConfig,
    layers: Layers,
    dynamic: bool = False,
    *,
    layout: str = "nhwc",
    dtype: str | None = None,
    quantization: Quantization | None = None,
    point_count: int | Sequence[int] | ArrayLike | None = None,
    backend: str | None = None,
) -> ArrayT | Quantized[ArrayT]:
    """`encode_pillars` and then `pillar_scatter`, in fewer launches and with no synchronization.

    `layout` is the canvas's: "nhwc", "nchw" or "mla-tiled". An int8 canvas is `Quantized`.
    """
    result_config = derive_result_config(config, dynamic, dtype, quantization)
    layout, clouds = validate_canvas_layout(result_config, layout), as_cloud_list(points)
    network = _prepare_layers(layers, clouds[0])
    canvas = encode_clouds(
        clouds, point_count, config, result_config, network, dynamic, backend, layout
    )
    used = result_config.quantization
    return canvas if used is None else Quantized(canvas, used.step, used.zero_point)


def uses_triton(array: Array, backend: str | None) -> bool:
    if backend is not None:
        return backend == "triton"
    return not array.is_cpu if hasattr(array, "is_cpu") else get_device(array) != "cpu"


def encode_clouds(
    clouds: list[Array],
    point_count: Any,
    config: VoxelConfig,
    result_config: VoxelConfig,
    layers: Sequence[Layer],
    dynamic: bool,
    backend: str | None,
    layout: str | None = None,
) -> Any:
    """`Voxels` of features, or with a `layout` the canvas."""
    spec, triton = result_config.spec, uses_triton(clouds[0], backend)
    check_layers(layers, result_config)
    channels = layers[-1].weight.shape[0]
    if not spec.packed:
        check_result_size(len(clouds) * spec.max_voxels, max(x.weight.shape[0] for x in layers))
    if layout is not None:
        rows, columns, dtype = spec.grid[1], spec.grid[0], result_config.dtype
        scatter.check_canvas(len(clouds), rows, columns, channels, dtype, layout)
    options = RowOptions(triton, bool(dynamic), triton and layout is not None)
    counts = prepare_point_count(clouds, point_count)
    pillars = encode_point_rows(
        backend, clouds=clouds, point_count=counts, config=config, options=options
    )
    slots, fused_layout = 0 if dynamic else spec.slots, layout if triton else None
    features = apply_layers(pillars, layers, slots, spec.conversion, backend, fused_layout)
    if options.canvas:
        return features
    voxels = wrap_features(features, pillars, result_config)
    return voxels if layout is None else scatter_features(voxels, layout, backend, distinct=True)


def apply_layers(
    pillars: PillarRows,
    layers: Sequence[Layer],
    slots: int,
    conversion: Conversion,
    backend: str | None,
    layout: str | None = None,
) -> Array:
    """[P,C]: the last layer's maxima. With a `layout`, the canvas of `pillars.cell_pillars`."""
    index = PillarIndex(pillars.starts, pillars.sizes, pillars.totals, pillars.row_pillars)
    rows, maxima, is_grad_enabled = pillars.rows, None, False
    if hasattr(rows, "requires_grad"):
        import torch

        is_grad_enabled = torch.is_grad_enabled()
    differentiate = False
    for number, layer in enumerate(layers, 1):
        is_last, differentiate_inputs, norm = number == len(layers), differentiate, layer.norm
        if is_grad_enabled and not differentiate:
            differentiate = any(
                getattr(array, "requires_grad", False) for array in tuple(layer)[:4]
            )
        canvas = layout if is_last else None
        results = apply_pillar_layer(
            backend,
            rows=rows,
            maxima=maxima,
            weight=layer.weight,
            bias=layer.bias,
            gamma=layer.gamma,
            beta=layer.beta,
            running_mean=None if norm.uses_batch else layer.running_mean,
            running_variance=None if norm.uses_batch else layer.running_variance,
            index=index,
            coordinates=None if canvas is None else pillars.coordinates,
            cell_pillars=None if canvas is None else pillars.cell_pillars,
            norm=norm,
            options=LayerOptions(slots, not is_last, differentiate, differentiate_inputs, canvas),
            conversion=conversion if is_last else FLOAT32,
        )
        if norm.uses_batch and layer.running_mean is not None:
            update_running_statistics(
                backend,
                statistics=results.statistics,
                mean=layer.running_mean,
                variance=layer.running_variance,
                batch_count=layer.batch_count,
                momentum=layer.momentum,
                biased=norm.statistics == "averaged",
            )
        rows, maxima = results.activations, results.features
    return maxima


def wrap_features(features: Array, pillars: PillarRows, result_config: VoxelConfig) -> Voxels:
    sizes = pillars.sizes
    if not result_config.spec.packed:
        sizes = sizes.reshape(pillars.coordinates.shape[:2])
        features = features.reshape(*sizes.shape, features.shape[1])
    arrays = features, pillars.coordinates, sizes, pillars.count, pillars.dropped
    return Voxels(*arrays, result_config)


def scatter_features(voxels: Voxels, layout: str, backend: str | None, distinct: bool) -> Array:
    """The canvas. Cells that the encoder computed are `distinct`, and need no validation."""
    spec, arrays = voxels.config.spec, (voxels.features, voxels.coordinates, voxels.count)
    rows, columns, fill = spec.grid[1], spec.grid[0], spec.conversion.zero_point
    if is_exporting_onnx():
        return scatter.pillar_scatter(*arrays, rows, columns, None, layout, backend)
    options = scatter.CanvasOptions(
        rows, columns, fill, layout, check=not distinct, distinct=distinct
    )
    return scatter.scatter_pillars(backend, *arrays, options).canvas


def validate_canvas_layout(config: VoxelConfig, layout: str) -> str:
    if config.spec.grid[2] > 1:
        raise ValueError(f"a canvas needs one z cell, but voxel_size gives {config.spec.grid[2]}")
    return checks.validate_choice("layout", layout, scatter.LAYOUTS)


def derive_result_config(
    config: VoxelConfig, dynamic: bool, dtype: str | None = None, quantization: Any = None
) -> VoxelConfig:
    """`config`, validated for the encoder, with the dtype and the layout of its result."""
    check_config(config)
    parsed = as_quantization(quantization)
    dtype = dtype or ("int8" if parsed else "float32")
    dtype = checks.validate_choice("dtype", dtype, checks.DTYPES)
    fields = parsed and (parsed.scale, parsed.multiplier, parsed.zero_point, parsed.rounding)
    return evaluate_constant(_look_up_result_config, config.json, bool(dynamic), dtype, fields)


def _look_up_result_config(*key: Any) -> VoxelConfig:
    return _create_result_config(*key)  # torch.compile takes only a plain function as a constant


@functools.lru_cache(maxsize=64)
def _create_result_config(text: str, dynamic: bool, dtype: str, fields: Any) -> VoxelConfig:
    settings = json.loads(text)
    layout = "packed" if settings["layout"] == "flat" else settings["layout"]
    if layout not in ("packed", "padded") or (dynamic and layout == "padded"):
        allowed = "'packed' when it is dynamic" if dynamic else "'packed' or 'padded'"
        raise ValueError(f"the encoder's layout must be {allowed}, got {layout!r}")
    if ENCODINGS[settings["encoding"]].averaged:
        raise ValueError("the encoder needs a row for each point, got encoding 'mean'")
    keys = "scale", "multiplier", "zero_point", "rounding"
    quantization = fields and dict(zip(keys, fields, strict=True))
    changes = {"layout": layout, "dtype": dtype, "quantization": quantization}
    config = VoxelConfig.from_dict(settings | changes)
    config.spec  # noqa: B018  torch.compile can read a cached property, but not compute it
    return config


def check_width(input_count: int, config: VoxelConfig) -> None:
    if input_count != config.spec.channels:
        offsets = input_count - len(config.columns)
        fitting = [name for name, e in ENCODINGS.items() if e.offsets == offsets and not e.averaged]
        advice = f"use encoding {' or '.join(fitting)}" if fitting else "no encoding gives that"
        raise ValueError(
            f"the first layer takes {input_count} inputs, but encoding {config.encoding!r} gives "
            f"{config.spec.channels}; with these {len(config.columns)} columns, {advice}"
        )


def check_layers(layers: Sequence[Layer], config: VoxelConfig) -> None:
    """Check every shape that the kernels rely on."""
    for index, layer in enumerate(layers):
        shape = layer.weight.shape
        fields: tuple[Any, ...] = tuple(layer)  # torch 2.8 cannot trace a slice of a NamedTuple
        for vector in fields[1:6]:
            if len(shape) != 2 or (vector is not None and tuple(vector.shape) != (shape[0],)):
                raise ValueError(
                    f"layer {index} needs a weight [out, in] and a bias [out], as does its norm; "
                    f"got {list(shape)} and {list(getattr(vector, 'shape', ()))}"
                )
        checks.validate_int("a layer's channels", int(shape[0]), 1, MAX_CHANNELS)
        if index == 0:
            check_width(int(shape[1]), config)
        elif shape[1] != 2 * layers[index - 1].weight.shape[0]:
            raise ValueError(
                f"layer {index} takes {shape[1]} inputs, but gets twice the last layer's "
                f"{layers[index - 1].weight.shape[0]} channels: the row's, and then the pillar's"
            )


def _prepare_layers(layers: Any, cloud: Array) -> list[Layer]:
    if is_exporting_onnx():
        raise ValueError("encode_pillars has no ONNX form; export gp.nn.PillarEncoder instead")
    is_list = isinstance(layers, (list, tuple)) and len(layers) > 0
    if not is_list or not all(isinstance(p, (list, tuple)) and len(p) == 2 for p in layers):
        raise TypeError(
            f"layers must be a list of one or more (weight, bias) pairs, got {layers!r:.80}"
        )
    prepared = []
    for index, pair in enumerate(layers):
        for array in pair:
            if not hasattr(array, "dtype") or "float" not in get_dtype_name(array):
                raise TypeError(
                    f"layer {index}'s weight and bias must be floating-point arrays, got "
                    f"{getattr(array, 'dtype', type(array).__name__)}"
                )
        if hasattr(cloud, "is_cpu"):  # a gradient returns to its parameter's device this way
            import torch

            moved = [is_tracing() or isinstance(array, torch.Tensor) for array in pair]
            pair = [
                torch.as_tensor(array).to(cloud.device) if is_moved else array
                for array, is_moved in zip(pair, moved, strict=True)
            ]
        prepared.append(Layer(*pair))
    return prepared
