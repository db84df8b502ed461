"""The bag's odometry and extrinsics, read incrementally alongside the pipeline."""

from contextlib import suppress
from typing import Any

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.core.settings import NO_ODOMETRY, Settings
from dinodepth_ros.core.types import normalize_frame_id
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.transform_buffer import TransformBuffer
from dinodepth_ros.pipeline.transforms import DEFAULT_BASE_FRAME
from dinodepth_ros.ros import topics
from dinodepth_ros.ros.decoding.poses import decode_odometry, decode_transforms
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns
from dinodepth_ros.ros.encoding import TF_STATIC_TOPIC, TF_TOPIC

LOOKAHEAD_NS = 500_000_000  # a frame may be processed before the odometry at its stamp arrives
ODOMETRY_LINK = "odom", "child"  # placeholder frame ids for the odometry topic's poses


class RecordedPoses:
    def __init__(self, bag: BagReader, settings: Settings) -> None:
        # The visual odometry's child frame replaces this.
        self.base_frame = normalize_frame_id(settings.base_frame) or DEFAULT_BASE_FRAME
        self._settings, self._child_frame, self._read_ns = settings, "", 0
        self._tf, self._odometry = TransformBuffer(), TransformBuffer()
        pose_types = topics.TF_TYPE, topics.ODOMETRY_TYPE
        readable = {topic for topic, name in bag.topic_types.items() if name in pose_types}
        for arrival in bag.read_timestamped_messages(readable & {TF_STATIC_TOPIC}):
            self.add_message(*arrival)
        self._arrivals = bag.read_timestamped_messages(readable & {TF_TOPIC, settings.odom_topic})

    def read_until(self, now_ns: int) -> None:
        while self._read_ns <= now_ns + LOOKAHEAD_NS and (arrival := next(self._arrivals, None)):
            self.add_message(*arrival)
            self._read_ns = arrival[2]

    def add_message(self, topic: str, message: Any, arrival_ns: int) -> None:
        with suppress(BadMessageError):  # the pipeline counts these
            if topic in (TF_TOPIC, TF_STATIC_TOPIC):
                for item in decode_transforms(message, static=topic == TF_STATIC_TOPIC):
                    link = item.parent_frame, item.child_frame, item.parent_from_child
                    is_dynamic = self._settings.is_odom_frame(item.parent_frame)
                    stamp_ns = item.stamp_ns or (arrival_ns if is_dynamic else None)
                    self._tf.add_transform(*link, stamp_ns, may_be_static=not is_dynamic)
            else:
                pose = decode_odometry(message, get_header_stamp_ns(message.header) or arrival_ns)
                self._odometry.add_transform(*ODOMETRY_LINK, pose.world_from_child, pose.stamp_ns)
                self._child_frame = pose.child_frame or self.base_frame

    def lookup_odometry(self, stamp_ns: int) -> Pose | None:
        """Return odom_from_base, from the odometry topic or else from TF."""
        if self._settings.odom_topic == NO_ODOMETRY:
            return None
        if not self._child_frame:
            for frame_id in self._tf.get_ancestor_frames(self.base_frame):
                if self._settings.is_odom_frame(frame_id):
                    return self._tf.lookup_transform(frame_id, self.base_frame, stamp_ns)
            return None
        odom_from_child = self._odometry.lookup_transform(*ODOMETRY_LINK, stamp_ns)
        child_from_base = self._tf.lookup_transform(self._child_frame, self.base_frame, stamp_ns)
        if odom_from_child is None or child_from_base is None:
            return None
        odom_from_base: Pose = odom_from_child @ child_from_base
        return odom_from_base

    def lookup_extrinsics(self, header: Any) -> Pose | None:
        if (base_from_camera := self._settings.parse_extrinsics()) is not None:
            return base_from_camera
        frame_id = normalize_frame_id(header.frame_id)
        return self._tf.lookup_transform(self.base_frame, frame_id, get_header_stamp_ns(header))
