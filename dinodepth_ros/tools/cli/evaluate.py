"""Compare models against ground truth, or against landmarks if a bag has none."""

import argparse
from contextlib import ExitStack, closing
from pathlib import Path

from dinodepth_ros.tools.cli.options import (
    add_bag_options,
    get_setting_overrides,
    make_integer_parser,
    parse_positive_float,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", type=Path, help="bags, stills, public datasets, or a flow pair")
    add("--model", action="append", help="may be repeated; the first is the baseline")
    add(
        "--crop",
        choices=("none", "eigen", "garg"),
        default="none",
        help="the evaluated image region: eigen for NYU, garg for KITTI",
    )
    add(
        "--cap",
        type=parse_positive_float,
        default=80.0,
        metavar="METERS",
        help="the maximum evaluated depth; default 80, and 10 is usual for NYU",
    )
    add(
        "--frames",
        type=make_integer_parser(),
        default=300,
        help="the maximum per data source; default 300",
    )
    add_bag_options(parser)


def main(arguments: argparse.Namespace) -> None:
    from dinodepth_ros.core.settings import parse_settings
    from dinodepth_ros.datasets.training_data import load_evaluation_samples
    from dinodepth_ros.inference.session import InferenceSession
    from dinodepth_ros.inference.two_view.network import load_two_view_networks
    from dinodepth_ros.models.registry import open_model
    from dinodepth_ros.training.evaluation import flow_metrics
    from dinodepth_ros.training.evaluation.comparison import CandidateModel, compare_models
    from dinodepth_ros.training.evaluation.metrics import EvaluationProtocol
    from dinodepth_ros.training.evaluation.summary import format_comparison

    overrides = get_setting_overrides(arguments)
    settings = parse_settings(overrides)
    protocol = EvaluationProtocol(arguments.crop, arguments.cap)
    with ExitStack() as stack:
        candidates = []
        for model in map(open_model, dict.fromkeys(arguments.model or [settings.model])):
            session = stack.enter_context(closing(InferenceSession(model, settings.backend)))
            networks = load_two_view_networks(model.spec.pairs)
            candidates.append(CandidateModel(model.name, model.spec, session.run, networks))
        for path in arguments.data:
            if (path / flow_metrics.GROUND_TRUTH_FLOW_FILE).is_file():
                print(flow_metrics.evaluate_optical_flow(candidates, path))
            else:
                samples = load_evaluation_samples(path, overrides, arguments.frames)
                print(format_comparison(compare_models(candidates, samples, protocol), str(path)))
