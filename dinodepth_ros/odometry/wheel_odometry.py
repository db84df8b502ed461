"""Monitors wheel odometry: detects its jumps, and updates its time offset, noise and gate."""

from collections.abc import Callable, Sequence

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.se3 import (
    compute_motion_norms,
    compute_rotation_angles,
    from_vector,
    invert_pose,
    to_vector,
)
from dinodepth_ros.odometry.odometry_factors import OdometryNoiseModel
from dinodepth_ros.odometry.odometry_gate import OdometryMeasurements
from dinodepth_ros.odometry.online_calibration import TimeOffsetEstimator
from dinodepth_ros.odometry.parameters import MONITOR, MOTION_NOISE, ODOMETRY_NOISE
from dinodepth_ros.odometry.sliding_window import (
    Keyframe,
    SlidingWindow,
    compute_odometry_delta,
    compute_odometry_deltas,
)
from dinodepth_ros.odometry.sliding_window_estimator import TrackingResult
from dinodepth_ros.odometry.submap import Submap

OdometryLookup = Callable[[int], Pose | None]  # odom_from_base at an odometry stamp
# The values of `odometry` in the diagnostics.
STATE_CONSISTENT, STATE_UNCHECKED = "agrees", "unchecked"
STATE_SLIP, STATE_JUMP, STATE_GAP = "slip", "jump or reset", "gap"


def complete_planar_delta(delta: Pose, visual: Pose, older: Keyframe, newer: Keyframe) -> Pose:
    """Return odometry's `delta`, with the roll and pitch of `visual` if it has none of its own.

    On a ramp or a threshold the base tilts, which moves the camera by its height times the angle.
    """
    base_delta, base_visual = (
        older.base_from_camera @ pose @ invert_pose(newer.base_from_camera)
        for pose in (delta, visual)
    )
    if np.hypot(*base_delta[2, :2]) > MONITOR.max_planar_tilt_rad:
        return delta
    tilt = to_vector(invert_pose(base_delta) @ base_visual) * (0, 0, 0, 1, 1, 0)
    completed = base_delta @ from_vector(tilt)
    return np.asarray(invert_pose(older.base_from_camera) @ completed @ newer.base_from_camera)


