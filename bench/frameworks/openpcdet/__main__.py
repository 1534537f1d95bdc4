"""Check or time the OpenPCDet plugin in a checkout, which is neither built nor modified.

prove    compares the fast paths with OpenPCDet's own code, for each shipped config
time     times whole training and inference steps with and without the fast paths
loader   times the loader on one CPU core, against OpenPCDet's compiled CPU extensions too

OpenPCDet's requirements must be installed. Without a GPU, `.cuda()` is made a no-op.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from bench.frameworks.openpcdet import checkout, proof, timing


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m bench.frameworks.openpcdet",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=("prove", "time", "loader"))
    parser.add_argument("path", type=Path, help="the checkout")
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    parser.add_argument("--extent", type=float, help="shrink the range to about this many metres")
    parser.add_argument("--checks", nargs="+", choices=proof.CHECKS, default=list(proof.CHECKS))
    parser.add_argument("--configs", nargs="+", default=["*"], help="such as 'kitti_models/*'")
    parser.add_argument("--point-stride", type=int, default=1, help="subsample the proof's clouds")
    parser.add_argument("--jobs", type=int, default=1, help="processes of the proof")
    parser.add_argument("--epochs", type=int, default=1, help="of train.py in the proof")
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each measurement")
    parser.add_argument("--workers", type=int, default=4, help="of the timed training loader")
    parser.add_argument("--batch-size", type=int, default=4, help="of the timed training")
    options = parser.parse_args()
    if not (options.path / "pcdet").is_dir():
        parser.error(f"path {options.path} has no directory pcdet")
    for name in ("extent", "point_stride", "jobs", "epochs", "steps", "batch_size"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
    options.out = options.out and options.out.resolve()
    with tempfile.TemporaryDirectory() as directory:
        root = checkout.copy_sources(options.path, Path(directory, "OpenPCDet"))
        run = {"prove": proof.run_checks, "time": timing.time_steps, "loader": timing.time_loaders}
        return run[options.command](root, options)


if __name__ == "__main__":
    sys.exit(main())
