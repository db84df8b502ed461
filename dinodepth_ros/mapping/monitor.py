"""Decides whether a camera's obstacle scan is current enough to steer by (`~/blind`)."""

import math

from dinodepth_ros.core.status import Status
from dinodepth_ros.mapping.local_map import FrameResult
from dinodepth_ros.mapping.obstacles import ObstacleScan

SCAN_TIMEOUT_S, MAX_LATENCY_S = 0.6, 1.0


class ScanMonitor:
    """Times are on the robot's clock."""

    def __init__(self) -> None:
        self.failure_reason = ""  # why the last metric depth gave no scan
        self._stamp_ns, self._scan_s = -1, -math.inf

    def is_blind(self, now_s: float, rejected_ns: int) -> bool:
        """`rejected_ns` is the stamp of the newest frame that is known to get no depth."""
        return rejected_ns >= self._stamp_ns or abs(now_s - self._scan_s) > SCAN_TIMEOUT_S

    def validate_scan(
        self, result: FrameResult, now_s: float, latency_s: float, rejected_ns: int
    ) -> ObstacleScan | None:
        """Return the result's scan, unless it is missing or stale."""
        self._stamp_ns, self._scan_s, self.failure_reason = result.depth.stamp_ns, -math.inf, ""
        # The image may have been old on arrival.
        latency_s += max(0.0, result.depth.frame.calibration.odometry_lead_s)
        if isinstance(result.scan, Status):
            self.failure_reason = f"no scan without {result.scan.reason}"
        elif result.scan and latency_s > MAX_LATENCY_S:
            self.failure_reason = f"no scan, as depth is {latency_s:.1f} s old"
        elif result.scan:
            self._scan_s = now_s
            return None if self.is_blind(now_s, rejected_ns) else result.scan
        return None
