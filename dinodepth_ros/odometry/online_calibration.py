"""Online estimation of the camera-odometry time offset, and of the rolling shutter readout time."""

import numpy as np

from dinodepth_ros.geometry.arrays import Array
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.odometry.parameters import ROLLING_SHUTTER, TIME_OFFSET


class TimeOffsetEstimator:
    """A scalar Kalman filter. The offset is observable only while the twist changes.

    Visual and odometry steps differ by the offset times the change of twist. Noise in that change
    would bias least squares, so odometry's change is an instrumental variable for the camera's.
    """

    def __init__(self) -> None:
        self.offset_s = 0.0  # odometry stamp minus image stamp, for the same instant
        self.sigma_s = TIME_OFFSET.initial_sigma_s
        self._gated_innovation_s = 0.0  # awaiting confirmation
        self._samples: list[Array] = []  # duration, visual step, odometry step

    def clear_samples(self) -> None:
        self._samples.clear()

    def add_sample(self, elapsed_s: float, visual: Array, odometry: Array) -> bool:
        """Add one frame's (6,) steps, `visual` in any unit. Return whether `offset_s` changed."""
        sample = np.concatenate([[elapsed_s], visual, odometry])
        if self._samples and self._samples[-1][0] < TIME_OFFSET.sample_duration_s:
            self._samples[-1] += sample
            return False
        self._samples.append(sample)
        if len(self._samples) <= TIME_OFFSET.sample_count:
            return False
        innovation_s, variance = _measure_offset(np.array(self._samples[:-1]))
        if not np.isfinite(variance):
            del self._samples[: TIME_OFFSET.sample_count // 2]
            return False
        self._samples.clear()
        prior_variance = self.sigma_s**2
        gated_s, self._gated_innovation_s = self._gated_innovation_s, 0.0
        gate = TIME_OFFSET.gate_sigmas**2 * (prior_variance + variance)
        if innovation_s**2 > min(gate, TIME_OFFSET.max_innovation_s**2):  # slip can cause one
            if not innovation_s * gated_s > 0:
                self._gated_innovation_s = innovation_s
                return False
            # The model is linearized, so a large innovation is only approximate.
            innovation_s = min(innovation_s, gated_s, key=abs)
            prior_variance = max(prior_variance, innovation_s**2)
        gain, limit_s = prior_variance / (prior_variance + variance), TIME_OFFSET.max_offset_s
        self.offset_s = float(np.clip(self.offset_s + gain * innovation_s, -limit_s, limit_s))
        error_s = gain * abs(innovation_s) * TIME_OFFSET.linearization_error
        self.sigma_s = float(max((gain * variance) ** 0.5, error_s, TIME_OFFSET.min_sigma_s))
        return True


def _measure_offset(samples: Array) -> tuple[float, float]:
    """Return the residual offset and its variance, which is infinite at constant twist."""
    elapsed_s, visual, odometry = np.split(samples, [1, 7], axis=1)
    visual[:, :3] *= np.abs(odometry[:, :3]).sum() / (np.abs(visual[:, :3]).sum() + 1e-12)
    changes = [(v[2:] - v[:-2]) / 2 for v in (visual / elapsed_s, odometry / elapsed_s)]
    visual, odometry = visual[1:-1], odometry[1:-1]
    # Project out what a scale error on each axis would explain.
    regressor, instrument, difference = (
        v - odometry * (v * odometry).sum(axis=0) / ((odometry**2).sum(axis=0) + 1e-18)
        for v in (*changes, visual - odometry)
    )
    covariance, power = (regressor * instrument).sum(axis=0), (instrument**2).sum(axis=0)
    norms = np.sqrt(power * (regressor**2).sum(axis=0))
    axes = covariance > TIME_OFFSET.min_correlation * norms + 1e-12
    axes &= power > len(odometry) * TIME_OFFSET.min_twist_change**2
    if not axes.any():
        return 0.0, np.inf
    offsets_s = (instrument * difference).sum(axis=0)[axes] / covariance[axes]
    residual = difference[:, axes] - offsets_s * regressor[:, axes]
    noise = (residual**2).mean(axis=0) + np.repeat(TIME_OFFSET.min_noise, 3)[axes] ** 2
    variances = TIME_OFFSET.variance_inflation * noise * power[axes] / covariance[axes] ** 2
    weight = 1 / (variances + TIME_OFFSET.min_sigma_s**2)
    mean_s = weight @ offsets_s / weight.sum()
    chi_squared = weight @ (offsets_s - mean_s) ** 2 / len(weight)
    return float(mean_s), float(max(chi_squared, 1) / weight.sum())


class RollingShutterEstimator:
    """Recursive least squares. Uncorrected readout time appears as parallax.

    The correction applies to the tracks only, not to images or depth.
    """

    def __init__(self, camera_model: CameraModel) -> None:
        self.readout_s = 0.0  # from the top row to the bottom row
        self._focal_per_height = camera_model.focal_px[1] / camera_model.size_px[1]
        self._is_fisheye = camera_model.is_fisheye
        self._information = 0.0

    def compute_readout_jacobian(self, rays: Array, inverse_range: Array, twists: Array) -> Array:
        """Return the correction of (K, 3, N) `rays` per second of readout, at (K, 6) `twists`."""
        x, y, z = rays.transpose(1, 0, 2)
        wx, wy, wz = twists.T[3:, :, None]
        flow = np.stack([wy * z - wz * y, wz * x - wx * z, wx * y - wy * x], axis=1)
        parallax = twists[:, :3, None] * inverse_range
        flow += parallax - rays * (rays * parallax).sum(axis=1, keepdims=True)
        row = y / (np.sinc(np.arccos(z.clip(-0.9, 1)) / np.pi) if self._is_fisheye else z.clip(0.1))
        return np.asarray(flow * (self._focal_per_height * row)[:, None])

    def update_estimate(self, hessian: float, gradient: float) -> None:
        fraction, limit_s = ROLLING_SHUTTER.independent_fraction, ROLLING_SHUTTER.max_readout_s
        self._information *= ROLLING_SHUTTER.forgetting_factor
        self._information += fraction * hessian
        update_s = -fraction * gradient / (ROLLING_SHUTTER.initial_sigma_s**-2 + self._information)
        self.readout_s = float(np.clip(self.readout_s + update_s, -limit_s, limit_s))
