"""Runs a bag on the CPU in FP32 and on GPU back ends, and fails if their depth differs."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.writer import BagWriter, create_rosbags_message
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, SimulatedRecording
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.inference.session import BACKENDS
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.encoding import DEPTH_TOPIC, MessageBuilder
from dinodepth_ros.tools.cli.options import add_bag_options, get_setting_overrides
from dinodepth_ros.tools.run.runner import run_bag

GPU_BACKENDS = ("tensorrt", "cuda")
PIXEL_STRIDE = 4
# Rounding can change which frames become keyframes, and with them a frame's scale.
MAX_MEAN_DIFFERENCE, MAX_FRAME_DIFFERENCE, MIN_OVERLAP = 0.02, 0.08, 0.9

DepthImages = Mapping[tuple[str, int], Array]  # meters, by topic and stamp


@dataclass(frozen=True)
class Comparison:
    """A frame's difference is the median of |ln(depth / expected depth)| over its pixels."""

    frame_count: int
    mean_difference: float
    max_difference: float
    overlap: float  # intersection over union of the pixels that have a finite depth

    @property
    def is_consistent(self) -> bool:
        return (
            self.mean_difference <= MAX_MEAN_DIFFERENCE
            and self.max_difference <= MAX_FRAME_DIFFERENCE
            and self.overlap >= MIN_OVERLAP
        )


def compare_depth(actual: DepthImages, expected: DepthImages) -> Comparison:
    differences, intersection_count = [], 0
    for key in actual.keys() & expected.keys():
        if (mask := np.isfinite(actual[key]) & np.isfinite(expected[key])).any():
            differences.append(np.median(np.abs(np.log(actual[key][mask] / expected[key][mask]))))
            intersection_count += int(mask.sum())
    if not differences:
        raise DinoDepthError("the two runs have no frame with metric depth in common")
    total_count = sum(int(np.isfinite(d).sum()) for d in (*actual.values(), *expected.values()))
    return Comparison(
        len(differences),
        float(np.mean(differences)),
        float(np.max(differences)),
        intersection_count / (total_count - intersection_count),
    )


def compute_depth_images(bag_path: Path, settings: Mapping[str, str]) -> DepthImages:
    with TemporaryDirectory() as directory:
        run_bag(bag_path, output_path := Path(directory, "output"), settings)
        with BagReader(output_path) as bag:
            topics = [
                topic for topic in bag.topic_types if topic.endswith(DEPTH_TOPIC.removeprefix("~"))
            ]
            return {
                (topic, get_message_stamp_ns(message)): np.array(
                    decode_depth(message)[::PIXEL_STRIDE, ::PIXEL_STRIDE]
                )
                for topic, message in bag.read_messages(topics)
            }


def write_rendered_bag(path: Path) -> Path:
    recording = SimulatedRecording(
        SimulatedDrive(), frame_count=40, rate_hz=10, with_ground_truth=False
    )
    with BagWriter(path) as writer:
        for topic, message in recording.generate_messages(MessageBuilder(create_rosbags_message)):
            writer.publish(topic, message)
    return path


def compare_backends(bag_path: Path, settings: Mapping[str, str], backends: Sequence[str]) -> bool:
    """Print a line for each of `backends`, and return whether all agree with the CPU."""
    # INT8, the CPU's default, is itself about 2% from FP32 and would hide a GPU's error.
    with patch.dict(BACKENDS, cpu=(*BACKENDS["cpu"][:2], ("fp32",))):
        expected = compute_depth_images(bag_path, {**settings, "backend": "cpu"})
    is_consistent = True
    for backend in backends:
        actual = compute_depth_images(bag_path, {**settings, "backend": backend})
        result = compare_depth(actual, expected)
        is_consistent &= result.is_consistent
        print(
            f"{backend} {'agrees' if result.is_consistent else 'DISAGREES'} with cpu on "
            f"{result.frame_count} frames of {bag_path.name}: mean difference "
            f"{result.mean_difference:.2%} (limit {MAX_MEAN_DIFFERENCE:.0%}), worst frame "
            f"{result.max_difference:.2%} (limit {MAX_FRAME_DIFFERENCE:.0%}), valid pixel overlap "
            f"{result.overlap:.1%} (minimum {MIN_OVERLAP:.0%})",
            flush=True,
        )
    return is_consistent


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bag", type=Path, nargs="?", help="default: a rendered drive")
    parser.add_argument("--backend", choices=GPU_BACKENDS, action="append", help="default: both")
    add_bag_options(parser)
    arguments = parser.parse_args()
    try:
        with TemporaryDirectory() as directory:
            bag_path = arguments.bag or write_rendered_bag(Path(directory, "rendered"))
            backends = arguments.backend or GPU_BACKENDS
            return (
                0 if compare_backends(bag_path, get_setting_overrides(arguments), backends) else 1
            )
    except DinoDepthError as error:
        return f"compare_backends: {error}"


if __name__ == "__main__":
    sys.exit(main())
