"""Inputs that contradict each other end depth, with a status that names the cause."""

from dataclasses import replace

import numpy as np
import pytest
from support.pipeline_harness import SMALL_SIZE_PX, PipelineHarness

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.core.types import Frame, OdometrySample, Transform
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, compute_slalom_pose
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy
from dinodepth_ros.pipeline.transforms import RobotTransforms

DRIVE = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX)
SIDE_MOUNT = from_xyz_rpy([0, 0.2, 0.6, 0, 0.1, np.pi / 2]) @ BODY_FROM_OPTICAL
TICK_NS = 10_000_000


def create_source(period_ticks, xyz_rpy=(0,) * 6, *, delay_ns=0, end_s=np.inf):
    """Return a function from a tick to its (stamp_ns, pose), or to None."""

    def get_sample(tick):
        if tick % period_ticks or tick / 100 >= end_s:
            return None
        return tick * TICK_NS + delay_ns, from_xyz_rpy(xyz_rpy) @ compute_slalom_pose(tick / 100)

    return get_sample


def detect_conflicts(*sources, duration_s=4, use_tf=False):
    """Return, for each image at 10 Hz, whether the lookup reports several sources."""
    transforms, conflicts = RobotTransforms(Settings()), []
    for tick in range(duration_s * 100):
        for stamp_ns, pose in filter(None, (source(tick) for source in sources)):
            transforms.add_event(
                Transform(stamp_ns, "odom", "base_link", pose)
                if use_tf
                else OdometrySample(stamp_ns, "base_link", pose)
            )
        if tick % 10 == 9:
            transforms.add_event(Frame(tick * TICK_NS, "camera", np.zeros(0), None))
            pose = transforms.lookup_odometry((tick - 9) * TICK_NS)
            code = pose.code if isinstance(pose, Status) else None
            conflicts.append(code is StatusCode.MULTIPLE_ODOMETRY_SOURCES)
    return conflicts


@pytest.mark.parametrize("use_tf", [False, True])
@pytest.mark.parametrize(
    ("second", "first_frame"),
    [
        pytest.param(create_source(2, (10, 0, 0, 0, 0, 0), delay_ns=3_000_000), 0, id="origin"),
        pytest.param(create_source(2, (0, 0.1, 0, 0, 0, 0)), 0, id="equal_stamps"),
        pytest.param(create_source(3, (0, 0, 0, 0, 0, 0.2)), 1, id="heading_and_rate"),
        pytest.param(create_source(100, (1, 0, 0, 0, 0, 0)), 31, id="slow"),
        pytest.param(create_source(2, (1, 0, 0, 0, 0, 0), delay_ns=10**12), 0, id="other_clock"),
    ],
)
def test_second_odometry_source_is_detected(second, first_frame, use_tf):
    assert all(detect_conflicts(create_source(2), second, use_tf=use_tf)[first_frame:])


def test_source_conflict_ends_after_the_second_source_stops():
    second = create_source(2, (1, 0, 0, 0, 0, 0), end_s=1)
    conflicts = detect_conflicts(create_source(2), second)
    assert all(conflicts[:33])
    assert not any(conflicts[36:])


def create_noisy_pose(time_s):
    return from_xyz_rpy(np.random.default_rng(round(time_s * 100)).normal(0, 0.02, 6))


@pytest.mark.parametrize(
    "compute_pose",
    [
        pytest.param(lambda t: compute_slalom_pose(t % 1), id="resets"),
        pytest.param(lambda t: compute_slalom_pose(t + 10 * (t == 1)), id="one_outlier"),
        pytest.param(lambda t: compute_slalom_pose(t // 0.25), id="repeated_poses"),
        pytest.param(lambda t: from_xyz_rpy([0.2 * np.sin(6 * t), 0, 0, 0, 0, 0]), id="reversals"),
        pytest.param(create_noisy_pose, id="noise"),
    ],
)
def test_single_source_is_no_conflict(compute_pose):
    assert not any(detect_conflicts(lambda tick: (tick * TICK_NS, compute_pose(tick / 100))))


def test_delayed_copy_of_the_source_is_no_conflict():
    source = create_source(2)
    assert not any(detect_conflicts(source, lambda tick: source(tick - 30) if tick > 30 else None))


@pytest.mark.parametrize("camera_height", [0.0, 0.6])
def test_second_source_ends_depth_unless_the_ground_gives_the_scale(camera_height):
    def generate_samples(time_s):
        pose = from_xyz_rpy([10, 0, 0, 0, 0, 0]) @ compute_slalom_pose(time_s)
        return [OdometrySample(round(time_s * 1e9) + 1000, "base_link", pose)] * (time_s > 0.45)

    run = PipelineHarness(
        DRIVE,
        12,
        extra_events=generate_samples,
        camera_height=camera_height,
        marks_ground=bool(camera_height),
    )
    assert "single source on /odom" in run.pipeline.synchronizer.warnings[0]
    if camera_height:
        run.assert_accurate_or_invalid(range(8, 12))
    else:
        run.assert_accurate_or_invalid([4])
        run.assert_no_depth(range(8, 12), StatusCode.MULTIPLE_ODOMETRY_SOURCES)


def test_mirrored_image_ends_depth_from_the_ground_too_until_it_is_corrected():
    run = PipelineHarness(
        replace(DRIVE, base_from_camera=SIDE_MOUNT),
        26,
        transform_image=lambda t, rgb: rgb[:, ::-1].copy() if t < 0.75 else rgb,
        camera_height=0.6,
    )
    run.assert_no_depth(range(5, 10), StatusCode.IMAGE_ORIENTATION_CONFLICT)
    errors = run.compute_errors()
    assert max(errors[index] for index in range(22, 26)) < 0.12


class CroppedDrive(SimulatedDrive):
    """Its calibration has 0.6 times the focal length of its images."""

    @property
    def camera_model(self):
        model = super().camera_model
        return replace(model, focal_px=tuple(0.6 * focal for focal in model.focal_px))


def test_wrong_focal_length_ends_depth_in_a_turn(monkeypatch):
    def compute_pose(time_s):
        yaw = 0.6 * time_s
        return from_xyz_rpy([6 + np.sin(yaw), -np.cos(yaw), 0, 0, 0, yaw])

    values = {"seed": 2, "size_px": (320, 240), "trajectory": compute_pose}
    drive = SimulatedDrive(**values, base_from_camera=SIDE_MOUNT)
    monkeypatch.setattr(
        "support.pipeline_harness.render_cached_frame", lambda _, time_s: drive.render_frame(time_s)
    )
    run = PipelineHarness(CroppedDrive(**values, base_from_camera=SIDE_MOUNT), 18)
    run.assert_no_depth(range(12, 18), StatusCode.FOCAL_LENGTH_CONFLICT)
