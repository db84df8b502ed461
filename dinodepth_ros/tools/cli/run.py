"""Put every frame of a bag through the node's pipeline, and write the node's topics as MCAP."""

import argparse
from pathlib import Path

from dinodepth_ros.tools.cli.options import (
    add_bag_options,
    get_setting_overrides,
    parse_positive_float,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("in_bag", type=Path, help="a ROS 2 bag (MCAP or sqlite3) or a ROS 1 .bag")
    parser.add_argument("out_bag", type=Path, help="the bag directory to make")
    parser.add_argument(
        "--latency",
        type=parse_positive_float,
        default=0,
        metavar="MS",
        help="let the network take this long in the bag's time, and skip frames as on a robot",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run's OUT_BAG")
    add_bag_options(parser)


def main(arguments: argparse.Namespace) -> None:
    from dinodepth_ros.tools.run.runner import run_bag

    overrides = get_setting_overrides(arguments)
    summary = run_bag(
        arguments.in_bag,
        arguments.out_bag,
        overrides,
        arguments.latency / 1e3,
        overwrite=arguments.overwrite,
    )
    result_count = sum(diagnostics.result_count for diagnostics in summary.cameras.values())
    metric_count = sum(diagnostics.metric_result_count for diagnostics in summary.cameras.values())
    print(
        f"Wrote {arguments.out_bag}: {result_count} frames, {metric_count} with metric depth, in "
        f"{summary.elapsed_s:.1f} s on {summary.backend}"
    )
    for name, diagnostics in summary.cameras.items():
        indent = f"  {name}: " if name else "  "
        for code, count in diagnostics.status_counts.most_common(3):
            print(f"{indent}{count} waited for {diagnostics.reasons[code]}")
        if count := diagnostics.bad_message_count:
            print(
                f"{indent}{count} messages were skipped; the last: {diagnostics.last_bad_message}"
            )
