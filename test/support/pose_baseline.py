"""The classical baseline for the pose net, and error metrics on simulated tracks."""

from collections.abc import Callable

import cv2
import numpy as np

from dinodepth_ros.datasets.simulation.tracks import generate_tracks
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import from_vector, invert_pose, to_vector
from dinodepth_ros.odometry.pose_initialization import PoseInitializer


class PnpInitializer:
    """RANSAC PnP (Fischler and Bolles, 1981), initialized at the previous result."""

    def __init__(self, min_threshold_rad: float = 0.005) -> None:
        self._min_threshold_rad, self._motion = min_threshold_rad, np.zeros(6)

    def __call__(self, before: Array, after: Array, inverse_range: Array) -> tuple[Pose, Array]:
        median = np.median(inverse_range)
        # The reprojection error from depth errors grows with the flow, so the threshold does too.
        flow = np.median(np.linalg.norm(after - before, axis=1))
        has_solution, rotation, translation, inliers = cv2.solvePnPRansac(
            before / np.maximum(inverse_range / median, 0.02)[:, None],
            after[:, :2] / after[:, 2:],
            np.eye(3),
            np.zeros(4),
            self._motion[3:, None].copy(),
            self._motion[:3, None].copy(),
            useExtrinsicGuess=True,
            reprojectionError=float(self._min_threshold_rad + 0.1 * flow),
        )
        dynamic_probability = np.full(len(before), float(has_solution))
        if has_solution:
            self._motion = np.append(translation, rotation).astype(float)
            dynamic_probability[inliers.astype(int)] = 0
        return from_vector(self._motion / np.repeat([median, 1], 3)), dynamic_probability


def score_pose_initializer(
    create_initializer: Callable[[], PoseInitializer], pair_count: int
) -> dict[str, float]:
    """Evaluate on held-out frame pairs. They are independent, so each gets a new initializer."""
    rng = np.random.default_rng([3, 1])
    errors_px, counts = [], np.zeros(3)
    for _ in range(pair_count):
        pair = generate_tracks(rng, 250)
        pose, probability = create_initializer()(pair.before, pair.after, pair.inverse_range)
        error = to_vector(pose @ invert_pose(pair.after_from_before)).reshape(2, 3)
        errors_px.append(np.linalg.norm(error, axis=1) / pair.pixel_rad)
        detected, dynamic, static = probability > 0.5, pair.stray_px > 1, pair.stray_px < 0.3
        counts += (detected & dynamic).sum(), (detected & static).sum(), (~detected & dynamic).sum()
    true_positives, false_positives, false_negatives = counts
    translation_px, rotation_px = np.median(errors_px, axis=0)
    return {
        "translation_px": float(translation_px),
        "rotation_px": float(rotation_px),
        "over_5_px": float(np.mean(np.max(errors_px, axis=1) > 5)),
        "moving_precision": true_positives / max(true_positives + false_positives, 1),
        "moving_recall": true_positives / (true_positives + false_negatives),
    }
