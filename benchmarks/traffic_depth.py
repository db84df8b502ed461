"""Measures each recipe's depth error on a leading vehicle: the infinite-depth problem.

Usage: PYTHONPATH=test python benchmarks/traffic_depth.py [TRAIN_OPTION]...
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from support.training_data import compute_vehicle_depth_ratio, create_traffic_drive, record_bag

from dinodepth_ros.tools.cli.main import main

RECIPES = "monocular --no-mask", "monocular", "dynamic", "adapt"


def compare_recipes(directory: Path, train_options: list[str]) -> None:
    drives = [create_traffic_drive(seed) for seed in range(4)]  # the last is held out
    bags = [str(record_bag(directory / str(drive.seed), drive, 40, 10)) for drive in drives[:-1]]
    models = {recipe: str(directory / recipe) for recipe in RECIPES}
    for recipe, model in models.items():
        options = ["--out", model, "--recipe", *recipe.split(), *train_options]
        if exit_code := main(["train", *bags, *options]):
            sys.exit(exit_code)
    for name, model in {"lite": "lite", **models}.items():
        *training, held_out = (compute_vehicle_depth_ratio(model, drive) for drive in drives)
        print(f"{name}: training trucks {np.round(training, 2)}, held-out truck {held_out:.2f}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        compare_recipes(Path(temporary_directory), sys.argv[1:])
