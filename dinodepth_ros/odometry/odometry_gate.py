"""The metric scale of the map from wheel odometry, with validation gating against slip."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dinodepth_ros.core.scale import UNKNOWN_SCALE, ScaleEstimate
from dinodepth_ros.core.status import NO_PARALLAX, Status, StatusCode
from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.odometry.parameters import ADJUSTMENT, GATE, ODOMETRY_NOISE

ODOMETRY_INCONSISTENT = Status(
    StatusCode.ODOMETRY_INCONSISTENT,
    "odometry that agrees with the camera: check the mount, clocks and slip",
)


@dataclass(frozen=True)
class OdometryMeasurements:
    """The window's K steps (relative poses) that have odometry, oldest first."""

    visual_translation: Array  # (K, 3) in map units
    visual_sigma: Array  # (K,)
    odometry_translation_m: Array  # (K, 3)
    time_offset_error_m: Array  # (K,) signed length error, for a time offset of one sigma
    rotation_rad: Array  # (K,)
    rotation_residual_rad: Array  # (K,)
    age_s: Array  # (K,) since each step's start
    median_range: float  # in map units

    def __len__(self) -> int:
        return len(self.visual_translation)

    @cached_property
    def visual_length(self) -> Array:
        return np.asarray(np.linalg.norm(self.visual_translation, axis=1))

    @cached_property
    def odometry_length_m(self) -> Array:
        return np.asarray(np.linalg.norm(self.odometry_translation_m, axis=1))

    @cached_property
    def is_above_noise(self) -> Array:
        min_length_m = GATE.min_odometry_sigmas * ODOMETRY_NOISE.min_sigma_m
        has_parallax = self.visual_length > GATE.min_visual_sigmas * self.visual_sigma
        return np.asarray(has_parallax & (self.odometry_length_m > min_length_m))

    def gate_measurements(self, scale: ScaleEstimate) -> tuple[Array, Array]:
        """Return which steps are inliers of `scale`, and which are informative about it."""
        visual_m = self.visual_translation * scale.meters_per_unit
        lengths_m = np.linalg.norm([visual_m, self.odometry_translation_m], axis=2)
        shorter_m, longer_m = lengths_m.min(axis=0), lengths_m.max(axis=0)
        sigma_m = np.linalg.norm(self._compute_errors_m(scale.meters_per_unit), axis=0)
        gate_m = GATE.gate_sigmas * np.hypot(sigma_m, scale.sigma * shorter_m)
        longitudinal_m = longer_m - shorter_m
        squared_error = ((visual_m - self.odometry_translation_m) ** 2).sum(axis=1)
        lateral_m = np.sqrt(np.abs(squared_error - longitudinal_m**2))
        max_lateral_m = np.hypot(GATE.max_heading_error_rad * shorter_m, GATE.gate_sigmas * sigma_m)
        # A rotation error displaces distant points as a lateral translation does near ones.
        ambiguous_rad = np.minimum(self.rotation_residual_rad, GATE.max_ambiguous_rotation_rad)
        max_lateral_m += ambiguous_rad * self.median_range * scale.meters_per_unit
        is_inlier = longitudinal_m < np.maximum(gate_m, GATE.min_slip_fraction * longer_m)
        is_inlier &= lateral_m < max_lateral_m
        is_inlier &= self.rotation_residual_rad < (
            GATE.max_rotation_error_rad + GATE.max_rotation_error_fraction * self.rotation_rad
        )
        return is_inlier, sigma_m < GATE.max_informative_sigma * longer_m

    def fit_scale(self, mask: Array, meters_per_unit: float) -> ScaleEstimate:
        """Return the weighted length ratio of the steps in `mask`, given an approximate scale."""
        visual, odometry_m = self.visual_length[mask], self.odometry_length_m[mask]
        noise_m, bias_m, offset_m = (e[mask] for e in self._compute_errors_m(meters_per_unit))
        weight = (odometry_m + meters_per_unit * visual) / 2 / (noise_m**2 + bias_m**2)
        total, total_m = weight @ visual, weight @ odometry_m
        if not (total > 0 and total_m > 0):
            return UNKNOWN_SCALE
        sigma_m = math.hypot(np.linalg.norm(weight * noise_m), weight @ bias_m, weight @ offset_m)
        return ScaleEstimate(math.log(total_m / total), (sigma_m / total_m) ** 2)

    def estimate_consensus_scale(self, min_count: int) -> ScaleEstimate:
        """Return the scale of the newest consecutive inliers, if `min_count` are informative."""
        if self.is_above_noise.sum() < min_count:
            return UNKNOWN_SCALE
        median = self._compute_median_scale(min_count + GATE.extra_consensus_step_count)
        is_inlier, is_informative = self.gate_measurements(median)
        mask = np.arange(len(self)) > np.flatnonzero(~is_inlier).max(initial=-1)
        if (mask & is_informative).sum() < min_count:
            return UNKNOWN_SCALE
        return self.fit_scale(mask, median.meters_per_unit)

    def compute_lateral_mask(self) -> Array:
        """Return which visual steps are more than `min_lateral_angle_rad` off odometry's axis."""
        product = np.abs((self.visual_translation * self.odometry_translation_m).sum(axis=1))
        limit = math.cos(GATE.min_lateral_angle_rad) * self.visual_length * self.odometry_length_m
        return np.asarray(self.is_above_noise & (product < limit))

    def is_inconsistent(self) -> bool:
        """Return whether the steps contradict each other at any scale."""
        if self.is_above_noise.sum() >= GATE.min_step_count:
            scale = self._compute_median_scale(len(self))
            is_inlier, is_informative = self.gate_measurements(scale)
            # Without informative steps, as in a pure rotation, that scale is noise.
            return bool(is_informative.sum() >= GATE.min_step_count and not is_inlier.all())
        visual, odometry_m = self.visual_length.sum(), self.odometry_length_m.sum()
        if odometry_m > GATE.moving_odometry_m:
            return bool(visual < GATE.stationary_visual_sigmas * self.visual_sigma.sum())
        has_parallax = visual > GATE.moving_parallax * self.median_range
        return bool(has_parallax and odometry_m < GATE.stationary_odometry_m)

    def _compute_median_scale(self, newest_count: int) -> ScaleEstimate:
        mask = self.is_above_noise
        log_ratio = np.log(self.odometry_length_m[mask] / self.visual_length[mask])
        return ScaleEstimate(compute_median(log_ratio[-newest_count:]), 0.0)

    def _compute_errors_m(self, meters_per_unit: float) -> tuple[Array, Array, Array]:
        """Return the sigmas of length: independent noise, rotation bias and time offset."""
        odometry_m = ODOMETRY_NOISE.distance_sigma * self.odometry_length_m
        visual_m = meters_per_unit * self.visual_sigma
        noise_m = np.hypot(ODOMETRY_NOISE.min_sigma_m + odometry_m, visual_m)
        parallax_m = ADJUSTMENT.false_parallax_per_rad * self.median_range * meters_per_unit
        bias_m = (ODOMETRY_NOISE.sigma_m_per_rad + parallax_m) * self.rotation_rad
        return noise_m, bias_m, self.time_offset_error_m


