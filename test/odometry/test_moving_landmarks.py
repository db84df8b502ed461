from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.synthetic_landmarks import (
    CAMERA_MODEL,
    PIXEL_RAD,
    POINTS_M,
    create_pose,
    create_window,
    move_camera,
    observe_points,
)

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.odometry.bundle_adjustment import adjust_bundle
from dinodepth_ros.odometry.moving_landmarks import adjust_to_scenery
from dinodepth_ros.odometry.odometry_factors import OdometryFactors
from dinodepth_ros.odometry.online_calibration import RollingShutterEstimator
from dinodepth_ros.odometry.sliding_window import Keyframe

IS_CART = POINTS_M[:, 0] < 0.8  # most of the tracks


def adjust_after_departure(is_receding):
    """The camera advances by 0.2 m per keyframe, and in the last step `is_receding` by 0.1 m."""
    window = create_window()
    for index in range(1, 6):
        move_camera(window, create_pose(z=0.2))
        frame = Keyframe(index, np.eye(4), create_pose(z=0.2 * index))
        if index < 5:
            window.add_keyframe(frame, window.landmarks[:0])
    points_m = POINTS_M + np.outer(is_receding, (0, 0, 0.1))
    window.landmarks = replace(window.landmarks, rays=observe_points(create_pose(z=1), points_m))
    adjust_window = partial(
        adjust_bundle,
        factors=OdometryFactors([None] * 5, np.ones(4)),
        rolling_shutter=RollingShutterEstimator(CAMERA_MODEL),
        twist=np.zeros(6),
        sigma_rad=PIXEL_RAD / 2,
    )
    scale = ScaleEstimate(0.0, 1e-3)
    return adjust_to_scenery(adjust_window(window), frame, scale, PIXEL_RAD, adjust_window)


def test_departing_majority_is_marked_and_the_pose_follows_the_scenery():
    solution = adjust_after_departure(IS_CART)
    landmarks = solution.window.landmarks.update_dynamic_probability(np.zeros(100))
    assert (landmarks.has_moved == IS_CART).mean() > 0.9
    assert (landmarks.dynamic_probability[landmarks.has_moved] == 1).all()
    assert solution.window.keyframe_from_camera[-1, 2, 3] == pytest.approx(0.2, abs=0.01)


def test_wheel_slip_marks_no_landmark():
    assert adjust_after_departure(np.ones(100)) is None
