"""Scale without translation: from the map, the ground plane or a range sensor."""

from dataclasses import replace

import numpy as np
import pytest
from support.pipeline_harness import (
    SMALL_SIZE_PX,
    PipelineHarness,
    create_box,
    create_fake_prediction,
    create_range_sensor,
)

from dinodepth_ros.core.status import StatusCode
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, compute_slalom_pose
from dinodepth_ros.geometry.se3 import BODY_FROM_OPTICAL, from_xyz_rpy

DRIVE = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX)
STATIONARY = replace(DRIVE, trajectory=lambda _: compute_slalom_pose(0))


def compute_spin_pose(time_s):
    return compute_slalom_pose(min(time_s, 2)) @ from_xyz_rpy([0, 0, 0, 0, 0, max(time_s - 2, 0)])


def create_extrinsics(height_m, pitch):
    return from_xyz_rpy([0.2, 0, height_m, 0, pitch, 0]) @ BODY_FROM_OPTICAL


@pytest.mark.slow
def test_long_stop_with_an_entering_pedestrian(network):
    def create_pedestrian(time_s):
        lateral_m = np.clip(1.5 - (time_s - 59), 0, 1.5)
        return [
            create_box(
                compute_slalom_pose(2) @ from_xyz_rpy([1.6, lateral_m, 0, 0, 0, 0]),
                (0.3, 0.45, 1.6),
            )
        ]

    class DecimatingSession:
        """While nothing changes, one result serves ten frames."""

        calls = 0

        def run(self, inputs):
            self.calls += 1
            if not 25 < self.calls < 585 or self.calls % 10 == 0:
                self.outputs = network.run(inputs)
            return self.outputs

    drive = replace(
        DRIVE,
        trajectory=lambda t: compute_slalom_pose(min(t, 2)),
        dynamic_objects=create_pedestrian,
    )
    run = PipelineHarness(drive, 625, network=DecimatingSession())
    run.assert_accurate_or_invalid(range(15, 625), limit=0.2)
    errors = run.compute_errors()
    assert errors[580] == pytest.approx(errors[30], abs=0.02)
    for index in range(597, 625):  # from when it is well in the image
        pedestrian_mask = np.abs(run.true_depths_m[index * 10**8] - 1.25) < 0.1
        assert run.compute_depth_ratio(index, pedestrian_mask) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("use_network", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_map_retains_scale_at_the_start_of_a_spin(network, use_network):
    run = PipelineHarness(
        replace(DRIVE, trajectory=compute_spin_pose), 85, network=network if use_network else None
    )
    run.assert_accurate_or_invalid(range(15, 28), limit=0.25 if use_network else 0.12)


def test_ground_gives_scale_throughout_a_spin():
    PipelineHarness(
        replace(DRIVE, trajectory=compute_spin_pose), 60, camera_height=0.6
    ).assert_accurate_or_invalid(range(60), 0.15)


@pytest.mark.parametrize("odom_topic", ["/odom", "none"])
@pytest.mark.parametrize(("height_m", "pitch"), [(0.6, 0.1), (0.15, 0), (1.4, 0.45)])
def test_ground_gives_scale_from_the_first_frame(network, odom_topic, height_m, pitch):
    stationary = replace(STATIONARY, base_from_camera=create_extrinsics(height_m, pitch))
    run = PipelineHarness(
        stationary, 4, network=network, camera_height=height_m, odom_topic=odom_topic
    )
    run.assert_accurate_or_invalid(range(4), limit=0.22)
    assert {result.metric_depth.source for result in run.depth_results} == {"floor"}


@pytest.mark.parametrize("settings", [{}, {"camera_height": 0.15, "odom_topic": "none"}])
def test_low_camera(network, settings):
    run = PipelineHarness(
        replace(DRIVE, base_from_camera=create_extrinsics(0.15, 0)), 35, network=network, **settings
    )
    run.assert_accurate_or_invalid(range(10, 35), limit=0.2)
    assert run.motion_results[-1].twist[0] == pytest.approx(0.6, rel=0.15)


def test_translation_corrects_a_pitch_error():
    run = PipelineHarness(
        DRIVE,
        50,
        reported_extrinsics=create_extrinsics(0.6, 0.14),
        camera_height=0.6,
        odom_topic="none",
    )
    errors = run.compute_errors()
    assert errors[49] < 0.05 < errors[0]


@pytest.mark.parametrize("view", ["ceiling", "wall", "wall, looking down"])
def test_no_ground_in_view_gives_no_depth(network, view):
    wall = [
        create_box(compute_slalom_pose(0) @ from_xyz_rpy([0.6, 0, 0, 0, 0, 0]), (0.1, 3, 2))
    ] * (view != "ceiling")
    pitch = {"ceiling": -0.7, "wall": 0, "wall, looking down": 0.3}[view]
    drive = replace(
        STATIONARY, base_from_camera=create_extrinsics(0.6, pitch), dynamic_objects=lambda _: wall
    )
    run = PipelineHarness(drive, 2, network=network, camera_height=0.6)
    assert not run.compute_errors()
    assert "floor" in run.depth_results[-1].metric_depth.reason


def test_ground_inconsistent_with_extrinsics_gives_no_depth():
    run = PipelineHarness(
        STATIONARY, 2, reported_extrinsics=create_extrinsics(0.6, 0.7), camera_height=0.6
    )
    assert "pitch and roll" in run.depth_results[-1].metric_depth.reason


def test_misplaced_ground_is_corrected_to_camera_height(monkeypatch):
    def predict_misplaced_ground(*arguments):
        maps = create_fake_prediction(*arguments)
        maps["inverse_depth"] *= 1 - 0.25 * maps["floor"]
        return maps

    monkeypatch.setattr("support.pipeline_harness.create_fake_prediction", predict_misplaced_ground)
    run = PipelineHarness(DRIVE, 25, camera_height=0.6)
    assert run.depth_results[-1].metric_depth.source == "odometry"
    assert run.compute_depth_ratio(24, np.s_[-60:, 100:300]) == pytest.approx(1, abs=0.04)


def test_height_inconsistent_with_odometry_gives_no_depth():
    run = PipelineHarness(DRIVE, 25, camera_height=1.0)
    assert "the floor and the odometry to agree" in run.depth_results[-1].metric_depth.reason


@pytest.mark.parametrize("is_single_beam", [False, True])
def test_range_sensor_gives_scale_at_rest(is_single_beam):
    crate = create_box(compute_slalom_pose(0) @ from_xyz_rpy([1.5, 0, 0, 0, 0, 0]), (0.4, 0.4, 0.8))
    drive = replace(STATIONARY, dynamic_objects=lambda _: [crate])
    run = PipelineHarness(
        drive,
        3,
        extra_events=create_range_sensor(drive, is_single_beam=is_single_beam),
        range_topic="/scan",
    )
    run.assert_accurate_or_invalid(range(3), limit=0.08)
    assert run.depth_results[-1].metric_depth.source == "ranges"


def test_late_range_scans_during_a_spin():
    drive = replace(DRIVE, trajectory=compute_spin_pose)
    run = PipelineHarness(
        drive,
        50,
        extra_events=create_range_sensor(drive, age_s=0.15),
        range_topic="/scan",
        odom_topic="none",
    )
    run.assert_accurate_or_invalid([*range(28), 49])


def test_wrong_initial_scale_is_replaced():
    wrong, right = (
        create_range_sensor(STATIONARY, scale_factor=0.6),
        create_range_sensor(STATIONARY),
    )
    run = PipelineHarness(
        STATIONARY, 90, extra_events=lambda t: (wrong if t < 0.5 else right)(t), range_topic="/scan"
    )
    assert run.compute_errors()[89] < 0.08


def test_conflicting_sources_give_no_depth():
    run = PipelineHarness(
        STATIONARY,
        3,
        extra_events=create_range_sensor(STATIONARY, scale_factor=1.6),
        range_topic="/scan",
        camera_height=0.6,
    )
    run.assert_no_depth(range(3), StatusCode.SCALE_CONFLICT)


def test_stale_range_scans_give_no_depth():
    run = PipelineHarness(
        STATIONARY, 2, extra_events=create_range_sensor(STATIONARY, age_s=1), range_topic="/scan"
    )
    assert "readings on /scan" in run.depth_results[-1].metric_depth.reason


def test_range_sensor_detects_an_odometry_scale_error():
    run = PipelineHarness(
        DRIVE, 25, extra_events=create_range_sensor(DRIVE, scale_factor=0.6), range_topic="/scan"
    )
    assert "the odometry and the ranges to agree" in run.depth_results[-1].metric_depth.reason
