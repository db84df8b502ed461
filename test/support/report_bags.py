"""Bags of one rendered drive, with one fault each, and a fake network for them."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
from support.bridge_harness import CAMERA_INFO_TOPIC, IMAGE_TOPIC, MESSAGE_BUILDER, set_stamp
from support.pipeline_harness import create_fake_prediction

from dinodepth_ros.datasets.bags.writer import BagWriter, create_rosbags_message
from dinodepth_ros.datasets.simulation.drive import START_NS, SimulatedDrive
from dinodepth_ros.geometry.se3 import from_xyz_rpy
from dinodepth_ros.inference.session import BackendStatus
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.topics import COMPRESSED_IMAGE_TYPE

RATE_HZ, FRAME_COUNT, GROUND_TRUTH_TOPIC = 10, 50, "/truth/camera/depth/compressedDepth"
PERIOD_FRAMES = 32


def compute_oscillating_pose(time_s):
    """Oscillate along an arc, so that speed and heading vary with few distinct images."""
    yaw = -0.25 * np.cos(2 * np.pi * time_s * RATE_HZ / PERIOD_FRAMES)
    return from_xyz_rpy([2 + 2.5 * np.sin(yaw), 2.5 * (1 - np.cos(yaw)), 0, 0, 0, yaw])


DRIVE = SimulatedDrive(seed=1, size_px=(320, 240), trajectory=compute_oscillating_pose)


@cache
def _render_period():
    outbound = [DRIVE.render_frame(index / RATE_HZ) for index in range(PERIOD_FRAMES // 2 + 1)]
    return outbound + outbound[-2:0:-1]


class FakeInferenceSession:
    """Predicts from the rendered depth. An unknown image gets the first frame's."""

    status = BackendStatus("fake")

    def __init__(self, model, _backend):
        self.model = model
        self._depths_m = {
            model.spec.prepare_inputs(rgb)["image"].tobytes(): depth_m
            for rgb, depth_m in _render_period()
        }

    def run(self, inputs):
        _, default_m = _render_period()[0]
        depths_m = (self._depths_m.get(rgb.tobytes(), default_m) for rgb in inputs["image"])
        maps = [create_fake_prediction(depth_m, 0, DRIVE) for depth_m in depths_m]
        return {name: np.concatenate([item[name] for item in maps]) for name in maps[0]}

    def close(self):
        pass


def create_drive_messages(
    frame_count=FRAME_COUNT,
    *,
    odometry=compute_oscillating_pose,
    base_from_camera=DRIVE.base_from_camera,
    focal_scale=1.0,
    transform_image=lambda rgb: rgb,
    frame_id="camera_optical_frame",
):
    """Return (topic, message). Extrinsics or an `odometry` pose of None is not published."""
    focal_px = tuple(focal_scale * value for value in DRIVE.camera_model.focal_px)
    camera = replace(DRIVE.camera_model, focal_px=focal_px)
    builder, messages, zeros = MESSAGE_BUILDER, [], np.zeros((6, 6))
    if base_from_camera is not None:
        header = builder.build_header(START_NS, "base_link")
        messages.append(("/tf_static", builder.build_transform(header, frame_id, base_from_camera)))
    for tick in range(3 * frame_count):
        time_s = tick / 3 / RATE_HZ
        stamp_ns = START_NS + round(time_s * 1e9)
        if (pose := odometry(time_s)) is not None:
            header = builder.build_header(stamp_ns, "odom")
            message = builder.build_odometry(header, "base_link", pose, zeros[0], (zeros, zeros))
            messages.append(("/odom", message))
        if tick % 3:
            continue
        header = builder.build_header(stamp_ns, frame_id)
        rgb, depth_m = _render_period()[tick // 3 % PERIOD_FRAMES]
        messages.append((CAMERA_INFO_TOPIC, builder.build_camera_info(header, camera)))
        messages.append((IMAGE_TOPIC, builder.build_image(header, transform_image(rgb), "rgb8")))
        if tick % 15 == 0:
            png = cv2.imencode(".png", (depth_m * 1000).astype(np.uint16))[1].ravel()
            fields = {"header": header, "format": "16UC1; compressedDepth png"}
            data = np.concatenate([np.zeros(12, np.uint8), png])
            message = create_rosbags_message(COMPRESSED_IMAGE_TYPE, data=data, **fields)
            messages.append((GROUND_TRUTH_TOPIC, message))
    return messages


def create_messages_without(excluded_topic, frame_count):
    return [item for item in create_drive_messages(frame_count) if item[0] != excluded_topic]


def write_drive_bag(path, messages, odometry_offset_s=0.0):
    """`odometry_offset_s` shifts the odometry's stamps, but not its arrival times."""
    with BagWriter(path) as writer:
        for topic, message in messages:
            writer.now_ns = get_message_stamp_ns(message)
            if topic == "/odom":
                set_stamp(message, writer.now_ns + round(odometry_offset_s * 1e9))
            writer.publish(topic, message)
    return path
