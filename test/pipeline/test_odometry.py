"""Depth is accurate or invalid under odometry faults."""

from dataclasses import replace

import numpy as np
import pytest
from support.pipeline_harness import SMALL_SIZE_PX, PipelineHarness

from dinodepth_ros.core.status import StatusCode
from dinodepth_ros.core.types import Transform
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, compute_slalom_pose
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy, invert_pose

DRIVE = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX)


def get_odometry_states(run, frames):
    return {run.depth_results[index].frame.calibration.odometry_state for index in frames}


def compute_position_error_m(run):
    expected = invert_pose(run.drive.trajectory(0)) @ run.drive.trajectory(
        run.motion_results[-1].stamp_ns / 1e9
    )
    return np.linalg.norm((run.motion_results[-1].world_from_base - expected)[:3, 3])


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_nominal_drive_gives_depth_and_motion(seed):
    run = PipelineHarness(replace(DRIVE, seed=seed), 40)
    run.assert_accurate_or_invalid(range(8, 40))
    assert np.mean(list(run.compute_errors().values())) < 0.04
    assert "parallax" in run.depth_results[0].metric_depth.reason
    assert run.depth_results[0].preview.any()
    assert get_odometry_states(run, range(8, 40)) == {"agrees"}
    assert len(run.motion_results) == 40
    assert compute_position_error_m(run) < 0.05
    assert run.motion_results[-1].twist[0] == pytest.approx(0.6, abs=0.06)


def test_doubled_odometry_doubles_the_depth():
    once, twice = (
        PipelineHarness(DRIVE, 20, odometry=compute_pose).depth_results[-1].depth_m
        for compute_pose in (compute_slalom_pose, create_scaled_odometry(2))
    )
    assert np.nanmedian(twice / once) == pytest.approx(2, rel=0.03)


@pytest.mark.slow
def test_slow_drive_gives_depth():
    PipelineHarness(
        replace(DRIVE, trajectory=lambda t: compute_slalom_pose(t / 8)), 60
    ).assert_accurate_or_invalid([59])


def test_stationary_robot_with_noisy_odometry_gives_no_depth():
    rng = np.random.default_rng(0)
    stationary = replace(DRIVE, trajectory=lambda _: compute_slalom_pose(0))
    run = PipelineHarness(
        stationary,
        40,
        odometry=lambda _: compute_slalom_pose(0) @ from_xyz_rpy(rng.normal(0, 0.002, 6)),
    )
    run.assert_no_depth(range(40), StatusCode.NO_PARALLAX)


def test_initial_wheel_spin():
    stuck = replace(DRIVE, trajectory=lambda t: compute_slalom_pose(max(t - 2, 0)))
    PipelineHarness(stuck, 50, odometry=compute_slalom_pose).assert_accurate_or_invalid([49])


@pytest.mark.parametrize("grip", [0, 0.5, 0.7])
def test_landmarks_retain_scale_through_slip(grip):
    slipping = replace(
        DRIVE, trajectory=lambda t: compute_slalom_pose(t - np.clip(t - 2, 0, 2) * (1 - grip))
    )
    run = PipelineHarness(slipping, 60, odometry=compute_slalom_pose, marks_ground=False)
    run.assert_accurate_or_invalid([*range(10, 38), *range(46, 60)])
    assert get_odometry_states(run, range(30, 40)) == {"slip"}
    assert run.depth_results[35].metric_depth.source == "landmarks"
    assert run.depth_results[-1].metric_depth.source == "odometry"
    assert compute_position_error_m(run) < 0.15


def test_mild_slip_does_not_bias_the_scale():
    run = PipelineHarness(
        DRIVE, 80, odometry=lambda t: compute_slalom_pose(t + 0.3 * np.clip(t - 2, 0, 4))
    )
    run.assert_accurate_or_invalid([79])


def test_slip_state_survives_tracking_loss():
    def darken_image(time_s, rgb):
        return rgb // 40 if 3 <= time_s < 5.5 else rgb

    run = PipelineHarness(
        DRIVE,
        80,
        odometry=lambda t: compute_slalom_pose(t + max(t - 2, 0)),
        transform_image=darken_image,
        marks_ground=False,
    )
    run.assert_accurate_or_invalid([19])
    run.assert_no_depth(range(56, 80), StatusCode.ODOMETRY_INCONSISTENT)


def test_wheel_skid():
    run = PipelineHarness(
        DRIVE, 75, odometry=lambda t: compute_slalom_pose(t - 0.5 * np.clip(t - 2, 0, 3))
    )
    run.assert_accurate_or_invalid([74])


