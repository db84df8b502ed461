"""Six cameras against one of them, each in a process of its own, with every output switched on."""

import heapq
import json
import pickle
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rosbags.typesys import Stores

from dinodepth_ros.core.profiling import record_stage_times
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.storage import get_cached_typestore
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.datasets.simulation.drive import (
    SimulatedDrive,
    SimulatedRecording,
    compute_ring_extrinsics,
)
from dinodepth_ros.geometry.arrays import Size
from dinodepth_ros.inference.jobs import run_job
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.ros.decoding.stamps import get_message_stamp_ns
from dinodepth_ros.ros.encoding import MessageBuilder
from dinodepth_ros.tools.bench.endurance import read_memory_mb
from dinodepth_ros.tools.bench.stages import create_benchmark_bridge

CAMERA_COUNT, FOV_DEG, RATE_HZ = 6, 90, 10
WARM_UP_BATCH_COUNT, MAX_BATCH_COUNT = 6, 12
_TYPESTORE = get_cached_typestore(Stores.ROS2_HUMBLE)


def measure_rig(settings: Settings, size_px: Size, batch_count: int) -> dict[str, Any]:
    frame_count, streams = WARM_UP_BATCH_COUNT + min(batch_count, MAX_BATCH_COUNT), []
    for index, extrinsics in enumerate(compute_ring_extrinsics(CAMERA_COUNT)):
        drive = SimulatedDrive(size_px=size_px, base_from_camera=extrinsics, fov_deg=FOV_DEG)
        recording = SimulatedRecording(
            drive, frame_count=frame_count, rate_hz=RATE_HZ, with_ground_truth=False
        )
        messages = recording.generate_messages(
            MessageBuilder(create_rosbags_message), camera_name=f"c{index}"
        )
        streams.append([item for item in messages if not index or item[0] != "/odom"])
    results = {}
    for name, count in ("one_camera", 1), ("six_cameras", CAMERA_COUNT):
        topics = tuple(f"/c{index}/image_raw" for index in range(count))
        with tempfile.TemporaryDirectory() as directory:
            with Path(directory, "messages").open(
                "wb"
            ) as file:  # streamed, to save the job's memory
                for topic, message in heapq.merge(
                    *streams[:count], key=lambda m: get_message_stamp_ns(m[1])
                ):
                    pickle.dump(
                        (topic, _TYPESTORE.serialize_cdr(message, message.__msgtype__).tobytes()),
                        file,
                    )
            run_job(
                f"{__name__}:run_rig_job", (replace(settings, image_topics=topics), Path(directory))
            )
            results[name] = json.loads(Path(directory, "results").read_bytes())
    one, six = results.values()
    ratios = {
        "time_ratio": six["round_ms"] / one["round_ms"],
        "memory_ratio": six["peak_mb"] / one["peak_mb"],
    }
    return results | ratios


def run_rig_job(settings: Settings, directory: Path) -> None:
    with (
        closing(InferenceSession(open_model(settings.model), settings.backend)) as session,
        (directory / "messages").open("rb") as file,
        record_stage_times() as totals_s,
    ):
        bridge, busy_s = create_benchmark_bridge(settings, session), 0.0
        collectors = [camera.diagnostics for camera in bridge.cameras]
        while file.peek(1):
            topic, raw = pickle.load(file)
            message = _TYPESTORE.deserialize_cdr(raw, bridge.input_types[topic][0])
            is_warm, start_s = (
                collectors[0].result_count >= WARM_UP_BATCH_COUNT,
                time.perf_counter(),
            )
            bridge.handle_message(topic, message)
            busy_s += time.perf_counter() - start_s
            if not is_warm:
                busy_s = 0.0
                totals_s.clear()
                for collector in collectors:
                    collector.metric_result_count = 0
    batch_count = collectors[0].result_count - WARM_UP_BATCH_COUNT
    results = {
        "stages_ms": {name: s / batch_count * 1e3 for name, s in totals_s.items()},
        "metric_share": sum(collector.metric_result_count for collector in collectors)
        / batch_count
        / len(collectors),
        "round_ms": busy_s / batch_count * 1e3,
        "peak_mb": read_memory_mb("VmHWM"),
    }
    (directory / "results").write_text(json.dumps(results))
