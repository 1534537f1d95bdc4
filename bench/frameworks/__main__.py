"""Run the recipes in docs/migration.md in a framework's own code, and compare them with it.

The framework's Python dependencies must be importable. Its extensions need not be built. The
plugins have their own commands, `bench.frameworks.openpcdet` and `bench.frameworks.mmdet3d`.
"""

import argparse
import importlib
from pathlib import Path

FRAMEWORKS = "bevfusion", "bevdet"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.frameworks", description=__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("path", type=Path, help="its checkout, which is not changed")
    parser.add_argument("--rounds", type=int, default=7, help="of each timing; 0 only compares")
    parser.add_argument("--only-time", action="store_true", help="skip the comparisons")
    options = parser.parse_args()
    package = "mmdet3d"
    if not (options.path / package).is_dir():
        parser.error(f"{options.path} has no directory {package}")
    if options.rounds < 0:
        parser.error(f"--rounds must not be negative, got {options.rounds}")
    checks = importlib.import_module(f"bench.frameworks.{options.framework}")
    with checks.create_copies(options.path.resolve()) as variants:
        if not options.only_time:
            checks.compare_changes(variants)
        checks.time_changes(variants, options.rounds)


if __name__ == "__main__":
    main()
