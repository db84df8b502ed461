"""Detects two sources that publish one odometry topic, or one link of TF."""

import math
from collections import deque
from itertools import islice

import numpy as np

from dinodepth_ros.geometry.arrays import Pose
from dinodepth_ros.odometry.parameters import MONITOR
from dinodepth_ros.pipeline.parameters import ODOMETRY_SOURCES

# The translation, then the rotation matrix over sqrt(2), so that a radian counts as a meter.
Point = list[float]


class MultipleSourceDetector:
    """Counts excursions: the pose jumps, and then returns to its earlier trajectory.

    A reset never returns, a repeated pose never leaves, and noise has no constant offset. Samples
    are compared in order of arrival, since the sources may share stamps or have different clocks.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[int, Point]] = deque(maxlen=ODOMETRY_SOURCES.history_length)
        self._excursion: Point | None = None
        self._excursion_count = 0
        self._excursion_ns = 0

    def has_multiple_sources(self, now_ns: int) -> bool:
        is_confirmed = self._excursion_count >= ODOMETRY_SOURCES.min_excursion_count
        return is_confirmed and not self._has_expired(now_ns)

    def add_pose(self, stamp_ns: int, pose: Pose, now_ns: int) -> None:
        """`now_ns` is the time of arrival on any one clock, or 0 if that is not yet known."""
        point = [*pose[:3, 3].tolist(), *(pose[:3, :3].ravel() / math.sqrt(2)).tolist()]
        is_late = bool(self._samples) and stamp_ns <= self._samples[0][0]
        if is_late and (stamp_ns, point) in self._samples:  # a copy, as from a relay
            return
        if excursion := self._find_excursion(stamp_ns, point):
            self._count_excursion(excursion, now_ns)
        self._samples.appendleft((stamp_ns, point))

    def _find_excursion(self, stamp_ns: int, point: Point) -> Point | None:
        """Return the jump from the previous sample, if `point` is much nearer to an earlier one."""
        if not self._samples:
            return None
        previous = self._samples[0][1]
        if (distance := math.dist(point, previous)) < ODOMETRY_SOURCES.min_offset:
            return None
        for earlier_ns, earlier in islice(self._samples, 1, ODOMETRY_SOURCES.max_burst_length + 1):
            if math.dist(point, earlier) < ODOMETRY_SOURCES.max_return_fraction * distance:
                elapsed_s = (stamp_ns - earlier_ns) / 1e9
                reachable = MONITOR.max_acceleration_m_per_s2 * elapsed_s**2 / 8  # out and back
                if distance > ODOMETRY_SOURCES.min_offset + reachable:
                    return [new - old for new, old in zip(point, previous, strict=True)]
        return None

    def _count_excursion(self, excursion: Point, now_ns: int) -> None:
        offset = math.hypot(*excursion)
        is_repeated = offset > ODOMETRY_SOURCES.max_noise or self.has_multiple_sources(now_ns)
        if self._excursion is not None:
            difference = min(
                np.linalg.norm(np.add(excursion, np.multiply(sign, self._excursion)))
                for sign in (-1, 1)
            )
            is_repeated |= bool(difference < ODOMETRY_SOURCES.max_return_fraction * offset)
        if not is_repeated or self._has_expired(now_ns):
            self._excursion_count = 0
        self._excursion_count += 1
        self._excursion, self._excursion_ns = excursion, now_ns

    def _has_expired(self, now_ns: int) -> bool:
        self._excursion_ns = self._excursion_ns or now_ns
        return abs(now_ns - self._excursion_ns) > ODOMETRY_SOURCES.timeout_ns
