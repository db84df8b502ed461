"""Prints the tables of docs/rigs.md: `PYTHONPATH=test python benchmarks/rig_accuracy.py SHARED`."""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from support.rig_harness import RigHarness, create_camera
from support.rig_metrics import RING_CAMERA_NAMES, compute_cross_view_errors, run_rig_bag
from support.scoring import score_camera

from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.models.registry import open_model


def print_bag_metrics(shared_directory: Path, bag: str, cameras: list[str], odom: str) -> None:
    source, is_ring = shared_directory / "data/bags" / bag, cameras == RING_CAMERA_NAMES
    with tempfile.TemporaryDirectory() as directory:
        run_rig_bag(source, output := Path(directory, "out"), cameras, odom)
        scored = cameras if is_ring else cameras[:1]
        metrics = [score_camera(shared_directory, source, output, camera) for camera in scored]
        for name in "abs_rel", "scale_error", "coverage":
            values = [camera_metrics[name] for camera_metrics in metrics]
            print(bag, odom, name, f"{np.mean(values):.3f}", np.round(values, 3))
        if is_ring:
            values = list(compute_cross_view_errors(source, output))
            print(bag, odom, f"cross-view error {np.mean(values):.3f}, at most {max(values):.3f}")


def print_field_of_view_metrics(scene_count: int = 6) -> None:
    session = InferenceSession(open_model("lite"), "auto")
    for seed, fov_deg in itertools.product(range(scene_count), (70, 190)):
        camera = create_camera("camera", [0.2, 0, 0.6, 0, 0.1, 0], (640, 480), fov_deg, seed)
        errors = list(RigHarness([camera], 2000, network=session).compute_errors().values())
        print(f"scene {seed}, {fov_deg}°: {np.mean(errors):.3f} in {len(errors)} frames")


if __name__ == "__main__":
    shared = Path(sys.argv[1])
    print_bag_metrics(shared, "ddad_rig", RING_CAMERA_NAMES, "/odom")
    print_bag_metrics(shared, "ddad_rig", RING_CAMERA_NAMES, "none")
    print_bag_metrics(shared, "kitti_0005", ["camera", "camera_right"], "none")
    print_field_of_view_metrics()