class OdometryGate:
    """Fuses the inlier steps into `scale`, and holds it while odometry is inconsistent.

    If the outliers fit one candidate scale until a timeout, the scale is acquired again.
    """

    def __init__(self) -> None:
        self.scale = self._candidate_scale = UNKNOWN_SCALE
        self.is_inconsistent = False  # the newest steps are outliers
        self._needs_revalidation = False  # acquisition then requires more steps
        self._retained_fraction = 1.0  # of the landmarks from before the inconsistency
        self._gate_variance = np.inf  # frozen while inconsistent, so that drift admits no slip
        # Durations in motion: that fitted each scale, and that remains before acquisition.
        self._consistent_s = self._candidate_s = self._holdoff_s = 0.0
        self._since_inconsistency_s = np.inf

    @property
    def is_unreliable(self) -> bool:
        return self.is_inconsistent or self._needs_revalidation

    @property
    def rejection_reason(self) -> Status | None:
        has_landmarks = self._retained_fraction > GATE.min_retained_fraction
        if self.scale.is_converged and has_landmarks and not self._has_smaller_candidate:
            return None
        return ODOMETRY_INCONSISTENT if self.is_unreliable else NO_PARALLAX

    @property
    def _has_smaller_candidate(self) -> bool:
        """Slip overestimates the scale, so `scale` may then have been acquired during slip."""
        candidate = self._candidate_scale
        return candidate.is_converged and candidate.log_scale < self.scale.log_scale

    def create_for_new_submap(self) -> "OdometryGate":
        """Return a gate without a scale. Slip persists across a tracking loss."""
        gate = OdometryGate()
        gate._needs_revalidation, gate._holdoff_s = self.is_unreliable, self._holdoff_s
        if self._candidate_scale.is_converged and not self._has_smaller_candidate:
            gate._holdoff_s = GATE.candidate_timeout_s - self._candidate_s
        return gate

    def apply_landmark_loss(self, loss_fraction: float) -> None:
        if self.is_inconsistent:
            self._retained_fraction *= 1 - loss_fraction

    def update_scale(
        self, steps: OdometryMeasurements, independent_fraction: float, elapsed_s: float
    ) -> Array:
        """Return the inlier mask. `independent_fraction` is this frame's part of the distance."""
        moving_s = min(elapsed_s, GATE.max_frame_period_s) * (independent_fraction > 0)
        if self.scale.sigma > GATE.max_scale_sigma:
            return self._acquire_scale(steps, moving_s)
        if not self.is_inconsistent:
            self._gate_variance = self.scale.variance
        prior = ScaleEstimate(self.scale.log_scale, self._gate_variance)
        is_inlier, is_informative = steps.gate_measurements(prior)
        is_recent = np.arange(len(steps)) >= len(steps) - GATE.recent_step_count
        if self._detect_slip(steps.fit_scale(is_inlier & is_recent, prior.meters_per_unit), prior):
            is_inlier &= ~is_recent
        if len(decisive := np.flatnonzero(is_informative | ~is_inlier)):
            self.is_inconsistent = not is_inlier[decisive[-1]]
        if self.is_inconsistent:
            self._since_inconsistency_s = 0.0
            # Lateral slip is rare. More probably the map tracks a crossing object, and is invalid.
            if steps.compute_lateral_mask()[-1] and not is_inlier[-1]:
                self._retained_fraction = 0.0
            self._update_candidate(steps, prior, moving_s)
            return is_inlier
        self._since_inconsistency_s += elapsed_s
        if (is_inlier & is_informative)[-GATE.confirmation_step_count :].any():
            self._clear_inconsistency()
            self._consistent_s += moving_s
        is_slip_free = steps.age_s <= self._since_inconsistency_s + 1e-3
        measurement = steps.fit_scale(is_inlier & is_slip_free, prior.meters_per_unit)
        if measurement.sigma < GATE.max_informative_sigma:
            self.scale = self.scale.fuse_measurement(measurement, independent_fraction)
        return is_inlier

    def _detect_slip(self, recent: ScaleEstimate, prior: ScaleEstimate) -> bool:
        """Mild slip is within one step's noise, but not within that of the `recent` steps' fit."""
        log_ratio, candidate = abs(recent.log_scale - prior.log_scale), self._candidate_scale
        if not recent.sigma < GATE.max_informative_sigma:
            return False
        if candidate.is_converged and abs(recent.log_scale - candidate.log_scale) < log_ratio:
            return True
        distance = recent.compute_mahalanobis_distance(prior)
        return log_ratio > GATE.min_slip_fraction and distance > GATE.gate_sigmas

    def _clear_inconsistency(self) -> None:
        self.is_inconsistent = self._needs_revalidation = False
        self._retained_fraction, self._candidate_scale, self._candidate_s = 1.0, UNKNOWN_SCALE, 0.0

    def _acquire_scale(self, steps: OdometryMeasurements, moving_s: float) -> Array:
        measurement = steps.estimate_consensus_scale(
            GATE.revalidation_step_count if self._needs_revalidation else GATE.min_step_count
        )
        self._holdoff_s -= moving_s * measurement.is_converged
        if measurement.is_converged and self._holdoff_s <= 0:
            self.scale, self._consistent_s = measurement, 0.0
            self._clear_inconsistency()
            return steps.gate_measurements(measurement)[0]
        self._needs_revalidation |= steps.is_inconsistent()
        return np.zeros(len(steps), dtype=bool)

    def _update_candidate(
        self, steps: OdometryMeasurements, prior: ScaleEstimate, moving_s: float
    ) -> None:
        candidate = steps.estimate_consensus_scale(GATE.min_step_count)
        distance = candidate.compute_mahalanobis_distance(prior)
        if not candidate.is_converged or distance < GATE.min_candidate_sigmas:
            return
        self._candidate_scale, self._candidate_s = candidate, self._candidate_s + moving_s
        timeout_s = GATE.candidate_timeout_s
        if self._has_smaller_candidate:
            scaled_s = GATE.smaller_candidate_timeout_factor * self._consistent_s
            timeout_s = min(max(scaled_s, GATE.min_smaller_candidate_timeout_s), timeout_s)
        if self._candidate_s > timeout_s:
            self.scale, self._needs_revalidation = UNKNOWN_SCALE, True
