"""Each injected fault produces only its own advice, and the suggested setting corrects it."""

import re

import numpy as np
import pytest
from support.bridge_harness import CAMERA_INFO_TOPIC, IMAGE_TOPIC, MESSAGE_BUILDER
from support.report_bags import (
    DRIVE,
    compute_oscillating_pose,
    create_drive_messages,
    create_messages_without,
    write_drive_bag,
)

from dinodepth_ros.core.status import StatusCode
from dinodepth_ros.datasets.simulation.drive import START_NS
from dinodepth_ros.geometry.se3 import from_xyz_rpy, make_pose
from dinodepth_ros.tools.report.advice import DEFAULT_FIX, get_suggested_fix
from dinodepth_ros.tools.report.generator import collect_report_data


def get_only_advice(report):
    (advice,) = report["advice"]
    return advice


def parse_number(pattern, text):
    """`#` in `pattern` matches the number."""
    return float(re.search(pattern.replace("#", r"([-+]?[\d.]+)"), text)[1])


def create_rotated_messages(frame_count, **degrees):
    angles = np.radians([degrees.get(name, 0) for name in ("roll", "pitch", "yaw")])
    rotation = (from_xyz_rpy([0, 0, 0, *angles]) @ DRIVE.base_from_camera)[:3, :3]
    base_from_camera = make_pose(rotation, DRIVE.base_from_camera[:3, 3])
    return create_drive_messages(frame_count, base_from_camera=base_from_camera)


def test_good_bag_has_no_advice(good_report):
    assert good_report["advice"] == good_report["warnings"] == []
    assert good_report["metric_frames"] > 40


@pytest.mark.parametrize(("axis", "degrees"), [("roll", 8), ("pitch", 5), ("yaw", -6)])
def test_extrinsic_rotation_error_is_estimated(create_report, axis, degrees):
    advice = get_only_advice(create_report(create_rotated_messages(30, **{axis: degrees})))
    assert "mount" in advice["title"]
    correction_deg = parse_number(rf"by #° \S+ rad\) of {axis},", advice["remedy"])
    assert correction_deg == pytest.approx(-degrees, abs=1)


def test_focal_length_error_is_estimated(create_report):
    advice = get_only_advice(create_report(create_drive_messages(30, focal_scale=1.2)))
    assert parse_number("about # times", advice["remedy"]) == pytest.approx(1 / 1.2, abs=0.03)


def test_wheel_factor_is_estimated(create_report):
    def compute_pose(time_s):
        pose = compute_oscillating_pose(time_s)
        pose[:3, 3] *= 1.14
        return pose

    report = create_report(create_drive_messages(odometry=compute_pose))
    advice = get_only_advice(report)
    assert parse_number("radius by #\\. ", advice["remedy"]) == pytest.approx(1.14, abs=0.08)
    calibration = report["cameras"][0]["online_calibration"]
    assert calibration["camera_height_m"] == pytest.approx(0.6, abs=0.02)


def test_time_offset_is_estimated(tmp_path):
    messages = create_drive_messages(odometry=lambda t: compute_oscillating_pose(t - 0.06))
    bag = write_drive_bag(tmp_path / "in", messages)
    advice = get_only_advice(collect_report_data(bag, {}))
    offset_s = parse_number(r"time_offset=#\.", advice["remedy"])
    assert offset_s == pytest.approx(0.06, abs=0.015)
    corrected = collect_report_data(bag, {"time_offset": offset_s})
    assert corrected["advice"] == []
    assert corrected["cameras"][0]["ground_truth"]["scored_frames"] >= 8


def test_clock_mismatch_is_estimated(tmp_path):
    bag = write_drive_bag(tmp_path / "in", create_drive_messages(20), odometry_offset_s=-1000)
    advice = get_only_advice(collect_report_data(bag, {}))
    offset_s = parse_number("time_offset=#,", advice["remedy"])
    assert offset_s == pytest.approx(-1000, abs=0.04)
    assert collect_report_data(bag, {"time_offset": offset_s})["metric_frames"] > 12


