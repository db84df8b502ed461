"""Relocalization of a stationary camera in a snapshot of its best submap, after an occlusion."""

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import compute_motion_norms, to_vector
from dinodepth_ros.odometry.odometry_factors import OdometryNoiseModel
from dinodepth_ros.odometry.parameters import RELOCALIZATION
from dinodepth_ros.odometry.sliding_window import Keyframe, compute_odometry_delta
from dinodepth_ros.odometry.sliding_window_estimator import TrackingResult
from dinodepth_ros.odometry.submap import Submap


class Relocalizer:
    def __init__(self) -> None:
        self._snapshot: Submap | None = None
        self._attempt_ns = 0

    def update_snapshot(self, submap: Submap) -> None:
        snapshot, frame = self._snapshot, submap.current_frame
        if not submap.odometry_gate.scale.is_converged:
            return
        if snapshot and _is_stationary(compute_odometry_delta(snapshot.current_frame, frame)):
            age_ns = frame.stamp_ns - snapshot.current_frame.stamp_ns
            is_stale = age_ns > RELOCALIZATION.refresh_period_ns
            min_ratio = RELOCALIZATION.degraded_ratio if is_stale else 1
            if submap.triangulated_count < snapshot.triangulated_count * min_ratio:
                return
        self._snapshot = submap.copy()

    def try_relocalize(
        self, submap: Submap | None, frame: Keyframe, image: Array, noise: OdometryNoiseModel
    ) -> tuple[Submap, TrackingResult, Keyframe] | None:
        """Track `frame` in a copy of the snapshot, if `submap` is missing or degraded.

        Return that copy, its result and the frame it tracked from, if it is better than `submap`.
        """
        snapshot, triangulated_count = self._snapshot, -1
        if submap and submap.odometry_gate.scale.is_converged:
            triangulated_count = submap.triangulated_count
        if (
            snapshot is None
            or triangulated_count >= RELOCALIZATION.degraded_ratio * snapshot.triangulated_count
            or frame.stamp_ns - self._attempt_ns < RELOCALIZATION.retry_period_ns
            or not _is_stationary(compute_odometry_delta(snapshot.current_frame, frame))
        ):
            return None
        self._attempt_ns, restored, twist = frame.stamp_ns, snapshot.copy(), frame.twist
        result = restored.track_frame(frame, image, noise)
        frame.twist = twist  # not the mean since the snapshot
        is_better = (
            restored.triangulated_count > RELOCALIZATION.min_improvement_ratio * triangulated_count
        )
        if not (result and is_better and restored.scale.is_converged):
            return None
        is_stationary = _is_stationary(result.previous_from_camera, restored.scale.meters_per_unit)
        return (restored, result, snapshot.current_frame) if is_stationary else None


def _is_stationary(delta: Pose | None, meters_per_unit: float = 1) -> bool:
    if delta is None:
        return False
    length, angle_rad = compute_motion_norms(to_vector(delta))
    is_near = length * meters_per_unit < RELOCALIZATION.max_translation_m
    return bool(is_near and angle_rad < RELOCALIZATION.max_rotation_rad)
