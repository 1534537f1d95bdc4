"""Options that `dump` and `verify` share: the op, its settings and its inputs."""

import argparse
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gpu_prep.cli import options as shared
from gpu_prep.config.bev_view import BevView
from gpu_prep.config.quantization import as_quantization
from gpu_prep.core import checks
from gpu_prep.io.reading import read_frame
from gpu_prep.ops.bev_pool import AXES
from gpu_prep.ops.scatter import LAYOUTS
from gpu_prep.tools.verify.dump import VIEW_TENSORS, VOXEL_TENSORS
from gpu_prep.tools.verify.reference import OPS, read_calibration
from gpu_prep.tools.verify.settings import Options, Setup

INPUTS = {
    "pillars": "scatter's input, [M,C]",
    "plan": "a plan's bytes, in either format",
    "depth": "the pool's first input",
    "context": "the pool's second input",
}


def add_arguments(parser: argparse.ArgumentParser, op_help: str) -> None:
    parser.add_argument(
        "input", type=Path, metavar="INPUT", help="a cloud or a bag; for a view, a calibration"
    )
    parser.add_argument(
        "--frame", type=int, default=0, metavar="N", help="of a bag or a JSON list (default: 0)"
    )
    shared.add_config(parser, views=True)
    shared.add_backend(parser)
    add = parser.add_argument_group("scatter, plan and pool").add_argument
    add("--op", type=str.lower, choices=OPS, help=op_help)
    for name, help_text in INPUTS.items():
        add(f"--{name}", type=Path, metavar="FILE", help=help_text)
    add("--layout", type=str.lower, choices=LAYOUTS, help="of the canvas or grid (default: nhwc)")
    add("--dtype", type=str.lower, choices=checks.DTYPES, help="of inputs that are not .npy")
    add("--channels", type=int, metavar="C", help="of generated pillars (64) or context (80)")
    add("--zero-point", type=int, metavar="N", help="what a canvas's empty cells hold (default: 0)")
    add("--plan-format", type=int, choices=(1, 2), help="default: a dumped plan's own, or 1")
    add("--axes", type=str.lower, choices=AXES, help="of depth and context (default: hwc)")
    for name in ("depth", "context"):
        add(f"--{name}-zero-point", type=int, metavar="N", help=f"of INT8 {name} (default: 0)")


def build_setup(options: argparse.Namespace, description: Mapping[str, Any]) -> Setup:
    """Options that are not config keys default to those in the dump's `description`."""
    config, quantization = shared.load_config_or_view(options, description.get("config", {}))
    recorded, values = description.get("options", {}), {}
    for name in (field.name for field in dataclasses.fields(Options)):
        value = recorded.get(name) if getattr(options, name) is None else getattr(options, name)
        if value is not None:
            values[name] = value
    return Setup(config, Options(**values), as_quantization(quantization))


def read_input(options: argparse.Namespace, setup: Setup) -> Any:
    """The cloud, or for a view the four matrices."""
    if isinstance(setup.config, BevView):
        return read_calibration(options.input, options.frame)
    request = shared.build_request(options, setup.config)
    return read_frame(options.input, request, options.topic, options.frame)


def select_op(options: argparse.Namespace, setup: Setup) -> str:
    """By default voxelize or plan, or scatter or pool if one of their inputs is given."""
    is_view = isinstance(setup.config, BevView)
    first, second = OPS[2:] if is_view else OPS[:2]
    has_inputs = any(getattr(options, name) for name in INPUTS)
    if options.op not in (None, first, second):
        kind = "a voxel config" if is_view else "a BEV view, such as bevfusion-nuscenes"
        raise ValueError(f"--op {options.op} needs {kind}")
    if has_inputs and options.op == first:
        raise ValueError(f"--op {first} takes no input tensors; did you mean --op {second}?")
    return options.op or (second if has_inputs else first)


def get_tensor_paths(
    options: argparse.Namespace, setup: Setup, names: Iterable[str]
) -> dict[str, Path | None]:
    """The file named for each of these tensors that this kind of config has."""
    valid_names = VIEW_TENSORS if isinstance(setup.config, BevView) else VOXEL_TENSORS
    paths = {name: getattr(options, name) for name in names}
    for name, path in paths.items():
        if path and name not in valid_names:
            raise ValueError(
                f"--{name} does not go with {options.config}, which has {', '.join(valid_names)}"
            )
    return {name: path for name, path in paths.items() if name in valid_names}
