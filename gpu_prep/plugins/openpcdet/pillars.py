"""The fast paths of the pillar encoders and of `PointPillarScatter`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from gpu_prep import compat
from gpu_prep.nn.pillar_net import read_layers
from gpu_prep.plugins import fast_paths, model_steps

Batch = dict[str, Any]


class _Encoder:
    """Runs a drop-in on the framework module's own layers, so its state dict is unchanged."""

    def __init__(self, drop_in: type[nn.Module], module: Any, arguments: Mapping[str, Any]) -> None:
        named = {name: value for name, value in arguments.items() if name not in ("self", "kwargs")}
        with torch.device("meta"):  # its own layers must not consume random numbers
            self.drop_in = drop_in(**named)
        self.drop_in.pfn_layers = module.pfn_layers

    def __call__(
        self, original: Callable[..., Batch], module: Any, batch_dict: Batch, **kwargs: object
    ) -> Batch:
        inputs = batch_dict["voxels" if isinstance(self.drop_in, compat.PillarVFE) else "points"]
        layers = module.pfn_layers
        is_unchanged = layers is self.drop_in.pfn_layers and read_layers(layers, inputs)  # no hooks
        if not is_unchanged or inputs.requires_grad or inputs.dtype != torch.float32:
            return original(module, batch_dict, **kwargs)
        return self.drop_in.forward(batch_dict)


def create_pillar_encoder(module: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    return _Encoder(compat.PillarVFE, module, arguments)


def create_dynamic_pillar_encoder(module: Any, arguments: Mapping[str, Any]) -> fast_paths.FastPath:
    return _Encoder(compat.DynamicPillarVFE, module, arguments)


def scatter_pillars(
    original: Callable[..., Batch], module: Any, batch_dict: Batch, **kwargs: object
) -> Batch:
    """`PointPillarScatter.forward`, with one canvas for each of `batch_size` samples."""
    if "batch_size" in batch_dict:
        features, coordinates = batch_dict["pillar_features"], batch_dict["voxel_coords"]
        shape = batch_dict["batch_size"], int(module.ny), int(module.nx)
        canvas = model_steps.scatter_pillars(features, coordinates, *shape)
        if canvas is not None:
            batch_dict["spatial_features"] = canvas
            return batch_dict
    return original(module, batch_dict, **kwargs)
