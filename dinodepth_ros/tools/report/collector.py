"""Receives the node's output messages, and groups them by camera and frame."""

from collections import Counter, defaultdict
from typing import Any

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.datasets.bags.writer import create_rosbags_message
from dinodepth_ros.geometry.transform_buffer import CLOCK_RESET_NS
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns
from dinodepth_ros.ros.encoding import (
    BLIND_TOPIC,
    DIAGNOSTICS_TOPIC,
    TF_STATIC_TOPIC,
    VISUAL_ODOM_TOPIC,
    get_camera_topic,
)
from dinodepth_ros.tools.report.camera_log import CAMERA_TOPICS, CameraLog
from dinodepth_ros.tools.report.recorded_poses import RecordedPoses
from dinodepth_ros.tools.report.time_series import TimeSeries
from dinodepth_ros.tools.report.trajectory_log import TrajectoryLog

MAX_DIAGNOSTIC_LENGTH = 500  # a diagnostic value may quote the bag


class StageTimings:
    """Processing time per stage. The first frames are excluded, because they load the network."""

    def __init__(self, totals_s: dict[str, float]) -> None:
        self._totals_s, self._series = totals_s, TimeSeries()
        self._totals_ms: Counter[str] = Counter()
        self._frame_count, self._is_warm = 0, False

    def add_frames(self, time_s: float, frame_count: int) -> None:
        """Divide the time since the last call by `frame_count`."""
        elapsed_ms = {name: 1e3 * total_s for name, total_s in self._totals_s.items()}
        self._totals_s.clear()
        if self._is_warm:
            self._frame_count += frame_count
            self._totals_ms.update(elapsed_ms)
            self._series.append_row(time_s=time_s, frame_ms=sum(elapsed_ms.values()) / frame_count)
        self._is_warm = True

    def to_dict(self) -> dict[str, Any]:
        stages = [(name, ms / self._frame_count) for name, ms in self._totals_ms.most_common()]
        return {"stages_ms": stages, "series": self._series.to_columns()}


class ReportCollector:
    """A sink for `play_bag`. It processes messages on diagnostics, outside the timed stages."""

    create_message = staticmethod(create_rosbags_message)

    def __init__(self, bag: BagReader, settings: Settings, totals_s: dict[str, float]) -> None:
        self.now_ns: int | None = None
        self.settings, self.backend, self.duration_s = settings, "", 0.0
        self._poses = RecordedPoses(bag, settings)
        self.trajectory_log, self.timings = TrajectoryLog(self._poses), StageTimings(totals_s)
        self.camera_logs = [
            CameraLog(bag, settings, index, self._poses)
            for index in range(len(settings.image_topics))
        ]
        self._routes = {  # published topic -> (camera, single-camera topic name)
            get_camera_topic(topic, camera.name): (camera, topic)
            for camera in self.camera_logs
            for topic in CAMERA_TOPICS
        }
        self._frames: defaultdict[tuple[CameraLog, int], dict[str, Any]] = defaultdict(dict)
        self._visual_odometry: list[Any] = []
        self._origin_ns: int | None = None
        self._is_scan_invalid = True

    def has_subscribers(self, topic: str) -> bool:
        return topic in self._routes or topic in (VISUAL_ODOM_TOPIC, BLIND_TOPIC)

    def publish(self, topic: str, message: Any) -> None:
        if topic in self._routes:
            camera, name = self._routes[topic]
            self._frames[camera, get_header_stamp_ns(message.header)][name] = message
        elif topic == VISUAL_ODOM_TOPIC:
            self._visual_odometry.append(message)
        elif topic == BLIND_TOPIC:
            self._is_scan_invalid = message.data
        elif topic == TF_STATIC_TOPIC:
            self._poses.add_message(topic, message, 0)
        elif topic == DIAGNOSTICS_TOPIC:
            self._process_diagnostics(message.status)

    def flush_results(self) -> None:
        self._process_results()
        for camera in self.camera_logs:
            camera.thumbnails.load_unrectified_images()

    def _process_diagnostics(self, statuses: list[Any]) -> None:
        self.backend = statuses[0].hardware_id
        if self.settings.is_rig:
            statuses = statuses[1:]  # skip the summary
        for camera, status in zip(self.camera_logs, statuses, strict=True):
            values = {item.key: item.value[:MAX_DIAGNOSTIC_LENGTH] for item in status.values}
            camera.diagnostic_values = values
        self._process_results()

    def _process_results(self) -> None:
        self._poses.read_until(self.now_ns or 0)
        for (camera, stamp_ns), messages in self._frames.items():
            time_s = self._to_elapsed_s(stamp_ns)
            camera.add_frame(time_s, stamp_ns, messages, is_scan_invalid=self._is_scan_invalid)
        is_measured = any(camera.has_consistent_odometry for camera in self.camera_logs)
        for message in self._visual_odometry:
            time_s = self._to_elapsed_s(get_header_stamp_ns(message.header))
            self.trajectory_log.add_visual_odometry(time_s, message, is_measured=is_measured)
        if self._frames:
            self.timings.add_frames(self.duration_s, len(self._frames))
        self._frames.clear()
        self._visual_odometry.clear()

    def _to_elapsed_s(self, stamp_ns: int) -> float:
        """Return the time since the first frame, which is monotonic across clock resets."""
        newest_ns = round(self.duration_s * 1e9)
        if self._origin_ns is None or stamp_ns - self._origin_ns < newest_ns - CLOCK_RESET_NS:
            self._origin_ns = stamp_ns - newest_ns
        time_s = max(stamp_ns - self._origin_ns, 0) / 1e9
        self.duration_s = max(self.duration_s, time_s)
        return time_s
