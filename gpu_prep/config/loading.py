"""Loading a config from a preset's name or a file."""

import json
import os
import sys
from pathlib import Path
from typing import Any, Literal, overload

from gpu_prep.config import horizon
from gpu_prep.config.bev_view import RANGE_KEYS, BevView
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.core import checks

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ViewPreset = Literal["bevdet-nuscenes", "bevfusion-nuscenes", "sima-bevfusion"]

MAX_CONFIG_BYTES = 2**20
_PRESET_DIRECTORY = Path(__file__).parents[1] / "configs"


def presets() -> list[str]:
    """The names that `load_config` knows."""
    return sorted(path.stem for path in _PRESET_DIRECTORY.glob("*.toml"))


@overload
def load_config(source: ViewPreset, /, **overrides: object) -> BevView: ...
@overload
def load_config(source: str | os.PathLike[str], /, **overrides: object) -> VoxelConfig | Any: ...
def load_config(source: str | os.PathLike[str], /, **overrides: object) -> VoxelConfig | BevView:
    """Load a voxel config or a camera view.

    Args:
        source: a preset's name, or the path of a TOML file or of Horizon's JSON. That JSON holds
            no quantization scale, so it gives float32 unless `quantization` is among the overrides.
        overrides: keys to replace.

    Returns:
        A `VoxelConfig`, or a `BevView` if the source describes a view.
    """
    path = _resolve_path(source)
    settings = _read_settings(path)
    if path.suffix.lower() == ".json":
        preset, changes = horizon.translate_config(settings)
        dtype = "float32" if overrides.get("quantization") is None else "int8"
        settings = (
            _read_settings(_resolve_path(preset)) | changes | {"dtype": dtype, "quantization": None}
        )
    is_view = any(key in settings for key in (*RANGE_KEYS, "xs", "ds"))
    return (BevView if is_view else VoxelConfig).from_dict(settings | overrides)


def _resolve_path(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a preset's name or a config file's path, got {source!r}")
    names = presets()
    if isinstance(source, str) and source.lower() in names:
        return _PRESET_DIRECTORY / f"{source.lower()}.toml"
    if not os.path.isfile(source):
        name = os.fspath(source)
        raise ValueError(
            f"{name!r} is neither a config file nor a preset"
            f"{checks.format_suggestion(name, names)}; "
            f"the presets are {', '.join(names)}"
        )
    return Path(source)


def _read_settings(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is not a config: it is larger than {MAX_CONFIG_BYTES} bytes")
    is_json = path.suffix.lower() == ".json"
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = json.loads(text) if is_json else tomllib.loads(text)
        if not isinstance(document, dict):
            raise ValueError(f"expected an object at the top level, got {type(document).__name__}")
        return _lowercase_keys(document)
    except (ValueError, RecursionError) as error:
        format_name = "JSON" if is_json else "TOML"
        raise ValueError(f"{path} is not a valid {format_name} config: {error}") from None


def _lowercase_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise ValueError(f"key {key!r} appears twice")
        lowered[key.lower()] = _lowercase_keys(value) if isinstance(value, dict) else value
    return lowered
