"""Decodes the published messages with ROS's own libraries, if they are installed."""

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rclpy.serialization import deserialize_message, serialize_message

from dinodepth_ros.depth.postprocessing import build_point_cloud
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.ros.node.messages import create_ros_message

BUILDER = MessageBuilder(create_ros_message)
HEADER = BUILDER.build_header(1, "camera")
RGB = np.dstack(np.broadcast_arrays(200, 100, np.arange(33) + np.zeros((20, 1)))).astype(np.uint8)
DEPTH_M = np.linspace(1, 9, 20 * 33, dtype=np.float32).reshape(20, 33)
DEPTH_M[0, :3] = np.nan, np.inf, -np.inf


def round_trip_message(message):
    return deserialize_message(serialize_message(message), type(message))


@pytest.fixture
def bridge():
    return pytest.importorskip("cv_bridge").CvBridge()


def test_sensor_msgs_py_reads_the_clouds():
    reader = pytest.importorskip("sensor_msgs_py.point_cloud2")
    points = build_point_cloud(DEPTH_M, RGB, CameraModel((33, 20), (30, 30), (16, 10)))
    actual = reader.read_points(
        round_trip_message(BUILDER.build_point_cloud(HEADER, points)), skip_nans=True
    )
    rows, columns = np.nonzero(np.isfinite(DEPTH_M))
    assert np.array_equal(actual["z"], DEPTH_M[rows, columns])
    assert np.allclose(actual["x"], actual["z"] * (columns - 16) / 30)
    assert np.allclose(actual["y"], actual["z"] * (rows - 10) / 30)
    assert np.array_equal(actual["rgb"].view(np.uint32), 200 << 16 | 100 << 8 | columns)
    assert (
        len(reader.read_points(round_trip_message(BUILDER.build_point_cloud(HEADER, points[:0]))))
        == 0
    )


def test_cv_bridge_reads_depth_in_both_encodings(bridge):
    depth_m, depth_mm = (
        bridge.imgmsg_to_cv2(
            round_trip_message(BUILDER.build_depth_image(HEADER, DEPTH_M, encoding))
        )
        for encoding in ("32FC1", "16UC1")
    )
    np.testing.assert_array_equal(depth_m, DEPTH_M)
    assert depth_mm.dtype == np.uint16
    assert np.abs(depth_mm - 1000 * np.nan_to_num(DEPTH_M, posinf=0, neginf=0)).max() < 0.51


def test_cv_bridge_reads_color_and_flow(bridge):
    bgr = bridge.imgmsg_to_cv2(round_trip_message(BUILDER.build_image(HEADER, RGB, "rgb8")), "bgr8")
    assert np.array_equal(bgr, RGB[..., ::-1])
    decompressed = bridge.compressed_imgmsg_to_cv2(
        round_trip_message(BUILDER.build_jpeg_image(HEADER, RGB)), "rgb8"
    )
    assert np.abs(decompressed - RGB.astype(int)).max() < 8
    for channels in (2, 3):
        flow = RGB[..., :channels].astype(np.float32)
        actual = bridge.imgmsg_to_cv2(
            round_trip_message(BUILDER.build_image(HEADER, flow, f"32FC{channels}"))
        )
        assert np.array_equal(actual, flow)
