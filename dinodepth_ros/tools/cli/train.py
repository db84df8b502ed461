"""Improve a model from the robot's own bags, or train one on labeled images."""

import argparse
from pathlib import Path

from dinodepth_ros.models.model import HEAD_TYPES, PLANES_HEAD_PARTS
from dinodepth_ros.tools.cli.options import (
    add_bag_options,
    get_setting_overrides,
    make_integer_parser,
    parse_positive_float,
)
from dinodepth_ros.training.config import IMAGENET_ENCODERS, RECIPES, UNTRAINED, TrainingConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="*", type=Path, help="bags, stills directories, or public datasets")
    add("--out", required=True, type=Path, help="the model directory to create")
    add("--recipe", choices=RECIPES, help="default adapt, or supervised if there are stills")
    add("--minutes", type=parse_positive_float, help="duration, without loading and evaluation")
    add("--steps", type=make_integer_parser(), help="default 4 per image, from 300 to 3000")
    add(
        "--batch",
        type=make_integer_parser(),
        help="images per step and process; default 4, or 8 for a supervised lite head",
    )
    add("--head", choices=HEAD_TYPES, help="default that of --start; planes and eigen are metric")
    add(
        "--without",
        choices=PLANES_HEAD_PARTS,
        action="append",
        default=[],
        help="for planes: disable this part; may be repeated",
    )
    initialization = parser.add_mutually_exclusive_group()
    initialization.add_argument(
        "--start", metavar="MODEL|none", help="the model to fine-tune; default lite"
    )
    initialization.add_argument(
        "--blocks",
        type=make_integer_parser(4, 12),
        metavar="4..12",
        help="an untrained head on this many of the backbone's 12 blocks",
    )
    initialization.add_argument(
        "--encoder", choices=IMAGENET_ENCODERS, help="for planes or eigen, instead of DINOv2"
    )
    add(
        "--patches",
        type=make_integer_parser(48, 4096),
        metavar="48..4096",
        help="the input's size, in the backbone's patches; lite has 540",
    )
    add("--rendered", type=make_integer_parser(0), default=0, help="add this many rendered images")
    add("--no-mask", action="store_true", help="for monocular: disable auto-masking")
    add("--validate", type=Path, help="evaluate on this data instead of a held-out split")
    add_bag_options(parser)


def main(arguments: argparse.Namespace) -> None:
    from dinodepth_ros.training.run import train_model

    is_untrained = arguments.blocks or arguments.encoder
    config = TrainingConfig(
        data_paths=arguments.data,
        output_directory=arguments.out,
        recipe=arguments.recipe,
        initial_model_name=UNTRAINED if is_untrained else arguments.start or "lite",
        head_type=arguments.head,
        encoder_name=arguments.encoder,
        disabled_parts=sorted(set(arguments.without)),
        block_count=arguments.blocks or 12,
        patch_count=arguments.patches,
        max_steps=arguments.steps,
        max_minutes=arguments.minutes,
        batch_size=arguments.batch,
        rendered_image_count=arguments.rendered,
        auto_mask=not arguments.no_mask,
        validation_path=arguments.validate,
        setting_overrides=get_setting_overrides(arguments),
    )
    train_model(config)
