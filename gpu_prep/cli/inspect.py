"""Report what a config drops, saturates or collapses on your data.

  gpu-prep inspect velodyne/ --config pointpillars-kitti --png report.png

Exit status: 0 reported; 1 reported, but some files could not be read; 2 no report.
"""

import argparse
import json
from pathlib import Path

from gpu_prep.cli import options as shared
from gpu_prep.dataset import writing
from gpu_prep.tools.targets import select_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_inputs(parser)
    shared.add_config(parser)
    shared.add_target(parser)
    parser.add_argument("--png", type=Path, metavar="FILE", help="draw occupancy and histograms")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(options: argparse.Namespace) -> int:
    from gpu_prep.tools.inspect import picture, report
    from gpu_prep.tools.inspect.statistics import Statistics
    from gpu_prep.tools.pictures import write_png

    input_files = shared.list_input_files(options)
    if options.png:
        writing.check_output(options.png, writing.PNG, input_files)
    config = shared.load_voxel_config(options)
    statistics = Statistics(config)
    statistics.add_inputs(
        shared.get_inputs(options), shared.build_request(options, config), options.topic
    )
    results = statistics.build_report(select_target(config, options.target))
    print(json.dumps(results, indent=1) if options.json else report.format_report(results, config))
    if options.png:
        write_png(options.png, picture.draw_report(statistics, results), input_files)
    return 1 if statistics.failures else 0
