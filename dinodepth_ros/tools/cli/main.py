"""Dispatches to a command, and turns expected failures into one message and a non-zero exit."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence

from dinodepth_ros.core.errors import DinoDepthError, format_error
from dinodepth_ros.tools.cli import (
    bench,
    demo,
    doctor,
    evaluate,
    export,
    label,
    predict,
    report,
    run,
    train,
    train_pose,
)

COMMANDS = {
    "run": run,
    "report": report,
    "predict": predict,
    "label": label,
    "train": train,
    "evaluate": evaluate,
    "train-pose": train_pose,
    "export": export,
    "bench": bench,
    "doctor": doctor,
    "demo": demo,
}


class _Interrupt(KeyboardInterrupt):
    """CPython exits by SIGINT if a plain KeyboardInterrupt has left an `exec`, as in rosbags."""


def _raise_interrupt(*_: object) -> None:
    raise _Interrupt


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dinodepth", description="Metric depth from one camera and odometry."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dinodepth_ros").setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):  # so that temporary outputs are removed
        signal.signal(number, _raise_interrupt)
    try:
        COMMANDS[arguments.command].main(arguments)
    except (DinoDepthError, OSError, ImportError) as error:
        print(f"dinodepth: {format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dinodepth: interrupted", file=sys.stderr)
        return 130
    return 0
