"""Runs the recorder node in a subprocess, over DDS on loopback."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

import rclpy
from rclpy.qos import qos_profile_sensor_data

from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.recorded_settings import read_recorded_settings
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.ros.node.messages import LATCHED_QOS, create_ros_message
from dinodepth_ros.tools.node_harness import NodeHarness

pytestmark = pytest.mark.live
PROGRAM = [str(Path(__file__).parents[2] / "scripts" / "record_node")]
BUILDER = MessageBuilder(create_ros_message)
NOISE_IMAGE = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)


def read_metadata_text(directory):
    return "".join(file.read_text() for file in directory.glob("*/metadata.yaml"))


def test_records_any_qos_and_exits_cleanly_on_sigint(tmp_path):
    header, zeros = BUILDER.build_header(10**9, "front"), np.zeros((6, 6))
    depth_m = NOISE_IMAGE[..., 0] / np.float32(7)
    streams = {
        "/front/image": BUILDER.build_image(header, NOISE_IMAGE, "rgb8"),
        "/wheels": BUILDER.build_odometry(header, "base_link", np.eye(4), zeros[0], (zeros, zeros)),
        "/scan": BUILDER.build_laser_scan(header, np.arange(3), np.ones(3, "f4"), (0, 9)),
        "/tof/depth": BUILDER.build_image(header, depth_m, "32FC1"),
        "/tof/camera_info": BUILDER.build_camera_info(
            header, CameraModel((160, 120), (50, 50), (80, 60))
        ),
        "/tf": BUILDER.build_transform(BUILDER.build_header(10**9, "odom"), "base_link", np.eye(4)),
    }
    latched = {
        "/front/camera_info": BUILDER.build_camera_info(
            header, CameraModel((160, 120), (99, 99), (80, 60))
        ),
        "/tf_static": BUILDER.build_transform(
            BUILDER.build_header(10**9, "base_link"), "front", np.eye(4)
        ),
    }
    directory, log_path = tmp_path / "drives", tmp_path / "log"
    values = f"record:={directory}", "image_topics:=[front/image]", "range_topic:=scan"
    arguments = [
        argument for value in (*values, "record_topics:=[/tof/depth]") for argument in ("-p", value)
    ]
    arguments += ["-r", "/odom:=/wheels"]
    with log_path.open("w") as file, closing(NodeHarness({}, arguments, file, PROGRAM)) as harness:
        for topic, message in latched.items():
            harness.advertise_topic(topic, message, LATCHED_QOS)
            harness.publish(topic, message)
        harness.advertise_topic("/scan", streams["/scan"], qos_profile_sensor_data)
        depth_node = rclpy.create_node("dinodepth", context=harness.node.context)
        depth_node.declare_parameter("camera_height", 0.0)
        for _ in range(600):
            for topic, message in streams.items():
                harness.publish(topic, message)
            depth_node.set_parameters([rclpy.Parameter("camera_height", value=0.4)])
            harness.spin(0.1)
            has_all_topics = all(
                topic in read_metadata_text(directory) for topic in streams | latched
            )
            if has_all_topics and read_recorded_settings(directory)["camera_height"]:
                break
        for time_s in range(2, 12):
            header.stamp.sec = time_s
            harness.publish("/front/image", streams["/front/image"])
            harness.spin(0.03)
        harness.spin(1)
        depth_node.destroy_node()
    assert harness.process.returncode == 0
    assert "Traceback" not in log_path.read_text()
    assert f"images to {directory / 'recording_001'}" in log_path.read_text()
    values = read_recorded_settings(directory)
    assert (values["odom_topic"], values["range_topic"]) == ("/wheels", "/scan")
    assert values["camera_height"] == 0.4
    with BagReader(directory) as bag:
        assert bag.topic_types["/scan"] == "sensor_msgs/msg/LaserScan"
        assert [bag.get_message_count(topic) for topic in latched] == [1, 1]
        stamps_s = [
            message.header.stamp.sec for _, message in bag.read_messages(values["image_topics"])
        ]
        assert stamps_s[-10:] == list(range(2, 12))
        assert np.array_equal(decode_depth(next(bag.read_messages(["/tof/depth"]))[1]), depth_m)


def test_exceeded_quota_logs_warning_and_finalizes_recording(tmp_path, caplog):
    topic, log_path = "/camera/image_raw/compressed", tmp_path / "log"
    image = BUILDER.build_jpeg_image(BUILDER.build_header(10**9, "front"), NOISE_IMAGE)
    values = f"record:={tmp_path}", f"image_topics:=[{topic}]", "record_max_gb:=0.00105"
    arguments = [argument for value in values for argument in ("-p", value)]
    with log_path.open("w") as file, closing(NodeHarness({}, arguments, file, PROGRAM)) as harness:
        for _ in range(1200):
            harness.publish(topic, image)
            time.sleep(0.05)
            if harness.process.poll() is not None:
                break
    assert harness.process.returncode == 0
    assert "have reached record_max_gb" in log_path.read_text()
    assert "odom_topic" not in read_recorded_settings(tmp_path)
    with BagReader(tmp_path) as bag:
        assert {bytes(message.data) for _, message in bag.read_messages([topic])} == {
            bytes(image.data)
        }
    assert not caplog.text
