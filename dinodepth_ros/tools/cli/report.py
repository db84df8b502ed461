"""Put a bag through the node's pipeline, and write one web page on how well it worked."""

import argparse
from pathlib import Path

from dinodepth_ros.tools.cli.options import add_bag_options, get_setting_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bag", type=Path, help="a ROS 2 bag (MCAP or sqlite3) or a ROS 1 .bag")
    parser.add_argument("page", type=Path, metavar="OUT.html", help="the page to make")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier report")
    add_bag_options(parser)


def main(arguments: argparse.Namespace) -> None:
    from dinodepth_ros.tools.report.generator import write_report

    overrides = get_setting_overrides(arguments)
    content = write_report(arguments.bag, arguments.page, overrides, overwrite=arguments.overwrite)
    print(
        f"Wrote {arguments.page}: {content['frames']} frames, "
        f"{content['metric_frames']} with metric depth"
    )
    for advice in content["advice"]:
        print(f"  {advice['title']}. {advice['remedy']}")
