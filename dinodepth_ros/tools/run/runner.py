"""Plays a bag through the node's pipeline in bag time, so that the output is deterministic."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from dinodepth_ros.core.errors import DinoDepthError
from dinodepth_ros.core.files import create_output
from dinodepth_ros.core.settings import Settings, parse_settings
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.recorded_settings import merge_recorded_settings
from dinodepth_ros.datasets.bags.topic_selection import read_latched_messages, select_topics
from dinodepth_ros.datasets.bags.writer import BagWriter
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.models.registry import open_model
from dinodepth_ros.pipeline.diagnostics import DiagnosticsCollector
from dinodepth_ros.pipeline.prediction import InferenceRequest, Prediction, run_network
from dinodepth_ros.ros.bridge import TIMER_PERIOD_S, Bridge, MessageSink
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns
from dinodepth_ros.ros.topics import NODE_NAME

DIAGNOSTICS_PERIOD_NS = 1_000_000_000
SETUP_TIMEOUT_FRAMES = 100  # for TF to connect the camera to the base

logger = logging.getLogger(__name__)


class BagSink(MessageSink, Protocol):
    now_ns: int | None  # the time in the input bag


class UnusableBagError(DinoDepthError):
    """The bag has no usable image, or no transform from the base to the camera."""


@dataclass(frozen=True)
class RunSummary:
    cameras: dict[str, DiagnosticsCollector]  # by name, which is empty for a single camera
    backend: str
    elapsed_s: float


class LatencySimulator:
    """Simulates the inference thread: `latency_s` per batch, then each camera's newest frame."""

    def __init__(self, session: InferenceSession, latency_s: float) -> None:
        self._session, self._latency_ns = session, round(latency_s * 1e9)
        self._batch: list[InferenceRequest] = []
        self._pending_requests: dict[int, InferenceRequest] = {}  # by camera index
        self._completion_ns = 0

    def submit_requests(self, *requests: InferenceRequest) -> None:
        stamps_ns = {request.camera_index: request.stamp_ns for request in self._batch}
        if not stamps_ns or any(f.stamp_ns < stamps_ns.get(f.camera_index, 0) for f in requests):
            self._batch, self._pending_requests = list(requests), {}
            self._completion_ns = requests[-1].stamp_ns + self._latency_ns
        else:
            self._pending_requests |= {request.camera_index: request for request in requests}

    def collect_predictions(self, now_ns: float) -> Iterator[Prediction]:
        while (batch := self._batch) and self._completion_ns <= now_ns:
            self._batch, self._pending_requests = list(self._pending_requests.values()), {}
            self._completion_ns += self._latency_ns
            yield from run_network(self._session.run, batch)


def run_bag(
    source: Path,
    target: Path,
    values: Mapping[str, Any],
    latency_s: float = 0,
    *,
    overwrite: bool = False,
) -> RunSummary:
    """Process `source`, with `values` overriding its settings, and create `target` atomically.

    With a nonzero `latency_s`, inference takes that long in bag time, and so skips frames.
    """
    if overwrite and target.exists():
        _check_overwritable(target, source)

    @contextmanager
    def open_writer(*_: object) -> Iterator[BagSink]:
        with create_output(target, overwrite=overwrite) as path, BagWriter(path) as writer:
            yield writer

    return play_bag(source, values, open_writer, latency_s)


