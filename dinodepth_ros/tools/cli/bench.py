"""Measure speed and memory on this machine: all the parts, or those that are named."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import create_output
from dinodepth_ros.tools.cli.options import add_set_option, add_size_option, make_integer_parser

PARTS = {
    "pipeline": "each stage, with every output switched on",
    "baseline": "Depth Anything V2 Small as other nodes run it; needs transformers",
    "one_core": "all but the network on one core, at this size and at 1080p",
    "endurance": "the start and the memory of a new process",
    "rig": "six cameras against one",
    "live": "the real node with carry_forward, fed at 30 Hz; needs ROS",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for part, description in PARTS.items():
        parser.add_argument(f"--{part.replace('_', '-')}", action="store_true", help=description)
    add_size_option(parser)
    parser.add_argument(
        "--frames", type=make_integer_parser(), default=100, help="how many are timed; default 100"
    )
    parser.add_argument(
        "--long-frames",
        type=make_integer_parser(),
        default=2000,
        help="how many --endurance plays; default 2000",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    add_set_option(parser)


def main(arguments: argparse.Namespace) -> None:
    if not arguments.json:
        _run_benchmarks(arguments)
        return
    with create_output(arguments.json, overwrite=arguments.overwrite) as temporary_path:
        temporary_path.write_text(json.dumps(_run_benchmarks(arguments), indent=2) + "\n")


def _run_benchmarks(arguments: argparse.Namespace) -> dict[str, Any]:
    from dinodepth_ros.core.settings import parse_settings
    from dinodepth_ros.tools.bench.suite import BenchmarkSuite

    settings = parse_settings(dict(arguments.set))
    suite = BenchmarkSuite(settings, arguments.size, arguments.frames, arguments.long_frames)
    report = {}
    for part in ["machine", *([part for part in PARTS if getattr(arguments, part)] or PARTS)]:
        try:
            method = "get_machine_info" if part == "machine" else f"run_{part}_benchmark"
            report[part] = getattr(suite, method)()
        except (ImportError, DinoDepthError) as error:
            is_first_part = len(report) == 1
            if isinstance(error, DinoDepthError) and is_first_part:  # the others would fail too
                raise
            report[part] = {"unmeasured": str(error)}
        print(*_format_lines({part: report[part]}), sep="\n", flush=True)
    return report


def _format_lines(results: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in results.items():
        if isinstance(value, dict):
            yield indent + name
            yield from _format_lines(value, f"{indent}  ")
        else:
            yield f"{indent + name:<36}{f'{value:.2f}' if isinstance(value, float) else value}"
