"""The layers that `PillarEncoder` and the frameworks' drop-ins share, and how they are run.

The kernels read the layers' parameters and never call the layers. A network in which that would
make a difference is called instead, as the ordinary padded network.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.core.specs import Conversion
from gpu_prep.nn import pillar_onnx
from gpu_prep.nn.norms import has_hooks, read_layer
from gpu_prep.ops.encode import MAX_CHANNELS, Layer, apply_layers, check_layers, uses_triton
from gpu_prep.ops.operator import is_exporting_onnx, is_tracing
from gpu_prep.ops.pillar_rows import PillarRows, VoxelOptions, encode_voxel_rows

NormFactory = Callable[[int], nn.Module] | None
_KERNEL_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


def create_default_norm(channels: int) -> nn.Module:
    return nn.BatchNorm1d(channels, eps=1e-3, momentum=0.01)


class PillarLayer(nn.Module):
    """One layer's parameters. Calling it gives the ordinary layer on [P,T,C] rows."""

    def __init__(
        self, input_count: int, channels: int, create_norm: NormFactory, norm_first: bool
    ) -> None:
        super().__init__()
        # An optimizer's checkpoint lists parameters by index, so their order is the original's.
        norm = create_norm and create_norm(channels)
        if norm_first:
            self.norm = norm
        self.linear = nn.Linear(input_count, channels, bias=norm is None)
        self.norm = norm

    def forward(self, rows: Tensor) -> Tensor:
        rows, norm = self.linear(rows), getattr(self, "norm", None)
        return torch.relu(rows if norm is None else norm(rows.transpose(1, 2)).transpose(1, 2))


def create_layers(
    input_count: int,
    channels: Sequence[int],
    create_norm: NormFactory,
    norm_first: bool = False,
    halve: bool = True,
) -> nn.ModuleList:
    """With `halve`, every layer but the last has half its `channels`."""
    channels = checks.validate_sequence("channels", channels)
    checks.validate_int("the number of layers", len(channels), 1)
    layers = nn.ModuleList()
    for index, width in enumerate(channels):
        is_halved = halve and index < len(channels) - 1
        width = checks.validate_int("a layer's channels", width, 1, MAX_CHANNELS)
        if is_halved and width % 2:
            raise ValueError(f"channels must be even in every layer but the last, got {width}")
        output_count = width // 2 if is_halved else width
        layers.append(PillarLayer(input_count, output_count, create_norm, norm_first))
        input_count = 2 * output_count
    return layers


def _is_framework_layer(module: Any) -> bool:
    """These have the same submodules as a `PillarLayer`, but their `forward` also pools."""
    return type(module).__name__ in ("PFNLayer", "PFNLayerV2", "VFELayer")


def _call_layer(module: Any, rows: Tensor) -> Tensor:
    if not _is_framework_layer(module):
        return module(rows)
    if has_hooks(module):
        raise ValueError(f"a hook on a {type(module).__name__} cannot run in a drop-in network")
    return PillarLayer.forward(module, rows)


def read_layers(modules: Any, data: Tensor) -> list[Layer] | None:
    """The parameters for the kernels, or None if the modules must be called."""
    layers = []
    for module in modules:
        is_known = type(module).forward is PillarLayer.forward or _is_framework_layer(module)
        if not is_known or has_hooks(module):
            return None
        layer = read_layer(module.linear, getattr(module, "norm", None))
        if layer is None:
            return None
        layers.append(layer)
    if data.device != (device := layers[0].weight.device):
        raise ValueError(f"the points are on {data.device}, but the module is on {device}")
    return layers


def select_dtypes(layers: list[Layer], data: Tensor) -> tuple[torch.dtype, str]:
    """The dtype that the padded network would return, and the one that the kernels write."""
    device, dtype = data.device.type, layers[0].weight.dtype
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    return dtype, _KERNEL_DTYPES.get(dtype, "float32")


def check_no_tangent(name: str, data: Tensor) -> None:
    if not is_tracing() and unpack_dual(data).tangent is not None:
        raise ValueError(f"the {name} have a forward-mode tangent, but no derivative here")


def check_no_gradient(name: str, data: Tensor) -> None:
    check_no_tangent(name, data)
    if data.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"the {name} require grad, but have no gradient here; detach them")


def encode_rows(
    modules: Any, pillars: PillarRows, config: VoxelConfig, slots: int, backend: str | None
) -> Tensor:
    """[P,C]: each pillar's features. `slots` is 0 for dynamic pillars."""
    layers = read_layers(modules, pillars.rows)
    if layers is not None:
        check_layers(layers, config)
        dtype, kernel_dtype = select_dtypes(layers, pillars.rows)
        return apply_layers(pillars, layers, slots, Conversion(kernel_dtype), backend).to(dtype)
    rows, sizes = pillars.rows[:, : config.spec.channels], pillars.sizes
    rows = rows.to(next(modules.parameters(), rows).dtype)
    if not slots:
        has_spare_row = uses_triton(rows, backend)
        return _call_dynamic(modules, rows[:-1] if has_spare_row else rows, sizes)
    used, slot = (sizes > 0).nonzero()[:, 0], torch.arange(slots, device=rows.device)
    is_filled = slot < sizes[used, None]
    padded = rows[(pillars.starts[used, None] + slot) * is_filled].where(is_filled[..., None], 0)
    features = call_padded(modules, padded)
    return features.new_zeros(sizes.shape[0], features.shape[1]).index_copy(0, used, features)


def encode_voxels(
    modules: Any,
    voxels: Tensor,
    sizes: Tensor,
    coordinates: Tensor,
    config: VoxelConfig,
    backend: str | None = None,
    *,
    encoded: bool = False,
    rounded: bool = False,
    check: bool = False,
    virtual_column: int | None = None,
) -> Tensor:
    """[P,C], for the arguments of `encode_voxel_rows`. `config.spec` must be cached.

    `virtual_column` is replaced by 1 where it is -1, and by 0 elsewhere.
    """
    check_no_gradient("voxels", voxels)
    if is_exporting_onnx():
        rows = pillar_onnx.encode_padded(voxels, sizes, coordinates, config, encoded, rounded)
    else:
        options = VoxelOptions(uses_triton(voxels, backend), encoded, rounded, check)
        pillars = encode_voxel_rows(backend, voxels, sizes, coordinates, config, options)
        rows = pillars.rows
    if virtual_column is not None:
        rows[..., virtual_column] = rows[..., virtual_column] == -1
    if is_exporting_onnx():
        return pillar_onnx.mask_features(call_padded(modules, rows), sizes > 0)
    return encode_rows(modules, pillars, config, config.max_points_per_voxel, backend)


def call_padded(modules: Any, rows: Tensor) -> Tensor:
    """The ordinary network, from [P,T,C] to [P,C]."""
    for index, module in enumerate(modules):
        if index:
            rows = torch.cat([rows, rows.amax(1, keepdim=True).expand_as(rows)], 2)
        rows = _call_layer(module, rows)
    return rows.amax(1)


def _call_dynamic(modules: Any, rows: Tensor, sizes: Tensor) -> Tensor:
    row_pillars = torch.repeat_interleave(sizes.long(), output_size=rows.shape[0])
    maxima = None
    for module in modules:
        inputs = rows if maxima is None else torch.cat([rows, maxima[row_pillars]], 1)
        rows = _call_layer(module, inputs[:, None])[:, 0]
        maxima = rows.new_zeros(sizes.shape[0], rows.shape[1]).scatter_reduce(
            0, row_pillars[:, None].expand_as(rows), rows, "amax", include_self=False
        )
    return maxima  # type: ignore[return-value]
