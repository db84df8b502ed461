"""Check the libraries, GPU, cache and DDS; build, run and check the engine the node would use."""

import argparse

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.tools.cli.options import add_set_option, add_size_option
from dinodepth_ros.tools.doctor.runner import run_checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_size_option(parser)
    add_set_option(parser)


def main(arguments: argparse.Namespace) -> None:
    faults = []
    for result in run_checks(dict(arguments.set), arguments.size):
        print(f"{result.severity:<6}{result.subject}: {result.description}", flush=True)
        if result.suggested_fix:
            print(f"{'':<8}remedy: {result.suggested_fix}", flush=True)
        if result.severity == "FAULT":
            faults.append(result.subject)
    if faults:
        raise DinoDepthError(f"something is wrong with: {', '.join(faults)}")
