"""One camera's frames, queued until their odometry and TF arrive or time out."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from dinodepth_ros.core.errors import BadMessageError
from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import NO_CALIBRATION, NO_SCALE_SOURCE, Status
from dinodepth_ros.core.types import RectifiedFrame, SynchronizedFrame
from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.geometry.transform_buffer import CLOCK_RESET_NS
from dinodepth_ros.pipeline.parameters import SYNCHRONIZER
from dinodepth_ros.pipeline.transforms import RobotTransforms

GetTimeOffset = Callable[[RectifiedFrame], int]


class FrameQueue:
    def __init__(self, settings: Settings) -> None:
        self.transforms = RobotTransforms(settings)
        self.frames: deque[RectifiedFrame] = deque()  # oldest first
        self._first_ns = 0  # of the timeline
        self._was_out_of_order = False
        self.clear()

    def clear(self) -> None:
        self.frames.clear()
        self._expired_count = 0  # of the oldest frames, which no longer wait
        self._received_ns: int | None = None
        self._popped_ns = math.inf

    def detect_time_jump(self, stamp_ns: int) -> bool:
        """Return whether the clock jumped backward. Raise for a single out-of-order stamp."""
        if stamp_ns == self._received_ns:
            raise BadMessageError("an image has the same stamp as the one before")
        if self._received_ns is None or stamp_ns > self._received_ns:
            return False
        if self._received_ns - stamp_ns < CLOCK_RESET_NS and not self._was_out_of_order:
            self._was_out_of_order = True  # a second one in a row is a time jump
            raise BadMessageError("an image came out of order")
        return True

    def record_stamp(self, stamp_ns: int) -> None:
        if self._received_ns is None or stamp_ns < self._received_ns:
            self._first_ns = stamp_ns
        self._received_ns, self._was_out_of_order = stamp_ns, False

    def append(self, frame: RectifiedFrame) -> None:
        self.frames.append(frame)

    def expire_frames(self) -> None:
        self._expired_count = len(self.frames)

    def pop_frame(self, get_time_offset_ns: GetTimeOffset) -> SynchronizedFrame | None:
        if not self.frames:
            return None
        frame, transforms = self.frames[0], self.transforms
        starts_timeline, optical_frame = frame.stamp_ns <= self._popped_ns, frame.optical_frame
        extrinsics: Pose | Status = NO_CALIBRATION
        odometry: Pose | Status = NO_SCALE_SOURCE
        if frame.rectifier:
            odometry_ns = frame.stamp_ns + (0 if starts_timeline else get_time_offset_ns(frame))
            odometry = transforms.lookup_odometry(odometry_ns)
            optical_frame = transforms.resolve_optical_frame(optical_frame, frame.stamp_ns)
            pose = transforms.lookup_extrinsics(optical_frame, frame.stamp_ns)
            if self._should_wait(pose, odometry, odometry_ns):
                return None
            if pose is None:
                extrinsics = transforms.diagnose_missing_extrinsics(optical_frame, frame.stamp_ns)
            else:
                extrinsics = pose
        self.frames.popleft()
        self._expired_count, self._popped_ns = max(self._expired_count - 1, 0), frame.stamp_ns
        return SynchronizedFrame(
            **vars(replace(frame, optical_frame=optical_frame)),
            starts_timeline=starts_timeline,
            base_frame=transforms.base_frame,
            base_from_camera=extrinsics,
            odom_from_base=odometry,
        )

    def _should_wait(
        self, extrinsics: Pose | None, odometry: Pose | Status, odometry_ns: int
    ) -> bool:
        if self._expired_count or len(self.frames) > SYNCHRONIZER.max_queue_length:
            return False
        newest_ns, buffer = self.frames[-1].stamp_ns, self.transforms.odometry
        waited_ns = newest_ns - self.frames[0].stamp_ns
        if extrinsics is None and waited_ns < SYNCHRONIZER.timeout_ns:
            return buffer.settings.has_scale_source
        if not isinstance(odometry, Status) or odometry is NO_SCALE_SOURCE:
            return False
        is_starting = newest_ns - self._first_ns < SYNCHRONIZER.timeout_ns
        is_expected = is_starting or buffer.is_pending(odometry_ns)
        return is_expected and waited_ns < buffer.compute_timeout_ns()
