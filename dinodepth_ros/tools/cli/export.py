"""Export a model for robots: ONNX graphs, reference outputs and, on a GPU, engines."""

import argparse
from pathlib import Path

from dinodepth_ros.tools.cli.options import make_integer_parser, parse_image_size

DEFAULT_SIZES_PX = [(640, 480), (1280, 720)]
MAX_PATCHES = 4000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="anything that the setting `model` takes")
    parser.add_argument("out", type=Path, help="the directory to make")
    parser.add_argument(
        "--size",
        action="append",
        type=parse_image_size,
        metavar="WxH",
        help="of the camera's images; may be repeated; default 640x480 and 1280x720",
    )
    parser.add_argument(
        "--patches",
        type=make_integer_parser(1, MAX_PATCHES),
        help="the input's size, in the backbone's patches; default the model's own",
    )


def main(arguments: argparse.Namespace) -> None:
    from dataclasses import replace

    from dinodepth_ros.core.errors import DinoDepthError
    from dinodepth_ros.models.registry import open_model
    from dinodepth_ros.tools.export.bundle import write_bundle

    model = open_model(arguments.model)
    if arguments.patches:
        if model.spec.fixed_px:
            raise DinoDepthError(f"{model.name} has one input size, so --patches does not apply")
        model = replace(model, spec=replace(model.spec, patches=arguments.patches))
    write_bundle(model, arguments.size or DEFAULT_SIZES_PX, arguments.out)
    print(f"Wrote {arguments.out}; copy it whole, and set model to its path")
