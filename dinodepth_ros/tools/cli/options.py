"""Options that several commands share."""

import argparse
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def parse_positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def make_integer_parser(minimum: int = 1, maximum: float = math.inf) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not (text.isdecimal() and minimum <= int(text) <= maximum):
            bounds = f"from {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")
        return int(text)

    return parse_integer


def parse_image_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{2,3})[xX]([1-9]\d{2,3})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, each 100 to 9999")
    return int(match[1]), int(match[2])


def add_size_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        type=parse_image_size,
        default="640x480",
        metavar="WxH",
        help="of the camera's images; default 640x480",
    )


def add_set_option(parser: argparse.ArgumentParser) -> None:
    """Collect `--set NAME=VALUE` as a list of pairs."""

    def parse_assignment(text: str) -> tuple[str, str]:
        name, equals, value = text.partition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
        return name.strip().removesuffix(":"), value  # ROS's NAME:=VALUE is accepted too

    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=parse_assignment,
        metavar="NAME=VALUE",
        help="one of the node's settings; may be repeated",
    )


def add_bag_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `get_setting_overrides` reads."""
    parser.add_argument(
        "--image", action="append", metavar="TOPIC", help="the camera; repeat it for a rig"
    )
    parser.add_argument("--odom", metavar="TOPIC|none", help="the odometry")
    add_set_option(parser)


def get_setting_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given, with --image and --odom over any --set."""
    topics = {"image_topics": arguments.image, "odom_topic": arguments.odom}
    return dict(arguments.set) | {name: value for name, value in topics.items() if value}
