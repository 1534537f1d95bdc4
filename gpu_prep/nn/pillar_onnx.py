"""The input of the padded pillar network, in plain torch operations that export to ONNX."""

import torch
from torch import Tensor

from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.ops.onnx_forms import convert_values


def widen_features(features: Tensor, config: VoxelConfig) -> Tensor:
    """Features of the config's dtype as float32. INT8 codes are dequantized."""
    quantization = config.quantization
    if quantization is None or features.is_floating_point():
        return features.float()
    return (features.float() - quantization.zero_point) * quantization.step


def round_features(features: Tensor, config: VoxelConfig) -> Tensor:
    """float32 features, rounded to the config's dtype and widened again."""
    if config.dtype == "float32":
        return features
    return widen_features(convert_values(features, config.spec.conversion), config)


def encode_padded(
    voxels: Tensor,
    sizes: Tensor,
    coordinates: Tensor,
    config: VoxelConfig,
    encoded: bool,
    rounded: bool,
) -> Tensor:
    """`encode_voxel_rows`, with the padding left in, as the frameworks compute it."""
    if voxels.ndim != 3:
        raise ValueError("voxels with layout 'flat' have no ONNX form; export layout 'packed'")
    spec, encoding = config.spec, config.spec.encoding
    is_filled = (torch.arange(spec.slots, device=sizes.device) < sizes[:, None])[..., None]
    if encoding.normalized and not encoded:
        voxels = (voxels - voxels.new_tensor(spec.origin)) / voxels.new_tensor(spec.span)
    elif encoding.offsets and not encoded:
        xyz = mask_features(voxels[..., :3], is_filled[..., 0])
        from_mean = xyz - xyz.sum(1, keepdim=True) / sizes.to(xyz.dtype).clamp(min=1)[:, None, None]
        x, y = coordinates[:, -1], coordinates[:, -2]
        cells = torch.stack([x, y, coordinates[:, -3] if coordinates.shape[1] > 2 else x * 0], 1)
        centres = (cells.to(xyz.dtype) + 0.5) * xyz.new_tensor(spec.size) + xyz.new_tensor(spec.lo)
        from_centre = (xyz - centres[:, None])[..., : encoding.from_centre]
        if encoding.centred:
            voxels = torch.cat([from_centre, voxels[..., encoding.from_centre :]], 2)
        voxels = torch.cat([voxels, from_mean, from_centre], 2)
    return mask_features(voxels if rounded else round_features(voxels, config), is_filled[..., 0])


def mask_features(features: Tensor, is_used: Tensor) -> Tensor:
    """`features`, with zeros along the last axis wherever `is_used` is false."""
    return torch.where(is_used[..., None], features, torch.zeros_like(features))
