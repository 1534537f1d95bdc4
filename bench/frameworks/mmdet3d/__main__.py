"""Check or time the mmdetection3d plugin in a checkout, which is neither built nor modified.

prove    compares the fast paths with mmdetection3d's own code, for each shipped config
loader   times one training sample on one CPU core, with and without the fast paths
time     times whole training and inference steps, with and without the fast paths

mmengine, mmcv-lite and mmdet must be installed.
"""

import argparse
import fnmatch
import sys
import tempfile
from pathlib import Path

from bench.frameworks.mmdet3d import checkout, proof, timing


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m bench.frameworks.mmdet3d",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=("prove", "loader", "time"))
    parser.add_argument("path", type=Path, help="the checkout")
    parser.add_argument("--configs", nargs="+", default=checkout.MAIN_CONFIGS, help="'second/*'")
    parser.add_argument("--checks", nargs="+", choices=proof.CHECKS, default=list(proof.CHECKS))
    parser.add_argument("--extent", type=float, help="shrink the range to about this many metres")
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each measurement")
    options = parser.parse_args()
    root = options.path.resolve()
    if not (root / "mmdet3d").is_dir():
        parser.error(f"path {options.path} has no directory mmdet3d")
    for name in ("extent", "steps"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name} must be positive, got {value}")
    paths = sorted(root.glob("configs/[!_]*/*.py"))
    shipped = [f"{path.parent.name}/{path.stem}" for path in paths]
    names = [name for pattern in options.configs for name in fnmatch.filter(shipped, pattern)]
    if not names:
        parser.error(f"--configs {' '.join(options.configs)} matches no config")
    run = {"prove": proof.run_checks, "loader": timing.time_loaders, "time": timing.time_steps}
    with tempfile.TemporaryDirectory() as directory:
        checkout.activate(root, Path(directory))
        return run[options.command](root, list(dict.fromkeys(names)), options)


if __name__ == "__main__":
    sys.exit(main())
