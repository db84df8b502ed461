"""The real node with `carry_forward`, fed at the camera's rate over DDS."""

import tempfile
import time
from contextlib import closing
from typing import Any

import numpy as np

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.simulation.drive import START_NS, SimulatedRecording
from dinodepth_ros.ros.decoding.images import decode_depth
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.encoding import (
    DEPTH_TOPIC,
    POINTS_TOPIC,
    PREVIEW_TOPIC,
    MessageBuilder,
    get_output_types,
)
from dinodepth_ros.ros.node.messages import create_ros_message
from dinodepth_ros.tools.bench.endurance import read_memory_mb
from dinodepth_ros.tools.node_harness import NodeHarness

WARM_UP_S = 1.5  # until metric scale has converged


def measure_node(
    settings: Settings, recording: SimulatedRecording, frame_count: int
) -> dict[str, Any]:
    """Latency runs from when an image is due at the player to when its depth is back there."""
    frame_count += round(WARM_UP_S * recording.rate_hz)
    messages = list(recording.generate_messages(MessageBuilder(create_ros_message), frame_count))
    types = get_output_types(settings)
    arguments = ["-p", "carry_forward:=true"]
    for name, value in vars(settings).items():
        if value != getattr(Settings, name) and name != "carry_forward":
            arguments += ["-p", f"{name}:={value!r}"]
    listen = {topic: types[topic] for topic in (DEPTH_TOPIC, POINTS_TOPIC, PREVIEW_TOPIC)}
    with tempfile.TemporaryFile("w") as log, closing(NodeHarness(listen, arguments, log)) as node:
        spawned_s = time.monotonic()
        first_s = node.warm_up_node(messages, "/camera/image_raw", output_topic=PREVIEW_TOPIC)
        offset_s = node.play_messages(messages)
        peak_mb = read_memory_mb("VmHWM", node.process.pid)
    stamps_s = np.array(
        [get_message_stamp_ns(message) / 1e9 for message in node.received_messages[DEPTH_TOPIC]]
    )
    is_warm = stamps_s >= START_NS / 1e9 + WARM_UP_S - 1e-3
    if not is_warm.any():
        raise DinoDepthError("the node published no metric depth")
    latency_ms = (np.array(node.arrival_times_s[DEPTH_TOPIC]) - stamps_s - offset_s)[is_warm] * 1e3
    return {
        "first_output_s": first_s - spawned_s,
        "peak_mb": peak_mb,
        "camera_hz": recording.rate_hz,
        "depth_hz": int(is_warm.sum()) / (frame_count / recording.rate_hz - WARM_UP_S),
        "known_share": float(
            np.mean(
                [1 - np.isnan(decode_depth(m)).mean() for m in node.received_messages[DEPTH_TOPIC]]
            )
        ),
        "latency_median_ms": float(np.median(latency_ms)),
        "latency_p95_ms": float(np.quantile(latency_ms, 0.95)),
    }
