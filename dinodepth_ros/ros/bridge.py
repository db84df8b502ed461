"""Connects ROS messages to the pipeline, for the node, the bag runner and the benchmark."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from dinodepth_ros.core.process import configure_process
from dinodepth_ros.core.profiling import profile_stage
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.types import Frame, MotionResult, Transform
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.inference.session import InferenceSession
from dinodepth_ros.mapping.local_map import FrameResult
from dinodepth_ros.mapping.monitor import ScanMonitor
from dinodepth_ros.pipeline.diagnostics import DiagnosticStatus, summarize_rig
from dinodepth_ros.pipeline.pipeline import Event, Pipeline
from dinodepth_ros.pipeline.prediction import InferenceRequest, Prediction, run_network
from dinodepth_ros.ros.camera_stream import CameraStream, create_camera_streams
from dinodepth_ros.ros.encoding import (
    BLIND_TOPIC,
    DIAGNOSTICS_TOPIC,
    OBSTACLES_TOPIC,
    SCAN_TOPIC,
    TF_STATIC_TOPIC,
    MessageBuilder,
    encode_depth_result,
    encode_motion_result,
    encode_obstacle_scan,
    encode_surround_view,
)

TIMER_PERIOD_S = 0.1
BATCH_TIMEOUT_S = 0.06  # for a rig's simultaneous frames


class MessageSink(Protocol):
    def create_message(self, type_name: str, /, **fields: Any) -> Any: ...

    def has_subscribers(self, topic: str) -> bool: ...

    def publish(self, topic: str, message: Any) -> None: ...


class Bridge:
    """A bad message is counted and skipped. Failures of the sink and the network propagate."""

    def __init__(
        self,
        settings: Settings,
        network: InferenceSession,
        sink: MessageSink,
        get_time_s: Callable[[], float],
        submit: Callable[..., None] | None = None,
        get_robot_time_s: Callable[[], float] | None = None,
        namespace: str = "/",
    ) -> None:
        """`submit(*requests)` runs the network asynchronously, then calls `handle_predictions`.

        Scans become stale by `get_robot_time_s`, which may be a simulated clock.
        """
        configure_process()
        self._settings, self._network, self._sink = settings, network, sink
        self._get_time_s, self._get_robot_time_s = get_time_s, get_robot_time_s or get_time_s
        self._submit = submit or self._run_network
        self._pipeline = Pipeline(settings, network.model.spec)
        self._reset = partial(self._pipeline.reset, keep_obstacles=True)
        self._builder = MessageBuilder(sink.create_message)
        self.cameras = create_camera_streams(settings, get_time_s, namespace)
        # The first camera also decodes the shared topics, and counts their errors.
        self._streams = {
            topic: c for c in reversed(self.cameras) for topic in c.inputs.topic_decoders
        }
        self.input_types = {
            topic: c.inputs.topic_decoders[topic][0] for topic, c in self._streams.items()
        }
        self.diagnostics = self.cameras[0].diagnostics
        self._static_transforms: dict[str, Transform] = {}  # published, by child frame
        self._blind_flags = self._compute_blind_flags()  # as last published
        self._frame_s = 0.0  # when the last frame entered the pipeline

    def handle_message(self, topic: str, message: Any, arrival_ns: int = 0) -> None:
        """`arrival_ns` is on the robot's clock."""
        stream, now_s = self._streams[topic], self._get_time_s()
        events: Iterable[Event] = ()
        with (
            profile_stage("decode"),
            stream.recover_from_errors(partial(self._reset_camera, stream)),
        ):
            events = stream.inputs.decode_message(topic, message, arrival_ns)
        with stream.recover_from_errors(self._reset):
            for event in events:
                if isinstance(event, Frame):
                    stream.check_clock_skew(event, arrival_ns, self.cameras)
                self._pipeline.add_event(event)
                if isinstance(event, Frame):
                    stream.record_arrival(event.stamp_ns, now_s)
                    self._frame_s = self._get_time_s()
        self._process_ready_frames(stream)

    def handle_predictions(self, *predictions: Prediction) -> None:
        results = []
        with self.cameras[0].recover_from_errors(self._reset):
            results = self._pipeline.complete_frames(predictions)
        self._handle_results(results)

    def on_timer(self) -> None:
        """Call this every TIMER_PERIOD_S."""
        synchronizer = self._pipeline.synchronizer
        if synchronizer.has_pending_frames and self._get_time_s() - self._frame_s > BATCH_TIMEOUT_S:
            synchronizer.release_batch()
            self._process_ready_frames(self.cameras[0])
        self._publish_blind_flags(force=True)

    def flush(self) -> None:
        """Process the frames that still wait, as at the end of a recording."""
        self._pipeline.synchronizer.flush()
        self._process_ready_frames(self.cameras[0])

    def configure(self, settings: Settings) -> None:
        """`settings` may differ from the current ones only in live settings."""
        if self._pipeline.configure(settings):  # the last scans have a discarded scale
            for stream in self.cameras:
                stream.scan_monitor = ScanMonitor()
        self._settings = settings
        for index, stream in enumerate(self.cameras):
            stream.inputs.settings = settings.select_camera(index)

    @property
    def warnings(self) -> list[str]:
        late = [
            f"{self.cameras[index].name} comes too long after the others to be fused with them"
            for index in sorted(self._pipeline.surround_view.late_cameras)
        ]
        inputs = [warning for stream in self.cameras for warning in stream.inputs.warnings]
        return inputs + self._pipeline.synchronizer.warnings + late

    @property
    def scan_warnings(self) -> list[str]:
        """Why cameras that have metric depth publish no scan."""
        reasons = {stream.name: stream.scan_monitor.failure_reason for stream in self.cameras}
        return [
            f"{name}: {reason}" if name else reason for name, reason in reasons.items() if reason
        ]

    def publish_diagnostics(
        self, stamp_ns: int, name: str, hints: Mapping[str, str] = {}, warnings: Iterable[str] = ()
    ) -> DiagnosticStatus:
        """`hints` explain inactive topics, by topic."""
        context = self._get_time_s(), self._network.status, hints
        warnings = [*self.warnings, *warnings]
        if self._settings.is_rig:
            cameras = {c.name: c.diagnostics.build_status(*context, []) for c in self.cameras}
            statuses = {name: summarize_rig(cameras, warnings)}
            statuses |= {f"{name}: {camera}": status for camera, status in cameras.items()}
        else:
            statuses = {name: self.diagnostics.build_status(*context, warnings)}
        self._sink.publish(DIAGNOSTICS_TOPIC, self._builder.build_diagnostics(stamp_ns, statuses))
        return statuses[name]

    def _process_ready_frames(self, stream: CameraStream) -> None:
        """`stream` counts the errors."""
        while True:
            output = None
            with stream.recover_from_errors(self._reset):
                if frames := self._pipeline.pop_frames():
                    output = self._pipeline.process_frames(frames)
            if output is None:
                break
            for transform in self._pipeline.synchronizer.added_transforms:
                self._publish_static_transform(transform, frames[0].stamp_ns)
            if output.motion:
                self._publish_motion(output.motion)
            self._handle_results(output.propagated)
            self.handle_predictions()  # of prefetched frames
            self._submit_requests(output.requests, stream)
        self._submit_requests([], stream)
        self._publish_blind_flags()

    def _submit_requests(self, requests: list[InferenceRequest], stream: CameraStream) -> None:
        """Submit `requests` in one batch with those of the frames that wait for odometry."""
        with stream.recover_from_errors(self._reset):
            requests = requests + self._pipeline.prefetch_frames()
        if requests:
            self._submit(*requests)

    def _run_network(self, *requests: InferenceRequest) -> None:
        self.handle_predictions(*run_network(self._network.run, requests))

    def _reset_camera(self, stream: CameraStream) -> None:
        """A failure in one camera's messages leaves the rest of a rig running."""
        self._pipeline.cameras[self.cameras.index(stream)].reset(keep_obstacles=True)

    def _detect_obstacles(self, result: DepthResult) -> FrameResult:
        """Skip the detection unless a topic that depends on it has a subscriber."""
        stream = self.cameras[result.frame.camera_index]
        topics = map(stream.resolve_topic, (SCAN_TOPIC, OBSTACLES_TOPIC, BLIND_TOPIC))
        if any(map(self._sink.has_subscribers, {SCAN_TOPIC, BLIND_TOPIC, *topics})):
            with stream.recover_from_errors(partial(self._reset_camera, stream)):
                return self._pipeline.detect_obstacles(result)
        return FrameResult(result)

    def _publish_motion(self, motion: MotionResult) -> None:
        has_subscribers = self._sink.has_subscribers
        self._publish_messages(
            encode_motion_result(motion, self._builder, self._settings, has_subscribers)
        )
        for stream in self.cameras:
            stream.diagnostics.pose_count += 1

    def _handle_results(self, results: Sequence[DepthResult]) -> None:
        for result in results:
            self._publish_result(self._detect_obstacles(result))
        if view := self._pipeline.surround_view.pop_view():
            self._publish_static_transform(view.center, view.stamp_ns)
            messages = encode_surround_view(view, self._builder, self._sink.has_subscribers)
            self._publish_messages(messages, stage="fuse")
        self._publish_blind_flags()

    def _publish_result(self, result: FrameResult) -> None:
        """The scan goes first, since the robot steers by it."""
        depth, stamp_ns, index = (
            result.depth,
            result.depth.stamp_ns,
            result.depth.frame.camera_index,
        )
        stream, rejected_ns = self.cameras[index], self._pipeline.cameras[index].rejected_ns

        def has_subscribers(topic: str) -> bool:
            return self._sink.has_subscribers(stream.resolve_topic(topic))

        scan = stream.scan_monitor.validate_scan(
            result, self._get_robot_time_s(), stream.compute_latency_s(stamp_ns), rejected_ns
        )
        if scan and result.scan_frame:
            self._publish_static_transform(result.scan_frame, stamp_ns)
            header = self._builder.build_header(stamp_ns, result.scan_frame.child_frame)
            messages = encode_obstacle_scan(scan, header, self._builder, has_subscribers)
            self._publish_messages(messages, stream, "obstacles")
        self._publish_messages(
            encode_depth_result(depth, self._builder, self._settings, has_subscribers), stream
        )
        if self._settings.is_rig:
            self._pipeline.surround_view.add_result(depth, scan)
        stream.diagnostics.count_result(
            depth, self._get_time_s(), stream.compute_latency_s(stamp_ns)
        )

    def _publish_messages(
        self,
        messages: Iterable[tuple[str, Any]],
        stream: CameraStream | None = None,
        stage: str = "clean and publish",
    ) -> None:
        """Build the lazy `messages`, and publish them on the topics of `stream` or of the robot."""
        reset = partial(self._reset_camera, stream) if stream else self._reset
        with profile_stage(stage):
            built: list[tuple[str, Any]] = []
            with (stream or self.cameras[0]).recover_from_errors(reset):
                built += messages
            for topic, message in built:
                self._sink.publish(stream.resolve_topic(topic) if stream else topic, message)

    def _compute_blind_flags(self) -> dict[str, bool]:
        """Return the flags by topic. A rig is blind while any of its cameras is."""
        now_s = self._get_robot_time_s()
        flags = {
            stream.resolve_topic(BLIND_TOPIC): stream.scan_monitor.is_blind(
                now_s, camera.rejected_ns
            )
            for stream, camera in zip(self.cameras, self._pipeline.cameras, strict=True)
        }
        return flags | {BLIND_TOPIC: any(flags.values())}

    def _publish_blind_flags(self, *, force: bool = False) -> None:
        previous, self._blind_flags = self._blind_flags, self._compute_blind_flags()
        if force or self._blind_flags != previous:
            for topic, is_blind in self._blind_flags.items():
                if self._sink.has_subscribers(topic):
                    self._sink.publish(topic, self._builder.build_bool(is_blind))

    def _publish_static_transform(self, transform: Transform, stamp_ns: int) -> None:
        """Republish all on a change, since a subscriber may keep only the last message."""
        if self._static_transforms.get(transform.child_frame) is not transform:
            self._static_transforms[transform.child_frame] = transform
            message = self._builder.build_transforms(stamp_ns, self._static_transforms.values())
            self._sink.publish(TF_STATIC_TOPIC, message)
