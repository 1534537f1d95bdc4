"""A pickle names each class by its module, so those names must outlast any move of the code."""

import sys

# Modules that pickles of release 0.1.0 name, and where their classes are.
_RELEASED = {
    "bev_plan.cache": "ops.plan_cache",
    "bev_view": "config.bev_view",
    "dynamic": "ops.dynamic",
    "quantization": "config.quantization",
    "quantized": "core.quantized",
    "specs": "core.specs",
    "voxel_config": "config.voxel_config",
    "voxels": "ops.voxels",
}


def publish(package: str) -> None:
    """Make the classes in a package's `__all__` go by that package's name."""
    names = vars(sys.modules[package])
    for name in names["__all__"]:
        if isinstance(names.get(name), type):
            names[name].__module__ = package


def alias_released_modules() -> None:
    for old, new in _RELEASED.items():
        sys.modules[f"gpu_prep.{old}"] = sys.modules[f"gpu_prep.{new}"]
