"""Voxelize files into a dataset that gpu_prep.PreparedDataset reads.

  gpu-prep run velodyne/ --config pointpillars-kitti --out prepared/
  gpu-prep run 'sweeps/*.pcd.bin' --fill time=0 --config horizon-centerpoint --out prepared/

Repeat a command to resume it, to take in changed files, or to repair damage.
Exit status: 0 done; 1 done, but some files could not be read; 2 not done.
"""

import argparse
import sys
import time
from pathlib import Path

from gpu_prep.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_inputs(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the dataset")
    parser.add_argument(
        "--prune",
        action="store_true",
        help="delete the stored frames of inputs that are no longer named (default: keep them)",
    )
    shared.add_config(parser)
    shared.add_backend(parser)
    running = parser.add_argument_group("running")
    running.add_argument(
        "--workers", type=int, metavar="N", help="concurrent shards (default: cores, up to 8)"
    )
    running.add_argument(
        "--batch-size", type=int, metavar="N", help="clouds per call (default: 1, or 8 on a GPU)"
    )
    running.add_argument(
        "--ray", action="store_true", help="run on Ray, by default on this machine"
    )
    running.add_argument(
        "--ray-address", metavar="ADDRESS", help="a Ray cluster that sees the same files, or auto"
    )


def main(options: argparse.Namespace) -> int:
    from tqdm import tqdm

    from gpu_prep.dataset import Summary, prepare

    config, start_time, reported_count = shared.load_voxel_config(options), time.perf_counter(), 0
    with tqdm(unit=" files", disable=None, leave=False) as bar:

        def report_progress(summary: Summary) -> None:
            nonlocal reported_count
            for failure in summary.failures[reported_count:]:
                bar.write(f"failed: {failure['error']}", sys.stderr)
            reported_count, bar.total = len(summary.failures), summary.file_count
            bar.update(summary.finished_file_count - (0 if bar.disable else bar.n))

        summary = prepare(
            shared.get_inputs(options),
            config,
            options.out,
            request=shared.build_request(options, config),
            topic=options.topic,
            prune=options.prune,
            backend=options.backend,
            worker_count=options.workers,
            batch_size=options.batch_size,
            ray=options.ray or bool(options.ray_address),
            ray_address=options.ray_address,
            progress=report_progress,
        )
    print(summary.format_report(options.out, time.perf_counter() - start_time))
    return 1 if summary.failures else 0
