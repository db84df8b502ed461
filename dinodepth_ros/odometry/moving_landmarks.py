"""Detects a group of landmarks that has started to move away, such as a parked cart.

If the group holds most tracks, the camera seems to travel less than odometry reads, as in wheel
slip. But slip shortens every landmark's parallax, whereas here the scenery's is as predicted.
"""

from collections.abc import Callable
from copy import copy

import numpy as np

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import compute_motion_norms, invert_pose, to_vector
from dinodepth_ros.odometry.bundle_adjustment import BundleSolution
from dinodepth_ros.odometry.parameters import MOVING_LANDMARKS, TRACKER
from dinodepth_ros.odometry.sliding_window import Keyframe, SlidingWindow, compute_odometry_delta


def adjust_to_scenery(
    solution: BundleSolution,
    frame: Keyframe,
    scale: ScaleEstimate,
    pixel_rad: float,
    adjust_window: Callable[[SlidingWindow], BundleSolution],
) -> BundleSolution | None:
    """Return a solution in which the receding landmarks are marked as moving.

    Return None unless `solution` travels less than odometry at its `scale`, and the new one not.
    """
    keyframes = solution.window.keyframes
    if not scale.is_converged or len(keyframes) < MOVING_LANDMARKS.min_window_length:
        return None
    for index in reversed(range(len(keyframes))[-MOVING_LANDMARKS.keyframe_count :]):
        if (expected := compute_odometry_delta(keyframes[index], frame)) is None:
            return None
        expected[:3, 3] /= scale.meters_per_unit
        length, angle_rad = compute_motion_norms(to_vector(expected))
        parallax = length * solution.window.compute_median_inverse_range()
        is_turning = angle_rad > MOVING_LANDMARKS.max_rotation_per_parallax * parallax
        min_length = MOVING_LANDMARKS.max_translation_ratio * length
        if is_turning or _compute_length(solution, index) >= min_length:
            continue
        # An error of odometry's rotation or heading would split the landmarks too.
        visual = solution.window.keyframe_from_camera[index].copy()
        visual[:3, 3] *= length / (np.linalg.norm(visual[:3, 3]) + 1e-12)
        if detect_receding_landmarks(solution.window, index, visual, pixel_rad) is None:
            continue
        is_receding = detect_receding_landmarks(solution.window, index, expected, pixel_rad)
        if is_receding is None or (~is_receding).sum() < TRACKER.min_track_count:
            continue
        window = copy(solution.window)
        correction = invert_pose(window.keyframe_from_camera[index]) @ expected
        window.keyframe_from_camera = window.keyframe_from_camera @ correction
        window.mark_moving_landmarks(is_receding)
        other = adjust_window(window)
        if _compute_length(other, index) >= min_length:
            return other
    return None


def _compute_length(solution: BundleSolution, index: int) -> float:
    """Return the distance from keyframe `index`, in the unit that the landmarks had before."""
    factor = solution.window.landmarks.estimate_scale_factor(solution.inverse_range)
    return float(np.linalg.norm(solution.window.keyframe_from_camera[index, :3, 3]) / factor)


def detect_receding_landmarks(
    window: SlidingWindow, index: int, expected: Pose, pixel_rad: float
) -> Array | None:
    """Return which landmarks lack the parallax of `expected`, or None if no scenery confirms it.

    `expected` is odometry's keyframe_from_camera for keyframe `index`, in map units. The ranges
    are those known at that keyframe, since later triangulation absorbs an object's motion.
    """
    bearings, translation = window.observed_bearings[index], expected[:3, 3]
    inverse_range = window.observed_inverse_range[index]
    predicted = bearings - inverse_range[:, None] * translation
    flow = predicted / (np.linalg.norm(predicted, axis=1, keepdims=True) + 1e-12) - bearings
    flow_px = np.linalg.norm(flow, axis=1) / pixel_rad
    informative = np.flatnonzero(flow_px > MOVING_LANDMARKS.min_parallax_px)
    if len(informative) < 2 * MOVING_LANDMARKS.min_group_size:
        return None
    observed = (window.landmarks.rays @ expected[:3, :3].T - bearings)[informative]
    flow = flow[informative]
    ratio = (observed * flow).sum(axis=1) / (flow**2).sum(axis=1)  # of observed to predicted

    # An object is compact, so the median over neighbors removes noise and keeps the groups apart.
    landmarks = window.landmarks
    features = np.column_stack(
        [landmarks.rays, MOVING_LANDMARKS.log_range_weight * np.log(landmarks.prior_inverse_range)]
    )
    distances = ((features[:, None] - features[informative]) ** 2).sum(axis=2)
    count = MOVING_LANDMARKS.neighbor_count
    ratio = np.median(ratio[np.argpartition(distances, count, axis=1)[:, :count]], axis=1)
    is_scenery = np.abs(ratio - 1) < MOVING_LANDMARKS.max_scenery_error
    is_receding = ratio < MOVING_LANDMARKS.max_receding_ratio
    if (
        min(is_scenery[informative].sum(), is_receding[informative].sum())
        < MOVING_LANDMARKS.min_group_size
    ):
        return None
    return np.asarray(ratio < 1 - MOVING_LANDMARKS.max_scenery_error)
