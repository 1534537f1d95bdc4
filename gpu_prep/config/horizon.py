"""Horizon Robotics' pre-processing JSON, translated to config keys."""

from collections.abc import Mapping
from typing import Any

from gpu_prep.core import checks

_RANGE_KEYS = ("back", "right", "bottom", "front", "left", "top")
_INTENSITY_KEYS = ("r_lower", "r_upper")
_SIZE_KEYS = ("x_scale", "y_scale")
_REQUIRED_KEYS = (
    "dim",
    "max_num_point",
    "max_num_point_pillar",
    *_RANGE_KEYS,
    *_INTENSITY_KEYS,
    *_SIZE_KEYS,
)

# `dim` selects one of Horizon's two pipelines, and with it the layout and the point limit.
PRESET_BY_DIM = {4: "horizon-pointpillars", 5: "horizon-centerpoint"}


def translate_config(document: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The preset that `document` starts from, and the keys that it changes.

    Keys that do not affect voxelization are ignored. The file holds no quantization scale.
    """
    for key in _REQUIRED_KEYS:
        if key not in document:
            other_keys = [name for name in document if name not in _REQUIRED_KEYS]
            raise ValueError(
                f"the Horizon config lacks {key!r}{checks.format_suggestion(key, other_keys)}"
            )
    value = {
        key: checks.validate_float(key, document[key]) for key in _RANGE_KEYS + _INTENSITY_KEYS
    }
    for low, high in (*zip(_RANGE_KEYS[:3], _RANGE_KEYS[3:], strict=True), _INTENSITY_KEYS):
        if not value[low] < value[high]:
            raise ValueError(f"the range from {low} to {high} is empty: {value[low], value[high]}")
    size = [checks.validate_float(key, document[key], positive=True) for key in _SIZE_KEYS]
    settings: dict[str, Any] = {
        "point_cloud_range": [value[key] for key in _RANGE_KEYS],
        "intensity_range": [value[key] for key in _INTENSITY_KEYS],
        "voxel_size": [*size, value["top"] - value["bottom"]],
        "max_voxels": checks.validate_int("max_num_point", document["max_num_point"], 1),
        "max_points_per_voxel": checks.validate_int(
            "max_num_point_pillar", document["max_num_point_pillar"], 1
        ),
    }
    on_dsp = document.get("run_on_dsp", False)
    if not isinstance(on_dsp, bool):
        raise TypeError(f"run_on_dsp must be true or false, got {on_dsp!r}")
    settings["overflow"] = "merge-dsp" if on_dsp else "merge"
    if "align_padding_point" in document:
        # The padded number of voxels itself: rounding up to it gives that same number.
        settings["alignment"] = checks.validate_int(
            "align_padding_point", document["align_padding_point"], settings["max_voxels"]
        )
    return PRESET_BY_DIM[checks.validate_int("dim", document["dim"], 4, 5)], settings
