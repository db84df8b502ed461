"""Why there is no metric scale: sources that contradict each other, or that lack an input."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.core.status import NO_PARALLAX, NO_SCALE_SOURCE, Status, StatusCode
from dinodepth_ros.core.types import Anchors
from dinodepth_ros.depth.parameters import SCALE
from dinodepth_ros.depth.scale_filter import SOURCE_NAMES, Sensor


class ConflictLatch:
    """Holds a conflict until both sources agree, or for a timeout if one of them disappears."""

    def __init__(self) -> None:
        self.status: Status | None = None
        self._stamp_ns, self._sources = 0, set[str]()

    def set_conflict(self, stamp_ns: int, sensors: tuple[Sensor, Sensor], log_ratio: float) -> None:
        first, second = sorted(SOURCE_NAMES[sensor] for sensor in sensors)
        reason = f"the {first} and the {second} to agree ({math.expm1(abs(log_ratio)):.0%} apart)"
        self.status = Status(StatusCode.SCALE_CONFLICT, reason)
        self._stamp_ns, self._sources = stamp_ns, {first, second}

    def record_agreement(self, stamp_ns: int, sensors: Iterable[Sensor]) -> None:
        has_expired = abs(stamp_ns - self._stamp_ns) >= SCALE.conflict_timeout_ns
        if has_expired or self._sources <= {SOURCE_NAMES[sensor] for sensor in sensors}:
            self.status = None


def combine_statuses(
    odometry: ScaleEstimate | Status, sources: Mapping[Sensor, Anchors | Status]
) -> Status:
    """List what each configured source lacks. The code is the first one's."""
    statuses = [odometry if isinstance(odometry, Status) else NO_PARALLAX]
    statuses = [status for status in statuses if status != NO_SCALE_SOURCE]
    for sensor, value in sources.items():
        reason = f"the {SOURCE_NAMES[sensor]} to fit the scene's shape"
        statuses += [
            value if isinstance(value, Status) else Status(StatusCode.ALIGNMENT_FAILED, reason)
        ]
    statuses = statuses or [NO_SCALE_SOURCE]  # the pose CNN alone gives no depth
    return replace(
        statuses[0],
        reason="; or ".join(status.reason for status in statuses),
        topics=tuple(topic for status in statuses for topic in status.topics),
    )
