import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.sensors import MESSAGE_BUILDER, START_NS, create_cloud_message, create_header

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.ranges import MAX_POINTS, decode_lidar_sweep

DELAY_S = np.linspace(0, 0.1, 2 * MAX_POINTS)
START_S = START_NS / 1e9


def make_timed_cloud(name, dtype, times):
    records = np.ones(len(times), [*((axis, "<f4") for axis in "xyz"), (name, dtype)])
    records[name], records["x"][1] = times, np.nan
    message = MESSAGE_BUILDER.build_point_cloud(create_header(0, "lidar"), records)
    message.fields[3].datatype = {"<u4": 6, "<f4": 7, "<f8": 8}[dtype]
    return message


@pytest.mark.parametrize(
    ("name", "dtype", "times", "first_s"),
    [
        ("time", "<f4", DELAY_S, 0),
        ("time", "<f4", DELAY_S - 0.1, -0.1),
        ("time", "<f4", DELAY_S * 1e3, 0),
        ("t", "<u4", DELAY_S * 1e9, 0),
        ("offset_time", "<u4", DELAY_S * 1e6, 0),
        ("timestamp", "<f8", START_S + DELAY_S, 0),
        ("timestamp", "<f8", (START_S + DELAY_S) * 1e9, 0),
    ],
)
def test_sweep_retains_all_points_and_times(name, dtype, times, first_s):
    sweep = decode_lidar_sweep(make_timed_cloud(name, dtype, times), START_NS)
    assert len(sweep.points_m) == len(times) - 1
    np.testing.assert_allclose(sweep.delay_s, np.delete(DELAY_S, 1) + first_s, atol=1e-5)


def test_missing_times_are_zero_and_other_clock_is_rejected():
    assert not decode_lidar_sweep(create_cloud_message(0, np.ones((5, 3))), START_NS).delay_s.any()
    for offset_s in (5, 500, START_S + 37):
        with pytest.raises(BadMessageError, match="one clock"):
            decode_lidar_sweep(make_timed_cloud("timestamp", "<f8", offset_s + DELAY_S), START_NS)


def make_compressed_depth(name, codes, scale=0, offset=0):
    data = struct.pack("<iff", 0, scale, offset) + cv2.imencode(".png", codes)[1].tobytes()
    return SimpleNamespace(format=name, data=data)


def test_depth_encodings_decode_to_meters():
    depth_m = np.array([[0.5, 2.25, np.nan]], np.float32)
    depth_mm, header = np.array([[500, 2250, 0]], np.uint16), create_header(0, "")
    inverse = np.nan_to_num(10100 / depth_m - 1009).round().astype(np.uint16)
    for message in (
        MESSAGE_BUILDER.build_image(header, depth_m, "32FC1"),
        MESSAGE_BUILDER.build_image(header, depth_mm, "16UC1"),
        MESSAGE_BUILDER.build_image(header, np.array([[500, 2250, 65535]], np.uint16), "mono16"),
        make_compressed_depth("16UC1; compressedDepth png", depth_mm),
        make_compressed_depth("32FC1; compressedDepth", inverse, 10100, -1009),
    ):
        np.testing.assert_allclose(decode_depth(message), depth_m, rtol=1e-3)
    with pytest.raises(BadMessageError, match=r"rvl.* not a 16-bit PNG"):
        decode_depth(SimpleNamespace(format="16UC1; compressedDepth rvl", data=bytes(40)))
    with pytest.raises(BadMessageError, match="not depth"):
        decode_depth(MESSAGE_BUILDER.build_image(header, depth_mm, "mono8"))
