"""Train the pose net on simulated tracks."""

import argparse
from pathlib import Path
from typing import Any

from dinodepth_ros.core.files import create_output
from dinodepth_ros.tools.cli.options import make_integer_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, type=Path, help="the .npz file to create")
    parser.add_argument("--steps", type=make_integer_parser(), default=10000, help="default 10000")


def main(arguments: argparse.Namespace) -> None:
    import numpy as np

    from dinodepth_ros.training.pose_net_trainer import train_pose_net

    with create_output(arguments.out) as temporary_path, temporary_path.open("wb") as file:
        weights, losses = train_pose_net(arguments.steps)
        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in weights.items()}
        np.savez(file, **arrays)
    window = len(losses) // 10 + 1
    print(f"Loss {sum(losses[:window]) / window:.3f} -> {sum(losses[-window:]) / window:.3f}")
    print(f"Wrote {arguments.out}")
