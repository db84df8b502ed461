"""Write training images, with depth labels from another sensor, from motion or by rendering."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from dinodepth_ros.tools.cli import options

if TYPE_CHECKING:
    from dinodepth_ros.datasets.samples import LabeledImage

SPACING_M = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources = parser.add_subparsers(dest="source", required=True)

    def add_source(name: str, text: str, data: str = "") -> argparse.ArgumentParser:
        source = sources.add_parser(name, help=text, description=text)
        if data:
            source.add_argument("data", type=Path, metavar=data)
        source.add_argument("out", type=Path, metavar="OUT", help="the directory to make")
        return source

    lidar = add_source("lidar", "from a lidar in a bag", "BAG")
    lidar.add_argument("--points", metavar="TOPIC", help="the PointCloud2")
    depth = add_source("depth", "from a depth camera in a bag", "BAG")
    depth.add_argument("--depth", metavar="TOPIC", help="the depth image")
    for source in (lidar, depth):
        source.add_argument(
            "--spacing",
            type=options.parse_positive_float,
            default=SPACING_M,
            metavar="METERS",
            help=f"of travel between images; default {SPACING_M}",
        )
    for source in (
        lidar,
        depth,
        add_source("landmarks", "from a bag's camera and odometry", "BAG"),
    ):
        options.add_bag_options(source)

    focus = add_source("focus", "from focal stacks, with their distances in focus.csv", "DIRECTORY")
    gray = add_source("gray", "from captures of a projector's Gray-code patterns", "DIRECTORY")
    for source in (focus, gray):
        source.add_argument(
            "--calibration", required=True, metavar="YAML", help="the camera's calibration file"
        )
    gray.add_argument(
        "--projector",
        required=True,
        type=Path,
        metavar="YAML",
        help="the projector's calibration, with its pose as R and T",
    )
    add_source("patterns", "write the Gray-code patterns to project").add_argument(
        "--size",
        required=True,
        type=options.parse_image_size,
        metavar="WxH",
        help="the projector's resolution",
    )

    rendered = add_source("rendered", "from random rendered rooms and streets")
    rendered.add_argument(
        "--count",
        type=options.make_integer_parser(),
        default=100,
        help="how many images; default 100",
    )
    rendered.add_argument(
        "--seed", type=options.make_integer_parser(0), default=0, help="the first scene; default 0"
    )


def main(arguments: argparse.Namespace) -> None:
    from dinodepth_ros.datasets.labeling.gray_code import write_patterns
    from dinodepth_ros.datasets.labeling.writer import PREVIEW_FILE, write_labeled_dataset

    output = arguments.out
    if arguments.source == "patterns":
        count = write_patterns(output, arguments.size)
        print(f"Wrote {output}: {count} patterns; capture them in order")
        return
    count = write_labeled_dataset(output, _generate_labeled_images(arguments), arguments.source)
    print(f"Wrote {output}: {count} labeled image{'s' * (count != 1)}; see {output / PREVIEW_FILE}")


def _generate_labeled_images(arguments: argparse.Namespace) -> Iterable["LabeledImage"]:
    from dinodepth_ros.core.calibration import read_calibration
    from dinodepth_ros.datasets.labeling import depth_camera, focus, gray_code, landmarks, lidar
    from dinodepth_ros.datasets.labeling.gray_code import read_projector
    from dinodepth_ros.datasets.simulation import random_views

    if arguments.source == "rendered":
        return random_views.render_labeled_images(arguments.count, arguments.seed)
    data = arguments.data
    if arguments.source in ("focus", "gray"):
        calibration = read_calibration(arguments.calibration, "")
        if arguments.source == "focus":
            return focus.label_from_focus_stacks(data, calibration)
        return gray_code.label_from_gray_codes(
            data, calibration, read_projector(arguments.projector)
        )
    overrides = options.get_setting_overrides(arguments)
    if arguments.source == "lidar":
        return lidar.label_from_lidar(data, overrides, arguments.points, arguments.spacing)
    if arguments.source == "depth":
        return depth_camera.label_from_depth_camera(
            data, overrides, arguments.depth, arguments.spacing
        )
    return landmarks.label_from_landmarks(data, overrides)
