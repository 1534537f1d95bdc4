"""Options that several commands share."""

import argparse
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpu_prep.config.bev_view import BevView
from gpu_prep.config.loading import load_config, presets, tomllib
from gpu_prep.config.quantization import as_quantization, replace_quantization_key
from gpu_prep.config.voxel_config import VoxelConfig
from gpu_prep.io import ColumnRequest
from gpu_prep.ops.backend import BACKENDS
from gpu_prep.tools.targets import TARGETS

_OUTPUTS = ("out", "png", "json")  # the options that name an output path


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="files, directories or quoted globs"
    )
    parser.add_argument("--list", type=Path, metavar="FILE", help="more inputs, one a line")


def get_inputs(options: argparse.Namespace) -> list[str]:
    from gpu_prep.dataset.search import read_list

    if not options.inputs and not options.list:
        raise ValueError("name at least one INPUT, or a --list of them")
    return options.inputs + (read_list(options.list) if options.list else [])


def list_input_files(options: argparse.Namespace) -> list[str]:
    """Every path that the options name as an input, which no output may overwrite."""
    paths = [v for key, v in vars(options).items() if isinstance(v, Path) and key not in _OUTPUTS]
    return [*map(str, paths), *vars(options).get("inputs", ()), options.config]


def add_backend(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        default="cpu",
        help="both give the same bytes; triton needs a GPU or TRITON_INTERPRET=1 (default: cpu)",
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        type=str.lower,
        choices=TARGETS,
        help="the device or runtime (default: the one whose format the config has)",
    )


def add_config(
    parser: argparse.ArgumentParser, default: str | None = None, views: bool = False
) -> None:
    """The config options and the reading options."""
    names = ", ".join(name for name in presets() if views or "bev" not in name)
    parser.add_argument(
        "--config",
        required=default is None,
        default=default,
        metavar="NAME",
        help=f"a TOML file, Horizon's JSON, or a preset: {names}",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key: max_voxels=12800, quantization.scale=0.0077, quantization=none",
    )
    reading = parser.add_argument_group("reading files")
    reading.add_argument(
        "--columns",
        metavar="NAMES",
        help="the columns of files that do not name them, with their types if not float32: "
        "x,y,z,intensity:uint8,_:uint8,ring:uint16",
    )
    reading.add_argument(
        "--fill",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a number to put in a column (time=0), or another column to use (time=offset_ns)",
    )
    reading.add_argument(
        "--origin",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="subtract from map coordinates or epoch times: x=635000,y=848000 or time=min",
    )
    reading.add_argument(
        "--scale",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="multiply a column, after --origin: time=1e-9 or intensity=1/255",
    )
    reading.add_argument("--topic", help="the point cloud topic, if a bag has several")


def load_voxel_config(options: argparse.Namespace) -> VoxelConfig:
    loaded, _ = load_config_or_view(options, {})
    if not isinstance(loaded, VoxelConfig):
        raise ValueError(f"{options.config} is a BEV view; this command needs a voxel config")
    return loaded


def load_config_or_view(
    options: argparse.Namespace, recorded: Mapping[str, Any]
) -> tuple[VoxelConfig | BevView, Any]:
    """The config with `--set` applied, and for a view the pool's quantization.

    A view has no quantization key, so the pool's defaults to the one in `recorded`.
    """
    is_view, overrides = False, dict[str, Any]()
    with contextlib.suppress(ValueError):  # a file may be complete only with its overrides
        is_view = isinstance(load_config(options.config), BevView)
    for key, value in map(_parse_assignment, options.set):
        if key.startswith("quantization."):
            defaults = recorded if is_view else load_config(options.config).to_dict()
            start = as_quantization(overrides.get("quantization", defaults.get("quantization")))
            key, value = (
                "quantization",
                replace_quantization_key(start, key.partition(".")[2], value),
            )
        overrides[key] = value
    pool_quantization = (
        overrides.pop("quantization", recorded.get("quantization")) if is_view else None
    )
    return load_config(options.config, **overrides), pool_quantization


def build_request(options: argparse.Namespace, config: VoxelConfig) -> ColumnRequest:
    """An entry of --columns such as `time=0` counts as a --fill."""
    columns = options.columns.split(",") if options.columns else []
    file_columns = [entry for entry in columns if "=" not in entry]
    fills = [entry for entry in columns if "=" in entry] + options.fill
    fill, origin, scale = (
        dict(_parse_assignment(part) for entry in entries for part in entry.split(","))
        for entries in (fills, options.origin, options.scale)
    )
    return ColumnRequest(config.columns, file_columns or None, fill, origin, scale)


def _parse_assignment(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. A value that is neither TOML nor a number is a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ValueError(f"expected NAME=VALUE, not {text!r}")
    try:
        return key.lower(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        pass
    try:
        return key.lower(), float(value)  # such as .5, which TOML does not allow
    except ValueError:
        return key.lower(), None if value.lower() in ("none", "null") else value
