"""The content of `/diagnostics`: counters, rates, the scale's source and the status."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.core.status import OK, Status, StatusCode
from dinodepth_ros.core.types import OnlineCalibration
from dinodepth_ros.depth.fusion import MetricDepth
from dinodepth_ros.depth.parameters import SCALE
from dinodepth_ros.depth.result import DepthResult
from dinodepth_ros.inference.session import BackendStatus
from dinodepth_ros.odometry.wheel_odometry import STATE_GAP, STATE_JUMP, STATE_SLIP

STALL_TIMEOUT_S = 2.0


class DiagnosticLevel(IntEnum):  # the values of diagnostic_msgs/DiagnosticStatus
    OK = 0
    WARN = 1
    ERROR = 2


@dataclass(frozen=True)
class DiagnosticStatus:
    level: DiagnosticLevel
    message: str
    hardware_id: str
    values: dict[str, str]

    @property
    def deduplication_key(self) -> str:
        """The message without its numbers, so that a log does not repeat it."""
        return re.sub(r"[-+]?\d+", "", self.message)


def summarize_rig(
    cameras: Mapping[str, DiagnosticStatus], warnings: Sequence[str]
) -> DiagnosticStatus:
    """`cameras` is keyed by camera name."""
    failed = [name for name, status in cameras.items() if status.values["awaiting"]]
    groups = defaultdict(list)
    for name, status in cameras.items():
        if status.level != DiagnosticLevel.OK:
            groups[status.deduplication_key].append(name)
    summary = f"{len(cameras) - len(failed)} of {len(cameras)} cameras publish metric depth"
    causes = [f"{', '.join(names)}: {cameras[names[0]].message}" for names in groups.values()]
    level = max(*(status.level for status in cameras.values()), DiagnosticLevel(bool(warnings)))
    hardware_id = next(iter(cameras.values())).hardware_id
    values = {"cameras": str(len(cameras)), "without_depth": ", ".join(failed)}
    return DiagnosticStatus(level, "; ".join([summary, *causes, *warnings]), hardware_id, values)


def _format_estimate(key: str, sigma_key: str, estimate: ScaleEstimate) -> dict[str, str]:
    if estimate.sigma > SCALE.max_known_sigma:
        return {key: "nan", sigma_key: "nan"}
    return {key: f"{estimate.meters_per_unit:.3f}", sigma_key: f"{estimate.sigma:.3f}"}


class DiagnosticsCollector:
    """One camera's diagnostics. Times are in seconds, on any one monotonic clock."""

    def __init__(self, image_topic: str, info_topic: str) -> None:
        self.image_count = self.result_count = self.metric_result_count = self.pose_count = 0
        self.dropped_frame_count = self.bad_message_count = self.restart_count = 0
        self.status = OK  # of the last result
        self.status_counts: Counter[StatusCode] = Counter()  # of the results without metric depth
        self.reasons: dict[StatusCode, str] = {}  # the latest of each code
        self.last_bad_message = ""
        self._image_topic, self._info_topic, self._calibration_error = image_topic, info_topic, ""
        self._depth: MetricDepth | None = None
        self._calibration, self._latency_s = OnlineCalibration(), 0.0
        self._odometry_fault = ""  # latched until the next report
        self._image_s = self._result_s = self._metric_s = self._bad_message_s = -math.inf
        self._reported = -math.inf, 0, 0  # time, image_count, metric_result_count

    def count_image(self, now_s: float, calibration_error: str) -> None:
        self.image_count += 1
        self._image_s, self._calibration_error = now_s, calibration_error

    def count_bad_message(self, cause: str, now_s: float) -> None:
        self.bad_message_count += 1
        self.last_bad_message, self._bad_message_s = cause, now_s

    def count_result(self, result: DepthResult, now_s: float, latency_s: float) -> None:
        self.result_count += 1
        self._result_s, self._latency_s = now_s, latency_s
        self._calibration, depth = result.frame.calibration, result.metric_depth
        if self._calibration.odometry_state in (STATE_GAP, STATE_JUMP, STATE_SLIP):
            self._odometry_fault = self._calibration.odometry_state
        if isinstance(depth, Status):
            self.status, self._depth = depth, None
            self.status_counts[depth.code] += 1
            self.reasons[depth.code] = depth.reason
            if depth.code is StatusCode.NO_CALIBRATION:
                cause = self._calibration_error or "it came later"
                self.reasons[depth.code] = f"calibration: {cause}"
        else:
            self.status, self._depth = OK, depth
            self.metric_result_count += 1
            self._metric_s = now_s - depth.age_s

    def build_status(
        self,
        now_s: float,
        backend: BackendStatus,
        hints: Mapping[str, str],
        warnings: Sequence[str],
    ) -> DiagnosticStatus:
        """Rates are since the previous call. `hints` explain inactive topics, by topic."""
        status = self._determine_status(now_s, backend.activity)
        odometry_fault, self._odometry_fault = self._odometry_fault, ""
        depth, calibration = self._depth if status is OK else None, self._calibration
        has_warning = status is not OK or odometry_fault or backend.warning or warnings
        level = (
            DiagnosticLevel.ERROR if backend.fallback_error else DiagnosticLevel(bool(has_warning))
        )
        previous_s, image_count, metric_result_count = self._reported
        self._reported = now_s, self.image_count, self.metric_result_count
        elapsed_s = max(now_s - previous_s, 1e-9)
        values = {
            "awaiting": status.reason,
            "status_code": status.code.name.lower(),
            "scale_source": depth.source if depth else "none",
            "scale_sigma": f"{depth.scale_sigma:.3f}" if depth else "nan",
            "scale_age_s": f"{now_s - self._metric_s:.2f}",
            "carried_ms": f"{depth.age_s * 1e3:.0f}" if depth else "nan",
            "anchors": str(depth.anchor_count if depth else 0),
            "odometry": odometry_fault or calibration.odometry_state,
            "clock_offset_ms": f"{calibration.time_offset_s * 1e3:.0f}",
            "clock_offset_sigma_ms": f"{calibration.time_offset_sigma_s * 1e3:.0f}",
            "odometry_lead_ms": f"{calibration.odometry_lead_s * 1e3:.0f}",
            "shutter_readout_ms": f"{calibration.readout_s * 1e3:.0f}",
            **_format_estimate("wheel_factor", "wheel_factor_sigma", calibration.wheel_factor),
            **_format_estimate("camera_height_m", "camera_height_sigma", calibration.camera_height),
            "network_build": backend.variant,
            "image_rate_hz": f"{(self.image_count - image_count) / elapsed_s:.1f}",
            "depth_rate_hz": f"{(self.metric_result_count - metric_result_count) / elapsed_s:.1f}",
            "latency_ms": f"{self._latency_s * 1e3:.0f}",
            "dropped_frames": str(self.dropped_frame_count),
            "bad_messages": str(self.bad_message_count),
            "restarts": str(self.restart_count),
            "last_bad_message": self.last_bad_message,
        }
        parts = [
            backend.fallback_error,
            backend.warning,
            odometry_fault and f"odometry: {odometry_fault}",
            "publishing metric depth" if status is OK else f"waiting for {status.reason}",
            *(hints.get(topic) for topic in status.topics),
            *warnings,
        ]
        return DiagnosticStatus(level, "; ".join(filter(None, parts)), backend.backend, values)

    def _determine_status(self, now_s: float, activity: str) -> Status:
        """Return the most upstream reason why there is no metric depth, or OK."""
        is_recent = now_s - self._bad_message_s < STALL_TIMEOUT_S
        cause = f" ({self.last_bad_message})" if is_recent else ""
        if activity:
            return Status(StatusCode.NETWORK_LOADING, f"the network: {activity}")
        if now_s - self._image_s > STALL_TIMEOUT_S:
            reason = f"images on {self._image_topic}{cause}"
            return Status(StatusCode.NO_IMAGES, reason, topics=(self._image_topic,))
        if self._calibration_error:
            reason = f"calibration: {self._calibration_error}"
            return Status(StatusCode.NO_CALIBRATION, reason, topics=(self._info_topic,))
        if now_s - self._result_s > STALL_TIMEOUT_S:
            reason = f"the network, which is slow or stuck: try dinodepth doctor{cause}"
            return Status(StatusCode.NETWORK_STALLED, reason)
        return OK if self.status is OK else replace(self.status, reason=self.status.reason + cause)
