import copy
import json
import re
import runpy
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.bridge_harness import CAMERA_INFO_TOPIC, IMAGE_TOPIC, MESSAGE_BUILDER, set_stamp
from support.report_bags import (
    DRIVE,
    GROUND_TRUTH_TOPIC,
    create_drive_messages,
    create_messages_without,
    write_drive_bag,
)

from dinodepth_ros.datasets.bags.writer import BagWriter
from dinodepth_ros.ros.decoding.poses import decode_odometry
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.tools.cli.main import main
from dinodepth_ros.tools.report import thumbnails, time_series
from dinodepth_ros.tools.report.generator import collect_report_data


def read_page_content(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page.read_text())[1])


def test_metrics_match_the_reference_scorer(data, good_report, good_bag, tmp_path):
    output = tmp_path / "out"
    assert main(["run", str(good_bag), str(output)]) == 0
    score = SimpleNamespace(**runpy.run_path(data.parent / "score.py"))
    expected = score.depth_figures(good_bag, output, "camera", "/dinodepth/depth/image_rect")
    expected |= score.motion_figures(good_bag, output, "/dinodepth/visual_odom")
    actual = good_report["cameras"][0]["ground_truth"]["metrics"] | good_report["trajectory"]
    names = "abs_rel delta1 near_too_far scale_error coverage translation_error rotation_deg_per_s"
    for name in names.split():
        assert actual[name] == pytest.approx(expected[name], rel=0.001), name


def test_trajectory_is_equal_with_odometry_from_tf(good_report, create_report):
    def to_tf_message(message):
        pose = decode_odometry(message, 0).world_from_child
        return "/tf", MESSAGE_BUILDER.build_transform(message.header, "base_link", pose)

    messages = [
        to_tf_message(m) if topic == "/odom" else (topic, m)
        for topic, m in create_drive_messages(15)
    ]
    trajectory = create_report(messages)["trajectory"]
    assert trajectory["odometry_m"][14] == pytest.approx(
        good_report["trajectory"]["odometry_m"][14], abs=1e-6
    )
    assert trajectory["odometry_m"][14] == pytest.approx(trajectory["visual_m"][14], abs=0.03)
    assert trajectory["odometry_m"][14][0] == pytest.approx(1.2, abs=0.05)


