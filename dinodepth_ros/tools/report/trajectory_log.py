"""Compares the visual trajectory with the odometry's, by relative pose error."""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from dinodepth_ros.datasets.decimating_buffer import DecimatingBuffer
from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import IDENTITY, compute_motion_norms, invert_pose, to_vector
from dinodepth_ros.ros.decoding.poses import decode_odometry
from dinodepth_ros.ros.decoding.stamps import get_header_stamp_ns
from dinodepth_ros.tools.report.recorded_poses import RecordedPoses
from dinodepth_ros.tools.report.time_series import MAX_SAMPLES, TimeSeries

INTERVAL_NS = 1_000_000_000


class _PosePair(NamedTuple):
    stamp_ns: int
    visual: Pose
    odometry: Pose
    unmeasured_count: int  # poses so far without a consistent visual measurement


class TrajectoryLog:
    def __init__(self, poses: RecordedPoses) -> None:
        # (2, 6): visual and odometry motion over INTERVAL_NS, while they were consistent
        self.relative_pose_pairs: DecimatingBuffer[Array] = DecimatingBuffer(MAX_SAMPLES)
        self._poses, self._series = poses, TimeSeries()
        self._recent: deque[_PosePair] = deque(maxlen=MAX_SAMPLES)
        self._odom_from_world: Pose | None = None  # aligns the first poses
        self._last_position_m: Array | None = None
        self._length_m, self._unmeasured_count = 0.0, 0
        self._sums = np.zeros(4)  # interval count, error in m, distance in m, error in rad/s

    def add_visual_odometry(self, time_s: float, message: Any, *, is_measured: bool) -> None:
        motion = decode_odometry(message, get_header_stamp_ns(message.header))
        visual, self._poses.base_frame = motion.world_from_child, motion.child_frame
        odometry = self._poses.lookup_odometry(motion.stamp_ns)
        self._unmeasured_count += not is_measured
        if self._last_position_m is not None:
            self._length_m += float(np.linalg.norm(visual[:3, 3] - self._last_position_m))
        self._last_position_m = visual[:3, 3]
        if odometry is not None:
            if self._odom_from_world is None:
                self._odom_from_world = odometry @ invert_pose(visual)
            self._accumulate_errors(
                _PosePair(motion.stamp_ns, visual, odometry, self._unmeasured_count)
            )
        position = None if odometry is None else odometry[:, 3]
        self._series.append_row(time_s=time_s, visual=visual[:, 3], odometry=position)

    def _accumulate_errors(self, end: _PosePair) -> None:
        if self._recent and end.stamp_ns < self._recent[-1].stamp_ns:
            self._recent.clear()
        while self._recent and end.stamp_ns - self._recent[0].stamp_ns >= INTERVAL_NS:
            start = self._recent.popleft()
            visual = invert_pose(start.visual) @ end.visual
            odometry = invert_pose(start.odometry) @ end.odometry
            error_m, angle = compute_motion_norms(to_vector(invert_pose(visual) @ odometry))
            angular_rate = angle * 1e9 / (end.stamp_ns - start.stamp_ns)
            self._sums += np.array([1, error_m, np.linalg.norm(odometry[:3, 3]), angular_rate])
            if start.unmeasured_count == end.unmeasured_count:
                self.relative_pose_pairs.add_item(
                    np.array([to_vector(visual), to_vector(odometry)])
                )
        self._recent.append(end)

    def to_dict(self) -> dict[str, Any] | None:
        """Positions are (x, y) in the odometry frame's axes, relative to the start."""
        if not (columns := self._series.to_columns()):
            return None
        odom_from_world = IDENTITY if self._odom_from_world is None else self._odom_from_world
        visual_m = (np.array(columns["visual"]) @ odom_from_world.T)[:, :2]
        count, error_m, distance_m, angular_rate = self._sums.tolist()
        return {
            "time_s": columns["time_s"],
            "visual_m": visual_m - visual_m[0],
            "odometry_m": [p if p is None else p[:2] - visual_m[0] for p in columns["odometry"]],
            "length_m": self._length_m,
            "translation_error": error_m / distance_m if distance_m else None,
            "rotation_deg_per_s": math.degrees(angular_rate / count) if count else None,
        }
