"""The settings of a comparison, and changes to them as command-line arguments."""

import dataclasses
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_prep.config.bev_view import BevView
from gpu_prep.config.quantization import Quantization, as_quantization, replace_quantization_key
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks
from gpu_prep.ops.bev_pool import AXES
from gpu_prep.ops.scatter import LAYOUTS

# Device faults that no config can express: by name, the value's metavar and a description.
ASSUMPTIONS = {
    "ties-away": ("", "the device rounds ties away from zero, as C's roundf does"),
    "ties-up": ("", "the device rounds by floor(v + 0.5)"),
    "wrapped-codes": ("", "the device lets INT8 codes wrap around instead of saturating them"),
    "cut-bfloat16": ("", "the device cuts floats off to bfloat16 instead of rounding them"),
    "reciprocal-cells": ("", "the device finds cells with a reciprocal in place of the division"),
    "reciprocal-features": ("", "the device encodes with a reciprocal in place of the division"),
    "truncated-cells": ("", "the device truncates cells, and so keeps points just below the range"),
    "clamped-cells": ("", "the device keeps lo <= p < hi, and moves a cell past the grid into it"),
    "swapped-coordinates": ("", "x and y are swapped in the coordinates"),
    "columns": ("NAMES", "the device reads the cloud's columns in another order"),
    "channels": ("NAMES", "the device writes the channels in another order"),
    "axes": (
        "LETTERS",
        "the features' axes of voxels (m), slots (t) and channels (c) are reordered",
    ),
    "intensity-divisor": ("NUMBER", "the device divides the intensity, for another range"),
    "intensity-factor": ("NUMBER", "the device multiplies the intensity, for another range"),
    "uncapped-counts": ("", "the device's counts go on past max_voxels and max_points_per_voxel"),
    "stale-rows": ("", "the unused rows are stale, which is harmless only if nothing reads them"),
    "stale-slots": ("", "the empty slots of voxels in use are stale, and a model would read them"),
    "transposed-canvas": ("", "x and y are swapped in the canvas"),
    "all-rows": ("", "the device scatters every row, whatever the count"),
    "stale-cells": ("", "the device does not clear the empty cells"),
    "floored-cells": ("", "the device floors the frustum's cells, where checkpoints truncate them"),
    "swapped-cells": ("", "x and y are swapped in the plan's cells"),
    "first-img-aug": ("", "the device uses the first camera's img_aug_matrix for all"),
    "no-lidar-aug": ("", "the device ignores lidar_aug_matrix"),
    "no-baseline": ("", "the device ignores the fourth column of the intrinsics"),
}
MATCHES = ("order", "coordinate", "unordered")

# By "set KEY", "assume NAME" or the name of a field of Setup.
Changes = Mapping[str, Any]


@dataclass(frozen=True)
class Options:
    """The settings of scatter, plan and pool, which a config does not hold."""

    layout: str = "nhwc"
    zero_point: int = 0
    dtype: str | None = None  # of the inputs, where their files do not say
    channels: int | None = None
    plan_format: int | None = None
    axes: str = "hwc"
    depth_zero_point: int = 0
    context_zero_point: int = 0

    def __post_init__(self) -> None:
        for name, choices in (("layout", LAYOUTS), ("axes", AXES), ("dtype", checks.DTYPES)):
            if (value := getattr(self, name)) is not None:
                vars(self)[name] = checks.validate_choice(name, value, choices)
        for name in ("zero_point", "depth_zero_point", "context_zero_point"):
            checks.validate_int(name, getattr(self, name), -128, 127)
        if self.channels is not None:
            checks.validate_int("channels", self.channels, 1)


@dataclass(frozen=True)
class Setup:
    config: Any  # a VoxelConfig or a BevView
    options: Options = Options()
    pool_quantization: Quantization | None = None
    assumed: Mapping[str, str] = field(default_factory=dict)
    match: str = "order"
    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        checks.validate_keys("--assume", self.assumed, ASSUMPTIONS)
        for name, value in self.assumed.items():
            form = ASSUMPTIONS[name][0]
            if bool(form) != bool(value):
                raise ValueError(f"write --assume {name}{'=' * bool(form)}{form}")
        if not (0 <= self.atol < float("inf") and 0 <= self.rtol < float("inf")):
            raise ValueError(f"--atol {self.atol} and --rtol {self.rtol} must be finite and >= 0")

    @property
    def quantization(self) -> Quantization | None:
        is_view = isinstance(self.config, BevView)
        return self.pool_quantization if is_view else self.config.quantization

    def settings(self) -> dict[str, Any]:
        """Return what `--set` can change, as `dump.json` records it."""
        if isinstance(self.config, VoxelConfig):
            return self.config.to_dict()
        quantization = self.quantization and self.quantization.to_dict()
        return json.loads(self.config.json) | {"quantization": quantization}

    def apply_changes(self, changes: Changes) -> "Setup":
        """Return a copy with `changes` applied. Raises ValueError if that is invalid."""
        fields: dict[str, Any] = {"assumed": dict(self.assumed), "options": self.options}
        keys: dict[str, Any] = {}
        for key, value in changes.items():
            kind, _, name = key.partition(" ")
            if kind == "assume":
                fields["assumed"][name] = value
            elif name.startswith("quantization."):
                table = as_quantization(keys.get("quantization", self.quantization))
                keys["quantization"] = replace_quantization_key(
                    table, name.partition(".")[2], value
                )
            elif kind == "set":
                keys[name] = value
            elif hasattr(self.options, kind):
                fields["options"] = dataclasses.replace(fields["options"], **{kind: value})
            else:
                fields[kind] = value
        if isinstance(self.config, BevView) and "quantization" in keys:
            fields["pool_quantization"] = as_quantization(keys.pop("quantization"))
        if keys and isinstance(self.config, BevView):
            fields["config"] = dataclasses.replace(self.config, **keys)
        elif keys:
            fields["config"] = self.config.replace(**keys)
        return dataclasses.replace(self, **fields)


def format_flags(changes: Changes) -> str:
    """Return the arguments of `gpu-prep verify` that make these changes."""
    words: list[str] = []
    for key, value in changes.items():
        kind, _, name = key.partition(" ")
        text = format_value(value)
        argument = f"{name}={text}" if name and text else name or text
        words += f"--{kind.replace('_', '-')}", argument
    return shlex.join(words)


def format_value(value: Any) -> str:
    """Format a value as `--set` parses it."""
    if value is None or isinstance(value, str):
        return "none" if value is None else value
    return json.dumps(value, separators=(",", ":"))


def diff_settings(
    settings: Mapping[str, Any], recorded: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Return both values of each key of `--set` on which two tables of settings differ."""
    current, stored = _flatten(settings), _flatten(recorded)
    if "quantization" in stored:  # it has none
        current = {key: value for key, value in current.items() if "." not in key}
        current["quantization"] = settings.get("quantization")
    unset = {"quantization", "quantization.scale", "quantization.multiplier"} - set(stored)
    pairs = {
        key: (current.get(key), stored.get(key)) for key in stored | current if key not in unset
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(settings)
    if isinstance(flat.get("quantization"), Mapping):
        flat |= {f"quantization.{key}": value for key, value in flat.pop("quantization").items()}
    return flat
