"""The robot's odometry, from its topic or else from TF, and its latency relative to the images."""

from collections import deque
from dataclasses import replace
from statistics import median_low

import numpy as np

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.core.settings import NO_ODOMETRY, Settings
from dinodepth_ros.core.status import NO_SCALE_SOURCE, Status, StatusCode
from dinodepth_ros.core.types import OdometrySample, Transform
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.transform_buffer import TransformBuffer
from dinodepth_ros.odometry.parameters import TIME_OFFSET
from dinodepth_ros.pipeline.odometry_sources import MultipleSourceDetector
from dinodepth_ros.pipeline.parameters import SYNCHRONIZER

TIME_OFFSET_UNCONFIRMED = Status(
    StatusCode.TIME_OFFSET_UNCONFIRMED, "a steady speed, or motion that confirms the camera's clock"
)
_TOPIC_LINK = "odom", "child"


class OdometryBuffer:
    def __init__(self, settings: Settings, tf: TransformBuffer) -> None:
        self.settings, self.child_frame = settings, ""
        self.newest_ns: int | None = None
        self.lead_s = 0.0  # odometry stamp minus image stamp, at equal arrival times
        self._tf = tf
        self._messages = (
            TransformBuffer()
        )  # separate from TF, where another source may own the link
        self._source, self._link = tf, ("", "")  # the buffer with the poses; parent and child
        self._latencies_ns: deque[int] = deque(maxlen=3)
        self._image_ns = 0  # the newest image's stamp
        self._received_ns = 0  # `_image_ns` when odometry last arrived
        self._detector = MultipleSourceDetector()

    @property
    def source_conflict(self) -> Status | None:
        """Why no pose can be trusted, while several sources publish the odometry."""
        if not self._detector.has_multiple_sources(self._image_ns):
            return None
        source = self.settings.odom_topic
        if self._source is self._tf:
            source = f"TF from {self._link[0]} to {self._link[1]}"
        reason = (
            f"a single source on {source}: its pose alternates between two, so stop or remap one"
        )
        return Status(StatusCode.MULTIPLE_ODOMETRY_SOURCES, reason)

    def add_sample(self, sample: OdometrySample) -> None:
        if self._source is self._tf:
            self._detector = MultipleSourceDetector()
        self._source, self._link = self._messages, _TOPIC_LINK
        self._detector.add_pose(sample.stamp_ns, sample.world_from_child, self._image_ns)
        self._messages.add_transform(*_TOPIC_LINK, sample.world_from_child, sample.stamp_ns)
        self.child_frame = sample.child_frame
        self._record_arrival()

    def record_transform(self, transform: Transform) -> None:
        """`transform` is already in TF."""
        if self._source is self._tf and transform.child_frame == self._link[1]:
            stamp_ns, pose = transform.stamp_ns or 0, transform.parent_from_child
            self._detector.add_pose(stamp_ns, pose, self._image_ns)
            self._record_arrival()

    def search_tf(self, robot_frames: list[str]) -> None:
        """Until the topic delivers a message, use the odometry link above `robot_frames` in TF."""
        if self._source is self._messages or self.settings.odom_topic == NO_ODOMETRY:
            return
        for ancestors in map(self._tf.get_ancestor_frames, robot_frames):
            for link in zip(ancestors[1:], ancestors, strict=False):
                if self.settings.is_odom_frame(link[0]):
                    if link != self._link:
                        self._link, self.child_frame = link, link[1]
                        self._record_arrival()
                    return

    def record_image_stamp(self, stamp_ns: int) -> None:
        if self.newest_ns is not None:
            self.lead_s = (self.newest_ns - stamp_ns) / 1e9
        if not self._image_ns or stamp_ns < self._image_ns:
            self._received_ns = stamp_ns
        self._image_ns = stamp_ns

    def compute_timeout_ns(self) -> int:
        """Return the median latency plus a margin, clamped; 0 if the latency exceeds the limit."""
        latency_ns, default_ns = median_low(self._latencies_ns or [0]), SYNCHRONIZER.timeout_ns
        limit_ns = (
            default_ns
            if self.settings.has_motion_independent_scale
            else SYNCHRONIZER.max_timeout_ns
        )
        if latency_ns > limit_ns:
            return 0
        return min(max(latency_ns + SYNCHRONIZER.latency_margin_ns, default_ns), limit_ns)

    def is_pending(self, stamp_ns: int) -> bool:
        """Whether odometry for `stamp_ns` is still expected. It is not during an outage."""
        oldest_ns = self._image_ns - self.compute_timeout_ns() - SYNCHRONIZER.latency_margin_ns
        return self.newest_ns is not None and oldest_ns < self.newest_ns < stamp_ns

    def validate_scale(
        self, scale: ScaleEstimate | Status, stamp_ns: int, is_confirmed: bool
    ) -> ScaleEstimate | Status:
        """Reject a `scale` that depends on an unconfirmed time offset, or on two sources."""
        if conflict := self.source_conflict:
            return conflict
        if (
            self.lead_s >= TIME_OFFSET.max_offset_s
            and not is_confirmed
            and self._has_varying_speed(stamp_ns)
        ):
            scale = TIME_OFFSET_UNCONFIRMED
        if isinstance(scale, ScaleEstimate) or abs(self.lead_s) < SYNCHRONIZER.min_reported_lead_s:
            return scale
        return replace(
            scale,
            reason=f"{scale.reason} (odometry is {self.lead_s:+.2f} s from the images that arrive "
            "with it: unless that is a delay, set time_offset to it)",
        )

    def lookup_pose(self, stamp_ns: int) -> Pose | Status:
        """Return odom_from_child."""
        topic = self.settings.odom_topic
        if topic == NO_ODOMETRY:
            return NO_SCALE_SOURCE
        if self.newest_ns is None:
            frame_id = self.settings.odom_frame
            reason = f"odometry on {topic}, or in TF from {frame_id}: start it, or set odom_topic"
            return Status(StatusCode.NO_ODOMETRY, reason, topics=(topic,))
        if conflict := self.source_conflict:
            return conflict
        if (pose := self._source.lookup_transform(*self._link, stamp_ns)) is not None:
            return pose
        source = topic if self._source is self._messages else "/tf"
        if self._image_ns - self._received_ns > SYNCHRONIZER.max_timeout_ns:
            reason = f"odometry on {source}, which has stopped: restart it"
            return Status(StatusCode.NO_ODOMETRY, reason, topics=(source,))
        reason = (
            "odometry at the image's time: send it promptly and at 1 Hz or more, on the camera's "
            f"clock, or set time_offset ({source} is {self.lead_s:+.2f} s from the images)"
        )
        return Status(StatusCode.ODOMETRY_NOT_SYNCHRONIZED, reason, topics=(source,))

    def _has_varying_speed(self, stamp_ns: int) -> bool:
        """At a constant speed, the scale is the same whether `lead_s` is an offset or a latency."""
        offsets_ns = np.linspace(-SYNCHRONIZER.speed_window_ns, self.lead_s * 1e9, 12).astype(int)
        poses = [
            self._source.lookup_transform(*self._link, stamp_ns + offset)
            for offset in offsets_ns.tolist()
        ]
        path_m = np.array([pose[:3, 3] for pose in poses if pose is not None]).reshape(-1, 3)
        lengths_m = np.linalg.norm(np.diff(path_m, axis=0), axis=1)
        limit_m = SYNCHRONIZER.max_speed_ratio * lengths_m.min(initial=np.inf)
        return bool(lengths_m.max(initial=0) > limit_m)

    def _record_arrival(self) -> None:
        if self.newest_ns is not None and self._image_ns != self._received_ns:
            self._latencies_ns.append(self._image_ns - self.newest_ns)
        self.newest_ns, self._received_ns = (
            self._source.get_latest_stamp_ns(self._link[1]),
            self._image_ns,
        )