def create_undecodable_messages(bad_image_count):
    messages = create_drive_messages(20)
    for image in [m for topic, m in messages if topic == IMAGE_TOPIC][-bad_image_count:]:
        image.encoding = "h264"
    return messages


def create_frozen_messages():
    rgb, _ = DRIVE.render_frame(0)
    return create_drive_messages(20, transform_image=lambda _: rgb)


def generate_noise(rgb):
    return np.random.default_rng(rgb.sum()).integers(0, 256, rgb.shape, np.uint8)


def compute_scaled_pose(time_s):
    pose = compute_oscillating_pose(time_s)
    return make_pose(pose[:3, :3], 1.3 * pose[:3, 3])


def compute_slipping_pose(time_s):
    slip_m = -0.5 * np.clip(time_s - 2, 0, 0.8)
    return compute_oscillating_pose(time_s) @ from_xyz_rpy([slip_m, 0, 0, 0, 0, 0])


def compute_jumping_pose(time_s):
    return from_xyz_rpy([9.0 * (time_s > 1.45), 0, 0, 0, 0, 0]) @ compute_oscillating_pose(time_s)


FAULTS = {
    "no usable calibration": lambda: create_messages_without(CAMERA_INFO_TOPIC, 4),
    "TF lacks": lambda: create_drive_messages(4, base_from_camera=None),
    "no source of metric scale": lambda: create_messages_without("/odom", 4),
    "No image could be used": lambda: create_undecodable_messages(20),
    "Some messages could not be used": lambda: create_undecodable_messages(1),
    "disagree about the motion": lambda: create_rotated_messages(20, yaw=90),
    "did not travel enough": lambda: create_drive_messages(2),
    "is dark": lambda: create_drive_messages(4, transform_image=lambda rgb: rgb // 60),
    "no texture": lambda: create_drive_messages(4, transform_image=lambda rgb: 128 + rgb % 2),
    "is frozen": create_frozen_messages,
    "cannot be tracked": lambda: create_drive_messages(6, transform_image=generate_noise),
    "odometry is inactive": lambda: create_drive_messages(
        odometry=lambda t: compute_oscillating_pose(t) if t < 0.1 else None
    ),
    "seem to slip": lambda: create_drive_messages(32, odometry=compute_slipping_pose),
    "odometry jumps": lambda: create_drive_messages(20, odometry=compute_jumping_pose),
    "has gaps": lambda: create_drive_messages(
        32, odometry=lambda t: None if 1.2 < t < 2.5 else compute_oscillating_pose(t)
    ),
    "too far": lambda: create_drive_messages(20, odometry=compute_scaled_pose),
}


@pytest.mark.parametrize("title", FAULTS)
def test_fault_produces_only_its_advice(create_report, title):
    assert title in get_only_advice(create_report(FAULTS[title]()))["title"]


def test_wrong_camera_height_conflicts_with_odometry(create_report):
    report = create_report(create_drive_messages(20), camera_height=1.3)
    assert report["advice"][0]["title"] == "Two scale sources disagree"


def test_ground_plane_inconsistent_with_extrinsics(create_report):
    messages = create_rotated_messages(3, pitch=30)
    report = create_report(messages, camera_height=0.6, odom_topic="none")
    assert "floor is not found" in get_only_advice(report)["title"]


def test_range_sensor_without_returns(create_report):
    header, ranges_m = MESSAGE_BUILDER.build_header(START_NS, "base_link"), np.full(3, np.inf, "f4")
    scan = MESSAGE_BUILDER.build_laser_scan(header, np.arange(3.0), ranges_m, (0.1, 30))
    messages = [("/scan", scan), *create_drive_messages(3)]
    report = create_report(messages, range_topic="/scan", odom_topic="none")
    assert "range sensor" in get_only_advice(report)["title"]


def test_every_status_code_that_a_recording_can_cause_has_advice():
    codes = {code.name for code in StatusCode if get_suggested_fix(code) is DEFAULT_FIX}
    inference_codes = {"NETWORK_LOADING", "NETWORK_STALLED", "INVALID_NETWORK_OUTPUT"}
    assert codes == {"OK", "NO_IMAGES", "NO_GROUND_PLANE", "SCAN_UNKNOWN"} | inference_codes
