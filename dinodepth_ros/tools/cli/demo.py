"""Play a rendered drive over ROS topics into the real node; save an image and the error."""

import argparse
import sys
from pathlib import Path

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import stage_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default="demo", help="directory for demo.png and demo.txt"
    )


def main(arguments: argparse.Namespace) -> None:
    try:
        from dinodepth_ros.tools.demo.runner import FRAME_COUNT, run_demo
    except ImportError as error:
        raise DinoDepthError(
            f"the demo needs ROS 2 in {sys.executable} ({error}): source ROS, or run scripts/demo"
        ) from None
    from dinodepth_ros.datasets.image_files import write_image

    print("Rendering a drive and starting the node", flush=True)
    result = run_demo()
    text = (
        f"Metric depth for {result.depth_frame_count} of {FRAME_COUNT} frames, "
        "against ground truth:\n"
        f"  abs_rel      {result.error.abs_rel:.3f}\n"
        f"  scale_error  {result.error.scale_error:.3f}\n"
        f"  coverage     {result.error.coverage:.3f}\n"
        f"Visual odometry ends {result.path_error_m:.3f} m off "
        f"after {result.path_length_m:.1f} m\n"
    )
    with (
        stage_output(arguments.out / "demo.png") as image_path,
        stage_output(arguments.out / "demo.txt") as text_path,
    ):
        write_image(image_path, result.image)
        text_path.write_text(text)
    print(f"{text}Image: {arguments.out / 'demo.png'}")
