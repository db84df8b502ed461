"""`VisualOdometry` on rendered images, with exact depth in place of the depth network's."""

from functools import cache

import numpy as np
import pytest

from dinodepth_ros.core.scale import UNKNOWN_SCALE, ScaleEstimate
from dinodepth_ros.core.status import Status
from dinodepth_ros.core.types import RectifiedFrame
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive
from dinodepth_ros.geometry.rectification import Rectifier, sample_bilinear
from dinodepth_ros.geometry.se3 import from_xyz_rpy, invert_pose
from dinodepth_ros.odometry import visual_odometry, wheel_odometry
from dinodepth_ros.odometry.pose_net import PoseNet

DRIVE = SimulatedDrive(
    seed=1, size_px=(320, 240), trajectory=lambda t: from_xyz_rpy([1 + 0.8 * t, 0, 0, 0, 0, 0])
)
PERIOD_NS, STEP_M = 100_000_000, 0.08
render_frame = cache(lambda index: DRIVE.render_frame(index / 10))


class OdometryHarness:
    def __init__(self):
        self.index, self._odometry_m, self._poses = -1, 0.0, {}
        self.odometry = visual_odometry.VisualOdometry(
            Rectifier(DRIVE.camera_model, 320 * 240), lambda t: self._poses.get(t), PoseNet()
        )

    def track_frames(
        self, count, *, odometry_m=STEP_M, index_step=1, rgb=None, scale=UNKNOWN_SCALE
    ):
        """Return the last step and estimate. An `odometry_m` of None omits odometry."""
        for _ in range(count):
            self.index += index_step
            stamp_ns, (rendered, depth_m) = len(self._poses) * PERIOD_NS, render_frame(self.index)
            self._odometry_m += odometry_m or 0
            pose = from_xyz_rpy([self._odometry_m, 0, 0, 0, 0, 0])
            self._poses[stamp_ns] = None if odometry_m is None else pose
            image = rendered if rgb is None else rgb
            frame = RectifiedFrame(stamp_ns, 0, "camera", self.odometry.rectifier, image, image)
            step, estimate = self.odometry.track_frame(frame, DRIVE.base_from_camera, scale)
            if not isinstance(estimate, Status):
                self.odometry.set_depth_prior(3 / depth_m, estimate)
        return step, estimate

    @property
    def state(self):
        return self.odometry.odometry_monitor.state


def compute_length_m(step):
    return np.linalg.norm(step.previous_from_camera[:3, 3])


@pytest.fixture
def harness():
    (harness := OdometryHarness()).track_frames(7)
    return harness


def test_motion_and_anchors_are_metric(harness):
    step, estimate = harness.track_frames(1)
    extrinsics = DRIVE.base_from_camera
    expected = invert_pose(extrinsics) @ from_xyz_rpy([STEP_M, 0, 0, 0, 0, 0]) @ extrinsics
    assert step.previous_from_camera == pytest.approx(expected, abs=0.005)
    assert harness.state == wheel_odometry.STATE_CONSISTENT
    anchors = estimate.triangulated_anchors.select_precise()
    anchors = anchors.scale_ranges(estimate.odometry_scale.meters_per_unit)
    pixels, _ = DRIVE.camera_model.project_points(anchors.rays)
    expected = anchors.rays[:, 2] / sample_bilinear(render_frame(harness.index)[1], pixels)
    assert len(anchors) > 30
    assert np.median(np.abs(anchors.inverse_range / expected - 1)) < 0.1


def test_wheel_slip_is_reported_and_does_not_affect_the_step(harness):
    step, estimate = harness.track_frames(4, odometry_m=1.8 * STEP_M)
    assert harness.state == wheel_odometry.STATE_SLIP
    assert not estimate.is_odometry_consistent
    assert compute_length_m(step) == pytest.approx(STEP_M, rel=0.1)


@pytest.mark.parametrize(
    ("odometry_m", "expected"), [(None, wheel_odometry.STATE_GAP), (5, wheel_odometry.STATE_JUMP)]
)
def test_metric_motion_continues_through_an_odometry_fault(harness, odometry_m, expected):
    step, _ = harness.track_frames(1, odometry_m=odometry_m)
    assert harness.state == expected
    assert compute_length_m(step) == pytest.approx(STEP_M, rel=0.1)


def test_external_scale_gives_metric_steps_without_odometry():
    harness = OdometryHarness()
    assert harness.track_frames(3, odometry_m=None)[0] is None
    step, estimate = harness.track_frames(1, odometry_m=None, scale=ScaleEstimate(np.log(5), 1e-3))
    assert compute_length_m(step) == pytest.approx(5 * np.linalg.norm(estimate.twist[:3]) / 10)


@pytest.mark.parametrize(
    ("gray_level", "expected"), [(5, visual_odometry.IMAGE_DARK), (120, visual_odometry.NO_TEXTURE)]
)
def test_uniform_image_falls_back_to_odometry_and_keeps_the_submap(harness, gray_level, expected):
    submap_id = harness.odometry.submap_id
    step, status = harness.track_frames(1, rgb=np.full((240, 320, 3), gray_level, np.uint8))
    assert status is expected
    assert compute_length_m(step) == pytest.approx(STEP_M)
    assert harness.track_frames(1)[1].submap_id == submap_id


def test_repeated_image_is_frozen_only_while_odometry_moves(harness):
    step, _ = harness.track_frames(8, odometry_m=0, index_step=0)
    assert compute_length_m(step) == 0
    assert harness.track_frames(1, odometry_m=0.02, index_step=0)[1] is visual_odometry.IMAGE_FROZEN


def test_stationary_camera_relocalizes_after_an_occlusion(harness):
    _, before = harness.track_frames(4, odometry_m=0, index_step=0)
    occluder = np.random.default_rng(0).integers(0, 255, (240, 320, 3), np.uint8)
    _, status = harness.track_frames(1, odometry_m=0, index_step=0, rgb=occluder)
    assert status is visual_odometry.TRACKING_LOST
    _, after = harness.track_frames(4, odometry_m=0, index_step=0)
    assert after.odometry_scale.log_scale == pytest.approx(
        before.odometry_scale.log_scale, abs=0.01
    )
