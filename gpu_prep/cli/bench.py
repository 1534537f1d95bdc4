"""Time the CPU against the GPU, on your files or simulated ones.

  gpu-prep bench
  gpu-prep bench velodyne/ --config pointpillars-kitti --batch-size 4

It times voxelizing, and PointPillars' first stage from points to canvas beside
the padded network. Each result is checked before it is timed. Without a GPU,
its rows say so.

Exit status: 0 timed; 1 a check failed; 2 could not run.
"""

import argparse
import json
from pathlib import Path

from gpu_prep.cli import options as shared
from gpu_prep.dataset import writing

RESULTS = writing.FileType("the output of gpu-prep bench", b'{\n "machine": ')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_inputs(parser)
    shared.add_config(parser, default="horizon-centerpoint")
    parser.add_argument("--batch-size", type=int, default=1, metavar="N", help="clouds per call")
    parser.add_argument(
        "--points", type=int, default=300_000, metavar="N", help="in each simulated cloud"
    )
    parser.add_argument("--view", metavar="NAME", help="also time plan and pool for this BEV view")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def main(options: argparse.Namespace) -> int:
    from gpu_prep.tools.timing import table, user_workload

    input_files = shared.list_input_files(options)
    if options.json:
        writing.check_output(options.json, RESULTS, input_files)
    config = shared.load_voxel_config(options)
    if options.inputs or options.list:
        request = shared.build_request(options, config)
        clouds = user_workload.read_clouds(shared.get_inputs(options), request, options.topic)
    else:
        clouds = user_workload.simulate_clouds(options.points, config)
    results = user_workload.time_ops(clouds, config, options.batch_size, options.view)
    print(table.format_results(results))
    if options.json:
        text = json.dumps(results, indent=1) + "\n"
        options.json.parent.mkdir(parents=True, exist_ok=True)
        writing.write_file(options.json, [text.encode()], RESULTS, input_files)
    return 1 if any("error" in row for row in results["rows"]) else 0
