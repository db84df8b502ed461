"""Depth is accurate or invalid under camera faults, and with moving objects."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.memoization import render_cached_frame
from support.pipeline_harness import SMALL_SIZE_PX, PipelineHarness, create_box

from dinodepth_ros.core.status import StatusCode
from dinodepth_ros.datasets.simulation.drive import SimulatedDrive, compute_slalom_pose
from dinodepth_ros.geometry.se3 import from_xyz_rpy, invert_pose, to_vector
from dinodepth_ros.odometry.parameters import POSE_INIT

DRIVE = SimulatedDrive(seed=1, size_px=SMALL_SIZE_PX)


def compute_straight_pose(time_s):
    return from_xyz_rpy([1 + 0.6 * time_s, 0, 0, 0, 0, 0])


def simulate_usb_camera(drive):
    """A 30 ms rolling shutter, 15 ms of blur, and exposure that steps."""
    camera_model = drive.camera_model
    rays = camera_model.unproject_pixels(camera_model.get_pixel_coordinates())
    row_s = 0.03 * (camera_model.get_pixel_coordinates()[:, 1:] / camera_model.size_px[1] - 0.5)

    def corrupt_image(time_s, rgb):
        before, after = (
            drive.trajectory(time_s + d) @ drive.base_from_camera for d in (-0.01, 0.01)
        )
        rate = to_vector(invert_pose(before) @ after) / 0.02
        flow = np.cross(rate[3:], rays) + rate[:3] * rays[:, 2:] / render_cached_frame(
            drive, time_s
        )[1].reshape(-1, 1)
        total = np.zeros(rgb.shape, np.float32)
        for delay_s in (-0.005, 0, 0.005):
            pixels = camera_model.project_points(rays + flow * (row_s + delay_s))[0].astype(
                np.float32
            )
            total += cv2.remap(
                rgb,
                pixels.reshape(*rgb.shape[:2], 2),
                None,
                cv2.INTER_LINEAR,
                None,
                cv2.BORDER_REFLECT,
            )
        return cv2.convertScaleAbs(total, alpha=(1, 0.65, 1.3)[int(time_s / 0.7) % 3] / 3)

    return corrupt_image


@pytest.mark.parametrize("use_network", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rolling_shutter_and_blur_in_fast_turns(network, use_network):
    def compute_pose(time_s):
        times_s = np.linspace(0, time_s, 100)
        yaw = 0.5 * np.sin(2 * np.maximum(times_s - 1.5, 0))
        x_m, y_m = 0.6 * time_s * np.mean([np.cos(yaw), np.sin(yaw)], axis=1)
        return from_xyz_rpy([1 + x_m, y_m, 0, 0, 0, yaw[-1]])

    drive = replace(DRIVE, trajectory=compute_pose)
    run = PipelineHarness(
        drive,
        60,
        transform_image=simulate_usb_camera(drive),
        jitter_s=0.008,
        network=network if use_network else None,
    )
    run.assert_accurate_or_invalid(range(10, 30), limit=0.2 if use_network else 0.12)
    assert len(run.compute_errors()) >= 48
    assert run.depth_results[-1].frame.calibration.readout_s == pytest.approx(0.03, abs=0.012)


def test_pure_rotation_with_rolling_shutter_gives_no_depth():
    drive = replace(
        DRIVE, trajectory=lambda t: compute_slalom_pose(2) @ from_xyz_rpy([0, 0, 0, 0, 0, t])
    )
    run = PipelineHarness(drive, 40, transform_image=simulate_usb_camera(drive), jitter_s=0.008)
    run.assert_no_depth(range(40), StatusCode.NO_PARALLAX, StatusCode.TRACKING_LOST)


def test_covered_lens_gives_no_depth_and_recovers():
    run = PipelineHarness(
        DRIVE,
        45,
        transform_image=lambda t, rgb: rgb // 60 if 2 <= t < 2.5 else rgb,
        camera_height=0.6,
    )
    run.assert_accurate_or_invalid([19, *range(27, 45)])
    run.assert_no_depth(range(20, 25), StatusCode.IMAGE_DARK)
    assert len(run.motion_results) == 45


def test_stationary_camera_relocalizes_after_occlusion():
    drive = replace(DRIVE, trajectory=lambda t: compute_slalom_pose(min(t, 2)))
    run = PipelineHarness(
        drive, 45, transform_image=lambda t, rgb: rgb // 60 if 2.5 <= t < 4 else rgb
    )
    run.assert_accurate_or_invalid(range(40, 45))
    run.assert_no_depth(range(25, 40), StatusCode.IMAGE_DARK)


def test_textureless_image_gives_no_depth():
    run = PipelineHarness(
        DRIVE, 25, transform_image=lambda t, rgb: rgb // 100 + 150 if t >= 2 else rgb
    )
    run.assert_no_depth(range(20, 25), StatusCode.NO_TEXTURE)


def test_sensor_noise_gives_no_depth():
    rng = np.random.default_rng(0)

    def add_noise(time_s, rgb):
        return rng.integers(0, 60, rgb.shape, dtype=np.uint8) if time_s >= 2 else rgb

    run = PipelineHarness(DRIVE, 35, transform_image=add_noise, camera_height=0.6)
    run.assert_accurate_or_invalid(range(20))
    run.assert_no_depth(range(20, 35), StatusCode.TRACKING_LOST)


@pytest.mark.parametrize(
    ("trajectory", "settings"),
    [
        (compute_slalom_pose, {}),
        (compute_slalom_pose, {"odom_topic": "none", "camera_height": 0.6}),
        (
            lambda t: (
                compute_slalom_pose(min(t, 2)) @ from_xyz_rpy([0, 0, 0, 0, 0, max(t - 2, 0) / 2])
            ),
            {},
        ),
    ],
)
def test_frozen_image_gives_no_depth(trajectory, settings):
    frozen = render_cached_frame(DRIVE, 2)[0]
    run = PipelineHarness(
        replace(DRIVE, trajectory=trajectory),
        30,
        transform_image=lambda t, rgb: frozen if t >= 2 else rgb,
        **settings,
    )
    run.assert_no_depth(range(21, 30), StatusCode.IMAGE_FROZEN)


@pytest.mark.parametrize(
    ("size_m", "speed", "since_s"),
    [
        ((1, 0.8, 1), 1, 0),
        ((1, 0.8, 1), 0.6, 0),
        ((1, 2, 1.6), 1, 0),
        ((1, 2, 1.6), 0.85, 0),
        ((1, 1.2, 1.6), 0.5, 0),
        ((1, 2.4, 2), 1, 1.5),
    ],
    ids=["van", "slower van", "truck", "slower truck", "half as fast", "truck that pulls away"],
)
def test_leading_vehicle_biases_neither_depth_nor_motion(size_m, speed, since_s):
    def create_vehicle(time_s):
        x_m = 3.7 + 0.6 * (since_s + speed * max(time_s - since_s, 0))
        return [create_box(from_xyz_rpy([x_m, 0, 0.1, 0, 0, 0]), size_m)]

    run = PipelineHarness(
        replace(DRIVE, trajectory=compute_straight_pose, dynamic_objects=create_vehicle), 40
    )
    run.assert_accurate_or_invalid(range(20, 40))
    for index in run.compute_errors():
        assert 0.8 < run.compute_depth_ratio(index, np.s_[90:130, 170:230]) < 1.12
    expected = invert_pose(compute_straight_pose(0)) @ compute_straight_pose(
        3
    )  # soon after, the slowest fills the image
    assert run.motion_results[30].world_from_base == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("speed", [0, 0.6])
def test_object_that_fills_the_view_gives_depth_only_if_it_is_static(speed):
    def create_vehicle(time_s):
        return [create_box(from_xyz_rpy([3 + 0.6 * speed * time_s, 0, 0, 0, 0, 0]), (1, 4, 2))]

    drive = replace(DRIVE, trajectory=compute_straight_pose, dynamic_objects=create_vehicle)
    run = PipelineHarness(drive, 7)
    if speed:
        run.assert_no_depth(range(7), StatusCode.NO_PARALLAX, StatusCode.MOVING_SCENE)
        run.assert_no_depth([6], StatusCode.MOVING_SCENE)
    else:
        run.assert_accurate_or_invalid([6])


def test_departing_truck_does_not_move_a_stationary_robot():
    def create_truck(time_s):
        ahead_m = 2 + 0.4 * max(time_s - 3, 0)
        return [
            create_box(
                compute_slalom_pose(2) @ from_xyz_rpy([ahead_m, 0, 0, 0, 0, 0]), (0.3, 1.8, 2.2)
            )
        ]

    run = PipelineHarness(
        replace(
            DRIVE, trajectory=lambda t: compute_slalom_pose(min(t, 2)), dynamic_objects=create_truck
        ),
        60,
    )
    run.assert_accurate_or_invalid(range(15, 60))
    assert run.motion_results[-1].world_from_base == pytest.approx(
        run.motion_results[25].world_from_base, abs=0.01
    )


def test_identical_images_at_rest_are_not_frozen():
    drive = replace(DRIVE, trajectory=lambda t: compute_slalom_pose(min(t, 2)))
    PipelineHarness(
        drive, 40, transform_image=lambda t, _: render_cached_frame(drive, t)[0]
    ).assert_accurate_or_invalid(range(10, 40))


def create_crossing_drive(seed, x_m, velocity):
    """A pedestrian who is `x_m` ahead of the robot at 2.6 s, over a plain floor."""

    def create_pedestrian(time_s):
        position_m = np.add((x_m, 0), np.multiply(velocity, time_s - 2.6))
        return [
            create_box(
                compute_slalom_pose(2.6) @ from_xyz_rpy([*position_m, 0, 0, 0, 0]), (0.3, 0.45, 1.6)
            )
        ]

    return replace(DRIVE, seed=seed, dynamic_objects=create_pedestrian)


@pytest.mark.parametrize("case", [(2, 1.5, (0, 1)), (0, 1.5, (0, -1)), (4, 1.2, (0.5, 0.8))])
def test_crossing_pedestrian_is_not_lateral_translation(case):
    PipelineHarness(create_crossing_drive(*case), 28).assert_accurate_or_invalid(range(6, 26))


def test_crossing_pedestrian_without_odometry():
    run = PipelineHarness(
        create_crossing_drive(2, 1.5, (0, 1)), 28, odom_topic="none", camera_height=0.6
    )
    run.assert_accurate_or_invalid(range(28))


def test_map_captured_by_a_pedestrian_gives_no_depth(monkeypatch):
    monkeypatch.setitem(vars(POSE_INIT), "same_heading_cosine", -2)  # disables the protection
    run = PipelineHarness(create_crossing_drive(2, 1.5, (0, 1)), 26, marks_ground=False)
    run.assert_accurate_or_invalid(range(6, 18))
    assert "odometry that agrees" in run.depth_results[-1].metric_depth.reason


def test_pedestrian_does_not_move_a_stationary_robot():
    def create_pedestrian(time_s):
        return [
            create_box(
                compute_slalom_pose(2) @ from_xyz_rpy([1.3, 3.4 - 0.8 * time_s, 0, 0, 0, 0]),
                (0.3, 0.5, 1.7),
            )
        ]

    run = PipelineHarness(
        replace(
            DRIVE,
            trajectory=lambda t: compute_slalom_pose(min(t, 2)),
            dynamic_objects=create_pedestrian,
        ),
        60,
    )
    run.assert_accurate_or_invalid(range(15, 60))
    assert run.motion_results[-1].world_from_base == pytest.approx(
        run.motion_results[21].world_from_base, abs=0.02
    )