def test_long_bag_is_decimated_but_fully_counted(create_report, monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_THUMBNAIL_COUNT", 4)
    monkeypatch.setattr(time_series, "MAX_SAMPLES", 8)
    content = create_report(create_drive_messages(20))
    (camera,) = content["cameras"]
    assert content["frames"] == 20
    assert [thumbnail["time_s"] for thumbnail in camera["thumbnails"]] == [0, 0.8, 1.6]
    assert camera["series"]["time_s"] == content["trajectory"]["time_s"]
    assert camera["series"]["time_s"] == [0, 0.4, 0.8, 1.2, 1.6, 1.9]


def add_rear_camera(messages, transform_image=lambda image: image):
    """Return the messages and settings of a rig, whose /camera comes after a /rear/camera."""
    rig_messages = []
    for topic, message in messages:
        if topic in (CAMERA_INFO_TOPIC, IMAGE_TOPIC):
            rig_messages.append((f"/rear{topic}", message))
        rig_messages.append((topic, transform_image(message) if topic == IMAGE_TOPIC else message))
    return rig_messages, {"image_topics": [f"/rear{IMAGE_TOPIC}", IMAGE_TOPIC]}


def test_rig_cameras_share_the_thumbnail_limit(create_report, monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_THUMBNAIL_COUNT", 4)
    messages, overrides = add_rear_camera(create_drive_messages(4))
    cameras = create_report(messages, **overrides)["cameras"]
    assert [len(camera["thumbnails"]) for camera in cameras] == [2, 2]


def test_diagnostics_are_separate_if_one_camera_name_is_a_suffix(create_report):
    messages, overrides = add_rear_camera(
        create_drive_messages(4), lambda image: replace(image, data=image.data // 60)
    )
    content = create_report(messages, **overrides)
    assert [a["topic"] for a in content["advice"] if "is dark" in a["title"]] == [IMAGE_TOPIC]


def test_undecodable_images_of_second_camera_produce_advice(create_report):
    messages, overrides = add_rear_camera(
        create_drive_messages(4), lambda image: replace(image, encoding="h264")
    )
    content = create_report(messages, **overrides)
    assert [a["topic"] for a in content["advice"] if "h264" in a["evidence"]] == [IMAGE_TOPIC]


def test_extrinsics_use_the_base_frame_setting(create_report):
    messages = create_drive_messages(2)
    messages[0][1].transforms[0].header.frame_id = "chassis"
    overrides = {"base_frame": "chassis", "odom_topic": "none", "camera_height": 0.6}
    first, _ = create_report(messages, **overrides)["cameras"][0]["thumbnails"]
    assert first["base_from_camera"] == pytest.approx(DRIVE.base_from_camera)


def test_time_is_monotonic_across_a_clock_reset(tmp_path):
    repeated = [copy.deepcopy(pair) for pair in create_drive_messages(5)[1:]]
    for _, message in repeated:
        set_stamp(message, get_message_stamp_ns(message) - 10**12)
    with BagWriter(tmp_path / "in") as writer:
        for index, (topic, message) in enumerate([*create_drive_messages(5), *repeated]):
            writer.now_ns = index * 10**7
            writer.publish(topic, message)
    times_s = collect_report_data(tmp_path / "in", {})["cameras"][0]["series"]["time_s"]
    assert times_s == sorted(times_s)
    assert (len(times_s), times_s[-1]) == (10, 0.8)


def test_corrupt_ground_truth_logs_one_warning(create_report):
    messages = create_drive_messages(11)
    for topic, message in messages:
        if topic == GROUND_TRUTH_TOPIC:
            message.data = message.data[:5]
    content = create_report(messages)
    assert content["cameras"][0]["ground_truth"]["scored_frames"] == 0
    assert [GROUND_TRUTH_TOPIC in warning for warning in content["warnings"]] == [True]


def test_command_accepts_the_options_of_run(tmp_path, capsys):
    bag, page = write_drive_bag(tmp_path / "in", create_drive_messages(3)), tmp_path / "out.html"
    options = ["--image", IMAGE_TOPIC, "--odom", "none", "--set", "camera_height=0.6"]
    assert main(["report", str(bag), str(page), *options]) == 0
    assert "3 frames, 3 with metric depth" in capsys.readouterr().out
    assert read_page_content(page)["cameras"][0]["series"]["source"] == ["floor"] * 3


def test_overwrite_replaces_only_a_report(tmp_path, capsys):
    bag = write_drive_bag(tmp_path / "in", create_messages_without(CAMERA_INFO_TOPIC, 2))
    page, other = tmp_path / "out.html", tmp_path / "notes.html"
    other.write_text("mine")

    def run_report(target, *options):
        return main(["report", str(bag), str(target), *options])

    assert run_report(page, "--image", "/absent") == 1
    assert sorted(tmp_path.iterdir()) == [bag, other]
    assert run_report(page) == 0
    assert "no usable calibration" in capsys.readouterr().out
    assert (
        run_report(page) == run_report(other, "--overwrite") == run_report(bag, "--overwrite") == 1
    )
    assert other.read_text() == "mine"
    assert run_report(page, "--overwrite", "--set", "max_range=9") == 0
    assert read_page_content(page)["settings"]["max_range"] == 9


def test_warnings_omit_the_bag_directory(tmp_path):
    bag = write_drive_bag(tmp_path / "in", create_messages_without("/odom", 2))
    (warning,) = collect_report_data(bag, {})["warnings"]
    assert warning.startswith("in has no odometry")
