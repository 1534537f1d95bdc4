"""Run an unmodified OpenPCDet or mmdetection3d script with its plugin active.

  gpu-prep launch tools/train.py --cfg_file tools/cfgs/kitti_models/pointpillar.yaml
  gpu-prep launch torchrun --nproc_per_node 8 train.py --launcher pytorch --cfg_file ...

The plugin of whichever framework is imported is activated, in child processes too.
"""

import argparse
import os

from gpu_prep.plugins.launcher import build_launch_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-fast-paths",
        action="store_true",
        help="only stand in for the extensions; the same as GPU_PREP_FAST_PATHS=0",
    )
    parser.add_argument(
        "script", help="a Python script, a shell script, or a program such as torchrun"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def main(options: argparse.Namespace) -> int:
    spec = build_launch_spec([options.script, *options.arguments], not options.no_fast_paths)
    os.chdir(spec.working_directory)
    os.execvpe(spec.command[0], spec.command, spec.environment)
