"""Times each stage of the code that the node runs, on a rendered drive."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import cv2
import numpy as np

from dinodepth_ros.core.profiling import record_stage_times
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.datasets.simulation.drive import SimulatedRecording
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.models.spec import format_size
from dinodepth_ros.ros.bridge import Bridge
from dinodepth_ros.ros.encoding import MessageBuilder

WARM_UP_FRAMES = 15  # until metric scale has converged, and every stage runs


class _NullSink:
    """Subscribes to every output, and discards the messages."""

    create_message = staticmethod(create_rosbags_message)

    def has_subscribers(self, topic: str) -> bool:
        return True

    def publish(self, topic: str, message: Any) -> None:
        pass


def create_benchmark_bridge(settings: Settings, session: InferenceSession) -> Bridge:
    return Bridge(settings, session, _NullSink(), time.monotonic)


def measure_frame_times_ms(
    bridge: Bridge, recording: SimulatedRecording, frame_count: int
) -> Iterator[float]:
    """Yield the time spent on all the messages that led to each result."""
    busy_s, result_count = 0.0, 0
    for topic, message in recording.generate_messages(
        MessageBuilder(create_rosbags_message), frame_count
    ):
        start_s = time.perf_counter()
        if topic in bridge.input_types:
            bridge.handle_message(topic, message)
        busy_s += time.perf_counter() - start_s
        if bridge.diagnostics.result_count > result_count:
            yield busy_s * 1e3
            busy_s, result_count = 0.0, bridge.diagnostics.result_count


def measure_pipeline(
    settings: Settings, recording: SimulatedRecording, frame_count: int
) -> dict[str, Any]:
    model = open_model(settings.model)
    with (
        closing(InferenceSession(model, settings.backend)) as session,
        record_stage_times() as totals_s,
    ):
        bridge = create_benchmark_bridge(settings, session)
        times_ms = measure_frame_times_ms(bridge, recording, WARM_UP_FRAMES + frame_count)
        for _ in range(WARM_UP_FRAMES):
            next(times_ms)
        totals_s.clear()
        bridge.diagnostics.metric_result_count = 0
        frames_ms = list(times_ms)
    stages_ms = {name: total_s / frame_count * 1e3 for name, total_s in totals_s.items()}
    frame_ms = float(np.mean(frames_ms))
    return {
        "camera": format_size(recording.drive.size_px),
        "network_input": format_size(model.spec.compute_input_size(recording.drive.size_px)),
        "backend": f"{session.status.backend} {session.status.variant}",
        "metric_share": bridge.diagnostics.metric_result_count / frame_count,
        "stages_ms": stages_ms,
        "image_to_prediction_ms": sum(stages_ms[name] for name in ("decode", "rectify", "network")),
        "all_but_network_ms": frame_ms - stages_ms["network"],
        "frame_ms": frame_ms,
        "frame_p99_ms": float(np.quantile(frames_ms, 0.99)),
        "frames_per_s": 1e3 / frame_ms,
    }


def measure_single_core_ms(
    settings: Settings, recording: SimulatedRecording, frame_count: int
) -> float:
    """Return the milliseconds for all but the network. Only OpenCV would use more cores."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        return float(measure_pipeline(settings, recording, frame_count)["all_but_network_ms"])
    finally:
        cv2.setNumThreads(thread_count)
