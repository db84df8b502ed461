"""Runs the closed-loop driving scenarios on all cores, and summarizes their metrics.

Usage: PYTHONPATH=test python benchmarks/driving.py [FRACTION]
"""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from multiprocessing import Queue, get_context

import numpy as np
from support import driving_scenarios
from support.obstacle_courses import FLOOR_TYPES, OBSTACLE_TYPES

from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.models.registry import open_model

Metrics = dict[str, float]
Scenario = tuple[Callable[..., Metrics], tuple[str, ...]]  # and its course type, if it takes one

TRIAL_COUNTS: dict[Scenario, int] = {
    (driving_scenarios.run_navigation_scenario, ()): 50,
    **{
        (driving_scenarios.run_approach_scenario, (name,)): 20 if name in OBSTACLE_TYPES[:4] else 10
        for name in (*OBSTACLE_TYPES, "stairs")
    },
    **{(driving_scenarios.run_free_space_scenario, (name,)): 5 for name in FLOOR_TYPES},
    (driving_scenarios.run_pedestrian_scenario, ()): 8,
    (driving_scenarios.run_covered_camera_scenario, ()): 3,
}


@cache
def load_network() -> InferenceSession:
    return InferenceSession(open_model("lite"), "auto")


def pin_to_core(free_cores: "Queue[int]") -> None:
    os.sched_setaffinity(0, [free_cores.get()])


def run_trial(trial: tuple[Scenario, int]) -> tuple[str, int, Metrics]:
    (run_scenario, arguments), seed = trial
    name = " ".join([run_scenario.__name__, *arguments])
    return name, seed, run_scenario(load_network(), *arguments, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fraction", nargs="?", type=float, default=1, help="of the trials to run")
    fraction = parser.parse_args().fraction
    trials = [
        (scenario, seed)
        for scenario, count in TRIAL_COUNTS.items()
        for seed in range(round(count * fraction))
    ]
    context, cores = get_context("spawn"), os.sched_getaffinity(0)
    free_cores = context.Queue()
    for core in cores:
        free_cores.put(core)
    results: dict[str, list[Metrics]] = defaultdict(list)
    with context.Pool(len(cores), pin_to_core, (free_cores,)) as pool:
        for name, seed, metrics in pool.imap(run_trial, trials):
            print(name, seed, *(f"{k}={v:.3f}" for k, v in metrics.items()), file=sys.stderr)
            results[name].append(metrics)
    for name, runs in results.items():
        print(f"{name}, {len(runs)} runs")
        for key in runs[0]:
            values = np.array([run[key] for run in runs], float)
            print(f"  {key:18} mean {values.mean():.3f}, {values.min():.3f} to {values.max():.3f}")


if __name__ == "__main__":
    main()
