"""Take a simulated street from points and cameras to two grids, and draw them."""

import argparse
from pathlib import Path

from gpu_prep.dataset import writing
from gpu_prep.ops.backend import BACKENDS, has_gpu, is_interpreter_requested


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default="gpu-prep-demo.png", help="the picture (default: %(default)s)"
    )
    parser.add_argument(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        help="default: triton if a supported GPU is present",
    )


def main(options: argparse.Namespace) -> int:
    from gpu_prep.tools.demo import run_demo
    from gpu_prep.tools.pictures import write_png

    writing.check_output(options.out, writing.PNG)
    backend = options.backend or ("triton" if has_gpu() else "cpu")
    interpreted = backend == "triton" and is_interpreter_requested()
    write_png(options.out, run_demo(backend, interpreted, print))
    print(f"Saved {options.out}")
    return 0
