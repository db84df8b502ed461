from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_landmarks import (
    CAMERA_MODEL,
    PIXEL_RAD,
    create_landmarks,
    create_window,
    move_camera,
    observe_points,
)

from dinodepth_ros.geometry.se3 import from_vector
from dinodepth_ros.odometry.bundle_adjustment import adjust_bundle
from dinodepth_ros.odometry.odometry_factors import OdometryFactors, OdometryNoiseModel
from dinodepth_ros.odometry.online_calibration import RollingShutterEstimator
from dinodepth_ros.odometry.parameters import ROLLING_SHUTTER

TWIST = np.array([1, 0, 0.5, 0.2, 0.8, 0])


def observe_with_readout(pose, twist, readout_s):
    """Observe each point at the exposure time of its row."""
    rows_px = CAMERA_MODEL.project_points(observe_points(pose))[0][:, 1]
    poses = [pose @ from_vector(twist * readout_s * (row_px / 480 - 0.5)) for row_px in rows_px]
    return np.array([observe_points(row_pose)[index] for index, row_pose in enumerate(poses)])


def test_readout_jacobian_cancels_the_distortion():
    landmarks, distorted = create_landmarks(), observe_with_readout(np.eye(4), TWIST, 0.03)
    jacobian = RollingShutterEstimator(CAMERA_MODEL).compute_readout_jacobian(
        distorted.T[None], landmarks.inverse_range, TWIST[None]
    )
    error = distorted - landmarks.rays
    assert np.abs(error + 0.03 * jacobian[0].T).max() < 0.03 * np.abs(error).max()


@pytest.mark.parametrize("readout_s", [0, 0.03, -0.02])
def test_readout_time_converges_through_bundle_adjustment(readout_s):
    window, estimator = create_window(), RollingShutterEstimator(CAMERA_MODEL)
    move_camera(window, pose := from_vector(0.2 * TWIST))
    window.landmarks = replace(window.landmarks, rays=observe_with_readout(pose, TWIST, readout_s))
    factors = OdometryFactors([pose], OdometryNoiseModel().sigmas_rad)
    for _ in range(30):
        solution = adjust_bundle(window, factors, estimator, TWIST, PIXEL_RAD / 2)
        estimator.update_estimate(*solution.compute_readout_normal_equation())
    assert estimator.readout_s == pytest.approx(readout_s, abs=0.003)


def test_readout_time_is_clamped():
    estimator = RollingShutterEstimator(CAMERA_MODEL)
    estimator.update_estimate(hessian=1e6, gradient=-1e6)
    assert estimator.readout_s == ROLLING_SHUTTER.max_readout_s
