from types import SimpleNamespace

import numpy as np
import pytest
from support.synthetic_landmarks import create_pose

from dinodepth_ros.core.types import MetricStep, MotionResult
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL
from dinodepth_ros.odometry.rig_odometry import RigOdometry, fuse_twists, measure_rig_scale


def create_motion(speed_m_per_s, sigma=0.05):
    twist, covariance = speed_m_per_s * np.eye(6)[0], sigma**2 * np.eye(6)
    step = MetricStep(create_pose(x=speed_m_per_s / 10), covariance / 100, 0.04, True)
    return MotionResult(0, "base_link", np.eye(4), np.eye(6), twist, covariance, step, 0.1)


def fuse_frames(rig, stamp_ns):
    motion = create_motion(1)
    frames = [SimpleNamespace(stamp_ns=stamp_ns, camera_index=i, motion=motion) for i in (0, 1)]
    return rig.fuse_motion(frames)


def test_twists_are_weighted_by_inverse_covariance():
    step = fuse_twists([create_motion(1, sigma=0.1), create_motion(1.05, sigma=0.2)], 1)
    assert step.previous_from_camera == pytest.approx(create_pose(x=1.01), abs=1e-3)


def test_outlier_camera_is_rejected():
    step = fuse_twists([create_motion(speed) for speed in (0, 2, 2)], 1)
    assert step.previous_from_camera == pytest.approx(create_pose(x=2), abs=0.02)


def test_relative_pose_is_interpolated_but_not_across_a_gap():
    rig = RigOdometry(2)
    for stamp_ns in (0, 100_000_000, 200_000_000):
        fuse_frames(rig, stamp_ns)
    assert rig.lookup_relative_pose(0, 150_000_000) == pytest.approx(create_pose(x=0.15))
    assert fuse_frames(rig, 1_000_000_000) is None
    assert fuse_frames(rig, 1_100_000_000) is not None
    assert rig.lookup_relative_pose(0, 1_100_000_000) is None


def test_scale_is_transferred_only_for_a_matching_heading():
    def measure_scale(velocity):
        estimate = SimpleNamespace(twist=np.append(velocity, np.zeros(3)), parallax=velocity / 10)
        frame = SimpleNamespace(motion_estimate=estimate, extrinsics=BODY_FROM_OPTICAL)
        return measure_rig_scale(frame, [create_motion(2)])

    scale, bias_variance = measure_scale(np.array([0, 0, 0.5]))
    assert scale.meters_per_unit == pytest.approx(4)
    assert scale.variance > bias_variance > 0.04**2
    assert measure_scale(np.array([0.3, 0, 0.4])) is None
