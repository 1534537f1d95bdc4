"""Write one frame's tensors, to feed a device or to compare it with.

  gpu-prep dump frame.bin --config horizon-centerpoint --format horizon --out dump/
  gpu-prep dump frame.bin --config pointpillars-kitti --op scatter --layout nchw --out dump/
  gpu-prep dump calibration.json --config sima-bevfusion --op pool --dtype bfloat16 --out dump/

Scatter and pool get generated inputs unless you give some, and those are written too.
"""

import argparse
from pathlib import Path

from gpu_prep.cli import tensors
from gpu_prep.tools.verify import reference
from gpu_prep.tools.verify.dump import FORMATS, read_dump, write_dump


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the output directory"
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=FORMATS,
        default="raw",
        help="a .bin, a .npy, or Horizon's .txt of one integer a line (default: raw)",
    )
    tensors.add_arguments(parser, "the last op to run (default: voxelize, or plan for a view)")


def main(options: argparse.Namespace) -> int:
    setup = tensors.build_setup(options, {})
    inputs = read_dump(None, tensors.get_tensor_paths(options, setup, tensors.INPUTS))
    op, frame = tensors.select_op(options, setup), tensors.read_input(options, setup)
    arrays = reference.compute_tensors(op, frame, inputs, setup, options.backend)
    for path in write_dump(arrays, setup, options.out, options.format):
        print(f"{path}  {arrays[path.stem].dtype} {list(arrays[path.stem].shape)}")
    return 0
