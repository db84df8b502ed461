"""The focal length from two views of a rotating camera (Hartley, 1994), with a depth prior.

The flow of a rotation grows toward the image's border, at a rate that only the focal length sets.
Along a circular path the tracks alone cannot show it, so the network's depth constrains parallax.
"""

from dataclasses import dataclass

import numpy as np

from dinodepth_ros.geometry.arrays import Array, Pose
from dinodepth_ros.geometry.camera_model import CameraModel
from dinodepth_ros.geometry.robust import compute_median
from dinodepth_ros.geometry.se3 import from_vector, to_vector
from dinodepth_ros.odometry.landmarks import Landmarks
from dinodepth_ros.odometry.parameters import FOCAL_LENGTH

_DIFFERENCE_STEP = 1e-5  # of the numerical Jacobian


@dataclass(frozen=True)
class FocalLengthMeasurement:
    log_factor: float  # of the true focal length over the calibrated one
    variance: float
    rotation: Array  # (3,) the rotation vector that the calibrated focal length implies


def measure_focal_length(
    model: CameraModel,
    older_rays: Array,
    landmarks: Landmarks,
    older_from_newer: Pose,
    *,
    initial_log_factor: float,
    depth_sigma: float,
) -> FocalLengthMeasurement:
    """Fit the pose, the focal length and a shift of the landmarks' priors, by Gauss-Newton.

    `depth_sigma` is the relative error of those priors.
    """
    rays, median = landmarks.rays, compute_median(landmarks.prior_inverse_range)
    inverse_range, pixel_rad = landmarks.prior_inverse_range / median, 1 / model.focal_px[0]

    def predict_rays(state: Array) -> tuple[Array, Array]:
        """Return the (N, 3) rays in the older view, and their derivative by log inverse range."""
        pose, factor = from_vector(state[:6]), np.exp(state[6])
        true_rays = _scale_focal_length(model, rays, factor)
        ratio = model.compute_depth_per_range(true_rays) / model.compute_depth_per_range(rays)
        parallax = (inverse_range * ratio + state[7])[:, None] * pose[:3, 3]
        points = true_rays @ pose[:3, :3].T + parallax
        return _scale_focal_length(model, points, 1 / factor), parallax * factor

    initial = np.array([*to_vector(older_from_newer), initial_log_factor, 0])
    initial[:3] *= median
    initial[[0, 1, 3, 4]] /= np.exp(initial_log_factor)  # so that the flow stays the same
    state = initial.copy()
    prior = np.diag([1e-3] * 6 + [FOCAL_LENGTH.initial_sigma**-2, FOCAL_LENGTH.shift_sigma**-2])
    for _ in range(FOCAL_LENGTH.iteration_count):
        predicted, parallax = predict_rays(state)
        parallax -= predicted * (predicted * parallax).sum(axis=1, keepdims=True)
        # (N, 3, 3) inverse covariances: the track's noise, and the prior's along the parallax.
        spread = depth_sigma * parallax
        variance = (FOCAL_LENGTH.track_sigma_px * pixel_rad) ** 2
        outer = spread[:, :, None] * spread[:, None]
        information = np.eye(3) - outer / (variance + (spread**2).sum(axis=1))[:, None, None]
        residual = predicted - older_rays
        squared = np.einsum("ni,nij,nj->n", residual, information, residual) / variance
        scale = max(compute_median(squared), 1)
        information /= (variance * (scale + squared / FOCAL_LENGTH.cauchy_scale_squared))[
            :, None, None
        ]
        perturbed = [predict_rays(state + step)[0] for step in _DIFFERENCE_STEP * np.eye(8)]
        jacobian = (np.stack(perturbed, axis=2) - predicted[..., None]) / _DIFFERENCE_STEP
        weighted = (information @ jacobian).reshape(-1, 8).T
        covariance = np.linalg.inv(weighted @ jacobian.reshape(-1, 8) + prior)
        state -= covariance @ (weighted @ residual.ravel() + prior @ (state - initial))
        state[6] = np.clip(state[6], -FOCAL_LENGTH.max_log_factor, FOCAL_LENGTH.max_log_factor)
    factor = np.exp(state[6])
    inflation = max(len(rays) / FOCAL_LENGTH.independent_track_count, 1)
    gain = max(1 - covariance[6, 6] * prior[6, 6], 1e-6)  # dividing by it removes the prior
    return FocalLengthMeasurement(
        float(initial_log_factor + (state[6] - initial_log_factor) / gain),
        float(covariance[6, 6] / gain * inflation),
        state[3:6] * (factor, factor, 1),
    )


def _scale_focal_length(model: CameraModel, points: Array, factor: float) -> Array:
    """Return the (N, 3) unit rays of the pixels of `points`, at `factor` times the focal length."""
    if not model.is_fisheye:
        points = points * (1, 1, factor)
        return np.asarray(points / np.sqrt((points**2).sum(axis=1, keepdims=True)))
    off_axis = np.hypot(points[:, :1], points[:, 1:2]) + 1e-12
    angle = np.arctan2(off_axis, points[:, 2:]) / factor
    return np.concatenate([points[:, :2] / off_axis * np.sin(angle), np.cos(angle)], axis=1)
