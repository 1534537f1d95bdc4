"""The capabilities of each device or runtime that the suggestions of `inspect` depend on."""

from typing import NamedTuple

from gpu_prep.config.voxel_config import VoxelConfig


class Target(NamedTuple):
    name: str
    float_types: tuple[str, ...]  # the supported feature types other than INT8
    has_zero_point: bool = True
    uses_multiplier: bool = False  # its quantization takes a multiplier instead of a scale
    has_fixed_slots: bool = False  # its kernels are written for one max_points_per_voxel
    has_batch_axis: bool = True  # in its model's inputs


TARGETS = {
    target.name: target
    for target in (
        Target("horizon", (), has_zero_point=False),
        Target("sima", ("bfloat16",), uses_multiplier=True),
        Target(
            "tensorrt",
            ("float16", "float32"),
            has_zero_point=False,
            has_fixed_slots=True,
            has_batch_axis=False,
        ),
        Target("any", ("float16", "bfloat16", "float32")),
    )
}


def select_target(config: VoxelConfig, name: str | None = None) -> Target:
    """The target called `name`, or else the one whose format the config has."""
    if name is not None:
        return TARGETS[name]
    if config.layout in ("ctm", "cmt"):
        return TARGETS["horizon"]
    if config.layout == "padded" and config.coordinate_width in (3, 4):
        return TARGETS["tensorrt"]
    uses_multiplier = config.quantization is not None and config.quantization.scale is None
    if config.layout == "padded" and (uses_multiplier or config.dtype == "bfloat16"):
        return TARGETS["sima"]
    return TARGETS["any"]._replace(uses_multiplier=uses_multiplier)
