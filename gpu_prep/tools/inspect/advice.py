"""Suggested settings for the data and the target, and each feature type's resolution."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from gpu_prep.config.quantization import Quantization
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.tools.targets import Target

Channel = dict[str, Any]  # as in the report


def suggest_settings(
    config: VoxelConfig, target: Target, channels: list[Channel], voxel_count: int, point_count: int
) -> dict[str, Any]:
    """`voxel_count` is the maximum per frame, and `point_count` the 99th percentile per voxel."""
    observed = [channel for channel in channels if channel["min"] is not None]
    quantization = _fit_quantization(config, target, observed)
    slots = config.max_points_per_voxel if target.has_fixed_slots else max(point_count, 1)
    return {
        "target": target.name,
        "max_voxels": max(math.ceil(voxel_count * 1.1 / 128), 1) * 128,
        "max_points_per_voxel": slots,
        "quantization": quantization.to_dict(),
        "channels_under_four_codes": [
            channel["name"]
            for channel in observed
            if 0 < channel["max"] - channel["min"] < 3 * quantization.step
        ],
        "resolution": {
            dtype: compute_resolution(config, observed, dtype, quantization)
            for dtype in ("int8", *target.float_types)
        },
    }


def compute_step(magnitude: float, dtype: str, quantization: Quantization | None) -> float:
    """The spacing of the values of `dtype` at `magnitude`."""
    if dtype == "int8" and quantization:
        return quantization.step
    limits = ml_dtypes.finfo(np.dtype(dtype))
    return float(limits.eps) * 2.0 ** (math.frexp(max(magnitude, float(limits.tiny)))[1] - 1)


def compute_resolution(
    config: VoxelConfig, channels: list[Channel], dtype: str, quantization: Quantization | None
) -> dict[str, float | None]:
    """In metres, the coarsest step of x and y, and that of their offsets from a cell's centre."""
    spec, steps = config.spec, dict[str, float | None]()
    units = spec.span[:2] if spec.encoding.normalized else (1, 1)
    for key, suffix in (("position", ""), ("offset", "-centre")):
        steps[key] = max(
            (
                unit * compute_step(max(-channel["min"], channel["max"]), dtype, quantization)
                for axis, unit in zip("xy", units, strict=True)
                for channel in channels
                if channel["name"] == axis + suffix and channel["min"] is not None
            ),
            default=None,
        )
    return steps


def _fit_quantization(config: VoxelConfig, target: Target, channels: list[Channel]) -> Quantization:
    """The finest quantization that covers zero and every observed value, with any rounding."""
    low = min([0.0, *(channel["min"] for channel in channels)])
    high = max([0.0, *(channel["max"] for channel in channels)])
    min_step = (high - low) / 254 if target.has_zero_point else max(-low / 128, high / 127)
    # The margin covers rounding to four significant digits, an error of at most 0.05%.
    min_step = min(max(min_step * 1.0006, 1e-30), 1e30) if min_step else 1.0
    key, factor = ("multiplier", 1 / min_step) if target.uses_multiplier else ("scale", min_step)
    factor = float(f"{factor:.4g}")
    step = 1 / factor if target.uses_multiplier else factor
    return Quantization(
        **{key: factor},
        zero_point=min(-128 + math.ceil(-low / step), 127) if target.has_zero_point else 0,
        rounding=config.quantization.rounding if config.quantization else "nearest-even",
    )
