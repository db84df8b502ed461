"""Plays a rendered drive over ROS topics into the real node, and measures what comes back."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.simulation.drive import START_NS, SimulatedDrive, SimulatedRecording
from dinodepth_ros.depth.postprocessing import POINT_DTYPE
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.se3 import invert_pose
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.poses import decode_odometry
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.encoding import (
    DEPTH_TOPIC,
    POINTS_TOPIC,
    PREVIEW_TOPIC,
    VISUAL_ODOM_TOPIC,
    MessageBuilder,
    get_output_types,
)
from dinodepth_ros.ros.node.messages import create_ros_message
from dinodepth_ros.tools.demo.visualization import draw_demo_image
from dinodepth_ros.tools.node_harness import NodeHarness
from dinodepth_ros.training.evaluation.depth_error import DepthErrorMetrics, compute_depth_error

FRAME_COUNT, RATE_HZ = 80, 10


@dataclass(frozen=True)
class DemoResult:
    image: Array
    depth_frame_count: int
    error: DepthErrorMetrics  # means over those frames
    path_error_m: float  # at the end
    path_length_m: float


def run_demo() -> DemoResult:
    recording = SimulatedRecording(SimulatedDrive(), frame_count=FRAME_COUNT, rate_hz=RATE_HZ)
    messages = list(recording.generate_messages(MessageBuilder(create_ros_message)))
    types = get_output_types(Settings())
    with closing(
        NodeHarness(
            {t: types[t] for t in (DEPTH_TOPIC, POINTS_TOPIC, PREVIEW_TOPIC, VISUAL_ODOM_TOPIC)}
        )
    ) as node:
        node.warm_up_node(messages, "/camera/image_raw", output_topic=PREVIEW_TOPIC)
        node.play_messages(messages)
    depths, clouds, poses = (
        {get_message_stamp_ns(message): message for message in node.received_messages[topic]}
        for topic in (DEPTH_TOPIC, POINTS_TOPIC, VISUAL_ODOM_TOPIC)
    )
    if not (stamps_ns := sorted(depths.keys() & clouds.keys())):
        raise DinoDepthError("the node published no metric depth; its log above gives the reason")

    errors = [
        compute_depth_error(decode_depth(message), recording.ground_truth_m[stamp_ns])
        for stamp_ns, message in depths.items()
    ]
    error = DepthErrorMetrics(
        *np.nanmean([[e.abs_rel, e.scale_error, e.coverage] for e in errors], axis=0)
    )
    estimated = [
        decode_odometry(message, stamp_ns).world_from_child for stamp_ns, message in poses.items()
    ]
    expected = [recording.drive.trajectory((stamp_ns - START_NS) / 1e9) for stamp_ns in poses]
    path_m, true_path_m = (
        (invert_pose(path[0]) @ np.array(path))[:, :2, 3] for path in (estimated, expected)
    )
    stamp_ns = stamps_ns[len(stamps_ns) // 3]
    cloud = np.frombuffer(clouds[stamp_ns].data, POINT_DTYPE)
    return DemoResult(
        draw_demo_image(
            recording.images[stamp_ns],
            decode_depth(depths[stamp_ns]),
            cloud,
            recording.drive.base_from_camera,
            (true_path_m, path_m),
        ),
        len(depths),
        error,
        float(np.linalg.norm(path_m[-1] - true_path_m[-1])),
        float(np.linalg.norm(np.diff(true_path_m, axis=0), axis=1).sum()),
    )