class OdometryMonitor:
    def __init__(self, lookup_odometry: OdometryLookup) -> None:
        self.time_offset_estimator, self.noise_model = TimeOffsetEstimator(), OdometryNoiseModel()
        self.state = STATE_UNCHECKED
        self._lookup_odometry = lookup_odometry
        self._inlier_delta: Pose | None = None  # since the last keyframe, if it passed the gate
        self._has_offset_changed = False

    @property
    def offset_ns(self) -> int:
        return round(self.time_offset_estimator.offset_s * 1e9)

    def assign_odometry(self, current: Keyframe, earlier: Sequence[Keyframe]) -> None:
        """Set the odometry fields of `current`, and the `earlier` poses if the offset changed."""
        for frame in (current, *earlier) if self._has_offset_changed else (current,):
            odom_from_base = self._lookup_odometry(frame.stamp_ns + self.offset_ns)
            if odom_from_base is not None:
                frame.odom_from_camera = odom_from_base @ frame.base_from_camera
        self._has_offset_changed = False
        if not earlier:
            return
        previous = earlier[-1]
        current.odometry_jump_count = previous.odometry_jump_count
        if (delta := compute_odometry_delta(previous, current)) is None:
            return
        elapsed_s, period_s = current.compute_elapsed_s(previous), MONITOR.min_derivative_period_s
        speed, angular_rate = compute_motion_norms(to_vector(delta)) / elapsed_s
        acceleration = (speed - previous.speed_m_per_s) / max(elapsed_s, period_s)
        if (
            acceleration > MONITOR.max_acceleration_m_per_s2
            or speed > MONITOR.max_speed_m_per_s
            or angular_rate * min(elapsed_s / period_s, 1) > MONITOR.max_rate_rad_per_s
        ):
            current.odometry_jump_count += 1
            return
        current.speed_m_per_s = speed
        if np.isnan(previous.speed_m_per_s):
            previous.speed_m_per_s = speed
        if max(speed, angular_rate) < MONITOR.max_stationary_speed:
            current.stationary_duration_s = previous.stationary_duration_s + elapsed_s

    def check_consistency(self, submap: Submap, result: TrackingResult, previous: Keyframe) -> None:
        """Update `state`, the time offset and the gate of `submap` with its current frame."""
        window, current, gate = submap.estimator.window, submap.current_frame, submap.odometry_gate
        gate.apply_landmark_loss(result.landmark_loss_fraction)
        delta, self._inlier_delta = compute_odometry_delta(previous, current), None
        if delta is None or result.relative_pose_covariances is None:
            self.time_offset_estimator.clear_samples()
            is_consistent = gate.scale.is_converged and not gate.is_inconsistent
            self.state = STATE_CONSISTENT if is_consistent else STATE_UNCHECKED
            if delta is None:
                has_jumped = current.odometry_jump_count != previous.odometry_jump_count
                self.state = STATE_JUMP if has_jumped else STATE_GAP
            return
        elapsed_s = current.compute_elapsed_s(previous)
        visual = to_vector(result.previous_from_camera)
        self._has_offset_changed = self.time_offset_estimator.add_sample(
            elapsed_s, visual, to_vector(delta)
        )
        steps = self._build_measurements(window, result.relative_pose_covariances, current)
        length = np.linalg.norm(visual[:3]) - MONITOR.max_stationary_parallax * steps.median_range
        independent_fraction = min(max(length, 0) / (steps.visual_length.sum() + 1e-9), 1)
        if len(steps) and gate.update_scale(steps, independent_fraction, elapsed_s)[-1]:
            self._inlier_delta = compute_odometry_delta(window.keyframes[-1], current)
        state = STATE_CONSISTENT if gate.scale.is_converged else STATE_UNCHECKED
        self.state = STATE_SLIP if gate.is_inconsistent else state

    def compute_translation_scale(self, submap: Submap) -> float:
        """Return the factor that fuses the distance since the last keyframe with odometry's."""
        translation = submap.estimator.window.keyframe_from_camera[-1, :3, 3]
        visual_m = np.linalg.norm(translation) * submap.scale.meters_per_unit
        if self._inlier_delta is None or visual_m < ODOMETRY_NOISE.min_sigma_m:
            return 1.0
        odometry_m = np.linalg.norm(self._inlier_delta[:3, 3])
        crossover_m = ODOMETRY_NOISE.min_sigma_m / MOTION_NOISE.length_sigma
        gain = odometry_m**2 / (odometry_m**2 + crossover_m**2)
        return float(1 + gain * (odometry_m / visual_m - 1))

    def needs_keyframe(self, submap: Submap) -> bool:
        """End a step that odometry does not span, so that the next can be gated."""
        keyframe, current = submap.estimator.window.keyframes[-1], submap.current_frame
        has_odometry = current.odom_from_camera is not None
        return has_odometry and compute_odometry_delta(keyframe, current) is None

    def update_noise_model(self, window: SlidingWindow, current: Keyframe) -> None:
        if self._inlier_delta is not None and window.has_keyframe_baseline():
            visual, up = window.keyframe_from_camera[-1], current.base_from_camera[2, :3]
            elapsed_s = current.compute_elapsed_s(window.keyframes[-1])
            self.noise_model.update_estimate(visual, self._inlier_delta, up, elapsed_s)

    def _build_measurements(
        self, window: SlidingWindow, covariances: Array, current: Keyframe
    ) -> OdometryMeasurements:
        frames = [*window.keyframes, current]
        deltas = compute_odometry_deltas(frames)
        indices = [index for index, delta in enumerate(deltas) if delta is not None]
        visual = window.compute_relative_poses()[indices]
        odometry = np.array([deltas[index] for index in indices]).reshape(-1, 4, 4)
        for row, index in enumerate(indices):
            odometry[row] = complete_planar_delta(
                odometry[row], visual[row], frames[index], frames[index + 1]
            )
        age_ns = np.array([current.stamp_ns - frame.stamp_ns for frame in frames])
        period_s = np.minimum(-np.diff(age_ns) / 1e9, MONITOR.max_acceleration_period_s)
        limit = MONITOR.max_acceleration_m_per_s2 * period_s
        speed_change = np.diff([frame.speed_m_per_s for frame in frames]).clip(-limit, limit)
        offset_error_m = self.time_offset_estimator.sigma_s * np.nan_to_num(speed_change)
        rotation_residual = visual[:, :3, :3] @ odometry[:, :3, :3].transpose(0, 2, 1)
        return OdometryMeasurements(
            visual_translation=visual[:, :3, 3],
            visual_sigma=np.sqrt(covariances[indices, :3, :3].trace(0, 1, 2)),
            odometry_translation_m=odometry[:, :3, 3],
            time_offset_error_m=offset_error_m[indices],
            rotation_rad=compute_rotation_angles(visual[:, :3, :3]),
            rotation_residual_rad=compute_rotation_angles(rotation_residual),
            age_s=age_ns[indices] / 1e9,
            median_range=1 / window.compute_median_inverse_range(),
        )
