"""Prints how often moving objects are published too far, in seeded rendered encounters.

PYTHONPATH=test python benchmarks/encounters.py [FIRST_SEED [COUNT]]
"""

import sys
from collections import defaultdict
from dataclasses import astuple

import numpy as np
from support.encounters import MAX_RATIO, Encounter, score_frame

from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.models.registry import open_model

MIN_RATIO = 0.75


def main(first_seed: int = 0, count: int = 200) -> None:
    session, rows = InferenceSession(open_model("lite"), "cpu"), defaultdict(list)
    for seed in range(first_seed, first_seed + count):
        encounter = Encounter(seed)
        frames = list(encounter.render_frames())
        results = encounter.run_pipeline(frames, session.run, session.model.spec)
        for result, (_, true_m, mask) in zip(results, frames, strict=True):
            row = astuple(score_frame(result, true_m, mask))
            for group in ("all", encounter.object_type):
                rows[group].append(row)
    for group, values in rows.items():
        is_near, ratio, coverage, _, abs_rel, within_sigma = np.array(values).T
        ratio, coverage = ratio[is_near > 0], coverage[is_near > 0]
        print(
            f"{group}: frames={len(ratio)} too_far={np.mean(ratio > MAX_RATIO):.3f} "
            f"too_near={np.mean(ratio < MIN_RATIO):.3f} coverage={coverage.mean():.2f} "
            f"scene_abs_rel={np.nanmean(abs_rel):.3f} within_sigma={np.nanmean(within_sigma):.2f}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
