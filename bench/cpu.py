"""The CPU benchmark: python -m bench.cpu [--only REGEX] [--out FILE]. It takes ten minutes."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import torch

import gpu_prep as gp
from bench import pipeline_cases, quantize_cases, results, suites
from bench.implementations import Target
from gpu_prep.tools.timing import measure, table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases that match this expression")
    parser.add_argument("--out", type=Path, help="write JSON here")
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on each case")
    options = parser.parse_args()
    target, rows = Target("cpu", "cpu"), []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        on_disk = *pipeline_cases.list_cases(), *quantize_cases.list_commands(directory)
        for case, build in (*suites.collect_cases(target).items(), *on_disk):
            if re.search(options.only, case):
                # Ops race on one core. Pipelines get two, which each side may use as it can.
                torch.set_num_threads(2 if case.startswith(("loader", "offline")) else 1)
                measured = measure.measure(build(), options.seconds)
                print(table.format_rows(measured), flush=True)
                rows += measured
                gp.release_memory()
                if options.out:  # a later failure then loses no result
                    results.write(options.out, rows)
        if re.search(options.only, "processes"):
            for row in pipeline_cases.process_rows(directory):
                print(row, flush=True)
                rows.append(row)
    if options.out:
        results.write(options.out, rows)
    return 1 if any("error" in row for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
