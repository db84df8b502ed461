"""Detects a wrong focal length in turns, as after cropping a sensor without a new calibration.

Two estimates of the error are fused: self-calibration, and the ratio of the image's rotation to
odometry's. The latter alone must be large, since odometry's yaw has a scale error of its own.
"""

import math
from collections import deque

import numpy as np

from dinodepth_ros.core.status import Status, StatusCode
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.robust import compute_median, compute_weighted_median
from dinodepth_ros.geometry.se3 import to_vector
from dinodepth_ros.odometry.parameters import FOCAL_LENGTH
from dinodepth_ros.odometry.self_calibration import measure_focal_length
from dinodepth_ros.odometry.sliding_window import Keyframe, SlidingWindow, compute_odometry_delta

Measurements = deque[tuple[float, float]]  # a log factor and its variance
_MEDIAN_CHI_SQUARED = 0.455  # of one degree of freedom


class FocalLengthCheck:
    def __init__(self, camera_model: CameraModel) -> None:
        self.conflict: Status | None = None
        self._camera_model = camera_model
        self._visual: Measurements = deque(maxlen=FOCAL_LENGTH.history_length)
        self._odometry: Measurements = deque(maxlen=FOCAL_LENGTH.history_length)
        self._log_factor = 0.0  # of the true focal length over the calibrated one
        self._measured_ns = 0  # the end of the last pair of views

    def add_window(self, window: SlidingWindow, current: Keyframe) -> None:
        """Measure from the oldest keyframe since the last measurement, if the camera has turned."""
        is_usable = window.visibility_mask.sum(axis=1) >= FOCAL_LENGTH.min_track_count
        is_usable &= [keyframe.stamp_ns >= self._measured_ns for keyframe in window.keyframes]
        if not is_usable.any():
            return
        index = int(is_usable.argmax())
        keyframe, pose = window.keyframes[index], window.keyframe_from_camera[index]
        delta = compute_odometry_delta(keyframe, current)
        # Roll is independent of the focal length, so only the other two axes count.
        rotations = [to_vector(step)[3:5] for step in (pose, delta) if step is not None]
        if np.linalg.norm(rotations, axis=1).max() < FOCAL_LENGTH.min_rotation_rad:
            return
        self._measured_ns, mask = current.stamp_ns, window.visibility_mask[index]
        # The network gets no frame during a conflict, so the priors are then outdated.
        measurement = measure_focal_length(
            self._camera_model,
            window.observed_bearings[index, mask],
            window.landmarks[mask],
            pose,
            initial_log_factor=self._log_factor if self.conflict else 0.0,
            depth_sigma=FOCAL_LENGTH.outdated_depth_sigma
            if self.conflict
            else FOCAL_LENGTH.depth_sigma,
        )
        self._visual.append((measurement.log_factor, measurement.variance))
        if delta is not None:
            elapsed_s = current.compute_elapsed_s(keyframe)
            self._add_rotations(measurement.rotation[:2], rotations[1], elapsed_s)
        self._update_conflict()

    def _add_rotations(self, visual: Array, odometry: Array, elapsed_s: float) -> None:
        """Take (2,) rotation vectors across the optical axis."""
        product, squared = float(visual @ odometry), float(odometry @ odometry)
        if product > FOCAL_LENGTH.min_axis_cosine * np.linalg.norm(visual) * squared**0.5:
            sigma_rad = FOCAL_LENGTH.min_rotation_sigma_rad
            sigma_rad += FOCAL_LENGTH.drift_sigma_rad_per_s * elapsed_s
            self._odometry.append((math.log(product / squared), sigma_rad**2 / squared))

    def _update_conflict(self) -> None:
        visual, visual_variance = _combine_measurements(self._visual)
        odometry, odometry_variance = _combine_measurements(self._odometry)
        bias_sigma = FOCAL_LENGTH.yaw_scale_sigma if odometry > 0 else FOCAL_LENGTH.skid_sigma
        visual_weight = 1 / (visual_variance + FOCAL_LENGTH.visual_bias_sigma**2)
        odometry_weight = 1 / (odometry_variance + bias_sigma**2)
        if not (weight := visual_weight + odometry_weight):
            return
        log_factor = self._log_factor = (
            visual_weight * visual + odometry_weight * odometry
        ) / weight
        if abs(log_factor) > FOCAL_LENGTH.tolerance + FOCAL_LENGTH.gate_sigmas / weight**0.5:
            reason = (
                f"a calibration that fits the turns: they show {math.exp(log_factor):.1f} times "
                "its focal length, so calibrate this sensor mode"
            )
            self.conflict = Status(StatusCode.FOCAL_LENGTH_CONFLICT, reason)
        elif (
            abs(log_factor) < FOCAL_LENGTH.tolerance and abs(odometry) < FOCAL_LENGTH.max_yaw_error
        ):
            self.conflict = None


def _combine_measurements(measurements: Measurements) -> tuple[float, float]:
    """Return the weighted median and its variance, which is infinite for too few."""
    if len(measurements) < FOCAL_LENGTH.min_measurement_count:
        return 0.0, math.inf
    values, variances = np.array(measurements).T
    weights = 1 / (variances + FOCAL_LENGTH.min_measurement_sigma**2)
    median = compute_weighted_median(values, weights)
    chi_squared = compute_median((values - median) ** 2 * weights) / _MEDIAN_CHI_SQUARED
    return median, float(max(chi_squared, 1) / weights.sum())