def play_bag(
    source: Path,
    values: Mapping[str, Any],
    open_sink: Callable[[BagReader, Settings], AbstractContextManager[BagSink]],
    latency_s: float = 0,
    *,
    diagnostics_period_ns: int = DIAGNOSTICS_PERIOD_NS,
) -> RunSummary:
    """Like `run_bag`, for any sink. `open_sink` receives the settings with the selected topics."""
    start_s = time.monotonic()
    values = merge_recorded_settings(source, values)
    settings = parse_settings(values)
    with (
        BagReader(source) as bag,
        closing(InferenceSession(open_model(settings.model), settings.backend)) as session,
    ):
        settings = select_topics(bag, settings, values.keys())
        with open_sink(bag, settings) as sink:
            simulator = LatencySimulator(session, latency_s)
            submit_requests = simulator.submit_requests if latency_s else None
            bridge = Bridge(
                settings, session, sink, lambda: (sink.now_ns or 0) / 1e9, submit_requests
            )
            _play_messages(bag, bridge, sink, simulator, diagnostics_period_ns)
    cameras = {camera.name: camera.diagnostics for camera in bridge.cameras}
    return RunSummary(cameras, session.status.backend, time.monotonic() - start_s)


def _check_overwritable(target: Path, source: Path) -> None:
    """Protect recordings and unrelated directories from a mistyped `target`."""
    names = {file.name for file in target.iterdir()} if target.is_dir() else set()
    if names == {"metadata.yaml", f"{target.name}.mcap"}:
        is_output = f"/{NODE_NAME}/".encode() in (target / "metadata.yaml").read_bytes()
        if is_output and not source.resolve().is_relative_to(target.resolve()):
            return
    raise DinoDepthError(f"--overwrite replaces only an earlier run's output; {target} is not one")


def _play_messages(
    bag: BagReader,
    bridge: Bridge,
    sink: BagSink,
    simulator: LatencySimulator,
    diagnostics_period_ns: int,
) -> None:
    decoders = [camera.inputs for camera in bridge.cameras]
    diagnostics = [camera.diagnostics for camera in bridge.cameras]
    settings, image_topics = decoders[0].settings, {decoder.image_topic for decoder in decoders}
    for latched in read_latched_messages(bag, *decoders):
        bridge.handle_message(*latched)
    now_ns = last_diagnostics_ns = last_timer_ns = 0
    image_count = sum(map(bag.get_message_count, image_topics))
    with tqdm(total=image_count, unit="frame", leave=False, delay=1, disable=None) as progress:
        for topic, message, arrival_ns in bag.read_timestamped_messages(bridge.input_types):
            if topic in image_topics or any(camera.image_count for camera in diagnostics):
                now_ns = sink.now_ns = max(now_ns, arrival_ns)
            if topic in image_topics:
                progress.update()
                offset_ns = round(settings.time_offset * 1e9)
                stamp_ns = (get_header_stamp_ns(message.header) or arrival_ns) + offset_ns
                bridge.handle_predictions(*simulator.collect_predictions(stamp_ns))
            bridge.handle_message(topic, message, arrival_ns)
            if now_ns - last_timer_ns >= 0.9e9 * TIMER_PERIOD_S:
                last_timer_ns = now_ns
                bridge.on_timer()
            result_count = max(camera.result_count for camera in diagnostics)
            if result_count and now_ns - last_diagnostics_ns >= diagnostics_period_ns:
                last_diagnostics_ns = now_ns
                bridge.publish_diagnostics(now_ns, NODE_NAME)
            if result_count >= SETUP_TIMEOUT_FRAMES:
                _check_setup(bag, diagnostics)
    bridge.flush()
    bridge.handle_predictions(*simulator.collect_predictions(math.inf))
    if not any(camera.result_count for camera in diagnostics):
        cause = diagnostics[0].last_bad_message
        raise UnusableBagError(f"{settings.image_topics[0]} has no usable image: {cause}")
    bridge.publish_diagnostics(now_ns, NODE_NAME)
    _check_setup(bag, diagnostics)
    for warning in [*bridge.warnings, *bridge.scan_warnings]:
        logger.warning(warning)


def _check_setup(bag: BagReader, diagnostics: list[DiagnosticsCollector]) -> None:
    """Raise UnusableBagError if every camera has a setup error and has had no pose."""
    if all(camera.status.is_setup_error and not camera.pose_count for camera in diagnostics):
        raise UnusableBagError(f"{bag.path} has no {diagnostics[0].status.reason}")
