from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_landmarks import (
    CAMERA_MODEL,
    POINTS_M,
    create_landmarks,
    create_pose,
    create_window,
    observe_points,
)

from dinodepth_ros.core.status import StatusCode
from dinodepth_ros.odometry.focal_length_check import FocalLengthCheck
from dinodepth_ros.odometry.sliding_window import Keyframe

PERIOD_NS = 200_000_000


class TurnHarness:
    def __init__(self, model=CAMERA_MODEL):
        self.check, self._model, self._stamp_ns = FocalLengthCheck(model), model, 0

    def add_turns(self, count, focal_factor=1.0, yaw_factor=1.0, yaw=0.1):
        """`focal_factor` is true over calibrated. A `yaw_factor` of None omits odometry."""
        true_model = replace(self._model, focal_px=(500 * focal_factor,) * 2)
        older_rays, rays = (
            self._model.unproject_pixels(true_model.project_points(observe_points(pose))[0])
            for pose in (np.eye(4), create_pose(z=0.1, yaw=yaw))
        )
        window = create_window(replace(create_landmarks(), rays=older_rays))
        window.landmarks = replace(create_landmarks(POINTS_M - (0, 0, 0.1)), rays=rays)
        window.keyframe_from_camera = create_pose(z=0.1, yaw=yaw * focal_factor)[None]
        odometry = yaw_factor and create_pose(z=0.1, yaw=yaw * yaw_factor)
        for _ in range(count):
            window.keyframes = [Keyframe(self._stamp_ns, np.eye(4), np.eye(4))]
            self._stamp_ns += PERIOD_NS
            self.check.add_window(window, Keyframe(self._stamp_ns, np.eye(4), odometry))
        return self.check.conflict


@pytest.mark.parametrize("yaw_factor", [1.0, None])
@pytest.mark.parametrize("focal_factor", [0.6, 1.7])
def test_focal_length_error_is_measured(focal_factor, yaw_factor):
    conflict = TurnHarness().add_turns(8, focal_factor, yaw_factor)
    assert conflict.code is StatusCode.FOCAL_LENGTH_CONFLICT
    assert f"{focal_factor} times" in conflict.reason


def test_focal_length_error_of_a_fisheye_is_measured():
    harness = TurnHarness(replace(CAMERA_MODEL, is_fisheye=True))
    assert "1.7 times" in harness.add_turns(8, 1.7).reason


@pytest.mark.parametrize("yaw_factor", [0.6, 1.0, 2.0])
def test_yaw_error_of_odometry_is_no_conflict(yaw_factor):
    harness = TurnHarness()
    assert not any(harness.add_turns(1, yaw_factor=yaw_factor) for _ in range(10))


def test_conflict_persists_without_turns_and_ends_when_turns_fit():
    harness = TurnHarness()
    harness.add_turns(6, 1.7)
    assert harness.add_turns(50, 1.7, yaw=0)
    assert harness.add_turns(30) is None
