"""Measures each label source against rendered ground truth.

PYTHONPATH=test python benchmarks/label_accuracy.py [SOURCE]...
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from support import label_accuracy
from support.sensors import LabelScore

SEEDS = range(100, 110)  # held out: no threshold was tuned on these
SCORING_FUNCTIONS: dict[str, Callable[..., LabelScore]] = {
    "lidar": label_accuracy.score_lidar_labels,
    "depth": label_accuracy.score_depth_camera_labels,
    "landmarks": label_accuracy.score_landmark_labels,
    "focus": label_accuracy.score_focus_labels,
    "gray": label_accuracy.score_gray_code_labels,
}
LIDAR_OPTIONS: list[dict[str, Any]] = [
    {"outdoors": True, "rings": 64},
    {"outdoors": True, "rings": 32, "fog": 0.1, "exhaust": 0.7},
    {"outdoors": False, "rings": 16},
    {"outdoors": False, "rings": 32, "fog": 0.1, "exhaust": 0.7},
]


def print_score(source: str, options: dict[str, Any]) -> None:
    scores = []
    for seed in SEEDS:
        with TemporaryDirectory() as directory:
            scores.append(SCORING_FUNCTIONS[source](Path(directory), seed, **options))
    worst = min(score.inlier_fraction for score in scores)
    print(source, options, LabelScore.from_scores(scores), f"worst {worst:.1%}", flush=True)


def main() -> None:
    names = ", ".join(SCORING_FUNCTIONS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help=f"{names}; default all")
    sources = parser.parse_args().sources or list(SCORING_FUNCTIONS)
    if unknown := set(sources) - SCORING_FUNCTIONS.keys():
        parser.error(f"unknown SOURCE {', '.join(sorted(unknown))}; choose from {names}")
    for source in sources:
        for options in LIDAR_OPTIONS if source == "lidar" else [{}]:
            print_score(source, options)


if __name__ == "__main__":
    main()
