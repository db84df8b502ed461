"""Make images of relative depth (red near, blue far, black sky) from images or a video."""

import argparse
from pathlib import Path

from dinodepth_ros.tools.cli.options import add_set_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="an image, a directory of images or a video")
    parser.add_argument(
        "out", type=Path, help="the directory to make, or for one image a .png or .jpg"
    )
    add_set_option(parser)


def main(arguments: argparse.Namespace) -> None:
    from contextlib import closing

    from dinodepth_ros.core.settings import parse_settings
    from dinodepth_ros.inference.session import InferenceSession
    from dinodepth_ros.models.registry import open_model
    from dinodepth_ros.tools.predict.images import predict_images

    settings = parse_settings(dict(arguments.set))
    with closing(InferenceSession(open_model(settings.model), settings.backend)) as network:
        count = predict_images(network, arguments.source, arguments.out, settings)
    print(f"Wrote {arguments.out}: {count} image{'s' * (count != 1)} of relative depth")
