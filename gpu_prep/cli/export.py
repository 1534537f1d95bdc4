"""Write a calibration set: each frame's model inputs, as float32 before quantization.

  gpu-prep export velodyne/ --config horizon-pointpillars --frames 100 --out calibration/

DIR gets a directory for each tensor, with a file for each frame: features/000000.npy and so on.
Exit status: 0 done; 1 done, but some files could not be read; 2 not done.
"""

import argparse
from pathlib import Path

from gpu_prep.cli import options as shared
from gpu_prep.tools.targets import select_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_inputs(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the output directory"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("npy", "bin"),
        default="npy",
        help="NumPy files, or raw bytes in C order (default: npy)",
    )
    parser.add_argument(
        "--frames", type=int, metavar="N", help="export N evenly spaced frames (default: all)"
    )
    parser.add_argument(
        "--batch-axis",
        action=argparse.BooleanOptionalAction,
        help="keep a fixed layout's first axis, of length 1 (default: unless the target lacks it)",
    )
    shared.add_config(parser)
    shared.add_target(parser)
    shared.add_backend(parser)


def main(options: argparse.Namespace) -> int:
    from gpu_prep.tools.export import Exporter

    config, batch_axis = shared.load_voxel_config(options), options.batch_axis
    if batch_axis is None:
        batch_axis = select_target(config, options.target).has_batch_axis
    exporter = Exporter(config, options.out, options.format, batch_axis, options.backend)
    exporter.write_set(
        shared.get_inputs(options),
        shared.build_request(options, config),
        options.topic,
        options.frames,
    )
    print(exporter.format_report())
    return 1 if exporter.failures else 0
