"""The metric scale of one camera's map: gates each source's measurement, and fuses them."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from dinodepth_ros.core.scale import UNKNOWN_SCALE, ScaleEstimate
from dinodepth_ros.core.status import NO_PARALLAX, Status, StatusCode
from dinodepth_ros.core.types import NO_ANCHORS, Anchors, MotionEstimate
from dinodepth_ros.depth import scale_filter
from dinodepth_ros.depth.anchors import GroundObservation
from dinodepth_ros.depth.fusion import RelativeDepth, align_depth, has_precise_anchors
from dinodepth_ros.depth.parameters import ALIGNMENT, SCALE, SCALE_FILTER
from dinodepth_ros.depth.scale_conflict import ConflictLatch, combine_statuses
from dinodepth_ros.depth.scale_filter import GROUND_SENSORS, SOURCE_NAMES, ScaleState, Sensor
from dinodepth_ros.depth.scale_measurements import (
    LandmarkSamples,
    measure_ground,
    measure_metric_anchors,
    sample_landmarks,
)
from dinodepth_ros.odometry.odometry_gate import ODOMETRY_INCONSISTENT

LANDMARKS = "landmarks"  # the `scale_source` while the map retains a scale that nothing measures
MOVING_SCENE = Status(
    StatusCode.MOVING_SCENE,
    "static scenery: the one surface in view would reach below the ground, and so moves",
)

SourceAnchors = Mapping[Sensor, Anchors | Status]  # metric, and independent of motion
Measurements = dict[Sensor, ScaleEstimate]


@dataclass(frozen=True)
class MetricAnchors:
    landmarks: Anchors  # in meters
    direct: Anchors  # from the sources that need no motion
    scale: ScaleEstimate
    source: str


class ScaleEstimator:
    # Of the current submap:
    _rig_scale: ScaleEstimate
    _has_odometry_scale: bool
    _direct_variance: float  # see get_direct_sigma

    def __init__(self) -> None:
        self._conflict = ConflictLatch()
        self.reset_filter()

    def reset_filter(self) -> None:
        """Clear all but a conflict between the sources."""
        self._state = ScaleState.create_prior()
        self._posterior = self._state  # with the hypothesis that the base is on the ground
        self._ground: GroundObservation | None = None  # the latest
        self._submap_id, self._stamp_ns = -1, 0
        self._pending_parallax = 0.0  # since the last update
        self._parallax = self._elapsed_s = 0.0  # between the last two updates
        self._unverified_parallax = math.inf  # since ground landmarks agreed with another source
        self._learning_parallax = 0.0  # over which the height was measured
        self._has_seen_scenery = False
        self._reset_scale()

    @property
    def has_conflict(self) -> bool:
        return self._conflict.status is not None

    @property
    def wheel_factor(self) -> ScaleEstimate:
        return self._posterior.wheel_factor

    @property
    def is_wheel_factor_measured(self) -> bool:
        """Whether another source has told more than the prior does."""
        prior_sigma = math.hypot(SCALE_FILTER.wheel_bias_sigma, SCALE_FILTER.slip_sigma)
        is_narrower = self.wheel_factor.sigma < SCALE.max_measured_sigma_ratio * prior_sigma
        return is_narrower or abs(self.wheel_factor.log_scale) > prior_sigma

    @property
    def height(self) -> ScaleEstimate:
        """Of the camera above the ground; unknown unless the robot drives on it."""
        return self._posterior.height if self._ground else UNKNOWN_SCALE

    def get_scale(self, submap_id: int | None) -> ScaleEstimate:
        scale = self._posterior.scale
        is_known = submap_id == self._submap_id and scale.sigma < SCALE.max_known_sigma
        return scale if is_known else UNKNOWN_SCALE

    def get_direct_sigma(self, submap_id: int) -> float:
        """Return the scale's sigma by `camera_height`, a range sensor or stereo alone."""
        return math.sqrt(self._direct_variance) if submap_id == self._submap_id else math.inf

    def predict_scale(self, estimate: MotionEstimate) -> None:
        """Add the map's drift. Call this for every tracked frame."""
        if estimate.submap_id != self._submap_id:
            self._submap_id = estimate.submap_id
            self._reset_scale()
        self._pending_parallax += float(np.linalg.norm(estimate.parallax))
        self._direct_variance += estimate.drift_variance
        self._rig_scale = self._rig_scale.add_variance(estimate.drift_variance)
        self._set_state(self._state.add_variance(scale_filter.SCALE, estimate.drift_variance))

    def update_rig_scale(self, measurement: ScaleEstimate, min_variance: float) -> None:
        """Accumulate the other cameras' measurement for the last tracked frame."""
        scale = self._rig_scale.fuse_measurement(measurement, 1)
        self._rig_scale = replace(scale, variance=max(scale.variance, min_variance))

    def update_scale(
        self,
        stamp_ns: int,
        relative: RelativeDepth,
        estimate: MotionEstimate,
        sources: SourceAnchors,
        ground: GroundObservation | None,
    ) -> MetricAnchors | Status:
        """Fuse this frame's measurements, and convert its anchors to meters."""
        self._elapsed_s, self._stamp_ns = abs(stamp_ns - self._stamp_ns) / 1e9, stamp_ns
        self._parallax, self._pending_parallax = self._pending_parallax, 0.0
        self._unverified_parallax += self._parallax
        self._state = self._state.propagate_errors(self._parallax, self._elapsed_s)
        self._update_height_prior(ground)
        if ground and ground.is_configured:
            sources = {**sources, Sensor.GROUND_DEPTH: ground.anchors}

        # Without landmarks, one source replaces the map for a frame. That scale is not kept, and
        # neither is that of a submap which has ended since the frame was tracked.
        estimator, candidates = self, [*sources.values(), ground and ground.anchors]
        substitute = next((value for value in candidates if isinstance(value, Anchors)), None)
        if substitute and not has_precise_anchors(relative, estimate.filtered_anchors):
            odometry = estimate.odometry_scale
            estimate = replace(
                estimate,
                submap_id=-1,
                triangulated_anchors=replace(substitute, variance=substitute.variance + np.inf),
                filtered_anchors=substitute,
                odometry_scale=odometry if isinstance(odometry, Status) else NO_PARALLAX,
            )
        if estimate.submap_id != self._submap_id:
            estimator = copy(self)
            estimator._reset_scale()
        return estimator._estimate_scale(relative, estimate, sources)

    def _estimate_scale(
        self, relative: RelativeDepth, estimate: MotionEstimate, sources: SourceAnchors
    ) -> MetricAnchors | Status:
        odometry = estimate.odometry_scale
        if self._has_odometry_scale and isinstance(odometry, Status):
            self._reset_scale()  # the gate has withdrawn it
            if _is_inconsistent(odometry) and not self._is_height_confirmed:
                self._reset_height()
        self._has_odometry_scale = isinstance(odometry, ScaleEstimate)
        measurements = self._collect_measurements(relative, estimate, sources)
        if isinstance(measurements, Status):
            return measurements
        accepted = self._fuse_measurements(measurements)
        return (
            self._handle_outliers(measurements, accepted)
            or self._convert_anchors(estimate, sources, accepted)
            or combine_statuses(odometry, sources)
        )

    def _collect_measurements(
        self, relative: RelativeDepth, estimate: MotionEstimate, sources: SourceAnchors
    ) -> Measurements | Status:
        measurements, odometry = Measurements(), estimate.odometry_scale
        if isinstance(odometry, ScaleEstimate) and (
            estimate.is_odometry_consistent or self._state.scale.sigma > SCALE.max_known_sigma
        ):
            measurements[Sensor.ODOMETRY] = odometry
        if self._rig_scale.is_converged:
            measurements[Sensor.RIG] = self._rig_scale

        direct = {sensor: value for sensor, value in sources.items() if isinstance(value, Anchors)}
        if direct:
            alignment = align_depth(relative, estimate.filtered_anchors)
            if isinstance(alignment, Status):
                return alignment
            measurements |= {s: measure_metric_anchors(alignment, a) for s, a in direct.items()}

        if ground := self._ground:
            samples = sample_landmarks(relative, estimate, ground.normal)
            if self._detect_moving_scene(samples, odometry, ground):
                return MOVING_SCENE
            measurements |= measure_ground(samples, relative, ground.anchors)
            # A map that contradicts odometry may be at fault, unless it triangulates the ground.
            is_suspect = _is_inconsistent(odometry) and Sensor.GROUND_LANDMARKS not in measurements
            if is_suspect or Sensor.GROUND_DEPTH in measurements:
                measurements.pop(Sensor.GROUND_NETWORK, None)
        # The direct sources share the network's error with each other, but not with odometry.
        if direct.keys() == {Sensor.GROUND_DEPTH} and self._has_odometry_scale:
            measurement = measurements.pop(Sensor.GROUND_DEPTH)
            variance = SCALE.configured_network_sigma**2
            measurements[Sensor.GROUND_NETWORK] = measurement.add_variance(variance)
        return measurements

    def _fuse_measurements(self, measurements: Measurements) -> list[Sensor]:
        """Return the sensors that passed the gate."""
        accepted, state, is_configured = [], self._state, self._is_height_configured
        for sensor, measurement in sorted(measurements.items()):
            expected = state.predict_measurement(sensor)
            is_inlier = expected.compute_mahalanobis_distance(measurement) < SCALE.gate_sigmas
            if is_configured and state.scale.is_converged:
                innovation = abs(measurement.log_scale - expected.log_scale)
                is_inlier &= innovation < SCALE.max_configured_log_ratio
            if is_inlier:
                state = state.fuse_measurement(sensor, measurement)
                accepted.append(sensor)
                if sensor in (Sensor.RANGES, Sensor.STEREO, Sensor.GROUND_DEPTH):
                    self._direct_variance = min(self._direct_variance, measurement.variance)
        if accepted and accepted[0] not in GROUND_SENSORS:
            self._learning_parallax += self._parallax * any(s in GROUND_SENSORS for s in accepted)
            if Sensor.GROUND_LANDMARKS in accepted:
                self._unverified_parallax = 0.0
        self._set_state(state)
        return accepted

    def _handle_outliers(self, measurements: Measurements, accepted: list[Sensor]) -> Status | None:
        """Inflate the state that an outlier contradicts, so that a lasting change is accepted.

        If no state may have changed, a source's calibration is wrong, and that is a conflict.
        """
        is_verified = self._unverified_parallax < SCALE.max_uneven_parallax
        may_adapt = is_verified or not self._is_height_configured
        for sensor in sorted(measurements.keys() - accepted):
            measurement, expected = measurements[sensor], self._state.predict_measurement(sensor)
            innovation, step_s = measurement.log_scale - expected.log_scale, min(self._elapsed_s, 1)
            fast = max(measurement.variance, expected.variance) * SCALE.inflation_per_s * step_s
            slow = SCALE.variance_per_parallax * self._parallax
            if not accepted:
                # A table misclassified as ground, or a scan that passes under it, overestimates
                # the scale. That error persists at rest, so mostly translation inflates the prior.
                is_certain = expected.sigma < SCALE.max_stationary_sigma
                slow += is_certain * SCALE.variance_per_s * step_s
                is_suspect = innovation > 0 and sensor is not Sensor.ODOMETRY
                self._add_variance(scale_filter.SCALE, slow if is_suspect else fast)
            elif sensor in GROUND_SENSORS and (may_adapt or accepted[0] in GROUND_SENSORS):
                if not (is_verified or self._is_height_configured):  # else a ramp or a step
                    self._add_variance(scale_filter.HEIGHT, slow)
            elif sensor is Sensor.ODOMETRY and accepted[0] in GROUND_SENSORS and may_adapt:
                if innovation < 0 and not self._is_height_confirmed:  # it was learned during slip
                    self._reset_height()
                    self._reset_scale()
                    return ODOMETRY_INCONSISTENT
                self._add_variance(scale_filter.WHEEL_SLIP, fast)
            elif abs(innovation) > SCALE.min_conflict_log_ratio:
                self._conflict.set_conflict(self._stamp_ns, (sensor, accepted[0]), innovation)
                return self._conflict.status
        self._conflict.record_agreement(self._stamp_ns, measurements)
        return self._conflict.status

    def _convert_anchors(
        self, estimate: MotionEstimate, sources: SourceAnchors, accepted: list[Sensor]
    ) -> MetricAnchors | None:
        """Return None if the scale is too uncertain."""
        scale, height, ground = self._posterior.scale, self.height, self._ground
        is_converged = scale.is_converged
        is_converged |= self._has_odometry_scale and scale.sigma < SCALE.max_odometry_sigma
        direct = [
            sources[sensor] for sensor in accepted if sensor in (Sensor.RANGES, Sensor.STEREO)
        ]
        anchors = sum((value for value in direct if isinstance(value, Anchors)), NO_ANCHORS)

        # A height that was learned from the ground's landmarks adds nothing to them.
        is_redundant = accepted[:2] == [Sensor.ODOMETRY, Sensor.GROUND_LANDMARKS]
        is_useful = self._is_height_nominal or (height.is_converged and not is_redundant)
        has_ground = any(sensor in GROUND_SENSORS for sensor in accepted)
        if ground and has_ground and is_useful and isinstance(ground.anchors, Anchors):
            sigma = min(height.sigma, SCALE.max_anchor_height_sigma) * ground.anchors.inverse_range
            inflated = replace(ground.anchors, variance=ground.anchors.variance + sigma**2)
            anchors += inflated.scale_ranges(height.meters_per_unit)
            if height.is_converged:
                variance = min(scale.variance, height.variance + SCALE.ground_only_sigma**2)
                scale, is_converged = replace(scale, variance=variance), True
        if not is_converged:
            return None
        if accepted == [Sensor.ODOMETRY] and isinstance(estimate.odometry_scale, ScaleEstimate):
            # The gate repeats its scale while the map drifts, which the filter takes as evidence.
            variance = estimate.odometry_scale.variance + self.wheel_factor.variance
            scale = replace(scale, variance=max(scale.variance, variance))

        first = accepted[0] if accepted else None
        is_active = first and (first is not Sensor.ODOMETRY or estimate.is_odometry_consistent)
        is_dense = direct or first in GROUND_SENSORS  # then the network's priors add nothing
        landmarks = estimate.triangulated_anchors if is_dense else estimate.filtered_anchors
        source = SOURCE_NAMES[first] if first and is_active else LANDMARKS
        return MetricAnchors(landmarks.scale_ranges(scale.meters_per_unit), anchors, scale, source)

    def _detect_moving_scene(
        self, samples: LandmarkSamples, odometry: ScaleEstimate | Status, ground: GroundObservation
    ) -> bool:
        """Whether all tracks so far lie on one upright plane, which would reach below the ground.

        With more surfaces in view, the cause is a base frame above the ground instead.
        """
        if self._has_seen_scenery or isinstance(odometry, Status) or not ground.height_m:
            return False
        if len(samples.rays) < ALIGNMENT.min_anchor_count:
            return False
        self._has_seen_scenery = samples.count_scenery_surfaces() > SCALE.min_static_surface_count
        min_height_m = samples.compute_min_height() * odometry.meters_per_unit
        is_below_ground = min_height_m > SCALE.max_height_ratio * ground.height_m
        return is_below_ground and not self._has_seen_scenery

    def _update_height_prior(self, ground: GroundObservation | None) -> None:
        """The height is unknown again if the camera has moved on its base, or left the ground."""
        previous, self._ground = self._ground, ground
        if ground and ground.is_configured:
            if not previous:
                prior = math.log(ground.height_m), SCALE.height_sigma
                self._state = self._state.reset_state(scale_filter.HEIGHT, *prior)
        elif not (
            previous
            and ground
            and math.isclose(previous.height_m, ground.height_m, rel_tol=SCALE.height_sigma)
        ):
            self._reset_height()
        self._set_state(self._state)

    @property
    def _is_height_configured(self) -> bool:
        return bool(self._ground and self._ground.is_configured)

    @property
    def _is_height_nominal(self) -> bool:
        """Whether it is `camera_height`, or the height in TF."""
        height, nominal_m = self.height, self._ground.height_m if self._ground else 0
        is_close = math.isclose(height.meters_per_unit, nominal_m, rel_tol=SCALE.max_nominal_error)
        return self._is_height_configured or (is_close and height.sigma < SCALE.max_known_sigma)

    @property
    def _is_height_confirmed(self) -> bool:
        return self._is_height_nominal or self._learning_parallax > SCALE.min_confirmed_parallax

    def _reset_height(self) -> None:
        self._learning_parallax = 0.0
        self._set_state(self._state.reset_state(scale_filter.HEIGHT))

    def _reset_scale(self) -> None:
        self._rig_scale = UNKNOWN_SCALE
        self._has_odometry_scale = False
        self._direct_variance = math.inf
        self._set_state(self._state.reset_state(scale_filter.SCALE))

    def _add_variance(self, index: int, variance: float) -> None:
        self._set_state(self._state.add_variance(index, variance))

    def _set_state(self, state: ScaleState) -> None:
        self._state = self._posterior = state
        ground, is_measured = self._ground, state.height.sigma < SCALE.max_known_sigma
        if ground and ground.height_m and not ground.is_configured and is_measured:
            self._posterior = state.apply_height_hypothesis(ground.height_m, ground.probability)


def _is_inconsistent(odometry: ScaleEstimate | Status) -> bool:
    return isinstance(odometry, Status) and odometry.code is StatusCode.ODOMETRY_INCONSISTENT
