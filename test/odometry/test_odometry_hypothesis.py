from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.synthetic_landmarks import (
    CAMERA_MODEL,
    PIXEL_RAD,
    POINTS_M,
    create_landmarks,
    create_pose,
    create_window,
    move_camera,
)

from dinodepth_ros.geometry.se3 import to_vector
from dinodepth_ros.odometry.bundle_adjustment import adjust_bundle
from dinodepth_ros.odometry.odometry_factors import OdometryFactors, OdometryNoiseModel
from dinodepth_ros.odometry.odometry_hypothesis import adjust_from_odometry
from dinodepth_ros.odometry.online_calibration import RollingShutterEstimator

STEP = create_pose(x=0.1)
REVERSED_STEP = create_pose(x=-0.1, yaw=0.034)  # gives the same flow at the median range


def adjust_twice(initial, odometry):
    """Return the solution from `initial`, and that from `odometry`. The camera moves by STEP."""
    points_m = POINTS_M * (0.3, 0.3, 1)  # a narrow view
    window = create_window(create_landmarks(points_m, relative_sigma=np.inf))
    move_camera(window, STEP)
    prior = window.landmarks.prior_inverse_range
    window.keyframe_from_camera = initial[None]
    window.landmarks = replace(
        window.landmarks,
        window_inverse_range=2 * prior.mean() - prior,
        prior_inverse_range=np.full(100, prior.mean()),
    )
    factors = OdometryFactors([odometry], OdometryNoiseModel().sigmas_rad)
    adjust_window = partial(
        adjust_bundle,
        factors=factors,
        rolling_shutter=RollingShutterEstimator(CAMERA_MODEL),
        twist=np.zeros(6),
        sigma_rad=PIXEL_RAD / 2,
    )
    solution = adjust_window(window)
    return solution, adjust_from_odometry(solution, factors, np.zeros(100), adjust_window)


def test_second_minimum_is_left_for_the_one_that_odometry_measures():
    first, second = adjust_twice(REVERSED_STEP, STEP)
    assert first.window.keyframe_from_camera[0, 0, 3] < 0
    vector = to_vector(second.window.keyframe_from_camera[0])
    vector[:3] /= np.linalg.norm(vector[:3])  # the scale is arbitrary
    assert vector == pytest.approx([1, 0, 0, 0, 0, 0], abs=0.01)


@pytest.mark.parametrize("odometry", [STEP, create_pose(x=-0.1), create_pose(y=0.1)])
def test_correct_solution_is_kept(odometry):
    assert adjust_twice(STEP, odometry)[1] is None
