"""One camera's results: counts over all frames, and sampled diagnostics and thumbnails."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.datasets.bags.reader import BagReader
from dinodepth_ros.odometry.wheel_odometry import (
    STATE_CONSISTENT,
    STATE_GAP,
    STATE_JUMP,
    STATE_SLIP,
)
from dinodepth_ros.ros.encoding import (
    COLOR_TOPIC,
    DEPTH_INFO_TOPIC,
    DEPTH_TOPIC,
    POINTS_TOPIC,
    PREVIEW_TOPIC,
    SIGMA_TOPIC,
)
from dinodepth_ros.tools.report.recorded_poses import RecordedPoses
from dinodepth_ros.tools.report.scoring import DepthScorer
from dinodepth_ros.tools.report.thumbnails import ThumbnailSampler
from dinodepth_ros.tools.report.time_series import TimeSeries

CAMERA_TOPICS = COLOR_TOPIC, DEPTH_TOPIC, DEPTH_INFO_TOPIC, POINTS_TOPIC, PREVIEW_TOPIC, SIGMA_TOPIC
ESTIMATED_KEYS = (
    "clock_offset_ms",
    "clock_offset_sigma_ms",
    "shutter_readout_ms",
    "wheel_factor",
    "wheel_factor_sigma",
    "camera_height_m",
    "camera_height_sigma",
)


@dataclass
class StatusOccurrence:
    """Counted over all frames, because a decimated series may miss the status."""

    first_s: float
    frame_count: int = 0
    reason: str = ""  # the latest


class CameraLog:
    def __init__(
        self, bag: BagReader, settings: Settings, camera_index: int, poses: RecordedPoses
    ) -> None:
        self.topic = settings.image_topics[camera_index]
        self.name = settings.camera_names[camera_index] if settings.is_rig else ""
        self.diagnostic_values: dict[str, str] = {}  # the latest
        self.frame_count = self.metric_frame_count = 0
        self.has_consistent_odometry = False  # and depth, in the last frame
        self.odometry_faults: dict[str, StatusOccurrence] = {}  # by state
        self.series = TimeSeries()
        self.scorer = DepthScorer(bag, settings.select_camera(camera_index), self.topic)
        self.thumbnails = ThumbnailSampler(bag, settings, self.topic)
        self._statuses: dict[str, StatusOccurrence] = {}  # by `status_code`
        self._poses = poses
        self._first_depth_s: float | None = None

    def get_diagnostic_value(self, name: str) -> float:
        return float(self.diagnostic_values.get(name, math.nan))

    def get_sorted_statuses(self) -> list[tuple[str, StatusOccurrence]]:
        """Return (status code, occurrence), the most frequent first."""
        return sorted(self._statuses.items(), key=lambda item: -item[1].frame_count)

    def add_frame(
        self, time_s: float, stamp_ns: int, messages: Mapping[str, Any], *, is_scan_invalid: bool
    ) -> None:
        """`messages` are one frame's, by topic."""
        diagnostics, has_depth = self.diagnostic_values, DEPTH_TOPIC in messages
        odometry_state = diagnostics.get("odometry", "none")
        reason = "" if has_depth else diagnostics.get("awaiting", "")
        self.frame_count += 1
        self.metric_frame_count += has_depth
        self.has_consistent_odometry = has_depth and odometry_state == STATE_CONSISTENT
        if reason:
            _count_occurrence(self._statuses, diagnostics["status_code"], time_s).reason = reason
        if odometry_state in (STATE_GAP, STATE_JUMP, STATE_SLIP):
            _count_occurrence(self.odometry_faults, odometry_state, time_s)
        base_from_camera = None
        if has_depth:
            self._first_depth_s = time_s if self._first_depth_s is None else self._first_depth_s
            self.scorer.add_frame(time_s, stamp_ns, messages)
            base_from_camera = self._poses.lookup_extrinsics(messages[DEPTH_TOPIC].header)
        self.thumbnails.add_frame(time_s, stamp_ns, messages, base_from_camera, reason)
        self.series.append_row(
            time_s=time_s,
            source=diagnostics.get("scale_source", "none") if has_depth else "none",
            odometry=odometry_state,
            scan="invalid" if is_scan_invalid else "valid",
            scale_sigma=self.get_diagnostic_value("scale_sigma") if has_depth else None,
            clock_offset_ms=self.get_diagnostic_value("clock_offset_ms"),
            odometry_lead_ms=self.get_diagnostic_value("odometry_lead_ms"),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "topic": self.topic,
            "first_depth_s": self._first_depth_s,
            "statuses": [vars(status) for _, status in self.get_sorted_statuses()[:5]],
            "online_calibration": {
                name: self.get_diagnostic_value(name) for name in ESTIMATED_KEYS
            },
            "series": self.series.to_columns(),
            "ground_truth": self.scorer.to_dict(),
            "thumbnails": self.thumbnails.to_list(),
        }


def _count_occurrence(
    occurrences: dict[str, StatusOccurrence], key: str, time_s: float
) -> StatusOccurrence:
    occurrence = occurrences.setdefault(key, StatusOccurrence(time_s))
    occurrence.frame_count += 1
    return occurrence
