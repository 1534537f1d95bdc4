"""Find where a device's tensors differ from ours, and why.

  gpu-prep verify frame.bin --config horizon-centerpoint --dump dir/    against a device
  gpu-prep verify calibration.json --config sima-bevfusion --dump dir/  its plan and pool
  gpu-prep verify frame.bin --config horizon-centerpoint                CPU against Triton

Every tensor in the dump is compared. If one differs, the usual mistakes are tried, and the report
gives the arguments that reproduce the dump.
Exit status: 0 the same; 1 different; 2 could not compare.
"""

import argparse
import dataclasses
from pathlib import Path

from gpu_prep.cli import options as shared
from gpu_prep.cli import tensors
from gpu_prep.dataset import writing
from gpu_prep.tools.verify import reference
from gpu_prep.tools.verify.dump import (
    VIEW_TENSORS,
    VOXEL_TENSORS,
    read_description,
    read_dump,
    wrap_arrays,
)
from gpu_prep.tools.verify.settings import ASSUMPTIONS, MATCHES

OUTPUTS = [name for name in VOXEL_TENSORS + VIEW_TENSORS if name not in tensors.INPUTS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tensors.add_arguments(parser, "without a dump, the last op to run on both backends")
    add = parser.add_argument_group(
        "a dump (.npy is NumPy's, .txt is text, all else raw)"
    ).add_argument
    add("--dump", type=Path, metavar="DIR", help="a directory as `dump` writes it")
    for name in OUTPUTS:
        add(f"--{name.replace('_', '-')}", type=Path, metavar="FILE", help=f"the dumped {name}")
    add = parser.add_argument_group("comparing").add_argument
    add(
        "--match",
        type=str.lower,
        choices=MATCHES,
        default="order",
        help="pair voxels by number (the default) or by coordinate; `unordered` also lets a voxel "
        "hold its points in any order, and a full one any of them",
    )
    add(
        "--atol",
        type=float,
        default=0,
        metavar="X",
        help="a tolerance for floats; a plan's is metres",
    )
    add(
        "--rtol",
        type=float,
        default=0,
        metavar="X",
        help="a tolerance relative to each expected value",
    )
    add(
        "--assume",
        action="append",
        default=[],
        metavar="FAULT",
        help=f"expect a fault that a report has named: {', '.join(ASSUMPTIONS)}",
    )
    add("--png", type=Path, metavar="FILE", help="draw where on the ground plane the two differ")


def main(options: argparse.Namespace) -> int:
    from gpu_prep.tools.pictures import write_png
    from gpu_prep.tools.verify.report import Report

    input_files = shared.list_input_files(options)
    if options.png:
        writing.check_output(options.png, writing.PNG, input_files)
    description = read_description(options.dump)
    assumed = dict(entry.lower().partition("=")[::2] for entry in options.assume)
    rules = {"assumed": assumed, "match": options.match, "atol": options.atol, "rtol": options.rtol}
    setup = dataclasses.replace(tensors.build_setup(options, description), **rules)
    frame = tensors.read_input(options, setup)
    dump = read_dump(
        options.dump, tensors.get_tensor_paths(options, setup, [*OUTPUTS, *tensors.INPUTS])
    )
    has_plan = "plan" in dump and dump.keys().isdisjoint(("depth", "context"))
    if options.dump or has_plan or not dump.keys().isdisjoint(OUTPUTS):
        backend, sides = options.backend, f"{options.backend} and the dump"
    else:
        backend, sides = "cpu", "cpu and triton"
        dump = wrap_arrays(
            reference.compute_tensors(
                tensors.select_op(options, setup), frame, dump, setup, "triton"
            )
        )
    report = Report(setup, sides, description)
    try:
        report.check(frame, dump, backend)
    finally:
        print(*report.lines, sep="\n", end="\n" * bool(report.lines))
    if options.png:
        write_png(options.png, report.picture(), input_files)
    return 0 if report.same else 1
