"""Metric anchors that need no motion: from the ground plane and from a range sensor."""

from collections.abc import Sequence

import numpy as np

from dinodepth_ros.core.settings import Settings
from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.core.types import Anchors, MotionEstimate, RangeScan, TrackedFrame
from dinodepth_ros.depth.anchors import (
    GROUND_TILT_MISMATCH,
    NO_GROUND,
    GroundNormalEstimator,
    GroundObservation,
    compute_ground_anchors,
    compute_range_anchors,
)
from dinodepth_ros.depth.fusion import RelativeDepth
from dinodepth_ros.depth.scale_filter import Sensor
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.se3 import invert_pose, transform_points
from dinodepth_ros.pipeline.parameters import SCALE_SOURCES
from dinodepth_ros.pipeline.transforms import RobotTransforms

FOOTPRINT_FRAME = "base_footprint"  # on the ground, by REP 120


class ScaleSources:
    def __init__(
        self, settings: Settings, transforms: RobotTransforms, range_scans: Sequence[RangeScan]
    ) -> None:
        self._settings, self._transforms, self._range_scans = settings, transforms, range_scans
        self._ground_normal = GroundNormalEstimator()
        self._mean_up: tuple[int, int, Array] = -1, 0, np.zeros(3)  # map_id, stamp_ns, vector
        self._tilted_ns = -SCALE_SOURCES.tilted_ground_timeout_ns

    def add_translation(self, parallax: Array) -> None:
        """`parallax` is the camera's translation in the base frame, over the median range."""
        self._ground_normal.add_translation(parallax)

    def compute_anchors(
        self, frame: TrackedFrame, relative: RelativeDepth, estimate: MotionEstimate
    ) -> dict[Sensor, Anchors | Status]:
        """Return an entry for the range sensor, if one is configured."""
        if not self._settings.range_topic:
            return {}
        return {Sensor.RANGES: self._compute_range_anchors(frame, relative, estimate.metric_twist)}

    def observe_ground(
        self, frame: TrackedFrame, relative: RelativeDepth, estimate: MotionEstimate
    ) -> GroundObservation | None:
        """Return None unless `camera_height` is set, or the base moves as a ground vehicle does."""
        normal = self._ground_normal
        if not (self._settings.camera_height or normal.is_driving):
            return None
        down = normal.compute_down_vector() @ frame.extrinsics[:3, :3]
        is_steady = self._update_recent_tilt(frame, estimate) < SCALE_SOURCES.max_recent_tilt_rad
        is_tilt_known = self._settings.camera_height or (normal.is_converged and is_steady)
        anchors = compute_ground_anchors(relative, down) if is_tilt_known else NO_GROUND
        if anchors is GROUND_TILT_MISMATCH:
            self._tilted_ns = frame.stamp_ns
        if abs(frame.stamp_ns - self._tilted_ns) < SCALE_SOURCES.tilted_ground_timeout_ns:
            anchors = GROUND_TILT_MISMATCH
        return GroundObservation(down, anchors, *self._lookup_height(frame))

    def _update_recent_tilt(self, frame: TrackedFrame, estimate: MotionEstimate) -> float:
        """Return the angle between the base's z axis and its recent mean, in the map."""
        up = estimate.map_from_camera[:3, :3] @ frame.extrinsics[2, :3]
        map_id, stamp_ns, mean = self._mean_up
        elapsed_s = abs(frame.stamp_ns - stamp_ns) / 1e9
        decay = np.exp(-elapsed_s / SCALE_SOURCES.tilt_time_constant_s)
        weight = decay if map_id == estimate.map_id else 0
        self._mean_up = estimate.map_id, frame.stamp_ns, up + weight * (mean - up)
        return float(np.linalg.norm(self._mean_up[2] - up))

    def _lookup_height(self, frame: TrackedFrame) -> tuple[float, float]:
        """Return the camera's height, and the prior probability that it is above the ground."""
        if self._settings.camera_height:
            return self._settings.camera_height, 1.0
        height_m, probability = frame.extrinsics[2, 3], SCALE_SOURCES.base_on_ground_probability
        prefix, slash, _ = frame.base_frame.rpartition("/")
        footprint_frame = prefix + slash + FOOTPRINT_FRAME
        footprint = self._transforms.lookup_base_transform(footprint_frame, frame.stamp_ns)
        if footprint is not None:
            height_m -= footprint[2, 3]
            probability = SCALE_SOURCES.footprint_on_ground_probability
        return float(height_m) if height_m > SCALE_SOURCES.min_height_m else 0.0, probability

    def _compute_range_anchors(
        self, frame: TrackedFrame, relative: RelativeDepth, twist: Array
    ) -> Anchors | Status:
        """Deskew the nearest scan to the image's stamp, at the camera's constant `twist`."""
        stamp_ns, topic = frame.stamp_ns, self._settings.range_topic
        scan = min(self._range_scans, key=lambda scan: abs(scan.stamp_ns - stamp_ns), default=None)
        if scan is None or abs(scan.stamp_ns - stamp_ns) > SCALE_SOURCES.max_range_age_ns:
            reason = f"readings on {topic} at the image's time"
            return Status(StatusCode.NO_RANGE_READINGS, reason, topics=(topic,))
        base_from_sensor = self._transforms.lookup_base_transform(scan.sensor_frame, scan.stamp_ns)
        if base_from_sensor is None:
            reason = f"TF from {frame.base_frame} to {scan.sensor_frame}"
            return Status(StatusCode.NO_TRANSFORM, reason)
        points_m = transform_points(invert_pose(frame.extrinsics) @ base_from_sensor, scan.points_m)
        delay_s = (scan.stamp_ns - stamp_ns) / 1e9 + scan.delay_s
        points_m += delay_s[:, None] * (twist[:3] + np.cross(twist[3:], points_m))
        return compute_range_anchors(points_m, relative, is_single_beam=scan.is_single_beam)
