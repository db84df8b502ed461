"""Prints the accuracy tables of docs/results.md: the real bags, with one mechanism off at a time.

PYTHONPATH=test python benchmarks/ablation.py SHARED_DIRECTORY [VARIANT...]
"""

import hashlib
import math
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from support.pose_baseline import PnpInitializer, score_pose_initializer
from support.scoring import score_bag

from dinodepth_ros.depth import parameters as depth
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.odometry import parameters as odometry
from dinodepth_ros.odometry.pose_net import PoseNet
from dinodepth_ros.ros import encoding
from dinodepth_ros.tools.run.runner import run_bag

WHEELS: dict[str, Any] = {"odom_topic": "/wheel_odom"}
GROUND: dict[str, Any] = {"odom_topic": "none", "camera_height": 1.65}
CASES = [
    ("kitti_0009", WHEELS),
    ("tum_xyz", {}),
    ("kitti_following", GROUND),
    ("kitti_0009", GROUND),
    ("kitti_00_mono", WHEELS),
]
SCORED_TOPICS = (
    encoding.DEPTH_TOPIC,
    encoding.DEPTH_INFO_TOPIC,
    encoding.SIGMA_TOPIC,
    encoding.VISUAL_ODOM_TOPIC,
)
PROPAGATION_LATENCY_S = 0.11


def override_parameters(parameters: object, **values: float) -> Any:
    if unknown := values.keys() - vars(parameters).keys():
        raise KeyError(unknown)
    return patch.dict(vars(parameters), values)


def replace_function(name: str, function: object) -> Any:
    return patch(f"dinodepth_ros.{name}", function)


PNP = [replace_function("pipeline.camera.PoseNet", PnpInitializer)]
UNREFINED = [
    override_parameters(odometry.ADJUSTMENT, pose_damping=1e15),
    override_parameters(odometry.POSE_INIT, min_inlier_count=math.inf),
]
VARIANTS = {
    "all": [],
    "pnp": PNP,
    "net-unrefined": UNREFINED,
    "pnp-unrefined": PNP + UNREFINED,
    "memory": [
        override_parameters(odometry.LANDMARK, filter_inertia=0),
        override_parameters(odometry.ADJUSTMENT, filter_variance_inflation=1e9),
        replace_function("core.scale.ScaleEstimate.fuse_measurement", lambda _, new, __: new),
    ],
    "window": [override_parameters(odometry.WINDOW, max_keyframe_count=3)],
    "noise": [
        replace_function(
            "odometry.odometry_factors.OdometryNoiseModel.update_estimate", lambda *_: None
        )
    ],
    "clock": [
        replace_function(
            "odometry.online_calibration.TimeOffsetEstimator.add_sample", lambda *_: False
        )
    ],
    "shutter": [override_parameters(odometry.ROLLING_SHUTTER, max_readout_s=0)],
    "moving": [
        replace_function(
            "odometry.landmarks.Landmarks.update_dynamic_probability", lambda self, _: self
        )
    ],
    "level": [
        replace_function("depth.anchors.GroundNormalEstimator.add_translation", lambda *_: None)
    ],
    "contact": [override_parameters(depth.CONTACT, max_height_sigma=0)],
    "edges": [override_parameters(depth.ALIGNMENT, min_edge_ratio=math.inf)],
    "ground": [override_parameters(depth.ALIGNMENT, ground_prior_anchor_count=1e9)],
    "length": [
        replace_function(
            "odometry.wheel_odometry.OdometryMonitor.compute_translation_scale", lambda *_: 1
        )
    ],
    "fp32": [replace_function("inference.session.get_precision_variants", lambda *_: ["fp32"])],
    "carried": [],
    "correction": [
        override_parameters(depth.GAUSSIAN_PROCESS, prior_sigma=1e-4),
        override_parameters(depth.ALIGNMENT, ground_prior_anchor_count=1e9),
    ],
}


def score_case(shared_directory: Path, bag: str, settings: Mapping[str, Any], variant: str) -> str:
    source, is_propagated = shared_directory / "data" / "bags" / bag, variant == "carried"
    with tempfile.TemporaryDirectory() as directory:
        output, latency_s = Path(directory, "out"), PROPAGATION_LATENCY_S * is_propagated
        run_bag(source, output, {**settings, "carry_forward": is_propagated}, latency_s)
        metrics = score_bag(shared_directory, source, output)
    return " ".join(f"{name}={value:.4f}" for name, value in metrics.items())


def main(shared_directory: Path, variants: list[str]) -> None:
    print("pose net", score_pose_initializer(PoseNet, 1000))
    print("PnP", score_pose_initializer(lambda: PnpInitializer(min_threshold_rad=0.002), 1000))
    cache: dict[tuple[bool, bytes], Any] = {}
    run_uncached = InferenceSession.run

    def run_cached(session: InferenceSession, inputs: Any) -> Any:
        key = variant == "fp32", hashlib.sha256(inputs["image"].tobytes()).digest()
        cache[key] = cache.get(key) or run_uncached(session, inputs)
        return cache[key]

    common = [
        replace_function("inference.session.InferenceSession.run", run_cached),
        replace_function(
            "datasets.bags.writer.BagWriter.has_subscribers", lambda _, t: t in SCORED_TOPICS
        ),
    ]
    for variant in variants:
        with ExitStack() as stack:
            for patcher in common + VARIANTS[variant]:
                stack.enter_context(patcher)
            for bag, settings in CASES:
                metrics = score_case(shared_directory, bag, settings, variant)
                print(variant, bag, settings, metrics, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(VARIANTS))
