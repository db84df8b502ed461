from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_landmarks import PIXEL_RAD, create_landmarks, create_pose, observe_points

from dinodepth_ros.geometry.se3 import invert_pose
from dinodepth_ros.odometry.pose_initialization import (
    detect_stationary_tracks,
    initialize_pose,
    is_consistent_with_tracks,
)
from dinodepth_ros.odometry.sliding_window import Keyframe

LANDMARKS, FORWARD, IDENTITY = create_landmarks(), create_pose(z=0.2), np.eye(4)


def run_initialization(static_motion, dynamic_motion, dynamic_count, *, proposed, predicted):
    """The first `dynamic_count` tracks move as if the camera's motion were `dynamic_motion`."""
    rays = observe_points(static_motion)
    rays[:dynamic_count] = observe_points(dynamic_motion)[:dynamic_count]

    def propose_pose(*_):
        return invert_pose(proposed), np.zeros(100)

    return initialize_pose(propose_pose, LANDMARKS, rays, [predicted], PIXEL_RAD, is_driving=True)


def test_consistency_check_rejects_a_rotation_error_of_two_pixels():
    rays, rotated = observe_points(FORWARD), create_pose(z=0.2, yaw=2 * PIXEL_RAD)
    assert is_consistent_with_tracks(FORWARD, LANDMARKS, rays, PIXEL_RAD)
    assert not is_consistent_with_tracks(rotated, LANDMARKS, rays, PIXEL_RAD)


def test_prediction_with_inliers_overrides_a_dominant_leading_vehicle():
    pose, probability = run_initialization(
        FORWARD, IDENTITY, 70, proposed=IDENTITY, predicted=FORWARD
    )
    assert pose == pytest.approx(FORWARD)
    assert probability[:70].mean() > 0.8
    assert not probability[70:].any()


def test_prediction_without_inliers_is_rejected_as_wheel_slip():
    pose, _ = run_initialization(IDENTITY, IDENTITY, 0, proposed=IDENTITY, predicted=FORWARD)
    assert pose == pytest.approx(IDENTITY)


def test_crossing_object_does_not_change_the_heading():
    lateral, predicted = create_pose(x=0.15, z=0.2, yaw=-0.01), create_pose(z=0.2, yaw=0.004)
    pose, probability = run_initialization(
        FORWARD, lateral, 30, proposed=lateral, predicted=predicted
    )
    assert pose == pytest.approx(FORWARD, abs=1e-3)
    assert (probability == (np.arange(100) < 30)).all()


@pytest.mark.parametrize(
    ("stationary_s", "moving_count", "is_stationary"),
    [(1.0, 70, True), (1.0, 90, False), (0.1, 0, False)],
)
def test_zero_velocity_requires_stationary_odometry_and_static_tracks(
    stationary_s, moving_count, is_stationary
):
    landmarks = replace(LANDMARKS, stationary_duration_s=np.full(100, stationary_s))
    is_moving = np.arange(100) < moving_count
    pixels = landmarks.pixels + 3 * is_moving[:, None]
    frame = Keyframe(0, IDENTITY, stationary_duration_s=stationary_s)
    is_static = detect_stationary_tracks(landmarks, pixels, np.ones(100, bool), frame, 0.1)
    assert (is_static == ~is_moving).all() if is_stationary else is_static is None