def test_odometry_reset_before_scale_does_not_move_the_robot():
    stationary = replace(DRIVE, trajectory=lambda _: compute_slalom_pose(0))
    run = PipelineHarness(
        stationary, 20, odometry=lambda t: compute_slalom_pose(10 if t < 1 else 0)
    )
    assert compute_position_error_m(run) < 0.01
    assert get_odometry_states(run, range(10, 20)) == {"jump or reset", "unchecked"}


def test_scale_recovers_from_initial_slip():
    slipping = replace(DRIVE, trajectory=lambda t: compute_slalom_pose(t - min(t, 1.5) / 2))
    errors = PipelineHarness(slipping, 70, odometry=compute_slalom_pose).compute_errors()
    assert errors.keys() >= set(range(55, 70))
    assert max(error for index, error in errors.items() if index > 25) < 0.12


def test_depth_recovers_from_an_odometry_jump_on_the_first_step():
    run = PipelineHarness(DRIVE, 30, odometry=lambda t: compute_slalom_pose(t + 0.3 * (t > 0)))
    run.assert_accurate_or_invalid(range(15, 30))


@pytest.mark.parametrize("update_hz", [4, 7])
def test_odometry_that_repeats_stale_poses_with_new_stamps_is_rejected(update_hz):
    run = PipelineHarness(
        DRIVE, 30, odometry=lambda t: compute_slalom_pose(t * update_hz // 1 / update_hz)
    )
    run.assert_no_depth(range(10), StatusCode.NO_PARALLAX, StatusCode.ODOMETRY_INCONSISTENT)
    run.assert_no_depth(range(10, 30), StatusCode.ODOMETRY_INCONSISTENT)


def test_frozen_odometry_is_bridged_while_landmarks_remain():
    run = PipelineHarness(
        DRIVE, 100, odometry=lambda t: compute_slalom_pose(min(t, 2)), marks_ground=False
    )
    run.assert_accurate_or_invalid(range(19, 30))
    assert "agrees with the camera" in run.depth_results[-1].metric_depth.reason
    assert get_odometry_states(run, [99]) == {"slip"}


def test_odometry_reset():
    run = PipelineHarness(
        DRIVE,
        45,
        odometry=lambda t: (
            compute_slalom_pose(t)
            if t < 2
            else invert_pose(compute_slalom_pose(2)) @ compute_slalom_pose(t)
        ),
    )
    run.assert_accurate_or_invalid(range(10, 45))
    assert get_odometry_states(run, [20]) == {"jump or reset"}
    assert get_odometry_states(run, [44]) == {"agrees"}
    assert compute_position_error_m(run) < 0.06


def test_depth_and_motion_continue_through_an_odometry_gap():
    run = PipelineHarness(
        DRIVE, 60, odometry=lambda t: None if 2 < t < 5 else compute_slalom_pose(t)
    )
    run.assert_accurate_or_invalid(range(10, 60))
    assert get_odometry_states(run, range(22, 49)) == {"gap"}
    assert get_odometry_states(run, [59]) == {"agrees"}
    assert len(run.motion_results) == 60
    assert [run.frame_indices[result.stamp_ns] for result in run.depth_results] == list(range(60))
    sigma_m = np.trace(run.motion_results[-1].pose_covariance[:3, :3]) ** 0.5
    assert compute_position_error_m(run) < sigma_m < 0.3


@pytest.mark.parametrize("late_s", [0, 0.05, -0.05, 0.2])
def test_time_offset_is_estimated(late_s):
    def compute_pose(time_s):
        return compute_slalom_pose(time_s + 0.25 * np.sin(2.5 * time_s))

    run = PipelineHarness(
        replace(DRIVE, trajectory=compute_pose), 70, odometry=lambda t: compute_pose(t - late_s)
    )
    run.assert_accurate_or_invalid(range(60, 66), limit=0.16 if abs(late_s) < 0.1 else 0.35)
    assert run.depth_results[-1].frame.calibration.time_offset_s == pytest.approx(late_s, abs=0.012)


def test_time_offset_is_unobservable_at_constant_velocity():
    straight = replace(DRIVE, trajectory=lambda t: from_xyz_rpy([1 + 0.6 * t, 0, 0, 0, 0, 0]))
    run = PipelineHarness(straight, 40, odometry=lambda t: straight.trajectory(t - 0.05))
    run.assert_accurate_or_invalid([39])
    assert run.depth_results[-1].frame.calibration.time_offset_sigma_s > 0.04


def test_acceleration_with_a_time_offset():
    def compute_pose(time_s):
        return compute_slalom_pose(0.4 * max(time_s - 0.2, 0) ** 2)

    run = PipelineHarness(
        replace(DRIVE, trajectory=compute_pose), 25, odometry=lambda t: compute_pose(t + 0.05)
    )
    run.assert_accurate_or_invalid([24], limit=0.16)


def test_mount_setting_overrides_tf():
    PipelineHarness(
        DRIVE, 20, reported_extrinsics=np.eye(4), mount="0.2 0 0.6 0 0.1 0"
    ).assert_accurate_or_invalid([19])


@pytest.mark.parametrize(
    "mount",
    [from_xyz_rpy([0, 0, 0, 0, 0, yaw]) @ BODY_FROM_OPTICAL for yaw in (0.6, 1.57, 3.14)]
    + [np.diag([1.0, -1, -1, 1])],
)
def test_wrong_extrinsics_give_no_depth(mount):
    run = PipelineHarness(DRIVE, 30, reported_extrinsics=mount)
    assert not run.compute_errors()
    assert "mount" in run.depth_results[-1].metric_depth.reason


def test_approximate_extrinsics_are_tolerated():
    mount = from_xyz_rpy([0.23, 0.02, 0.55, 0.03, 0.2, 0.06]) @ BODY_FROM_OPTICAL
    PipelineHarness(DRIVE, 30, reported_extrinsics=mount).assert_accurate_or_invalid(range(15, 30))


def test_rotation_gives_scale_to_an_off_center_camera():
    mount = from_xyz_rpy([1.2, 0, 0.6, 0, 0.1, 0]) @ BODY_FROM_OPTICAL
    turning = replace(
        DRIVE, base_from_camera=mount, trajectory=lambda t: from_xyz_rpy([6, 0, 0, 0, 0, 0.3 * t])
    )
    PipelineHarness(turning, 16).assert_accurate_or_invalid([15])


def create_scaled_odometry(factor):
    def compute_pose(time_s):
        pose = compute_slalom_pose(time_s)
        pose[:3, 3] *= factor
        return pose

    return compute_pose


def raise_base(height_m):
    """Return the extrinsics for a base frame `height_m` above the ground."""
    return from_xyz_rpy([0, 0, -height_m, 0, 0, 0]) @ DRIVE.base_from_camera


def get_calibration(run):
    return run.depth_results[-1].frame.calibration


def test_height_in_tf_corrects_wheels_that_read_long():
    run = PipelineHarness(DRIVE, 25, odometry=create_scaled_odometry(1.1))
    assert run.compute_depth_ratio(24, np.s_[:]) == pytest.approx(1, abs=0.035)
    factor = get_calibration(run).wheel_factor
    assert factor.sigma < 0.04
    assert factor.meters_per_unit == pytest.approx(1.1, abs=2 * factor.sigma)
    assert run.motion_results[-1].twist[0] == pytest.approx(0.6, rel=0.05)


def test_height_is_learned_if_the_base_is_above_the_ground():
    run = PipelineHarness(DRIVE, 25, reported_extrinsics=raise_base(0.25))
    run.assert_accurate_or_invalid([24], limit=0.2)
    assert run.compute_depth_ratio(24, np.s_[:]) == pytest.approx(1, abs=0.03)
    assert get_calibration(run).camera_height.meters_per_unit == pytest.approx(0.6, abs=0.03)
    assert get_calibration(run).wheel_factor.sigma == np.inf


def test_base_footprint_gives_the_height_of_a_raised_base():
    footprint = Transform(None, "base_footprint", "base_link", from_xyz_rpy([0, 0, 0.25, 0, 0, 0]))
    run = PipelineHarness(
        DRIVE,
        25,
        odometry=create_scaled_odometry(1.1),
        reported_extrinsics=raise_base(0.25),
        extra_events=lambda _: [footprint],
    )
    assert run.compute_depth_ratio(24, np.s_[:]) == pytest.approx(1, abs=0.035)


def test_learned_height_exposes_slip_that_grows_slowly():
    run = PipelineHarness(DRIVE, 60, odometry=lambda t: compute_slalom_pose(t + 0.04 * t**2))
    run.assert_accurate_or_invalid(range(10, 60))
    assert run.compute_depth_ratio(59, np.s_[:]) == pytest.approx(1, abs=0.05)


def test_learned_height_replaces_frozen_odometry():
    run = PipelineHarness(DRIVE, 60, odometry=lambda t: compute_slalom_pose(min(t, 2)))
    run.assert_accurate_or_invalid(range(10, 60))
    assert run.depth_results[-1].metric_depth.source == "floor"


def test_climbing_camera_has_no_height():
    def compute_pose(time_s):
        return from_xyz_rpy([1 + 0.6 * time_s, 0, 0.25 * time_s, 0, 0, 0])

    run = PipelineHarness(replace(DRIVE, trajectory=compute_pose), 14)
    run.assert_accurate_or_invalid(range(6, 14), limit=0.06)
    assert get_calibration(run).camera_height.sigma == np.inf
