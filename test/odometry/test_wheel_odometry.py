import numpy as np
import pytest
from support.synthetic_landmarks import create_pose

from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy, invert_pose
from dinodepth_ros.odometry.sliding_window import Keyframe
from dinodepth_ros.odometry.wheel_odometry import OdometryMonitor, complete_planar_delta

PERIOD_NS = 100_000_000


def assign_poses(poses):
    """Return one frame for each of `poses`, at 10 Hz."""
    monitor = OdometryMonitor(lambda stamp_ns: poses[stamp_ns // PERIOD_NS])
    frames = [Keyframe(index * PERIOD_NS, np.eye(4)) for index in range(len(poses))]
    for index, frame in enumerate(frames):
        monitor.assign_odometry(frame, frames[:index])
    return frames


@pytest.mark.parametrize(
    ("poses", "jump_counts"),
    [
        pytest.param([(0, 0), (7, 0), (7, 0)], [0, 1, 1], id="speed"),
        pytest.param([(0, 0), (0.1, 0), (0.5, 0)], [0, 0, 1], id="acceleration"),
        pytest.param([(0, 0), (0, 0), (0, 1)], [0, 0, 1], id="angular_rate"),
        pytest.param([(0, 0), (0.5, 0), (0.5, 0)], [0, 0, 0], id="sudden_stop"),
    ],
)
def test_implausible_motion_counts_as_a_jump(poses, jump_counts):
    frames = assign_poses([create_pose(z=z, yaw=yaw) for z, yaw in poses])
    assert [frame.odometry_jump_count for frame in frames] == jump_counts


def test_stationary_duration_accumulates_until_the_camera_rotates():
    frames = assign_poses([np.eye(4)] * 3 + [create_pose(yaw=0.01)])
    assert [frame.stationary_duration_s for frame in frames] == pytest.approx([0, 0.1, 0.2, 0])


def test_lookup_applies_the_time_offset_and_extrinsics():
    monitor = OdometryMonitor(lambda stamp_ns: create_pose(z=stamp_ns / 1e9))
    monitor.time_offset_estimator.offset_s = 0.05
    monitor.assign_odometry(frame := Keyframe(PERIOD_NS, create_pose(x=1, yaw=0.5)), [])
    assert frame.odom_from_camera == pytest.approx(create_pose(x=1, z=0.15, yaw=0.5))


@pytest.mark.parametrize(("odometry_pitch", "expected_pitch"), [(0, 0.1), (0.02, 0.02)])
def test_only_planar_odometry_takes_the_visual_pitch(odometry_pitch, expected_pitch):
    frame = Keyframe(0, mount := from_xyz_rpy([0.2, 0, 1, 0, 0.3, 0]) @ BODY_FROM_OPTICAL)
    odometry, visual, expected = (
        invert_pose(mount) @ from_xyz_rpy([0.1, 0, 0, 0, pitch, 0]) @ mount
        for pitch in (odometry_pitch, 0.1, expected_pitch)
    )
    assert complete_planar_delta(odometry, visual, frame, frame) == pytest.approx(expected)
