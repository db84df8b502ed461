"""A linear Kalman filter over the map's scale, the odometry's scale factor and the camera's height.

All states are logarithms, so each source measures a sum of them. A source's error persists while
it sees the same scene, and so is a state too: a unit Gauss-Markov process (Gelb, 1974).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from dinodepth_ros.core.scale import ScaleEstimate
from dinodepth_ros.depth.parameters import SCALE_FILTER
from dinodepth_ros.geometry.arrays import Array


class Sensor(IntEnum):
    """The value is the index of its error state. Measurements are applied in this order."""

    ODOMETRY = 5
    RANGES = 6
    STEREO = 7
    GROUND_LANDMARKS = 8  # triangulated on the ground
    GROUND_NETWORK = 9  # the network's ground against landmarks elsewhere, to calibrate
    GROUND_DEPTH = 10  # the network's ground, aligned to the map, where only depth matters
    RIG = 11


GROUND_SENSORS = Sensor.GROUND_LANDMARKS, Sensor.GROUND_NETWORK, Sensor.GROUND_DEPTH
SOURCE_NAMES = {  # the values of `scale_source` in the diagnostics
    Sensor.ODOMETRY: "odometry",
    Sensor.RANGES: "ranges",
    Sensor.STEREO: "overlaps",
    Sensor.RIG: "rig",
} | dict.fromkeys(GROUND_SENSORS, "floor")

SCALE = 0  # meters per map unit
WHEEL_BIAS, WHEEL_SLIP = 1, 2  # odometry's distance over the true one: constant, and transient
HEIGHT = 3  # in meters
_NETWORK_BIAS = 4  # of its ground against the rest of its depth
_STATE_COUNT = max(Sensor) + 1
_UNIT = np.eye(_STATE_COUNT)
_WHEEL_FACTOR = _UNIT[WHEEL_BIAS] + _UNIT[WHEEL_SLIP]
_OBSERVATION = (
    dict.fromkeys(Sensor, _UNIT[SCALE])
    | dict.fromkeys(GROUND_SENSORS, _UNIT[SCALE] - _UNIT[HEIGHT])
    | {Sensor.ODOMETRY: _UNIT[SCALE] + _WHEEL_FACTOR}
    | {Sensor.GROUND_NETWORK: _UNIT[SCALE] - _UNIT[HEIGHT] + _UNIT[_NETWORK_BIAS]}
)


@dataclass(frozen=True)
class ScaleState:
    """A Gaussian over the states. Each operation returns a new one."""

    mean: Array
    covariance: Array
    error_sigmas: Mapping[Sensor, float] = field(default_factory=dict)  # at the last measurement

    @classmethod
    def create_prior(cls) -> "ScaleState":
        sigmas = np.ones(_STATE_COUNT)
        sigmas[[SCALE, HEIGHT]] = SCALE_FILTER.unknown_sigma
        sigmas[[WHEEL_BIAS, WHEEL_SLIP]] = SCALE_FILTER.wheel_bias_sigma, SCALE_FILTER.slip_sigma
        sigmas[_NETWORK_BIAS] = SCALE_FILTER.network_bias_sigma
        return cls(np.zeros(_STATE_COUNT), np.diag(sigmas**2))

    @property
    def scale(self) -> ScaleEstimate:
        return self._compute_marginal(_UNIT[SCALE])

    @property
    def height(self) -> ScaleEstimate:
        return self._compute_marginal(_UNIT[HEIGHT])

    @property
    def wheel_factor(self) -> ScaleEstimate:
        return self._compute_marginal(_WHEEL_FACTOR)

    def predict_measurement(self, sensor: Sensor) -> ScaleEstimate:
        """Return the expected measurement, without the sensor's own error."""
        return self._compute_marginal(_OBSERVATION[sensor])

    def reset_state(
        self, index: int, mean: float = 0.0, sigma: float = SCALE_FILTER.unknown_sigma
    ) -> "ScaleState":
        others = 1 - _UNIT[index]
        covariance = self.covariance * np.outer(others, others) + np.diag(_UNIT[index] * sigma**2)
        return replace(self, mean=self.mean * others + _UNIT[index] * mean, covariance=covariance)

    def add_variance(self, index: int, variance: float) -> "ScaleState":
        return replace(self, covariance=self.covariance + np.diag(_UNIT[index] * variance))

    def propagate_errors(self, parallax: float, elapsed_s: float) -> "ScaleState":
        """Decorrelate the sensors' errors and the slip, over this translation and time."""
        parameters = SCALE_FILTER
        rates, variances = np.zeros(_STATE_COUNT), np.ones(_STATE_COUNT)
        rates[Sensor.ODOMETRY :] = parallax / parameters.error_parallax
        rates[Sensor.RANGES :] += elapsed_s / parameters.error_time_constant_s
        rates[Sensor.GROUND_NETWORK] = parallax / parameters.network_error_parallax
        rates[WHEEL_SLIP] = parallax / parameters.slip_parallax
        # Slip has a heavy tail toward long readings: the larger it is, the faster it may change.
        slip = parameters.slip_growth * max(self.mean[WHEEL_SLIP], 0)
        variances[WHEEL_SLIP] = parameters.slip_sigma**2 + slip**2
        return self._decay_states(np.exp(-rates), variances)

    def fuse_measurement(self, sensor: Sensor, measurement: ScaleEstimate) -> "ScaleState":
        variance = SCALE_FILTER.white_noise_fraction * measurement.variance
        sigma = math.sqrt(measurement.variance - variance)
        # Two errors of different sigmas share only the smaller one. Were they proportional, the
        # filter would extrapolate the measurements to a sigma of 0.
        smaller, larger = sorted((sigma, self.error_sigmas.get(sensor, sigma)))
        state = self._decay_states(1 - _UNIT[sensor] * (1 - smaller / larger), 1.0)
        state = replace(state, error_sigmas={**self.error_sigmas, sensor: sigma})
        row = _OBSERVATION[sensor] + sigma * _UNIT[sensor]
        return state._update_state(row, measurement.log_scale, variance)

    def apply_height_hypothesis(self, height_m: float, prior_probability: float) -> "ScaleState":
        """Return the state given that the height is `height_m` with `prior_probability`.

        Otherwise the base frame is above the ground, and the height is larger. The two posteriors
        are merged by moment matching, with more weight on the nearer one.
        """
        parameters, height = SCALE_FILTER, self.height
        innovation = height.log_scale - math.log(height_m)
        variance = parameters.mount_height_sigma**2
        log_odds = math.log(prior_probability / (1 - prior_probability))
        log_odds += _compute_log_density(innovation, height.variance + variance)
        log_odds -= _compute_log_density(
            innovation - parameters.raised_base_log_ratio,
            height.variance + parameters.raised_base_sigma**2,
        )
        log_loss = math.copysign(math.log(parameters.too_far_loss_ratio), innovation)
        weight = (1 + math.tanh((log_odds + log_loss) / 2)) / 2
        confirmed = self._update_state(_UNIT[HEIGHT], math.log(height_m), variance)
        offset = confirmed.mean - self.mean
        covariance = weight * confirmed.covariance + (1 - weight) * self.covariance
        covariance += weight * (1 - weight) * np.outer(offset, offset)
        return replace(self, mean=self.mean + weight * offset, covariance=covariance)

    def _decay_states(self, decay: Array, stationary_variances: Array | float) -> "ScaleState":
        noise = np.diag(stationary_variances * (1 - decay**2))
        covariance = self.covariance * np.outer(decay, decay) + noise
        return replace(self, mean=self.mean * decay, covariance=covariance)

    def _compute_marginal(self, row: Array) -> ScaleEstimate:
        return ScaleEstimate(float(row @ self.mean), float(row @ self.covariance @ row))

    def _update_state(self, row: Array, value: float, variance: float) -> "ScaleState":
        cross = self.covariance @ row
        innovation_variance = row @ cross + variance
        mean = self.mean + cross * (value - row @ self.mean) / innovation_variance
        covariance = self.covariance - np.outer(cross, cross) / innovation_variance
        return replace(self, mean=mean, covariance=covariance)


def _compute_log_density(residual: float, variance: float) -> float:
    """Of a Gaussian, up to a constant."""
    return -(residual**2 / variance + math.log(variance)) / 2
