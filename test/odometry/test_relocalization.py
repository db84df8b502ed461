from dataclasses import dataclass, field

import numpy as np
import pytest
from support.synthetic_landmarks import POINTS_M, create_landmarks, create_pose, create_window

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.odometry.odometry_factors import OdometryNoiseModel
from dinodepth_ros.odometry.odometry_gate import OdometryGate
from dinodepth_ros.odometry.relocalization import Relocalizer
from dinodepth_ros.odometry.sliding_window import Keyframe, SlidingWindow
from dinodepth_ros.odometry.sliding_window_estimator import TrackingResult
from dinodepth_ros.odometry.submap import Submap


@dataclass
class FakeEstimator:
    window: SlidingWindow
    current_frame: Keyframe
    step: Pose = field(default_factory=create_pose)

    def copy(self):
        return self

    def track_frame(self, *_):
        return TrackingResult(self.step, None, 0.0, 0.0)


def create_frame(time_s, odometry_m=0):
    return Keyframe(round(time_s * 1e9), np.eye(4), create_pose(z=odometry_m))


def create_submap(landmark_count, time_s=0, visual_m=0):
    window, gate = create_window(create_landmarks(POINTS_M[:landmark_count])), OdometryGate()
    gate.scale = ScaleEstimate(0, 0.05**2)
    return Submap(FakeEstimator(window, create_frame(time_s), create_pose(z=visual_m)), gate)


def get_restored_count(relocalizer, submap, frame):
    result = relocalizer.try_relocalize(submap, frame, np.zeros(0), OdometryNoiseModel())
    return result and result[0].triangulated_count


@pytest.mark.parametrize(("landmark_count", "expected"), [(30, 100), (70, None)])
def test_snapshot_replaces_only_a_degraded_submap(landmark_count, expected):
    (relocalizer := Relocalizer()).update_snapshot(create_submap(100))
    submap = create_submap(landmark_count)
    assert get_restored_count(relocalizer, submap, create_frame(1)) == expected


@pytest.mark.parametrize(("odometry_m", "visual_m"), [(0.1, 0), (0, 0.1)])
def test_relocalization_fails_if_either_sensor_moved(odometry_m, visual_m):
    (relocalizer := Relocalizer()).update_snapshot(create_submap(100, visual_m=visual_m))
    assert get_restored_count(relocalizer, None, create_frame(1, odometry_m)) is None


def test_relocalization_is_rate_limited():
    (relocalizer := Relocalizer()).update_snapshot(create_submap(100))
    counts = [get_restored_count(relocalizer, None, create_frame(t)) for t in (1, 1.1, 1.4)]
    assert counts == [100, None, 100]


@pytest.mark.parametrize(("time_s", "expected"), [(1, 100), (11, 70)])
def test_smaller_submap_replaces_only_a_stale_snapshot(time_s, expected):
    (relocalizer := Relocalizer()).update_snapshot(create_submap(100))
    relocalizer.update_snapshot(create_submap(70, time_s))
    assert get_restored_count(relocalizer, None, create_frame(12)) == expected
